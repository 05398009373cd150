"""Reads slurmrestd's JSON. Each value is read by its shape, which covers v0.0.38 to v0.0.45 alike."""

from __future__ import annotations

import functools
import sys
from typing import Any

from gridjobs.backends.slurm.records import (
    LAUNCH_FAILED,
    Association,
    Details,
    Node,
    Partition,
    Record,
    blank,
    failed_step,
    is_over,
    is_short_of_memory,
    parse_tasks,
    parse_tres,
    split_wait_status,
)

_NO_VALUE = 0xFFFFFFFE
# Most jobs have the same.
_details = functools.lru_cache(maxsize=256)(Details)


def _at(item: Any, *path: str) -> Any:
    for name in path:
        item = item.get(name) if isinstance(item, dict) else None
    return item


def number(value: Any) -> int | None:
    """Read a plain number or `{"set", "infinite", "number"}`, in which an unset one still shows 0."""
    if isinstance(value, dict):
        value = value.get("number") if value.get("set") and not value.get("infinite") else None
    return int(value) if isinstance(value, int | float) and value >= 0 and value != _NO_VALUE else None


def _text(value: Any) -> str:
    return sys.intern(blank(value)) if isinstance(value, str) else ""


def words(value: Any) -> tuple[str, ...]:
    return tuple(sys.intern(str(word).upper()) for word in (value if isinstance(value, list) else [value]) if word)


def _exit(value: Any) -> tuple[int | None, int]:
    if isinstance(value, dict) and "status" in value:
        signal = number(_at(value, "signal", "id")) or number(_at(value, "signal", "signal_id"))
        return number(value.get("return_code")), signal or 0
    status = number(value)
    return (None, 0) if status is None else split_wait_status(status)


def _array(job_id: Any, task_id: Any, pending: Any) -> dict[str, Any]:
    if not number(job_id):
        return {}
    task = number(task_id)
    return {"array_id": str(number(job_id)), "tasks": parse_tasks(_text(pending)) if task is None else (task,)}


def job(item: dict[str, Any]) -> Record:
    """Read a job as the controller shows it."""
    get = item.get
    exit_code, signal = _exit(get("exit_code"))
    cpus, memory = parse_tres(_text(get("tres_alloc_str")))
    has_failed_to_launch = get("state_description") == LAUNCH_FAILED
    return Record(
        id=str(item["job_id"]),
        state=words(get("job_state")),
        **_array(get("array_job_id"), get("array_task_id"), get("array_task_string")),
        name=get("name") or "",
        reason=LAUNCH_FAILED if has_failed_to_launch else _text(get("state_reason")),
        parked=has_failed_to_launch and words(get("job_state"))[:1] == ("PENDING",),
        exit_code=exit_code,
        signal=signal,
        submitted=number(get("submit_time")) or 0,
        started=number(get("start_time")) or 0,
        ended=number(get("end_time")) or 0,
        restarts=number(get("restart_cnt")) or 0,
        nodes=_text(get("nodes")),
        user=_text(get("user_name")),
        group=_text(get("group_name")),
        account=_text(get("account")),
        partition=_text(get("partition")),
        qos=_text(get("qos")),
        reservation=_text(get("resv_name")),
        wckey=_text(get("wckey")),
        constraints=_text(get("features")),
        cluster=_text(get("cluster")),
        workdir=_text(get("current_working_directory")),
        stdout=get("standard_output") or "",
        stderr=get("standard_error") or "",
        cpus=cpus,
        memory=memory,
        details=_details(
            *(number(get(name)) for name in ("priority", "time_limit", "tasks", "node_count")),
            _text(get("batch_host")),
            _text(get("command")),
        ),
    )


def _amount(tres: Any, kind: str) -> int | None:
    return next((number(entry.get("count")) for entry in tres or () if entry.get("type") == kind), None)


def _seconds(time: Any) -> float:
    return (number(_at(time, "seconds")) or 0) + (number(_at(time, "microseconds")) or 0) / 1e6


def _step(step: dict[str, Any]) -> tuple[str, str, str]:
    step_id = _at(step, "step", "id")
    step_id = step_id.get("step_id") if isinstance(step_id, dict) else str(step_id).rpartition(".")[2]
    return str(step_id), _text(_at(step, "step", "name")), "+".join(words(step.get("state")))


def _never_ran(step: dict[str, Any]) -> bool:
    is_cancelled_script = _step(step)[1:] == ("batch", "CANCELLED")
    return is_cancelled_script and "PENDING" in words(_at(step, "exit_code", "status"))


def association(item: dict[str, Any]) -> Association:
    limits = (number(_at(item, "max", "jobs", *path)) for path in (("total",), ("per", "submitted")))
    limit = min((limit for limit in limits if limit is not None), default=None)
    account, user, parent = (_text(item.get(name)) for name in ("account", "user", "parent_account"))
    return Association(account, user, parent, bool(item.get("is_default")), limit)


def past_job(item: dict[str, Any]) -> Record:
    """Read a job as the accounting database shows it."""
    get = item.get
    state = words(_at(item, "state", "current"))
    exit_code, signal = _exit(get("exit_code"))
    steps = get("steps") or []
    measured = bool(steps) and all(is_over(words(step.get("state"))) for step in steps)
    step_states = [word for step in steps for word in words(step.get("state"))]
    # Slurm files what a step used under "requested".
    peaks = [_amount(_at(step, "tres", "requested", "total"), "mem") or 0 for step in steps]
    memory = _amount(_at(item, "tres", "allocated"), "mem")
    return Record(
        id=str(item["job_id"]),
        state=state,
        **_array(_at(item, "array", "job_id"), _at(item, "array", "task_id"), _at(item, "array", "task")),
        name=get("name") or "",
        exit_code=exit_code,
        signal=signal,
        submitted=number(_at(item, "time", "submission")) or 0,
        started=number(_at(item, "time", "start")) or 0,
        ended=number(_at(item, "time", "end")) or 0,
        restarts=number(get("restart_cnt")) or 0,
        nodes=_text(get("nodes")),
        user=_text(get("user")),
        group=_text(get("group")),
        account=_text(get("account")),
        partition=_text(get("partition")),
        qos=_text(get("qos")),
        reservation=_text(_at(item, "reservation", "name")),
        wckey=_text(_at(item, "wckey", "wckey")),
        constraints=_text(get("constraints")),
        cluster=_text(get("cluster")),
        workdir=_text(get("working_directory")),
        stdout=get("stdout") or "",
        stderr=get("stderr") or "",
        cpus=_amount(_at(item, "tres", "allocated"), "cpu"),
        memory=memory * 2**20 if memory else None,
        cpu_seconds=sum(_seconds(_at(step, "time", "total")) for step in steps) if measured else None,
        peak_memory=max(peaks) or None if measured else None,
        short_of_memory=is_short_of_memory(step_states, max(peaks, default=0), memory and memory * 2**20),
        cancelled_by=_text(get("kill_request_user")),
        unlaunched=state[:1] == ("CANCELLED",) and get("kill_request_user") == "root" and any(map(_never_ran, steps)),
        failed_step=failed_step(map(_step, steps)) if measured else "",
        details=_details(
            number(get("priority")), number(_at(item, "time", "limit")), None, number(get("allocation_nodes"))
        ),
        accounted=is_over(state) and (measured or not _text(get("nodes"))),
    )


def node(item: dict[str, Any]) -> Node:
    return Node(
        name=item["name"],
        partitions=tuple(item.get("partitions") or ()),
        state="+".join(words(item.get("state")) + words(item.get("state_flags"))),
        cpus=number(item.get("effective_cpus")) or number(item.get("cpus")) or 0,
        used_cpus=number(item.get("alloc_cpus")) or 0,
        memory=number(item.get("real_memory")) or 0,
        used_memory=number(item.get("alloc_memory")) or 0,
        gres=_text(item.get("gres")),
        gres_used=_text(item.get("gres_used")),
    )


def partition(item: dict[str, Any]) -> Partition:
    minutes = number(_at(item, "maximums", "time") or item.get("max_time_limit"))
    return Partition(
        name=item["name"],
        up=words(_at(item, "partition", "state") or item.get("state")) in ((), ("UP",)),
        default="DEFAULT" in words(item["flags"]) if "flags" in item else None,
        max_seconds=minutes * 60 if minutes else None,
    )
