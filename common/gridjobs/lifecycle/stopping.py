"""Ends the jobs in a record. This needs no spec, so any process that has the record can do it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from datetime import timedelta

from gridjobs.client import submitter
from gridjobs.client.inner import ClusterClient
from gridjobs.concurrency import each, first_of
from gridjobs.lifecycle.ledger import Ledger
from gridjobs.lifecycle.record import JobEntry, Record, RecordStore, Stop, now
from gridjobs.lifecycle.report import Reporter
from gridjobs.model import JobHandle, JobSpec, JobState, JobStatus
from gridjobs.model.errors import GridError

# How long a cancelled job is waited for. Some clusters hand the request to a provider, who may never act on it.
STOP_GRACE = timedelta(minutes=5)
# Most jobs end within seconds of a cancel, which is not worth giving up the worker for.
_CONFIRM_SECONDS = 15
_PATIENCE = 20
_LOOK_AGAIN_SECONDS = 5


def mark(jobs: Iterable[JobEntry], why: Stop) -> None:
    for job in jobs:
        if job.stop is None and not job.ended:
            job.stop, job.stop_by = why, now() + STOP_GRACE


def never_made(job: JobEntry, cluster: ClusterClient | None, **verdict: object) -> None:
    """End a job that does not exist on any cluster."""
    handle = JobHandle(cluster.settings.backend_name if cluster else "unknown")
    job.handle, job.sent_at, job.collected = None, None, True
    job.status = JobStatus.from_dict({"handle": handle, "name": job.name or "", **verdict})


async def look_for(job: JobEntry, cluster: ClusterClient) -> None:
    """Give a job whose submit never reported back its handle, if it exists."""
    spec = JobSpec(name=job.name, array=job.elements)
    order = submitter.Order(spec=spec, key=job.key, since=job.sent_at, maybe_sent=True, pack=job.pack)
    found = await submitter.find(cluster.session, order, _PATIENCE)
    job.handle = found if found.refs else None


async def carry_out(
    ledger: Ledger, clusters: Mapping[str, ClusterClient], reporter: Reporter, *, confirm: bool
) -> None:
    """Cancel every marked job that has not ended. The marks are saved first, so a crash here orphans nothing."""

    async def stop(job: JobEntry) -> None:
        cluster = clusters.get(job.cluster)
        try:
            if cluster is None and job.sent_at is not None:
                raise GridError(f"the task no longer has the cluster {job.cluster!r}")
            if cluster is not None and job.handle is None and job.sent_at is not None:
                await look_for(job, cluster)
                job.doubted_at = job.doubted_at or (now() if job.delays else job.sent_at)
                may_arrive = now() < job.doubted_at + timedelta(seconds=cluster.settings.lost_after)
                if confirm and job.handle is None and may_arrive:
                    # A frozen line may still hold the request, whose job nobody would then cancel.
                    job.not_before = now() + timedelta(seconds=min(_LOOK_AGAIN_SECONDS, cluster.settings.lost_after))
                    return
            if cluster is None or job.handle is None:
                never_made(job, cluster, state=JobState.CANCELLED, reason="it had not been submitted yet")
                return
            await cluster.cancel(job.handle, _PATIENCE)
            reporter.info(f"Asked {job.cluster} to cancel job {job.handle.id}")
            job.not_before = None
            if confirm:
                await first_of(_confirm(job, job.handle, cluster), timeout=_CONFIRM_SECONDS)
        except GridError as error:
            job.not_before = now() + timedelta(seconds=30)
            which = f"Job {job.handle.id}" if job.handle else "A job"
            reporter.warning(f"{which} on {job.cluster} may still be running; cancelling failed: {error}")

    if marked := [job for job in ledger.record.open if job.stop and not job.ended]:
        # A store that is down must not keep a job alive.
        with contextlib.suppress(Exception):
            await ledger.save()
        await each(stop, marked)
        await ledger.save()


async def _confirm(job: JobEntry, handle: JobHandle, cluster: ClusterClient) -> None:
    async with contextlib.aclosing(cluster.statuses(handle)) as statuses:
        async for status in statuses:
            job.status = status


async def cancel_task(store: RecordStore, clusters: Mapping[str, ClusterClient], reporter: Reporter) -> None:
    """Cancel whatever a task's record names, also a job whose submit never reported back."""
    if data := await store.load():
        await cancel_all(Ledger(Record.from_dict(data), store), clusters, reporter)


async def cancel_all(ledger: Ledger, clusters: Mapping[str, ClusterClient], reporter: Reporter) -> None:
    mark(ledger.record.open, "cancelled")
    await carry_out(ledger, clusters, reporter, confirm=False)
