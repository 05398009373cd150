"""What a deferred task costs Airflow and the login node, beside an `SSHOperator` that runs `sbatch --wait`."""

from __future__ import annotations

import json
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from airflow_provider_grid.provider_info import get_provider_info
from benchmarks.site import Row, Site, compared, site
from tests.support.airflow import airflow_stack, connection_json

TASKS = 20
_DAG = """
from airflow.sdk import DAG
%s

with DAG(%r, max_active_tasks=%d):
    for number in range(%d):
        %s
"""
_TASKS = {
    "ours": (
        "from airflow_provider_grid.operators import SlurmJobOperator",
        "SlurmJobOperator(task_id=f'job{number}', conn_id='slurm', command='sleep 3; echo done')",
    ),
    "theirs": (
        "from airflow.providers.ssh.operators.ssh import SSHOperator",
        "SSHOperator(task_id=f'job{number}', ssh_conn_id='ssh', cmd_timeout=600, "
        "command='sbatch --wait --wrap \"sleep 3; echo done\"')",
    ),
}


def _counters(place: Site, airflow: Any) -> tuple[float, int, int]:
    """Return the CPU seconds of the executor's workers and their tasks, the calls to the API, and the SSH sessions."""
    workers = psutil.Process(airflow.processes["scheduler"].pid).children(recursive=True)
    calls = re.findall(r" path=/execution/|[A-Z] /execution/", airflow.output("api-server"))
    sessions = (place.ssh.folder / "log").read_text().count("Starting session")
    return sum(sum(worker.cpu_times()[:4]) for worker in workers), len(calls), sessions


def _cost(place: Site, airflow: Any, dag_id: str) -> list[float]:
    airflow.trigger(dag_id).wait()
    time.sleep(5)
    before = _counters(place, airflow)
    airflow.trigger(dag_id).wait()
    time.sleep(5)
    return [(after - start) / TASKS for start, after in zip(before, _counters(place, airflow), strict=True)]


def airflow_cost() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as dags, site() as place:
        for name, (imports, task) in _TASKS.items():
            Path(dags, f"{name}.py").write_text(_DAG % (imports, name, TASKS, TASKS, task))
        url, settings = place.routes["SSH"]
        ssh = {"conn_type": "ssh", "host": "127.0.0.1", "port": place.ssh.port, "login": "root"}
        ssh["extra"] = {"key_file": str(place.ssh.key_file), "allow_agent": False, "host_key": place.ssh.host_key}
        variables = {"AIRFLOW_CONN_SLURM": connection_json(url, **settings), "AIRFLOW_CONN_SSH": json.dumps(ssh)}
        variables["AIRFLOW__GRID__SHORTEST_DEFERRAL"] = get_provider_info()["config"]["grid"]["options"][
            "shortest_deferral"
        ]["default"]
        with airflow_stack([dags], AIRFLOW__CORE__PARALLELISM="4", **variables) as airflow:
            ours, theirs = (_cost(place, airflow, name) for name in _TASKS)
    yield compared("worker CPU of a deferred task", ours[0], "SSHOperator", theirs[0], 2.5, "s")
    for index, (what, most) in enumerate([("calls to the execution API", 14), ("SSH sessions", 3)], 1):
        against = f"SSHOperator: {theirs[index]:.1f}"
        yield Row(f"its {what}", f"{ours[index]:.1f}", against, f"at most {most}", ours[index] <= most)
