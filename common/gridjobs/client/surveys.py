"""Questions about all of a cluster's jobs: whose they are, and which have ended since the last look."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from gridjobs.client.session import Session
from gridjobs.model import JobFilter, JobStatus, PlainJson
from gridjobs.model.errors import Unsupported
from gridjobs.model.origin import origin_in

# For clocks that differ, and for jobs that are listed late.
_OVERLAP = timedelta(minutes=15)


async def listed(session: Session, wanted: JobFilter, *, history: bool, most: int | None = None) -> list[JobStatus]:
    """Return the jobs that pass the filter, newest first. No more is read than `most` of them take."""

    async def collect() -> list[JobStatus]:
        found = []
        async for job in session.backend.listing(wanted, history=history):
            if wanted.accepts(job):
                found.append(job)
                if most is not None and len(found) >= most:
                    break
        return found

    return await session.call(collect)


async def _held(session: Session, since: datetime | None = None) -> list[JobStatus]:
    """Return the jobs that the cluster holds now and, if it has a history, those submitted since then."""
    if since and "history" in session.backend.capabilities.actions:
        with contextlib.suppress(Unsupported):
            return await listed(session, JobFilter(since=since), history=True)
    return await listed(session, JobFilter(), history=False)


async def jobs_with_origins(session: Session) -> list[tuple[JobStatus, dict[str, str]]]:
    """Return the jobs that the cluster holds now and that say whose they are."""
    jobs = await _held(session)
    return [(job, origin) for job, origin in zip(jobs, await origins_of(session, jobs), strict=True) if origin]


async def origins_of(session: Session, jobs: Sequence[JobStatus]) -> list[dict[str, str]]:
    return list(map(origin_in, await session.call(lambda: session.backend.origins(jobs))))


@dataclass(frozen=True, kw_only=True)
class Bookmark(PlainJson):
    """Every job that was submitted before `since` had ended at the last look. Of the others, those in `ended` had."""

    version: int = 1
    since: datetime | None = None
    ended: frozenset[str] = field(default_factory=frozenset)


def _mark(job: JobStatus) -> str:
    """Ids wrap around, so the time of the submit belongs to it."""
    return f"{job.handle.id}@{job.submitted_at.timestamp() if job.submitted_at else 0:.0f}"


async def newly_ended(
    session: Session, matches: Callable[[JobStatus], bool], bookmark: Bookmark
) -> tuple[list[JobStatus], Bookmark]:
    """Return the matching jobs that have ended since the bookmark, and the next one. The first look finds none."""
    began = datetime.now(UTC) - _OVERLAP

    def oldest_live(jobs: list[JobStatus]) -> datetime:
        return min([began, *(job.submitted_at for job in jobs if job.submitted_at and not job.state.ended)])

    since = bookmark.since or oldest_live(list(filter(matches, await _held(session))))
    jobs = list(filter(matches, await _held(session, since)))
    ended = {_mark(job): job for job in reversed(jobs) if job.state.ended}
    fresh = [job for mark, job in ended.items() if mark not in bookmark.ended] if bookmark.since else []
    # A cluster may leave a job out for a while, as when it has left the queue and is not in the history yet.
    missing = {mark for mark in bookmark.ended if since.timestamp() <= float(mark.rpartition("@")[2])}
    return fresh, Bookmark(since=max(since, oldest_live(jobs)), ended=frozenset(ended.keys() | missing))
