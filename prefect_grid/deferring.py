"""A wait that gives up the flow's process. The run is rescheduled, and looks at its job each time it wakes."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from prefect.client.schemas.objects import FlowRun, State
from prefect.states import Scheduled

from gridjobs import InvalidSpec, JobSpec, JobState, Outcome
from gridjobs.engine import DEFAULT_PROFILE, parse_seconds
from gridjobs.engine.running import Done, News, Run, RunOptions, Wait, finish, now, watch
from prefect_grid.runtime import jobs
from prefect_grid.runtime.calls import Call, awaiting, blocking, leave
from prefect_grid.runtime.clusters import ClustersOrBlocks
from prefect_grid.server import states
from prefect_grid.server.artifacts import ArtifactReporter
from prefect_grid.server.records import Document

_LIVE = tuple(state for state in JobState if not state.ended)
# For copying new output to the log, each time the run wakes.
_LINGER = timedelta(seconds=2)
# What is due sooner than this is not worth a new process.
_SOON = timedelta(seconds=20)


def _sooner(wait: Wait, moment: datetime) -> datetime:
    return min(moment, wait.until or moment)


async def _look(run: Run, wait: Wait, document: Document) -> News:
    """Learn how the jobs stand. One that the cluster does not know is watched for long enough to count as lost."""
    grace = max(cluster.settings.lost_after for cluster in run.clusters.values()) + 30
    glance = replace(
        wait,
        jobs=tuple(replace(job, wake_on=_LIVE) for job in wait.jobs),
        until=_sooner(wait, now() + timedelta(seconds=grace)),
    )
    news = await watch(glance, run.clusters, run.reporter, document.progress) if wait.jobs else News()
    if any(status.state.ended for status in news.statuses.values()):
        return news
    lingering = replace(wait, until=_sooner(wait, now() + _LINGER))
    later = await watch(lingering, run.clusters, run.reporter, document.progress)
    return News(statuses=news.statuses | later.statuses)


def _due(wait: Wait) -> datetime | None:
    moments = [wait.until, wait.deadline, *(job.queue_deadline for job in wait.jobs)]
    return min((moment for moment in moments if moment), default=None)


async def _advance(call: Call, run: Run, document: Document) -> Wait | Done:
    """Go on until the task is done, or nothing is left to do for a while."""
    try:
        step = await run.advance()
        while isinstance(step, Wait):
            news = await _look(run, step, document)
            step = await run.advance(news)
            if isinstance(step, Wait) and not any(status.state.ended for status in news.statuses.values()):
                due = _due(step)
                if due is None or due > now() + _SOON:
                    break
    except asyncio.CancelledError:
        if await finish(call.should_cancel()):
            await finish(run.cancel())
        raise
    return step


async def _reschedule(call: Call, wait: Wait, check_every: float) -> FlowRun | None:
    server, run_id = call.scope.server, call.caller.flow_run_ids[0]
    run = await server.call(lambda client: client.read_flow_run(run_id))
    if run.state is None or not run.state.is_running():
        return run
    # `resuming` keeps the wake from using up a retry, and workers pass over a run that last retried in its process.
    policy = run.empirical_policy.model_copy(update={"resuming": True, "retry_type": "reschedule"})
    await server.call(lambda client: client.update_flow_run(run_id, empirical_policy=policy))
    wake = now() + timedelta(seconds=check_every)
    wake = min(wake, _due(wait) or wake)
    message = f"Waiting for {', '.join(f'job {job.handle.id} on {job.cluster}' for job in wait.jobs[:5]) or 'a job'}"
    state: State[Any] = Scheduled(name=states.DEFERRED, scheduled_time=wake, message=message)
    call.caller.logger.info("%s with no process; the next look is at %s", message, wake.isoformat(" ", "seconds"))
    await server.call(lambda client: client.set_flow_run_state(run_id, state))
    return await server.call(lambda client: client.read_flow_run(run_id))


def _check_is_the_same(call: Call, document: Document) -> None:
    """A spec that differs at each wake would start a new job each time, for ever."""
    if document.contents.record is not None:
        return
    for slot, other in call.scope.documents.items():
        if other.contents.deferred and not call.scope.is_claimed(slot):
            waited = ", ".join(f"job {job.handle.id}" for job in Wait.from_dict(other.contents.deferred).jobs)
            raise InvalidSpec(
                f"This flow run gave up its process for {waited or 'a job'}, which is left as it is, but now asks for "
                "another job in its place. The flow runs from the top each time it wakes, so build the same spec "
                "each time, or give the job a key"
            )


async def _run(call: Call, spec: JobSpec, on: ClustersOrBlocks, check_every: object, options: RunOptions) -> Outcome:
    caller = call.caller
    try:
        seconds = parse_seconds(check_every)
    except ValueError as error:
        raise InvalidSpec(f"Invalid options: check_every: {error}") from None
    if caller.task_run_id is not None:
        raise InvalidSpec("A task cannot give up the flow's process; call this from the flow's body, or use run_job")
    if not caller.deployed:
        caller.logger.warning("Waiting in this process, as only the outermost flow of a deployment can be rescheduled")
        return await jobs.run(call, spec, on, options)
    async with call.run(spec, on, options) as (run, hold):
        document = hold.document
        _check_is_the_same(call, document)
        document.contents.deferred = None
        step = await call.guarded(_advance(call, run, document), hold)
        if isinstance(step, Done):
            return step.checked()
        document.contents.deferred = step.to_dict()
        # All is written before the run is rescheduled, as from then on another process may own the record.
        assert isinstance(run.reporter, ArtifactReporter)
        await run.reporter.flush()
        await document.write()
        flow_run = await _reschedule(call, step, seconds)
        if states.wants_no_jobs(flow_run):
            await run.cancel()
        raise leave(flow_run)


def run_job_deferred(
    spec: JobSpec,
    on: ClustersOrBlocks = DEFAULT_PROFILE,
    *,
    check_every: float | str | timedelta = "5m",
    **options: Any,
) -> Outcome:
    """Like `run_job`, but a deployed flow holds no process while the job runs. Call it from the flow's body.

    The flow runs again from the top every `check_every`, and gets past this call once the job has ended.
    """
    return blocking(lambda call: _run(call, spec, on, check_every, RunOptions(**options)))


async def arun_job_deferred(
    spec: JobSpec,
    on: ClustersOrBlocks = DEFAULT_PROFILE,
    *,
    check_every: float | str | timedelta = "5m",
    **options: Any,
) -> Outcome:
    """`run_job_deferred` for async flows."""
    return await awaiting(lambda call: _run(call, spec, on, check_every, RunOptions(**options)))
