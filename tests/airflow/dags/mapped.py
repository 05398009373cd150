from airflow.providers.common.compat.sdk import DAG, task

from airflow_provider_grid.operators import SlurmJobOperator
from gridjobs import Pack

COMMON = {"task_id": "job", "conn_id": "{{ dag_run.conf.conn_id }}", "name": "{{ dag_run.conf.name }}"}

with DAG("hundred", max_active_tasks=200):
    # With the lowest priority and a pool, so that the other scenarios get a turn.
    SlurmJobOperator.partial(
        **COMMON, command="{{ dag_run.conf.command }}", priority_weight=-10, pool="bulk", do_xcom_push=False
    ).expand(env=[{"N": number} for number in range(100)])

with DAG("throttled"):
    SlurmJobOperator.partial(**COMMON, command="{{ dag_run.conf.command }}", pool="two_jobs").expand(
        env=[{"N": number} for number in range(4)]
    )

with DAG("samples", max_active_tasks=200):
    SlurmJobOperator.partial(
        **COMMON, command="{{ dag_run.conf.command }}", priority_weight=-10, pool="samples"
    ).expand_kwargs(
        [
            {
                "inputs": {"reads.txt": f"{{{{ dag_run.conf.folder }}}}/in/{number}.txt"},
                "outputs": {"calls.txt": f"{{{{ dag_run.conf.folder }}}}/out/{number}.txt"},
            }
            for number in range(50)
        ]
    )

with DAG("packed"):

    @task.grid(
        conn_id="slurm",
        name="{{ dag_run.conf.name }}",
        as_array=True,
        pack=Pack(size=20, slots=2),
        retries=1,
        retry_delay=1,
    )
    def job(number):
        import os

        print(f"number {number}")
        assert (number, os.environ["GRID_ATTEMPT"]) != (7, "1")
        return [number**2, int(os.environ["GRID_ATTEMPT"])]

    job(list(range(40)))
