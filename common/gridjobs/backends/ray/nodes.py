"""A Ray cluster's machines: what they hold, and which of them a job may use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gridjobs.backend import Submission
from gridjobs.backends.ray.request import CARD_LABEL, CARD_RESOURCE, CARD_SHARE
from gridjobs.families.web.flavors import UNNAMED
from gridjobs.families.web.replies import Row, dig
from gridjobs.model import Capacity, Pool, same_card
from gridjobs.model.errors import Rejected

_RESOURCES = {"cpus": "CPU", "gpus": "GPU", "memory": "memory"}
_NODE_LABEL = "ray.io/node-id"


@dataclass(frozen=True)
class Node:
    id: str
    resources: Mapping[str, float]
    card: str | None

    @classmethod
    def read(cls, row: Row) -> Node:
        resources = row.get("resources_total") or {}
        cards = (name.removeprefix(CARD_RESOURCE) for name in resources if name.startswith(CARD_RESOURCE))
        return cls(row["node_id"], resources, next(cards, dig(row, "labels", CARD_LABEL)))


def _pool(nodes: Sequence[Node], usage: Mapping[str, Any]) -> Pool:
    figures: dict[str, Any] = {}
    for ours, theirs in _RESOURCES.items():
        totals = [node.resources.get(theirs, 0) for node in nodes]
        figures |= {ours: int(sum(totals)), f"node_{ours}": int(max(totals))}
        if all(node.id in usage for node in nodes):
            used = [(usage[node.id].get(theirs) or [0])[0] for node in nodes]
            figures[f"free_{ours}"] = sum(int(max(total - part, 0)) for total, part in zip(totals, used, strict=True))
    card = nodes[0].card or (UNNAMED if figures["gpus"] else None)
    return Pool(gpu_type=card, nodes=len(nodes), **figures)


def capacity_of(nodes: Sequence[Node], usage: Mapping[str, Any], *, autoscaling: bool) -> Capacity:
    """Return a pool for each kind of node. `usage` is Ray's `[used, total]` by node and resource."""
    kinds: dict[tuple[Any, ...], list[Node]] = {}
    for node in nodes:
        kinds.setdefault((node.card, node.resources.get("CPU"), node.resources.get("GPU")), []).append(node)
    pools = [_pool(kind, usage) for kind in kinds.values()]
    # The last pool stands for nodes that may yet be added, of which nothing is known.
    return Capacity((*pools, Pool()) if autoscaling else tuple(pools))


def fitted(request: Row, job: Submission, nodes: Sequence[Node], *, autoscaling: bool) -> Row:
    """Return the request with the cluster's own name for the card. Ray would let an impossible job wait."""
    spec = job.spec
    fitting = [node for node in nodes if _pool([node], {}).misfit(spec) is None]
    if not fitting:
        if autoscaling:
            return request
        raise Rejected(
            f"No node can run this job: the Ray cluster {capacity_of(nodes, {}, autoscaling=False).misfit(spec)}. "
            "If it adds nodes on demand, set autoscaling=true"
        )
    resources = dict(request.get("entrypoint_resources", {}))
    selector = dict(request.get("entrypoint_label_selector", {}))
    own_choice = bool(selector) or len(resources) > bool(spec.gpu_type)
    healthy = [node for node in fitting if node.id not in job.avoid_nodes]
    if spec.gpu_type:
        del resources[CARD_RESOURCE + spec.gpu_type]
        wanted, candidates = spec.gpu_type, healthy or fitting
        node = next((node for node in candidates if same_card(node.card or "", wanted)), candidates[0])
        if (name := f"{CARD_RESOURCE}{node.card}") in node.resources:
            resources[name] = CARD_SHARE
        else:
            selector[CARD_LABEL] = node.card
    if healthy and len(healthy) < len(fitting) and not own_choice:
        selector[_NODE_LABEL] = f"!in({','.join(node.id for node in fitting if node not in healthy)})"
    changed = {**request, "entrypoint_resources": resources, "entrypoint_label_selector": selector}
    return {name: value for name, value in changed.items() if value}
