"""Free resources by partition and type of GPU. Slurm tells only each node's."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta

from gridjobs.backends.slurm.records import Node, Partition
from gridjobs.model import Capacity, Pool

_OUT_OF_USE = re.compile(
    "DOWN(?<!POWER_DOWN)(?<!POWERED_DOWN)(?<!POWERING_DOWN)|DRAIN|FAIL|NOT_RESP|MAINT|INVAL|FUTURE"
)
_GPU = re.compile(r"(?:^|,)gpu(?::([^:,]+?))??(?::no_consume)?:(\d+)(?=$|,)", re.ASCII)


def is_usable(node: Node) -> bool:
    return not _OUT_OF_USE.search(node.state)


def gpus_in(gres: str) -> Counter[str]:
    """Count the cards in `gpu:a100:4(S:0-1),shard:8` by type; those without one go under empty text."""
    cards: Counter[str] = Counter()
    for kind, count in _GPU.findall(re.sub(r":\(null\)|\([^)]*\)", "", gres)):
        cards[kind] += int(count)
    return cards


def capacity_of(partitions: Sequence[Partition], nodes: Sequence[Node]) -> Capacity:
    groups: dict[tuple[str, str | None], list[Node]] = {}
    for node in nodes:
        for name in node.partitions:
            for kind in gpus_in(node.gres) or [None]:
                groups.setdefault((name, kind), []).append(node)
    by_name = {partition.name: partition for partition in partitions}
    return Capacity(
        tuple(_pool(by_name[name], kind, group) for (name, kind), group in groups.items() if name in by_name)
    )


def _pool(partition: Partition, kind: str | None, nodes: Sequence[Node]) -> Pool:
    def cards(gres: str) -> int:
        return 0 if kind is None else gpus_in(gres)[kind]

    open_nodes = [node for node in nodes if partition.up and is_usable(node) and "RESERVED" not in node.state]
    return Pool(
        partition=partition.name,
        gpu_type=kind or None,
        default=partition.up if partition.default is None else partition.default,
        nodes=len(nodes),
        cpus=sum(node.cpus for node in nodes),
        memory=sum(node.memory for node in nodes) * 2**20,
        gpus=sum(cards(node.gres) for node in nodes),
        free_cpus=sum(max(node.cpus - node.used_cpus, 0) for node in open_nodes),
        free_memory=sum(max(node.memory - node.used_memory, 0) for node in open_nodes) * 2**20,
        free_gpus=sum(max(cards(node.gres) - cards(node.gres_used), 0) for node in open_nodes),
        node_cpus=max(node.cpus for node in nodes),
        node_memory=max(node.memory for node in nodes) * 2**20,
        node_gpus=max(cards(node.gres) for node in nodes),
        max_time=timedelta(seconds=partition.max_seconds) if partition.max_seconds else None,
    )
