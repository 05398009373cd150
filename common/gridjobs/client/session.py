"""One live connection, shared by every `Cluster` on an event loop that has the same settings."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar
from urllib.parse import quote

from gridjobs.backend import Backend, Found, Settings, Submission
from gridjobs.backend.registry import create_backend
from gridjobs.client.poll import Watcher
from gridjobs.concurrency import Backoff, Batcher
from gridjobs.model import JobRef, JobStatus
from gridjobs.model.errors import AuthError, GridError, NoRoom, Unavailable

T = TypeVar("T")
log = logging.getLogger(__name__)
# Sites ban an address for quick repeats of a refused sign-in.
_AFTER_REFUSAL = Backoff(60, 900)
_AFTER_OUTAGE = Backoff(0.5, 15, jitter=0.5)
# A create that has begun is always finished, so this bounds what a cancelled crowd of submits still starts.
_CREATES_AT_ONCE = 32
_sessions: dict[tuple[asyncio.AbstractEventLoop, str], Session] = {}


def _any_outage(error: BaseException) -> bool:
    return isinstance(error, Unavailable) and not isinstance(error, NoRoom)


def _surely_not_done(error: BaseException) -> bool:
    return isinstance(error, Unavailable) and _any_outage(error) and not error.maybe_done


def _say_why(error: BaseException | None, pause: float) -> None:
    log.warning("%s; trying again in %.0f s", error, pause)


class Session:
    """Makes every call to the backend, so that retries and the care with sign-ins are decided once."""

    def __init__(self, settings: Settings, key: tuple[asyncio.AbstractEventLoop, str]) -> None:
        self.backend: Backend[Any] = create_backend(settings)
        self.watcher = Watcher(self.backend, self._poll)
        self.lookups: Batcher[Submission, Mapping[str, Found]] = Batcher(self._find)
        self.statuses: Batcher[JobRef, Mapping[JobRef, JobStatus | GridError]] = Batcher(self._ask)
        self.submitting: dict[str, asyncio.Event] = {}
        self.creating = asyncio.Semaphore(_CREATES_AT_ONCE)
        self.has_answered = False
        self.users = 0
        self._settings = settings
        self._key = key
        self._untried = True
        self._first_call = asyncio.Lock()
        self._refusal: AuthError | None = None
        self._refusals = 0
        self._refused_until = 0.0

    @staticmethod
    def acquire(settings: Settings) -> Session:
        for key in [key for key in list(_sessions) if key[0].is_closed()]:
            _sessions.pop(key, None)
        key = (asyncio.get_running_loop(), settings.identity())
        if key not in _sessions:
            _sessions[key] = Session(settings, key)
        _sessions[key].users += 1
        return _sessions[key]

    async def release(self) -> None:
        self.users -= 1
        if not self.users:
            del _sessions[self._key]
            self.watcher.stop()
            await self.backend.aclose()

    async def once(self, call: Callable[[], Awaitable[T]]) -> T:
        """Make one attempt. Untried credentials are tried by one caller alone, and refused ones get a rest."""
        if self._untried:
            async with self._first_call:
                if self._untried:
                    return await self._attempt(call)
        return await self._attempt(call)

    async def _attempt(self, call: Callable[[], Awaitable[T]]) -> T:
        if self._refusal is not None and (rest := self._refused_until - time.monotonic()) > 0:
            raise type(self._refusal)(str(self._refusal), retry_after=rest)
        try:
            result = await call()
        except AuthError as error:
            if time.monotonic() >= self._refused_until:
                self._refusals += 1
            if error.retry_after is None:
                error.retry_after = _AFTER_REFUSAL.pause(self._refusals)
            self._untried, self._refusal, self._refused_until = True, error, time.monotonic() + error.retry_after
            raise
        except GridError:
            self._untried = False
            raise
        self._untried, self._refusals, self.has_answered = False, 0, True
        return result

    async def retrying(
        self, attempt: Callable[[], Awaitable[T]], *, repeatable: bool = True, patience: float | None = None
    ) -> T:
        """Ride out an outage for `retry_for`. What is not `repeatable` is resent only if it surely had no effect."""
        seconds = self._settings.retry_for if patience is None else patience
        end = time.monotonic() + seconds

        def spent(failures: int, pause: float) -> bool:
            # A first try that hung on a dead connection says nothing about a new one, so it cannot use up the patience.
            return pause >= (seconds if failures == 1 else end - time.monotonic())

        when = _any_outage if repeatable else _surely_not_done
        return await _AFTER_OUTAGE.retry(attempt, when=when, give_up=spent, say=_say_why)

    async def call(
        self, call: Callable[[], Awaitable[T]], *, repeatable: bool = True, patience: float | None = None
    ) -> T:
        return await self.retrying(lambda: self.once(call), repeatable=repeatable, patience=patience)

    async def _find(self, jobs: list[Submission]) -> Mapping[str, Found]:
        return await self.once(lambda: self.backend.find(jobs))

    async def _ask(self, refs: Sequence[JobRef]) -> Mapping[JobRef, JobStatus | GridError]:
        answers = await self._poll(refs)
        self.watcher.learn(answers)
        return answers

    async def _poll(self, refs: Sequence[JobRef]) -> Mapping[JobRef, JobStatus | GridError]:
        answers = await self.once(lambda: self.backend.status(list(dict.fromkeys(refs))))
        if not (page := self._settings.job_url):
            return answers
        return {
            ref: answer if isinstance(answer, GridError) else replace(answer, url=page.replace("{id}", quote(ref.id)))
            for ref, answer in answers.items()
        }
