"""What authors of DAGs are used to."""

from pathlib import Path

from airflow.providers.common.compat.sdk import DAG, Asset, task

from airflow_provider_grid.operators import GridJobOperator

CALLS = Asset("file:///data/calls")
NAME = "{{ dag_run.conf.name }}"

with DAG("habits", params={"samples": ["a", "b", "c"], "partition": None, "account": ""}):
    GridJobOperator(
        task_id="job",
        conn_id="slurm",
        name=NAME,
        command='echo $GRID_ARRAY_INDEX >"$GRID_RESULT"',
        array="{{ params.samples | length }}",
        partition="{{ params.partition }}",
        account="{{ params.account }}",
        outlets=[CALLS],
    )

    @task.grid(conn_id="slurm", python="python3")
    def dated(logical_date, data_interval_start=None, **context):
        return [logical_date and logical_date.year, context["run_id"], context["params"]["samples"]]

    dated()

with DAG("scripted", template_searchpath=[str(Path(__file__).parent)]):
    GridJobOperator(
        task_id="job", conn_id="slurm", name=NAME, script_file="{{ dag_run.conf.file }}", render_script=True
    )
