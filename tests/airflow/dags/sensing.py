from airflow.providers.common.compat.sdk import DAG

from airflow_provider_grid.sensors import GridCapacitySensor, GridJobSensor

with DAG("sense_job"):
    GridJobSensor(task_id="job", conn_id="slurm", job_id="{{ dag_run.conf.job_id }}")

with DAG("sense_timeout"):
    GridJobSensor(task_id="job", conn_id="slurm", job_id="{{ dag_run.conf.job_id }}", timeout=1, soft_fail=True)

with DAG("sense_room"):
    GridCapacitySensor(task_id="job", conn_id="slurm", gpus=4, poke_interval=1)
