"""One poll for everyone who waits on a connection."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gridjobs.backend import Backend
from gridjobs.concurrency import Backoff, first_of, forever, spawn
from gridjobs.model import JobRef, JobState, JobStatus, format_seconds
from gridjobs.model.errors import GridError, JobNotFound, Rejected, Unavailable

Poll = Callable[[Sequence[JobRef]], Awaitable[Mapping[JobRef, JobStatus | GridError]]]
log = logging.getLogger(__name__)
_SHORTEST_GAP = 0.05
_LONGEST_BACKOFF = 30.0


class Subscription:
    """One waiter's view of some native jobs, from now until it is closed."""

    __slots__ = ("_has_news", "_refs", "_waiter", "_watcher", "jobs")

    def __init__(self, watcher: Watcher, refs: Sequence[JobRef]) -> None:
        self._has_news = True
        # Not an asyncio.Event, which is five times the size.
        self._waiter: asyncio.Future[None] | None = None
        self._watcher = watcher
        self._refs = refs
        self.jobs = watcher.subscribe(self, refs)

    def take_news(self) -> bool:
        """Say whether anything has changed since the last call."""
        had, self._has_news = self._has_news, False
        return had

    def news(self) -> asyncio.Future[None]:
        """Return what to await for the next change."""
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def wake(self) -> None:
        self._has_news = True
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def close(self) -> None:
        self._watcher.unsubscribe(self, self._refs)
        self._refs, self.jobs = (), ()


@dataclass(slots=True, eq=False)
class Watched:
    """The latest on one native job: its status, and what keeps us from a newer one."""

    status: JobStatus | None = None
    trouble: GridError | None = None
    refusal: Rejected | None = None
    missing_since: float | None = None
    subscribers: tuple[Subscription, ...] = ()

    def tell(self, status: JobStatus | None, trouble: GridError | None = None) -> None:
        if status != self.status or str(trouble) != str(self.trouble):
            self.status, self.trouble = status, trouble
            for subscriber in self.subscribers:
                subscriber.wake()


class Watcher:
    """Polls while somebody waits, rides out every error, and calls a job lost once nobody has known it for a while."""

    def __init__(self, backend: Backend[Any], poll: Poll) -> None:
        self._backend = backend
        self._poll = poll
        self._live: dict[JobRef, Watched] = {}
        self._task: asyncio.Task[None] | None = None
        self._wanted = asyncio.Event()
        self._gap = _SHORTEST_GAP

    @property
    def _interval(self) -> float:
        interval: float = self._backend.settings.poll_interval or self._backend.poll_interval
        return interval

    def subscribe(self, subscription: Subscription, refs: Sequence[JobRef]) -> tuple[Watched, ...]:
        for ref in refs:
            if ref not in self._live:
                self._live[ref] = Watched()
                self._wanted.set()
            self._live[ref].subscribers += (subscription,)
        if self._live and (self._task is None or self._task.done()):
            self._task = spawn(self._run(), shared=True)
        return tuple(self._live[ref] for ref in refs)

    def unsubscribe(self, subscription: Subscription, refs: Sequence[JobRef]) -> None:
        for ref, job in zip(refs, subscription.jobs, strict=True):
            job.subscribers = tuple(other for other in job.subscribers if other is not subscription)
            if not job.subscribers and self._live.get(ref) is job:
                del self._live[ref]
        if not self._live:
            self.stop()

    def hurry(self) -> None:
        """Poll soon: we have just changed a job."""
        self._wanted.set()

    def learn(self, answers: Mapping[JobRef, JobStatus | GridError]) -> None:
        """Pass on what a call outside the poll has seen. It may be stale, so only progress counts."""
        for ref, answer in answers.items():
            job = self._live.get(ref)
            if job is None or isinstance(answer, GridError) or answer.state is JobState.QUEUED:
                continue
            if answer.state.ended or job.status is None or job.status.state is JobState.QUEUED:
                self._update(ref, job, answer)
                self._drop_if_ended(ref, job)

    def _drop_if_ended(self, ref: JobRef, job: Watched) -> None:
        if job.status is not None and job.status.state.ended and self._live.get(ref) is job:
            del self._live[ref]

    def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
            self._task = None

    async def _run(self) -> None:
        failures = 0
        await asyncio.sleep(0)  # Lets all who start waiting together share the first call.
        while self._live:
            self._wanted.clear()
            trouble = await self._poll_once()
            if trouble is None:
                failures = 0
                await self._rest()
            else:
                failures += 1
                backoff = Backoff(min(self._interval, 1) * 2, max(self._interval, _LONGEST_BACKOFF))
                await asyncio.sleep(backoff.pause(failures, trouble))

    async def _poll_once(self) -> GridError | None:
        jobs = dict(self._live)
        try:
            answers = await self._poll(list(jobs))
        except Exception as error:
            if not isinstance(error, GridError):
                log.exception("Unexpected error in a status call")
            trouble = error if isinstance(error, GridError) else Unavailable(f"{type(error).__name__}: {error}")
            for job in jobs.values():
                job.missing_since = None
                job.tell(job.status, trouble)
            return trouble
        for count, (ref, job) in enumerate(jobs.items(), 1):
            answer = answers.get(ref)
            if answer is None or answer is not job.status or job.trouble:
                if job.status is None or not job.status.state.ended:
                    self._update(ref, job, answer)
                self._drop_if_ended(ref, job)
            if count % 500 == 0:
                await asyncio.sleep(0)
        return None

    def _update(self, ref: JobRef, job: Watched, answer: JobStatus | GridError | None) -> None:
        if answer is not None and not isinstance(answer, JobNotFound):
            job.missing_since = None
            if isinstance(answer, GridError):
                job.refusal = answer if isinstance(answer, Rejected) else None
                job.tell(job.status, answer)
            else:
                job.tell(answer)
            return
        grace = self._backend.settings.lost_after
        job.missing_since = job.missing_since or time.monotonic()
        if time.monotonic() - job.missing_since < grace:
            job.tell(job.status, JobNotFound(f"The cluster does not know job {ref.id} just now"))
        else:
            job.tell(self._lost(ref, job.status, f"the cluster has not known this job for {format_seconds(grace)}"))

    def _lost(self, ref: JobRef, last: JobStatus | None, reason: str) -> JobStatus:
        verdict: dict[str, Any] = {"state": JobState.LOST, "cause": None, "exit_code": None, "reason": reason}
        if last is None:
            return JobStatus(handle=self._backend.handle(ref), **verdict)
        if last.elements is None:
            return replace(last, **verdict)
        elements = {i: item if item.state.ended else replace(item, **verdict) for i, item in last.elements.items()}
        return last.with_elements(elements)

    async def _rest(self) -> None:
        began = time.monotonic()
        await asyncio.sleep(min(_SHORTEST_GAP, self._interval))
        await first_of(self._nudged(), self._asked(began), timeout=max(self._interval - _SHORTEST_GAP, 0))
        if not self._wanted.is_set() and time.monotonic() - began >= self._interval:
            self._gap = _SHORTEST_GAP

    async def _asked(self, began: float) -> None:
        """Serve newcomers early, but ever less so while they keep coming: calls must not grow with their number."""
        await self._wanted.wait()
        await asyncio.sleep(began + self._gap - time.monotonic())
        self._gap = min(self._gap * 2, self._interval)

    async def _nudged(self) -> None:
        try:
            await self._backend.nudged(self._live.keys())
        except Exception as error:
            log.debug("No early signs of change until the next poll: %s", error)
            await forever()
