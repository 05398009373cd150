"""Places a task and submits its jobs. The record is saved before anything is sent."""

from __future__ import annotations

import asyncio
import itertools
from collections import Counter
from datetime import timedelta

from gridjobs.client import shipper, submitter
from gridjobs.concurrency import Backoff, each
from gridjobs.lifecycle import caching, chores, outputs, sizing
from gridjobs.lifecycle.ledger import Ledger
from gridjobs.lifecycle.record import JobEntry, Record, now
from gridjobs.lifecycle.report import Reporter
from gridjobs.lifecycle.stopping import never_made
from gridjobs.lifecycle.task import Task
from gridjobs.model import Cause, JobState, JobStatus, format_indices
from gridjobs.model.errors import AuthError, GridError, InvalidSpec, NoRoom, Unavailable, Unsupported
from gridjobs.model.near_misses import near_misses
from gridjobs.placement.plan import Candidate, Plan
from gridjobs.placement.planner import make_plan

# With another cluster to turn to, one that does not answer is not given long.
_FAILOVER_PATIENCE = 10
_LOOK_PATIENCE = 3
_LONGEST_DELAY = 120


async def plan(task: Task, record: Record, reporter: Reporter) -> None:
    """Decide where the replicas go, and put their first jobs into the record."""
    options, names = task.options, list(task.clusters)
    if len(names) == 1:
        task.clusters[names[0]].render(task.specs[names[0]], task.layout(names[0]))
        only = (Candidate(name=names[0]),)
        decided = Plan(strategy="in_order", assignments={names[0]: options.replicas}, rejected={}, candidates=only)
    else:
        key = task.key(record, 0)
        decided = await make_plan(
            {name: task.to_place(name) for name in names},
            task.clusters,
            options.strategy,
            options.replicas,
            key,
            options.probe_timeout,
        )
        reporter.info(f"Placed by {decided.strategy}:\n{decided}")
    # A mistake for any cluster that may yet get a replica shows now, before the first is submitted.
    for candidate in decided.candidates:
        task.base(candidate.name)
        task.layout(candidate.name)
    for warning in near_misses(task.base(next(iter(decided.assignments)))):
        reporter.warning(warning)
    places = [(name, 0) for name in Counter(decided.assignments).elements()]
    if options.key is not None and len(names) > 1:
        found = await _where_already(task, record, len(places))
        places = [found.get(replica, place) for replica, place in enumerate(places)]
    for replica, (name, moves) in enumerate(places):
        array = task.base(name).array
        indices = format_indices(array.indices) if array else None
        task.add(record, JobEntry(cluster=name, replica=replica, moves=moves, indices=indices))
    record.plan, record.subject = decided, task.subject


async def _where_already(task: Task, record: Record, replicas: int) -> dict[int, tuple[str, int]]:
    """A user's key may have been placed before, by a run that left no record. Its replicas stay where they are."""
    found: dict[int, tuple[str, int]] = {}
    silent: dict[str, GridError] = {}

    async def look(where: tuple[int, str, int]) -> None:
        replica, name, moves = where
        try:
            order = submitter.Order(spec=task.base(name), key=task.key(record, replica, moves), pack=task.layout(name))
            cluster = task.clusters[name]
            handle = await submitter.find(cluster.session, order, min(_LOOK_PATIENCE, cluster.settings.retry_for))
        except (InvalidSpec, Unsupported):
            return
        except GridError as error:
            silent[name] = error
            return
        if handle.refs and moves >= found.get(replica, ("", 0))[1]:
            found[replica] = name, moves

    everywhere = list(itertools.product(range(replicas), task.clusters, range(len(task.clusters))))
    await each(look, everywhere, limit=len(everywhere))
    for name, error in silent.items() if len(found) < replicas else ():
        raise Unavailable(
            f"Cannot tell whether {name} already has a job under the key {task.options.key!r} ({error}); "
            "try again later, leave that cluster out, or run without a key"
        )
    return found


def next_cluster(task: Task, record: Record, job: JobEntry) -> str | None:
    """Return where a job goes that its cluster will not run. Saved work and copies on each cluster do not move."""
    if record.plan is None or record.plan.strategy == "replicate" or job.continues:
        return None
    untried = (item.name for item in record.plan.candidates if item.name not in (*job.refused_by, job.cluster))
    return next((name for name in untried if name in task.clusters), None)


async def look_back(task: Task, record: Record, reporter: Reporter) -> bool:
    """Ask past runs about the jobs that are next, once their code and pins are known. Say whether there were any."""
    is_ready = {
        name: name in task.shipments or not shipper.is_needed(task.clusters[name].session, task.base(name))
        for name in {job.cluster for job in record.open if task.looks_back(job)}
    }
    for name in (name for name in is_ready if is_ready[name]):
        jobs = [job for job in record.open if job.cluster == name and task.looks_back(job)]
        await _look_back_at(task, record, name, jobs, reporter)
    return any(is_ready.values())


async def _look_back_at(task: Task, record: Record, name: str, jobs: list[JobEntry], reporter: Reporter) -> None:
    for job in jobs:
        job.consulted = True
    try:
        if task.options.cache:
            await caching.consult(task, record, name, jobs, reporter)
        unsized = [job for job in record.open if job.cluster == name and job.consulted and job.lowered is None]
        if task.options.right_size and (unsized := [job for job in unsized if not (job.sent_at or job.ended)]):
            await sizing.lower(task, name, unsized, reporter)
    except BaseException:
        for job in jobs:
            job.consulted = False
        raise


def due(task: Task, record: Record) -> list[JobEntry]:
    """Return the jobs to submit now: not before their time, their predecessors' end, or past `max_parallel`."""
    if any(job.epoch != record.epoch for job in record.open):
        return []
    task.refill(record)
    waiting, running = [], Counter[int]()

    def width(job: JobEntry) -> int:
        count = len(job.units) or 1
        return min(job.pack.width(count) if job.pack else count, task.base(job.cluster).max_parallel or 1)

    busy = chores.busy_on(record)
    for job in (job for job in record.open if not job.backlog):
        if job.handle is None and job.stop is None and not job.ended:
            waiting += [job] if job.chore or job.cluster not in busy else []
        elif not job.ended and job.cluster in task.clusters:
            running[job.replica] += width(job)
    chosen = []
    for job in waiting:
        task.cluster(job)
        if job.not_before is not None and job.not_before <= now():
            job.not_before = None
        cap = task.base(job.cluster).max_parallel
        if cap is None or running[job.replica] + width(job) <= cap:
            running[job.replica] += width(job)
            if job.not_before is None:
                chosen.append(job)
    return chosen


async def submit(task: Task, ledger: Ledger, job: JobEntry, reporter: Reporter) -> GridError | None:
    """Submit one job, or put it off, or end it as never started and return the cluster's refusal."""
    record, cluster = ledger.record, task.cluster(job)
    first = job.sent_at is None
    try:
        if not await chores.are_done(task, ledger, job, reporter) or task.looks_back(job):
            return None
    except GridError as error:
        if not first and not isinstance(error, Unavailable | AuthError):
            raise
        if not first or (isinstance(error, Unavailable | AuthError) and _is_proven(record, job)):
            _put_off(job, error, cluster.settings.poll_interval or cluster.backend.poll_interval, reporter)
            return None
        never_made(job, cluster, state=JobState.FAILED, cause=Cause.NEVER_STARTED, reason=str(error))
        return error
    order = task.order(record, job)
    if not first:
        # A spec that has gone bad since must fail here, where it cannot pass for proof that no job exists.
        cluster.render(order.spec, order.pack)
    elif task.options.resubmit and not job.chore:
        job.asked = task.as_run(job).model_dump(mode="json", include={"memory", "time_limit"}, exclude_none=True)
    if first and not job.chore:
        task.note_ending(record, job)
        job.sealed = True
    job.sent_at, job.not_before = job.sent_at or now(), None
    limit = task.options.queue_timeout
    job.queue_timeout = cluster.backend.queue_timeout if limit is None else limit
    await ledger.save()
    elsewhere = next_cluster(task, record, job)
    proven = _is_proven(record, job)
    patience = min(_FAILOVER_PATIENCE, cluster.settings.retry_for) if elsewhere or proven or not first else None
    if record.deadline is not None:
        left = max((record.deadline - now()).total_seconds(), 0)
        patience = min(cluster.settings.retry_for if patience is None else patience, left)
    try:
        if first:
            await outputs.speak_for(record.ending_of(job).outputs, task.delivery(record))
        elif not job.chore and job.ending != task.ending(job.cluster)[0]:
            await _settle_ending(task, ledger, job, order, patience)
        job.handle = await submitter.submit(cluster.session, order, patience)
    except asyncio.CancelledError:
        if first and not order.in_flight:
            job.sent_at = None
        raise
    except GridError as error:
        in_doubt = error.maybe_done or (not first and _may_yet_arrive(job, cluster.settings.lost_after))
        if not in_doubt:
            job.sent_at = job.doubted_at = None
        # A submit that was taken up again has had only the short patience. Its next try is a first one, with all of it.
        may_wait = (proven or not first) and not elsewhere
        passing = isinstance(error, NoRoom) or (isinstance(error, Unavailable | AuthError) and may_wait)
        if in_doubt or passing:
            _start_queue_clock(job)
            _put_off(job, error, cluster.settings.poll_interval or cluster.backend.poll_interval, reporter)
            return None
        never_made(job, cluster, state=JobState.FAILED, cause=Cause.NEVER_STARTED, reason=str(error))
        return None if job.chore else error
    _start_queue_clock(job)
    job.redo = False
    job.needs_upkeep = cluster.backend.needs_upkeep(task.native_options(job))
    await ledger.save()
    attempt = f" as attempt {job.attempt}" if job.attempt > 1 else ""
    if job.handle.refs:
        reporter.info(f"Job {job.handle.id} is on {job.cluster}{attempt}; its handle is {job.handle!s:.500}")
    if first and order.found and not job.chore:
        if job.lowered == {}:
            # Whoever started it may have lowered its request, and then a second job may stand for it.
            job.lowered = sizing.own_amounts(task.base(job.cluster))
        has_inputs = bool(task.base(job.cluster).inputs)
        (reporter.warning if has_inputs else reporter.info)(
            f"Job {job.handle.id} is not new: it was started earlier under the key {job.key!r}"
            + (", with the inputs as they were then. For other data, use another key" if has_inputs else "")
        )
    if not job.chore:
        await reporter.tell(job.cluster, JobStatus(handle=job.handle, name=job.name or "", state=JobState.QUEUED))
    return None


def _is_proven(record: Record, job: JobEntry) -> bool:
    """A cluster that has taken a job of this task is set up rightly, so silence or a lapsed sign-in will pass."""
    return any(other.handle and other.cluster == job.cluster for other in record.jobs)


async def _settle_ending(
    task: Task, ledger: Ledger, job: JobEntry, order: submitter.Order, patience: float | None
) -> None:
    """The spec has changed since a submit that never reported back. It is the job's only if that left nothing."""
    try:
        found = await submitter.find(task.cluster(job).session, order, patience)
    except GridError as error:
        raise Unavailable(str(error), maybe_done=True, retry_after=error.retry_after) from error
    if not found.refs:
        task.note_ending(ledger.record, job)
        await ledger.save()


def _may_yet_arrive(job: JobEntry, lost_after: float) -> bool:
    """A resend that fails, as on a full disk, says nothing of the request that a frozen line still holds."""
    job.doubted_at = job.doubted_at or now()
    return now() < job.doubted_at + timedelta(seconds=lost_after)


def _start_queue_clock(job: JobEntry) -> None:
    """Waiting for room is queueing; copying inputs is not."""
    if job.queue_deadline is None and job.queue_timeout is not None:
        job.queue_deadline = now() + timedelta(seconds=job.queue_timeout)


def _put_off(job: JobEntry, error: GridError, interval: float, reporter: Reporter) -> None:
    if not job.delays or not isinstance(error, NoRoom):
        what = "Waiting for room" if isinstance(error, NoRoom) else "Waiting to submit, or to find the job again,"
        reporter.warning(f"{what} on {job.cluster}: {error}")
    job.delays += 1
    job.not_before = now() + timedelta(seconds=Backoff(min(interval, 10), _LONGEST_DELAY, 1.5).pause(job.delays, error))
