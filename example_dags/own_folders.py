"""Mapped jobs whose files have the same names, each in its own folder. Needs a connection with `scratch`, such as:

AIRFLOW_CONN_SAMPLES='{"conn_type": "grid", "extra": {"url": "slurm+ssh://me@hpc", "scratch": "/scratch/me"}}'

The parameter `folder` must be on a disk that all of Airflow's workers share.
"""

from pathlib import Path

from airflow.providers.common.compat.sdk import DAG, task

from airflow_provider_grid.operators import GridJobOperator

READS = {"liver": "gattaca", "lung": "cattag"}

with DAG("own_folders", params={"folder": "~/samples"}, tags=["gridjobs"]) as dag:

    @task
    def prepare(params):
        folder = Path(params["folder"]).expanduser()
        folder.mkdir(exist_ok=True)
        for name, reads in READS.items():
            (folder / f"{name}.reads").write_text(reads)
        return [
            {"inputs": {"reads.txt": f"{folder}/{name}.reads"}, "outputs": {"calls.txt": f"{folder}/{name}.calls"}}
            for name in READS
        ]

    call = GridJobOperator.partial(
        task_id="call", conn_id="samples", command="tr a-z A-Z <reads.txt >calls.txt", time_limit="5m"
    ).expand_kwargs(prepare())

    @task
    def report(params):
        return {name: Path(params["folder"], f"{name}.calls").expanduser().read_text() for name in READS}

    call >> report()
