"""From a spec to DeepSquare's job document, which the sbatch service stores."""

from __future__ import annotations

import json
import math
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, Field

from gridjobs.backend import Submission
from gridjobs.backends.deepsquare.abi import Resources
from gridjobs.launch.closing import opening_line
from gridjobs.launch.script import Stage, job_script
from gridjobs.model import JobSpec, Size, as_source, as_variables, validated
from gridjobs.model.errors import InvalidSpec

MAX_DOCUMENT_BYTES = 512 * 1024
# The provider sends all the steps as one SSH command, which Linux allows 131,072 bytes with the service's own lines.
MAX_COMMAND_BYTES = 120_000
DEFAULT_MEMORY_PER_CPU = 1024
_IMAGE = re.compile(r"[a-z0-9]+(?:[._/-]+[a-z0-9]+)*(?::\w[\w.-]{0,127})?", re.ASCII)
# The provider starts the script once for each task, with srun.
_STAGE = Stage(
    variables={
        "GRID_RANK": "${SLURM_PROCID:-0}",
        "GRID_NODE_RANK": "${SLURM_NODEID:-0}",
        "GRID_NODES": "${SLURM_NNODES:-1}",
        "GRID_HEAD_ADDR": "${SLURM_LAUNCH_NODE_IPADDR:-127.0.0.1}",
    }
)


class _Resources(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    tasks: int = Field(default=1, ge=1, le=1_000_000)
    cpusPerTask: int = Field(default=1, ge=1, le=1_000_000)
    memPerCpu: int = Field(default=DEFAULT_MEMORY_PER_CPU, ge=1, le=2**40)
    gpus: int = Field(default=0, ge=0, le=1_000_000)


class _Document(BaseModel):
    """The outline of a document. The service checks the inside of its steps, before anything is paid."""

    model_config = ConfigDict(extra="forbid", strict=True)

    resources: _Resources = _Resources()
    steps: list[dict[str, Any]] = []
    env: list[dict[str, Any]] = []
    enableLogging: bool = True
    input: dict[str, Any] | None = None
    output: dict[str, Any] | None = None
    inputMode: int | None = None
    continuousOutputSync: bool | None = None
    virtualNetworks: list[dict[str, Any]] | None = None


def _parse(text: str) -> Any:
    source = as_source(text, MAX_DOCUMENT_BYTES)
    try:
        return json.loads(source)
    except ValueError:
        pass
    try:
        return yaml.safe_load(source)
    except yaml.YAMLError as error:
        # The error's own text quotes the line, which may hold a password.
        mark = getattr(error, "problem_mark", None)
        raise ValueError(f"is neither YAML nor JSON{f'; see line {mark.line + 1}' if mark else ''}") from None


def read_document(given: object) -> _Document:
    """Read the option `job`: a mapping, or YAML or JSON text."""
    try:
        data = _parse(given) if isinstance(given, str) else {} if given is None else given
        if not isinstance(data, Mapping):
            raise ValueError("must be a mapping, or YAML or JSON text; for a file, pass its text and not its name")
        # Piece by piece, as YAML's aliases can make a short text stand for gigabytes.
        pieces, size = [], 0
        for piece in json.JSONEncoder(default=str, allow_nan=False).iterencode(data):
            pieces.append(piece)
            if (size := size + len(piece)) > MAX_DOCUMENT_BYTES:
                raise ValueError(f"is over the limit of {MAX_DOCUMENT_BYTES:,} bytes")
        plain = {name: value for name, value in json.loads("".join(pieces)).items() if value is not None}
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidSpec(f"The DeepSquare job document {error}") from None
    return validated(_Document, plain, "Invalid DeepSquare job document")


def lift(spec: JobSpec, given: object) -> JobSpec:
    """Return the spec with its unset resources taken from the document."""
    asked = read_document(given).resources
    named, tasks, cpus = asked.model_fields_set, spec.tasks or asked.tasks, spec.cpus or asked.cpusPerTask
    fields = {
        "tasks": tasks if "tasks" in named else None,
        "cpus": cpus if "cpusPerTask" in named else None,
        "memory": Size(cpus * asked.memPerCpu * 2**20) if "memPerCpu" in named else None,
        "gpus": asked.gpus // tasks if "gpus" in named and asked.gpus % tasks == 0 else None,
    }
    return spec.replace(**{name: value for name, value in fields.items() if getattr(spec, name) is None})


def resources_of(spec: JobSpec, given: object) -> Resources:
    asked = read_document(given).resources
    tasks, cpus = spec.tasks or asked.tasks, spec.cpus or asked.cpusPerTask
    return Resources(
        gpus=asked.gpus if spec.gpus is None else spec.gpus * tasks,
        memory_per_cpu=-(-spec.memory.mib // cpus) if spec.memory else asked.memPerCpu,
        cpus_per_task=cpus,
        tasks=tasks,
    )


def build(job: Submission, given: object, paid: Resources) -> dict[str, Any]:
    """Return the document to store: the user's own, or one step that runs the spec's program."""
    spec, document = job.spec, read_document(given).model_dump(exclude_none=True)
    if spec.has_program == bool(document["steps"]):
        raise InvalidSpec("Give either command, script or script_path, or a DeepSquare job document with steps")
    if spec.has_program:
        document["steps"] = [_own_step(job)]
    else:
        for name in spec.given().keys() & {"args", "setup", "image", "workdir", "time_limit"}:
            raise InvalidSpec(f"{name} does not apply to a job document with its own steps; set it in those steps")
        document["env"] = _variables(job, document["env"])
    _share_out(document["steps"], paid)
    _check_size(document)
    document["resources"] = {
        "tasks": paid.tasks,
        "cpusPerTask": paid.cpus_per_task,
        "memPerCpu": paid.memory_per_cpu,
        "gpus": paid.gpus,
    }
    return {name: value for name, value in document.items() if value != []}


def _check_size(document: dict[str, Any]) -> None:
    """The service quotes each command and variable, and a command in a container twice."""
    size = 0
    for item in _mappings([document["steps"], document["env"]]):
        text = shlex.quote(str(item.get("command", item.get("value", ""))))
        size += len((shlex.quote(text) if item.get("container") else text).encode())
    if size > MAX_COMMAND_BYTES:
        raise InvalidSpec(
            f"The job's scripts and variables come to {size:,} bytes once quoted, and DeepSquare's limit is "
            f"{MAX_COMMAND_BYTES:,}; put the rest into the image or the job's input"
        )


def _own_step(job: Submission) -> dict[str, Any]:
    spec = job.spec
    # The chain has no time limit: it knows only what the credits buy.
    limit = math.ceil(spec.time_limit.total_seconds()) if spec.time_limit else None
    # The chain has no room to say that a job has the seal, so its log does.
    opening = f"echo '{opening_line(job.token)}'"
    command = job_script(job.without_scratch(), replace(_STAGE, kill_after=limit, on_start=[opening]))
    container = {"container": _container(spec.image)} if spec.image else {}
    return {"name": "gridjobs", "run": {"command": command, **container}}


def _container(image: str) -> dict[str, str]:
    name = image.removeprefix("docker://")
    host, slash, rest = name.partition("/")
    has_host = bool(slash) and ("." in host or ":" in host or host == "localhost")
    if has_host and ":" in host:
        raise InvalidSpec(f"DeepSquare cannot pull {image!r}: it takes no registry with a port")
    if not _IMAGE.fullmatch(rest if has_host else name):
        raise InvalidSpec(f"DeepSquare cannot pull {image!r}: write [registry/]name[:tag], in lower case and no digest")
    if has_host and host != "docker.io":
        return {"registry": host, "image": rest}
    return {"image": rest if has_host else name}


def _variables(job: Submission, own: list[dict[str, Any]]) -> list[dict[str, str]]:
    if any(item.keys() != {"key", "value"} for item in own):
        raise InvalidSpec("Each item of the job document's env has a `key` and a `value`")
    try:
        values = as_variables({str(item["key"]): item["value"] for item in own})
    except ValueError as error:
        raise InvalidSpec(f"The job document's env: {error}") from None
    values |= {"GRID_ATTEMPT": str(job.attempt), **job.variables, **job.spec.env}
    if array := job.spec.array:
        index = array.indices[0]
        values |= {"GRID_ARRAY_INDEX": str(index), **(array.rows[index] if array.rows else {})}
    for name in values.keys() & {"PATH", "LD_LIBRARY_PATH"}:
        raise InvalidSpec(f"DeepSquare does not let a job document set {name}; export it in the step's command")
    return [{"key": name, "value": value} for name, value in values.items()]


def _mappings(value: object) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _mappings(item)


def _share_out(steps: list[dict[str, Any]], paid: Resources) -> None:
    """A step gets one task and no GPU unless it asks, while all are billed. A lone step is given all."""
    run = steps[0].get("run")
    if len(steps) == 1 and isinstance(run, dict) and isinstance(own := run.get("resources") or {}, dict):
        tasks = own.get("tasks", paid.tasks)
        if isinstance(tasks, int) and tasks > 0 and paid.gpus % tasks == 0:
            own = {"gpusPerTask": paid.gpus // tasks, **own}
        run["resources"] = {"tasks": tasks, **own}
    used = {name for item in _mappings(steps) for name, value in item.items() if value}
    if paid.gpus and not used & {"gpusPerTask", "use"}:
        raise InvalidSpec(f"The job pays for {paid.gpus} GPUs, but no step asks for any; set run.resources.gpusPerTask")
    if paid.tasks > 1 and not used & {"tasks", "parallel", "launch", "use"}:
        raise InvalidSpec(f"The job pays for {paid.tasks} tasks, but each step runs one; set run.resources.tasks")
