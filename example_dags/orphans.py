"""Every hour, finds the jobs that no process was left to cancel. Needs the connection `slurm`.

It only lists them. Once you agree with the list, make the action "cancel".
"""

from datetime import UTC, datetime

from airflow.providers.common.compat.sdk import DAG

from airflow_provider_grid.operators import GridOrphansOperator

with DAG(
    "orphans",
    schedule="@hourly",
    start_date=datetime(2026, 1, 1, tzinfo=UTC),
    catchup=False,
    is_paused_upon_creation=True,
    params={"action": "list"},
    tags=["gridjobs"],
) as dag:
    GridOrphansOperator(task_id="sweep", conn_id="slurm", action="{{ params.action }}")
