"""Deals with a job that has ended: collects what it made, and decides what follows it."""

from __future__ import annotations

import contextlib
from datetime import timedelta
from typing import Any

from gridjobs.client import closings, output
from gridjobs.lifecycle import retry, sizing, verdict
from gridjobs.lifecycle.record import JobEntry, Record, now
from gridjobs.lifecycle.report import Reporter
from gridjobs.lifecycle.starting import next_cluster
from gridjobs.lifecycle.task import Task
from gridjobs.lifecycle.wording import happened, usage_summary
from gridjobs.model import ElementStatus, JobState, JobStatus, format_indices
from gridjobs.model.errors import AuthError, GridError, Unavailable

_RETRY_SECONDS = 30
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
    items = [job.status.elements[i] for i in job.status.failed_indices] if job.status.elements else [job.status]
    has_paused = task.options.checkpoint and items and all(map(retry.asks_to_continue, items))
    words = "stopped at a checkpoint" if has_paused else happened(job.status)
    say(f"Job {job.status.handle.id} {words}" + (f" ({usage})" if usage else ""))
    await reporter.tell(job.cluster, job.status)
    await sizing.learn(task, job, reporter)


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
