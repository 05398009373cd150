"""Turns the cluster's word on a handle's packs into the status of its elements, by reading the packs' logs."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from gridjobs.client import closings
from gridjobs.client.packs import verdicts
from gridjobs.client.packs.layout import Place, places
from gridjobs.client.session import Session
from gridjobs.concurrency import each, first_of, spawn
from gridjobs.launch.pack_log import PackLog
from gridjobs.model import ElementStatus, JobState, JobStatus, Usage
from gridjobs.model.errors import AuthError, GridError, Unavailable

# Summing up a live array takes at most this share of the time, so that the cost grows only with its size.
_SHARE = 0.01
_AFTER_TROUBLE = 5.0
_PATIENT_TRIES = 5
log = logging.getLogger(__name__)


@dataclass
class _Pack:
    log: PackLog
    cursor: str | None = None
    ended: dict[int, ElementStatus] = field(default_factory=dict)
    final: dict[int, ElementStatus] | None = None


def _of_one_slot(packs: Iterable[ElementStatus], slots: int) -> Usage | None:
    """The cluster measures only whole packs."""
    usages = [pack.usage for pack in packs if pack.usage and pack.usage.peak_memory]
    most = max(usages, key=lambda usage: usage.peak_memory or 0, default=None)
    return most and Usage(peak_memory=(most.peak_memory or 0) // slots, memory=most.memory and most.memory // slots)


class PackReader:
    """Each call reads only what is new since the last."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._packs: dict[tuple[str, int], _Pack] = {}
        self.cost = 0.0
        """The CPU seconds that the last summing-up took."""

    async def status(self, by_pack: JobStatus, patience: float | None = None) -> JobStatus:
        """An outage is raised. For a pack that has ended, this waits until its log has arrived."""
        known, jobs = places(by_pack.handle), by_pack.elements or {}
        gone = by_pack.as_element() if by_pack.state is JobState.LOST else ElementStatus(state=JobState.QUEUED)
        closings.start_clocks(self._session, by_pack.handle, [pair for pair in jobs.items() if pair[0] in known])
        parts = await each(lambda place: self._elements(place, jobs.get(place.number, gone), patience), known.values())
        began = time.thread_time()
        status = by_pack.with_elements({index: item for part in parts for index, item in part.items()})
        status = replace(status, usage=_of_one_slot(jobs.values(), next(iter(known.values())).slots))
        self.cost = time.thread_time() - began
        if not by_pack.state.ended and (status.state.ended or by_pack.state is JobState.RUNNING):
            # The job's own end is still to come, and may yet say that an element was killed for its memory.
            reason = "" if status.state is JobState.QUEUED else status.reason
            return replace(status, state=by_pack.state, cause=None, exit_code=None, ended_at=None, reason=reason)
        return status

    async def _elements(self, place: Place, job: ElementStatus, patience: float | None) -> dict[int, ElementStatus]:
        key = place.ref.id, place.number
        pack = self._packs.get(key) or self._packs.setdefault(key, _Pack(PackLog(place.ref.token)))
        if pack.final is not None and job.state.ended:
            return pack.final
        try:
            if job.state.ended:
                job = await self._to_its_end(pack, place, job, patience)
            elif job.state is not JobState.QUEUED:
                await self._read_on(pack, place, job, patience)
        except (Unavailable, AuthError):
            raise
        except GridError as error:
            if job.state.ended and job.state is not JobState.CANCELLED:
                job = ElementStatus(state=JobState.LOST, reason=f"its pack's output cannot be read: {error}")
        if not job.state.ended:
            pack.final = None
            return verdicts.while_live(place, job, pack.log, pack.ended)
        pack.final = verdicts.at_the_end(place, job, pack.log, pack.ended)
        pack.log, pack.cursor, pack.ended = PackLog(place.ref.token), None, {}
        return pack.final

    async def _read_on(self, pack: _Pack, place: Place, job: ElementStatus, patience: float | None) -> None:
        session, read, more = self._session, pack.log, True
        while more:
            chunk = await session.call(
                lambda: session.backend.read(place.ref, place.number, pack.cursor, ended=job.state.ended),
                patience=patience,
            )
            starts, pack.cursor, more = read.starts, chunk.cursor, chunk.more
            read.feed(chunk.data)
            pack.ended = pack.ended if read.starts == starts else {}
            for index in read.ended.keys() - pack.ended.keys():
                pack.ended[index] = verdicts.of_end(read.ended[index], read.begun[index], job)
            await asyncio.sleep(0)

    async def _to_its_end(self, pack: _Pack, place: Place, job: ElementStatus, patience: float | None) -> ElementStatus:
        """Return the verdict on the pack's job, with its log read."""
        session, ref, tries = self._session, place.ref, 0
        # A killed job leaves no closing line to wait for. What it has finished must be seen all the same.
        was_killed = job.state is JobState.FAILED and bool(job.started_at) and not closings.is_due(session, ref, job)
        deadline = closings.deadline_for(session, ref, job)
        if job.state in (JobState.SUCCEEDED, JobState.FAILED):
            job = closings.judged(session, job, await closings.arrival_of(session, ref, place.number, job, patience))
        while True:
            await self._read_on(pack, place, job, patience)
            if was_killed and tries == _PATIENT_TRIES:
                log.warning(
                    "Job %s was killed. Waiting for lost_after, as its log may yet tell of more elements", ref.id
                )
            is_awaited = pack.log.summary is None and (was_killed or job.state is JobState.SUCCEEDED)
            if not (is_awaited and await closings.pause_until(deadline, tries := tries + 1)):
                return job


class PackFollower:
    """Keeps `status` up to date in the background, and calls `wake` when that or `trouble` has changed."""

    def __init__(self, session: Session, wake: Callable[[], None]) -> None:
        self.status: JobStatus | None = None
        self.trouble: GridError | None = None
        self._session = session
        self._wake = wake
        self._by_pack: JobStatus | None = None
        self._changed, self._ended = asyncio.Event(), asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def heed(self, by_pack: JobStatus) -> None:
        if by_pack != self._by_pack:
            self._by_pack = by_pack
            self._changed.set()
            if by_pack.state.ended:
                self._ended.set()
        if self._task is None:
            self._task = spawn(self._run())
            self._task.add_done_callback(lambda _: self._wake())
        elif self._task.done():
            self._task.result()

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _run(self) -> None:
        reader = PackReader(self._session)
        while (by_pack := self._by_pack) is not None:
            self._changed.clear()
            try:
                status, trouble = await reader.status(by_pack, patience=0), None
            except GridError as error:
                self.trouble = error
                self._wake()
                await asyncio.sleep(min(_AFTER_TROUBLE, self._session.backend.output_interval * 2))
                continue
            if status != self.status or self.trouble:
                self.status, self.trouble = status, trouble
                self._wake()
            if by_pack.state.ended:
                return
            await first_of(self._ended.wait(), timeout=reader.cost / _SHARE)
            is_running = by_pack.state is JobState.RUNNING
            await first_of(self._changed.wait(), timeout=self._session.backend.output_interval if is_running else None)
