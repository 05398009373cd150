"""The one blocking facade: the async core, run on the shared loop so that all callers share one poll."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from gridjobs.backend import registry
from gridjobs.client.cluster import Cluster, connect
from gridjobs.client.inner import ClusterClient
from gridjobs.client.targets import client_of, url_of
from gridjobs.concurrency import block_on
from gridjobs.model import JobHandle, JobSpec

P = ParamSpec("P")
T = TypeVar("T")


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

    def __gridjobs_client__(self) -> ClusterClient:
        return client_of(self._cluster)

    def __repr__(self) -> str:
        return f"<BlockingCluster {url_of(self)}>"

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
        for lines in _iterate(client_of(self).batches(handle, follow, element)):
            yield from lines


def _iterate(source: AsyncIterator[T]) -> Iterator[T]:
    async def step() -> list[T]:
        async for item in source:
            return [item]
        return []

    # If the reader stops early, the loop closes the generator once that is dropped.
    while items := block_on(step()):
        yield items[0]


def connect_blocking(url: str = registry.DEFAULT_PROFILE, /, **settings: Any) -> BlockingCluster:
    """Like `connect`, with the same methods as plain calls."""
    return BlockingCluster(connect(url, **settings))
