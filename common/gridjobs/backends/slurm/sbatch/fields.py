"""Between a spec's fields and sbatch's options, in both directions.

The site's defaults lie under the header, that under the spec's `options`, and those under its fields. A field that
only repeats what the options say leaves them as they were written, so a script makes the same job as under sbatch.
"""

from __future__ import annotations

import functools
import logging
import math
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from gridjobs.backends.slurm.sbatch import values
from gridjobs.backends.slurm.sbatch.header import read_header
from gridjobs.backends.slurm.sbatch.options import MEMORY, Options, apply_mapping, overlay
from gridjobs.model import MAX_DURATION, JobSpec, Size
from gridjobs.model.errors import InvalidSpec

log = logging.getLogger(__name__)
_TEXTS = {"name": "job-name", "workdir": "chdir", "partition": "partition", "account": "account"}
_COUNTS = {"cpus": "cpus-per-task", "tasks": "ntasks", "nodes": "nodes"}
_GPUS = ("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task")
_GPU_GRES = re.compile(r"(?:gres[:/])?gpu(?::|$)")
_CARDS = re.compile(r"(?:([^:,]*[^:,0-9][^:,]*|[^:,]+(?=:))(?::|$))?([0-9]{1,6})?")
# Options that speak of a field, whether or not the field can say the same.
_SPEAK_OF = {
    "cpus": ("cpus-per-task", "cpus-per-gpu"),
    "tasks": ("ntasks", "ntasks-per-node", "ntasks-per-gpu"),
    "nodes": ("nodes",),
    "memory": MEMORY,
    "disk": ("tmp",),
    "time_limit": ("time",),
}


def lift(spec: JobSpec, defaults: Mapping[str, Any] | None = None, script: str | None = None) -> JobSpec:
    """Fill the spec's unset fields from its header and options. `script` is the text behind a `script_path`."""
    text = script or spec.script
    if text:
        _warn_once(read_header(text).warnings)
    components = _written(text, spec.options.get("slurm", {}), {})
    if components == [{}]:
        return spec
    given = spec.given()
    site = JobSpec(**(defaults or {})).given()
    said = _fields_of(components[0], {**_unless_spoken(site, components[0]), **_counts_of(components[0]), **given})
    if "array" in given:
        said.pop("array", None)
    if given.get("gpus") == 0:
        said.pop("gpu_type", None)
    if len(components) > 1:
        said = {name: value for name, value in said.items() if name in (*_TEXTS, "time_limit", "array")}
    lifted = {name: value for name, value in said.items() if name not in given}
    return spec.replace(**lifted) if lifted else spec


@functools.lru_cache(maxsize=64)
def _warn_once(warnings: tuple[str, ...]) -> None:
    for warning in warnings:
        log.warning("Job script: %s", warning)


def job_options(
    spec: JobSpec, options: Mapping[str, Any], defaults: Mapping[str, Any] | None = None, script: str | None = None
) -> list[Options]:
    """Return each component's options for a resolved spec, but for its array, name and work directory."""
    site = JobSpec(**defaults).given() if defaults else {}
    first, *others = _written(script or spec.script, options, site.get("options", {}).get("slurm", {}))
    given = spec.given()
    if others and spec.array:
        raise InvalidSpec("Invalid job spec: Slurm has no arrays of heterogeneous jobs")
    inherited = {name: value for name, value in site.items() if given.get(name) == value}
    fields = {name: value for name, value in given.items() if name not in inherited} | _unless_spoken(inherited, first)
    said = _fields_of(first, _counts_of(first) | fields)
    changed = {name: value for name, value in fields.items() if value != said.get(name)}
    if changed.keys() & {"gpus", "gpu_type"}:
        changed |= {name: value for name in ("gpus", "gpu_type") if (value := fields.get(name, said.get(name)))}
    first = _with_fields(first, changed, said | fields)
    first.pop("array", None)
    shared: Options = {"partition": changed["partition"]} if "partition" in changed else {}
    return [first, *(shared | component for component in others)]


def _written(script: str | None, options: Mapping[str, Any], site: Mapping[str, Any]) -> list[Options]:
    first, *others = read_header(script).components if script else ({},)
    under = {key: value for key, value in options.items() if key in site and site[key] == value}
    over = {key: value for key, value in options.items() if key not in under}
    return [apply_mapping(overlay(apply_mapping({}, under), first), over), *others]


def _unless_spoken(site: Mapping[str, Any], options: Options) -> dict[str, Any]:
    """Leave out the site's defaults for what the options settle, as with `--mem=0` or `--nodes=2-4`."""
    spoken = {name for name, speakers in _SPEAK_OF.items() if options.keys() & set(speakers)}
    if _gpu_requests(options):
        spoken |= {"gpus", "gpu_type"}
    return {name: value for name, value in site.items() if name not in spoken}


def _number(options: Options, name: str) -> int | None:
    number = values.exactly(options[name]) if name in options else None
    return number if number and number <= 1_000_000 else None


def _counts_of(options: Options) -> dict[str, int]:
    counts = {field: number for field, name in _COUNTS.items() if (number := _number(options, name))}
    if "tasks" in counts and "nodes" in counts:
        counts["nodes"] = min(counts["nodes"], counts["tasks"])
    return counts


class _Shape:
    """How many tasks there are, and how many of them share a node where that is certain."""

    def __init__(self, options: Options, fields: Mapping[str, Any]) -> None:
        nodes, per_node = fields.get("nodes"), _number(options, "ntasks-per-node")
        self.cpus: int = fields.get("cpus", 1)
        self.tasks: int = fields.get("tasks") or (nodes or 1) * (per_node or 1)
        self.per_node: int | None = per_node and min(per_node, self.tasks)
        if nodes == 1 or self.tasks in (1, nodes):
            self.per_node = -(-self.tasks // (nodes or 1))
        # An even spread is the best guess where Slurm is free to choose.
        self.likely_per_node: int = self.per_node or -(-self.tasks // (nodes or 1))


def _gpu_requests(options: Options) -> list[tuple[str, str]]:
    gres = [("gres", _GPU_GRES.sub("", item)) for item in _gres(options) if _GPU_GRES.match(item)]
    return gres + [(name, str(options[name])) for name in _GPUS if name in options]


def _gres(options: Options) -> list[str]:
    return [item for item in str(options.get("gres", "")).split(",") if item and item.lower() != "none"]


def _fields_of(options: Options, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the options say in a spec's terms, for a job with the counts in `fields`."""
    said: dict[str, Any] = {
        field: options[name] for field, name in _TEXTS.items() if str(options.get(name, "")).strip()
    }
    said |= _counts_of(options)
    shape = _Shape(options, fields)
    if "nodes" in said and "tasks" in fields:
        said["nodes"] = min(said["nodes"], fields["tasks"])
    if "tasks" not in said and "ntasks-per-node" in options and "nodes" in said and shape.tasks <= 1_000_000:
        said["tasks"] = fields.get("nodes", 1) * int(options["ntasks-per-node"])
    if said.get("tasks", math.inf) < fields.get("nodes", 1):
        del said["tasks"]
    if (minutes := _number(options, "time")) and timedelta(minutes=minutes) <= MAX_DURATION:
        said["time_limit"] = timedelta(minutes=minutes)
    if "array" in options:
        said["array"], said["max_parallel"] = values.split_array(str(options["array"]))
    requests = _gpu_requests(options)
    if len(requests) == 1 and (cards := _CARDS.fullmatch(requests[0][1])):
        sharers = {"gpus": shape.tasks, "gpus-per-task": 1}.get(requests[0][0], shape.likely_per_node)
        said["gpus"], said["gpu_type"] = -(-int(cards[2] or 1) // sharers), cards[1]
    for field, name, share in (
        ("memory", "mem", 1 / shape.likely_per_node),
        ("memory", "mem-per-cpu", shape.cpus),
        ("memory", "mem-per-gpu", said.get("gpus") or 0),
        ("disk", "tmp", 1 / shape.likely_per_node),
    ):
        said[field] = Size(math.ceil(values.mib(options.get(name, 0)) * share) * 2**20) or said.get(field)
    return {name: value for name, value in said.items() if value}


def _with_fields(options: Options, changed: Mapping[str, Any], fields: Mapping[str, Any]) -> Options:
    """Write the `changed` fields into the options, keeping to the way in which those asked for the same."""
    over: Options = {name: str(changed[field]) for field, name in _COUNTS.items() if field in changed}
    over |= {name: changed[name] for name in ("partition", "account") if name in changed}
    options = dict(options)
    if "cpus" in changed:
        options.pop("cpus-per-gpu", None)
    if "nodes" in changed and (_number(options, "ntasks") or math.inf) < changed["nodes"]:
        del options["ntasks"]
    if fields.get("tasks", 0) > fields.get("nodes", math.inf) * (_number(options, "ntasks-per-node") or math.inf):
        del options["ntasks-per-node"]
    shape = _Shape(options, fields)
    if "time_limit" in changed:
        over["time"] = str(math.ceil(changed["time_limit"] / timedelta(minutes=1)))
    if "disk" in changed:
        over["tmp"] = f"{changed['disk'].mib * shape.likely_per_node}M"
    if "memory" in changed:
        memory = changed["memory"].mib
        if "mem-per-gpu" in options and fields.get("gpus"):
            over["mem-per-gpu"] = f"{-(-memory // fields['gpus'])}M"
        elif "mem" in options or (shape.per_node and "mem-per-cpu" not in options):
            over["mem"] = f"{memory * shape.likely_per_node}M"
        else:
            over["mem-per-cpu"] = f"{-(-memory // shape.cpus)}M"
    if "gpus" in changed:
        options = _with_gpus(options, changed["gpus"], changed.get("gpu_type"), shape)
    return overlay(options, over)


def _with_gpus(options: Options, count: int, kind: str | None, shape: _Shape) -> Options:
    if kind and not re.fullmatch(r"[\w.+-]+", kind):
        raise InvalidSpec(f"Invalid job spec: gpu_type {kind!r} is not the name of one type of card, such as 'a100'")
    gres = [item for item in _gres(options) if not _GPU_GRES.match(item)]
    dropped = (*_GPUS, "gres", *(() if count else ("cpus-per-gpu", "mem-per-gpu", "ntasks-per-gpu", "gpu-bind")))
    kept = {name: value for name, value in options.items() if name not in dropped}
    prefix = f"{kind}:" if kind else ""
    # --gres works on every site, while --gpus-per-task needs the cons_tres plugin.
    if count and shape.per_node == 1 and "gpus-per-task" not in options:
        gres.append(f"gpu:{prefix}{count}")
    elif count:
        kept |= {"gpus-per-task": f"{prefix}{count}", "ntasks": str(shape.tasks)}
    if gres:
        kept["gres"] = ",".join(gres)
    return kept
