"""Fan out, then combine: counts the primes below ten million in four jobs. It needs no cluster and no connection."""

from airflow.providers.common.compat.sdk import DAG, task

from airflow_provider_grid.operators import GridJobOperator

LIMIT = 10_000_000
PARTS = 4

with DAG("fan_out", tags=["gridjobs"]) as dag:
    # Give both tasks a conn_id, and the same DAG runs on a cluster.
    count = GridJobOperator.partial(
        task_id="count", script_file="scripts/count_primes.py", cpus=1, memory="256M", time_limit="5m"
    ).expand(args=[[LIMIT * part // PARTS, LIMIT * (part + 1) // PARTS] for part in range(PARTS)])

    @task.grid(memory="128M")
    def combine(outcomes):
        parts = [outcome["result"] for outcome in outcomes]
        return {"primes": sum(part["primes"] for part in parts), "largest": max(part["largest"] for part in parts)}

    combine(count.output)
