"""The news on one handle, from the shared poll.

These are classes, not generators, as a process may hold tens of thousands and each generator's frames cost a kilobyte.
"""

from __future__ import annotations

import logging
from typing import NamedTuple, Self

from gridjobs.client import arrays
from gridjobs.client.packs.layout import is_packed
from gridjobs.client.packs.reader import PackFollower
from gridjobs.client.poll import Subscription
from gridjobs.client.session import Session
from gridjobs.model import JobHandle, JobStatus
from gridjobs.model.errors import GridError, JobNotFound, Unavailable

log = logging.getLogger(__name__)


class Update(NamedTuple):
    """The latest status, if there has been one, and what keeps us from a newer one."""

    status: JobStatus | None
    trouble: GridError | None


class _Feed(Subscription):
    __slots__ = ("_ended", "_handle", "_packs", "_session")

    def __init__(self, session: Session, handle: JobHandle, *, by_pack: bool = False) -> None:
        """With `by_pack`, the elements of a packed array's status are its packs, as the cluster has them."""
        super().__init__(session.watcher, handle.refs)
        self._session = session
        self._handle = handle
        self._ended = False
        self._packs = PackFollower(session, self.wake) if is_packed(handle) and not by_pack else None

    def __aiter__(self) -> Self:
        return self

    def close(self) -> None:
        super().close()
        if self._packs:
            self._packs.close()

    async def aclose(self) -> None:
        self.close()

    def _latest(self) -> Update:
        if refusal := next((job.refusal for job in self.jobs if job.refusal), None):
            raise refusal
        parts = [job.status for job in self.jobs if job.status is not None]
        status = arrays.combine(self._handle, parts) if len(parts) == len(self.jobs) else None
        trouble = next((job.trouble for job in self.jobs if job.trouble), None)
        if self._packs and status:
            self._packs.heed(status)
            status, trouble = self._packs.status, trouble or self._packs.trouble
        self._ended = status is not None and status.state.ended
        return Update(status, trouble)


class Updates(_Feed):
    """Gives an update at each change, ending with the job. A slow reader skips to the latest. Close it after use."""

    __slots__ = ()

    async def __anext__(self) -> Update:
        while not self._ended:
            while not self.take_news():
                await self.news()
            if any(update := self._latest()):
                return update
        raise StopAsyncIteration


class Statuses(_Feed):
    """Like `Updates`, but trouble is logged. It is raised only if the connection has never worked."""

    __slots__ = ("_said",)

    def __init__(self, session: Session, handle: JobHandle) -> None:
        super().__init__(session, handle)
        self._said: str | None = None

    async def __anext__(self) -> JobStatus:
        if self._ended:
            raise StopAsyncIteration
        while (status := self.take()) is None:
            await self.news()
        return status

    def take(self) -> JobStatus | None:
        """Return the latest status, unless nothing has changed since the last call."""
        if not self.take_news():
            return None
        status, trouble = self._latest()
        if trouble and not isinstance(trouble, Unavailable | JobNotFound) and not self._session.has_answered:
            raise trouble
        if trouble and str(trouble) != self._said:
            log.warning("Still waiting for job %s: %s", self._handle.id, trouble)
        self._said = str(trouble) if trouble else None
        return status
