"""Reads Cloud Logging for many jobs in each call, within the calls a minute that a project has."""

from __future__ import annotations

import asyncio
import json
import re
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from google.protobuf import json_format

from gridjobs.backends.google_batch.client import Client
from gridjobs.backends.google_batch.settings import GoogleBatchSettings
from gridjobs.concurrency import spawn
from gridjobs.launch.result import MARK

# An entry's place in the log: its time in nanoseconds, then its id.
Place = tuple[int, str]
Kind = Literal["output", "results", "tail"]
_MAX_FILTER = 19_000
_TASK = re.compile(r"-group\d+-(\d+)/")
_pace_lock = threading.Lock()
# By project, for all connections and event loops of this process.
_next_call: dict[tuple[str | None, str], float] = {}


class Line(NamedTuple):
    place: Place
    task: int
    data: bytes


class Page(NamedTuple):
    """A job's next lines. `reached` is how far the shared page went; `last` that nothing lies beyond it."""

    lines: list[Line]
    reached: Place
    last: bool


@dataclass(eq=False)
class Query:
    """Asks for a job's lines beyond `start`: later ones, or for a `tail` earlier ones, back to `created`."""

    kind: Kind
    uid: str
    created: int
    start: Place
    task: int | None = None
    passed_over: bool = False
    answer: asyncio.Future[Page] = field(default_factory=asyncio.Future)

    def beyond(self, place: Place) -> bool:
        return place < self.start if self.kind == "tail" else place > self.start

    def bounds(self) -> str:
        """Return what narrows the job's entries down. Queries with the same bounds share one clause."""
        if self.kind == "tail":
            return f'labels.task_id:"-group0-{self.task}/" AND ' * (self.task is not None) + (
                f"timestamp<={_stamp(self.start[0])} AND " if self.start[1] else ""
            )
        return f"timestamp>={_stamp(self.start[0])} AND " if self.start[0] else ""


def _stamp(nanos: int) -> str:
    return f'"{datetime.fromtimestamp(nanos // 10**9, UTC):%Y-%m-%dT%H:%M:%S}.{nanos % 10**9:09d}Z"'


def _line(entry: Any) -> Line:
    text = entry.text_payload
    if entry.HasField("json_payload"):
        text = json.dumps(json_format.MessageToDict(entry.json_payload), ensure_ascii=False)
    task = _TASK.search(entry.labels.get("task_id") or entry.resource.labels.get("task_id", ""))
    place = (entry.timestamp.ToNanoseconds(), entry.insert_id)
    return Line(place, int(task[1]) if task else 0, text.removesuffix("\n").encode() + b"\n")


class LogQueries:
    def __init__(self, client: Client, settings: GoogleBatchSettings) -> None:
        self._client = client
        # An entry's name has the project's id, also where the URL has its number.
        start = ':"' if settings.project.isdigit() else f'="projects/{settings.project}'
        self._log = f'logName{start}/logs/batch_task_logs"'
        self._quota = (settings.endpoint if settings.insecure else None, settings.project)
        self.gap = 60 / settings.log_calls_per_minute
        self._waiting: list[Query] = []
        self._server: asyncio.Task[None] | None = None

    async def ask(self, query: Query) -> Page:
        self._waiting.append(query)
        if self._server is None or self._server.done():
            self._server = spawn(self._serve(), shared=True)
        return await query.answer

    def stop(self) -> None:
        if self._server is not None:
            self._server.cancel()

    async def _turn(self) -> None:
        with _pace_lock:
            now = time.monotonic()
            # The short wait lets all who ask at about the same time share the call.
            turn = max(now + 0.01, _next_call.get(self._quota, 0))
            _next_call[self._quota] = turn + self.gap
        await asyncio.sleep(turn - now)

    async def _serve(self) -> None:
        while self._waiting:
            await self._turn()
            if not (queries := self._take()):
                continue
            try:
                await self._answer(queries)
            except Exception as error:
                for query in queries:
                    if not query.answer.done():
                        query.answer.set_exception(error)

    def _take(self) -> list[Query]:
        """Return the oldest query and as many like it as one filter holds."""
        waiting = [query for query in self._waiting if not query.answer.done()]
        taken: dict[Query, None] = {}
        size, parts = 0, set[str]()
        for query in waiting:
            if (query.kind, query.passed_over) == (waiting[0].kind, waiting[0].passed_over):
                bounds = query.bounds()
                size += (len(query.uid) + 6) + (bounds not in parts) * (len(bounds) + 24)
                if size > _MAX_FILTER:
                    break
                parts.add(bounds)
                taken[query] = None
        self._waiting = [query for query in waiting if query not in taken]
        return list(taken)

    def _filter(self, queries: Sequence[Query]) -> str:
        groups: dict[str, set[str]] = {}
        for query in queries:
            groups.setdefault(query.bounds(), set()).add(json.dumps(query.uid))
        jobs = (f"({bounds}labels.job_uid=({' OR '.join(sorted(uids))}))" for bounds, uids in groups.items())
        conditions = [
            self._log,
            f"timestamp>={_stamp(min(query.created for query in queries) * 10**9)}",
            *([f'textPayload:"{MARK}"'] if queries[0].kind == "results" else []),
            f"({' OR '.join(jobs)})",
        ]
        return " AND ".join(conditions)

    async def _answer(self, queries: Sequence[Query]) -> None:
        condition, token = self._filter(queries), ""
        while True:
            entries, token = await self._client.log_page(condition, newest_first=queries[0].kind == "tail", token=token)
            reached = _line(entries[-1]).place if entries else None
            # A page may be empty, or hold only what was read before, and still have another after it.
            if not token or (reached and any(query.beyond(reached) for query in queries)):
                break
            await self._turn()
        lines: dict[str, list[Line]] = {}
        for entry in entries:
            lines.setdefault(entry.labels.get("job_uid", ""), []).append(_line(entry))
        for query in (query for query in queries if not query.answer.done()):
            own = [line for line in lines.get(query.uid, ()) if query.beyond(line.place)]
            if reached and query.beyond(reached):
                query.answer.set_result(Page(own, reached, last=not token))
            elif not token:
                query.answer.set_result(Page([], query.start, last=True))
            else:
                # Other jobs' lines filled the page. The next call for this query is made without them.
                query.passed_over = True
                self._waiting.append(query)
