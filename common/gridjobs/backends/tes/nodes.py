"""What the nodes of Funnel's own scheduler tell: the capacity, and why a task is still queued."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gridjobs.backends.tes.api import Task
from gridjobs.backends.tes.render import GB
from gridjobs.model import Capacity, Pool

Node = dict[str, Any]
# The name in a task, the name in a node, and the words for it.
_RESOURCES = (("cpu_cores", "cpus", "CPUs"), ("ram_gb", "ram_gb", "GB of memory"), ("disk_gb", "disk_gb", "GB of disk"))


def _has(node: Node, which: str, name: str) -> float:
    return float((node.get(which) or {}).get(name) or 0)


def _alive(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.get("state") == "ALIVE"]


def _pool(zone: str | None, nodes: Sequence[Node]) -> Pool:
    figures: dict[str, Any] = {}
    for ours, theirs, unit in (("cpus", "cpus", 1), ("memory", "ram_gb", GB)):
        sizes = [int(_has(node, "resources", theirs) * unit) for node in nodes]
        free = sum(int(_has(node, "available", theirs) * unit) for node in nodes)
        figures |= {ours: sum(sizes), f"node_{ours}": max(sizes), f"free_{ours}": free}
    return Pool(partition=zone, nodes=len(nodes), gpus=0, free_gpus=0, **figures)


def capacity_of(nodes: Sequence[Node]) -> Capacity:
    zones: dict[str | None, list[Node]] = {}
    for node in _alive(nodes):
        zones.setdefault(node.get("zone") or None, []).append(node)
    return Capacity(tuple(_pool(zone, members) for zone, members in zones.items()))


def why_queued(task: Task, nodes: Sequence[Node] | None) -> str:
    """Apply Funnel's own tests in turn. The words name nothing that changes while the obstacle stays."""
    if not nodes:
        return ""
    wanted = task.get("resources") or {}
    if not (left := _alive(nodes)):
        return "no node is alive"
    if not (left := [node for node in left if wanted.get("preemptible") or not node.get("preemptible")]):
        return "fits no node: all are preemptible, and the job does not allow spot"
    zones = wanted.get("zones")
    if not (left := [node for node in left if not zones or not node.get("zone") or node["zone"] in zones]):
        return f"fits no node: none is in the zone {' or '.join(zones or ())}"
    needs = [(theirs, float(wanted.get(ours) or 0), words) for ours, theirs, words in _RESOURCES]
    for name, need, words in needs:
        most = max(_has(node, "resources", name) for node in left)
        if not (left := [node for node in left if _has(node, "resources", name) >= need]):
            return f"fits no node: it needs {need:g} {words}, and the largest that suits it otherwise has {most:g}"
    for name, need, words in needs:
        if not (left := [node for node in left if 0 < _has(node, "available", name) >= need]):
            return f"waiting for a node with {f'{need:g}' if need else 'some'} {words} free"
    return ""
