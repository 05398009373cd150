"""What a user holds: one cluster, to submit to, wait on, read from and cancel on."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal, InvalidOperation
from signal import Signals
from typing import Any, Self

from gridjobs.backend import Backend, Control, Submission, registry
from gridjobs.backend.settings import Settings
from gridjobs.client import arrays, masking, output, submitter
from gridjobs.client.session import Session
from gridjobs.client.submitter import Order
from gridjobs.client.updates import Statuses
from gridjobs.concurrency.tasks import each
from gridjobs.model.capacity import Capacity, Estimate
from gridjobs.model.errors import GridError, InvalidSettings, InvalidSpec, JobNotFound, NoRoom
from gridjobs.model.filters import COMMON_FILTERS, JobFilter
from gridjobs.model.handle import JobHandle, JobRef
from gridjobs.model.identity import token_of
from gridjobs.model.spec import JobSpec
from gridjobs.model.status import JobState, JobStatus
from gridjobs.model.units import parse_seconds

log = logging.getLogger(__name__)
Until = JobState | str | Iterable[JobState | str] | None


class Cluster:
    """A connection to one cluster; get it from `gridjobs.connect`.

    Clusters with equal settings on one event loop share one client and one poll. Wherever a handle is taken, its
    text will do.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Used only for what is pure. Each loop's session has its own, which does the I/O.
        self._backend: Backend[Any] = registry.create_backend(settings)
        self._sessions: dict[asyncio.AbstractEventLoop, Session] = {}

    def __repr__(self) -> str:
        return f"<Cluster {self._settings.url}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Let go of the connection. Jobs are not touched, and a later call opens it again."""
        if session := self._sessions.pop(asyncio.get_running_loop(), None):
            await session.release()

    @property
    def _session(self) -> Session:
        loop = asyncio.get_running_loop()
        if loop not in self._sessions:
            self._sessions = {other: session for other, session in self._sessions.items() if not other.is_closed()}
            self._sessions[loop] = Session.acquire(self._settings)
        return self._sessions[loop]

    def _own(self, handle: JobHandle | str) -> JobHandle:
        handle = JobHandle.parse(handle)
        if handle.backend != self._settings.backend_name:
            raise InvalidSettings(f"Job {handle.id} runs on {handle.backend}, not on {self._settings.url}")
        return handle

    def _require(self, action: str) -> None:
        if action not in self._backend.capabilities.actions:
            raise self._backend.unsupported(action)

    def render(self, spec: JobSpec) -> Any:
        """Return the native request for a spec, without secrets; a list where an array takes a job per element."""
        requests = [self._backend.render(job) for job in self._drafts(spec)]
        return requests[0] if len(requests) == 1 else requests

    def _drafts(self, spec: JobSpec) -> list[Submission]:
        resolved = submitter.resolve(self._backend, spec)
        if not self._backend.capabilities.native_arrays:
            resolved = resolved.replace(max_parallel=None)
        return submitter.submissions(self._backend, Order(spec=spec, key="render"), resolved, None)

    async def estimate(self, spec: JobSpec) -> list[Estimate]:
        """Return each provider's price for the job, or for one element of an array, cheapest first."""
        self._require("estimate")
        session, jobs = self._session, self._drafts(spec)
        return await session.call(lambda: session.backend.estimate(jobs[0])) if jobs else []

    async def submit(self, spec: JobSpec, key: str | None = None) -> JobHandle:
        """Start a job. The same key gives the same job; at the site's limit on jobs, this waits for room."""
        order = Order(spec=spec, key=uuid.uuid4().hex if key is None else submitter.check_key(key), new=key is None)
        if isinstance(spec, JobSpec):
            submitter.refuse_if_unattended(self._backend, spec)
        pause = 1.0
        while True:
            try:
                return await submitter.submit(self._session, order)
            except NoRoom as error:
                if pause == 1:
                    log.warning("Waiting for room: %s", error)
                order = replace(order, new=order.new and not error.maybe_done)
                pause = min(pause * 1.5, 30)
                await asyncio.sleep(pause)
            except GridError as error:
                if error.maybe_done:
                    error.add_note(f"The job may exist. Submitting again with key={order.key!r} finds it.")
                raise

    async def attach(self, native_id: str | int) -> JobHandle:
        """Return the handle of a job that was started elsewhere."""
        session, text = self._session, str(native_id).strip()
        if not text or not text.isprintable():
            raise JobNotFound(f"{native_id!r} is not a job id")
        handle = session.backend.handle(await session.call(lambda: session.backend.attach(text)))
        await self._status(handle)
        return handle

    async def status(self, handle: JobHandle | str) -> JobStatus:
        """Return where a job stands now. Raises `JobNotFound` if the cluster does not know it."""
        return await output.with_results(self._session, await self._status(self._own(handle)))

    async def _status(self, handle: JobHandle, patience: float | None = None) -> JobStatus:
        session = self._session

        async def ask() -> JobStatus:
            answers = await session.statuses.ask(handle.refs) if handle.refs else {}
            parts = []
            for ref in handle.refs:
                answer = answers.get(ref) or JobNotFound(f"{self._settings.url} knows no job {ref.id}")
                if isinstance(answer, GridError):
                    raise answer
                parts.append(answer)
            return arrays.combine(handle, parts)

        return await session.retrying(ask, patience=patience)

    def _statuses(self, handle: JobHandle) -> Statuses:
        return Statuses(self._session, handle)

    async def wait(
        self, handle: JobHandle | str, timeout: float | str | timedelta | None = None, until: Until = None
    ) -> JobStatus:
        """Return the status once the job has ended, in any way, or is in one of the states `until`.

        This only watches: `TimeoutError` after `timeout`, or a cancellation, leaves the job alone.
        """
        handle = self._own(handle)
        try:
            end = None if timeout is None else asyncio.get_running_loop().time() + parse_seconds(timeout)
            wanted = tuple(map(JobState, [until] if isinstance(until, str) else until or ()))
        except ValueError as error:
            raise InvalidSpec(f"Cannot wait: {error}") from None
        statuses = self._statuses(handle)
        try:
            # A sleeping wait holds few objects, as a full garbage collection visits them all and blocks the loop.
            while not ((status := statuses.take()) and (status.state.ended or status.state in wanted)):
                if end is None:
                    await statuses.news()
                else:
                    async with asyncio.timeout_at(end):
                        await statuses.news()
        except TimeoutError:
            raise TimeoutError(f"Gave up waiting for job {handle.id}; it is left as it is") from None
        finally:
            statuses.close()
        return await output.with_results(self._session, status)

    async def logs(
        self, handle: JobHandle | str, follow: bool = False, *, element: int | None = None
    ) -> AsyncIterator[str]:
        """Yield the job's output line by line: what there is, or with `follow` all until the job ends."""
        async with contextlib.aclosing(self._batches(handle, follow, element)) as batches:
            async for lines in batches:
                for line in lines:
                    yield line

    async def _batches(self, handle: JobHandle | str, follow: bool, element: int | None) -> AsyncGenerator[list[str]]:
        handle, session, position = self._own(handle), self._session, output.Position()
        if not self._backend.capabilities.output:
            raise self._backend.unsupported("output")
        status = await self._status(handle)
        if element is not None and element not in (status.elements or {}):
            raise JobNotFound(f"Job {handle.id} has no element {element}")
        if follow:
            batches = output.follow(session, handle, position, element)
        else:
            batches = output.read_now(session, status, position, element)
        mask = masking.mask_for(handle)
        async with contextlib.aclosing(batches):
            async for lines in batches:
                yield list(map(mask.over, lines)) if mask else lines

    async def _act(
        self,
        handle: JobHandle | str,
        act: Callable[[JobRef], Awaitable[None]],
        *,
        repeatable: bool = True,
        patience: float | None = None,
    ) -> None:
        session = self._session
        refs = self._own(handle).refs
        # Last part first: the end of one part of a split array starts the next.
        await each(lambda ref: session.call(lambda: act(ref), repeatable=repeatable, patience=patience), refs[::-1])
        session.watcher.hurry()

    async def cancel(self, handle: JobHandle | str) -> None:
        """Ask for the job to end, without waiting for that. It is no error if it has ended already."""
        await self._act(handle, self._session.backend.cancel)

    async def _control(self, action: Control, handle: JobHandle | str) -> None:
        self._require(action)
        await self._act(
            handle, functools.partial(self._session.backend.control, action), repeatable=action != "requeue"
        )

    async def hold(self, handle: JobHandle | str) -> None:
        """Keep a queued job from starting."""
        await self._control("hold", handle)

    async def release(self, handle: JobHandle | str) -> None:
        """Let a held job start."""
        await self._control("release", handle)

    async def suspend(self, handle: JobHandle | str) -> None:
        """Pause a running job."""
        await self._control("suspend", handle)

    async def resume(self, handle: JobHandle | str) -> None:
        """Let a suspended job go on."""
        await self._control("resume", handle)

    async def requeue(self, handle: JobHandle | str) -> None:
        """Run the job again from its start, under the same id."""
        await self._control("requeue", handle)

    async def delete(self, handle: JobHandle | str) -> None:
        """Erase the cluster's record of the job, which frees its key."""
        await self._control("delete", handle)

    async def signal(self, handle: JobHandle | str, signal: str | int) -> None:
        """Send a signal, given as `USR1`, `SIGUSR1` or a number."""
        self._require("signal")
        text = str(signal).upper().removeprefix("SIG")
        try:
            name = (Signals(int(text)) if text.isdigit() else Signals[f"SIG{text}"]).name.removeprefix("SIG")
        except (KeyError, ValueError):
            raise InvalidSpec(f"{signal!r} is not a signal; name one such as 'USR1' or 'TERM'") from None
        await self._act(handle, lambda ref: self._session.backend.signal(ref, name), repeatable=False)

    async def top_up(self, handle: JobHandle | str, amount: Decimal | int | str, key: str | None = None) -> None:
        """Pay `amount` more credits for a job. The same key pays once."""
        self._require("top_up")
        try:
            credits = Decimal(str(amount))
            usable = credits.is_finite() and credits > 0
        except InvalidOperation:
            usable = False
        if not usable:
            raise InvalidSpec(f"{amount!r} is not an amount above zero")
        if len(self._own(handle).refs) != 1:
            raise InvalidSpec("Top up the jobs of an array one by one; attach() gives the handle of each of its ids")
        key = uuid.uuid4().hex if key is None else submitter.check_key(key)
        try:
            await self._act(handle, lambda ref: self._session.backend.top_up(ref, credits, token_of(key)))
        except GridError as error:
            if error.maybe_done:
                error.add_note(f"It may have been paid. Topping up again with key={key!r} pays only once.")
            raise

    async def panic(self, handle: JobHandle | str, reason: str) -> None:
        """End anyone's job, as the cluster's operator."""
        self._require("panic")
        await self._act(handle, lambda ref: self._session.backend.panic(ref, reason))

    async def jobs(self, /, *, limit: int | None = 100, offset: int = 0, **filters: Any) -> list[JobStatus]:
        """List the jobs that the cluster holds now, newest first. docs/python.md has the filters."""
        return await self._listing("jobs", limit, offset, filters)

    async def history(self, /, *, limit: int | None = 100, offset: int = 0, **filters: Any) -> list[JobStatus]:
        """Like `jobs`, but also those that ended long ago."""
        return await self._listing("history", limit, offset, filters)

    async def _listing(self, action: str, limit: int | None, offset: int, filters: dict[str, Any]) -> list[JobStatus]:
        self._require(action)
        session, wanted = self._session, JobFilter(**filters)
        if offset < 0 or (limit is not None and limit < 1):
            raise InvalidSpec("limit must be at least 1, and offset at least 0")
        for name in wanted.model_dump(exclude_none=True).keys() - COMMON_FILTERS - self._backend.capabilities.filters:
            raise self._backend.unsupported(f"the filter {name}")

        async def collect() -> list[JobStatus]:
            found = []
            async for status in session.backend.listing(wanted, history=action == "history"):
                if wanted.accepts(status):
                    found.append(status)
                    if limit is not None and len(found) >= offset + limit:
                        break
            return found[offset:]

        return await session.call(collect)

    async def capacity(self) -> Capacity:
        """Return what the cluster has, and what is free, by partition and GPU type."""
        self._require("capacity")
        return await self._session.call(self._session.backend.capacity)


def connect(url: str = registry.DEFAULT_URL, /, **settings: Any) -> Cluster:
    """Return the cluster at a URL. This checks the settings and touches no network; the first call does."""
    return Cluster(registry.settings_for(url, **settings))
