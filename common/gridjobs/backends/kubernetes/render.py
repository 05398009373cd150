"""A spec as a Job, with the Secrets and the Service that go with it."""

from __future__ import annotations

import base64
import math
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gridjobs.backend import Submission
from gridjobs.backends.kubernetes import marks
from gridjobs.backends.kubernetes.marks import Object
from gridjobs.backends.kubernetes.settings import KubernetesSettings, PodOptions
from gridjobs.launch import project, ranks
from gridjobs.launch.script import Stage, job_script
from gridjobs.model import JobSpec, format_indices, merge, slug
from gridjobs.model.errors import InvalidSpec, Unsupported

DEFAULT_IMAGE = "python:3.13-slim"
MAX_SENT_BYTES = 16 * 2**20
# Every pod holds a copy of a script that stands in its Job. A Secret holds 1 MiB.
_INLINE_BYTES = 32 * 1024
_PART_BYTES = 1_000_000
_MOST_INDICES_BYTES = 100_000
_MOUNT = "/.gridjobs"
_LABEL_VALUE = re.compile(r"([A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?)?", re.ASCII)
# The files are those of cgroup v2, and then of v1.
_REPORT = f"""\
(cd /sys/fs/cgroup; echo "{marks.REPORT} signal=$grid_signal$grid_late \
peak=$(cat memory.peak || cat memory/memory.max_usage_in_bytes) \
oom=$(cat memory.events memory/memory.oom_control | sed -n 's/^oom_kill //p')" >/dev/termination-log) 2>/dev/null"""


@dataclass(frozen=True)
class Objects:
    """`companions` belong to the Job, and so can only be made after it."""

    job: Object
    companions: list[Object]


def options_of(given: Mapping[str, Any], settings: KubernetesSettings) -> PodOptions:
    own = PodOptions(**given).model_dump(exclude_unset=True)
    site = {name: getattr(settings, name) for name in PodOptions.model_fields}
    template = merged(settings.pod_template, own.get("pod_template", {}))
    return PodOptions(
        **merge(site, own) | {"pod_template": template, "volumes": site["volumes"] | own.get("volumes", {})}
    )


def merged(base: Any, over: Any) -> Any:
    """Mappings merge by key. Lists add up, and in those the items of one name merge."""
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {name: merged(base.get(name), value) for name, value in over.items()}
    if not (isinstance(base, list) and isinstance(over, list) and all(isinstance(i, dict) for i in base + over)):
        return over
    named = {item.get("mountPath") or item.get("name") or place: item for place, item in enumerate(base)}
    for place, item in enumerate(over, len(base)):
        name = item.get("mountPath") or item.get("name") or place
        named[name] = merged(named.get(name), item)
    return list(named.values())


def work_folder(spec: JobSpec, settings: KubernetesSettings) -> str:
    """For a connection with files."""
    return posixpath.normpath(posixpath.join(settings.scratch or "", spec.workdir or ""))


def _check(job: Submission, settings: KubernetesSettings, options: PodOptions) -> None:
    spec, nodes = job.spec, job.spec.nodes or 1
    if nodes > 1 and spec.array:
        raise Unsupported("On Kubernetes a Job's pods are either an array's elements or one job's nodes")
    if spec.ranks % nodes:
        raise InvalidSpec(f"On Kubernetes all of a job's pods are alike, and {spec.ranks} tasks do not fill {nodes}")
    if (spec.inputs or spec.outputs) and not options.is_on_a_volume(work_folder(spec, settings)):
        raise InvalidSpec(f"The job's files would be in {work_folder(spec, settings)}, which is on none of the volumes")
    saved = posixpath.join(work_folder(spec, settings), job.variables.get("GRID_CHECKPOINT_DIR", ""))
    if "GRID_CHECKPOINT_DIR" in job.variables and not options.is_on_a_volume(saved):
        raise InvalidSpec("A pod's files go with it, so checkpoints need scratch, or their dir, on one of the volumes")
    for name, value in spec.labels.items():
        if name.startswith("gridjobs/") or not _LABEL_VALUE.fullmatch(value):
            raise InvalidSpec(f"Kubernetes cannot take the label {name}: a value is up to 63 letters, digits and ._-")


def _stage(job: Submission, name: str, *, has_files: bool) -> Stage:
    spec, nodes = job.spec, job.spec.nodes or 1
    here, variables = spec.ranks // nodes, {}
    if nodes > 1:
        variables = {"GRID_NODES": str(nodes), "GRID_HEAD_ADDR": f"{name}-0.{name}"}
        variables |= {"GRID_NODE_RANK": "$JOB_COMPLETION_INDEX", "GRID_RANK": f"$((JOB_COMPLETION_INDEX * {here}))"}
    if here > 1 and spec.gpus:
        variables["CUDA_VISIBLE_DEVICES"] = f"${{CUDA_VISIBLE_DEVICES:-{','.join(map(str, range(spec.gpus * here)))}}}"
    own_index = {"JOB_COMPLETION_INDEX": "$GRID_ARRAY_INDEX"} if spec.array else {}
    return Stage(
        header=["exec 2>&1"],
        index="$JOB_COMPLETION_INDEX" if spec.array else None,
        index_is_position=True,
        variables=variables | own_index,
        for_element=own_index,
        launcher=ranks.on_this_node(here) if here > 1 and spec.command else "",
        forward=["TERM"],
        ends_by="TERM",
        # Kubernetes' own deadline counts the wait in the queue too, and deletes the pod with its log.
        kill_after=math.ceil(spec.time_limit.total_seconds()) if spec.time_limit else None,
        on_exit=[_REPORT],
        # One node's closing line cannot vouch for files that the others are still writing.
        has_files=has_files and nodes == 1,
        unpack=f"cat {_MOUNT}/code* | {project.untar(job)}",
    )


def _resources(spec: JobSpec, options: PodOptions) -> Object:
    here = spec.ranks // (spec.nodes or 1)
    amounts = {"memory": spec.memory, "ephemeral-storage": spec.disk, options.gpu_resource: spec.gpus}
    limits = {name: str(int(amount) * here) for name, amount in amounts.items() if amount}
    return {
        "limits": limits,
        "requests": limits | ({"cpu": str((spec.cpus or 1) * here)} if spec.cpus or here > 1 else {}),
    }


def _secret(name: str, values: Mapping[str, bytes]) -> Object:
    data = {key: base64.b64encode(value).decode() for key, value in values.items()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "immutable": True, "data": data}


def _parts(stem: str, files: Mapping[str, bytes]) -> list[Object]:
    if (size := sum(map(len, files.values()))) > MAX_SENT_BYTES:
        raise InvalidSpec(
            f"The job's script and code take {size:,} bytes, and the limit on Kubernetes is {MAX_SENT_BYTES:,}; "
            "put large data on a volume or into the image"
        )
    return [
        _secret(f"{stem}-{kind}{number:02}", {f"{kind}{number:02}": data[start : start + _PART_BYTES]})
        for kind, data in files.items()
        for number, start in enumerate(range(0, len(data), _PART_BYTES))
    ]


def _spread(token: str, avoid_nodes: tuple[str, ...], nodes: int) -> Object:
    """These are wishes: one pod on each machine, and none on a machine that has failed the job."""
    affinity: Object = {}
    wishes = "preferredDuringSchedulingIgnoredDuringExecution"
    if nodes > 1:
        term = {"labelSelector": {"matchLabels": {marks.KEY: token}}, "topologyKey": "kubernetes.io/hostname"}
        affinity["podAntiAffinity"] = {wishes: [{"weight": 100, "podAffinityTerm": term}]}
    if avoid_nodes:
        others = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in avoid_nodes]
        affinity["nodeAffinity"] = {wishes: [{"weight": 100, "preference": {"matchFields": others}}]}
    return affinity


def _pod(job: Submission, options: PodOptions, script: str, stem: str) -> tuple[Object, list[Object]]:
    spec, is_inline = job.spec, len(script.encode()) <= _INLINE_BYTES
    parts = _parts(stem, {"script": b"" if is_inline else script.encode(), "code": job.shipment.archive})
    sources = {
        path: {"persistentVolumeClaim": {"claimName": source}} if isinstance(source, str) else source
        for path, source in options.volumes.items()
    }
    if parts:
        sources[_MOUNT] = {"projected": {"sources": [{"secret": {"name": part["metadata"]["name"]}} for part in parts]}}
    # In a command, Kubernetes reads `$$` as `$`.
    line = script.replace("$", "$$") if is_inline else f'eval "$$(cat {_MOUNT}/script*)"'
    container = {
        "name": marks.CONTAINER,
        "image": (spec.image or DEFAULT_IMAGE).removeprefix("docker://"),
        "command": ["/bin/sh", "-c", line],
        "resources": _resources(spec, options),
        "volumeMounts": [{"name": f"gridjobs{n}", "mountPath": path} for n, path in enumerate(sources)],
        "envFrom": [{"secretRef": {"name": stem}}] if spec.secrets else [],
    }
    selector = options.node_selector | ({options.gpu_type_label: spec.gpu_type} if spec.gpu_type else {})
    pod = {
        "restartPolicy": "Never",
        "containers": [container],
        "volumes": [{"name": f"gridjobs{n}", **source} for n, source in enumerate(sources.values())],
        "nodeSelector": {name: str(v).lower() if isinstance(v, bool) else str(v) for name, v in selector.items()},
        "serviceAccountName": options.service_account,
        "affinity": _spread(job.token, job.avoid_nodes, spec.nodes or 1),
    }
    values = {name: value.get_secret_value().encode() for name, value in spec.secrets.items()}
    return {name: value for name, value in pod.items() if value}, parts + [_secret(stem, values)] * bool(values)


def _with_template(ours: Object, template: Object, spec: JobSpec) -> Object:
    """The template fills in, and cannot take the place of what the spec says."""
    if unknown := template.keys() - {"metadata", "spec"}:
        raise InvalidSpec(f"pod_template has {min(unknown)!r}; write it like {{'spec': {{'tolerations': [...]}}}}")
    for container in template.get("spec", {}).get("containers", ()):
        if not isinstance(container, dict) or container.get("name") != marks.CONTAINER:
            raise InvalidSpec(
                f"pod_template: the one container is called {marks.CONTAINER!r}, as another would keep the pod from "
                "ending; give a sidecar under initContainers, with restartPolicy Always"
            )
        if container.keys() & {"command", "args"}:
            raise InvalidSpec("pod_template: the container runs the spec's own program, so it takes no command or args")
        if "image" in container and not spec.image:
            del ours["spec"]["containers"][0]["image"]
    return dict(merged(template, ours))


def objects_for(job: Submission, settings: KubernetesSettings, user: tuple[int, int] | None, nonce: str) -> Objects:
    """`user` is the uid and gid that own the files, if there are any. `nonce` tells this create from any other."""
    options, name, nodes = options_of(job.options, settings), marks.PREFIX + job.token, job.spec.nodes or 1
    _check(job, settings, options)
    folder = work_folder(job.spec, settings) if user else ""
    job = replace(job, spec=job.spec.model_copy(update={"workdir": folder})) if folder else job
    spec, indices = job.spec, job.spec.array.indices if job.spec.array else ()
    pod, companions = _pod(job, options, job_script(job, _stage(job, name, has_files=bool(user))), f"{name}-{nonce}")
    labels = {**spec.labels, marks.KEY: job.token, marks.NAME: slug(spec.name or "job").strip("-")}
    asked: Object = {"backoffLimit": 0, "parallelism": nodes}
    if indices:
        asked = {"backoffLimitPerIndex": 0, "parallelism": min(spec.max_parallel or len(indices), len(indices))}
    if indices or nodes > 1:
        asked |= {"completionMode": "Indexed", "completions": len(indices) or nodes}
    if nodes > 1:
        pod["subdomain"] = name
        finding = {"clusterIP": "None", "selector": {marks.KEY: job.token}, "publishNotReadyAddresses": True}
        companions.append({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": finding})
    as_owner = {"spec": {"securityContext": {"runAsUser": user[0], "runAsGroup": user[1]}}} if user else {}
    template = _with_template({"metadata": {"labels": labels}, "spec": pod}, options.pod_template, spec)
    listed = format_indices(indices)
    notes = {marks.NAME: spec.name or "job", marks.FINGERPRINT: job.fingerprint, marks.ORIGIN: job.origin}
    notes |= {marks.INDICES: listed * (len(listed) < _MOST_INDICES_BYTES), marks.NODES: str(nodes) * (nodes > 1)}
    metadata = {
        "name": name,
        "labels": labels | ({marks.QUEUE: spec.partition} if spec.partition else {}),
        "annotations": {key: value for key, value in (notes | {marks.FOLDER: folder}).items() if value},
    }
    asked |= {"suspend": bool(spec.partition), "ttlSecondsAfterFinished": int(settings.keep_for)}
    asked["template"] = merged(as_owner, template)
    return Objects({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": asked}, companions)
