"""Waits for an ended job's closing line. Until that is seen, its output and files count as still on their way."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any
from weakref import WeakKeyDictionary

from gridjobs.client import arrays
from gridjobs.client.session import Session
from gridjobs.concurrency import Backoff
from gridjobs.launch.closing import Closing, opening_line, read_closing
from gridjobs.launch.result import MARK, TAIL_BYTES, read_result
from gridjobs.model import Cause, ElementStatus, JobHandle, JobRef, JobState, format_seconds

CUT = "its script was cut off on the way to the cluster, and none of it ran"
# By how much a cluster's clock may be behind ours.
_CLOCK_SLACK = 120
_MOST_KEPT = 512
_MOST_DEADLINES = 20_000


@dataclass(frozen=True, slots=True)
class Arrival:
    """What has come of one job or element. `tail` is kept only of one without a seal, for its result."""

    closing: Closing | None = None
    tail: bytes = b""
    awaited: bool = False
    """A closing line was due."""
    unreadable: bool = False
    """By design, none can come."""
    output_is_whole: bool = True
    vouched: bool = True


class Closings:
    """One session's readers of output, results and files share one wait for each job, and what it brought."""

    def __init__(self) -> None:
        self.deadlines: dict[tuple[JobRef, datetime | None], float] = {}
        self.arrivals: dict[tuple[JobRef, int | None, datetime | None], Arrival] = {}


_by_session: WeakKeyDictionary[Session, Closings] = WeakKeyDictionary()


def _shared(session: Session) -> Closings:
    return _by_session.get(session) or _by_session.setdefault(session, Closings())


def _keep(store: dict[Any, Any], key: Any, value: Any, most: int) -> None:
    store[key] = value
    if len(store) > most:
        del store[next(iter(store))]


def is_due(session: Session, ref: JobRef, item: ElementStatus) -> bool:
    """Say whether a closing line may come: the script has the seal and, by the cluster's word, ended by itself."""
    can = session.backend.capabilities
    by_itself = item.cause is Cause.EXIT_CODE or (item.cause is Cause.UNKNOWN and not can.exit_codes)
    by_itself = by_itself and session.backend.is_scripts_code(ref, item.exit_code)
    return can.output and ref.sealed is not False and (item.state is JobState.SUCCEEDED or by_itself)


def deadline_for(session: Session, ref: JobRef, item: ElementStatus) -> float:
    """Return the `time.monotonic()` at which what a job has left is no longer waited for."""
    deadlines, key = _shared(session).deadlines, (ref, item.ended_at)
    if key not in deadlines:
        grace = session.backend.settings.lost_after if session.backend.output_lags else 0
        age = (datetime.now(UTC) - item.ended_at).total_seconds() if item.ended_at else 0
        _keep(deadlines, key, time.monotonic() + grace - max(age - _CLOCK_SLACK, 0), _MOST_DEADLINES)
    return deadlines[key]


def start_clocks(session: Session, handle: JobHandle, items: Iterable[tuple[int | None, ElementStatus]]) -> None:
    """Elements are read a few at a time, and their waits must not add up."""
    for element, item in items:
        if item.state.ended:
            deadline_for(session, arrays.holder(handle, element), item)


async def pause_until(deadline: float, tries: int) -> bool:
    """Wait a little, longer each time, and say whether it is worth looking again."""
    if (left := deadline - time.monotonic()) > 0:
        await asyncio.sleep(Backoff(0.1, min(5, left), 1.6).pause(tries + 1))
    return left > 0


async def arrival_of(
    session: Session, ref: JobRef, element: int | None, item: ElementStatus, patience: float | None = None
) -> Arrival:
    """Return what an ended job or element has left, having waited for it if it is due."""
    arrivals, key = _shared(session).arrivals, (ref, element, item.ended_at)
    if (known := arrivals.get(key)) and known.closing and known.closing.code == item.exit_code:
        return known
    due, tries = is_due(session, ref, item), 0
    while True:
        arrival = await session.call(lambda: _look(session, ref, element, due), patience=patience)
        if _is_complete(session, arrival, item):
            if arrival.closing and item.ended_at:
                _keep(arrivals, key, arrival, _MOST_KEPT)
            return arrival
        if not due or not await pause_until(deadline_for(session, ref, item), tries):
            break
        tries += 1
    if arrival.awaited and arrival.closing is None and item.state is JobState.SUCCEEDED:
        vouched = await session.call(lambda: session.backend.vouches_for(ref, element), patience=patience)
        return replace(arrival, vouched=vouched)
    return arrival


async def _look(session: Session, ref: JobRef, element: int | None, due: bool) -> Arrival:
    tail = await session.backend.result_tail(ref, element, TAIL_BYTES)
    if tail is None:
        return Arrival(unreadable=True)
    if (closing := read_closing(tail, ref.token, element)) is None:
        sealed = ref.sealed or opening_line(ref.token).encode() in tail
        return Arrival(tail=b"" if sealed else tail, awaited=due and sealed)
    sizes = closing.log_sizes
    is_whole = not (due and any(sizes)) or await session.backend.has_output(ref, element, sizes)
    return Arrival(closing, awaited=due, output_is_whole=is_whole)


def _is_complete(session: Session, arrival: Arrival, item: ElementStatus) -> bool:
    if arrival.closing is None:
        return arrival.unreadable or f"{MARK} 1 end]".encode() in arrival.tail
    if arrival.closing.misses_its_result and not session.backend.output_in_order:
        return False
    # A requeued job's first run has left a line too.
    agrees = (arrival.closing.code == 0) == (item.state is JobState.SUCCEEDED) or arrival.closing.was_cut
    return agrees and arrival.output_is_whole


def judged(session: Session, item: ElementStatus, arrival: Arrival) -> ElementStatus:
    """Add to the cluster's verdict what the job itself has reported, or that it has not."""
    closing, succeeded = arrival.closing, item.state is JobState.SUCCEEDED
    if closing and closing.was_cut:
        return replace(item, state=JobState.FAILED, cause=Cause.NEVER_STARTED, exit_code=None, reason=CUT)
    is_late = closing and closing.ran_out_of_time and item.cause is Cause.EXIT_CODE
    if closing and closing.code and (succeeded or is_late or item.cause is Cause.UNKNOWN):
        verdict: dict[str, Any] = {"cause": Cause.EXIT_CODE, "exit_code": closing.code}
        if closing.ran_out_of_time:
            verdict = {"cause": Cause.TIME_LIMIT, "exit_code": None, "reason": "the job ran past its time limit"}
        item, succeeded = replace(item, state=JobState.FAILED, **verdict), False
    try:
        item = replace(item, result=closing.result() if closing else read_result(arrival.tail))
    except ValueError as error:
        if succeeded:
            cause = f"; {closing.mishap}" if closing and closing.mishap else ""
            return replace(item, state=JobState.FAILED, cause=Cause.STAGING, reason=f"{error}{cause}")
    if not succeeded:
        mishap = closing.mishap if closing and closing.mishap not in item.reason else ""
        return replace(item, reason="; ".join(filter(None, (item.reason, mishap))))
    if closing:
        return item.warned(closing.mishap).warned("" if arrival.output_is_whole else "its output has not all arrived")
    if not arrival.awaited:
        return item
    lagging = session.backend.output_lags
    wait = f" within {format_seconds(session.backend.settings.lost_after)} (lost_after)" if lagging else ""
    missing = f"its closing line did not arrive{wait}"
    causes = "its disk may be full, its folder deleted, or its output lost"
    if not arrival.vouched:
        reason = f"the cluster calls it a success, but {missing}, so it may not have run to its end; or {causes}"
        return replace(item, state=JobState.LOST, exit_code=None, reason=reason)
    return item.warned(f"{missing}, so any result is missing, and its output and files may be too; {causes}")
