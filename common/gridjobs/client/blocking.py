"""The one blocking facade: the async core, run on a thread of its own so that all callers share one poll."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from gridjobs.backend import registry
from gridjobs.client.cluster import Cluster, connect
from gridjobs.concurrency.tasks import spawn
from gridjobs.model.handle import JobHandle
from gridjobs.model.spec import JobSpec

P = ParamSpec("P")
T = TypeVar("T")
Interrupted = Callable[[BaseException], None]
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _loop() -> asyncio.AbstractEventLoop:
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
        self._loop = _loop()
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


def _blocking(
    method: Callable[Concatenate[Cluster, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[BlockingCluster, P], T]:
    @functools.wraps(method)
    def call(self: BlockingCluster, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return block_on(method(self._cluster, *args, **kwargs))

    return call


class BlockingCluster:
    """`Cluster` for code that is not async; get it from `gridjobs.connect_blocking`. Threads may share it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def __repr__(self) -> str:
        return f"<BlockingCluster {self._cluster._settings.url}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _blocking(Cluster.close)
    submit = _blocking(Cluster.submit)
    attach = _blocking(Cluster.attach)
    status = _blocking(Cluster.status)
    wait = _blocking(Cluster.wait)
    cancel = _blocking(Cluster.cancel)
    hold = _blocking(Cluster.hold)
    release = _blocking(Cluster.release)
    suspend = _blocking(Cluster.suspend)
    resume = _blocking(Cluster.resume)
    requeue = _blocking(Cluster.requeue)
    delete = _blocking(Cluster.delete)
    signal = _blocking(Cluster.signal)
    top_up = _blocking(Cluster.top_up)
    panic = _blocking(Cluster.panic)
    estimate = _blocking(Cluster.estimate)
    jobs = _blocking(Cluster.jobs)
    history = _blocking(Cluster.history)
    capacity = _blocking(Cluster.capacity)

    def render(self, spec: JobSpec) -> Any:
        """See `Cluster.render`."""
        return self._cluster.render(spec)

    def logs(self, handle: JobHandle | str, follow: bool = False, *, element: int | None = None) -> Iterator[str]:
        """See `Cluster.logs`."""
        for lines in _iterate(self._cluster._batches(handle, follow, element)):
            yield from lines


def _iterate(source: AsyncIterator[T]) -> Iterator[T]:
    async def step() -> list[T]:
        async for item in source:
            return [item]
        return []

    # If the reader stops early, the loop closes the generator once that is dropped.
    while items := block_on(step()):
        yield items[0]


def connect_blocking(url: str = registry.DEFAULT_URL, /, **settings: Any) -> BlockingCluster:
    """Like `connect`, with the same methods as plain calls."""
    return BlockingCluster(connect(url, **settings))
