"""A spec as the body of Ray's submit request."""

from __future__ import annotations

import io
import json
import stat
import tarfile
import zipfile
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from gridjobs.backend import Submission
from gridjobs.families.web.shell import check_size, escaped, limit_seconds
from gridjobs.launch.script import Stage, job_script
from gridjobs.model import Checked, as_variables
from gridjobs.model.errors import InvalidSpec

# Jobs outlive releases, so these may not change: tests/golden/ai_clusters.json holds them fast.
ID_PREFIX = "gridjobs-"
NAME = "job_name"
FINGERPRINT = "gridjobs/fingerprint"
ORIGIN = "gridjobs/origin"
# Ray copies the entrypoint into the job's log, so the script travels in a variable.
ENTRYPOINT = 'exec /bin/sh -c "$(printf %b "$GRID_SCRIPT")"'
CARD_RESOURCE = "accelerator_type:"
CARD_LABEL = "ray.io/accelerator-type"
# Ray's own share for "any node with this card".
CARD_SHARE = 0.001


class RayOptions(Checked):
    error_title: ClassVar[str] = "Invalid options for ray"

    runtime_env: dict[str, Any] = Field(default={})
    resources: dict[str, float] = Field(default={})
    label_selector: dict[str, str] = Field(default={})


def package_of(job: Submission) -> str:
    return f"_ray_pkg_{job.shipment.code[:32]}.zip"


def zipped(archive: bytes) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar, zipfile.ZipFile(packed, "w") as package:
        for member in tar:
            entry = zipfile.ZipInfo(member.name)
            entry.external_attr = (stat.S_IFREG | member.mode) << 16
            package.writestr(entry, (tar.extractfile(member) or io.BytesIO()).read(), zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _runtime_env(job: Submission, given: dict[str, Any]) -> dict[str, Any]:
    modules = given.get("py_modules") or []
    for place in [given.get("working_dir"), *(modules if isinstance(modules, list) else [modules])]:
        if place is not None and "://" not in str(place):
            raise InvalidSpec(
                f"runtime_env names the local path {place!r}, and gridjobs uploads nothing but `code`; use that, "
                "the URL of an archive, or a workdir on the cluster"
            )
    try:
        variables = as_variables(given.get("env_vars", {}))
    except ValueError as error:
        raise InvalidSpec(f"Invalid options for ray: runtime_env.env_vars: {error}") from None
    spec = job.spec
    # The script sets `env` for the program; here it also reaches the tasks and actors that the program starts.
    stage = Stage(kill_after=limit_seconds(spec))
    if job.shipment.code:
        if "working_dir" in given:
            raise InvalidSpec("code is sent as the runtime environment's working_dir, so give only one of the two")
        # Ray shares that folder among the jobs with the same code, so the entrypoint gets a copy.
        given = {**given, "working_dir": f"gcs://{package_of(job)}"}
        stage = replace(stage, header=["grid_sent=$PWD"], unpack='cp -R "$grid_sent/." "$GRID_CODE"')
    script = escaped(job_script(job, stage))
    runtime_env = {**given, "env_vars": {**variables, **spec.env, "GRID_SCRIPT": script}}
    if spec.image:
        runtime_env["image_uri"] = spec.image
    # Ray hands all of it to its workers as one argument, encoded as JSON twice.
    check_size(len(json.dumps(json.dumps(runtime_env))))
    return runtime_env


def request_for(job: Submission) -> dict[str, Any]:
    spec, options = job.spec, RayOptions(**job.options)
    if taken := sorted(spec.labels.keys() & {NAME, FINGERPRINT}):
        raise InvalidSpec(f"On Ray, gridjobs sets the label {taken[0]!r} itself")
    card = {CARD_RESOURCE + spec.gpu_type: CARD_SHARE} if spec.gpu_type else {}
    wants = {
        "entrypoint_num_cpus": spec.cpus,
        "entrypoint_num_gpus": spec.gpus,
        "entrypoint_memory": int(spec.memory or 0),
        "entrypoint_resources": {**options.resources, **card},
        "entrypoint_label_selector": options.label_selector,
    }
    return {
        # The id holds the key alone, so Ray itself refuses a second job under that key.
        "submission_id": ID_PREFIX + job.token,
        "entrypoint": ENTRYPOINT,
        "metadata": {**spec.labels, NAME: spec.name or "job", FINGERPRINT: job.fingerprint}
        | ({ORIGIN: job.origin} if job.origin else {}),
        "runtime_env": _runtime_env(job, options.runtime_env),
        **{name: value for name, value in wants.items() if value},
    }
