"""What the cluster says of the user's jobs: which of them still count as using their files."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from datetime import UTC, datetime

from gridjobs.client.session import Session
from gridjobs.families.batch import notes
from gridjobs.model import JobFilter, JobStatus
from gridjobs.model.errors import GridError, Rejected, Unsupported


@dataclass(frozen=True)
class Jobs:
    """`known` are the tokens of all that were listed, and `active` of those that are live or have ended of late.

    `places` has each part of the work directories of the active ones, whoever started them, and the names of their
    folders of notes.
    """

    known: set[str] = field(default_factory=set)
    active: set[str] = field(default_factory=set)
    places: set[str] = field(default_factory=set)

    def add(self, job: JobStatus, since: float) -> None:
        tokens = {ref.token for ref in job.handle.refs if ref.token}
        self.known.update(tokens)
        if not job.state.ended or job.ended_at is None or job.ended_at.timestamp() >= since:
            self.active.update(tokens)
            self.places.update(str(job.native.get("workdir", "")).split("/"))
            self.places.update(notes.folder_name(job.handle.backend, job_id) for job_id in job.handle.ids)


async def look_up(session: Session, since: float) -> Jobs:
    """Raise unless all live jobs are listed. Without a history, only their files tell when the others have ended."""
    backend, jobs = session.backend, Jobs()

    async def read(cluster: str | None, *, history: bool) -> None:
        wanted = JobFilter(cluster=cluster, since=datetime.fromtimestamp(max(since, 0), UTC) if history else None)

        async def collect() -> None:
            async for job in backend.listing(wanted, history=history):
                jobs.add(job, since)

        await session.call(collect)

    cluster: str | None = None
    try:
        for cluster in (None, *await session.call(backend.other_clusters)):
            # In this order, a job that ends meanwhile is seen twice rather than never.
            await read(cluster, history=False)
            if "history" in backend.capabilities.actions:
                with contextlib.suppress(Unsupported, Rejected):
                    await read(cluster, history=True)
    except GridError as error:
        error.add_note("Nothing was removed, as the live jobs cannot be listed.")
        if cluster:
            error.add_note(f"If the cluster {cluster} is gone, remove its folder from .gridjobs/*clusters1.")
        raise
    return jobs
