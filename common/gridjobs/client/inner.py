"""A cluster as the rest of gridjobs holds it. `Cluster` is the part of it that users see."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Self

from gridjobs.backend import Backend, Settings, Submission, registry
from gridjobs.client import arrays, masking, output, submitter
from gridjobs.client.packs import layout
from gridjobs.client.packs.reader import PackReader
from gridjobs.client.session import Session
from gridjobs.client.submitter import Order
from gridjobs.client.updates import Statuses
from gridjobs.concurrency import each
from gridjobs.model import JobHandle, JobRef, JobSpec, JobStatus
from gridjobs.model.errors import GridError, InvalidSettings, JobNotFound


class ClusterClient:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # Used only for what is pure. Each loop's session has its own, which does the I/O.
        self.backend: Backend[Any] = registry.create_backend(settings)
        self._sessions: dict[asyncio.AbstractEventLoop, Session] = {}

    def __gridjobs_client__(self) -> ClusterClient:
        return self

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        if session := self._sessions.pop(asyncio.get_running_loop(), None):
            await session.release()

    @property
    def session(self) -> Session:
        loop = asyncio.get_running_loop()
        if loop not in self._sessions:
            self._sessions = {other: session for other, session in self._sessions.items() if not other.is_closed()}
            self._sessions[loop] = Session.acquire(self.settings)
        return self._sessions[loop]

    def own(self, handle: JobHandle | str) -> JobHandle:
        handle = JobHandle.parse(handle)
        if handle.backend != self.settings.backend_name:
            raise InvalidSettings(f"Job {handle.id} runs on {handle.backend}, not on {self.settings.url}")
        return handle

    def render(self, spec: JobSpec, pack: layout.Layout | None = None) -> Any:
        requests = [self.backend.render(job) for job in self.drafts(spec, pack)]
        return requests[0] if len(requests) == 1 else requests

    def drafts(self, spec: JobSpec, pack: layout.Layout | None = None) -> list[Submission]:
        resolved = submitter.resolve(self.backend, spec)
        if not self.backend.capabilities.native_arrays:
            resolved = resolved.replace(max_parallel=None)
        return submitter.submissions(self.backend, Order(spec=spec, key="render", pack=pack), resolved, None)

    async def attach(self, native_id: str | int) -> JobHandle:
        session, text = self.session, str(native_id).strip()
        if not text or not text.isprintable():
            raise JobNotFound(f"{native_id!r} is not a job id")
        handle = session.backend.handle(await session.call(lambda: session.backend.attach(text)))
        await self.status(handle)
        return handle

    async def status(self, handle: JobHandle, patience: float | None = None) -> JobStatus:
        """Return the cluster's word on a job, without waiting for its results."""
        status = await self._by_pack(handle, patience)
        return await PackReader(self.session).status(status, patience) if layout.is_packed(handle) else status

    async def _by_pack(self, handle: JobHandle, patience: float | None = None) -> JobStatus:
        session = self.session

        async def ask() -> JobStatus:
            answers = await session.statuses.ask(handle.refs) if handle.refs else {}
            parts = []
            for ref in handle.refs:
                answer = answers.get(ref) or JobNotFound(f"{self.settings.url} knows no job {ref.id}")
                if isinstance(answer, GridError):
                    raise answer
                parts.append(answer)
            return arrays.combine(handle, parts)

        return await session.retrying(ask, patience=patience)

    def statuses(self, handle: JobHandle) -> Statuses:
        return Statuses(self.session, handle)

    async def batches(self, handle: JobHandle | str, follow: bool, element: int | None) -> AsyncGenerator[list[str]]:
        handle, session, position = self.own(handle), self.session, output.Position()
        if not self.backend.capabilities.output:
            raise self.backend.unsupported("output")
        status = await self._by_pack(handle)
        if element is not None and layout.locate(handle, element)[1] not in (status.elements or {}):
            raise JobNotFound(f"Job {handle.id} has no element {element}")
        if follow:
            batches = output.follow(session, handle, position, element)
        else:
            batches = output.read_now(session, status, position, element)
        mask = masking.mask_for(handle)
        async with contextlib.aclosing(batches):
            async for lines in batches:
                yield list(map(mask.over, lines)) if mask else lines

    async def act(
        self,
        handle: JobHandle | str,
        act: Callable[[JobRef], Awaitable[None]],
        *,
        repeatable: bool = True,
        patience: float | None = None,
    ) -> None:
        session = self.session
        refs = self.own(handle).refs
        # Last part first: the end of one part of a split array starts the next.
        await each(lambda ref: session.call(lambda: act(ref), repeatable=repeatable, patience=patience), refs[::-1])
        session.watcher.hurry()

    async def cancel(self, handle: JobHandle | str, patience: float | None = None) -> None:
        await self.act(handle, self.session.backend.cancel, patience=patience)
