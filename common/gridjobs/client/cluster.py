"""What a user holds: one cluster, to submit to, wait on, read from and cancel on."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import uuid
from collections.abc import AsyncIterator, Iterable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal, InvalidOperation
from signal import Signals
from typing import Any, Self

from gridjobs.backend import Control, Settings, Shipment, registry
from gridjobs.client import output, shipper, submitter, surveys
from gridjobs.client.chores import Readiness, chore_order
from gridjobs.client.inner import ClusterClient
from gridjobs.client.submitter import Order
from gridjobs.client.targets import settings_for
from gridjobs.concurrency import Backoff
from gridjobs.model import (
    COMMON_FILTERS,
    Capacity,
    Estimate,
    JobFilter,
    JobHandle,
    JobSpec,
    JobState,
    JobStatus,
    parse_seconds,
    token_of,
)
from gridjobs.model.errors import GridError, InvalidSpec, NoRoom
from gridjobs.model.filters import Page, by_our_clock
from gridjobs.model.near_misses import near_misses

log = logging.getLogger(__name__)
Until = JobState | str | Iterable[JobState | str] | None


class Cluster:
    """A connection to one cluster; get it from `gridjobs.connect`.

    Clusters with equal settings on one event loop share one client and one poll. Wherever a handle is taken, its
    text will do.
    """

    def __init__(self, settings: Settings) -> None:
        self._client = ClusterClient(settings)

    def __gridjobs_client__(self) -> ClusterClient:
        return self._client

    def __repr__(self) -> str:
        return f"<Cluster {self._client.settings.url}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Let go of the connection. Jobs are not touched, and a later call opens it again."""
        await self._client.close()

    def _require(self, action: str) -> None:
        if action not in self._client.backend.capabilities.actions:
            raise self._client.backend.unsupported(action)

    def render(self, spec: JobSpec) -> Any:
        """Return the native request for a spec, without secrets; a list where an array takes a job per element."""
        return self._client.render(spec)

    async def estimate(self, spec: JobSpec) -> list[Estimate]:
        """Return each provider's price for the job, or for one element of an array, cheapest first."""
        self._require("estimate")
        session, jobs = self._client.session, self._client.drafts(spec)
        return await session.call(lambda: session.backend.estimate(jobs[0])) if jobs else []

    async def submit(self, spec: JobSpec, key: str | None = None) -> JobHandle:
        """Start a job. The same key gives the same job; at the site's limit on jobs, this waits for room."""
        order = Order(spec=spec, key=uuid.uuid4().hex if key is None else submitter.check_key(key), new=key is None)
        if isinstance(spec, JobSpec):
            submitter.refuse_if_unattended(self._client.backend, spec)
            resolved = submitter.resolve(self._client.backend, spec)
            for warning in near_misses(resolved):
                log.warning("%s", warning)
            order = replace(order, shipment=await self._ship(resolved))
        waited = False

        async def attempt() -> JobHandle:
            nonlocal order, waited
            try:
                return await submitter.submit(self._client.session, order)
            except NoRoom as error:
                if not waited:
                    log.warning("Waiting for room: %s", error)
                order, waited = replace(order, new=order.new and not error.maybe_done), True
                raise

        try:
            return await Backoff(1.5, 30, 1.5).retry(attempt, when=lambda error: isinstance(error, NoRoom))
        except GridError as error:
            if error.maybe_done:
                error.add_note(f"The job may exist. Submitting again with key={order.key!r} finds it.")
            raise

    async def _ship(self, spec: JobSpec) -> Shipment:
        """Wait for the chores here, as no task does. Others may be waiting for them too, so they are left to end."""
        session, state = self._client.session, Readiness()
        if not shipper.is_needed(session, spec):
            return Shipment()
        steps = shipper.Shipper(session, spec, state, log.info)
        while not isinstance(step := await steps.next(), Shipment):
            (job, key), asked_at = chore_order(session, spec, state, step), datetime.now(UTC)
            status = await self.wait(await submitter.submit(session, Order(spec=job, key=key, any_spec=True)))
            state.heed(step, status, asked_at, await output.last_lines(session, status.handle, None, 20))
        return step

    async def attach(self, native_id: str | int) -> JobHandle:
        """Return the handle of a job that was started elsewhere."""
        return await self._client.attach(native_id)

    async def status(self, handle: JobHandle | str) -> JobStatus:
        """Return where a job stands now. Raises `JobNotFound` if the cluster does not know it."""
        return await output.with_results(self._client.session, await self._client.status(self._client.own(handle)))

    async def wait(
        self, handle: JobHandle | str, timeout: float | str | timedelta | None = None, until: Until = None
    ) -> JobStatus:
        """Return the status once the job has ended, in any way, or is in one of the states `until`.

        This only watches: `TimeoutError` after `timeout`, or a cancellation, leaves the job alone.
        """
        handle = self._client.own(handle)
        try:
            end = None if timeout is None else asyncio.get_running_loop().time() + parse_seconds(timeout)
            wanted = tuple(map(JobState, [until] if isinstance(until, str) else until or ()))
        except ValueError as error:
            raise InvalidSpec(f"Cannot wait: {error}") from None
        statuses = self._client.statuses(handle)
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
        return await output.with_results(self._client.session, status)

    async def logs(
        self, handle: JobHandle | str, follow: bool = False, *, element: int | None = None
    ) -> AsyncIterator[str]:
        """Yield the job's output line by line: what there is, or with `follow` all until the job ends."""
        async with contextlib.aclosing(self._client.batches(handle, follow, element)) as batches:
            async for lines in batches:
                for line in lines:
                    yield line

    async def cancel(self, handle: JobHandle | str) -> None:
        """Ask for the job to end, without waiting for that. It is no error if it has ended already."""
        await self._client.cancel(handle)

    async def _control(self, action: Control, handle: JobHandle | str) -> None:
        self._require(action)
        await self._client.act(
            handle, functools.partial(self._client.session.backend.control, action), repeatable=action != "requeue"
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
        await self._client.act(handle, lambda ref: self._client.session.backend.signal(ref, name), repeatable=False)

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
        if len(self._client.own(handle).refs) != 1:
            raise InvalidSpec("Top up the jobs of an array one by one; attach() gives the handle of each of its ids")
        key = uuid.uuid4().hex if key is None else submitter.check_key(key)
        try:
            await self._client.act(handle, lambda ref: self._client.session.backend.top_up(ref, credits, token_of(key)))
        except GridError as error:
            if error.maybe_done:
                error.add_note(f"It may have been paid. Topping up again with key={key!r} pays only once.")
            raise

    async def panic(self, handle: JobHandle | str, reason: str) -> None:
        """End anyone's job, as the cluster's operator."""
        self._require("panic")
        await self._client.act(handle, lambda ref: self._client.session.backend.panic(ref, reason))

    async def jobs(self, /, *, limit: int | None = 100, offset: int = 0, total: bool = False, **filters: Any) -> Page:
        """List the jobs that the cluster holds now, newest first. docs/reference/python.md has the filters."""
        return await self._listing("jobs", limit, offset, total or self._client.backend.lists_at_once, filters)

    async def history(
        self, /, *, limit: int | None = 100, offset: int = 0, total: bool = False, **filters: Any
    ) -> Page:
        """Like `jobs`, but also those that ended long ago."""
        return await self._listing("history", limit, offset, total, filters)

    async def _listing(self, action: str, limit: int | None, offset: int, total: bool, filters: dict[str, Any]) -> Page:
        self._require(action)
        session, wanted = self._client.session, JobFilter(**filters)
        if offset < 0 or (limit is not None and limit < 1):
            raise InvalidSpec("limit must be at least 1, and offset at least 0")
        for name in (
            wanted.model_dump(exclude_none=True).keys() - COMMON_FILTERS - self._client.backend.capabilities.filters
        ):
            raise self._client.backend.unsupported(f"the filter {name}")
        if relative := by_our_clock(filters):
            lead = timedelta(seconds=await session.call(session.backend.clock_lead))
            wanted = wanted.model_copy(update={name: getattr(wanted, name) + lead for name in relative})
        end = None if limit is None else offset + limit
        found = await surveys.listed(session, wanted, history=action == "history", most=None if total else end)
        page = Page(found[offset:end])
        page.total = len(found) if total or end is None or len(found) < end else None
        return page

    async def capacity(self) -> Capacity:
        """Return what the cluster has, and what is free, by partition and GPU type."""
        self._require("capacity")
        return await self._client.session.call(self._client.session.backend.capacity)


def connect(url: str = registry.DEFAULT_PROFILE, /, **settings: Any) -> Cluster:
    """Return the cluster at a URL, or of a profile. This checks the settings, and touches no network."""
    return Cluster(settings_for(url, **settings))
