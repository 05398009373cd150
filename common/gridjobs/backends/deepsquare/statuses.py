"""From a job's record on the chain to its status."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import NamedTuple

from gridjobs.backends.deepsquare.abi import ChainJob, Phase, phase_name
from gridjobs.backends.deepsquare.credits import from_wei, show
from gridjobs.launch.script import TIME_LIMIT_CODE
from gridjobs.model import Cause, JobHandle, JobState, JobStatus, Usage, split_job_name

# What Slurm stores for a job that ran out of memory.
_OUT_OF_MEMORY = 253
_LATEST_TIME = 2**37
_WAITING = {
    Phase.PENDING: "waiting to be matched with a provider",
    Phase.META_SCHEDULED: "waiting for provider {} to claim it",
    Phase.SCHEDULED: "in the queue of provider {}",
}


class _Verdict(NamedTuple):
    state: JobState
    reason: str = ""
    cause: Cause | None = None
    exit_code: int | None = None


def _has_run(job: ChainJob) -> bool:
    # A job that ends without having run is given a start all the same.
    return bool(job.started) and (not job.is_over or bool(job.final_cost) or job.started < job.ended)


def _verdict(job: ChainJob, timed: bool) -> _Verdict:
    if job.phase <= Phase.SCHEDULED:
        return _Verdict(JobState.QUEUED, _WAITING[Phase(job.phase)].format(job.provider))
    if not job.is_over:
        state = JobState.RUNNING if job.phase == Phase.RUNNING or job.started else JobState.QUEUED
        if job.cancel_requested:
            return _Verdict(state, f"asked to cancel; it runs, and is billed, until provider {job.provider} stops it")
        return _Verdict(state, "" if job.phase == Phase.RUNNING else f"in the unknown {phase_name(job.phase)}")
    if job.phase == Phase.CANCELLED:
        return _Verdict(JobState.CANCELLED, "it was cancelled")
    if job.phase == Phase.FINISHED and job.wait_status == 0:
        return _Verdict(JobState.SUCCEEDED, exit_code=0)
    if job.phase == Phase.OUT_OF_CREDITS:
        reason = f"its {show(job.locked)} credits ran out; raise `credits`, or set a `budget` for top-ups"
        return _Verdict(JobState.FAILED, reason, Cause.OUT_OF_CREDITS)
    return _failure(job, timed)


def _failure(job: ChainJob, timed: bool) -> _Verdict:
    """The chain holds Slurm's raw wait status. Providers report an end by lack of memory or a lost node as FINISHED."""
    code, number = job.wait_status >> 8, job.wait_status & 0x7F
    unexplained = Cause.UNKNOWN if _has_run(job) else Cause.NEVER_STARTED
    if job.phase == Phase.PANICKED:
        cause = Cause.NODE_FAILURE if "provider lost the job" in job.last_error else unexplained
        return _Verdict(JobState.FAILED, "the provider or an operator gave it up (PANICKED)", cause)
    if job.wait_status == _OUT_OF_MEMORY:
        return _Verdict(JobState.FAILED, "it ran out of memory", Cause.OUT_OF_MEMORY)
    if not 0 <= code <= 255 or not (code or number):
        reason = f"the provider reported {phase_name(job.phase)} with wait status {job.wait_status}"
        if not _has_run(job):
            reason = "the provider could not start it: its script expires after an hour, or the credits buy no minute"
        return _Verdict(JobState.FAILED, reason, unexplained)
    if timed and code == TIME_LIMIT_CODE:
        return _Verdict(JobState.FAILED, "it reached its time limit", Cause.TIME_LIMIT)
    if number:
        return _Verdict(JobState.FAILED, f"it was killed by signal {number}", Cause.SIGNAL, 128 + number)
    return _Verdict(JobState.FAILED, f"exit code {code}", Cause.EXIT_CODE, code)


def _moment(seconds: int) -> datetime | None:
    return datetime.fromtimestamp(seconds, UTC) if 0 < seconds < _LATEST_TIME else None


def status_of(job: ChainJob, handle: JobHandle) -> JobStatus:
    ref, paid = handle.refs[0], job.resources
    verdict = _verdict(job, timed=bool(ref.get("timed")))
    return JobStatus(
        handle=handle,
        name=ref.get("name") or split_job_name(job.name)[0],
        state=verdict.state,
        cause=verdict.cause,
        exit_code=verdict.exit_code,
        reason=": ".join(filter(None, (verdict.reason, job.last_error[:2000]))),
        submitted_at=_moment(job.submitted),
        started_at=_moment(job.started) if _has_run(job) else None,
        ended_at=_moment(job.ended) if job.is_over else None,
        usage=Usage(cpus=paid.cpus, memory=paid.cpus * paid.memory_per_cpu * 2**20),
        cost=from_wei(job.final_cost) if job.is_over else None,
        native={
            "status": phase_name(job.phase),
            "customer": job.customer,
            "provider": job.provider or None,
            "locked_credits": show(job.locked),
            "pending_top_up": show(job.pending_top_up),
            "cancel_requested": job.cancel_requested,
            "delegated": job.delegated,
            "gpus": paid.gpus,
            "wait_status": job.wait_status,
        },
    )
