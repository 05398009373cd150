"""A project's code and packages on nodes that have neither. Needs the connection `project`, with `scratch`."""

from airflow.providers.common.compat.sdk import DAG, task

# Beside the DAG, as relative paths are. Airflow itself needs none of these packages.
PROJECT = {"code": "../example_project", "requirements": "../example_project/pyproject.toml"}

with DAG("project", tags=["gridjobs"]) as dag:

    @task.grid(conn_id="project", time_limit="10m", **PROJECT)
    def score(depth):
        from lab.model import Config, accuracy

        return {"depth": depth, "accuracy": accuracy(Config(depth))}

    @task
    def best(scores):
        return max(scores, key=lambda score: score["accuracy"])["depth"]

    best(score.expand(depth=[1, 6]))
