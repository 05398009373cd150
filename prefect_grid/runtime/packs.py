"""Calls of one function that come at about the same time share a pack, while each stays a task run of its own.

Who shares with whom is a matter of chance, so a pack's record lists its calls. On a later try, each call looks for
its own seat there, and only one that finds none, or a failure, joins a new pack.
"""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from gridjobs import Cause, JobSpec, JobState, JobStatus
from gridjobs.engine import Arguments, discard, is_inline
from gridjobs.engine.running import Done, Elements, RunOptions, done_of, drive, finish, first_of, spawn
from prefect_grid.runtime.calls import Call, leave
from prefect_grid.runtime.clusters import ClustersOrBlocks
from prefect_grid.runtime.matching import Wish
from prefect_grid.server.artifacts import ArtifactReporter
from prefect_grid.server.records import Document

# A pack that is not full leaves when no call has come for so long, or the first has waited that long.
_QUIET_SECONDS = 2.0
_LONGEST_SECONDS = 60.0
_PREFIX = re.compile(r"\[(\d+)\] ")


@dataclass(frozen=True, kw_only=True)
class Packable:
    """One call. `spec` is its job if it ran alone, and `spec_for` makes an array of it and its like."""

    spec: JobSpec
    arguments: Arguments
    spec_for: Callable[[Sequence[Arguments]], JobSpec]
    # Equal for calls that differ only in their arguments.
    kind: object
    on: ClustersOrBlocks
    options: RunOptions


@dataclass(frozen=True)
class _Member:
    call: Call
    job: Packable
    wish: Wish
    answer: asyncio.Future[Done]


class _Reporter(ArtifactReporter):
    """Gives each line of output to the task run whose element has printed it."""

    pack: _Pack

    def output(self, lines: Sequence[str]) -> None:
        for line in lines:
            found = _PREFIX.match(line)
            if found and (logger := self.pack.loggers.get(int(found[1]))):
                logger.info("%s", self.masked(line[found.end() :]))
            else:
                self.info(line)

    async def changed(self, cluster: str, status: JobStatus) -> None:
        self.pack.hear(cluster, status)
        await super().changed(cluster, status)


class _Pack:
    """Its job is driven for as long as one of its members waits. With a `document`, that is an earlier try's."""

    def __init__(self, first: Call, job: Packable, document: Document | None = None) -> None:
        self.is_boarding = document is None
        self.loggers: dict[int, Any] = {}
        self._waiting: dict[int, _Member] = {}
        self._told: dict[int, str] = {}
        self._ends: Elements | None = None
        self._arrived = asyncio.Event()
        self._last_to_leave: Call | None = None
        self._driver = spawn(self._drive(first.beside(), job, document))
        self._driver.add_done_callback(self._answer_the_rest)

    @property
    def is_usable(self) -> bool:
        return self._ends is not None or not (self._driver.done() or self._last_to_leave)

    async def answer(self, call: Call, job: Packable, wish: Wish, index: int | None = None) -> Done:
        index = next(reversed(self._waiting), -1) + 1 if index is None else index
        if self._ends is not None:
            return self._ends.done(index, has_outputs=bool(job.spec.outputs))
        member = self._waiting[index] = _Member(call, job, wish, asyncio.get_running_loop().create_future())
        self.loggers[index] = call.caller.logger
        self.is_boarding &= job.options.pack is not None and len(self._waiting) < job.options.pack.size
        self._arrived.set()
        try:
            return await member.answer
        except asyncio.CancelledError:
            self._waiting = {place: other for place, other in self._waiting.items() if other is not member}
            if not self._waiting and not self._driver.done():
                self.is_boarding, self._last_to_leave = False, call
                self._driver.cancel()
                await finish(asyncio.wait([self._driver]))
            raise

    def hear(self, cluster: str, status: JobStatus) -> None:
        """Answer those whose elements have succeeded and owe no files. One always stays to the job's end."""
        for index, member in list(self._waiting.items()):
            if (item := (status.elements or {}).get(index)) is None:
                continue
            if self._told.get(index) != status.handle.id:
                self._told[index] = status.handle.id
                member.call.caller.logger.info(
                    "This call is element %d of job %s on %s", index, status.handle.id, cluster
                )
            is_whole = item.state is JobState.SUCCEEDED and is_inline(item.result) and not member.job.spec.outputs
            if is_whole and len(self._waiting) > 1 and not status.state.ended and not member.answer.done():
                self._waiting.pop(index).answer.set_result(done_of(status.handle, index, item))

    async def _board(self) -> list[_Member]:
        end = time.monotonic() + _LONGEST_SECONDS
        while self.is_boarding and time.monotonic() < end:
            self._arrived.clear()
            if not await first_of(self._arrived.wait(), timeout=_QUIET_SECONDS):
                break
        self.is_boarding = False
        members = list(self._waiting.values())
        # Some may have left meanwhile.
        self._waiting = dict(enumerate(members))
        self.loggers = {index: member.call.caller.logger for index, member in self._waiting.items()}
        return members

    async def _drive(self, call: Call, job: Packable, document: Document | None) -> None:
        members = [] if document else await self._board()
        if document:
            spec, wish = job.spec.replace(array=len(document.contents.members)), Wish.for_slot(document.contents.slot)
        else:
            spec = await asyncio.to_thread(job.spec_for, [member.job.arguments for member in members])
            wish = Wish(name=uuid4().hex[:20])

        async def should_cancel() -> bool:
            hold.document.hurry.set()
            return self._last_to_leave is not None and await call.decides_as(self._last_to_leave)

        try:
            running = call.run(spec, job.on, job.options, wish=wish, reporter_type=_Reporter)
            async with call.scope.server, running as (run, hold):
                assert isinstance(run.reporter, _Reporter)
                run.reporter.pack = call.scope.packs[hold.document.contents.slot] = self
                await call.scope.seat(hold.document, [(member.call.caller, member.wish) for member in members])
                progress, reconnect = hold.document.progress, call.reconnect(job.on)
                driving = drive(run, should_cancel=should_cancel, progress=progress, reconnect=reconnect)
                done: Any = await first_of(driving, hold.replaced.wait())
        finally:
            if members:
                discard(spec)
        if isinstance(done, Done):
            self._ends = Elements(done)

    def _answer_the_rest(self, driver: asyncio.Task[None]) -> None:
        """Without an end or an error, a later try of the flow has taken over."""
        waiting, self._waiting, self.loggers, self._last_to_leave = self._waiting, {}, {}, None
        self.is_boarding, error = False, None if driver.cancelled() else driver.exception()
        for index, member in waiting.items():
            if member.answer.done():
                continue
            if self._ends is not None:
                member.answer.set_result(self._ends.done(index, has_outputs=bool(member.job.spec.outputs)))
            else:
                member.answer.set_exception(error or leave())


async def see_through(call: Call, job: Packable) -> Done:
    wish = await call.wish(job.spec, job.on, job.options)
    return await call.guarded(_in_a_pack(call, job, wish))


async def _in_a_pack(call: Call, job: Packable, wish: Wish) -> Done:
    scope, caller = call.scope, call.caller
    while seat := await scope.take_seat(caller, wish):
        document, index = seat
        stored = (document.contents.record or {}).get("try_id")
        pack = scope.packs.get(document.contents.slot)
        if pack is None or not pack.is_usable:
            pack = scope.packs[document.contents.slot] = _Pack(call, job, document)
        outcome = (done := await pack.answer(call, job, wish, index)).outcome
        has_run = outcome.state is not JobState.CANCELLED and outcome.cause is not Cause.NEVER_STARTED
        # A flow that wakes from a deferred wait meets the same failures again, as that is no new try.
        if outcome.state is JobState.SUCCEEDED or (has_run and caller.try_id(stored) == stored):
            return done
    kind = job.kind, caller.try_id(None), caller.map_id
    if (pack := scope.packs.get(kind)) is None or not pack.is_boarding:
        pack = scope.packs[kind] = _Pack(call, job)
    return await pack.answer(call, job, wish)
