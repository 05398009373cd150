"""The option `cache`: takes from a task's jobs the work that has succeeded before, and keeps what succeeds now."""

from __future__ import annotations

import asyncio
import functools
import gzip
from collections import Counter
from collections.abc import Sequence
from typing import Any

from gridjobs.client.chores import Readiness
from gridjobs.client.packs.layout import locate
from gridjobs.client.sharing import deliveries
from gridjobs.client.sharing.declared import sha256_of
from gridjobs.client.shipper import take_snapshot
from gridjobs.concurrency import each
from gridjobs.history import cache
from gridjobs.history.place import store_of
from gridjobs.history.work import Unit, Work, read_of_the_array, work_of
from gridjobs.lifecycle import large_values, outputs, verdict
from gridjobs.lifecycle.policy import Cache
from gridjobs.lifecycle.record import JobEntry, Record, now
from gridjobs.lifecycle.report import Reporter
from gridjobs.lifecycle.task import Task
from gridjobs.model import ElementStatus, JobHandle, JobState, JobStatus, format_indices
from gridjobs.model.errors import AuthError, GridError, Rejected, Unavailable
from gridjobs.shipping.store import Store
from gridjobs.transport.hosts import LocalHost

_AT_ONCE = 64
_MOST_NAMED = 8
# With another cluster to turn to, one that does not answer is not given long.
_FAILOVER_PATIENCE = 10


async def _work(task: Task, record: Record, cluster: str, policy: Cache) -> Work:
    session, ready = task.clusters[cluster].session, record.readiness.get(cluster) or Readiness()
    if (spec := task.base(cluster)).code and spec.array and ready.code not in ready.code_reads:
        code = task.code or await asyncio.to_thread(take_snapshot, spec, session.backend.settings)
        text = await asyncio.to_thread(gzip.decompress, code.archive)
        ready.code_reads = {ready.code: sorted(await asyncio.to_thread(read_of_the_array, text))}
    call = functools.partial(work_of, session, task.base(cluster), ready, policy.version, policy.files)
    return await session.call(call, patience=_FAILOVER_PATIENCE if len(task.clusters) > 1 else None)


async def consult(task: Task, record: Record, cluster: str, jobs: list[JobEntry], reporter: Reporter) -> None:
    """Replace those of these unsent jobs, or their parts, whose results the cache has."""
    policy, session = task.options.cache, task.clusters[cluster].session
    assert policy is not None
    await outputs.speak_for(task.ending(cluster)[1].outputs, task.delivery(record))
    try:
        work = await _work(task, record, cluster, policy)
        for job in jobs:
            job.work = work.mark
        wanted = {index for job in jobs if job.attempt == 1 or job.is_retry for index in job.units}
        units = [unit for unit in work.units if wanted.issuperset(unit.elements)]
        store = await session.call(lambda: store_of(session, "cache"))
        finder = _Finder(task, record, cluster, store, policy, work.folder)
        known = await session.call(lambda: cache.read_many(store, [unit.key for unit in units]))
        found = await each(lambda unit: session.call(lambda: finder.find(unit, known.get(unit.key))), units, _AT_ONCE)
        hits = [(unit, entry) for unit, entry in zip(units, found, strict=True) if entry]
        name = task.base(cluster).name or ""
        changes = await session.call(lambda: cache.changes_since_last_run(store, name, work.shared)) if units else None
    except (Unavailable, AuthError, Rejected) as error:
        reporter.warning(f"The cache cannot be read, so the work is done anew: {error}")
        return
    if hits:
        await cache.note_use(store, [unit.key for unit, _ in hits])
        reporter.info(_hit_line(hits, len(units), finder.restored))
        _take_out(task, record, cluster, jobs, hits)
    if len(hits) < len(units):
        reporter.info(_miss_line(len(units) - len(hits), len(work.units), changes, finder.refusals, name))


class _Finder:
    def __init__(self, task: Task, record: Record, cluster: str, store: Store, policy: Cache, folder: str) -> None:
        self._folder = folder
        self.restored: list[str] = []
        self.refusals: Counter[str] = Counter()
        self._cluster, self._store, self._policy = task.clusters[cluster], store, policy
        self._delivery, self._since = task.delivery(record), now().timestamp()

    async def find(self, unit: Unit, known: cache.Entry | None) -> cache.Entry | None:
        entry = None if self._policy.refresh else known or await cache.read(self._store, unit.key)
        if refusal := "refresh is set" if self._policy.refresh else entry and await self._refusal(entry, unit):
            self.refusals[refusal] += 1
            return None
        return entry

    async def _refusal(self, entry: cache.Entry, unit: Unit) -> str:
        if self._policy.max_age and now() - entry.kept_at > self._policy.max_age:
            return "the result that is kept is older than max_age"
        if not await large_values.are_there(entry.results, self._cluster):
            return "the file with the function's value is gone"
        if self._folder and unit.outputs and not await cache.is_in_place(self._store.host, self._folder, entry):
            return "its outputs in the shared workdir are no longer as the job left them"
        if (restored := await cache.restore(self._store, entry, unit.outputs, self._approve)) is None:
            return "an output has changed since, and cannot be restored from the store"
        self.restored += restored
        return ""

    async def _approve(self, copy: str, target: str) -> None:
        if await LocalHost().real(copy) is None:
            delivery = self._delivery.model_copy(update={"sha256": await asyncio.to_thread(sha256_of, copy)})
            await asyncio.to_thread(deliveries.note, target, delivery, self._since)


def _some(words: list[str]) -> str:
    more = f" and {len(words) - _MOST_NAMED:,} more" if len(words) > _MOST_NAMED else ""
    return ", ".join(words[:_MOST_NAMED]) + more


def _hit_line(hits: list[tuple[Unit, cache.Entry]], count: int, restored: list[str]) -> str:
    what = "This work has" if len(hits) == count else f"{len(hits):,} of {count:,} elements have"
    jobs = _some(list(dict.fromkeys(entry.job.id for _, entry in hits)))
    when = max(entry.kept_at for _, entry in hits).isoformat(" ", "minutes")
    return f"{what} succeeded before, in job {jobs} ({when})" + (f"; restored {_some(restored)}" if restored else "")


def _miss_line(missed: int, count: int, changes: list[str] | None, refusals: Counter[str], name: str) -> str:
    reasons = list(refusals)
    if refusals.total() < missed:
        whose = f"of {name!r}" if name else "without a name"
        if changes is None:
            reasons.append(f"there has been no run {whose} yet")
        elif changes:
            reasons.append(f"since the last run {whose}, this has changed: {_some(changes)}")
        elif count > 1:
            reasons.append("their rows or their own inputs are new, or they have not succeeded yet")
        else:
            reasons.append(f"nothing has changed since the last run {whose}, but no success of it is kept")
    return (
        f"{f'{missed:,} of {count:,} elements are' if count > 1 else 'This is'} not in the cache: {'; '.join(reasons)}"
    )


def _take_out(
    task: Task, record: Record, cluster: str, jobs: list[JobEntry], hits: list[tuple[Unit, cache.Entry]]
) -> None:
    items: dict[int | None, ElementStatus] = {}
    for unit, entry in hits:
        reason = f"from the cache, by job {entry.job.id}"
        for index, result in zip(unit.elements, entry.results, strict=True):
            items[index] = ElementStatus(state=JobState.SUCCEEDED, exit_code=0, reason=reason, result=result)
    taken = [job for job in jobs if not items.keys().isdisjoint(job.units)]
    gone = {job.number for job in taken}
    record.jobs = [job for job in record.jobs if job.number not in gone]
    own: dict[str, Any] = {"name": task.base(cluster).name or "", "native": {"cached": True}}
    handle, elements = hits[0][1].job, {index: item for index, item in items.items() if index is not None}
    if elements:
        status = JobStatus.of_array(handle, elements, **own)
    else:
        plain = items[None]
        status = JobStatus(
            handle=handle, state=plain.state, exit_code=0, reason=plain.reason, result=plain.result, **own
        )
    hit = JobEntry(cluster=cluster, status=status, cached=True, collected=True, consulted=True)
    task.note_ending(record, hit)
    task.enter(record, hit, tuple(sorted(elements)) or None)
    for job in taken:
        if left := [index for index in job.elements or () if index not in items]:
            task.add(record, job.model_copy(update={"indices": format_indices(left)}))


class Keeper:
    """Is shown a replica's outputs as they are fetched, and then writes the entries of what has succeeded."""

    def __init__(self, task: Task, record: Record, job: JobEntry, reporter: Reporter) -> None:
        self._task, self._record, self._job, self._reporter = task, record, job, reporter
        self._session = task.cluster(job).session
        # As they are now: an output that is missing fails every element of its job.
        self._latest = verdict.units(record, job.replica)
        self._manifests: dict[str, cache.Manifest] = {}

    async def see(self, inside: str, copy: str, matches: Sequence[str] | None) -> None:
        assert self._task.options.cache is not None
        try:
            store = await store_of(self._session, "cache")
            self._manifests[inside] = await cache.keep_output(store, copy, self._task.options.cache.max_size, matches)
        except (GridError, OSError) as error:
            self._reporter.warning(f"The output {inside!r} cannot be kept in the cache: {error}")

    async def keep(self) -> None:
        """No trouble here fails the task."""
        policy, session = self._task.options.cache, self._session
        marks = {job.work for job, item in self._latest.values() if job.work and item.state is JobState.SUCCEEDED}
        if policy is None or not marks:
            return
        try:
            work = await _work(self._task, self._record, self._job.cluster, policy)
            if work.mark not in marks:
                self._reporter.warning("The job's spec or files have changed since it was sent, so it is not cached")
            store = await session.call(lambda: store_of(session, "cache"))
            entries = [entry for unit in work.units if (entry := self._entry(unit, work))]
            await each(lambda entry: session.call(lambda: cache.write(store, entry)), entries, _AT_ONCE)
        except GridError as error:
            self._reporter.warning(f"The result cannot be kept in the cache: {error}")

    def _entry(self, unit: Unit, work: Work) -> cache.Entry | None:
        ran = [self._latest[index] for index in unit.elements if index in self._latest]
        is_sound = all(
            job.work == work.mark and job.cluster == self._job.cluster and verdict.is_beyond_doubt(item)
            for job, item in ran
        )
        if self._task.ending(self._job.cluster)[1].is_function and any(item.result is None for _, item in ran):
            return None  # It has left by `sys.exit`, and so its task fails.
        maker = ran[0][0].handle if ran else None
        if not (
            maker and is_sound and len(ran) == len(unit.elements) and unit.outputs.keys() <= self._manifests.keys()
        ):
            return None
        return cache.Entry(
            key=unit.key,
            job=JobHandle(maker.backend, (locate(maker, unit.elements[0])[0],)),
            kept_at=now(),
            results=[item.result for _, item in ran],
            outputs={inside: self._manifests[inside] for inside in unit.outputs},
        )
