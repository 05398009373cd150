"""From a TES task to our status."""

from __future__ import annotations

import re
from datetime import UTC, datetime
from typing import Any

from gridjobs.backends.tes.api import Task
from gridjobs.backends.tes.render import GB
from gridjobs.launch.script import TIME_LIMIT_CODE, TIME_LIMIT_MARK
from gridjobs.model import Cause, JobHandle, JobState, JobStatus, Usage

_STATES = {
    "QUEUED": (JobState.QUEUED, ""),
    "INITIALIZING": (JobState.QUEUED, "placed, and fetching its inputs"),
    "RUNNING": (JobState.RUNNING, ""),
    "PAUSED": (JobState.SUSPENDED, ""),
    "CANCELING": (JobState.RUNNING, "being cancelled"),
    "COMPLETE": (JobState.SUCCEEDED, ""),
    "CANCELED": (JobState.CANCELLED, "it was cancelled"),
    "EXECUTOR_ERROR": (JobState.FAILED, ""),
    "SYSTEM_ERROR": (JobState.FAILED, ""),
    "PREEMPTED": (JobState.FAILED, ""),
}
_PAIR = re.compile(r"(\w+)='((?:[^'\\]|\\.)*)'")
_DEAD_NODE = "dead/gone node"
_STAGING = re.compile(r"download|upload", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(r"OOMKilled|out of memory", re.IGNORECASE)
_MAX_WORDS = 2000


def state_name(task: Task) -> str:
    return str(task.get("state") or "UNKNOWN")


def state_of(task: Task) -> JobState:
    return _STATES.get(state_name(task), (JobState.QUEUED,))[0]


def tags_of(task: Task) -> dict[str, str]:
    return task.get("tags") or {}


def last_attempt(task: Task) -> dict[str, Any]:
    """Return the log of the server's latest try. Funnel prints unset fields as null."""
    return (task.get("logs") or [None])[-1] or {}


def executor_logs(task: Task) -> list[dict[str, Any]]:
    return [log or {} for log in last_attempt(task).get("logs") or ()]


def read_time(text: object) -> datetime | None:
    try:
        moment = datetime.fromisoformat(str(text))
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None


def complaints(task: Task) -> list[dict[str, str]]:
    """Return the system logs that may explain a failure. Funnel's are key='value' pairs; others' are any text."""
    found = []
    for text in map(str, last_attempt(task).get("system_logs") or ()):
        pairs = {key: re.sub(r"\\(['\\])", r"\1", value) for key, value in _PAIR.findall(text)}
        if not {"level", "msg"} <= pairs.keys():
            found.append({"msg": text})
        elif pairs["level"] not in ("info", "debug") or _DEAD_NODE in pairs["msg"]:
            noise = ("level", "timestamp", "task_attempt", "executor_index")
            found.append({key: value for key, value in pairs.items() if key not in noise})
    return found


def _exit_code(task: Task) -> int | None:
    """Return the code of the executor that failed the task: the last one that ran, or else an ignored one."""
    codes = (log.get("exit_code") for log in reversed(executor_logs(task)))
    return next((code for code in codes if isinstance(code, int) and code), None)


def _program_failed(task: Task) -> bool:
    """Funnel uploads outputs after a failure too, and reports SYSTEM_ERROR when they were never written."""
    ran = zip(task.get("executors") or (), executor_logs(task), strict=False)
    return any(log.get("exit_code") and not executor.get("ignore_error") for executor, log in ran)


def _failure(task: Task) -> dict[str, Any]:
    notes, name, code = complaints(task), state_name(task), _exit_code(task)
    words = "; ".join(" ".join([n["msg"], *(f"{k}={v}" for k, v in n.items() if k != "msg")]) for n in notes)
    words = words[-_MAX_WORDS:]
    if dead := next((note for note in notes if _DEAD_NODE in note["msg"]), None):
        node = dead.get("nodeID", "")
        host = (last_attempt(task).get("metadata") or {}).get("hostname")
        reason = f"it was lost with the node {node}" + (f" ({host})" if host and host != node else "")
        return {"cause": Cause.NODE_FAILURE, "reason": reason, "nodes": (host or node,)}
    if name == "PREEMPTED":
        return {"cause": Cause.PREEMPTED, "reason": words or "it was preempted"}
    if _OUT_OF_MEMORY.search(words):
        return {"cause": Cause.OUT_OF_MEMORY, "exit_code": code, "reason": words}
    if code == TIME_LIMIT_CODE and _was_timed(task):
        return {"cause": Cause.TIME_LIMIT, "reason": "it ran past its time limit"}
    if code and (name == "EXECUTOR_ERROR" or (_STAGING.search(words) and _program_failed(task))):
        return {"cause": Cause.EXIT_CODE, "exit_code": code, "reason": words}
    cause = Cause.UNKNOWN if executor_logs(task) else Cause.NEVER_STARTED
    return {
        "cause": Cause.STAGING if _STAGING.search(words) else cause,
        "exit_code": code,
        "reason": words or f"the server reports {name} and no reason; its own log may have one",
    }


def _was_timed(task: Task) -> bool:
    streams = (log.get(name) or "" for log in executor_logs(task) for name in ("stdout", "stderr"))
    return any(TIME_LIMIT_MARK in text or f" end] code={TIME_LIMIT_CODE} late " in text for text in streams)


def status_of(task: Task, handle: JobHandle, waiting_for: str = "") -> JobStatus:
    """The state decides: Funnel shows the exit code 0 for an executor that still runs or was cancelled."""
    name, attempt, resources = state_name(task), last_attempt(task), task.get("resources") or {}
    state, reason = _STATES.get(name, (JobState.QUEUED, f"the server reports the state {name}"))
    host = (attempt.get("metadata") or {}).get("hostname")
    starts = (read_time(log.get("start_time")) for log in (*executor_logs(task), attempt))
    memory = round(float(resources.get("ram_gb") or 0) * GB)
    fields: dict[str, Any] = {
        "reason": waiting_for if name == "QUEUED" else reason,
        "exit_code": 0 if state is JobState.SUCCEEDED else None,
        "nodes": (host,) if host else (),
        **(_failure(task) if state is JobState.FAILED else {}),
    }
    return JobStatus(
        handle=handle,
        name=task.get("name") or "",
        state=state,
        submitted_at=read_time(task.get("creation_time")),
        started_at=None if state is JobState.QUEUED else next(filter(None, starts), None),
        ended_at=read_time(attempt.get("end_time")) if state.ended else None,
        usage=Usage(cpus=resources.get("cpu_cores") or None, memory=memory or None),
        native={"state": name, "tags": tags_of(task), "outputs": attempt.get("outputs") or []},
        **fields,
    )
