"""Decides when a status call is worth making ahead of the slow regular one."""

from __future__ import annotations

import asyncio
import collections
import functools
import math
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime

from gridjobs.families.batch import marks
from gridjobs.families.batch.notes import fate_of
from gridjobs.families.batch.records import lookup_id
from gridjobs.families.batch.request import path_in
from gridjobs.families.batch.scheduler import AnyScheduler
from gridjobs.families.batch.tracker import Tracker
from gridjobs.model import JobRef, JobState
from gridjobs.model.errors import AuthError, GridError
from gridjobs.transport.hosts import Host

_SURVEY_SECONDS = 10.0
_NEWCOMER_SECONDS = 3.0
# A job that cannot be launched leaves no mark, and a new one gets the reason for its wait only after a moment.
_FOLLOW_UPS = (2.0, 10.0)
_HINT_LIFE = 120.0
# While jobs end in a stream, early calls are held to one a second after a burst.
_BURST = 30
_REFUSED_PAUSE = 900.0


@dataclass(slots=True)
class _Folder:
    """`proven`: a watched job's mark was seen. `doubted`: one has started without, so the nodes may not share it."""

    marks: dict[str, marks.Mark | None] = field(default_factory=dict)
    durations: collections.deque[float] = field(default_factory=lambda: collections.deque(maxlen=8))
    next_look: float = 0.0
    failing: bool = False
    proven: bool = False
    doubted: bool = False


@functools.lru_cache(maxsize=1024)
def _folder_of(data: tuple[tuple[str, str], ...]) -> str:
    ref = JobRef("", data=data)
    return path_in(ref, ref.get("marks")) if ref.get("marks") else ""


class EarlyPolls:
    """A hint says that a job has started or ended. It prompts calls, ever further apart, until the scheduler agrees."""

    def __init__(self, host: Host, scheduler: AnyScheduler, tracker: Tracker) -> None:
        self._host = host
        self._scheduler = scheduler
        self._tracker = tracker
        self._fixed_poll = scheduler.settings.poll_interval is not None
        self._folders: dict[str, _Folder] = {}
        # For each folder, when the latest of its jobs started.
        self._starts: dict[str, datetime | None] = {}
        self._waiting = 0
        self._watched: dict[str, JobRef] = {}
        self._hints: dict[tuple[JobRef, int | None, bool], float] = {}
        self._heeded: set[str] = set()
        self._fallback = math.inf
        self._news_at = time.monotonic()
        self._poll_began = self._poll_ended = 0.0
        self._allowance, self._allowance_at = float(_BURST), 0.0

    def polled(self, began: float) -> None:
        """Note a status call. One that is made beside the poll, while we wait, does not put that off."""
        if not self._waiting:
            self._poll_began, self._poll_ended = began, time.monotonic()

    def expect_end(self, ref: JobRef) -> None:
        if ref in self._tracker.jobs:
            self._hints[ref, None, True] = time.monotonic()
        if len(self._hints) % 1000 == 0:
            self._drop_spent_hints()

    async def wait(self, refs: Collection[JobRef]) -> None:
        self._waiting += 1
        try:
            await self._wait(refs)
        finally:
            self._waiting -= 1

    async def _wait(self, refs: Collection[JobRef]) -> None:
        surveyed_at, count = -math.inf, 0
        while True:
            survey = time.monotonic() - surveyed_at > (_SURVEY_SECONDS if len(refs) == count else count / 10_000)
            if survey:
                surveyed_at, count = time.monotonic(), len(refs)
                self._survey(refs)
            if await self._look() or survey:
                self._heed_marks()
                self._drop_spent_hints()
            self._heed_silence()
            now, due = time.monotonic(), self._due()
            if now >= due:
                self._allowance = min(self._allowance + now - self._allowance_at, _BURST) - 1
                self._allowance_at = now
                return
            await asyncio.sleep(min([due, now + 1, *(folder.next_look for folder in self._folders.values())]) - now)

    def _survey(self, refs: Collection[JobRef]) -> None:
        """Note who is watched, and whether any of them is one that no mark will tell of."""
        jobs = self._tracker.jobs
        watched: dict[str, JobRef] = {}
        starts: dict[str, datetime | None] = {}
        self._fallback = math.inf
        for ref in refs:
            watched[lookup_id(ref)] = ref
            job, path = jobs.get(ref), _folder_of(ref.data)
            latest = starts.setdefault(path, None)
            if job is not None and job.missing:
                self._fallback = min(self._fallback, self._scheduler.poll_interval)
            elif job is None or job.status is None:
                self._fallback = _NEWCOMER_SECONDS
            elif (start := job.status.started_at) and (latest is None or start > latest):
                starts[path] = start
        if not watched.keys() <= self._watched.keys():
            self._news_at = time.monotonic()
        self._watched = watched
        self._folders = {path: self._folders.get(path) or _Folder() for path in starts if path}
        self._starts = starts

    def _heed_silence(self) -> None:
        for path, start in self._starts.items():
            folder = self._folders.get(path)
            if folder and start and not folder.proven:
                is_recent = time.time() - start.timestamp() < marks.KEPT_MINUTES * 60
                folder.doubted = folder.doubted or is_recent or not folder.marks
            if folder is None or folder.failing or (folder.doubted and not folder.proven):
                self._fallback = min(self._fallback, self._scheduler.poll_interval)

    async def _look(self) -> bool:
        """List the folders that are due, and say whether there is a new name."""
        news = False
        for path, folder in self._folders.items():
            began = time.monotonic()
            if began < folder.next_look:
                continue
            try:
                names = await self._host.names(path)
            except GridError as error:
                folder.failing = True
                folder.next_look = began + (_REFUSED_PAUSE if isinstance(error, AuthError) else 10)
                continue
            folder.failing = False
            folder.durations.append(time.monotonic() - began)
            if folder.marks.keys() != set(names):
                news = True
                folder.marks = {name: folder.marks.get(name) or marks.parse(name) for name in names}
            # Listing takes a small share of the time, and a tenth of a second matters less to a long wait.
            quiet = min((began - self._news_at) / 1200, 2)
            folder.next_look = time.monotonic() + max(
                self._host.look_seconds, quiet, min(folder.durations) * 10, len(names) / 10_000
            )
        return news

    def _heed_marks(self) -> None:
        now = time.monotonic()
        heeded = set()
        for folder in self._folders.values():
            for name, mark in folder.marks.items():
                if mark and (ref := self._watched.get(mark.job_id)):
                    heeded.add(name)
                    folder.proven = True
                    if name not in self._heeded:
                        self._hints[ref, mark.task, mark.is_end] = self._news_at = now
        self._heeded = heeded

    def _drop_spent_hints(self) -> None:
        now = time.monotonic()
        self._hints = {
            hint: since for hint, since in self._hints.items() if now - since < _HINT_LIFE and not self._agrees(*hint)
        }

    def _agrees(self, ref: JobRef, task: int | None, is_end: bool) -> bool:
        job = self._tracker.jobs.get(ref)
        if job is None or job.status is None:
            return False
        if record := job.records.get(task):
            return record.is_over or (not is_end and fate_of(self._scheduler, record).state is not JobState.QUEUED)
        return job.status.state.ended

    def _due(self) -> float:
        began, ended = self._poll_began, self._poll_ended
        hinted = max((since for hint, since in self._hints.items() if lookup_id(hint[0]) in self._watched), default=0)
        times = [math.inf]
        if hinted:
            times.append(ended + max(began - hinted, 0))
        if not self._fixed_poll:
            newest = self._tracker.newest_at
            times += [ended + self._fallback, *(newest + delay for delay in _FOLLOW_UPS if began < newest + delay)]
        took = ended - began
        has_allowance = self._allowance + time.monotonic() - self._allowance_at >= 1
        return max(min(times), ended + (took / 2 if has_allowance else max(1, 5 * took)))
