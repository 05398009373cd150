"""Lists jobs. Every filter is applied here, as several of the server's own match nothing or everything."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace

from gridjobs.families.batch.accounting import Accounting
from gridjobs.families.batch.records import Record, by_job, by_task, id_order
from gridjobs.families.batch.scheduler import AnyScheduler, NoAccounting, Search
from gridjobs.families.batch.statuses import status_of
from gridjobs.model import JobFilter, JobRef, JobStatus

_EVERYBODY = "*"
_HOUR = 3600
# The history is read in growing steps, so that the first page does not cost the whole of it.
_STEPS = (_HOUR, 24 * _HOUR, 7 * 24 * _HOUR)
_DEFAULT_AGE = 28 * 24 * _HOUR


def _passes(record: Record, wanted: JobFilter, filters: tuple[str, ...]) -> bool:
    for name in set(filters) - {"user"}:
        value, has = getattr(wanted, name), getattr(record, name)
        # A queued job may name several partitions, and a star marks a wckey that was not asked for.
        if value is not None and value not in (has, has.removeprefix("*"), *has.split(",")):
            return False
    return True


async def list_jobs(
    scheduler: AnyScheduler, accounting: Accounting, wanted: JobFilter, *, history: bool, cluster: str
) -> AsyncIterator[JobStatus]:
    user = None if wanted.user == _EVERYBODY else wanted.user or await scheduler.user() or None
    now = await scheduler.now()
    oldest = max(now - wanted.since.timestamp(), 0) + 1 if wanted.since else _DEFAULT_AGE
    current = await scheduler.live(user, cluster)
    listed: set[str] = set()
    ages = [*(step for step in _STEPS if step < oldest), oldest] if history else [0]
    for age in ages:
        past = []
        if history:
            narrowed = {"account": wanted.account, "partition": wanted.partition, "cluster": wanted.cluster or ""}
            past = await accounting.search(Search(age=age, user=user, **narrowed))  # type: ignore[arg-type]
            if not accounting.exists:
                raise NoAccounting
        jobs = by_job([*past, *current])
        for count, job_id in enumerate(sorted(jobs, key=lambda i: (jobs[i][-1].submitted, id_order(i)))[::-1], 1):
            latest = jobs[job_id][-1]
            if age != ages[-1] and latest.submitted < now - age:
                break
            if job_id not in listed and any(_passes(record, wanted, scheduler.filters) for record in jobs[job_id]):
                listed.add(job_id)
                ref = JobRef(job_id, latest.token).having(cluster=cluster)
                status = status_of(scheduler, ref, by_task(ref, jobs[job_id]), {})
                is_meant = wanted.name and status.name == scheduler.kept_name(wanted.name)
                yield replace(status, name=wanted.name) if wanted.name and is_meant else status
            if count % 200 == 0:
                await asyncio.sleep(0)
