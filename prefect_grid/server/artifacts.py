"""Shows each job on the run's page: a table of its facts, and for an array a progress bar."""

from __future__ import annotations

import asyncio
import contextlib
import html
import re
import time
from dataclasses import replace
from typing import Any
from uuid import UUID

from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate

from gridjobs import JobState, JobStatus
from gridjobs.engine import digest
from gridjobs.engine.running import Reporter, happened, spawn, usage_summary
from prefect_grid.server.api import Server

_PROGRESS_SECONDS = 5
# The ids are saved with the record, so those of ended jobs go once there are so many.
_MOST_SHOWN = 200


def _cell(text: str) -> str:
    return re.sub(r"([\\`*\[\]|])", r"\\\1", html.escape(" ".join(text.split())[:1000], quote=False))


def table_of(cluster: str, status: JobStatus) -> str:
    times = {"Submitted": status.submitted_at, "Started": status.started_at, "Ended": status.ended_at}
    rows = {
        "Name": status.name,
        "Cluster": cluster,
        "State": status.state.value,
        "Details": happened(status),
        "Exit code": "" if status.exit_code is None else str(status.exit_code),
        **{label: moment.isoformat(" ", "seconds") for label, moment in times.items() if moment},
        "Usage": usage_summary(status) if status.state.ended else "",
        "Page": status.url or "",
        "Handle": str(status.handle),
    }
    lines = [f"| {label} | {_cell(text)} |" for label, text in rows.items() if text]
    return "\n".join([f"| Job | {_cell(status.handle.id)} |", "| --- | --- |", *lines])


class ArtifactReporter(Reporter):
    """`shown` gets the ids of the artifacts, so that whoever takes over the wait updates the same ones.

    Statuses are shown in the background, and only the latest of each job, so a slow server holds up no wait.
    """

    def __init__(
        self, logger: Any, server: Server, flow_run_id: UUID | None, task_run_id: UUID | None, shown: dict[str, UUID]
    ) -> None:
        super().__init__(logger)
        self._server = server
        self._owner: dict[str, Any] = {"flow_run_id": flow_run_id, "task_run_id": task_run_id}
        self._shown = shown
        self._last: dict[str, tuple[object, float]] = {}
        self._latest: dict[str, tuple[str, JobStatus]] = {}
        self._stale: set[str] = set()
        self._is_in_line = False
        self._showing: asyncio.Task[None] | None = None

    async def changed(self, cluster: str, status: JobStatus) -> None:
        if not status.handle.refs or not any(self._owner.values()):
            return
        job = digest(str(status.handle), 12)
        self._latest[job] = cluster, status
        self._stale.add(job)
        if self._showing is None or self._showing.done():
            self._showing = spawn(self._show_stale(self._server.leisure))

    async def show_cancelled(self) -> None:
        """Mark the live jobs, which have been told to stop and will not be watched doing so."""
        for cluster, status in list(self._latest.values()):
            if not status.state.ended:
                await self.changed(cluster, replace(status, state=JobState.CANCELLED, reason="along with its task"))

    async def flush(self, timeout: float | None = None) -> None:
        if self._showing is not None and self._is_in_line:
            # The task's end must not wait behind the news of all the others.
            self._showing.cancel()
            self._showing = spawn(self._show_stale(contextlib.nullcontext()))
        if self._showing is not None:
            try:
                await asyncio.wait([self._showing], timeout=timeout)
            finally:
                self._showing.cancel()

    async def _show_stale(self, turn: contextlib.AbstractAsyncContextManager[None]) -> None:
        while self._stale:
            self._is_in_line = True
            async with turn:
                self._is_in_line = False
                job = self._stale.pop()
                cluster, status = self._latest[job]
                try:
                    await self._show_job(job, cluster, status)
                except Exception as error:
                    self.warning(f"Could not show the status of job {status.handle.id}: {error}")
                if status.state.ended and len(self._shown) > _MOST_SHOWN:
                    for name in (job, f"{job} progress"):
                        self._shown.pop(name, None)

    async def _show_job(self, job: str, cluster: str, status: JobStatus) -> None:
        title = _cell(f"Job {status.handle.id} on {cluster}")
        # The table changes only with the state, to spare the server. The log has the reasons.
        gist = status.state, status.cause
        last, shown_at = self._last.get(job, (None, 0))
        if gist != last:
            await self._show(job, "markdown", self.masked(table_of(cluster, status)), title)
        elif not status.elements or time.monotonic() - shown_at < _PROGRESS_SECONDS:
            return
        self._last[job] = gist, time.monotonic()
        if status.elements:
            ended, total = sum(item.state.ended for item in status.elements.values()), len(status.elements)
            await self._show(f"{job} progress", "progress", 100 * ended / total, f"{title}: {ended} of {total} ended")

    async def _show(self, name: str, kind: str, data: object, description: str) -> None:
        if known := self._shown.get(name):
            change = ArtifactUpdate(data=data, description=description)
            await self._server.call(lambda client: client.update_artifact(known, change), patience=0)
        else:
            new = ArtifactCreate(type=kind, data=data, description=description, **self._owner)
            self._shown[name] = (await self._server.call(lambda client: client.create_artifact(new), patience=0)).id
