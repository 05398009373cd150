"""Wait for room, submit a held job without waiting, release it, then sense its end. Needs the connection `slurm`."""

from airflow.providers.common.compat.sdk import DAG

from airflow_provider_grid.operators import GridJobControlOperator, SlurmJobOperator
from airflow_provider_grid.sensors import GridCapacitySensor, GridJobSensor

with DAG("submit_then_sense", default_args={"conn_id": "slurm"}, tags=["gridjobs"]) as dag:
    room = GridCapacitySensor(task_id="room", cpus=1, poke_interval=10)
    submit = SlurmJobOperator(
        task_id="submit",
        command='sleep 5; echo 42 >"$GRID_RESULT"',
        options={"slurm": {"hold": True}},
        time_limit="5m",
        wait_for_completion=False,
    )
    release = GridJobControlOperator(task_id="release", action="release", handle=submit.output)
    finished = GridJobSensor(task_id="finished", handle=submit.output)

    room >> submit >> release >> finished
