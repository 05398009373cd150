"""The wait between two steps: it watches, streams output and cancels, and decides nothing."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from gridjobs.client import output
from gridjobs.client.inner import ClusterClient
from gridjobs.client.updates import Updates
from gridjobs.concurrency import each, finish, first_of, forever, spawn
from gridjobs.lifecycle.record import MemoryStore, Store, check_version, now
from gridjobs.lifecycle.report import Reporter
from gridjobs.lifecycle.steps import News, Wait, Watched
from gridjobs.lifecycle.wording import happened
from gridjobs.model import JobState, JobStatus, PlainJson, Size
from gridjobs.model.errors import AuthError, GridError

Reconnect = Callable[[str], Awaitable[ClusterClient]]
_VERSION = 1
_RECONNECT_SECONDS = 60
# An array's tally changes with every element, so it is logged no more often than this.
_TALLY_SECONDS = 30


@dataclass(kw_only=True)
class Progress(PlainJson):
    """What the task's log has been told, by job, so that a wait that is resumed elsewhere repeats none of it."""

    version: int = _VERSION
    positions: dict[int, output.Position] = field(default_factory=dict)
    said: dict[int, str] = field(default_factory=dict)
    started: set[int] = field(default_factory=set)
    capped: bool = False
    # The bytes that were shown of the jobs that are no longer waited for.
    earlier: int = 0

    def to_dict(self) -> dict[str, Any]:
        """What only packs and long records need is left out while it is empty."""
        data = super().to_dict()
        for stream in (stream for position in data["positions"].values() for stream in position["streams"].values()):
            if not stream["pieces"]:
                del stream["pieces"]
        return {name: value for name, value in data.items() if value or name != "earlier"}

    def keep_only(self, numbers: set[int]) -> None:
        self.earlier += sum(position.size for number, position in self.positions.items() if number not in numbers)
        self.positions = {number: position for number, position in self.positions.items() if number in numbers}
        self.said = {number: words for number, words in self.said.items() if number in numbers}
        self.started &= numbers


async def _sleep_until(moment: datetime | None) -> None:
    if moment is None:
        return await forever()
    # In slices, as the loop's clock stands still while the machine sleeps.
    while (left := (moment - now()).total_seconds()) > 0:  # noqa: ASYNC110
        await asyncio.sleep(min(left, 60))
    return None


async def watch(
    wait: Wait,
    clusters: Mapping[str, ClusterClient],
    reporter: Reporter,
    progress: Store | None = None,
    reconnect: Reconnect | None = None,
) -> News:
    """Return when the worker has something to do. No outage ends this, and cancelling it leaves the jobs alone.

    `progress` keeps the place in the output. While a sign-in is refused, `reconnect` is asked for the cluster anew,
    so that a wait picks up credentials that the user has renewed in the engine.
    """
    store = progress or MemoryStore()
    saved = await store.load() or {}
    check_version(saved, _VERSION, "place in the output")
    told = Progress.from_dict(saved)
    told.keep_only({job.number for job in wait.jobs})
    watching = _Watching(wait, dict(clusters), reporter, told, store)
    async with contextlib.AsyncExitStack() as renewed:
        while change := await watching.until_news(reconnect):
            watching.clusters[change[0]] = await renewed.enter_async_context(change[1])
        return await watching.wind_up()


async def cancel_watched(
    jobs: list[Watched], clusters: Mapping[str, ClusterClient], reporter: Reporter, patience: float | None = None
) -> bool:
    """Cancel jobs without the record, as a waiter must, and say whether all were. A failure spares no other."""

    async def cancel(job: Watched) -> bool:
        cluster = clusters[job.cluster]
        try:
            await cluster.cancel(job.handle, patience)
            reporter.info(f"Cancelled job {job.handle.id}")
        except GridError as error:
            reporter.warning(f"Job {job.handle.id} on {job.cluster} may still be running; cancelling failed: {error}")
            return False
        return True

    return all(await each(cancel, jobs))


class _Watching:
    def __init__(
        self, wait: Wait, clusters: dict[str, ClusterClient], reporter: Reporter, progress: Progress, store: Store
    ) -> None:
        self.clusters = clusters
        self.seen: dict[int, JobStatus] = {}
        self._wait = wait
        self._reporter = reporter
        self._progress = progress
        self._store = store
        self._refused: set[str] = set()
        self._saving = asyncio.Lock()

    async def until_news(self, reconnect: Reconnect | None) -> tuple[str, ClusterClient] | None:
        """Return None when the wait is over, or a cluster whose settings have been renewed."""
        wait = self._wait
        followers = {job.number: spawn(self._follow(job)) for job in wait.jobs if self._follows(job)}
        soonest = min((moment for moment in (wait.until, wait.deadline) if moment), default=None)
        try:
            change = await first_of(_sleep_until(soonest), self._renewed(reconnect), *map(self._track, wait.jobs))
            for number, status in self.seen.items():
                if status.state.ended and number in followers:
                    await followers[number]
            return change
        finally:
            for follower in followers.values():
                follower.cancel()
            await asyncio.gather(*followers.values(), return_exceptions=True)

    async def wind_up(self) -> News:
        wait, seen = self._wait, self.seen
        ended = {number for number, status in seen.items() if status.state.ended}
        if wait.deadline is not None and now() >= wait.deadline:
            # The worker would do this too, but none may be free.
            live = [job for job in wait.jobs if job.number not in ended]
            await cancel_watched(live, self.clusters, self._reporter, patience=10)

        with_results = []

        async def read(job: Watched) -> None:
            status, trouble = await output.read_results(self.clusters[job.cluster].session, seen[job.number])
            seen[job.number] = self._reporter.masked_status(status)
            if trouble is None:
                with_results.append(job.number)

        await each(read, [job for job in wait.jobs if job.follow and job.number in ended], limit=256)
        return News(statuses=seen, with_results=tuple(with_results), started=tuple(self._progress.started))

    def _follows(self, job: Watched) -> bool:
        readable = self.clusters[job.cluster].backend.capabilities.output
        return job.follow and readable and self._wait.log_limit > 0 and not self._progress.capped

    async def _renewed(self, reconnect: Reconnect | None) -> tuple[str, ClusterClient] | None:
        while reconnect is not None:
            await asyncio.sleep(_RECONNECT_SECONDS)
            for name in list(self._refused):
                with contextlib.suppress(Exception):
                    cluster = await reconnect(name)
                    if cluster.settings.identity() != self.clusters[name].settings.identity():
                        return name, cluster
        await forever()
        return None

    async def _track(self, job: Watched) -> None:
        if job.queue_deadline is None:
            return await self._until_it_wakes(job)
        return await first_of(self._until_it_wakes(job), self._until_overdue(job))

    async def _until_overdue(self, job: Watched) -> None:
        await _sleep_until(job.queue_deadline)
        while job.number not in self.seen:  # noqa: ASYNC110 (only until the first status arrives)
            await asyncio.sleep(0.2)
        if job.number in self._progress.started:
            await forever()

    async def _until_it_wakes(self, job: Watched) -> None:
        complaint, told_at = None, 0.0
        async with contextlib.aclosing(Updates(self.clusters[job.cluster].session, job.handle)) as news:
            async for status, trouble in news:
                (self._refused.add if isinstance(trouble, AuthError) else self._refused.discard)(job.cluster)
                if trouble and str(trouble) != complaint:
                    self._reporter.warning(f"{job.prefix}Still waiting for job {job.handle.id}: {trouble}")
                complaint = str(trouble)
                last = self.seen.get(job.number)
                if status is None or status == last:
                    continue
                self.seen[job.number] = status
                if status.state is not JobState.QUEUED:
                    self._progress.started.add(job.number)
                if status.state.ended:
                    return
                tally = status.elements is not None and last is not None and last.state is status.state
                if not tally or status.state is JobState.QUEUED or time.monotonic() - told_at > _TALLY_SECONDS:
                    told_at = time.monotonic()
                    await self._say(job, status)
                await self._reporter.tell(job.cluster, status)
                if status.state in job.wake_on:
                    return

    async def _say(self, job: Watched, status: JobStatus) -> None:
        if (words := happened(status)) != self._progress.said.get(job.number):
            self._progress.said[job.number] = words
            self._reporter.info(f"{job.prefix}Job {job.handle.id} {words}")
            await finish(self._save())

    async def _follow(self, job: Watched) -> None:
        progress, limit = self._progress, self._wait.log_limit
        position = progress.positions.setdefault(job.number, output.Position())
        session = self.clusters[job.cluster].session
        batches = output.follow(session, job.handle, position, complain=self._reporter.warning)
        try:
            async with contextlib.aclosing(batches):
                async for lines in batches:
                    if not progress.capped:
                        await finish(self._show(job, lines, limit))
                    if progress.capped:
                        return
        except Exception as error:
            self._reporter.warning(f"No more output of job {job.handle.id} is copied here: {error}")

    async def _show(self, job: Watched, lines: list[str], limit: int) -> None:
        """Log a batch and save the place after it. Being cancelled between the two would repeat lines."""
        excess = self._progress.earlier + sum(position.size for position in self._progress.positions.values()) - limit
        # One batch may be a hundred thousand lines.
        dropped = itertools.accumulate((len(line) + 1 for line in reversed(lines)), initial=0)
        lines = lines[: len(lines) - next((n for n, size in enumerate(dropped) if size >= excess), len(lines))]
        for start in range(0, len(lines), 200):
            self._reporter.output([job.prefix + line for line in lines[start : start + 200]])
            await asyncio.sleep(0)
        if excess > 0:
            self._progress.capped = True
            self._reporter.warning(
                f"No more output is copied here, as it has passed log_limit ({Size(limit).rounded}). "
                f"For all of it: gridjobs logs {job.handle}"
            )
        await self._save()

    async def _save(self) -> None:
        async with self._saving:
            try:
                await self._store.save(self._progress.to_dict())
            except Exception as error:
                self._reporter.warning(f"Could not save the place in the output, so lines may be repeated: {error}")
