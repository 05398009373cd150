"""Machines that are rented by fixed size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gridjobs.model import Capacity, JobSpec, Pool, suggest
from gridjobs.model.errors import Rejected

# A name that matches no card keeps a job that asks for one away from cards of unknown type.
UNNAMED = "unnamed"


@dataclass(frozen=True)
class Flavor:
    """One size of machine. Among those that fit, a lower `rank` wins over a lower price."""

    id: str
    pool: Pool
    rank: int = 0


def choose(flavors: Sequence[Flavor], spec: JobSpec, platform: str, wanted: str | None = None) -> Flavor:
    """Return the cheapest, then smallest, flavour that holds the job; or check the one with the id `wanted`."""
    offered = [flavor for flavor in flavors if wanted in (None, flavor.id)]
    if wanted and flavors and not offered:
        raise Rejected(f"{platform} offers no flavour {wanted!r}; {suggest(wanted, {flavor.id for flavor in flavors})}")
    if why := Capacity(tuple(flavor.pool for flavor in offered)).misfit(spec):
        raise Rejected(f"No flavour can run this job: {platform} {why}")

    def cost(flavor: Flavor) -> tuple[float, ...]:
        pool = flavor.pool
        sizes = (pool.node_gpus or 0, pool.node_cpus or 0, pool.node_memory or 0)
        return (flavor.rank, pool.price_per_node_hour is None, pool.price_per_node_hour or 0, *sizes)

    return min((flavor for flavor in offered if flavor.pool.misfit(spec) is None), key=cost)
