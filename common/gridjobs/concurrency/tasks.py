"""Small asyncio tools that the core and the backends share."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_held: set[asyncio.Task[Any]] = set()


async def forever() -> None:
    await asyncio.Event().wait()


def _release(task: asyncio.Task[Any]) -> None:
    _held.discard(task)
    if not task.cancelled():
        task.exception()  # Whoever cared has awaited it; this only silences asyncio's warning.


def spawn(work: Coroutine[Any, Any, T], *, shared: bool = False) -> asyncio.Task[T]:
    """Start a task that outlives its caller.

    A `shared` task works for many callers, so it gets none's context: engines route log lines by that.
    """
    task = asyncio.create_task(work, context=contextvars.Context() if shared else None)
    _held.add(task)
    task.add_done_callback(_release)
    return task


async def finish(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` to its end even if the caller is cancelled meanwhile; the cancellation is passed on afterwards."""
    task = spawn(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise


async def first_of(*works: Coroutine[Any, Any, T], timeout: float | None = None) -> T | None:
    """Return what the first to end returns, or None after `timeout`.

    The rest are cancelled and awaited, even if the caller is cancelled meanwhile: one may be cancelling a job.
    """
    tasks = [spawn(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await finish(asyncio.wait(tasks))
    return next((task.result() for task in tasks if task in done), None)


async def each(work: Callable[[T], Awaitable[R]], items: Iterable[T], limit: int = 16) -> list[R]:
    """Map `work` over the items, `limit` at a time. After an error none is begun, and those begun are awaited.

    Work that is cancelled while the caller is not raises `RuntimeError`.
    """
    queue = list(enumerate(items))[::-1]
    count = len(queue)
    results: dict[int, R] = {}
    errors: list[BaseException] = []

    async def worker() -> None:
        while queue and not errors:
            position, item = queue.pop()
            try:
                results[position] = await work(item)
            except BaseException as error:
                errors.append(error)
                raise

    if count == 1:
        try:
            return [await work(queue[0][1])]
        except asyncio.CancelledError as error:
            if (caller := asyncio.current_task()) and caller.cancelling():
                raise
            errors.append(error)
    else:
        # With return_exceptions, a cancelled gather waits for every worker to wind down.
        await asyncio.gather(*(worker() for _ in range(min(limit, count))), return_exceptions=True)
    if errors and isinstance(errors[0], asyncio.CancelledError):
        # Passed on as it is, it would end the caller in silence, as if that had been asked for.
        raise RuntimeError("A part of the work was cancelled, and has no result") from errors[0]
    if errors:
        raise errors[0]
    return [results[position] for position in range(count)]


class Batcher(Generic[T, R]):
    """Serves all who ask at about the same time with one call.

    Each caller gets the whole answer of a call that began after it asked, so no answer is stale.
    """

    def __init__(self, call: Callable[[list[T]], Awaitable[R]], linger: float = 0.005, *, shared: bool = True) -> None:
        self._shared = shared
        self._call = call
        self._linger = linger
        self._items: list[T] = []
        self._next: asyncio.Task[R] | None = None
        self._turn = asyncio.Lock()

    async def ask(self, items: Iterable[T]) -> R:
        self._items.extend(items)
        if self._next is None:
            self._next = spawn(self._serve(), shared=self._shared)
        return await asyncio.shield(self._next)

    async def _serve(self) -> R:
        async with self._turn:
            await asyncio.sleep(self._linger)
            items, self._items, self._next = self._items, [], None
            return await self._call(items)
