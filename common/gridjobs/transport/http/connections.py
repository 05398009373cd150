"""HTTP connections, each in an httpx client of its own.

One client's pool checks all its sockets at every step of every request, which takes a quarter of a busy client's CPU.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import httpx

CONNECTIONS = 8
# As long as httpx keeps an idle connection. slurmrestd has room for about a hundred, from all its users.
_IDLE_SECONDS = 5


class ConnectionPool:
    """Lends out up to `CONNECTIONS` clients, each for one request. `new_client` may block."""

    def __init__(self, new_client: Callable[[], httpx.AsyncClient]) -> None:
        self._new_client = new_client
        self._slots = asyncio.Semaphore(CONNECTIONS)
        self._opening = asyncio.Lock()
        self._busy: set[httpx.AsyncClient] = set()
        # With the time of its last use, the latest last.
        self._idle: dict[httpx.AsyncClient, float] = {}

    @contextlib.asynccontextmanager
    async def client(self) -> AsyncIterator[httpx.AsyncClient]:
        async with self._slots:
            client = await self._take()
            self._busy.add(client)
            try:
                yield client
            finally:
                self._busy.discard(client)
                if not client.is_closed:
                    self._idle[client] = time.monotonic()

    async def _take(self) -> httpx.AsyncClient:
        while len(self._idle) > 1 and time.monotonic() - self._idle[oldest := next(iter(self._idle))] > _IDLE_SECONDS:
            del self._idle[oldest]
            await oldest.aclose()
        if self._idle:
            return self._idle.popitem()[0]
        async with self._opening:
            return await asyncio.to_thread(self._new_client)

    async def aclose(self) -> None:
        clients, self._idle = [*self._busy, *self._idle], {}
        for client in clients:
            await client.aclose()
