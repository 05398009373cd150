"""What to run, and with which resources."""

from __future__ import annotations

import json
import os
import posixpath
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, SecretStr, model_validator

from gridjobs.model.array import Array
from gridjobs.model.units import DurationField, SizeField, format_duration
from gridjobs.model.validation import Checked
from gridjobs.model.values import MAX_SCRIPT_BYTES, as_source, as_text, as_variables, as_word

PROGRAM_FIELDS = ("command", "script", "script_path")
_MERGED_BY_KEY = ("labels", "env", "secrets", "inputs", "outputs", "options")


def _as_list(value: object, read: Callable[[object], str] = as_text) -> tuple[str, ...]:
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        raise ValueError(f"expected a list, not {type(value).__name__}")
    return tuple(read(item) for item in value)


def _as_command(value: object) -> str | tuple[str, ...]:
    if isinstance(value, str):
        return as_source(value)
    words = _as_list(value)
    if not words or not words[0]:
        raise ValueError("is empty")
    return words


def _as_setup(value: object) -> tuple[str, ...]:
    lines = _as_list([value] if isinstance(value, str) else value)
    return tuple(as_source(line) for line in lines if line.strip())


def _as_labels(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ValueError(f"expected a mapping, not {type(value).__name__}")
    return {as_word(name): as_text(item) for name, item in value.items()}


def _as_secrets(value: object) -> dict[str, SecretStr]:
    if isinstance(value, Mapping):
        value = {k: v.get_secret_value() if isinstance(v, SecretStr) else v for k, v in value.items()}
    return {name: SecretStr(item) for name, item in as_variables(value).items()}


def _as_files(value: object) -> dict[str, str]:
    """Return {path as the job sees it: path or URL outside}. In a list, each keeps its last name in the job."""
    if isinstance(value, Mapping):
        return {as_word(inside): as_word(outside) for inside, outside in value.items()}
    files: dict[str, str] = {}
    for outside in _as_list(value, as_word):
        inside = posixpath.basename(outside.rstrip("/"))
        if not inside or inside in files:
            raise ValueError(f"{outside!r} has no name of its own in the job; write {{'name in the job': {outside!r}}}")
        files[inside] = outside
    return files


def _as_paths(value: object) -> tuple[str, ...]:
    return _as_list([value] if isinstance(value, str | os.PathLike) else value, as_word)


def _as_requirements(value: object) -> str | tuple[str, ...]:
    return as_word(value) if isinstance(value, str | os.PathLike) else _as_list(value, as_word)


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _as_json_value(value: object) -> str:
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, timedelta):
        return format_duration(value)
    if isinstance(value, os.PathLike):
        return str(os.fspath(value))
    raise TypeError(f"{type(value).__name__} has no JSON form")


def _as_options(value: object) -> object:
    try:
        return json.loads(json.dumps(value, default=_as_json_value)) if value else value
    except (TypeError, ValueError) as error:
        raise ValueError(f"must be plain JSON: {error}") from None


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested mappings; `over` wins."""
    merged = dict(base)
    for name, value in over.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(name), Mapping)
        merged[name] = merge(merged[name], value) if both else value
    return merged


Word = Annotated[str, PlainValidator(as_word)]
Count = Annotated[int, Field(ge=1, le=1_000_000), BeforeValidator(_not_a_flag)]
Files = Annotated[dict[str, str], BeforeValidator(_as_files)]


class JobSpec(Checked):
    """A job. Each field is described in docs/reference/spec.md; `None` leaves a field at its default."""

    error_title: ClassVar[str] = "Invalid job spec"

    command: Annotated[str | tuple[str, ...], BeforeValidator(_as_command)] | None = None
    script: Annotated[str, PlainValidator(lambda value: as_source(value, MAX_SCRIPT_BYTES))] | None = None
    script_path: Word | None = None
    args: Annotated[tuple[str, ...], BeforeValidator(_as_list)] = ()
    setup: Annotated[tuple[str, ...], BeforeValidator(_as_setup)] = ()
    name: Word | None = None
    labels: Annotated[dict[str, str], BeforeValidator(_as_labels)] = Field(default_factory=dict)
    workdir: Word | None = None
    image: Word | None = None
    env: Annotated[dict[str, str], BeforeValidator(as_variables)] = Field(default_factory=dict)
    secrets: Annotated[dict[str, SecretStr], BeforeValidator(_as_secrets)] = Field(default_factory=dict)
    cpus: Count | None = None
    memory: SizeField | None = None
    gpus: Annotated[int, Field(ge=0, le=1_000_000), BeforeValidator(_not_a_flag)] | None = None
    gpu_type: Word | None = None
    disk: SizeField | None = None
    tasks: Count | None = None
    nodes: Count | None = None
    time_limit: DurationField | None = None
    partition: Word | None = None
    account: Word | None = None
    spot: bool | None = None
    array: Annotated[Array, PlainValidator(Array.parse), PlainSerializer(Array.to_json)] | None = None
    max_parallel: Count | None = None
    inputs: Files = Field(default_factory=dict)
    outputs: Files = Field(default_factory=dict)
    code: Annotated[tuple[str, ...], BeforeValidator(_as_paths)] = ()
    requirements: Annotated[str | tuple[str, ...], BeforeValidator(_as_requirements)] = ()
    options: Annotated[dict[str, dict[str, Any]], BeforeValidator(_as_options)] = Field(default_factory=dict)

    if TYPE_CHECKING:
        # The fields take looser input than they hold: "8G" for a size, a list for a tuple.
        def __init__(self, /, **fields: Any) -> None: ...

    @model_validator(mode="before")
    @classmethod
    def _drop_none(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None or name not in cls.model_fields}

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        programs = [name for name in PROGRAM_FIELDS if getattr(self, name) is not None]
        if len(programs) > 1:
            raise ValueError(f"give only one of {' and '.join(programs)}")
        if self.args and isinstance(self.command, str):
            raise ValueError("args go with a script or a list; put them into the command line itself")
        if self.tasks and self.nodes and self.tasks < self.nodes:
            raise ValueError(f"{self.tasks} tasks cannot span {self.nodes} nodes")
        if both := sorted(self.env.keys() & self.secrets.keys()):
            raise ValueError(f"{both[0]} is in both env and secrets")
        return self

    @property
    def has_program(self) -> bool:
        return any(getattr(self, name) is not None for name in PROGRAM_FIELDS)

    @property
    def ranks(self) -> int:
        """How many copies of the command cooperate: `tasks`, or else one for each node."""
        return self.tasks or self.nodes or 1

    def given(self) -> dict[str, Any]:
        """Return the fields that are set, as the constructor takes them."""
        named = self.model_fields_set
        return {name: value for name, value in vars(self).items() if name in named and value not in (None, (), {})}

    def replace(self, **changes: Any) -> JobSpec:
        """Return a checked copy with other values; `None` unsets a field."""
        return JobSpec(**{**self.given(), **changes})

    def over(self, base: Mapping[str, Any]) -> JobSpec:
        """Return this spec laid over `base`: mappings merge by key, and the base's `setup` runs first."""
        if not base:
            return self
        fields, own = JobSpec(**base).given(), self.given()
        if self.has_program:
            fields = {name: value for name, value in fields.items() if name not in (*PROGRAM_FIELDS, "args")}
        for name in _MERGED_BY_KEY:
            if name in fields:
                own[name] = merge(fields[name], own.get(name, {}))
        if "setup" in fields:
            own["setup"] = fields["setup"] + self.setup
        return JobSpec(**{**fields, **own})

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that are set as plain JSON, with each secret's value masked."""
        return self.model_dump(mode="json", exclude_defaults=True) | (
            {"secrets": dict.fromkeys(self.secrets, "***")} if self.secrets else {}
        )
