"""Grid Engine's queues as pools."""

from __future__ import annotations

from datetime import timedelta
from xml.etree.ElementTree import Element

from gridjobs.backends.grid_engine.decode import seconds_in, size_in
from gridjobs.model import Capacity, Pool


def capacity_of(document: Element, gpu_resource: str) -> Capacity:
    """Of GPUs, qstat tells only how many are free."""
    queues: dict[str, list[dict[str, str]]] = {}
    for instance in document.iter("Queue-List"):
        has = {part.get("name", part.tag): part.text or "" for part in instance}
        queues.setdefault(has["name"].partition("@")[0], []).append(has)
    return Capacity(tuple(_pool(name, nodes, gpu_resource) for name, nodes in queues.items()))


def _pool(name: str, nodes: list[dict[str, str]], gpu_resource: str) -> Pool:
    usable = [node for node in nodes if not node.get("state")]
    slots, memory = [int(n["slots_total"]) for n in nodes], [size_in(n.get("mem_total", "")) for n in nodes]
    limits = [seconds_in(_as_clock(node.get("h_rt", ""))) for node in nodes]
    return Pool(
        partition=name,
        default=bool(usable),
        nodes=len(nodes),
        cpus=sum(slots),
        node_cpus=max(slots),
        free_cpus=sum(max(int(node["slots_total"]) - int(node["slots_used"]), 0) for node in usable),
        memory=sum(memory) or None,
        node_memory=max(memory) or None,
        free_memory=sum(size_in(node.get("mem_free", "")) for node in usable) if any(memory) else None,
        gpus=None if any(gpu_resource in node for node in nodes) else 0,
        free_gpus=sum(int(float(node.get(gpu_resource, 0))) for node in usable),
        max_time=timedelta(seconds=max(limits)) if all(limits) else None,
    )


def _as_clock(text: str) -> str:
    """qstat sets off the days of a long limit."""
    parts = text.split(":")
    return ":".join([str(int(parts[0]) * 24 + int(parts[1])), *parts[2:]]) if len(parts) == 4 else text
