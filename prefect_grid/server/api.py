"""Calls to the Prefect API that ride out its outages, and one poll for the states of flow runs."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from typing import Self, TypeVar
from uuid import UUID

import httpx
from prefect.client.orchestration import PrefectClient, get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.client.schemas.objects import FlowRun

from gridjobs.engine.running import Backoff, Batcher

T = TypeVar("T")
PAGE = 200
STATE_SECONDS = 3.0
# What can be done without is given this long, so that it holds up no job.
BRIEFLY = 5.0
_PATIENCE = 3600.0
# Fewer than the client has connections, so that no call times out waiting for one.
_AT_ONCE = 6


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code >= 500 or error.response.status_code in (408, 429)
    return isinstance(error, httpx.TransportError)


class Server:
    """Open for as long as anyone is inside `async with`. Use it on one event loop."""

    def __init__(self, patience: float = _PATIENCE) -> None:
        self._patience = patience
        self._client: PrefectClient | None = None
        self._users = 0
        self._opening = asyncio.Lock()
        self._room = asyncio.Semaphore(_AT_ONCE)
        # Held for calls that only show things, so that those never crowd out the records.
        self.leisure = asyncio.Semaphore(_AT_ONCE // 2)
        self._runs: Batcher[UUID, dict[UUID, FlowRun]] = Batcher(self._read_runs, linger=0.1, shared=False)

    async def __aenter__(self) -> Self:
        self._users += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        self._users -= 1
        if not self._users and (client := self._client):
            self._client = None
            await client.__aexit__(None, None, None)

    @property
    def is_busy(self) -> bool:
        return self._room.locked()

    async def _open(self) -> PrefectClient:
        async with self._opening:
            if self._client is None:
                # With settings of its own, this is never the caller's client, which belongs to another loop.
                self._client = await get_client(httpx_settings={}).__aenter__()
            return self._client

    async def call(
        self,
        call: Callable[[PrefectClient], Awaitable[T]],
        patience: float | None = None,
        hurry: asyncio.Event | None = None,
        *,
        first: bool = False,
    ) -> T:
        """Make a call that is safe to repeat. Once `hurry` is set, an outage is waited out only briefly.

        With `first` it goes ahead of the calls that are waiting their turn.
        """

        async def attempt() -> T:
            async with self, contextlib.nullcontext() if first else self._room:
                return await call(await self._open())

        def give_up(failures: int, pause: float) -> bool:
            longest = self._patience if patience is None else patience
            return time.monotonic() - began >= (BRIEFLY if hurry and hurry.is_set() else longest)

        began = time.monotonic()
        return await Backoff(0.25, 5, jitter=1).retry(attempt, when=_is_outage, give_up=give_up)

    async def pages(self, read: Callable[[PrefectClient, int], Awaitable[list[T]]]) -> list[T]:
        """Return all that `read` gives from one offset after another."""
        found: list[T] = []
        while page := await self.call(lambda client: read(client, len(found))):
            found.extend(page)
        return found

    async def _read_runs(self, ids: list[UUID]) -> dict[UUID, FlowRun]:
        wanted, found = list(set(ids)), list[FlowRun]()

        def read(client: PrefectClient) -> Awaitable[list[FlowRun]]:
            return client.read_flow_runs(flow_run_filter=FlowRunFilter(id=FlowRunFilterId(any_=wanted[-PAGE:])))

        while wanted:
            found += await self.call(read, BRIEFLY, first=True)
            del wanted[-PAGE:]
        return {run.id: run for run in found}

    async def runs(self, ids: Collection[UUID]) -> list[FlowRun | None]:
        """Return flow runs as they are now, with None for a deleted one. All who ask together make one call."""
        found = await self._runs.ask(ids) if ids else {}
        return [found.get(run_id) for run_id in ids]

    async def following(self, ids: Collection[UUID]) -> AsyncGenerator[list[FlowRun | None]]:
        """Yield flow runs every few seconds, and nothing during an outage."""
        while True:
            # On the same beat for everyone, so that their calls are made as one.
            await asyncio.sleep(STATE_SECONDS - time.monotonic() % STATE_SECONDS)
            runs = None
            with contextlib.suppress(httpx.HTTPError):
                runs = await self.runs(ids)
            if runs is not None:
                yield runs
