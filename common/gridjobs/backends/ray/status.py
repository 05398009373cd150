"""Ray's record of a job as our status."""

from __future__ import annotations

import signal
from typing import Any

from gridjobs.backends.ray.request import ID_PREFIX, NAME
from gridjobs.families.web.replies import Row, dig, moment
from gridjobs.model import TOKEN_LENGTH, Cause, JobHandle, JobRef, JobState, JobStatus

_STATES = {
    "PENDING": JobState.QUEUED,
    "RUNNING": JobState.RUNNING,
    "SUCCEEDED": JobState.SUCCEEDED,
    "FAILED": JobState.FAILED,
    "STOPPED": JobState.CANCELLED,
}
_NEVER_STARTED = {
    "RUNTIME_ENV_SETUP_FAILURE",
    "JOB_SUPERVISOR_ACTOR_START_TIMEOUT",
    "JOB_SUPERVISOR_ACTOR_START_FAILURE",
    "JOB_SUPERVISOR_ACTOR_UNSCHEDULABLE",
    "JOB_ENTRYPOINT_COMMAND_START_ERROR",
}
# Ray shows these to all in the clear, and a job that was started elsewhere may have secrets in them.
_PRIVATE = ("runtime_env", "entrypoint", "message")


def ref_of(record: Row) -> JobRef:
    job_id: str = record["submission_id"]
    token = job_id.removeprefix(ID_PREFIX)
    return JobRef(job_id, token if token != job_id and len(token) == TOKEN_LENGTH else "")


def gist(message: str) -> str:
    """Return one of Ray's messages without the traceback in it."""
    before, found, traceback = message.partition("Traceback (most recent call last):")
    last = [line for line in traceback.splitlines() if line.strip(" .")][-1:] if found else []
    return " ".join(" ".join([before.removesuffix("Full traceback:\n"), *last]).split())[:1000]


def _failure(record: Row, message: str) -> dict[str, Any]:
    kind, code = record.get("error_type"), record.get("driver_exit_code")
    if code and code < 0:
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return {"cause": Cause.SIGNAL, "exit_code": 128 - code, "reason": f"ended by {name}"}
    if code:
        return {"cause": Cause.EXIT_CODE, "exit_code": code, "reason": ""}
    if kind in _NEVER_STARTED:
        return {"cause": Cause.NEVER_STARTED}
    if "killed by `ray.kill`" in message:
        return {"state": JobState.CANCELLED, "reason": "the job was removed from the cluster"}
    if "low on memory" in message:
        return {"cause": Cause.OUT_OF_MEMORY}
    if "node has died" in message or "node was terminated" in message:
        return {"cause": Cause.PREEMPTED if "preempt" in message else Cause.NODE_FAILURE}
    return {"cause": Cause.UNKNOWN}


def status_of(handle: JobHandle, record: Row, url: str) -> JobStatus:
    word, message, node = record.get("status"), record.get("message") or "", record.get("driver_node_id")
    state = _STATES.get(word or "")
    fields: dict[str, Any] = {"state": state}
    if state is None:
        fields = {"state": JobState.RUNNING if node else JobState.QUEUED, "reason": f"Ray reports {word}"}
    elif state is JobState.SUCCEEDED:
        fields["exit_code"] = 0
    elif state is JobState.QUEUED:
        fields["reason"] = gist(message)
    elif state is JobState.FAILED:
        fields |= {"reason": gist(message), **_failure(record, message)}
    return JobStatus(
        handle=handle,
        name=dig(record, "metadata", NAME) or handle.id,
        # Ray's start_time is that of submission; it does not say when a job began to run.
        submitted_at=moment(record.get("start_time"), 1000),
        ended_at=moment(record.get("end_time"), 1000),
        nodes=(node,) if node else (),
        url=url,
        native={name: value for name, value in record.items() if name not in _PRIVATE},
        **fields,
    )
