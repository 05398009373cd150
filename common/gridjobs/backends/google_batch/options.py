"""What a spec's `options["google_batch"]` may hold."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from google.cloud import batch_v1
from google.protobuf import json_format
from pydantic import BeforeValidator, Field, PlainValidator, field_validator, model_validator

from gridjobs.backends.google_batch.names import JOB_ID
from gridjobs.model import Checked, Word, as_source, as_variables

SECRET_VERSION = re.compile(r"projects/[^/\s]+/secrets/[^/\s]+/versions/[^/\s]+")
Source = Annotated[str, PlainValidator(as_source)]


def as_plain(message: Any) -> dict[str, Any]:
    """Return one of Google's raw messages as JSON, in the spelling of its Python classes."""
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def _read(kind: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Check fields against one of Google's messages, and settle snake_case and camelCase to the former."""
    try:
        return as_plain(json_format.ParseDict(dict(fields), kind.pb()()))
    except (json_format.ParseError, TypeError) as error:
        try:
            # The forms that only Python's `Job(dict)` takes, such as {"seconds": 60} for a duration.
            return as_plain(kind.pb(kind(fields)))
        except (AttributeError, KeyError, TypeError, ValueError):
            raise ValueError(" ".join(str(error).split())[:500]) from None


class Options(Checked):
    """Each is described in docs/clusters/google-batch.md."""

    error_title: ClassVar[str] = "Invalid google_batch options"

    machine_type: Word | None = None
    instance_template: Word | None = None
    gpu_drivers: bool | None = None
    priority: int | None = Field(default=None, ge=0, le=99)
    retries: int | None = Field(default=None, ge=0, le=10)
    network: Word | None = None
    subnetwork: Word | None = None
    external_ip: bool | None = None
    service_account: Word | None = None
    secret_variables: Annotated[dict[str, str], BeforeValidator(as_variables)] = Field(default={})
    prologue: Source | None = None
    epilogue: Source | None = None
    mounts: dict[Word, Word] = Field(default={})
    create_buckets: bool = False
    mpi: bool = False
    container: dict[str, Any] = Field(default={})
    job_id: str | None = None
    job: dict[str, Any] = Field(default={})

    @field_validator("secret_variables")
    @classmethod
    def _check_secrets(cls, variables: dict[str, str]) -> dict[str, str]:
        for name, version in variables.items():
            if not SECRET_VERSION.fullmatch(version):
                raise ValueError(f"{name} must name a secret, as in projects/P/secrets/S/versions/latest")
        return variables

    @field_validator("job_id")
    @classmethod
    def _check_id(cls, text: str | None) -> str | None:
        if text is not None and not JOB_ID.fullmatch(text):
            raise ValueError("is 1 to 63 of a-z, 0-9 and -, with a letter first and no - last")
        return text

    @field_validator("container")
    @classmethod
    def _read_container(cls, fields: dict[str, Any]) -> dict[str, Any]:
        container = _read(batch_v1.Runnable.Container, fields)
        if taken := sorted(container.keys() & {"image_uri", "commands", "entrypoint"}):
            raise ValueError(f"{taken[0]} comes from the spec's image and command")
        return container

    @field_validator("job")
    @classmethod
    def _read_job(cls, fields: dict[str, Any]) -> dict[str, Any]:
        job = _read(batch_v1.Job, fields)
        if len(job.get("task_groups", ())) > 1:
            raise ValueError("a job has exactly one task group")
        # Google fills these in, so a job that was exported from it can be sent again.
        for group in job.get("task_groups", ()):
            group.pop("name", None)
        return {k: v for k, v in job.items() if k not in ("name", "uid", "status", "create_time", "update_time")}

    @model_validator(mode="after")
    def _check_network(self) -> Self:
        if self.external_ip is False and not (self.network and self.subnetwork):
            raise ValueError("external_ip=False needs network and subnetwork")
        return self

    def spec_fields(self) -> dict[str, Any]:
        """Return what `job` asks for in a spec's terms, so that site defaults yield and a retry can raise it."""
        task = (self.job.get("task_groups") or [{}])[0].get("task_spec", {})
        resource = {name: int(value) for name, value in task.get("compute_resource", {}).items()}
        instance = (self.job.get("allocation_policy", {}).get("instances") or [{}])[0]
        cpus, fraction = divmod(resource.get("cpu_milli", 0), 1000)
        limit = task.get("max_run_duration")
        return {
            "cpus": cpus if cpus and not fraction else None,
            "memory": f"{resource['memory_mib']}M" if "memory_mib" in resource else None,
            "disk": f"{resource['boot_disk_mib']}M" if "boot_disk_mib" in resource else None,
            "time_limit": None if limit == "0s" else limit,
            "spot": {"SPOT": True, "STANDARD": False}.get(instance.get("policy", {}).get("provisioning_model")),
        }
