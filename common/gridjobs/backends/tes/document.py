"""A spec's `options["tes"]`, with the TES task document that it may hold."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.alias_generators import to_camel

from gridjobs.model import Checked

# The server fills these in, so a task that was fetched from one can be sent again.
_SERVERS_OWN = ("id", "state", "logs", "creation_time", "creationTime")


def _absolute(path: str) -> str:
    if path and not path.startswith("/"):
        raise ValueError(f"{path!r} must be an absolute path")
    return path


Path = Annotated[str, AfterValidator(_absolute)]


class _Part(BaseModel):
    """TES spells its fields in snake_case; Funnel also takes camelCase, and so do its users' documents."""

    model_config = ConfigDict(extra="forbid", alias_generator=to_camel, populate_by_name=True, loc_by_alias=False)


class _Executor(_Part):
    image: str = Field(min_length=1)
    command: list[str] = Field(min_length=1)
    workdir: str | None = None
    stdin: Path | None = None
    stdout: Path | None = None
    stderr: Path | None = None
    env: dict[str, str] | None = None
    ignore_error: bool | None = None


class _File(_Part):
    name: str | None = None
    description: str | None = None
    url: str | None = None
    path: Path
    type: Literal["FILE", "DIRECTORY"] | None = None


class _Input(_File):
    content: str | None = None
    streamable: bool | None = None


class _Output(_File):
    path_prefix: str | None = None


class _Resources(_Part):
    cpu_cores: int | None = None
    preemptible: bool | None = None
    ram_gb: float | None = None
    disk_gb: float | None = None
    zones: list[str] | None = None
    backend_parameters: dict[str, str] | None = None
    backend_parameters_strict: bool | None = None


class _Task(_Part):
    name: str | None = None
    description: str | None = None
    inputs: list[_Input] | None = None
    outputs: list[_Output] | None = None
    resources: _Resources | None = None
    executors: list[_Executor] | None = None
    volumes: list[Path] | None = None
    tags: dict[str, str] | None = None


def _as_task(value: object) -> object:
    if isinstance(value, str):
        try:
            value = json.loads(value.removeprefix("\ufeff"))
        except ValueError as error:
            raise ValueError(f"is neither a mapping nor JSON text: {error}") from None
    return {k: v for k, v in value.items() if k not in _SERVERS_OWN} if isinstance(value, Mapping) else value


class Options(Checked):
    """Each is described in docs/clusters/tes.md."""

    error_title: ClassVar[str] = "Invalid tes options"

    task: Annotated[_Task, BeforeValidator(_as_task)] = Field(default_factory=_Task)
    volumes: list[Path] = Field(default=[])
    zones: list[str] = Field(default=[])
    backend_parameters: dict[str, str] = Field(default={})

    def document(self) -> dict[str, Any]:
        return self.task.model_dump(exclude_none=True)

    def spec_fields(self) -> dict[str, Any]:
        """Return what `task` asks for in a spec's terms, so that site defaults yield and a retry can raise it."""
        resources = self.task.resources or _Resources()
        return {
            "name": self.task.name if self.task.name and self.task.name.isprintable() else None,
            "cpus": resources.cpu_cores or None,
            "memory": f"{resources.ram_gb:f}G" if resources.ram_gb else None,
            "disk": f"{resources.disk_gb:f}G" if resources.disk_gb else None,
            "spot": resources.preemptible,
        }
