"""From a spec to a TES task. The spec's fields win over the options, and those over `options["task"]`."""

from __future__ import annotations

import base64
import math
import posixpath
from dataclasses import replace
from typing import Any

from gridjobs.backend import Submission
from gridjobs.backends.tes.api import Task
from gridjobs.backends.tes.document import Options
from gridjobs.launch.project import untar
from gridjobs.launch.script import Stage, job_script
from gridjobs.model import JobSpec
from gridjobs.model.errors import InvalidSpec

# Tasks outlive releases, so tests/golden/tes.json holds these fast.
KEY_TAG = "gridjobs_key"
SPEC_TAG = "gridjobs_spec"
OWNER_TAG = "gridjobs_owner"
ORIGIN_TAG = "gridjobs_origin"
GB = 2**30
_MAX_CONTENT_BYTES = 128 * 1024
# Funnel takes messages of 4 MiB.
_MAX_CODE_BYTES = 2 * 2**20
_SCRIPTS = "/gridjobs/scripts"
# Its name tells a script with the seal from an earlier release's `job`, also in a listing.
_SEALED = "sealed"
_WORK = "/gridjobs/work"
_DEADLINE = "/gridjobs/clock/deadline"


def render_task(job: Submission, owner: str) -> Task:
    spec, options = job.spec, Options(**job.options)
    task = options.document()
    if spec.has_program and task.get("executors"):
        raise InvalidSpec("Give the program either in the spec or as the executors of the option task, not in both")
    if spec.name:
        task["name"] = spec.name
    tags = {**task.get("tags", {}), **spec.labels, **({ORIGIN_TAG: job.origin} if job.origin else {})}
    task["tags"] = {**tags, KEY_TAG: job.token, SPEC_TAG: job.fingerprint, OWNER_TAG: owner}
    if resources := {**task.get("resources", {}), **_resources(spec, options)}:
        task["resources"] = resources
    _extend(task, "volumes", options.volumes)
    if spec.has_program:
        _add_program(task, job.without_scratch())
    else:
        _fit_executors(task, job)
    return task


def _extend(task: Task, name: str, items: list[Any]) -> None:
    if items:
        task[name] = [*task.get(name, ()), *items]


def _resources(spec: JobSpec, options: Options) -> dict[str, Any]:
    resources = {
        "cpu_cores": spec.cpus,
        "ram_gb": spec.memory and round(spec.memory / GB, 8),
        "disk_gb": spec.disk and round(spec.disk / GB, 8),
        "preemptible": spec.spot,
        "zones": [spec.partition] if spec.partition else options.zones or None,
        "backend_parameters": options.backend_parameters or None,
        # Without this a server drops what it does not know.
        "backend_parameters_strict": True if options.backend_parameters else None,
    }
    return {name: value for name, value in resources.items() if value is not None}


def _add_files(task: Task, spec: JobSpec, workdir: str | None) -> None:
    for side, files in (("inputs", spec.inputs), ("outputs", spec.outputs)):
        for inside, url in files.items():
            if "://" not in url:
                raise InvalidSpec(f"The TES server copies the {side}, so {url!r} must be a URL that it can reach")
            path = posixpath.normpath(posixpath.join(workdir or "", inside))
            if not path.startswith("/"):
                raise InvalidSpec(f"TES needs an absolute path for {inside!r}, or an absolute workdir")
            kind = "DIRECTORY" if url.endswith("/") or inside.endswith("/") else "FILE"
            _extend(task, side, [{"url": url, "path": path, "type": kind}])


def _add_script(task: Task, name: str, script: str) -> list[str]:
    """Return the command for a script. As an input it stays out of listings, and out of any server's quoting."""
    if (size := len(script.encode())) > _MAX_CONTENT_BYTES:
        raise InvalidSpec(
            f"The job's script takes {size:,} bytes, and TES servers need take only {_MAX_CONTENT_BYTES:,}; "
            "pass large data as inputs"
        )
    _extend(task, "inputs", [{"path": f"{_SCRIPTS}/{name}", "type": "FILE", "content": script}])
    return ["/bin/sh", f"{_SCRIPTS}/{name}"]


def _seconds(spec: JobSpec) -> int | None:
    return math.ceil(spec.time_limit.total_seconds()) if spec.time_limit else None


def _add_program(task: Task, job: Submission) -> None:
    spec = job.spec
    if not spec.image:
        raise InvalidSpec("TES runs containers, so the job needs an image; a connection's defaults can name one")
    if not spec.workdir and (job.shipment.code or not all(map(posixpath.isabs, (*spec.inputs, *spec.outputs)))):
        spec = spec.replace(workdir=_WORK)
        _extend(task, "volumes", [_WORK])
    _add_files(task, spec, spec.workdir)
    saved = posixpath.join(job.spec.workdir or "", job.variables.get("GRID_CHECKPOINT_DIR", "/"))
    if not saved.startswith("/"):
        raise InvalidSpec("A task's files go with it, so checkpoints need an absolute dir that the server mounts")
    # The server keeps the two streams apart, which would lose their order. That leaves stderr free for a copy of the
    # closing line, out of reach of the program's bytes: Funnel drops a stream's tail if it is not UTF-8.
    stage = Stage(header=["exec 7>&2 2>&1"], before=["exec 7>&-"], on_close=["grid_say >&7"], kill_after=_seconds(spec))
    if job.shipment.code:
        stage = replace(stage, unpack=f"{_add_code(task, job)} | {untar(job)}", code_here=not job.spec.workdir)
    script = job_script(replace(job, spec=spec), stage)
    task["executors"] = [{"image": spec.image, "command": _add_script(task, _SEALED, script)}]


def _add_code(task: Task, job: Submission) -> str:
    """Send the snapshot as inline inputs, and return the command that prints it."""
    if (size := len(job.shipment.archive)) > _MAX_CODE_BYTES:
        raise InvalidSpec(f"code takes {size:,} bytes once compressed, and on TES the limit is {_MAX_CODE_BYTES:,}")
    text = base64.b64encode(job.shipment.archive).decode()
    for number, start in enumerate(range(0, len(text), _MAX_CONTENT_BYTES)):
        content = text[start : start + _MAX_CONTENT_BYTES]
        _extend(task, "inputs", [{"path": f"{_SCRIPTS}/code.{number:02}", "type": "FILE", "content": content}])
    return 'cat "${0%/*}"/code.* | base64 -d'


def is_sealed(task: Task) -> bool:
    return any(f"{_SCRIPTS}/{_SEALED}" in (executor.get("command") or ()) for executor in task.get("executors") or ())


def _fit_executors(task: Task, job: Submission) -> None:
    """Give a document's executors what the spec adds. Its `image` is passed over: it may be the site's default."""
    spec = job.spec
    if not task.get("executors"):
        raise InvalidSpec("The job has nothing to run; give command, script or script_path, or executors in task")
    unmet = [name for name in ("args", "setup") if name in spec.given()]
    if unmet or job.warn_after is not None:
        what = unmet[0] if unmet else "checkpoints"
        raise InvalidSpec(f"The executors of the option task run as they are, so {what} cannot go with them")
    _add_files(task, spec, spec.workdir)
    variables = dict(spec.env)
    if spec.array:
        (index,) = spec.array.indices
        variables |= {**(spec.array.rows or {}).get(index, {}), "GRID_ARRAY_INDEX": str(index)}
    for number, executor in enumerate(task["executors"]):
        if variables:
            executor["env"] = {**executor.get("env", {}), **variables}
        if spec.workdir:
            executor.setdefault("workdir", spec.workdir)
        if seconds := _seconds(spec):
            executor["command"] = _add_script(task, str(number), _timed(job, executor["command"], seconds))
    if spec.time_limit:
        _extend(task, "volumes", [posixpath.dirname(_DEADLINE)])


def _timed(job: Submission, command: list[str], seconds: int) -> str:
    """Return a script that runs one executor's command until the deadline that the first of them set."""
    array = job.spec.array and list(job.spec.array.indices)
    # Funnel gives a command of one word to a shell.
    spec = JobSpec(command=command if len(command) > 1 else ["/bin/sh", "-c", *command], array=array)
    header = [
        f"[ -s {_DEADLINE} ] || echo $(($(date +%s) + {seconds})) >{_DEADLINE} || exit",
        f'grid_left=$(($(cat {_DEADLINE}) - $(date +%s))); [ "$grid_left" -gt 0 ] || grid_left=0',
    ]
    return job_script(replace(job, spec=spec), Stage(header=header, kill_after="$grid_left", closes=False))
