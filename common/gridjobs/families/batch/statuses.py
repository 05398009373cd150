"""From a scheduler's records to our statuses."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from gridjobs.families.batch.notes import fate_of
from gridjobs.families.batch.records import Record, native_indices
from gridjobs.families.batch.scheduler import AnyScheduler
from gridjobs.model import ElementStatus, JobHandle, JobRef, JobState, JobStatus, Usage, split_job_name


@functools.lru_cache(maxsize=256)
def _moment(seconds: int) -> datetime | None:
    return datetime.fromtimestamp(seconds, UTC) if seconds > 0 else None


def _fields(scheduler: AnyScheduler, record: Record) -> dict[str, Any]:
    fields = fate_of(scheduler, record)._asdict()
    # A waiting job may have an expected start, and one cancelled in the queue the time of that.
    if record.nodes and fields["state"] is not JobState.QUEUED:
        fields |= {"started_at": _moment(record.started), "nodes": record.hosts}
    if record.is_over:
        used = {name: getattr(record, name) for name in ("cpu_seconds", "peak_memory", "cpus", "memory")}
        fields |= {"ended_at": _moment(record.ended), "usage": Usage(**used) if record.nodes else None}
    return fields


def _identity(scheduler: AnyScheduler, record: Record) -> dict[str, Any]:
    native = {name: value for name in (*scheduler.filters, "workdir", "restarts") if (value := getattr(record, name))}
    native |= record.native()
    if not record.array_id:
        native["state"] = "+".join(record.state)
    name = sys.intern(split_job_name(record.name)[0])
    return {"name": name, "submitted_at": _moment(record.submitted), "native": native}


def status_of(
    scheduler: AnyScheduler, ref: JobRef, records: Mapping[int | None, Record], gaps: Mapping[int, ElementStatus]
) -> JobStatus:
    """`gaps` stand in for the tasks of an array that have no record."""
    handle = JobHandle(scheduler.settings.backend_name, (ref,))
    if None in records:
        return JobStatus(handle=handle, **_fields(scheduler, records[None]), **_identity(scheduler, records[None]))
    distinct = {id(record): record for record in records.values()}
    made = {key: ElementStatus(**_fields(scheduler, record)) for key, record in distinct.items()}
    tasks = {task or 0: made[id(record)] for task, record in records.items()} | dict(gaps)
    if ref.indices:
        tasks = {index: tasks[task] for index, task in zip(ref.indices, native_indices(ref), strict=True)}
    return JobStatus.of_array(handle, tasks, **_identity(scheduler, next(iter(records.values()))))
