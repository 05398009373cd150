"""Jobs that were sent under one key. One wins its claim, and the handle of any of them stands for that one."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from gridjobs.concurrency import each
from gridjobs.families.batch.lookup import Lookup
from gridjobs.families.batch.records import id_order
from gridjobs.families.batch.seals import KeyFolder
from gridjobs.families.batch.tracker import Tracker
from gridjobs.launch.seal import CUT_CODE, TWIN_CODE
from gridjobs.model import Cause, ElementStatus, JobRef, JobState, JobStatus, split_job_name
from gridjobs.model.errors import GridError, Rejected, Unavailable

E = TypeVar("E", bound=ElementStatus)
Answers = dict[JobRef, JobStatus | GridError]
# A queued job may have lost already. Looking costs a read, so the queued take turns.
_LOOKS_AT_ONCE = 8
_LOOK_SECONDS = 1.0
_MOST_REMEMBERED = 50_000


def _stood_down(status: JobStatus) -> bool:
    """Say whether a job has ended, wherever it ran, as one does that never began the user's program."""
    if status.elements is None:
        return status.exit_code in (TWIN_CODE, CUT_CODE)
    codes = {item.exit_code for item in status.elements.values()} - {None}
    return bool(codes) and codes <= {TWIN_CODE, CUT_CODE}


def _was_not_launched(status: JobStatus) -> bool:
    """Such a job has claimed nothing, so a twin may still run in its place."""
    return status.cause is Cause.NEVER_STARTED and not _stood_down(status)


def _never_ran(status: JobStatus) -> bool:
    was_withdrawn = status.state is JobState.CANCELLED and status.started_at is None
    return was_withdrawn or _stood_down(status) or _was_not_launched(status)


class _OtherSpec(Exception):
    pass


def _refused(status: JobStatus, reason: str) -> JobStatus:
    def refuse(item: E) -> E:
        verdict: dict[str, Any] = {"cause": Cause.NEVER_STARTED, "exit_code": None, "reason": reason}
        return replace(item, **verdict) if item.exit_code == TWIN_CODE else item

    elements = status.elements
    return status.with_elements({i: refuse(item) for i, item in elements.items()}) if elements else refuse(status)


def _rank(status: JobStatus) -> tuple[bool, bool, bool, tuple[int, str]]:
    never_ran = status.started_at is None
    return never_ran and status.state.ended, never_ran, not status.state.ended, id_order(status.handle.id)


class Twins:
    def __init__(self, tracker: Tracker, folder_of: Callable[[JobRef], KeyFolder | None], lookup: Lookup) -> None:
        self._tracker = tracker
        self._folder_of = folder_of
        self._lookup = lookup
        self._winners: dict[JobRef, JobRef] = {}
        self._settled: dict[JobRef, None] = {}
        self._turn = 0
        self._looked_at = -_LOOK_SECONDS

    def winner(self, ref: JobRef) -> JobRef:
        return self._winners.get(ref, ref) if self._winners else ref

    def view_of(self, refs: Collection[JobRef]) -> Collection[JobRef]:
        return _Winners(refs, self.winner)

    async def status(self, refs: Sequence[JobRef]) -> Answers:
        answers = await self._answers(refs)
        queued, ended = [], []
        for ref, answer in answers.items():
            if isinstance(answer, GridError) or not ref.token:
                continue
            if answer.state is JobState.QUEUED:
                queued.append(ref)
            elif _never_ran(answer):
                ended.append(ref)
        suspects = [
            ref for ref in (*ended, *self._next_of(queued)) if ref not in self._settled and ref.sealed is not False
        ]

        async def resolve(ref: JobRef) -> JobRef | None:
            status = answers[ref]
            assert isinstance(status, JobStatus)
            try:
                return ref if await self._resolve(ref, status) else None
            except _OtherSpec as error:
                answers[ref] = _refused(status, str(error)) if _stood_down(status) else status
            except GridError as error:
                if status.state is not JobState.QUEUED and not isinstance(error, Rejected):
                    answers[ref] = Unavailable(f"Cannot tell whether job {ref.id} has a twin: {error}")
            return None

        if moved := [ref for ref in await each(resolve, suspects, 8) if ref]:
            answers = {ref: answer for ref, answer in answers.items() if ref not in moved} | await self._answers(moved)
        return answers

    async def _answers(self, refs: Sequence[JobRef]) -> Answers:
        if not self._winners or self._winners.keys().isdisjoint(refs):
            return await self._tracker.status(refs)
        found = await self._tracker.status(list(dict.fromkeys(map(self.winner, refs))))
        return {ref: found[winner] for ref in refs if (winner := self.winner(ref)) in found}

    def _next_of(self, queued: Sequence[JobRef]) -> Sequence[JobRef]:
        if not queued or time.monotonic() - self._looked_at < _LOOK_SECONDS:
            return ()
        self._looked_at, start = time.monotonic(), self._turn % len(queued)
        self._turn += _LOOKS_AT_ONCE
        return queued if len(queued) <= _LOOKS_AT_ONCE else queued[start : start + _LOOKS_AT_ONCE]

    async def _resolve(self, ref: JobRef, status: JobStatus) -> bool:
        """Find out who has won a job's key, and say whether that changes the answer for it."""
        folder, before, stood_down = self._folder_of(ref), self.winner(ref), _stood_down(status)
        owner = await folder.owner() if folder else None
        if owner == before.id or (owner is None and not stood_down and not _was_not_launched(status)):
            self._remember(ref, before, for_good=owner is not None or status.state.ended)
            return False
        # The parts of a heterogeneous job share its name, and are no twins.
        ids = [owner] if owner else () if ref.get("het") else await self._lookup.ids_under(ref, self._name_of(ref))
        others = [replace(ref, id=job_id) for job_id in ids if job_id != before.id and self._lookup.is_id(job_id)]
        answers = await self._tracker.status(others) if others else {}
        for answer in answers.values():
            if isinstance(answer, GridError):
                raise answer
        known = {twin: answer for twin, answer in answers.items() if isinstance(answer, JobStatus)}
        is_out = _stood_down if stood_down else _never_ran
        rivals = [twin for twin, answer in known.items() if owner or not is_out(answer)]
        winner = min(rivals, key=lambda twin: _rank(known[twin]), default=others[0] if owner and stood_down else None)
        if winner is None:
            self._remember(ref, before, for_good=status.state.ended)
            return False
        if self._differ(ref, winner):
            raise _OtherSpec(f"its key was claimed first by job {winner.id}, which has another spec")
        self._remember(ref, winner, for_good=bool(owner))
        if owner and not status.state.ended:
            await self._lookup.dismiss(before)
        return True

    def _name_of(self, ref: JobRef) -> str:
        job = self._tracker.jobs.get(ref)
        return next((record.name for record in job.records.values() if record.name), "") if job else ""

    def _differ(self, ref: JobRef, twin: JobRef) -> bool:
        one, other = (split_job_name(self._name_of(job))[2] for job in (ref, twin))
        return bool(one and other and one != other)

    def _remember(self, ref: JobRef, winner: JobRef, *, for_good: bool) -> None:
        if winner != ref:
            self._winners[ref] = winner
        else:
            self._winners.pop(ref, None)
        if for_good:
            self._settled[ref] = None
        for old in list(itertools.islice(self._settled, max(len(self._settled) - _MOST_REMEMBERED, 0))):
            del self._settled[old]
            self._winners.pop(old, None)


class _Winners(Collection[JobRef]):
    """A live view, as the watched jobs come and go."""

    def __init__(self, refs: Collection[JobRef], winner: Callable[[JobRef], JobRef]) -> None:
        self._refs = refs
        self._winner = winner

    def __iter__(self) -> Iterator[JobRef]:
        return map(self._winner, self._refs)

    def __len__(self) -> int:
        return len(self._refs)

    def __contains__(self, ref: object) -> bool:
        return any(ref == other for other in self)
