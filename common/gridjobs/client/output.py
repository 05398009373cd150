"""A job's output as whole lines, resumable from any process."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field, replace

from gridjobs.backend import Chunk
from gridjobs.client import arrays, closings
from gridjobs.client.packs.layout import is_packed, locate
from gridjobs.client.session import Session
from gridjobs.client.updates import Updates
from gridjobs.concurrency import each, spawn
from gridjobs.launch.pack_log import by_element
from gridjobs.launch.result import MARK, TAIL_BYTES, without_result
from gridjobs.model import Cause, ElementStatus, JobHandle, JobRef, JobState, JobStatus, PlainJson
from gridjobs.model.errors import AuthError, GridError, Unavailable

log = logging.getLogger(__name__)
# A longer line is passed on in pieces, so that memory stays flat. It must hold the line with the largest result.
MAX_LINE_BYTES = 128 * 1024
# How long the last output of an ended job is waited for while it cannot be read.
_LAST_READ_SECONDS = 30
_LAST_ELEMENTS = 10
UNREAD = "the output, and so any result, could not be read"


@dataclass(slots=True)
class Stream:
    """How far one output has been read. `pending` is an unfinished line, one character for each byte.

    `pieces`: in a pack, its elements' unfinished lines.
    """

    cursor: str | None = None
    pending: str = ""
    pieces: dict[int, str] = field(default_factory=dict)


@dataclass(slots=True)
class Position(PlainJson):
    """How far a handle's outputs have been read, by element or pack; a plain job's goes under -1."""

    streams: dict[int, Stream] = field(default_factory=dict)
    done: set[int] = field(default_factory=set)
    size: int = 0


def split_lines(data: bytes, *, last: bool) -> tuple[list[str], bytes]:
    """Return the whole lines in `data`, and the rest. Invalid UTF-8 becomes U+FFFD."""
    cut = len(data) if last else data.rfind(b"\n") + 1
    if len(data) - cut > MAX_LINE_BYTES:
        cut = len(data) - 1
        while cut > len(data) - 4 and data[cut] & 0xC0 == 0x80:
            cut -= 1
    text = data[:cut].decode(errors="replace")
    lines = text.removesuffix("\n").split("\n") if text else []
    if "\r" in text:
        lines = [line.removesuffix("\r") for line in lines]
    if MARK in text:
        lines = [line for line in map(without_result, lines) if line is not None]
    return lines, data[cut:]


async def _let_arrive(
    session: Session, handle: JobHandle, items: list[tuple[int | None, ElementStatus]], patience: float | None
) -> dict[int | None, GridError]:
    """Wait for the output of those that have ended, as their next read is their last. Return what kept us from that."""
    outages: dict[int | None, GridError] = {}

    async def wait(pair: tuple[int | None, ElementStatus]) -> None:
        element, item = pair
        if closings.is_due(session, ref := arrays.holder(handle, element), item):
            try:
                await closings.arrival_of(session, ref, element, item, patience)
            except (Unavailable, AuthError) as error:
                outages[element] = error
            except GridError:
                return  # Reading the output itself tells of it.

    if session.backend.output_lags and (ended := [pair for pair in items if pair[1].state.ended]):
        closings.start_clocks(session, handle, ended)
        await each(wait, ended, limit=256)
    return outages


async def _new_lines(
    session: Session, status: JobStatus, position: Position, only: int | None, patience: float | None
) -> AsyncGenerator[list[str]]:
    """Yield the lines that are new since `position`, which has moved past each batch by the time it is yielded.

    Lines of an array start with their element's index, unless `only` picks one element. `status` is by pack.
    """
    wanted, packed = None if only is None else locate(status.handle, only)[1], is_packed(status.handle)
    items = [
        (element, item)
        for element, item in arrays.elements_of(status)
        if (-1 if element is None else element) not in position.done and wanted in (None, element)
    ]
    outages = await _let_arrive(session, status.handle, items, patience)
    for element, item in items:
        if item.state is JobState.QUEUED and (element is not None or not session.backend.output_while_queued):
            continue
        prefix = f"[{element}] " if element is not None and only is None and not packed else ""
        more, is_last = True, item.state.ended and element not in outages
        while more:
            lines, more = await _read(session, status.handle, element, position, is_last, patience, only)
            if lines:
                yield [prefix + line for line in lines] if prefix else lines
    for error in outages.values():
        raise error


async def _read(
    session: Session,
    handle: JobHandle,
    element: int | None,
    position: Position,
    ended: bool,
    patience: float | None,
    only: int | None,
) -> tuple[list[str], bool]:
    slot = -1 if element is None else element
    ref, stream = arrays.holder(handle, element), position.streams.get(slot, Stream())
    chunk = await session.call(
        lambda: session.backend.read(ref, element, stream.cursor, ended=ended), patience=patience
    )
    last = ended and not chunk.more
    lines, rest = split_lines(stream.pending.encode("latin-1") + chunk.data, last=last)
    if is_packed(handle):
        pairs = [*by_element(lines, stream.pieces, MAX_LINE_BYTES), *(stream.pieces.items() if last else ())]
        lines = [f"[{f'pack {element}' if index is None else index}] {text}" for index, text in pairs if only is None]
        lines += [text for index, text in pairs if only is not None and index == only]
    position.size += sum(len(line) + 1 for line in lines) if is_packed(handle) else len(chunk.data)
    position.streams[slot] = Stream(chunk.cursor, rest.decode("latin-1"), stream.pieces)
    if last:
        del position.streams[slot]
        position.done.add(slot)
    return lines, chunk.more


async def read_now(
    session: Session, status: JobStatus, position: Position, only: int | None = None
) -> AsyncGenerator[list[str]]:
    """Yield all the output that there is now, unfinished last lines too."""
    async for lines in _new_lines(session, status, position, only, patience=None):
        yield lines
    for slot, stream in () if is_packed(status.handle) else position.streams.items():
        lines, _ = split_lines(stream.pending.encode("latin-1"), last=True)
        yield [f"[{slot}] {line}" if slot >= 0 and only is None else line for line in lines]


async def follow(
    session: Session,
    handle: JobHandle,
    position: Position,
    only: int | None = None,
    complain: Callable[[str], None] = log.warning,
) -> AsyncGenerator[list[str]]:
    """Yield output as it comes until the job has ended. Trouble with reading is logged, never raised."""
    latest: list[JobStatus] = []
    changed = asyncio.Event()

    async def track() -> None:
        async with contextlib.aclosing(Updates(session, handle, by_pack=True)) as news:
            async for update in news:
                if update.status is not None:
                    latest[:] = [update.status]
                    changed.set()

    tracker = spawn(track())
    tracker.add_done_callback(lambda _: changed.set())
    quiet_since, said = time.monotonic(), ""
    try:
        await changed.wait()
        while True:
            changed.clear()
            if tracker.done():
                tracker.result()
            status = latest[0]
            patience = min(_LAST_READ_SECONDS, session.backend.settings.retry_for) if status.state.ended else 0
            try:
                async for lines in _new_lines(session, status, position, only, patience):
                    quiet_since = time.monotonic()
                    yield lines
            except Exception as error:
                if str(error) != said:
                    complain(f"The output of job {handle.id} cannot be read: {error}")
                said = str(error)
            if status.state.ended:
                return
            # A job that has been silent for long is read less often, down to a fifth.
            interval = session.backend.output_interval
            pause = min(max(interval, (time.monotonic() - quiet_since) / 10), interval * 5)
            alarm = asyncio.get_running_loop().call_later(pause, changed.set)
            try:
                await changed.wait()
            finally:
                alarm.cancel()
    finally:
        tracker.cancel()


async def last_lines(session: Session, handle: JobHandle, element: int | None, count: int) -> list[str]:
    """Return the end of an ended job's output, or nothing if it cannot be read."""
    if handle.refs and session.backend.capabilities.output:
        with contextlib.suppress(GridError):
            ref, number = locate(handle, element)
            if is_packed(handle):
                return await _last_in_pack(session, ref, number, element, count)
            tail = await session.call(lambda: session.backend.tail(ref, element, TAIL_BYTES), patience=5)
            return split_lines(tail, last=True)[0][-count:]
    return []


async def _last_in_pack(session: Session, ref: JobRef, pack: int | None, element: int | None, count: int) -> list[str]:
    """Where the element has printed nothing, what its job has may explain that."""
    kept: dict[int | None, deque[str]] = {index: deque(maxlen=count) for index in (element, None)}
    chunk, rest, pieces = Chunk(b"", "", more=True), b"", dict[int, str]()
    while chunk.more:
        read = functools.partial(session.backend.read, ref, pack, chunk.cursor or None, ended=True)
        chunk = await session.call(read, patience=5)
        lines, rest = split_lines(rest + chunk.data, last=not chunk.more)
        for index, text in by_element(lines, pieces, MAX_LINE_BYTES):
            if index in kept:
                kept[index].append(text)
    return list(kept[element] or kept[None])


async def last_lines_of(session: Session, status: JobStatus, count: int) -> list[str]:
    """Like `last_lines`, for a whole job. Of an array, a few of the last elements are read; failed ones, if any."""
    if status.elements is None:
        return await last_lines(session, status.handle, None, count)
    lines: list[str] = []
    for element in reversed((status.failed_indices or list(status.elements))[-_LAST_ELEMENTS:]):
        if len(lines) < count:
            own = await last_lines(session, status.handle, element, count - len(lines))
            lines[:0] = [f"[{element}] {line}" for line in own]
    return lines


async def read_results(
    session: Session, status: JobStatus, patience: float | None = None
) -> tuple[JobStatus, GridError | None]:
    """Add what an ended job's closing line tells, and its result. A success whose result is unusable becomes a failure.

    Trouble with reading never fails a job. It is returned, and a second call reads what is still missing.
    """
    if not status.state.ended or not session.backend.capabilities.output or is_packed(status.handle):
        return status, None
    troubles: list[GridError] = []

    async def completed(pair: tuple[int | None, ElementStatus]) -> ElementStatus:
        element, item = pair
        if item.state not in (JobState.SUCCEEDED, JobState.FAILED) or item.result is not None:
            return item
        ref = arrays.holder(status.handle, element)
        try:
            return closings.judged(session, item, await closings.arrival_of(session, ref, element, item, patience))
        except GridError as error:
            lacks_code = item.cause is Cause.UNKNOWN and closings.is_due(session, ref, item)
            if item.state is JobState.SUCCEEDED or lacks_code:
                troubles.append(error)
                return replace(item, reason=f"{UNREAD}: {error}")
        return item

    def afresh(item: ElementStatus) -> ElementStatus:
        return replace(item, reason="") if item.reason.startswith(UNREAD) else item

    pairs = [(element, afresh(item)) for element, item in arrays.elements_of(status)]
    closings.start_clocks(session, status.handle, pairs)
    items = await each(completed, pairs, limit=256)
    if status.elements is None:
        assert isinstance(items[0], JobStatus)
        return items[0], next(iter(troubles), None)
    status = status.with_elements(dict(zip(status.elements, items, strict=True)))
    if troubles:
        status = replace(status, reason=f"{status.reason}; for {len(troubles)} of them {UNREAD}: {troubles[0]}")
    return status, next(iter(troubles), None)


async def with_results(session: Session, status: JobStatus) -> JobStatus:
    """`read_results` for a caller who cannot wait for an outage to pass: the status's reason then names it."""
    status, _ = await read_results(session, status)
    if status.warning:
        log.warning("Job %s succeeded, but %s", status.handle.id, status.warning)
    return status
