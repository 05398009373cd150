"""Airflow's side of a task, from a worker or a triggerer: its state, its XComs and its log."""

from __future__ import annotations

from typing import Any

from airflow_provider_grid.compat import database
from airflow_provider_grid.compat.calls import off_loop
from airflow_provider_grid.links import LINK_KEY
from gridjobs import JobStatus
from gridjobs.engine.running import Reporter

# No try follows these unless a person clears the task.
ENDED = frozenset({"failed", "success", "skipped", "upstream_failed", "removed", "gone"})
# The states that a person's clear, mark or delete leaves.
GIVEN_UP = ENDED | {None, "restarting"}


class TaskView:
    """One task instance. Its calls block."""

    def __init__(self, ti: Any) -> None:
        self.key = database.TaskKey.of(ti)

    def state(self) -> str | None:
        return database.state_of(self.key)

    def note(self, key: str) -> Any:
        return database.read_xcom(self.key, key)

    def set_note(self, key: str, value: Any) -> None:
        database.write_xcom(self.key, key, value)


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
                await off_loop(self._task.set_note, LINK_KEY, status.url)
