"""What a failure calls for. Pure decisions."""

from __future__ import annotations

import math
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from gridjobs.client.packs.verdicts import OUT_OF_TIME, UNBEGUN, UNREACHED
from gridjobs.history.needs import after_shortfall
from gridjobs.launch.script import CONTINUE_CODE
from gridjobs.lifecycle.policy import Resubmit, RunOptions
from gridjobs.lifecycle.record import JobEntry
from gridjobs.lifecycle.sizing import shown
from gridjobs.model import Cause, ElementStatus, JobSpec, JobState, Size, format_duration


@dataclass(frozen=True)
class Remedy:
    """How the next attempt differs. Elements with equal remedies run again together."""

    why: str
    changes: tuple[tuple[str, Any], ...] = ()
    delay: float = 0
    avoid_its_nodes: bool = False
    preempted: bool = False
    continues: bool = False
    # What is left of a request that `right_size` has lowered. Such a run uses up no attempt.
    lowered: tuple[tuple[str, int], ...] | None = None


RESEND = Remedy("its script was cut off on the way, and none of it ran")


def asks_to_continue(item: ElementStatus) -> bool:
    return item.cause is Cause.EXIT_CODE and item.exit_code == CONTINUE_CODE


def is_unfinished(item: ElementStatus) -> bool:
    """Say whether a failure is one after which a job goes on from its checkpoint."""
    return item.cause is Cause.TIME_LIMIT or asks_to_continue(item)


def remedy_for(job: JobEntry, item: ElementStatus, spec: JobSpec, options: RunOptions) -> Remedy | None:
    """Return how to run a failed job or element again, or None to let it fail. `spec` is as it ran."""
    if item.state is not JobState.FAILED:
        return None
    if item.reason == OUT_OF_TIME:
        return Remedy("their pack's job ran out of time", continues=True)
    if options.resubmit and item.reason.startswith(UNREACHED):
        # Their pack has got further, so this comes to an end without using up their attempts.
        return Remedy("their pack's job ended before reaching them", continues=True)
    if options.checkpoint and is_unfinished(item):
        has_runs_left = job.continues + 1 < options.checkpoint.max_runs
        if item.cause is Cause.EXIT_CODE:
            return Remedy("it saved its work and asked to continue", continues=True) if has_runs_left else None
        if has_runs_left:
            return Remedy("it was ended at its time limit, and goes on from its checkpoint", continues=True)
    if options.resubmit and job.retries + 1 < options.resubmit.attempts:
        return _by_cause(job, item, spec, options.resubmit)
    return None


def raised_request(job: JobEntry, item: ElementStatus, own: dict[str, int], options: RunOptions) -> Remedy | None:
    """Return how to run again what has failed under a lowered request. `own` is what the user has asked for."""
    goes_on = item.reason == OUT_OF_TIME or (options.checkpoint and is_unfinished(item))
    if not job.lowered or item.state is not JobState.FAILED or goes_on:
        return None
    field = {Cause.OUT_OF_MEMORY: "memory", Cause.TIME_LIMIT: "time_limit"}.get(item.cause or Cause.UNKNOWN, "")
    if not (had := job.lowered.get(field)) or had >= own.get(field, 0):
        return Remedy("it failed under a lowered request, so it runs once more with the spec's own", lowered=())
    gets = after_shortfall(had, own[field])
    left = tuple((name, amount) for name, amount in (job.lowered | {field: gets}).items() if amount < own.get(name, 0))
    return Remedy(f"it fell short of the lowered {shown(field, had)}; now {shown(field, gets)}", lowered=left)


def lesson_of(job: JobEntry, item: ElementStatus, spec: JobSpec, options: RunOptions) -> Remedy:
    """Return how an engine's retry runs a failure again: always, and with what the failure has taught."""
    remedy = _by_cause(job, item, spec, options.resubmit) if options.resubmit else None
    return remedy or Remedy("the task is being retried")


def _by_cause(job: JobEntry, item: ElementStatus, spec: JobSpec, policy: Resubmit) -> Remedy | None:
    if item.reason.startswith(UNBEGUN):
        return Remedy("their pack's job ended before any element", delay=policy.delay)
    if item.cause is Cause.OUT_OF_MEMORY:
        return _more_memory(item, spec, policy)
    if item.cause is Cause.TIME_LIMIT and item.reason != OUT_OF_TIME:
        return _more_time(item, spec, policy)
    if item.cause is Cause.NODE_FAILURE:
        return Remedy("its node failed", delay=policy.delay, avoid_its_nodes=True)
    if item.cause is Cause.PREEMPTED:
        off_spot = bool(spec.spot) and job.preemptions + 1 >= policy.spot_attempts
        why = "it was preempted" + ("; now off Spot" if off_spot else "")
        return Remedy(why, (("spot", False),) if off_spot else (), policy.delay, avoid_its_nodes=True, preempted=True)
    if item.cause is Cause.EXIT_CODE and item.exit_code in policy.exit_codes:
        return Remedy(f"it ended with exit code {item.exit_code}", delay=policy.delay)
    return None


def _more_memory(item: ElementStatus, spec: JobSpec, policy: Resubmit) -> Remedy | None:
    had = spec.memory or ((item.usage.memory or 0) // spec.ranks if item.usage else 0)
    gets = Size(min(math.ceil(had * policy.memory_factor / 2**20) * 2**20, policy.max_memory or 2**63))
    if not had or gets <= had:
        return None
    return Remedy(f"it ran out of memory with {Size(had).rounded}; now {gets.rounded}", (("memory", str(gets)),))


def _more_time(item: ElementStatus, spec: JobSpec, policy: Resubmit) -> Remedy | None:
    had = spec.time_limit or timedelta(minutes=math.ceil((item.run_seconds or 0) / 60))
    gets = min(timedelta(seconds=math.ceil(had.total_seconds() * policy.time_factor)), policy.max_time or timedelta.max)
    if not had or gets <= had:
        return None
    limit = format_duration(gets)
    return Remedy(f"it ran out of time with {format_duration(had)}; now {limit}", (("time_limit", limit),))
