"""Airflow's side of a task, from a worker or a triggerer: its state, its XComs and its log."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

from airflow.sdk.bases.xcom import BaseXCom

from airflow_provider_grid.links import JobLink
from gridjobs import JobStatus
from gridjobs.engine.running import Reporter

P = ParamSpec("P")
T = TypeVar("T")
# The states that a person's clear or mark leaves. None is a cleared task, or one that has been deleted.
GIVEN_UP = frozenset({None, "failed", "success", "skipped", "upstream_failed", "removed", "restarting"})


@functools.cache
def _threads(pid: int) -> ThreadPoolExecutor:
    # Our own, so that hundreds of triggers queueing for the API server starve nobody of the loop's threads.
    return ThreadPoolExecutor(4, thread_name_prefix="gridjobs-airflow")


async def off_loop(call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Make one of Airflow's blocking calls. Unlike its async ones, these work in every kind of process."""
    work = functools.partial(contextvars.copy_context().run, call, *args, **kwargs)
    return await asyncio.get_running_loop().run_in_executor(_threads(os.getpid()), work)


class TaskView:
    """One task instance. Its calls block."""

    def __init__(self, ti: Any) -> None:
        map_index = -1 if ti.map_index is None else ti.map_index
        self._key = {"dag_id": ti.dag_id, "task_id": ti.task_id, "run_id": ti.run_id, "map_index": map_index}

    def state(self) -> str | None:
        from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

        dag_id, task_id, run_id, map_index = self._key.values()
        found = RuntimeTaskInstance.get_task_states(dag_id, map_index, task_ids=[task_id], run_ids=[run_id])
        state: str | None = next(iter(found.get(run_id, {}).values()), None)
        return state

    # Notes are small and frequent, so they stay in the database whatever the XCom backend.
    def note(self, key: str) -> Any:
        return BaseXCom.get_one(key=key, **self._key)

    def set_note(self, key: str, value: Any) -> None:
        BaseXCom.set(key, value, **self._key)


class TaskReporter(Reporter):
    """Writes to the task's log, and keeps its link at the latest job that has a page."""

    def __init__(self, logger: Any, task: TaskView | None) -> None:
        super().__init__(logger)
        self.url = ""
        self._task = task

    async def changed(self, cluster: str, status: JobStatus) -> None:
        if status.url and status.url != self.url:
            self.url = status.url
            if self._task:
                await off_loop(self._task.set_note, JobLink().xcom_key, status.url)
