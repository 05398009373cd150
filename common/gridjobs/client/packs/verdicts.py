"""How each element of a pack stands, from the pack's log and the cluster's word on its job."""

from __future__ import annotations

import signal
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from gridjobs.client.packs.layout import Place
from gridjobs.launch.pack_log import End, PackLog
from gridjobs.launch.result import MAX_RESULT_BYTES, decode_result
from gridjobs.model import Cause, ElementStatus, JobState, Usage

# The life cycle knows by these reasons which elements can simply be run.
OUT_OF_TIME = "its pack's job had no time left for it"
UNREACHED = "its pack's job ended before reaching it"
UNBEGUN = "its pack's job ended before any element"
LATE = "the element ran past its time limit"
_UNTOLD = "the lines of its pack's output that tell of it are missing"
_HINT = "; where a cluster keeps only the end of a job's output, use smaller packs"
_SIGNALS = {member.value: member.name for member in signal.Signals}
_KILLED = ("137", f"-{signal.SIGKILL.value}")


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def _by_code(code: str) -> dict[str, Any]:
    if code == "late":
        return {"state": JobState.FAILED, "cause": Cause.TIME_LIMIT, "reason": LATE}
    if (number := int(code)) < 0:
        reason = f"killed by {_SIGNALS.get(-number, f'signal {-number}')}"
        return {"state": JobState.FAILED, "cause": Cause.SIGNAL, "exit_code": 128 - number, "reason": reason}
    if number:
        return {"state": JobState.FAILED, "cause": Cause.EXIT_CODE, "exit_code": number}
    return {"state": JobState.SUCCEEDED, "exit_code": 0}


def of_end(end: End, began: float | None, job: ElementStatus) -> ElementStatus:
    fields = _by_code(end.code)
    fields.update(started_at=_moment(began), ended_at=_moment(end.time), nodes=job.nodes)
    try:
        if end.size and end.body is None and end.size <= MAX_RESULT_BYTES:
            raise ValueError(f"its result has not arrived whole{_HINT}")
        fields["result"] = decode_result(end.size, end.body) if end.size else None
    except ValueError as error:
        if end.code == "0":
            fields |= {"state": JobState.FAILED, "cause": Cause.STAGING, "reason": str(error)}
    item = ElementStatus(**fields)
    is_empty = end.size == 0 and end.code == "0"
    return item.warned("$GRID_RESULT is empty; was the disk for temporary files full?") if is_empty else item


def while_live(
    place: Place, job: ElementStatus, log: PackLog, ended: dict[int, ElementStatus]
) -> dict[int, ElementStatus]:
    """`ended` has the verdicts of the elements that the log says have ended."""
    is_running = job.state is JobState.RUNNING
    waiting = ElementStatus(state=JobState.QUEUED, reason="waiting in its pack") if is_running else job
    elements = dict.fromkeys(place.elements, waiting)
    for index in log.begun.keys() & elements.keys():
        if index in ended and not place.ref.get("uploads"):
            elements[index] = ended[index]
        else:
            elements[index] = ElementStatus(state=job.state, started_at=_moment(log.begun[index]), nodes=job.nodes)
    return elements


def at_the_end(
    place: Place, job: ElementStatus, log: PackLog, ended: dict[int, ElementStatus]
) -> dict[int, ElementStatus]:
    """Return the last word on each element of a pack whose job has ended."""
    usage = job.usage and Usage(memory=job.usage.memory and job.usage.memory // place.slots)
    job = replace(job, usage=usage, result=None)
    told = ended | _summed_up(place, job, log)
    if job.cause is Cause.OUT_OF_MEMORY:
        told = _blamed_for_memory(told, job, log)
    if job.warning:
        told = {i: item.warned(job.warning) if item.state is JobState.SUCCEEDED else item for i, item in told.items()}
    if place.ref.get("uploads") and job.state is not JobState.SUCCEEDED:
        reason = "; ".join(filter(None, (job.reason, "its outputs were lost with its pack's job")))
        told = {
            i: replace(job, reason=reason) if item.state is JobState.SUCCEEDED else item for i, item in told.items()
        }
    # Elements begin in order, so a gap before one that has begun is a gap in the log.
    last = max((*log.begun, *told), default=-1)
    untold = ElementStatus(state=JobState.LOST, reason=_UNTOLD + _HINT)
    unreached = _unreached(job, log) or untold
    elements = {}
    for position, index in enumerate(place.elements):
        if index in told:
            elements[index] = told[index]
        elif index not in log.begun:
            elements[index] = unreached if index > last else untold
        elif job.state is JobState.SUCCEEDED or not log.starts:
            elements[index] = untold
        elif job.cause is Cause.TIME_LIMIT and position >= place.slots:
            elements[index] = replace(job, reason=OUT_OF_TIME, started_at=_moment(log.begun[index]))
        else:
            elements[index] = replace(job, started_at=_moment(log.begun[index]) or job.started_at)
    return elements


def _summed_up(place: Place, job: ElementStatus, log: PackLog) -> dict[int, ElementStatus]:
    """Return what the last line says of the elements whose own lines are missing."""
    if log.summary is None or job.state is not JobState.SUCCEEDED:
        return {}
    may_lack_result = log.summary.results > sum(end.size is not None for end in log.ended.values())
    return {
        index: of_end(End(log.summary.failed.get(index, "0"), size=1 if may_lack_result else None), None, job)
        for index in place.elements[: log.summary.begun]
        if index not in log.ended
    }


def _blamed_for_memory(told: dict[int, ElementStatus], job: ElementStatus, log: PackLog) -> dict[int, ElementStatus]:
    """The cluster says only that some process of the job was killed for its memory.

    That may have been a part of a pipeline whose element went on to exit with 0. So unless the kills are accounted for,
    every element fails, as it would have alone.
    """
    culprits = [index for index, end in log.ended.items() if end.code in _KILLED and index in told]
    if len(culprits) + len(log.begun.keys() - log.ended.keys()) < max(log.memory_kills, 1):
        culprits = list(told)
        job = replace(
            job, reason="a process of its pack was killed for its memory, and it may have been this element's"
        )
    verdict: dict[str, Any] = {"cause": job.cause, "exit_code": None, "reason": job.reason, "usage": job.usage}
    return told | {index: replace(told[index], state=JobState.FAILED, **verdict) for index in culprits}


def _unreached(job: ElementStatus, log: PackLog) -> ElementStatus | None:
    """Return the status of the elements after the last that has begun, or None if those ought not to exist."""
    if job.state in (JobState.CANCELLED, JobState.LOST) or job.cause is Cause.NEVER_STARTED:
        return replace(job, started_at=None, nodes=(), usage=None)
    is_short = log.summary is not None and log.summary.is_short_of_time
    if job.state is JobState.SUCCEEDED and not (is_short and log.begun):
        return None
    if log.begun and (is_short or job.cause is Cause.TIME_LIMIT):
        reason = OUT_OF_TIME
    else:
        code = f"exit code {job.exit_code}" if job.cause is Cause.EXIT_CODE else str(job.cause).replace("_", " ")
        reason = f"{UNREACHED if log.begun else UNBEGUN} ({'; '.join(filter(None, (code, job.reason)))})"
    return ElementStatus(state=JobState.FAILED, cause=Cause.NEVER_STARTED, reason=reason)
