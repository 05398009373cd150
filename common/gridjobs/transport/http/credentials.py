"""What is fetched once for all callers. A token or the like is also renewed when it is refused."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from gridjobs.model.errors import AuthError

C = TypeVar("C")
R = TypeVar("R")


class Once(Generic[C]):
    def __init__(self, fetch: Callable[[], Awaitable[C]]) -> None:
        self._fetch = fetch
        self._held: C | None = None
        self._fetching = asyncio.Lock()

    async def get(self, *, stale: C | None = None) -> C:
        async with self._fetching:
            if self._held is None or self._held is stale:
                self._held = None
                self._held = await self._fetch()
            return self._held


class Credentials(Once[C]):
    async def use(self, send: Callable[[C], Awaitable[R]]) -> R:
        """Send a request. If it is refused with credentials that have aged, send it once more with new ones."""
        is_fresh, held = self._held is None, await self.get()
        try:
            return await send(held)
        except AuthError:
            if is_fresh:
                self._held = None
                raise
            if (renewed := await self.get(stale=held)) == held:
                raise
        return await send(renewed)
