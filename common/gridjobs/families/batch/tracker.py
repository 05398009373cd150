"""The status of jobs: from the controller while it has them, and from the accounting database after that."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gridjobs.concurrency import each
from gridjobs.families.batch.accounting import Accounting
from gridjobs.families.batch.notes import Note, Notes
from gridjobs.families.batch.records import (
    Record,
    by_cluster,
    by_task,
    for_ids,
    lookup_id,
    native_index,
    native_indices,
)
from gridjobs.families.batch.scheduler import AnyScheduler
from gridjobs.families.batch.statuses import status_of
from gridjobs.model import ElementStatus, JobRef, JobState, JobStatus
from gridjobs.model.errors import GridError, Unavailable

_FORGET_AFTER = 600.0
# The database hears of an end a little after the controller. A job that ran this long is worth waiting for it, and so
# is a failure, whose true cause it may know.
_WORTH_USAGE_SECONDS = 10
_USAGE_PAUSES = (0.2, 0.5, 1.0)
_USAGE_TIMEOUT = 10.0
_USAGE_REST = 60.0
_NOT_NOTED = ("cpus", "memory", "submitted", "user", "partition")
_NONE: frozenset[int | None] = frozenset()


@dataclass(slots=True)
class TrackedJob:
    """`records` are by native task, with a plain job's under None. `answer` is what the controller last said.

    `awaited`: the missing tasks that are known to have started, and until when their end is looked for.
    """

    records: dict[int | None, Record] = field(default_factory=dict)
    answer: Sequence[Record] | None = None
    status: JobStatus | None = None
    missing: frozenset[int | None] = _NONE
    missing_since: float | None = None
    awaited: Mapping[int | None, tuple[Note, float]] | None = None
    is_whole: bool = False
    asked_at: float = 0.0


class Tracker:
    """Keeps what it has seen of each job, as an array's first tasks may be forgotten before the last have run."""

    def __init__(
        self, scheduler: AnyScheduler, accounting: Accounting, lost_after: float, notes: Notes | None = None
    ) -> None:
        self._notes = notes
        self._scheduler = scheduler
        self._accounting = accounting
        self._lost_after = lost_after
        self._pruned_at = time.monotonic()
        self._no_usage_until = 0.0
        self.jobs: dict[JobRef, TrackedJob] = {}
        self.newest_at = 0.0
        """When a queued job was last seen for the first time."""

    async def status(self, refs: Sequence[JobRef]) -> dict[JobRef, JobStatus | GridError]:
        answers: dict[JobRef, JobStatus | GridError] = {}
        for cluster, group in by_cluster(refs).items():
            try:
                answers |= await self._status(group, cluster)
            except GridError as error:
                if len(group) == len(refs):
                    raise
                answers |= dict.fromkeys(group, Unavailable(str(error)))
        self._prune()
        return answers

    async def _status(self, refs: Sequence[JobRef], cluster: str) -> dict[JobRef, JobStatus | GridError]:
        current = await self._scheduler.current(dict.fromkeys(map(lookup_id, refs)), cluster)
        now = time.monotonic()
        answers: dict[JobRef, JobStatus | GridError] = {}
        changed: dict[JobRef, TrackedJob] = {}
        for count, ref in enumerate(refs, 1):
            job = self.jobs.get(ref) or self.jobs.setdefault(ref, TrackedJob())
            job.asked_at, answer = now, current.get(lookup_id(ref), ())
            if job.status and job.is_whole and (answer is job.answer or answer == job.answer):
                answers[ref] = job.status
            else:
                _take(job, ref, answer)
                changed[ref] = job
            if count % (200 if changed else 1000) == 0:
                await asyncio.sleep(0)
        trouble = await self._complete(changed, cluster)
        for count, (ref, job) in enumerate(changed.items(), 1):
            if job.missing and trouble:
                answers[ref] = Unavailable(f"Job {ref.id} has left the queue, and {trouble}")
            elif status := self._conclude(ref, job):
                answers[ref] = status
            if count % 200 == 0:
                await asyncio.sleep(0)
        return answers

    async def _complete(self, jobs: Mapping[JobRef, TrackedJob], cluster: str) -> GridError | None:
        """Add what the queue does not tell. A job's own word on its end is quicker to get than the database's."""
        if (notes := self._notes) is None:
            return await self._ask_database(jobs, cluster)
        gone = [ref for ref, job in jobs.items() if job.missing]
        noted = dict(zip(gone, await each(notes.of, gone, 8), strict=True))
        for ref in gone:
            _add(jobs[ref], ref, (note for note in noted[ref] if note.kind in ("end", "parked") and ref.token))
            self._await_ends(jobs[ref], ref, (note for note in noted[ref] if note.kind == "start"))
        trouble = await self._ask_database(jobs, cluster)
        for ref in gone:
            for kinds in (("end", "parked"), ("cancel",)):
                _add(jobs[ref], ref, (note for note in noted[ref] if note.kind in kinds))
            overdue = (note for note, until in (jobs[ref].awaited or {}).values() if until <= time.monotonic())
            _add(jobs[ref], ref, () if trouble else (replace(note, kind="lost") for note in overdue))
        return trouble

    def _await_ends(self, job: TrackedJob, ref: JobRef, starts: Iterable[Note]) -> None:
        until, before = time.monotonic() + self._lost_after, job.awaited or {}
        missing = ((task, note) for task, note in by_task(ref, starts).items() if task in job.missing)
        job.awaited = {task: before.get(task, (note, until)) for task, note in missing}

    async def _ask_database(self, jobs: Mapping[JobRef, TrackedJob], cluster: str) -> GridError | None:
        """Add what only the database has: purged jobs, which must be asked for, and usage, which may."""
        if any(job.missing for job in jobs.values()):
            try:
                await self._add_accounted({r: j for r, j in jobs.items() if j.missing or _lacks_usage(j)}, cluster)
            except GridError as error:
                return error
        elif time.monotonic() >= self._no_usage_until:
            try:
                async with asyncio.timeout(_USAGE_TIMEOUT):
                    await self._add_usage(jobs, cluster)
            except (GridError, TimeoutError):
                self._no_usage_until = time.monotonic() + _USAGE_REST
        return None

    async def _add_usage(self, jobs: Mapping[JobRef, TrackedJob], cluster: str) -> None:
        for pause in (0, *_USAGE_PAUSES):
            jobs = {r: job for r, job in jobs.items() if _lacks_usage(job) and (not pause or _worth_usage(r, job))}
            if not jobs or not self._accounting.exists:
                return
            await asyncio.sleep(pause)
            await self._add_accounted(jobs, cluster)

    async def _add_accounted(self, jobs: Mapping[JobRef, TrackedJob], cluster: str) -> None:
        ids = dict.fromkeys(map(lookup_id, jobs))
        past = for_ids(await self._accounting.records(ids, cluster), ids)
        for ref, job in jobs.items():
            _add(job, ref, past.get(lookup_id(ref), ()), self._scheduler.told_by_history)

    def _conclude(self, ref: JobRef, job: TrackedJob) -> JobStatus | None:
        records = {task: record for task, record in job.records.items() if task not in job.missing}
        records |= {task: note for task, (note, _) in (job.awaited or {}).items() if task in job.missing}
        job.missing_since = (job.missing_since or time.time()) if job.missing else None
        if not records:
            return None
        gaps = {
            task: self._gap(job, task, records.values()) for task in job.missing - records.keys() if task is not None
        }
        is_new, job.is_whole = job.status is None, not job.missing and not _lacks_usage(job)
        job.status = status_of(self._scheduler, ref, records, gaps)
        if is_new and job.status.state is JobState.QUEUED:
            self.newest_at = time.monotonic()
        return job.status

    def _gap(self, job: TrackedJob, task: int, others: Collection[Record]) -> ElementStatus:
        """Schedulers keep no record of a task that was cancelled alone before its start."""
        since, title = job.missing_since or time.time(), self._scheduler.settings.title
        if all(record.is_over for record in others):
            since = min(since, max(record.ended for record in others) or since)
        if time.time() - since < self._lost_after:
            return ElementStatus(state=JobState.QUEUED, reason=f"{title} does not know this element just now")
        last = job.records.get(task)
        if self._accounting.exists and last and not last.nodes:
            return ElementStatus(state=JobState.CANCELLED, reason="it left the queue without having started")
        return ElementStatus(state=JobState.LOST, reason=f"{title} has no record of this element")

    async def record(self, ref: JobRef, element: int | None) -> Record | None:
        """Return the latest record of a job or an element, asking only if it has not been seen to start."""
        task = None if element is None else native_index(ref, element)
        if ref not in self.jobs or task not in self.jobs[ref].records:
            await self.status([ref])
        with contextlib.suppress(KeyError):
            return self.jobs[ref].records[task]
        return None

    def _prune(self) -> None:
        now = time.monotonic()
        if now - self._pruned_at > _FORGET_AFTER:
            self._pruned_at = now
            self.jobs = {ref: job for ref, job in self.jobs.items() if now - job.asked_at < _FORGET_AFTER}


def _take(job: TrackedJob, ref: JobRef, answer: Sequence[Record]) -> None:
    fresh = by_task(ref, answer)
    for task, record in fresh.items():
        known = job.records.get(task)
        if not (known and known.accounted and (known.state, known.ended) == (record.state, record.ended)):
            job.records[task] = record
    expected = {*native_indices(ref), *job.records} or {None}
    job.answer, job.is_whole = answer, False
    job.missing = (
        frozenset(
            task for task in expected if task not in fresh and not (task in job.records and job.records[task].is_over)
        )
        or _NONE
    )


def _add(job: TrackedJob, ref: JobRef, records: Iterable[Record], told: Sequence[str] = ()) -> None:
    """Take the ends of missing tasks, and of ended ones the fields that are `told` only here."""
    for task, record in by_task(ref, records).items():
        known = job.records.get(task)
        if not record.is_over:
            continue  # The database is behind, or has missed the end.
        if task is None and job.records and known is None:
            continue  # An array's task that the database still takes for a plain job.
        awaited = job.awaited.get(task) if job.awaited and task in job.missing else None
        if awaited and record.accounted and record.exit_code == 0 and time.monotonic() < awaited[1]:
            continue  # A success would have noted its end. This may be one of a parallel job's parts.
        if task in job.missing or (known is None and None not in job.records):
            job.records[task] = record
        elif known and known.is_over and record.accounted and _is_same_run(known, record):
            used = {name: getattr(record, name) for name in (*told, *_NOT_NOTED * isinstance(known, Note))}
            job.records[task] = replace(known, accounted=True, **used)
    job.missing = frozenset(t for t in job.missing if t not in job.records or not job.records[t].is_over)
    if None not in job.records and job.records:
        job.missing -= {None}


def _is_same_run(known: Record, accounted: Record) -> bool:
    if isinstance(known, Note):
        return accounted.started <= known.started and known.ended <= accounted.ended
    return known.started == accounted.started


def _lacks_usage(job: TrackedJob) -> bool:
    records = job.records.values()
    return all(record.is_over for record in records) and any(r.nodes and not r.accounted for r in records)


def _worth_usage(ref: JobRef, job: TrackedJob) -> bool:
    """With `steps`, the script starts parts whose failure it may pass over."""
    return any(
        not record.accounted
        and (
            record.ended - record.started >= _WORTH_USAGE_SECONDS
            or record.exit_code
            or record.signal
            or record.is_worth_accounting
            or ref.get("steps")
        )
        and time.time() - record.ended < 60
        for record in job.records.values()
    )
