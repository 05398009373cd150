"""A spec as an Octopus training job, and Octopus's resource specs as flavours."""

from __future__ import annotations

import re
from typing import ClassVar

from gridjobs.backend import Submission
from gridjobs.families.web.flavors import Flavor
from gridjobs.families.web.replies import Row, number
from gridjobs.families.web.shell import limit_seconds, one_line, volcano_ranks
from gridjobs.launch.script import Stage
from gridjobs.model import Checked, Pool
from gridjobs.model.errors import InvalidSpec

_QUANTITY = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)(m|[kMGTP]|[KMGTP]i)?", re.ASCII)
# A site names its own resources; whatever is not one of these is taken for a card.
_NOT_A_CARD = re.compile(r"^(cpu|shm|rdma.*|hugepages.*)$|mem|storage", re.IGNORECASE)
_A_GPU = re.compile("gpu|nvidia", re.IGNORECASE)


class OctopusOptions(Checked):
    """Named as the API names them."""

    error_title: ClassVar[str] = "Invalid options for octopus"

    resourceSpecId: str | None = None
    imageId: str | None = None
    algorithmId: str | None = None
    algorithmVersion: str | None = None
    dataSetId: str | None = None
    dataSetVersion: str | None = None
    desc: str | None = None


def quantity(text: object) -> int | None:
    """Read a Kubernetes quantity, such as `500m` or `16Gi`, rounded down."""
    if not (match := _QUANTITY.fullmatch(str(text).strip())):
        return None
    amount, unit = float(match[1]), match[2]
    if not unit or unit == "m":
        return int(amount / (1000 if unit else 1))
    return int(amount * (1024 if unit.endswith("i") else 1000) ** ("KMGTP".index(unit[0].upper()) + 1))


def flavor_of(row: Row, resource_pool: str) -> Flavor:
    amounts = {name: quantity(text) for name, text in (row.get("resourceQuantity") or {}).items()}
    card = next((name for name, amount in amounts.items() if amount and not _NOT_A_CARD.search(name)), None)
    pool = Pool(
        partition=resource_pool,
        # The model is in the resource's name on some sites, and in the spec's on others.
        gpu_type=f"{card} ({row.get('name', '')})" if card else None,
        gpus=None if card else 0,
        node_gpus=amounts[card] if card else 0,
        node_cpus=amounts.get("cpu"),
        node_memory=amounts.get("memory"),
        # Protobuf's JSON leaves out a price of zero.
        price_per_node_hour=number(row.get("price", 0)),
    )
    # A program for GPUs does not run on other cards, so those come last.
    return Flavor(row["id"], pool, rank=1 if card and not _A_GPU.search(card) else 0)


def request_for(job: Submission) -> Row:
    """`resourcePool` and `resourceSpecId` are None where they are left for `submit` to choose."""
    spec, options = job.spec, OctopusOptions(**job.options)
    if bool(spec.image) == bool(options.imageId):
        raise InvalidSpec("An Octopus job needs exactly one of image and options={'octopus': {'imageId': ...}}")
    stage = Stage(variables=volcano_ranks(spec, "task0"), kill_after=limit_seconds(spec))
    nodes = spec.nodes or 1
    task = {
        "command": one_line(job, stage),
        "resourceSpecId": options.resourceSpecId,
        "taskNumber": nodes,
        "minFailedTaskCount": 1,
        "minSucceededTaskCount": nodes,
        # Otherwise Octopus starts a failed job again.
        "isMainRole": True,
    }
    return {
        "name": job.name(length=40, strict=True),
        "resourcePool": spec.partition,
        "isDistributed": nodes > 1,
        "config": [task],
        **({"imageUrl": spec.image} if spec.image else {}),
        **options.model_dump(exclude={"resourceSpecId"}, exclude_none=True),
    }
