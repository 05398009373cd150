"""An array that is cached, and tasks of one name that learn what they need."""

from airflow.providers.common.compat.sdk import DAG

from airflow_provider_grid.operators import SlurmJobOperator

COMMON = {"conn_id": "{{ dag_run.conf.conn_id }}", "name": "{{ dag_run.conf.name }}", "priority_weight": 10}

with DAG("cached"):
    SlurmJobOperator(
        **COMMON,
        task_id="job",
        command="{{ dag_run.conf.command }}",
        code="{{ dag_run.conf.code }}",
        array=[{"sample": name} for name in ("liver", "lung", "skin")],
        cache={"refresh": "{{ dag_run.conf.get('force', False) }}"},
        deferrable=False,
    )

with DAG("right_sized"):
    for task_id in ("first", "settled", "hungry"):
        task = SlurmJobOperator(
            **COMMON,
            task_id=task_id,
            command=f"{{{{ dag_run.conf.{'much' if task_id == 'hungry' else 'little'} }}}}",
            memory="4G",
            right_size={"min_runs": 1},
            deferrable=task_id == "hungry",
        )
        if len(task.dag.tasks) > 1:
            task.dag.tasks[-2] >> task
