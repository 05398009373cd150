"""The process's shared event loop, on a thread of its own, for callers that block or have a loop of their own."""

from __future__ import annotations

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from gridjobs.concurrency.tasks import spawn

T = TypeVar("T")
Interrupted = Callable[[BaseException], None]
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def shared_loop() -> asyncio.AbstractEventLoop:
    # By process id, as a forked child inherits the loop but not its thread.
    pid = os.getpid()
    if pid not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(pid, loop) is loop:
            threading.Thread(target=loop.run_forever, name="gridjobs", daemon=True).start()
        else:
            loop.close()
    return _loops[pid]


class _Errand(Generic[T]):
    """A coroutine that runs on the shared loop, in the context of the caller, who waits for `ended`."""

    def __init__(self, work: Coroutine[Any, Any, T], interrupted: Interrupted | None) -> None:
        self.ended: concurrent.futures.Future[asyncio.Task[T]] = concurrent.futures.Future()
        self._interrupted = interrupted
        self._loop = shared_loop()
        self._loop.call_soon_threadsafe(self._start, work)

    def _start(self, work: Coroutine[Any, Any, T]) -> None:
        self._task = spawn(work)
        self._task.add_done_callback(self.ended.set_result)

    def cancel(self, cause: BaseException) -> None:
        if self._interrupted:
            self._interrupted(cause)
        self._loop.call_soon_threadsafe(lambda: self._task.cancel())

    def wait(self) -> None:
        # In slices, as an exception that another thread raises in this one is seen only between them.
        while not concurrent.futures.wait([self.ended], timeout=0.5).done:
            pass


def block_on(work: Coroutine[Any, Any, T], *, interrupted: Interrupted | None = None) -> T:
    """Run a coroutine on the shared loop and return its result.

    An exception in the waiting thread, such as Ctrl-C, is shown to `interrupted`, cancels the work, and is raised
    once that has cleaned up.
    """
    errand = _Errand(work, interrupted)
    try:
        errand.wait()
    except BaseException as cause:
        errand.cancel(cause)
        errand.wait()
        raise
    return errand.ended.result().result()


async def on_shared_loop(work: Coroutine[Any, Any, T], *, interrupted: Interrupted | None = None) -> T:
    """`block_on` for callers that each have a loop of their own, and would otherwise each have their own poll."""
    errand = _Errand(work, interrupted)
    ended = asyncio.wrap_future(errand.ended)
    try:
        await asyncio.wait([ended])
    except BaseException as cause:
        errand.cancel(cause)
        await asyncio.wait([ended])
        raise
    return ended.result().result()
