"""The events that the OpenLineage provider sends of a task."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.airflow import connection_json, offline_settings

DAG = """
from airflow.sdk import DAG
from airflow_provider_grid.operators import GridJobOperator

with DAG("traced") as dag:
    GridJobOperator(
        task_id="call", conn_id="hpc", command="cp $sample.in $sample.out", array=[{"sample": "liver"}],
        inputs=["{sample}.in"], outputs=["{sample}.out"], deferrable=False,
    )
    GridJobOperator(task_id="fail", conn_id="hpc", command="exit 3", deferrable=False)

if __name__ == "__main__":
    from airflow.utils.db import initdb

    initdb()
    dag.test()
"""


@pytest.mark.slow
def test_events_carry_the_files_the_job_its_cluster_and_its_usage(slurm, tmp_path):
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags/traced.py").write_text(DAG)
    (tmp_path / "liver.in").write_text("GATTACA")
    transport = {"type": "file", "log_file_path": str(tmp_path / "events"), "append": True}
    env = os.environ | offline_settings(tmp_path) | {"AIRFLOW_CONN_HPC": connection_json(slurm.url, **slurm.settings)}
    env |= {"AIRFLOW__OPENLINEAGE__DISABLED": "False", "AIRFLOW__OPENLINEAGE__TRANSPORT": json.dumps(transport)}
    env["AIRFLOW__OPENLINEAGE__EXECUTION_TIMEOUT"] = "300"
    done = subprocess.run([sys.executable, "dags/traced.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (tmp_path / "events").exists(), done.stdout[-5000:] + done.stderr[-3000:]
    sent = map(json.loads, (tmp_path / "events").read_text().splitlines())
    events = {(event["job"]["name"], event["eventType"]): event for event in sent}
    for kind in ("START", "COMPLETE"):
        files = [events["traced.call", kind][side] for side in ("inputs", "outputs")]
        assert [[(file["namespace"], file["name"]) for file in side] for side in files] == [
            [("file", str(tmp_path / "liver.in"))],
            [("file", str(tmp_path / "liver.out"))],
        ]
    facet = events["traced.call", "COMPLETE"]["run"]["facets"]["gridjobs"]
    assert (slurm.show(facet["jobId"])["JobState"], facet["cluster"]) == ("COMPLETED", slurm.url)
    (failed,) = events["traced.fail", "FAIL"]["run"]["facets"]["gridjobs"]["jobs"]
    assert (failed["exit_code"], failed["usage"]["cpus"]) == (3, 1)
    assert facet["jobs"][0]["usage"]["cpus"] == 1
    assert slurm.token not in (tmp_path / "events").read_text()
