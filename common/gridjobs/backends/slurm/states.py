"""From Slurm's records to our states. The state alone decides: Slurm shows exit code 0 for many a failure."""

from __future__ import annotations

import sys

from gridjobs.backends.slurm.records import LAUNCH_FAILED, REQUEUE_FLAGS, Record
from gridjobs.model import Cause, JobState
from gridjobs.model.status import Fate, by_exit

_FAILURES = {
    "TIMEOUT": (Cause.TIME_LIMIT, "Slurm ended the job at its time limit"),
    "DEADLINE": (Cause.TIME_LIMIT, "Slurm ended the job at its deadline"),
    "OUT_OF_MEMORY": (Cause.OUT_OF_MEMORY, "the job ran out of memory"),
    "PREEMPTED": (Cause.PREEMPTED, "the job was preempted and not requeued"),
    "NODE_FAIL": (Cause.NODE_FAILURE, "a node of the job failed"),
    "BOOT_FAIL": (Cause.NODE_FAILURE, "a node of the job did not boot"),
}
_WAITS = {
    "JobHeldUser": "held by its owner",
    "JobHeldAdmin": "held by an administrator",
    "Priority": "behind jobs of higher priority",
    "Resources": "waiting for free resources",
    "Dependency": "waiting for other jobs",
    "DependencyNeverSatisfied": "a job that it depends on did not end as required",
    "BeginTime": "waiting for its start time",
    "JobArrayTaskLimit": "waiting for other elements to end",
    "PartitionDown": "the partition is down",
    "PartitionTimeLimit": "its time limit is above the partition's, so it will not start",
    "PartitionNodeLimit": "the partition does not allow this many nodes",
    "PartitionConfig": "the partition cannot give what it asks for",
    "BadConstraints": "no node meets its constraints",
}
# What slurmstepd's error for a file that it cannot open looks like once it is read as a wait status.
_CANNOT_OPEN_OUTPUT = 53
_QUEUED = REQUEUE_FLAGS | {"PENDING", "CONFIGURING"}
_RUNNING = frozenset({"RUNNING", "COMPLETING", "STAGE_OUT", "SIGNALING", "RESIZING"})


def _why_waiting(record: Record) -> str:
    words = _WAITS.get(record.reason)
    reason = f"{words} ({record.reason})" if words else record.reason
    return sys.intern("; ".join(filter(None, ("requeued" if record.restarts else "", reason))))


def _live(record: Record) -> tuple[JobState, str]:
    words = set(record.state)
    if words & _QUEUED:
        return JobState.QUEUED, "its nodes are starting" if "CONFIGURING" in words else _why_waiting(record)
    if words & {"SUSPENDED", "STOPPED"}:
        return JobState.SUSPENDED, ""
    if words & _RUNNING:
        return JobState.RUNNING, ""
    return JobState.RUNNING if record.nodes else JobState.QUEUED, f"Slurm's state is {'+'.join(record.state)}"


def _verdict(record: Record) -> tuple[JobState, Cause | None, int | None, str]:
    state = record.state[0]
    if state == "COMPLETED":
        return JobState.SUCCEEDED, None, 0, record.failed_step and f"warning: {record.failed_step}"
    if not record.nodes and (record.reason == "DependencyNeverSatisfied" or (state == "DEADLINE" and record.submitted)):
        reason = "it could not end by its deadline" if state == "DEADLINE" else _why_waiting(record)
        return JobState.FAILED, Cause.NEVER_STARTED, None, reason
    # Slurm gives up a launch in root's name. Of root's own job, that cannot be told from a cancel during the launch.
    if state == "CANCELLED" and (record.reason == LAUNCH_FAILED or (record.unlaunched and record.user != "root")):
        return JobState.FAILED, Cause.NODE_FAILURE, None, "its node could not launch it, as when a prolog fails"
    if state == "CANCELLED":
        return JobState.CANCELLED, None, None, record.cancelled_by and f"{record.cancelled_by} cancelled it"
    if state in _FAILURES:
        cause, reason = _FAILURES[state]
        return JobState.FAILED, cause, None, f"{reason} ({state})"
    if record.short_of_memory:
        return JobState.FAILED, Cause.OUT_OF_MEMORY, None, "a step of the job was killed for its memory"
    if record.signal == _CANNOT_OPEN_OUTPUT:
        reason = f"Slurm could not open {record.stdout or 'the output file'}; its folder must exist and be writable"
        return JobState.FAILED, Cause.NEVER_STARTED, None, reason
    if "LAUNCH_FAILED" in record.state or (record.reason == "JobLaunchFailure" and not 0 < record.signal < 32):
        return JobState.FAILED, Cause.NODE_FAILURE, None, "the node could not launch the job (JobLaunchFailure)"
    if record.signal:
        return by_exit(0, record.signal)
    if record.exit_code and record.reason in ("", "NonZeroExitCode"):
        return JobState.FAILED, Cause.EXIT_CODE, record.exit_code, ""
    if record.exit_code and record.nodes:
        return JobState.FAILED, Cause.EXIT_CODE, record.exit_code, "" if record.accounted else record.reason
    cause = Cause.UNKNOWN if record.nodes else Cause.NEVER_STARTED
    return JobState.FAILED, cause, None, record.reason or "Slurm says that the job failed, and kept no exit code"


def fate(record: Record) -> Fate:
    if record.is_over:
        return Fate(*_verdict(record))
    state, reason = _live(record)
    return Fate(state, reason=reason)
