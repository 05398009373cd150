"""Deals with a job that has ended: collects what it made, and decides what follows it."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from datetime import timedelta
from typing import Any

from gridjobs.client import closings, output
from gridjobs.client.packs.layout import locate
from gridjobs.client.sharing import holds
from gridjobs.concurrency import each, first_of
from gridjobs.lifecycle import outputs, retry, sizing, verdict
from gridjobs.lifecycle.caching import Keeper
from gridjobs.lifecycle.record import JobEntry, Record, now
from gridjobs.lifecycle.report import Reporter
from gridjobs.lifecycle.starting import next_cluster
from gridjobs.lifecycle.task import Task
from gridjobs.lifecycle.wording import happened, usage_summary
from gridjobs.model import Cause, ElementStatus, JobState, JobStatus, format_indices, token_of
from gridjobs.model.errors import AuthError, GridError, Unavailable

_RETRY_SECONDS = 30
_RELEASE_SECONDS = 15
_MOST_RESENDS = 3


async def collect(task: Task, job: JobEntry, reporter: Reporter, any_spec: bool) -> None:
    """Read an ended job's result, and say how it ended. An outage puts that off, for five times `retry_for`."""
    assert job.status is not None
    cluster, trouble = task.cluster(job), None
    patience = cluster.settings.retry_for
    if not job.has_results:
        job.status, trouble = await output.read_results(cluster.session, job.status, min(patience, 10))
    job.status, job.not_before = reporter.masked_status(job.status), None
    if trouble:
        reporter.warning(f"The result of job {job.status.handle.id}, if it has one, cannot be read: {trouble}")
        job.unread_since = job.unread_since or now()
        if isinstance(trouble, Unavailable | AuthError) and (now() - job.unread_since).total_seconds() < 5 * patience:
            job.not_before = now() + timedelta(seconds=min(_RETRY_SECONDS, patience))
            return
    job.collected = True
    with contextlib.suppress(GridError):
        if not any_spec and job.ending not in (None, task.ending(job.cluster)[0]):
            reporter.warning(
                f"The DAG or flow has changed since job {job.status.handle.id} was submitted. "
                "The job is finished by the spec that it was submitted with"
            )
    usage, say = usage_summary(job.status), reporter.warning if job.status.warning else reporter.info
    say(f"Job {job.status.handle.id} {happened(job.status)}" + (f" ({usage})" if usage else ""))
    await reporter.tell(job.cluster, job.status)
    await sizing.learn(task, job, reporter)


def _errand(
    task: Task, record: Record, job: JobEntry, keeper: Keeper | None, *, failed_too: bool = False
) -> outputs.Errand:
    """An output that is named after a row is its element's, and is owed only if that has succeeded."""
    assert job.status is not None
    ending, jobs, latest = record.ending_of(job), record.current, verdict.units(record, job.replica)
    makers, restored = {}, set()
    for inside, index in ending.owners.items():
        maker, item = latest.get(index, (job, job.status))
        if maker.cached:
            restored.add(inside)
        elif item.state is JobState.SUCCEEDED and maker.status:
            makers[inside] = *locate(maker.status.handle, index), item
    owed = (inside for inside in ending.outputs if failed_too or inside in makers or inside not in ending.owners)
    return outputs.Errand(
        status=job.status,
        outputs={inside: ending.outputs[inside] for inside in owed if inside not in restored},
        makers=makers,
        inputs=ending.inputs,
        delivery=task.delivery(record),
        since=min((other.sent_at for other in jobs if other.sent_at), default=now()).timestamp(),
        own_folder=token_of(task.key(record, job.replica)),
        alone=not any(other.replica for other in jobs),
        is_retry=job.attempt > 1,
        first=job.attempt == 1 or not task.is_piecewise,
        keep=keeper.see if keeper else None,
    )


async def salvage(task: Task, record: Record, job: JobEntry, reporter: Reporter, keeper: Keeper | None) -> None:
    """Copy what a replica that has failed has left: its succeeded elements' files, and on request all."""
    assert job.status is not None
    wanted = task.options.outputs_on_failure
    states = {item.state for _, item in verdict.units(record, job.replica).values()}
    if job.stop in ("cancelled", "decided") or job.cached or job.outputs_missing or not job.status.handle.refs:
        return
    if (wanted or JobState.SUCCEEDED in states) and task.cluster(job).backend.capabilities.has_files:
        errand = replace(_errand(task, record, job, keeper, failed_too=wanted), salvaging=True, as_they_are=wanted)
        try:
            for warning in await outputs.fetch(task.cluster(job).session, errand) if errand.outputs else ():
                reporter.warning(f"Of job {job.status.handle.id}, which has failed, {warning}")
        except GridError as error:
            reporter.warning(f"Not all outputs of job {job.status.handle.id}, which has failed, were copied: {error}")


async def fetch_outputs(task: Task, record: Record, job: JobEntry, reporter: Reporter, keeper: Keeper | None) -> bool:
    """Copy the outputs of a job that made its replica succeed. Return False if that must be tried again later."""
    assert job.status is not None
    ending, refs = record.ending_of(job), job.status.handle.refs
    if not (refs and (ending.outputs or ending.inputs)):
        return True
    if job.cached:
        # A retry has found the rest in the cache. What an earlier try's jobs have left is still to be fetched.
        ran = [
            other for other, item in verdict.units(record, job.replica).values() if not other.cached and other.handle
        ]
        is_done = not ran or await fetch_outputs(task, record, ran[-1], reporter, keeper)
        job.not_before = ran[-1].not_before if ran else None
        return is_done
    try:
        for warning in await outputs.fetch(task.cluster(job).session, _errand(task, record, job, keeper)):
            reporter.warning(f"Job {refs[0].id} succeeded, but {warning}")
            job.status = _warned(job.status, warning)
    except (Unavailable, AuthError) as error:
        reporter.warning(f"Waiting to copy the outputs of job {refs[0].id}: {error}")
        job.not_before = now() + timedelta(seconds=max(_RETRY_SECONDS, error.retry_after or 0))
        return False
    except GridError as error:
        failure: dict[str, Any] = {"state": JobState.FAILED, "cause": Cause.STAGING, "reason": str(error)}
        elements = {index: replace(item, **failure) for index, item in (job.status.elements or {}).items()}
        job.status, job.outputs_missing = replace(job.status, **failure, elements=elements or None), True
        await reporter.tell(job.cluster, job.status)
    return True


def _warned(status: JobStatus, text: str) -> JobStatus:
    if status.elements is None:
        return status.warned(text)
    items = status.elements.items()
    return status.with_elements(
        {i: item.warned(text) if item.state is JobState.SUCCEEDED else item for i, item in items}
    )


async def let_go(task: Task, record: Record) -> None:
    """Give up the task's holds in shared folders. One that is left lapses by itself."""
    owner = task.delivery(record).owner
    own = {token_of(task.key(record, job.replica)) for job in record.current}
    jobs = [job for job in record.jobs if job.ended and job.handle and job.handle.refs and job.cluster in task.clusters]
    latest = {(job.cluster, job.ending): job for job in jobs}.values()

    async def release(job: JobEntry) -> None:
        assert job.handle is not None
        session, ref = task.clusters[job.cluster].session, job.handle.refs[0]
        with contextlib.suppress(GridError):
            place = await session.once(lambda: session.backend.folder_of(ref))
            if place and place[1].rpartition("/")[2] not in own:
                await holds.release(*place, owner)

    if held := [job for job in latest if record.ending_of(job).inputs or record.ending_of(job).outputs]:
        await first_of(each(release, held), timeout=_RELEASE_SECONDS)


def follow_up(task: Task, record: Record, job: JobEntry, latest: verdict.Units, reporter: Reporter) -> None:
    """Add the jobs that take over from an ended one, if any should."""
    status = job.status
    assert status is not None
    own = [index for index in job.units if latest[index][0] is job]
    failures = {index: latest[index][1] for index in own if latest[index][1].state is not JobState.SUCCEEDED}
    if not failures:
        return
    if not job.redo and _will_not_run_there(job, status) and (job.stop or not job.lowered):
        if name := next_cluster(task, record, job):
            reporter.warning(
                f"Moving from {job.cluster} to {name}: {status.reason if not job.stop else 'still queued'}"
            )
            refused_by, moves = (*job.refused_by, job.cluster), job.moves + (job.handle is not None)
            task.add(record, _successor(job, cluster=name, refused_by=refused_by, moves=moves, why=job.why))
        return
    if job.stop and not job.redo:
        return
    decide = retry.lesson_of if job.redo else retry.remedy_for
    spec = task.as_run(job)
    groups: dict[retry.Remedy, dict[int | None, ElementStatus]] = {}
    for index, item in failures.items():
        resend = item.reason == closings.CUT and job.resends < _MOST_RESENDS
        raised = None if job.redo else retry.raised_request(job, item, sizing.own_amounts(spec), task.options)
        if remedy := retry.RESEND if resend else raised or decide(job, item, spec, task.options):
            groups.setdefault(remedy, {})[index] = item
    for remedy, items in groups.items():
        _try_again(task, record, job, remedy, items, reporter)


def _will_not_run_there(job: JobEntry, status: JobStatus) -> bool:
    if job.stop == "queue_timeout":
        return status.state is JobState.CANCELLED
    return job.stop is None and job.handle is None


def _successor(job: JobEntry, **changes: Any) -> JobEntry:
    kept = "replica attempt cluster indices changes avoid_nodes refused_by moves retries continues preemptions resends"
    kept += " lowered input_bytes"
    return JobEntry(**{name: getattr(job, name) for name in kept.split()} | changes)


def _try_again(
    task: Task,
    record: Record,
    job: JobEntry,
    remedy: retry.Remedy,
    items: dict[int | None, ElementStatus],
    reporter: Reporter,
) -> None:
    nodes = [node for item in items.values() for node in item.nodes] if remedy.avoid_its_nodes else []
    successor = _successor(
        job,
        # A job that was never made has not used its key.
        attempt=job.attempt + (job.handle is not None),
        indices=None if job.indices is None else format_indices(index for index in items if index is not None),
        why=remedy.why,
        changes=job.changes | dict(remedy.changes),
        avoid_nodes=tuple(dict.fromkeys((*job.avoid_nodes, *nodes))),
        retries=job.retries + (not remedy.continues and remedy is not retry.RESEND and remedy.lowered is None),
        resends=job.resends + (remedy is retry.RESEND),
        continues=job.continues + remedy.continues,
        preemptions=job.preemptions + remedy.preempted,
        not_before=now() + timedelta(seconds=remedy.delay) if remedy.delay and not job.redo else None,
    )
    if remedy.lowered is not None:
        successor.lowered = dict(remedy.lowered)
    if job.redo:
        successor.is_retry, successor.lowered = True, None if job.lowered is None else {}
        successor.retries, successor.continues, successor.refused_by = 0, min(job.continues, 1), ()
    which = f" of elements {successor.indices:.200}" if successor.indices else ""
    later = f", in {remedy.delay:.0f} s" if successor.not_before else ""
    away = f", away from {', '.join(dict.fromkeys(nodes))}" if nodes else ""
    reporter.info(f"Attempt {successor.attempt}{which} follows{later}{away}: {remedy.why}")
    task.add(record, successor)
