"""The status of jobs: from the controller while it has them, and from the accounting database after that."""

from __future__ import annotations

import asyncio
import contextlib
import posixpath
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gridjobs.backends.slurm import states
from gridjobs.backends.slurm.accounting import Accounting
from gridjobs.backends.slurm.records import Record, for_ids
from gridjobs.backends.slurm.transport import Transport
from gridjobs.model.errors import GridError, Unavailable
from gridjobs.model.handle import JobHandle, JobRef
from gridjobs.model.status import ElementStatus, JobState, JobStatus

_FORGET_AFTER = 600.0
# The database hears of an end a little after the controller. A job that ran this long is worth waiting for it.
_WORTH_USAGE_SECONDS = 10
_USAGE_PAUSES = (0.2, 0.5, 1.0)
_USAGE_TIMEOUT = 10.0
_USAGE_REST = 60.0
_NONE: frozenset[int | None] = frozenset()
_WAITING = ElementStatus(state=JobState.QUEUED, reason="Slurm does not know this element just now")


@dataclass(slots=True)
class TrackedJob:
    """`records` are by native task, with a plain job's under None. `answer` is what the controller last said."""

    records: dict[int | None, Record] = field(default_factory=dict)
    answer: Sequence[Record] | None = None
    status: JobStatus | None = None
    missing: frozenset[int | None] = _NONE
    missing_since: float | None = None
    is_whole: bool = False
    asked_at: float = 0.0


def lookup_id(ref: JobRef) -> str:
    return ref.id.partition("_")[0]


def native_index(ref: JobRef, element: int) -> int:
    return ref.indices.index(element) if ref.get("index") and element in ref.indices else element


def _native_indices(ref: JobRef) -> Sequence[int]:
    return range(len(ref.indices)) if ref.get("index") else ref.indices


def is_same_job(ref: JobRef, record: Record) -> bool:
    """Ids wrap around, so the name decides. A job that was renamed since is known by its folder."""
    if not ref.token or not record.name or ref.token == record.token:
        return True
    return not record.token and posixpath.normpath(record.workdir or ".") == posixpath.normpath(ref.get("dir", "/"))


def by_task(ref: JobRef, records: Iterable[Record]) -> dict[int | None, Record]:
    """Sort the records of one job. Of several runs, the last counts."""
    job_id, _, task = ref.id.partition("_")
    own: dict[int | None, Record] = {}
    rest: dict[int | None, Record] = {}
    for record in records:
        if not is_same_job(ref, record):
            continue
        if record.array_id != job_id:
            own[None] = record
        elif record.tasks is not None and len(record.tasks) == 1:
            own[record.tasks[0]] = record
        else:
            rest |= dict.fromkeys(record.tasks or _native_indices(ref) or (0,), record)
    found = rest | own
    if ref.indices or len(found) > 1:
        # Until a task's start has reached the database, that shows the task as a plain job with the array's id.
        found.pop(None, None)
    return ({None: found[int(task)]} if int(task) in found else {}) if task else found


def status_of(handle: JobHandle, records: Mapping[int | None, Record], gaps: Mapping[int, ElementStatus]) -> JobStatus:
    """`gaps` stand in for the tasks of an array that have no record."""
    if None in records:
        return states.job_status(handle, records[None])
    ref = handle.refs[0]
    made: dict[int, ElementStatus] = {}
    tasks: dict[int, ElementStatus] = {}
    for task, record in records.items():
        if id(record) not in made:
            made[id(record)] = states.element_status(record)
        tasks[task or 0] = made[id(record)]
    tasks |= gaps
    if ref.indices:
        tasks = {index: tasks[task] for index, task in zip(ref.indices, _native_indices(ref), strict=True)}
    return states.array_status(handle, tasks, next(iter(records.values())))


class Tracker:
    """Keeps what it has seen of each job, as Slurm forgets the first tasks of an array before the last have run."""

    def __init__(self, transport: Transport, accounting: Accounting, lost_after: float) -> None:
        self._transport = transport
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
        current = await self._transport.current(dict.fromkeys(map(lookup_id, refs)), cluster)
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
            jobs = {r: job for r, job in jobs.items() if _lacks_usage(job) and (not pause or _worth_usage(job))}
            if not jobs or not self._accounting.exists:
                return
            await asyncio.sleep(pause)
            await self._add_accounted(jobs, cluster)

    async def _add_accounted(self, jobs: Mapping[JobRef, TrackedJob], cluster: str) -> None:
        ids = dict.fromkeys(map(lookup_id, jobs))
        past = for_ids(await self._accounting.records(ids, cluster), ids)
        for ref, job in jobs.items():
            for task, record in by_task(ref, past.get(lookup_id(ref), ())).items():
                known = job.records.get(task)
                if not record.is_over:
                    continue  # The database is behind, or has missed the end.
                if task is None and job.records and known is None:
                    continue  # An array's task that the database still takes for a plain job.
                if task in job.missing or (known is None and None not in job.records):
                    job.records[task] = record
                elif known and known.is_over and record.accounted and known.started == record.started:
                    used = {"cpu_seconds": record.cpu_seconds, "peak_memory": record.peak_memory}
                    job.records[task] = replace(known, accounted=True, **used)  # type: ignore[arg-type]
            job.missing = frozenset(t for t in job.missing if t not in job.records or not job.records[t].is_over)
            if None not in job.records and job.records:
                job.missing -= {None}

    def _conclude(self, ref: JobRef, job: TrackedJob) -> JobStatus | None:
        records = {task: record for task, record in job.records.items() if task not in job.missing}
        job.missing_since = (job.missing_since or time.time()) if job.missing else None
        if not records:
            return None
        gaps = {task: self._gap(job, task, records.values()) for task in job.missing if task is not None}
        is_new, job.is_whole = job.status is None, not job.missing and not _lacks_usage(job)
        job.status = status_of(JobHandle("slurm", (ref,)), records, gaps)
        if is_new and job.status.state is JobState.QUEUED:
            self.newest_at = time.monotonic()
        return job.status

    def _gap(self, job: TrackedJob, task: int, others: Collection[Record]) -> ElementStatus:
        """Slurm keeps no record of a task that was cancelled alone before its start."""
        since = job.missing_since or time.time()
        if all(record.is_over for record in others):
            since = min(since, max(record.ended for record in others) or since)
        if time.time() - since < self._lost_after:
            return _WAITING
        last = job.records.get(task)
        if self._accounting.exists and last and not last.nodes:
            return ElementStatus(state=JobState.CANCELLED, reason="it left the queue without having started")
        return ElementStatus(state=JobState.LOST, reason="Slurm has no record of this element")

    async def record(self, ref: JobRef, element: int | None) -> Record | None:
        """Return the latest record of a job or an element, asking Slurm only if it has not been seen to start."""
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


def by_cluster(refs: Sequence[JobRef]) -> dict[str, list[JobRef]]:
    groups: dict[str, list[JobRef]] = {}
    for ref in refs:
        # References sort their data by name, and this is asked of every job at every poll.
        cluster = ref.data[0][1] if ref.data and ref.data[0][0] == "cluster" else ""
        groups.setdefault(cluster, []).append(ref)
    return groups


def _take(job: TrackedJob, ref: JobRef, answer: Sequence[Record]) -> None:
    fresh = by_task(ref, answer)
    for task, record in fresh.items():
        known = job.records.get(task)
        if not (known and known.accounted and (known.state, known.ended) == (record.state, record.ended)):
            job.records[task] = record
    expected = {*_native_indices(ref), *job.records} or {None}
    job.answer, job.is_whole = answer, False
    job.missing = (
        frozenset(
            task for task in expected if task not in fresh and not (task in job.records and job.records[task].is_over)
        )
        or _NONE
    )


def _lacks_usage(job: TrackedJob) -> bool:
    records = job.records.values()
    return all(record.is_over for record in records) and any(r.nodes and not r.accounted for r in records)


def _worth_usage(job: TrackedJob) -> bool:
    return any(
        not record.accounted
        and record.ended - record.started >= _WORTH_USAGE_SECONDS
        and time.time() - record.ended < 60
        for record in job.records.values()
    )
