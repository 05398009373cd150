"""`gridjobs capacity`: what a cluster has, and what of it is free."""

from __future__ import annotations

from collections.abc import Callable

from gridjobs.cli.clusters import Where
from gridjobs.cli.flags import Json
from gridjobs.cli.terminal import Terminal, new_table
from gridjobs.client.cluster import Cluster
from gridjobs.concurrency import each
from gridjobs.model import Capacity, Pool, format_seconds
from gridjobs.model.errors import GridError

_HEADERS = ("CLUSTER", "PARTITION", "NODES", "FREE CPUS", "FREE MEMORY", "FREE GPUS", "GPU TYPE", "MAX TIME")


def _gigabytes(size: int) -> str:
    return f"{size / 2**30:,.1f}".removesuffix(".0") + "G"


def _share(free: int | None, total: int | None, show: Callable[[int], str] = "{:,}".format) -> str:
    if not (free or total):
        return "-"
    return ("?" if free is None else show(free)) + ("" if total is None else f" of {show(total)}")


def _row(name: str, pool: Pool) -> tuple[str, ...]:
    return (
        name,
        pool.partition + " (default)" * pool.default if pool.partition else "-",
        "-" if pool.nodes is None else f"{pool.nodes:,}",
        _share(pool.free_cpus, pool.cpus),
        _share(pool.free_memory, pool.memory, _gigabytes),
        _share(pool.free_gpus, pool.gpus),
        pool.gpu_type or "-",
        format_seconds(pool.max_time.total_seconds()) if pool.max_time else "-",
    )


async def capacity(terminal: Terminal, where: Where, as_json: Json = False) -> int:
    """Show what is free, by partition and GPU type."""
    everything = where.all_settings()

    async def ask(name: str) -> Capacity | None:
        try:
            async with Cluster(everything[name]) as cluster:
                return await cluster.capacity()
        except GridError as error:
            if len(everything) == 1:
                raise
            terminal.error(f"{name}: {error}")
            return None

    answers = dict(zip(everything, await each(ask, list(everything)), strict=True))
    found = {name: answer for name, answer in answers.items() if answer is not None}
    if as_json:
        terminal.json([{"on": name, **answer.to_dict()} for name, answer in found.items()])
    else:
        terminal.table(new_table(_HEADERS, (_row(name, pool) for name in found for pool in found[name].pools)))
    return 0 if len(found) == len(answers) else 1
