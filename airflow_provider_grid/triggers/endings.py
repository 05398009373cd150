"""Tells an asset's watcher of the jobs that end on a cluster."""

from __future__ import annotations

import asyncio
import fnmatch
import functools
import json
from collections.abc import AsyncIterator, Sequence
from typing import Any

from airflow.triggers.base import TriggerEvent

from airflow_provider_grid.compat.calls import off_loop
from airflow_provider_grid.compat.database import read_variable, write_variable
from airflow_provider_grid.compat.triggers import BaseEventTrigger
from airflow_provider_grid.connections.address import ClusterAddress
from airflow_provider_grid.triggers.base import VERSION, patiently
from gridjobs import InvalidSpec, JobState, JobStatus
from gridjobs.engine import digest
from gridjobs.engine.running import Bookmark, check_version, client_of, newly_ended

# The triggerer stores an event within a second or two.
_HANDOVER_SECONDS = 5


class GridJobEndTrigger(BaseEventTrigger):
    """Fires once for each job whose name fits the pattern `name`, and that ends in one of `states`."""

    def __init__(
        self,
        conn_id: str | None = None,
        name: str = "*",
        states: str | Sequence[str] = "succeeded",
        interval: float = 60,
        version: int = VERSION,
        on: str | None = None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        wanted = sorted([states] if isinstance(states, str) else map(str, states))
        ends = [str(state) for state in JobState if state.ended]
        if not wanted or not set(wanted) <= set(ends):
            raise InvalidSpec(f"states must be among {', '.join(ends)}, and is {states!r}")
        if not interval >= 1:
            raise InvalidSpec("interval is a number of seconds, 1 at least")
        self.arguments: dict[str, Any] = {"conn_id": conn_id, "name": name, "states": wanted, "interval": interval}
        self.arguments |= {"version": version} | ({"on": on} if on else {})
        self._address = ClusterAddress(conn_id, on=on)

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow_provider_grid.triggers.GridJobEndTrigger", self.arguments

    def _matches(self, job: JobStatus) -> bool:
        return fnmatch.fnmatchcase(job.name, self.arguments["name"])

    async def _look(self, bookmark: Bookmark) -> tuple[list[JobStatus], Bookmark]:
        async with await self._address.acluster() as cluster:
            return await newly_ended(client_of(cluster).session, self._matches, bookmark)

    async def run(self) -> AsyncIterator[TriggerEvent]:
        check_version(self.arguments, VERSION, "trigger")
        conn_id, name, states = (self.arguments[key] for key in ("conn_id", "name", "states"))
        place = conn_id or self._address.on
        variable = f"gridjobs_watch_{digest(json.dumps([place, name, list(states)]), 26)}"
        about = f"gridjobs: the jobs {name!r} on {place} that a watcher has told of"
        stored = await patiently(self.log, "read the watcher's place", lambda: off_loop(read_variable, variable))
        bookmark = Bookmark.from_dict(json.loads(stored or "{}"))
        while True:
            look = functools.partial(self._look, bookmark)
            ended, bookmark = await patiently(self.log, f"list the jobs on {place}", look)
            for job in (jobs := [job for job in ended if job.state in states]):
                payload = {"conn_id": conn_id, "job_id": job.handle.id, "handle": str(job.handle), "name": job.name}
                yield TriggerEvent({**payload, "state": str(job.state), "exit_code": job.exit_code})  # type: ignore[no-untyped-call]
            # Saved after the events, so that a crash between the two repeats one rather than loses it.
            await asyncio.sleep(_HANDOVER_SECONDS if jobs else 0)
            save = functools.partial(off_loop, write_variable, variable, json.dumps(bookmark.to_dict()), about)
            await patiently(self.log, "save the watcher's place", save)
            await asyncio.sleep(self.arguments["interval"])
