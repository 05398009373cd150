"""Four training runs, each on the cluster with most free GPUs. A cluster that is down is passed over.

Needs the connections `ray_east`, `ray_west` and `slurm_gpu`.
"""

from airflow.providers.common.compat.sdk import DAG, task

from airflow_provider_grid.operators import AIClusterJobOperator

# Stands in for a training run that takes its seed from the replica's index.
TRAIN = """
echo "Training with seed $GRID_REPLICA on $DATA, on card $CUDA_VISIBLE_DEVICES"
loss=0.$((40 - GRID_REPLICA))
printf '{"seed": %s, "loss": %s, "data": "%s"}' "$GRID_REPLICA" "$loss" "$DATA" >"$GRID_RESULT"
"""

with DAG("ai_clusters", tags=["gridjobs"]) as dag:
    train = AIClusterJobOperator(
        task_id="train",
        conn_id=["ray_east", "ray_west", "slurm_gpu"],
        replicas=4,
        command=TRAIN,
        gpus=1,
        time_limit="1h",
        per_cluster={
            "ray_east": {"gpu_type": "a100", "env": {"DATA": "s3://east/corpus"}},
            "ray_west": {"gpu_type": "v100", "env": {"DATA": "s3://west/corpus"}},
            "slurm_gpu": {"memory": "1G", "env": {"DATA": "/scratch/corpus"}},
        },
        probe_timeout="2m",
        # A replica that has waited this long moves on to the next cluster.
        queue_timeout="10m",
        retries=1,
    )

    @task
    def best(outcome):
        return min(outcome["result"], key=lambda run: run["loss"])["seed"]

    best(train.output)
