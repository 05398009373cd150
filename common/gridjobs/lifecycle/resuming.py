"""A named checkpoint: gives a task what an earlier one has left of the same work, and keeps others from it."""

from __future__ import annotations

import contextlib
import posixpath
import secrets
from datetime import timedelta

from gridjobs.client import submitter
from gridjobs.client.inner import ClusterClient
from gridjobs.concurrency import each
from gridjobs.history.checkpoints import FOLDER, Claim, Claims, Sent
from gridjobs.history.place import store_of
from gridjobs.history.work import full_digest, marks_of
from gridjobs.lifecycle import stopping
from gridjobs.lifecycle.policy import Checkpoint
from gridjobs.lifecycle.record import JobEntry, Record, Resumable, now
from gridjobs.lifecycle.report import Reporter
from gridjobs.lifecycle.task import Task
from gridjobs.model import JobSpec, JobState, JobStatus, parse_indices, token_of
from gridjobs.model.errors import GridError, InvalidSpec, JobNotFound, Rejected

# How long a job that was announced and cannot be found may still be on its way, as its inputs are copied.
_ON_ITS_WAY = timedelta(hours=1)
_FRESH = timedelta(minutes=1)
_CANCEL_PATIENCE = 10
_NOTHING = "has nothing saved for these arguments, variables and inputs, so the work begins"
_OPTION = "A named checkpoint"


async def hold(task: Task, record: Record, job: JobEntry, reporter: Reporter) -> None:
    """Before a submit: make the checkpoint this task's and note its folder, or raise why it cannot be had."""
    policy = task.options.checkpoint
    if policy is None or policy.name is None or job.chore:
        return
    session = task.cluster(job).session
    if not policy.has_own_dir and await session.call(session.backend.base_folder) is None:
        raise InvalidSpec(
            f"The files of {session.backend.settings.url} are out of reach, so a named checkpoint needs a dir that "
            "outlives its jobs, and a folder of this machine as the setting store"
        )
    async with task.resuming:
        await session.retrying(lambda: _hold(task, record, job, policy, reporter))


async def _hold(task: Task, record: Record, job: JobEntry, policy: Checkpoint, reporter: Reporter) -> None:
    cluster, known = task.cluster(job), task.resumable(record, job)
    session, name = cluster.session, str(policy.name)
    store = await store_of(session, _OPTION)
    if (marks := task.marks.get((job.cluster, job.attempt))) is None:
        shipped = task.shipments[job.cluster].identity if job.cluster in task.shipments else {}
        marks = task.marks[job.cluster, job.attempt] = await marks_of(session, task.base(job.cluster), shipped)
    # Each attempt gets the inputs as they are then, and must not go on from what was made of others.
    known = known if known and known.inputs == marks.inputs else None
    replicas = sum(record.plan.assignments.values()) if record.plan else 1
    work = full_digest([marks.inputs, marks.given, job.replica, replicas, policy.has_own_dir and policy.dir])[:32]
    claims = Claims(store.host, known.claims if known else store.path(f"{FOLDER}/{name}/{work}"))
    parent = posixpath.join(policy.dir, name) if policy.has_own_dir else claims.folder
    live = [other for other in record.open if (other.replica, other.cluster) == (job.replica, job.cluster)]
    mine = Claim(
        task=(whose := task.delivery(record)).owner,
        owner=token_of(task.key(record, job.replica)),
        label=whose.label,
        url=cluster.settings.url,
        program=marks.program,
        folder=posixpath.join(parent, f"saved-{secrets.token_hex(6)}"),
        jobs=[Sent(key=one.key, name=one.name, indices=one.indices) for one in live if not (one.ended or one.backlog)],
        since=min([now(), *(other.sent_at for other in live if other.sent_at)]),
        seen_at=now(),
    )
    while True:
        number, last = await claims.latest()
        claim, news = await _next_claim(cluster, claims, policy, last, mine, is_known=known is not None)
        if claim is last or await claims.replace(number, claim):
            break
    if news:
        reporter.info(f"The checkpoint {name!r} {news}; its folder is {claim.folder}")
    held = Resumable(
        cluster=job.cluster, claims=claims.folder, owner=claim.owner, folder=claim.folder, inputs=marks.inputs
    )
    record.checkpoints = {**record.checkpoints, task.checkpoint_key(record, job): held}


async def _next_claim(
    cluster: ClusterClient, claims: Claims, policy: Checkpoint, last: Claim | None, mine: Claim, *, is_known: bool
) -> tuple[Claim, str]:
    """Return the claim that is to stand, and what to say of it. `is_known`: this task has held the checkpoint."""
    if last is None:
        return mine, _NOTHING
    if last.state == "finished":
        return mine, "was last used by work that succeeded, so the work begins anew"
    going_on = mine.model_copy(update={"folder": last.folder})
    if last.owner != mine.owner and (use := await _use_of(cluster, last, is_ours=last.task == mine.task)):
        raise Rejected(
            f"The checkpoint {policy.name!r} is in use for the same arguments, variables and inputs by {last.label}: "
            f"{use}. To run beside it, use another name"
        )
    if last.owner == mine.owner and is_known:
        is_same = (last.state, last.program) == ("held", mine.program) and all(job in last.jobs for job in mine.jobs)
        return last if is_same and now() - last.seen_at < _FRESH else going_on, ""
    if await claims.has_saved_nothing(last):
        return going_on, _NOTHING
    if last.program == mine.program or policy.on_change == "resume":
        return going_on, f"goes on from what {last.label} has saved"
    if policy.on_change == "restart":
        return mine, f"was saved by another program, whose work is left in {last.folder}, so the work begins anew"
    raise Rejected(
        f"The checkpoint {policy.name!r} has unfinished work of {last.label} in {last.folder}, and the program, its "
        "code, requirements, setup or image have changed since. Give the checkpoint on_change=resume to go on from "
        "that work, or on_change=restart to begin anew"
    )


async def _use_of(cluster: ClusterClient, claim: Claim, *, is_ours: bool) -> str:
    """Return how a claim's task may still be using the checkpoint, and what to do about that."""

    async def look(sent: Sent) -> JobStatus | None:
        spec = JobSpec(name=sent.name, array=None if sent.indices is None else parse_indices(sent.indices))
        handle = await submitter.find(cluster.session, submitter.Order(spec=spec, key=sent.key, since=claim.since))
        with contextlib.suppress(JobNotFound):
            return await cluster.status(handle) if handle.refs else None
        return None

    statuses = await each(look, claim.jobs)
    found = [status for status in statuses if status]
    for status in (status for status in found if not status.state.ended):
        return f"its job {status.handle.id} is {status.state}. Wait for that, or cancel it"
    if claim.state != "held" or is_ours or any(status.state is JobState.CANCELLED for status in found):
        return ""
    if len(found) < len(statuses) and claim.url != cluster.settings.url:
        return f"its job was sent to {claim.url}, and cannot be seen from here. Run this there"
    ends = [status.ended_at or claim.seen_at for status in found]
    until = max([claim.seen_at, *ends]) + timedelta(seconds=cluster.settings.lost_after)
    until = max(until, claim.seen_at + _ON_ITS_WAY) if len(found) < len(statuses) else until
    when = until.isoformat(" ", "seconds")
    return f"it may be about to submit a job. If it has not by {when}, the checkpoint is free" if now() < until else ""


async def _claims_of(cluster: ClusterClient, held: Resumable) -> Claims:
    return Claims((await store_of(cluster.session, _OPTION)).host, held.claims)


async def confirm(task: Task, record: Record, job: JobEntry, reporter: Reporter) -> None:
    """After a submit that took so long that another task may have taken over: stop the job if one has."""
    held, cluster = task.resumable(record, job), task.cluster(job)
    if held is None or job.chore or job.sent_at is None or now() - job.sent_at < _ON_ITS_WAY / 2:
        return

    async def latest() -> Claim | None:
        return (await (await _claims_of(cluster, held)).latest())[1]

    with contextlib.suppress(GridError):
        if (claim := await cluster.session.call(latest)) and claim.owner != held.owner:
            reporter.warning(f"While this job was being submitted, {claim.label} has taken over its checkpoint")
            stopping.mark([job], "cancelled")


async def let_go(task: Task, record: Record, reporter: Reporter, *, finished: bool) -> None:
    """Leave the task's checkpoints to a later run. What is `finished` is never gone on from."""
    state, patience = ("finished", None) if finished else ("left", _CANCEL_PATIENCE)

    async def mark(held: Resumable) -> None:
        claims = await _claims_of(task.clusters[held.cluster], held)
        while True:
            number, claim = await claims.latest()
            if claim is None or claim.owner != held.owner or claim.state in (state, "finished"):
                return
            await claims.replace(number, claim.model_copy(update={"state": state, "seen_at": now()}))

    async def leave(held: Resumable) -> None:
        try:
            await task.clusters[held.cluster].session.call(lambda: mark(held), patience=patience)
        except GridError as error:
            if finished:
                reporter.warning(
                    f"The checkpoint cannot be marked as finished, so the next run would go on from it: {error}. "
                    f"Delete {held.claims} to prevent that"
                )

    owners = {token_of(task.key(record, job.replica)) for job in record.current}
    await each(
        leave, [one for one in record.checkpoints.values() if one.owner in owners and one.cluster in task.clusters]
    )
