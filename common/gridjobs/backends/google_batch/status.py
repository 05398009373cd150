"""From Google's jobs and tasks, as raw protobuf messages, to our status."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote

from google.cloud import batch_v1

from gridjobs.backends.google_batch import names
from gridjobs.backends.google_batch.files import STAGING_CODE
from gridjobs.launch.closing import cut_line
from gridjobs.model import Cause, ElementStatus, JobHandle, JobRef, JobState, JobStatus, Usage, parse_indices

LIVE_STATES = ("QUEUED", "SCHEDULED", "RUNNING", "CANCELLATION_IN_PROGRESS", "DELETION_IN_PROGRESS")
_ENDS = {"SUCCEEDED": JobState.SUCCEEDED, "FAILED": JobState.FAILED, "CANCELLED": JobState.CANCELLED}
_JOB_STATES: dict[int, str] = {number: name for name, number in batch_v1.JobStatus.pb().State.items()}
_TASK_STATES: dict[int, str] = {number: name for name, number in batch_v1.TaskStatus.pb().State.items()}
_RESERVED_CODES = {
    50000: (Cause.UNKNOWN, "Batch could not run the task"),
    50001: (Cause.PREEMPTED, "its Spot machine was preempted"),
    50002: (Cause.NODE_FAILURE, "its machine stopped reporting, as after a host event or for lack of resources"),
    50003: (Cause.NODE_FAILURE, "its machine was rebooted"),
    50004: (Cause.NODE_FAILURE, "the task hung and could not be stopped"),
    50005: (Cause.TIME_LIMIT, "it ran past its time limit"),
    50006: (Cause.NODE_FAILURE, "its machine was recreated"),
}
_CODE_IN_PROSE = re.compile(r"exit code (\d{1,9})")
_MACHINE = re.compile(r"zones/[\w-]+/instances/[\w-]+")
_TRANSITION = re.compile(r"Job state is set from \w+ to (\w+)(?: for job projects/[\w/-]+)?\.?\s*")
_TASK_FAILURE = re.compile(r'Job failed due to task failure.*? index (\d+) .*?event: "(.*)"')


def state_name(job: Any) -> str:
    return _JOB_STATES.get(job.status.state, str(job.status.state))


def has_ended(job: Any) -> bool:
    return state_name(job) in _ENDS


def id_of(job: Any) -> str:
    """Return a job's id. The rest of its name may give the project by number."""
    return str(job.name.rpartition("/")[2])


def ref_of(job: Any) -> JobRef:
    """`uid` tells this job from a later one with its id; `t`, its creation, bounds listings; `out` is what it logs.

    `steps` says that it has more than one runnable that can fail.
    """
    if job.logs_policy.destination != batch_v1.LogsPolicy.Destination.CLOUD_LOGGING:
        output = "none"
    else:
        output = "" if job.labels.get(names.KIND_LABEL) in ("script", "staged") else "plain"
    steps = sum(not runnable.HasField("barrier") for runnable in job.task_groups[0].task_spec.runnables) > 1
    return JobRef(id_of(job)).having(uid=job.uid, t=str(job.create_time.seconds), out=output, steps="1" * steps)


def with_elements(job: Any) -> JobRef:
    """Return the reference of a job that was attached or listed. Tasks that are no ranks are an array's elements."""
    group = job.task_groups[0]
    indices = parse_indices(group.task_spec.environment.variables.get(names.INDICES_VARIABLE, ""))
    is_array = group.task_count > 1 and not group.require_hosts_file
    return replace(ref_of(job), indices=indices or tuple(range(group.task_count * is_array)))


def is_sealed(job: Any) -> bool:
    line, runnables = cut_line(job.labels.get(names.KEY_LABEL, "")), job.task_groups[0].task_spec.runnables
    return any(line in text for runnable in runnables for text in (runnable.script.text, *runnable.container.commands))


def _time(stamp: Any) -> datetime | None:
    return stamp.ToDatetime(UTC) if stamp.seconds else None


def code_in_prose(job: Any) -> int | None:
    events = job.status.status_events
    match = _CODE_IN_PROSE.search(events[-1].description) if events else None
    return int(match[1]) if match else None


def _failure(job: Any, code: int | None, words: str, *, started: bool) -> dict[str, Any]:
    if code in _RESERVED_CODES:
        cause, meaning = _RESERVED_CODES[code]
        return {"cause": cause, "reason": f"{meaning} (Batch code {code})" + (f": {words}" if words else "")}
    if code == STAGING_CODE and job.labels.get(names.KIND_LABEL) == "staged":
        return {"cause": Cause.STAGING, "reason": "an input or output could not be copied"}
    if not code:
        return {"cause": Cause.UNKNOWN if started else Cause.NEVER_STARTED, "reason": words}
    return {"cause": Cause.EXIT_CODE, "exit_code": code, "reason": words}


def _task_code(task: Any) -> int | None:
    """Return the code of a task's last event: an earlier one may belong to a try that Batch has repeated."""
    last = task.status_events[-1] if task.status_events else None
    return last.task_execution.exit_code if last is not None and last.HasField("task_execution") else None


def _task_failed(task: Any) -> bool:
    return _TASK_STATES.get(task.state) == "FAILED"


def _machines(*texts: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_MACHINE.findall(" ".join(texts))))


def _whole(job: Any, tasks: Mapping[int, Any]) -> ElementStatus:
    name, events = state_name(job), job.status.status_events
    entered = {match[1]: _time(e.event_time) for e in reversed(events) if (match := _TRANSITION.match(e.description))}
    started = entered.get("RUNNING")
    words = _TRANSITION.sub("", events[-1].description).strip() if events else ""
    words = _TASK_FAILURE.sub(r"task \1: \2", words)
    state = _ENDS.get(name, JobState.RUNNING if name == "RUNNING" or started else JobState.QUEUED)
    fields: dict[str, Any] = {}
    if name == "SUCCEEDED":
        fields = {"exit_code": 0}
    elif name == "FAILED":
        codes = (_task_code(task) for _, task in sorted(tasks.items()) if _task_failed(task))
        code = next(filter(None, codes), None) or code_in_prose(job)
        fields = {**_failure(job, code, words, started=started is not None), "nodes": _machines(words)}
    elif name == "CANCELLED":
        fields = {"reason": words or "it was cancelled"}
    elif name in ("QUEUED", "SCHEDULED"):
        fields = {"reason": _waiting_for(job) or ("waiting for its machines" if name == "SCHEDULED" else "")}
    elif name != "RUNNING":
        doing = {"CANCELLATION_IN_PROGRESS": "being cancelled", "DELETION_IN_PROGRESS": "being deleted"}
        fields = {"reason": doing.get(name, f"Batch reports the state {name}")}
    ended = (entered.get(name) or _time(job.update_time)) if state.ended else None
    return ElementStatus(state=state, started_at=started, ended_at=ended, **fields)


def _waiting_for(job: Any) -> str:
    """Return the latest obstacle, without the counts and machine names that change while it stays the same."""
    for event in reversed(job.status.status_events):
        if code := re.search(r"CODE_[A-Z_]+", event.description):
            quota = re.search(r"Quota '.*", event.description)
            return f"{code[0]}: {' '.join(quota[0].split())}" if quota else code[0]
        if not _TRANSITION.match(event.description):
            return str(event.description)
    return ""


def _element(job: Any, whole: ElementStatus, task: Any) -> ElementStatus:
    if task is None:
        return whole
    name, events = _TASK_STATES.get(task.state, str(task.state)), task.status_events
    runs = [event for event in events if _TASK_STATES.get(event.task_state) == "RUNNING"]
    words = events[-1].description if events else ""
    ended = _time(events[-1].event_time) if events else None
    seen: dict[str, Any] = {"started_at": _time(runs[-1].event_time) if runs else None, "nodes": _machines(words)}
    if name == "SUCCEEDED" or whole.state is JobState.SUCCEEDED:
        return ElementStatus(state=JobState.SUCCEEDED, exit_code=0, ended_at=ended, **seen)
    stopped = state_name(job).startswith(("CANCEL", "DELETION"))
    if name == "FAILED" and (_task_code(task) or not stopped):
        failure = _failure(job, _task_code(task), words, started=bool(runs))
        return ElementStatus(state=JobState.FAILED, ended_at=ended, **seen, **failure)
    if whole.state is JobState.FAILED and not runs:
        return ElementStatus(state=JobState.FAILED, cause=Cause.NEVER_STARTED, reason=whole.reason)
    if whole.state.ended:
        return replace(whole, **seen)
    return ElementStatus(state=JobState.RUNNING if runs or name == "RUNNING" else JobState.QUEUED, **seen)


def status_of(job: Any, handle: JobHandle, tasks: Mapping[int, Any], url: str) -> JobStatus:
    """The job's state decides, whatever its tasks and events say."""
    whole, group = _whole(job, tasks), job.task_groups[0]
    resource, count = group.task_spec.compute_resource, group.task_count or 1
    fields: dict[str, Any] = {
        "name": unquote(group.task_spec.environment.variables.get(names.NAME_VARIABLE, "")) or id_of(job),
        "submitted_at": _time(job.create_time),
        "url": url,
        "usage": Usage(
            cpus=resource.cpu_milli * count // 1000 or None, memory=resource.memory_mib * count << 20 or None
        ),
        "native": {"name": job.name, "uid": job.uid, "state": state_name(job), "labels": dict(job.labels)},
    }
    if origin := group.task_spec.environment.variables.get(names.ORIGIN_VARIABLE):
        fields["native"]["origin"] = origin
    verdict = {name: getattr(whole, name) for name in ElementStatus.__dataclass_fields__ if name != "usage"}
    if not (indices := handle.refs[0].indices):
        return JobStatus(handle=handle, **verdict, **fields)
    elements = {index: _element(job, whole, tasks.get(position)) for position, index in enumerate(indices)}
    if whole.state is not JobState.SUCCEEDED and all(item.state is JobState.SUCCEEDED for item in elements.values()):
        # Elements are summed up again by the core, so the job's own word has to show in one of them.
        elements[indices[-1]] = whole
    status = JobStatus.of_array(handle, elements, **fields)
    if whole.state.ended or (whole.state is JobState.RUNNING and not whole.reason and not status.state.ended):
        return status
    return replace(status, **verdict)
