"""Who a task is: to the life cycle, and to whoever looks at its jobs on the cluster."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from airflow.providers.common.compat.sdk import conf

from airflow_provider_grid.compat.database import TaskKey
from airflow_provider_grid.compat.workers import base_url, is_in_dag_test
from gridjobs.engine.running import Turn

# A task also starts over, a few times at most in each try, when its data has changed.
_EPOCHS_PER_TRY = 100


def installation() -> str:
    """Return this Airflow's name. Two must never have the same, so the default is narrow where it is in doubt."""
    if name := conf.get("grid", "installation", fallback=None):
        return str(name)
    address = urlsplit(base_url())
    if "." in (host := address.hostname or "") and host not in ("127.0.0.1", "0.0.0.0"):
        return address.netloc.rpartition("@")[2] + address.path.rstrip("/")
    return f"{socket.gethostname()}:{os.environ.get('AIRFLOW_HOME') or os.path.expanduser('~/airflow')}"


def turn_of(operator: Any, ti: Any) -> Turn:
    if ti is None:
        return Turn(label=operator.task_id)
    task = TaskKey.of(ti)
    origin = {"airflow": installation(), "dag": task.dag_id, "run": task.run_id, "task": task.task_id}
    origin["index"] = str(task.map_index)
    if not operator.wait_for_completion or is_in_dag_test(ti):
        origin["keep"] = "detached"
    elif operator.key is not None:
        origin["keep"] = "key"
    # A clear raises max_tries, and a retry does not.
    cleared_after = max(ti.max_tries - (operator.retries or 0), 0) if ti.try_number > 1 else 0
    return Turn(
        try_id=str(ti.try_number),
        generation=str(ti.max_tries),
        label=str(task),
        siblings=f"{task._replace(map_index=-1)}/{ti.max_tries}" if task.map_index >= 0 else "",
        origin=origin,
        first_epoch=cleared_after * _EPOCHS_PER_TRY,
    )


def task_in(origin: Mapping[str, str]) -> TaskKey:
    return TaskKey(origin["dag"], origin["run"], origin["task"], int(origin["index"]))
