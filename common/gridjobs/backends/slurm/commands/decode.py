"""Reads the tables of squeue, sacct and sinfo. A line that is not one of their rows is passed over."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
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

SEPARATOR = "^|^"
# Record field -> column. The name comes last, as it may hold anything.
_SHARED = {"account": "Account", "partition": "Partition", "qos": "QOS", "reservation": "Reservation"}
_SHARED |= {"wckey": "WCKey", "cluster": "Cluster", "workdir": "WorkDir", "nodes": "NodeList"}
_QUEUE_TEXTS = _SHARED | {"user": "UserName", "group": "GroupName", "constraints": "Feature", "reason": "Reason"}
_PAST_TEXTS = _SHARED | {"user": "User", "group": "Group", "constraints": "Constraints"}
_QUEUE_TIMES = {"submitted": "SubmitTime", "started": "StartTime", "ended": "EndTime"}
_PAST_TIMES = {"submitted": "Submit", "started": "Start", "ended": "End"}
QUEUE_COLUMNS = (
    *("JobID", "ArrayJobID", "ArrayTaskID", "State", "exit_code", "RestartCnt", "tres-alloc", "STDOUT", "STDERR"),
    *("PriorityLong", "TimeLimit", "NumTasks", "NumNodes", "BatchHost", "Command"),
    *(*_QUEUE_TIMES.values(), *_QUEUE_TEXTS.values(), "Name"),
)
PAST_COLUMNS = (
    *(
        "JobIDRaw",
        "JobID",
        "State",
        "ExitCode",
        "AllocTRES",
        "TotalCPU",
        "TRESUsageInTot",
        "Priority",
        "Timelimit",
        "NNodes",
    ),
    *(*_PAST_TIMES.values(), *_PAST_TEXTS.values(), "JobName"),
)
COMMENT_COLUMNS = ("ArrayJobID", "Comment")
NODE_COLUMNS = (
    *("NodeList", "Partition", "Available", "Time", "StateLong"),
    *("CPUsState", "Memory", "AllocMem", "Gres", "GresUsed"),
)
_CLOCK = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+(?:\.\d+)?)", re.ASCII)


def layout(columns: Sequence[str]) -> str:
    """Return the value of `--Format` for squeue and sinfo."""
    return ",".join(f"{column}:{SEPARATOR}" for column in columns)


def has_header(text: str) -> bool:
    """A table has a header even when it is empty; without one, something else has answered."""
    return SEPARATOR in text


def _lines(text: str) -> Iterator[str]:
    lines = (found[0].rpartition(SEPARATOR)[0] for found in re.finditer(".+", text) if SEPARATOR in found[0])
    next(lines, None)
    return lines


def _row(line: str, columns: Sequence[str]) -> dict[str, str]:
    cells = line.split(SEPARATOR, len(columns) - 1)
    return dict(zip(columns, cells, strict=True)) if len(cells) == len(columns) else {}


def _rows(text: str, columns: Sequence[str]) -> Iterator[dict[str, str]]:
    return filter(None, (_row(line, columns) for line in _lines(text)))


def comments(text: str) -> dict[str, str]:
    return {row["ArrayJobID"]: row["Comment"] for row in _rows(text, COMMENT_COLUMNS)}


def _count(text: str) -> int:
    return int(text) if text.isdecimal() else 0


def epoch(text: str, zone_offset: int) -> int:
    """Read seconds since the epoch or, where we could not ask for those, the cluster's local time."""
    if text.isdecimal():
        return int(text)
    try:
        return int(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()) - zone_offset
    except ValueError:
        return 0


def _seconds(text: str) -> float | None:
    if not (match := _CLOCK.fullmatch(text)):
        return None
    days, hours, minutes, seconds = (float(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _exit(text: str) -> dict[str, Any]:
    code, colon, signal = text.partition(":")
    exit_code, number = (_count(code), _count(signal)) if colon else split_wait_status(_count(code))
    return {"exit_code": exit_code, "signal": number}


def _common(row: dict[str, str], texts: dict[str, str], times: dict[str, str], zone_offset: int) -> dict[str, Any]:
    fields: dict[str, Any] = {field: sys.intern(blank(row[column])) for field, column in texts.items()}
    fields |= {field: epoch(row[column], zone_offset) for field, column in times.items()}
    return fields | {"state": _state(row["State"])}


@functools.lru_cache(maxsize=64)
def _state(text: str) -> tuple[str]:
    # sacct writes "CANCELLED by 1000".
    return (text.partition(" ")[0],)


@functools.lru_cache(maxsize=256)
def _details(priority: str, limit: str, tasks: str, nodes: str, host: str, command: str) -> Details:
    minutes = round(seconds / 60) if (seconds := _seconds(limit)) else None
    first = int(priority) if priority.isdecimal() else None
    return Details(
        first, minutes, _count(tasks) or None, _count(nodes) or None, blank(host.replace("n/a", "")), blank(command)
    )


def associations(text: str, default_accounts: Sequence[str]) -> list[Association]:
    rows = (cells for line in text.splitlines() if len(cells := line.split("|")) == 5)
    return [
        Association(
            account,
            user,
            parent,
            account in default_accounts,
            min((int(n) for n in limits if n.isdecimal()), default=None),
        )
        for account, user, parent, *limits in rows
    ]


def queue(text: str, zone_offset: int = 0, known: dict[int, Record] | None = None) -> list[Record]:
    """`known` has the records of the table before, by their lines' hashes, and is brought up to date.

    Few rows change between two polls, and reading all anew would double the memory that waiting takes.
    """
    records, before = {}, known or {}
    for line in _lines(text):
        if record := before.get(hash(line)) or _queued(_row(line, QUEUE_COLUMNS), zone_offset):
            records[hash(line)] = record
    if known is not None:
        known.clear()
        known.update(records)
    return list(records.values())


def _queued(row: dict[str, str], zone_offset: int) -> Record | None:
    if not row or not row["JobID"].isdecimal():
        return None
    tasks = blank(row["ArrayTaskID"])
    cpus, memory = parse_tres(row["tres-alloc"])
    return Record(
        id=row["JobID"],
        array_id=row["ArrayJobID"] if tasks else "",
        tasks=parse_tasks(tasks) if tasks else (),
        name=blank(row["Name"]),
        restarts=_count(row["RestartCnt"]),
        stdout=sys.intern(blank(row["STDOUT"])),
        stderr=sys.intern(blank(row["STDERR"])),
        cpus=cpus,
        memory=memory,
        parked=row["State"] == "PENDING" and row["Reason"] == LAUNCH_FAILED,
        details=_details(
            *(row[name] for name in ("PriorityLong", "TimeLimit", "NumTasks", "NumNodes", "BatchHost", "Command"))
        ),
        **_exit(row["exit_code"]),
        **_common(row, _QUEUE_TEXTS, _QUEUE_TIMES, zone_offset),
    )


def past(text: str, zone_offset: int = 0, columns: Sequence[str] = PAST_COLUMNS) -> list[Record]:
    """Read sacct's rows; those of a job's steps follow its own, and hold what it used."""
    jobs: list[tuple[dict[str, str], list[dict[str, str]]]] = []
    for row in _rows(text, columns):
        if row["JobIDRaw"].isdecimal():
            jobs.append((row, []))
        elif jobs and row["JobIDRaw"].startswith(f"{jobs[-1][0]['JobIDRaw']}."):
            jobs[-1][1].append(row)
    return [_past_job(row, steps, zone_offset) for row, steps in jobs]


def _past_job(row: dict[str, str], steps: list[dict[str, str]], zone_offset: int) -> Record:
    array_id, _, tasks = row["JobID"].partition("_")
    cpus, memory = parse_tres(row["AllocTRES"])
    record = Record(
        id=row["JobIDRaw"],
        array_id=array_id if tasks else "",
        tasks=parse_tasks(tasks) if tasks else (),
        name=row["JobName"],
        stdout=row.get("StdOut", ""),
        stderr=row.get("StdErr", ""),
        cpus=cpus,
        memory=memory,
        cancelled_by=row["State"].partition(" by ")[2],
        details=_details(row["Priority"], row["Timelimit"], "", row["NNodes"], "", ""),
        **_exit(row["ExitCode"]),
        **_common(row, _PAST_TEXTS, _PAST_TIMES, zone_offset),
    )
    if not steps or not all(is_over(_state(step["State"])) for step in steps):
        return replace(record, accounted=record.is_over and not record.nodes)
    peak = max(parse_tres(step["TRESUsageInTot"])[1] or 0 for step in steps)
    return replace(
        record,
        accounted=record.is_over,
        cpu_seconds=_seconds(row["TotalCPU"]),
        peak_memory=peak or None,
        unlaunched=record.cancelled_by == "0"
        and any(s["JobIDRaw"].endswith(".batch") and not s["ExitCode"] for s in steps),
        failed_step=failed_step((s["JobIDRaw"].partition(".")[2], s["JobName"], _state(s["State"])[0]) for s in steps),
        short_of_memory=is_short_of_memory([_state(step["State"])[0] for step in steps], peak, memory),
    )


def machines(text: str) -> tuple[list[Partition], list[Node]]:
    """Read sinfo's rows, of which there is one for each node in each partition."""
    partitions: dict[str, Partition] = {}
    nodes = []
    for row in _rows(text, NODE_COLUMNS):
        name, limit = row["Partition"].removesuffix("*"), _seconds(row["Time"])
        partitions[name] = Partition(
            name=name,
            up=row["Available"] == "up",
            default=row["Partition"].endswith("*"),
            max_seconds=int(limit) if limit else None,
        )
        used, total = row["CPUsState"].partition("/")[0], row["CPUsState"].rpartition("/")[2]
        nodes.append(
            Node(
                name=row["NodeList"],
                partitions=(name,),
                state=row["StateLong"].upper().replace("*", "+NOT_RESPONDING"),
                cpus=_count(total),
                used_cpus=_count(used),
                memory=_count(row["Memory"]),
                used_memory=_count(row["AllocMem"]),
                gres=blank(row["Gres"]),
                gres_used=blank(row["GresUsed"]),
            )
        )
    return list(partitions.values()), nodes
