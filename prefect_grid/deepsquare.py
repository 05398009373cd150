"""More credits for a job on DeepSquare."""

from __future__ import annotations

from decimal import Decimal

from prefect import task
from prefect.cache_policies import NO_CACHE

from gridjobs import Cluster, JobHandle
from gridjobs.engine import digest
from prefect_grid.runtime.calls import Call, awaiting, blocking
from prefect_grid.runtime.clusters import ClusterOrBlock
from prefect_grid.runtime.matching import Wish

__all__ = ["atop_up_job", "top_up_job"]


async def _top_up(
    call: Call, handle: JobHandle | str, credits: Decimal | int | str, on: ClusterOrBlock, key: str | None
) -> None:
    handle, root = JobHandle.parse(handle), call.caller.root_id
    async with Cluster((await call.cluster(on)).settings) as cluster:
        if key is None and root is not None:
            # A top-up is known by how many the flow has made for this job before it. The chain keeps the record.
            async with call.scope.holding(call.caller, Wish(name=digest(f"top up {handle.id}", 20))) as hold:
                key = f"prefect/{root}/{hold.document.contents.slot}"
        await cluster.top_up(handle, credits, key)
    call.caller.logger.info("Job %s has been topped up by %s credits", handle.id, credits)


@task(cache_policy=NO_CACHE)
def top_up_job(
    handle: JobHandle | str, credits: Decimal | int | str, on: ClusterOrBlock, key: str | None = None
) -> None:
    """Add credits to a job. A retry of the task or of its flow does not pay again, nor does the same `key`."""
    blocking(lambda call: _top_up(call, handle, credits, on, key))


@task(cache_policy=NO_CACHE)
async def atop_up_job(
    handle: JobHandle | str, credits: Decimal | int | str, on: ClusterOrBlock, key: str | None = None
) -> None:
    """`top_up_job` for async flows."""
    await awaiting(lambda call: _top_up(call, handle, credits, on, key))
