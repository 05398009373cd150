"""A job's output from Cloud Logging. What one read fetches serves all the elements and readers of that job."""

from __future__ import annotations

import asyncio
import math
import time
import weakref
from collections import OrderedDict
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from gridjobs.backend import Chunk
from gridjobs.backends.google_batch.client import Client
from gridjobs.backends.google_batch.log_queries import Kind, Line, LogQueries, Place, Query
from gridjobs.backends.google_batch.settings import GoogleBatchSettings
from gridjobs.launch.closing import read_closing
from gridjobs.model import ElementStatus, JobRef, JobStatus
from gridjobs.model.errors import InvalidSpec

_BEGINNING: Place = (0, "")
_END: Place = (2**63, "")
_CURSOR_VERSION = "1"
_CACHE_BYTES = 32 * 2**20
_OVERHEAD = 300
_REMEMBERED_JOBS = 20_000
# A tail explains a failure, and is not worth a call for every further thousand short lines.
_TAIL_LINES = 200


@dataclass(slots=True)
class _Stretch:
    """All of a job's lines after `start` and up to `end`, by task. With `more`, the log went on when it was read."""

    start: Place
    end: Place
    more: bool
    read_at: float
    lines: dict[int, list[Line]] = field(default_factory=dict)
    size: int = _OVERHEAD


def _parse(cursor: str | None) -> Place:
    if cursor is None:
        return _BEGINNING
    version, nanos, entry_id = cursor.split(":", 2)
    if version != _CURSOR_VERSION:
        raise InvalidSpec("This place in the output was saved by a newer gridjobs")
    return int(nanos), entry_id


class Logs:
    """`task` is the task's index in Batch, or None for all the job's tasks together."""

    def __init__(self, client: Client, settings: GoogleBatchSettings) -> None:
        self._queries = LogQueries(client, settings)
        self._delay = settings.log_delay
        self.interval = max(2 * self._queries.gap, 0.1)
        self._cache: OrderedDict[tuple[Kind, str], list[_Stretch]] = OrderedDict()
        self._cached_bytes = 0
        self._locks: weakref.WeakValueDictionary[tuple[Kind, str], asyncio.Lock] = weakref.WeakValueDictionary()
        self._ended: dict[str, float] = {}
        self._unclosed: dict[tuple[str, int | None], float] = {}
        self._live_arrays: dict[str, tuple[float, list[ElementStatus]]] = {}

    def note(self, uid: str, status: JobStatus) -> None:
        """Learn when a job or its tasks ended, as their last lines arrive later than that news."""
        if status.state.ended:
            self._live_arrays.pop(uid, None)
            self._ended.setdefault(uid, self._complete_at(time.monotonic(), status.ended_at))
        elif status.elements:
            self._live_arrays[uid] = (time.monotonic(), list(status.elements.values()))
        tables: list[dict[Any, Any]] = [self._ended, self._live_arrays, self._unclosed]
        for known in tables:
            while len(known) > _REMEMBERED_JOBS:
                del known[next(iter(known))]

    def _complete_at(self, seen_at: float, ended_at: datetime | None) -> float:
        """Return the moment, on the monotonic clock, from which all the output of an ended task can be read."""
        ended = time.monotonic() - (time.time() - ended_at.timestamp()) if ended_at else seen_at
        return max(min(ended, seen_at) + self._delay, seen_at)

    async def _settled(self, uid: str, task: int | None) -> float:
        if task is not None and uid in self._live_arrays:
            seen_at, elements = self._live_arrays[uid]
            moment = self._complete_at(seen_at, elements[task].ended_at)
        else:
            moment = self._ended.setdefault(uid, time.monotonic() + self._delay)
        await asyncio.sleep(moment - time.monotonic())
        return moment

    async def read(
        self, ref: JobRef, task: int | None, cursor: str | None, *, ended: bool, kind: Kind = "output"
    ) -> Chunk:
        start, key = _parse(cursor), (kind, ref.get("uid"))
        fresh_after = await self._settled(key[1], task) if ended else time.monotonic() - self.interval / 2
        async with self._locks.setdefault(key, asyncio.Lock()):
            stretch = self._known(key, start, fresh_after) or await self._fetch(key, int(ref.get("t")), start)
        groups = stretch.lines.values() if task is None else [stretch.lines.get(task, [])]
        lines = sorted(line for group in groups for line in group if line.place > start)
        more = stretch.more or stretch.read_at < fresh_after
        return Chunk(b"".join(line.data for line in lines), ":".join(map(str, (_CURSOR_VERSION, *stretch.end))), more)

    def _known(self, key: tuple[Kind, str], start: Place, fresh_after: float) -> _Stretch | None:
        for stretch in reversed(self._cache.get(key, ())):
            at_end = start == stretch.end and not stretch.more and stretch.read_at >= fresh_after
            if at_end or stretch.start <= start < stretch.end:
                self._cache.move_to_end(key)
                return stretch
        return None

    async def _fetch(self, key: tuple[Kind, str], created: int, start: Place) -> _Stretch:
        kind, uid = key
        asked_at, horizon = time.monotonic(), (time.time_ns() - int(self._delay * 1e9), "")
        page = await self._queries.ask(Query(kind, uid, created, start))
        end, more = page.reached, not page.last
        # Lines arrive out of order, so the cursor keeps behind those that may still be on their way.
        if end > horizon and self._ended.get(uid, math.inf) > asked_at:
            end, more = max((line.place for line in page.lines if line.place <= horizon), default=start), False
        stretch = _Stretch(start, end, more, asked_at)
        for line in page.lines:
            if line.place <= end:
                stretch.lines.setdefault(line.task, []).append(line)
                stretch.size += len(line.data) + _OVERHEAD
        self._keep(key, stretch)
        return stretch

    def _keep(self, key: tuple[Kind, str], stretch: _Stretch) -> None:
        stretches = self._cache.setdefault(key, [])
        if stretches and not stretches[-1].lines and stretches[-1].end == stretch.start:
            # A silent job must not pile up empty stretches.
            stretch.start = stretches.pop().start
            self._cached_bytes -= _OVERHEAD
        stretches.append(stretch)
        self._cache.move_to_end(key)
        self._cached_bytes += stretch.size
        while self._cached_bytes > _CACHE_BYTES:
            oldest = next(iter(self._cache))
            self._cached_bytes -= self._cache[oldest].pop(0).size
            if not self._cache[oldest]:
                del self._cache[oldest]

    async def results(self, ref: JobRef, task: int | None) -> bytes:
        """Return only the lines that carry an ended task's result."""
        uid = ref.get("uid")
        self._forget_results(uid, self._unclosed.pop((uid, task), -math.inf))
        chunks = [await self.read(ref, task, None, ended=True, kind="results")]
        while chunks[-1].more:
            chunks.append(await self.read(ref, task, chunks[-1].cursor, ended=True, kind="results"))
        data = b"".join(chunk.data for chunk in chunks)
        if ref.sealed and ((closing := read_closing(data, "", None)) is None or closing.misses_its_result):
            self._unclosed[uid, task] = time.monotonic()
        return data

    def _forget_results(self, uid: str, missed_at: float) -> None:
        """A line that is later than `log_delay` may belong anywhere in what was read, so all is read once more."""
        if (stretches := self._cache.get(("results", uid))) and stretches[0].read_at < missed_at:
            self._cached_bytes -= sum(stretch.size for stretch in self._cache.pop(("results", uid)))
            if uid in self._ended:
                self._ended[uid] = time.monotonic()

    async def tail(self, ref: JobRef, task: int | None, size: int) -> bytes:
        await self._settled(ref.get("uid"), task)
        lines: list[bytes] = []
        start = _END
        while len(lines) < _TAIL_LINES and sum(map(len, lines)) < size:
            page = await self._queries.ask(Query("tail", ref.get("uid"), int(ref.get("t")), start, task))
            lines += [line.data for line in page.lines if task in (None, line.task)]
            if page.last:
                break
            start = page.reached
        return b"".join(reversed(lines))[-size:]

    async def probe(self) -> None:
        """Make one read that finds nothing, to learn whether reading is allowed."""
        await self._queries.ask(Query("output", "none", int(time.time()), _BEGINNING))

    def stop(self) -> None:
        self._queries.stop()
