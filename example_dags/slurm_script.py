"""An sbatch script that lives beside the DAG, then an array over a sample sheet. Needs the connection `slurm`."""

from datetime import timedelta

from airflow.providers.common.compat.sdk import DAG, task

from airflow_provider_grid.operators import SlurmJobOperator

with DAG("slurm_script", default_args={"conn_id": "slurm", "retries": 1}, tags=["gridjobs"]) as dag:
    simulate = SlurmJobOperator(
        task_id="simulate",
        script_file="scripts/simulate.sbatch",
        args=[5],
        env={"RUN": "{{ run_id }}"},
        queue_timeout="6h",
        execution_timeout=timedelta(hours=12),
    )

    measure = SlurmJobOperator(
        task_id="measure",
        command='printf %s "$SEQUENCE" | wc -c >"$GRID_RESULT"',
        array=[{"SEQUENCE": "GATTACA"}, {"SEQUENCE": "TTAGGG"}, {"SEQUENCE": "ATG"}],
        memory="100M",
        time_limit="5m",
        resubmit=True,
    )

    @task
    def report(outcome):
        return sum(outcome["result"])

    simulate >> measure
    report(measure.output)
