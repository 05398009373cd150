"""A cluster's nodes as pools, one for each kind of card."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from gridjobs.backends.kubernetes.marks import Object, condition
from gridjobs.backends.kubernetes.settings import PodOptions
from gridjobs.model import Capacity, Pool

_QUANTITY = re.compile(r"([\d.]+(?:[eE][+-]?\d+)?)([numkKMGTPE]?)(i?)", re.ASCII)
_POWERS = {"n": -3, "u": -2, "m": -1, "": 0, "k": 1, "K": 1, "M": 2, "G": 3, "T": 4, "P": 5, "E": 6}


def quantity(text: str) -> Decimal:
    """Read an amount as the server writes it, such as `500m` or `16Gi`."""
    found = _QUANTITY.fullmatch(text)
    return Decimal(found[1]) * Decimal(1024 if found[3] else 1000) ** _POWERS[found[2]] if found else Decimal()


def capacity_of(nodes: Sequence[Object], pods: Sequence[Object] | None, options: PodOptions) -> Capacity:
    """Without the `pods` of all namespaces, what is free is unknown."""
    taken: Counter[tuple[str, str]] = Counter()
    for pod in pods or ():
        for container in pod["spec"]["containers"]:
            for name, amount in container.get("resources", {}).get("requests", {}).items():
                taken[pod["spec"].get("nodeName", ""), name] += int(quantity(amount) * 1000)
    by_card: dict[str | None, list[Object]] = {}
    for node in nodes:
        if condition(node, "Ready") and not node["spec"].get("unschedulable"):
            by_card.setdefault(node["metadata"].get("labels", {}).get(options.gpu_type_label), []).append(node)
    pools = []
    for card, own in by_card.items():
        amounts: dict[str, Any] = {}
        for field, name in (("cpus", "cpu"), ("memory", "memory"), ("gpus", options.gpu_resource)):
            has = {n["metadata"]["name"]: int(quantity(n["status"]["allocatable"].get(name, "0")) * 1000) for n in own}
            free = sum(max(amount - taken[node, name], 0) // 1000 for node, amount in has.items())
            amounts |= {field: sum(has.values()) // 1000, f"node_{field}": max(has.values()) // 1000}
            amounts[f"free_{field}"] = None if pods is None else free
        pools.append(Pool(gpu_type=card, nodes=len(own), **amounts))
    return Capacity(tuple(pools))
