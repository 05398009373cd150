"""Two jobs on DeepSquare. It needs a connection called `deepsquare`; see docs/clusters/deepsquare.md."""

from airflow.providers.common.compat.sdk import DAG, task

from airflow_provider_grid.operators import DeepSquareJobOperator

with DAG("deepsquare", tags=["gridjobs"], default_args={"conn_id": "deepsquare"}) as dag:
    # Locks 100 credits, and adds 50 whenever its time runs low, up to 300 in all. What is not used comes back.
    count = DeepSquareJobOperator(
        task_id="count",
        script_file="scripts/count_primes.py",
        args=[0, 1_000_000],
        image="python:3.12-slim",
        memory="1G",
        affinity=["arch == amd64"],
        credits=100,
        top_up=50,
        budget=300,
        queue_timeout="30m",
    )

    # A job in DeepSquare's own format.
    announce = DeepSquareJobOperator(
        task_id="announce",
        credits=100,
        env={"PRIMES": "{{ ti.xcom_pull('count').result.primes }}"},
        job="""
            resources: {tasks: 1, cpusPerTask: 1, memPerCpu: 512, gpus: 0}
            steps:
              - name: announce
                run:
                  command: echo "There are $PRIMES primes below a million"
        """,
    )

    @task
    def cost(*outcomes):
        from decimal import Decimal

        return str(sum(Decimal(job["cost"]) for outcome in outcomes for job in outcome["jobs"]))

    count >> announce
    cost(count.output, announce.output)
