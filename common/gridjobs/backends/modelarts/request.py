"""A spec as a ModelArts training job."""

from __future__ import annotations

from typing import Any, ClassVar

from pydantic import Field

from gridjobs.backend import Submission
from gridjobs.families.web.replies import Row
from gridjobs.families.web.shell import limit_seconds, one_line, volcano_ranks
from gridjobs.launch.script import Stage
from gridjobs.model import Checked, JobSpec, merge
from gridjobs.model.errors import InvalidSpec, Unsupported

# A dedicated pool has one kind of machine, and these flavours only count its cards.
_POOL_FLAVORS = {1: "xlarge", 2: "2xlarge", 4: "4xlarge", 8: "8xlarge", 16: "16xlarge"}


class ModelArtsOptions(Checked):
    """`metadata`, `algorithm` and `spec` are more of the native job, under what the spec's fields give."""

    error_title: ClassVar[str] = "Invalid options for modelarts"

    flavor_id: str | None = None
    metadata: dict[str, Any] = Field(default={})
    algorithm: dict[str, Any] = Field(default={})
    spec: dict[str, Any] = Field(default={})


def _in_pool(spec: JobSpec, flavor_id: str | None) -> Row:
    for name in ("cpus", "memory", "gpu_type", *(["gpus"] if flavor_id else [])):
        if getattr(spec, name):
            raise Unsupported(f"In a dedicated pool of ModelArts, the pool and the flavour decide {name}; leave it out")
    if spec.gpus and spec.gpus not in _POOL_FLAVORS:
        raise InvalidSpec(f"A dedicated pool of ModelArts gives 1, 2, 4, 8 or 16 cards on a node, not {spec.gpus}")
    by_cards = {"flavor_id": f"modelarts.pool.visual.{_POOL_FLAVORS[spec.gpus]}"} if spec.gpus else {}
    return {"pool_id": spec.partition, **by_cards}


def request_for(job: Submission, workspace: str | None) -> Row:
    """Outside a dedicated pool, `flavor_id` is left for `submit` to choose unless the options name it."""
    spec, options = job.spec, ModelArtsOptions(**job.options)
    for section, name, instead in (
        ("metadata", "name", "name"),
        ("metadata", "workspace_id", "the workspace setting"),
        ("algorithm", "command", "command"),
        ("spec", "resource", "flavor_id, nodes and partition"),
    ):
        if name in getattr(options, section):
            raise InvalidSpec(f"Invalid options for modelarts: gridjobs sets {section}.{name} itself; use {instead}")
    if not spec.image and not options.algorithm.get("engine"):
        raise InvalidSpec("A ModelArts job needs an image, as organization/name:tag in the region's SWR registry")
    limit = limit_seconds(spec)
    resource = {
        "node_count": spec.nodes or 1,
        **({"flavor_id": options.flavor_id} if options.flavor_id else {}),
        **(_in_pool(spec, options.flavor_id) if spec.partition else {}),
    }
    ours = {
        "metadata": {"name": job.name(length=64, strict=True), **({"workspace_id": workspace} if workspace else {})},
        "algorithm": {
            "command": one_line(job, Stage(variables=volcano_ranks(spec, "worker"), kill_after=limit)),
            **({"engine": {"image_url": spec.image}} if spec.image else {}),
        },
        "spec": {
            "resource": resource,
            # The platform counts whole hours and calls the end a cancellation, so it only backs up the script's limit.
            **({"auto_stop": {"time_unit": "HOURS", "duration": (limit + 900) // 3600 + 1}} if limit else {}),
        },
    }
    return {"kind": "job", **merge(options.model_dump(exclude={"flavor_id"}), ours)}
