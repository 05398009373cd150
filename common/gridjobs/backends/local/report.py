"""From the store's rows to a status."""

from __future__ import annotations

import functools
import platform
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from sqlite3 import Row
from typing import Any

from gridjobs.backends.local import disk
from gridjobs.backends.local.records import PLAIN, QUEUED, RUNNING, SUSPENDED, Definition
from gridjobs.backends.local.store import Layout
from gridjobs.model import Cause, ElementStatus, JobHandle, JobRef, JobState, JobStatus, Usage


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def ref_of(job: Row, elements: Sequence[Row]) -> JobRef:
    return JobRef(str(job["id"]), job["token"], tuple(row["element"] for row in elements if row["element"] != PLAIN))


def _fields(job: Row, row: Row | Mapping[str, Any], definition: Definition) -> dict[str, Any]:
    if row["state"] == QUEUED:
        return {"state": JobState.QUEUED, "reason": "held" if job["held"] else job["waiting"]}
    usage = Usage(
        cpu_seconds=row["cpu_seconds"],
        peak_memory=row["peak_memory"],
        cpus=definition.need.cpus,
        memory=definition.need.memory or None,
    )
    return {
        "state": JobState(row["state"]),
        "cause": row["cause"] and Cause(row["cause"]),
        "exit_code": row["exit_code"],
        "reason": row["reason"],
        "started_at": _moment(row["started"]),
        "ended_at": _moment(row["ended"]),
        "nodes": (platform.node(),) if row["started"] else (),
        "usage": usage if row["started"] else None,
    }


def _fields_on_full_disk(job: Row, row: Row, definition: Definition, layout: Layout) -> dict[str, Any]:
    """The dispatcher may be unable to record anything, so this goes by what the supervisors have written."""
    if row["state"] in (RUNNING, SUSPENDED) and (verdict := layout.read_verdict(row["run"])):
        return _fields(job, {**dict(row), **verdict._asdict()}, definition)
    fields = _fields(job, row, definition)
    if not fields["state"].ended:
        fields["reason"] = "; ".join(filter(None, (fields["reason"], disk.full(layout.folder))))
    return fields


def status_of(handle: JobHandle, job: Row, elements: Sequence[Row], layout: Layout, *, full: bool = False) -> JobStatus:
    """`full` says that the state folder's disk is."""
    fields = functools.partial(_fields_on_full_disk, layout=layout) if full else _fields
    definition = Definition.loads(job["definition"])
    native = {"folder": str(layout.job(job["id"])), "workdir": definition.workdir, "labels": definition.labels}
    own = {"name": job["name"], "submitted_at": _moment(job["submitted"]), "native": native}
    if elements[0]["element"] == PLAIN:
        return JobStatus(handle=handle, **own, **fields(job, elements[0], definition))
    return JobStatus.of_array(
        handle, {row["element"]: ElementStatus(**fields(job, row, definition)) for row in elements}, **own
    )
