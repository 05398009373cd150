"""Reads a task's outcome from its record."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from gridjobs.client import output
from gridjobs.client.inner import ClusterClient
from gridjobs.lifecycle.policy import RunOptions
from gridjobs.lifecycle.record import JobEntry, Record
from gridjobs.lifecycle.report import Reporter
from gridjobs.lifecycle.retry import is_unfinished
from gridjobs.lifecycle.steps import Done
from gridjobs.lifecycle.wording import happened, logs_command, mend, out_of_runs
from gridjobs.model import Cause, ElementStatus, JobState, JobStatus, Outcome, format_indices, format_seconds
from gridjobs.shipping.values import traceback_in

LAST_LINES = 20
Units = dict[int | None, tuple[JobEntry, ElementStatus]]
_UNKNOWN = ElementStatus(state=JobState.QUEUED)


def units(record: Record, replica: int, *, backlog: bool = True) -> Units:
    """Return the latest job and status of each element of a replica. Those in a live `backlog` can be left out."""
    latest: Units = {}
    for job in record.current:
        if job.replica == replica and (backlog or job.ended or not job.backlog):
            whole, elements = job.status or _UNKNOWN, job.status.elements if job.status else None
            missing = _missing(whole)
            for index in job.units:
                latest[index] = job, elements.get(index, missing) if elements and index is not None else whole
    return latest


def _missing(whole: ElementStatus) -> ElementStatus:
    """An element that its array's status does not mention has not been seen to succeed."""
    return ElementStatus(state=JobState.LOST, reason="the cluster did not report it") if whole.state.ended else _UNKNOWN


def is_beyond_doubt(item: ElementStatus) -> bool:
    """Say whether this is a success of which everything has arrived."""
    return item.state is JobState.SUCCEEDED and not item.warning and output.UNREAD not in item.reason


@dataclass(frozen=True)
class Replica:
    """A replica over all its attempts. `job` and `element` are where to look for the reason."""

    status: JobStatus
    job: JobEntry
    element: int | None = None

    @property
    def succeeded(self) -> bool:
        return self.status.state is JobState.SUCCEEDED


def replica_of(record: Record, replica: int, options: RunOptions) -> Replica:
    """Sum up a replica whose jobs all have a status."""
    last = [job for job in record.current if job.replica == replica][-1]
    assert last.status is not None
    latest = units(record, replica)
    if None in latest or not latest:
        return Replica(_as_meant(last, last.status, options), last)
    elements = {i: _element(item) for i, (_, item) in latest.items() if i is not None}
    # The array is known by a job that has run, where there is one.
    ran = [job for job in record.current if job.replica == replica and not job.cached]
    last = ran[-1] if ran else last
    assert last.status is not None
    status = last.status.with_elements(elements)
    bad = [index for index, item in elements.items() if item.state is not JobState.SUCCEEDED]
    allowed = (
        options.allow_failures if isinstance(options.allow_failures, int) else options.allow_failures * len(latest)
    )
    # An array that was cancelled, lacks its outputs, or in which nothing worked has not just a few failed elements.
    spoilt = any(latest[i][0].stop or latest[i][0].outputs_missing or elements[i].state == "cancelled" for i in bad)
    if status.state.ended and len(bad) <= min(allowed, len(elements) - 1) and not spoilt:
        return Replica(replace(status, state=JobState.SUCCEEDED, cause=None, exit_code=0), last)

    def guilt(index: int) -> tuple[bool, ...]:
        item = elements[index]
        return latest[index][0].outputs_missing, item.state is status.state, item.cause is not Cause.NEVER_STARTED

    blamed = max(bad, key=guilt)
    job = latest[blamed][0]
    assert job.status is not None
    status = replace(status, handle=job.status.handle)
    if job.handle is None or job.outputs_missing:
        status = replace(status, cause=job.status.cause, reason=job.status.reason)
    return Replica(_as_meant(job, status, options), job, blamed if job.handle else None)


def _element(item: ElementStatus) -> ElementStatus:
    return item.as_element() if isinstance(item, JobStatus) else item


def _as_meant(job: JobEntry, status: JobStatus, options: RunOptions) -> JobStatus:
    """A job that we cancelled has failed for our reason, unless it came to an end of its own first."""
    if job.stop is None or status.state in (JobState.SUCCEEDED, JobState.FAILED):
        return status
    fate = "it was cancelled" if status.state.ended else "it was told to stop, but MAY STILL BE RUNNING"
    if job.stop == "queue_timeout":
        reason = f"it was still queued at its queue_timeout of {format_seconds(job.queue_timeout or 0)}, so {fate}"
        return replace(status, state=JobState.FAILED, cause=Cause.NEVER_STARTED, reason=reason)
    if job.stop == "timeout":
        reason = f"the task's time-out of {format_seconds(options.timeout or 0)} passed, so {fate}"
        return replace(status, state=JobState.FAILED, cause=Cause.TIME_LIMIT, reason=reason)
    why = "another replica decided the task" if job.stop == "decided" else "its task was cancelled"
    return replace(status, state=JobState.CANCELLED, reason=f"{why}, so {fate}")


def finished(record: Record, options: RunOptions) -> dict[int, Replica]:
    """Return the replicas that have nothing left to run."""
    current = record.current
    busy = {job.replica for job in current if not job.closed}
    return {n: replica_of(record, n, options) for n in sorted({job.replica for job in current} - busy)}


def has_succeeded(record: Record, options: RunOptions) -> bool:
    return _are_enough(finished(record, options).values(), record, options)


def _are_enough(replicas: Iterable[Replica], record: Record, options: RunOptions) -> bool:
    wins = sum(replica.succeeded for replica in replicas)
    return wins > 0 and (options.succeed_when == "first" or wins == len({job.replica for job in record.current}))


def where_output_is(replica: Replica, clusters: Mapping[str, ClusterClient]) -> str:
    """Return the command that shows it, if there is any."""
    cluster, handle = clusters.get(replica.job.cluster), replica.status.handle
    has_some = cluster and cluster.backend.capabilities.output and handle.refs
    return logs_command(handle, cluster.settings.url) if cluster and has_some else ""


def _line_of(replica: Replica, clusters: Mapping[str, ClusterClient]) -> str:
    line = f"Replica {replica.job.replica} on {replica.job.cluster} {happened(replica.status)}"
    return f"{line}. Its output: {command}" if (command := where_output_is(replica, clusters)) else line


async def conclude(
    record: Record, options: RunOptions, clusters: Mapping[str, ClusterClient], reporter: Reporter
) -> Done:
    """Return the end of a task all of whose jobs are closed."""
    replicas = list(finished(record, options).values())
    jobs = [job.status for job in record.current if job.status]
    won = _are_enough(replicas, record, options)
    telling = [replica for replica in replicas if replica.succeeded is won]
    decisive = next((replica for replica in telling if replica.job.stop != "decided"), telling[0])
    status = decisive.status
    if len(replicas) > 1 and options.succeed_when == "all":
        results = [replica.status.result for replica in replicas]
        status = replace(status, result=results if any(result is not None for result in results) else None)
    notes = [_line_of(replica, clusters) for replica in replicas if len(replicas) > 1]
    for note in notes if won else ():
        reporter.info(note)
    if not won and decisive.job.attempt > 1:
        notes.append(f"That was attempt {decisive.job.attempt}, made because {decisive.job.why}.")
    where = decisive.job.cluster
    advise = decisive.job.stop is None
    culprit = status.elements[decisive.element] if status.elements and decisive.element is not None else status
    if advise and options.checkpoint and is_unfinished(culprit):
        notes.append(out_of_runs(options.checkpoint.max_runs, options.checkpoint.name))
        advise = False
    done = await explain(clusters.get(where), where, status, reporter, decisive.element, jobs, notes, advise)
    return replace(done, is_function=record.ending_of(decisive.job).is_function)


async def explain(
    cluster: ClusterClient | None,
    where: str,
    status: JobStatus,
    reporter: Reporter,
    element: int | None = None,
    jobs: Sequence[JobStatus] = (),
    notes: Sequence[str] = (),
    advise: bool = True,
) -> Done:
    """Return an ended status as an outcome: for a failure with its cause, what to change, and the last output."""
    name = f" ({status.name})" if status.name else ""
    lines = [f"Job {status.handle.id}{name} on {where} {happened(status)}".replace("Job  ", "The job ", 1), *notes]
    if status.state is JobState.SUCCEEDED:
        if status.failed_indices:
            lines.append(f"These elements did not succeed, which is allowed: {format_indices(status.failed_indices)}")
    else:
        element = element if element is not None else next(iter(status.failed_indices), None)
        culprit = status.elements[element] if status.elements and element is not None else status
        if culprit is not status:
            lines.append(f"Element {element} {happened(culprit)}")
        if advise and mend(culprit):
            lines.append(mend(culprit))
        if traceback := traceback_in(culprit.result):
            lines.append(traceback.rstrip())
        elif cluster and (tail := await output.last_lines(cluster.session, status.handle, element, LAST_LINES)):
            lines += ["Last lines of output:", *(f"  {reporter.masked(line)[:1000]}" for line in tail)]
    outcome = Outcome(
        state=status.state,
        handle=status.handle,
        exit_code=status.exit_code,
        cause=status.cause,
        reason=reporter.masked(status.reason),
        result=status.result,
        failed_indices=tuple(status.failed_indices),
        jobs=tuple(jobs) or (status,),
    )
    return Done(outcome, reporter.masked("\n".join(lines)))
