"""From a spec to Google's `Job`, as JSON. The spec's fields win over the options, and those over `options["job"]`."""

from __future__ import annotations

import json
import math
import posixpath
from collections.abc import Iterable
from dataclasses import replace
from datetime import timedelta
from shlex import quote
from typing import Any
from urllib.parse import quote as quote_url

from gridjobs.backend import Submission
from gridjobs.backends.google_batch import files, names
from gridjobs.backends.google_batch.machines import allocation_policy
from gridjobs.backends.google_batch.options import SECRET_VERSION, Options
from gridjobs.launch.script import Stage, job_script
from gridjobs.model import MAX_VALUE_BYTES, JobSpec, Size, format_indices, merge
from gridjobs.model.errors import InvalidSpec

MAX_TASKS = 100_000
_MAX_PARALLEL = 5_000
_MAX_JOB_BYTES = 1_000_000
_MAX_LABELS = 61
_MAX_MACHINES = 1000
_MAX_ON_A_MACHINE = 20
_MAX_RUN = timedelta(days=14)
_MAX_FLEX_RUN = timedelta(days=7)
_MAX_INDICES_BYTES = 10_000
_HOSTS_FILE = "/etc/cloudbatch-taskgroup-hosts"
# What only our script can honour.
_SCRIPTED = ("image", "args", "setup", "workdir", "array", "inputs", "outputs")


def render_job(
    job: Submission, options: Options, owner: str | None, shared_workdir: str | None, code: str = ""
) -> dict[str, Any]:
    """`code` is the URL of the job's snapshot, if that is in a bucket."""
    given = (options.job.get("task_groups") or [{}])[0]
    job = _placed(job, options, given.get("task_spec", {}), shared_workdir)
    job = replace(job, spec=_by_machine(job.spec)) if options.mpi else job
    spec = job.spec
    if given.get("task_environments") and (spec.array or spec.ranks > 1):
        raise InvalidSpec("With task_environments, Google counts those, and would run neither the array nor the ranks")
    group = {**given, **_shape(spec, options)}
    group["task_spec"] = _task_spec(job, options, given.get("task_spec", {}), group.get("task_count_per_node"), code)
    labels = _labels(job, owner)
    policy = allocation_policy(spec, options, int(group.get("task_count_per_node", 1)))
    models = [instance.get("policy", {}).get("provisioning_model") for instance in policy.get("instances", ())]
    if "FLEX_START" in models and spec.time_limit and spec.time_limit > _MAX_FLEX_RUN:
        raise InvalidSpec(f"With FLEX_START, Google Batch runs a job for at most {_MAX_FLEX_RUN.days} days")
    # Only the policy's labels reach the machines, and so the bill.
    document = merge({**options.job, "allocation_policy": policy}, {"allocation_policy": {"labels": labels}})
    document = merge({"logs_policy": {"destination": "CLOUD_LOGGING"}}, merge(document, {"labels": labels}))
    document["task_groups"] = [group]
    if options.priority is not None:
        document["priority"] = options.priority
    _check_limits(document)
    return document


def _by_machine(spec: JobSpec) -> JobSpec:
    """mpirun starts the ranks, so each machine has one task with the resources of all that run there."""
    if not spec.nodes or spec.ranks % spec.nodes or (each := spec.ranks // spec.nodes) == 1:
        return spec
    sizes = {name: Size(size * each) for name in ("memory", "disk") if (size := getattr(spec, name))}
    return spec.replace(tasks=spec.nodes, cpus=(spec.cpus or 1) * each, gpus=spec.gpus and spec.gpus * each, **sizes)


def _is_under(path: str, folders: Iterable[str]) -> bool:
    return f"{path}/".startswith(tuple(f"{folder.rstrip('/')}/" for folder in folders))


def _placed(job: Submission, options: Options, given: dict[str, Any], shared_workdir: str | None) -> Submission:
    """A job has its machines to itself, so only under a mount can it meet another's files, or need `scratch`."""
    spec, mounted = job.spec, [*options.mounts, *(volume.get("mount_path", "") for volume in given.get("volumes", ()))]
    if job.shipment.code or not (spec.workdir and _is_under(spec.workdir, mounted)):
        return job.without_scratch()
    if spec.workdir == shared_workdir and not all(map(posixpath.isabs, (*spec.inputs, *spec.outputs))):
        raise InvalidSpec(
            f"All of this connection's tasks share {spec.workdir}, where they could overwrite each other's inputs and "
            "outputs; use the setting scratch in place of workdir, so that each task gets its own folder"
        )
    return job


def _labels(job: Submission, owner: str | None) -> dict[str, str]:
    spec = job.spec
    kind = "native" if not spec.has_program else "staged" if spec.inputs or spec.outputs else "script"
    ours = {names.KEY_LABEL: job.token, names.SPEC_LABEL: job.fingerprint, names.KIND_LABEL: kind}
    return {**names.legal_labels(spec.labels), **ours, **({names.OWNER_LABEL: owner} if owner else {})}


def _shape(spec: JobSpec, options: Options) -> dict[str, Any]:
    """Return how many tasks there are, and how they share machines."""
    # Tasks on one machine would all see the same cards.
    shape: dict[str, Any] = {"task_count_per_node": 1} if spec.gpus else {}
    if spec.array is not None:
        if spec.ranks > 1 or options.mpi:
            raise InvalidSpec("On Google Batch a job's tasks are either an array's elements or ranks, not both")
        count = len(spec.array.indices)
        if spec.max_parallel:
            shape["parallelism"] = min(spec.max_parallel, count, _MAX_PARALLEL)
        return {**shape, "task_count": count}
    if spec.ranks == 1 and not options.mpi:
        return shape
    if spec.ranks > _MAX_PARALLEL:
        raise InvalidSpec(f"Google Batch runs at most {_MAX_PARALLEL:,} tasks of a job at once")
    if spec.nodes and spec.ranks % spec.nodes:
        raise InvalidSpec(f"Google Batch fills machines evenly, so {spec.ranks} tasks cannot span {spec.nodes} nodes")
    if (spec.nodes or spec.ranks) > _MAX_MACHINES:
        raise InvalidSpec(f"The hosts file of Google Batch holds at most {_MAX_MACHINES:,} machines")
    if spec.ranks // (spec.nodes or spec.ranks) > _MAX_ON_A_MACHINE:
        raise InvalidSpec(f"Google Batch runs at most {_MAX_ON_A_MACHINE} tasks on a machine; see the option mpi")
    return {
        "task_count": spec.ranks,
        "parallelism": spec.ranks,
        "task_count_per_node": spec.ranks // (spec.nodes or spec.ranks),
        "require_hosts_file": True,
        **({"permissive_ssh": True} if options.mpi else {}),
    }


def _task_spec(
    job: Submission, options: Options, given: dict[str, Any], per_vm: int | None, code: str
) -> dict[str, Any]:
    spec = job.spec
    resources = {
        "cpu_milli": spec.cpus and spec.cpus * 1000,
        "memory_mib": spec.memory and spec.memory.mib,
        "boot_disk_mib": spec.disk and spec.disk.mib,
    }
    variables = {} if spec.has_program else {**spec.env, "GRID_ATTEMPT": str(job.attempt)}
    variables |= {names.ORIGIN_VARIABLE: job.origin} if job.origin else {}
    if spec.array and len(indices := format_indices(spec.array.indices)) <= _MAX_INDICES_BYTES:
        variables[names.INDICES_VARIABLE] = indices
    environment = {"variables": {**variables, names.NAME_VARIABLE: quote_url(spec.name or "job")}}
    if options.secret_variables:
        environment["secret_variables"] = options.secret_variables
    task = merge(given, {"environment": environment})
    if asked := {name: value for name, value in resources.items() if value}:
        task = merge(task, {"compute_resource": asked})
    if spec.time_limit:
        if spec.time_limit > _MAX_RUN:
            raise InvalidSpec(f"Google Batch runs a job for at most {_MAX_RUN.days} days")
        task["max_run_duration"] = f"{math.ceil(spec.time_limit.total_seconds())}s"
    if options.retries is not None:
        task["max_retry_count"] = options.retries
    if volumes := [*given.get("volumes", ()), *files.volumes(spec, options.mounts, code)]:
        task["volumes"] = volumes
    if spec.has_program and "runnables" in given:
        raise InvalidSpec("Give the program either in the spec or as the runnables of the option job, not in both")
    if spec.has_program:
        mounted = [volume.get("mount_path", "") for volume in volumes]
        main = _program(job, options, mounted, int(per_vm or 1), code)
    else:
        main = _own_runnables(job, options, given)
    prologue = [_script(options.prologue)] if options.prologue else []
    epilogue = [{**_script(options.epilogue), "always_run": True}] if options.epilogue else []
    return {**task, "runnables": [*prologue, *main, *epilogue]}


def _script(text: str) -> dict[str, Any]:
    return {"script": {"text": text}}


def _own_runnables(job: Submission, options: Options, given: dict[str, Any]) -> list[dict[str, Any]]:
    if not given.get("runnables"):
        raise InvalidSpec("The job has nothing to run; give command, script or script_path, or runnables in job")
    unmet = [name for name in _SCRIPTED if name in job.spec.given()]
    unmet += [name for name in ("mpi", "container") if getattr(options, name)]
    unmet += ["checkpoints"] if job.warn_after is not None else []
    if unmet:
        raise InvalidSpec(f"The runnables of the option job run as they are, so {unmet[0]} cannot go with them")
    return list(given["runnables"])


def _stage(job: Submission, options: Options, per_vm: int) -> Stage:
    spec = job.spec
    # Cloud Logging gets the two streams apart, which would lose their order.
    header = ["exec 2>&1"]
    if options.mpi:
        header.append('[ "$BATCH_TASK_INDEX" = 0 ] || exit 0')
    if not spec.image and not spec.workdir:
        # Tasks that share a machine must not share their files.
        header.append('cd "$(mktemp -d)" || exit')
    before, on_exit = list(files.copy_in(job)), list(files.copy_out(job))
    if job.own_folder and (before or on_exit) and (spec.array or spec.ranks > 1) and not options.mpi:
        # Each element or rank copies for itself, and would do so over files that another is using.
        own = '"./${GRID_ARRAY_INDEX:-$GRID_RANK}"'
        before.insert(0, f"mkdir -p {own} && cd {own} || exit {files.STAGING_CODE}")
        on_exit.insert(0, f'[ "$grid_code" != 0 ] || cd {own} || grid_code={files.STAGING_CODE}')
    ranks = {
        "GRID_RANK": "$BATCH_TASK_INDEX",
        "GRID_NODE_RANK": f"${{BATCH_NODE_INDEX:-$((BATCH_TASK_INDEX / {per_vm}))}}",
        "GRID_NODES": str(spec.ranks // per_vm),
        "GRID_HEAD_ADDR": '${BATCH_MAIN_NODE_HOSTNAME:-$(head -n 1 "$BATCH_HOSTS_FILE")}',
    }
    return Stage(
        header=header,
        before=before,
        variables=ranks if spec.ranks > 1 else {},
        index="$BATCH_TASK_INDEX",
        index_is_position=True,
        on_exit=on_exit,
        for_element={"BATCH_TASK_INDEX": "$GRID_ARRAY_INDEX"},
    )


def _program(job: Submission, options: Options, mounted: list[str], per_vm: int, code: str) -> list[dict[str, Any]]:
    spec = job.spec
    script = job_script(
        job, replace(_stage(job, options, per_vm), unpack=files.unpack_line(job, code), code_here=not spec.workdir)
    )
    saved = posixpath.join(spec.workdir or "", job.variables.get("GRID_CHECKPOINT_DIR", ""))
    if "GRID_CHECKPOINT_DIR" in job.variables and not _is_under(posixpath.dirname(saved), mounted):
        raise InvalidSpec("A machine's disk goes with its job, so checkpoints need a dir under one of the mounts")
    if spec.image and options.mpi:
        raise InvalidSpec("mpirun starts its ranks on the machines over SSH, so the option mpi cannot have an image")
    if options.container and not spec.image:
        raise InvalidSpec("The option container needs an image")
    runnables = _contained(job, options, script, mounted) if spec.image else [_script(script)]
    if spec.ranks == 1:
        return runnables
    if not options.mpi:
        return [{"barrier": {}}, *runnables]
    # The last barrier keeps every machine up while rank 0 uses it. They would wait on if a failure skipped one.
    return [{"barrier": {}, "always_run": True}, *runnables, {"barrier": {}, "always_run": True}]


def _contained(job: Submission, options: Options, script: str, mounted: list[str]) -> list[dict[str, Any]]:
    container = {**options.container, "image_uri": job.spec.image, "entrypoint": "/bin/sh", "commands": ["-c", script]}
    if job.spec.ranks > 1:
        container["options"] = f"--network host {options.container.get('options', '')}".strip()
    binds, before = list(options.container.get("volumes", ())), []
    binds += [f"{_HOSTS_FILE}:{_HOSTS_FILE}"] * (job.spec.ranks > 1)
    if len(script.encode()) > MAX_VALUE_BYTES:
        # Too long for an argument, so the machine writes it to a file, whole or not at all.
        folder = f"/tmp/gridjobs-{job.token}"
        write = f"printf %s {quote(script)} >{folder}/$$ && mv {folder}/$$ {folder}/job"
        before = [_script(f"#!/bin/sh\nmkdir -p {folder} && {write}\n")]
        container["commands"] = [f"{folder}/job"]
        binds.append(f"{folder}:{folder}:ro")
    if binds:
        # Batch binds the task's volumes by itself only while the container names none.
        bound = {bind.split(":")[0] for bind in binds}
        container["volumes"] = [*binds, *(f"{path}:{path}" for path in mounted if path not in bound)]
    return [*before, {"container": container}]


def _check_limits(document: dict[str, Any]) -> None:
    if (count := max(len(document["labels"]), len(document["allocation_policy"]["labels"]))) > _MAX_LABELS:
        raise InvalidSpec(f"With ours the job has {count} labels, and Google Batch allows {_MAX_LABELS}")
    if (size := len(json.dumps(document, ensure_ascii=False).encode())) > _MAX_JOB_BYTES:
        raise InvalidSpec(
            f"The job takes {size:,} bytes, and Google Batch allows {_MAX_JOB_BYTES:,}; pass large data as inputs"
        )
    for runnable in document["task_groups"][0]["task_spec"]["runnables"]:
        password = runnable.get("container", {}).get("password")
        if password and not SECRET_VERSION.fullmatch(password):
            raise InvalidSpec(
                "All who can see the job would see its registry password; "
                "name a secret instead, as in projects/P/secrets/S/versions/latest"
            )
