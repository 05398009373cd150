"""Python functions as jobs: mapped, and over a list as one array job. Needs the connection `slurm_ssh`."""

from airflow.providers.common.compat.sdk import DAG, task

with DAG("python_function", tags=["gridjobs"]) as dag:

    @task.grid(conn_id="slurm_ssh", cpus=1, memory="200M", time_limit="5m")
    def longest_chain(below):
        """Return the number under `below` that takes the most Collatz steps."""

        def steps(number):
            return 0 if number == 1 else 1 + steps(3 * number + 1 if number % 2 else number // 2)

        return max(range(1, below), key=steps)

    @task.grid(conn_id="slurm_ssh", as_array=True, memory="200M", time_limit="5m")
    def describe(number, base):
        import os

        return {"digits": format(number, base), "job": os.environ["SLURM_ARRAY_JOB_ID"]}

    @task
    def report(descriptions):
        return [description["digits"] for description in descriptions]

    report(describe(longest_chain.expand(below=[100, 1000]), base="x"))
