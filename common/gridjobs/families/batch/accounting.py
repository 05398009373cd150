"""The accounting database, which a site need not have."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Collection

from gridjobs.families.batch.records import Record
from gridjobs.families.batch.scheduler import AnyScheduler, NoAccounting, Search


class Accounting:
    """Where there is no database it knows no job. One that is down raises, as it may know the job."""

    def __init__(self, scheduler: AnyScheduler, *, wanted: bool) -> None:
        self._scheduler = scheduler
        self._absent_until = 0.0 if wanted else float("inf")

    @property
    def exists(self) -> bool:
        return time.monotonic() >= self._absent_until

    async def records(self, ids: Collection[str], cluster: str) -> list[Record]:
        return await self._ask(lambda: self._scheduler.ended(ids, cluster))

    async def search(self, search: Search) -> list[Record]:
        return await self._ask(lambda: self._scheduler.history(search))

    async def _ask(self, call: Callable[[], Awaitable[list[Record]]]) -> list[Record]:
        try:
            return await call() if self.exists else []
        except NoAccounting:
            self._absent_until = time.monotonic() + self._scheduler.no_history_seconds
            return []
