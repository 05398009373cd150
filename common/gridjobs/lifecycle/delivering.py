"""Brings home the outputs of a replica whose last job has ended, and lets go of its folders."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

from gridjobs.client.packs.layout import locate
from gridjobs.client.sharing import holds
from gridjobs.concurrency import each, first_of
from gridjobs.launch.matching import notes_of
from gridjobs.lifecycle import outputs, verdict
from gridjobs.lifecycle.caching import Keeper
from gridjobs.lifecycle.record import JobEntry, Record, now
from gridjobs.lifecycle.report import Reporter
from gridjobs.lifecycle.task import Task
from gridjobs.model import Cause, ElementStatus, JobState, JobStatus, token_of
from gridjobs.model.errors import AuthError, GridError, Unavailable

_RETRY_SECONDS = 30
_RELEASE_SECONDS = 15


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
        patterns=frozenset(ending.patterns),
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
            await _fail_owners(record, job, error, reporter)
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
        warnings = await outputs.fetch(task.cluster(job).session, _errand(task, record, job, keeper))
    except (Unavailable, AuthError) as error:
        reporter.warning(f"Waiting to copy the outputs of job {refs[0].id}: {error}")
        job.not_before = now() + timedelta(seconds=max(_RETRY_SECONDS, error.retry_after or 0))
        return False
    except GridError as error:
        if isinstance(error, outputs.NotCopied) and error.problems.keys() <= record.ending_of(job).owners.keys():
            await _fail_owners(record, job, error, reporter)
            _warn(job, error.warnings, reporter)
            return True
        failure: dict[str, Any] = {"state": JobState.FAILED, "cause": Cause.STAGING, "reason": str(error)}
        elements = {index: replace(item, **failure) for index, item in (job.status.elements or {}).items()}
        job.status, job.outputs_missing = replace(job.status, **failure, elements=elements or None), True
        await reporter.tell(job.cluster, job.status)
        return True
    _warn(job, warnings, reporter)
    return True


def _warn(job: JobEntry, warnings: Sequence[str], reporter: Reporter) -> None:
    assert job.status is not None
    for warning in warnings:
        reporter.warning(f"Job {job.status.handle.id} succeeded, but {warning}")
        job.status = _warned(job.status, warning)


async def _fail_owners(record: Record, job: JobEntry, error: GridError, reporter: Reporter) -> None:
    """An element whose own output cannot be had has failed, and no other with it."""
    owners, latest = record.ending_of(job).owners, verdict.units(record, job.replica)
    failed: dict[int, dict[int, ElementStatus]] = {}
    for inside, problem in error.problems.items() if isinstance(error, outputs.NotCopied) else ():
        if (index := owners.get(inside)) is not None and (item := latest[index][1]).state is JobState.SUCCEEDED:
            verdicts = failed.setdefault(latest[index][0].number, {})
            verdicts[index] = replace(item, state=JobState.FAILED, cause=Cause.STAGING, reason=problem)
    for maker in (other for other in record.jobs if other.number in failed):
        assert maker.status is not None
        maker.status = maker.status.with_elements((maker.status.elements or {}) | failed[maker.number])
        await reporter.tell(maker.cluster, maker.status)


def _warned(status: JobStatus, text: str) -> JobStatus:
    if status.elements is None:
        return status.warned(text)
    items = status.elements.items()
    return status.with_elements(
        {i: item.warned(text) if item.state is JobState.SUCCEEDED else item for i, item in items}
    )


def _is_over_for_good(task: Task, record: Record, job: JobEntry) -> bool:
    """A retry goes on from a failure, and whoever has a user's key may fetch its outputs once more."""
    items = (item for _, item in verdict.units(record, job.replica).values())
    return task.options.key is None and all(item.state is JobState.SUCCEEDED for item in items)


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
                if record.ending_of(job).patterns and _is_over_for_good(task, record, job):
                    notes = notes_of(token_of(task.key(record, job.replica)))
                    await place[0].remove(posixpath.join(place[1], notes))

    if held := [job for job in latest if record.ending_of(job).inputs or record.ending_of(job).outputs]:
        await first_of(each(release, held), timeout=_RELEASE_SECONDS)
