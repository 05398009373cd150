"""The translation of a job into a submit description, and a script in a file beside its claim."""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gridjobs.backend import Submission
from gridjobs.backends.htcondor.decode import HELD, IDLE, RUNNING, WANTED_HOLDS
from gridjobs.backends.htcondor.settings import HTCondorSettings
from gridjobs.families.batch import request
from gridjobs.families.batch.draft import Draft
from gridjobs.families.batch.records import FROM_ZERO
from gridjobs.families.batch.stage import Ids
from gridjobs.launch.script import quote_path
from gridjobs.model import digest
from gridjobs.model.errors import InvalidSpec

# Sites limit the jobs of one submit, so a larger array enters the queue bit by bit.
_MOST_AT_ONCE = 2000
_OURS = {
    **dict.fromkeys(("executable", "arguments", "shell"), "command"),
    **dict.fromkeys(("output", "error", "initialdir", "initial_dir", "remote_initialdir"), "workdir"),
    **dict.fromkeys(("should_transfer_files", "transfer_executable", "transfer_input_files"), "inputs"),
    **dict.fromkeys(("when_to_transfer_output", "transfer_output_files"), "outputs"),
    **dict.fromkeys(("container_image", "docker_image"), "image"),
    **dict.fromkeys(("max_materialize", "max_idle"), "max_parallel"),
    "queue": "array",
    "batch_name": "name",
    "getenv": "env",
    "universe": "image and tasks",
    "success_exit_code": "command, whose exit code 0 alone is a success",
}
_FIELD_OF = {"request_cpus": "cpus", "request_memory": "memory", "request_disk": "disk", "request_gpus": "gpus"}
_FIELD_OF |= {"accounting_group": "account", "require_gpus": "gpu_type"}
_POSITION = re.compile(r"\$\w*\([^)]*?\b(Process|ProcId|Step|Row|ItemIndex)\b", re.IGNORECASE)
_RUN_AGAIN = ("max_retries", "retry_until", "on_exit_remove", "periodic_release", "retry_request_memory")


@dataclass(frozen=True, kw_only=True)
class Request(request.Request):
    """`native` are the user's own lines within the `description`."""

    description: str
    native: frozenset[str]


def _native(options: Mapping[str, Any], *, is_array: bool) -> dict[str, str]:
    lines = {}
    for name, value in options.items():
        if (name.lower(), str(value).lower()) == ("universe", "vanilla"):
            continue
        if is_array and name.lower() != "log" and (found := _POSITION.search(str(value))):
            raise InvalidSpec(
                f"Invalid options for htcondor: {name} uses {found[1]}, which counts from 0 again when only some "
                "elements run; let the program read $GRID_ARRAY_INDEX or its row"
            )
        if not re.fullmatch(r"\+?[A-Za-z_][\w.]*", name, re.ASCII):
            raise InvalidSpec(f"Invalid options for htcondor: {name!r} is not the name of a submit command")
        if name.lower() in _OURS:
            raise InvalidSpec(f"Invalid options for htcondor: {name} cannot be given; see {_OURS[name.lower()]}")
        if isinstance(value, dict | list) or re.search(r"[\n\r]|\\\s*$", str(value)):
            raise InvalidSpec(f"Invalid options for htcondor: the value of {name} must be one line of text")
        if value is not None:
            lines[name if name[0] == "+" or "." in name else name.lower()] = str(value)
    return lines


def _resources(draft: Draft, native: Mapping[str, str]) -> dict[str, str]:
    spec, ranks = draft.spec, draft.spec.ranks
    for name in ("account", "gpu_type"):
        if not re.fullmatch(r"[\w. -]*", getattr(spec, name) or "", re.ASCII):
            raise InvalidSpec(f"Invalid job spec: for HTCondor, {name} can hold only letters, digits, spaces and ._-")
    asked = {
        "request_cpus": (spec.cpus or ranks > 1) * ranks,
        "request_memory": spec.memory and f"{spec.memory.mib * ranks}M",
        "request_disk": spec.disk and f"{spec.disk.mib * ranks}M",
        "request_gpus": (spec.gpus or 0) * ranks,
        "require_gpus": spec.gpu_type and f'regexp("(?<![a-z0-9]){spec.gpu_type}(?![a-z0-9])", DeviceName, "i")',
        "+GridTimeLimit": spec.time_limit and math.ceil(spec.time_limit.total_seconds()),
        "accounting_group": spec.account,
    }
    gives_way = [name for name in native if name in _FIELD_OF and draft.is_sites(_FIELD_OF[name])]
    return {name: str(value) for name, value in asked.items() if value and name not in gives_way}


def _policy(job: Submission, native: Mapping[str, str]) -> dict[str, str]:
    """The job takes itself out of the queue when it is held for good, so nobody has to be watching."""
    parked = " && ".join([f"JobStatus == {HELD}", *(f"HoldReasonCode =!= {code}" for code in WANTED_HOLDS)])
    if release := native.get("periodic_release"):
        parked += f" && ({release}) =!= true"
    removals, lines = [native.get("periodic_remove"), parked], {}
    # An element that is not yet in the queue cannot be held, but it inherits this from its array.
    demands = [native.get("requirements"), "MY.GridHeld =!= true"]
    if job.spec.time_limit:
        # allowed_execute_duration is never enforced on a job that starts within the second in which it is placed.
        removals.append(f"JobStatus == {RUNNING} && time() - JobCurrentStartDate > GridTimeLimit")
    if job.pack:
        for name in (name for name in _RUN_AGAIN if name in native):
            raise InvalidSpec(f"{name} would run a pack's finished elements again; use the option resubmit")
        removals.append(f"JobStatus == {IDLE} && NumJobStarts > 0")
        demands.append("NumJobStarts == 0")
    lines["requirements"] = " && ".join(f"({demand})" for demand in demands if demand)
    if job.avoid_nodes and "rank" not in native:
        lines["rank"] = f'!stringListIMember(Machine, "{",".join(job.avoid_nodes)}")'
    return lines | {"periodic_remove": " || ".join(f"({removal})" for removal in removals if removal)}


def translate(job: Submission, settings: HTCondorSettings, site: request.Site) -> Request:
    draft, native = Draft(job, settings, site), _native(job.options, is_array=job.spec.array is not None)
    count = len(job.spec.array.indices) if job.spec.array else 0
    stage = replace(
        draft.stage(Ids("$grid_cluster", "$grid_task", "$$"), by_position=True, notes_its_end=False),
        # HTCondor sends TERM to the script alone.
        header=[f"grid_cluster=$1; grid_task={'$2' * bool(count)}; exec 2>&1; cd {quote_path(draft.workdir)}"],
        forward=["TERM"],
        ends_by="TERM",
    )
    log = "condor-{id}_{index}.out" if count else "condor-{id}.out"
    own_log = log.format(id="${grid_cluster}", index="${grid_task}")
    fields = draft.fields(stage, own_log, out=log, index=FROM_ZERO * bool(count))
    # Twins may differ in their scripts, and neither may change the other's.
    path = posixpath.join(draft.key_folder, f"{digest(fields['script'], 12)}.sh")
    fields["files"][path] = fields["script"]
    quoted = path.replace("'", "''").replace('"', '""')
    lines = {
        **native,
        **_resources(draft, native),
        **_policy(job, native),
        "executable": "/bin/sh",
        "arguments": f"\"'{quoted}' $(Cluster) $(Process)\"",
        "transfer_executable": "false",
        "should_transfer_files": "NO",
        "batch_name": draft.name,
        "initialdir": draft.workdir,
        **dict.fromkeys(("output", "error"), log.format(id="$(Cluster)", index="$(Process)")),
        **({"+GridArray": "true"} if count else {}),
        **({"+GridOrigin": f'"{job.origin}"'} if job.origin else {}),
    }
    if (at_once := min(job.spec.max_parallel or count, _MOST_AT_ONCE)) < count:
        lines["max_materialize"] = str(at_once)
    description = "".join(f"{name} = {value}\n" for name, value in lines.items()) + f"queue {count or 1}\n"
    return Request(**fields, description=description, native=frozenset(native))
