"""What the owner of a task has chosen, beside the spec."""

from __future__ import annotations

import contextlib
import os
import re
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, field_validator, model_validator

from gridjobs.client.submitter import check_key
from gridjobs.history.needs import RUNS
from gridjobs.model import (
    Checked,
    Count,
    DurationField,
    JobSpec,
    SecondsField,
    Size,
    SizeField,
    Word,
    as_text,
    parse_size,
)
from gridjobs.placement.planner import MAX_REPLICAS
from gridjobs.placement.strategies import UserStrategy, check_strategy

MAX_SLOTS = 1024
_IN_WORKDIR = ".gridjobs/checkpoints"


class Resubmit(Checked):
    """Run a failed job again, changed to suit why it failed. See docs/guides/recovery.md."""

    error_title: ClassVar[str] = "Invalid resubmit"

    attempts: Annotated[int, Field(ge=1, le=100)] = 3
    memory_factor: Annotated[float, Field(ge=1, le=100)] = 2
    max_memory: SizeField | None = None
    time_factor: Annotated[float, Field(ge=1, le=100)] = 2
    max_time: DurationField | None = None
    delay: SecondsField = 30
    spot_attempts: Count = 2
    exit_codes: tuple[int, ...] = ()

    if TYPE_CHECKING:

        def __init__(self, /, **fields: Any) -> None: ...


def _folder_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        raise ValueError("expected 1 to 100 letters, digits and _.- that begin with neither . nor -")
    return name


class Checkpoint(Checked):
    """Let work that is longer than its time limit save itself and go on in a new job. See docs/guides/checkpoints.md.

    With a `name`, a later run of the same work goes on too. `on_change` says what that does if its program is another.
    """

    error_title: ClassVar[str] = "Invalid checkpoint"

    warn_before: DurationField = timedelta(minutes=5)
    max_runs: Annotated[int, Field(ge=1, le=1000)] = 10
    dir: Word = _IN_WORKDIR
    name: Annotated[Word, AfterValidator(_folder_name)] | None = None
    on_change: Literal["refuse", "resume", "restart"] = "refuse"

    if TYPE_CHECKING:

        def __init__(self, /, **fields: Any) -> None: ...

    @property
    def has_own_dir(self) -> bool:
        return self.dir != _IN_WORKDIR

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.name is None and self.on_change != "refuse":
            raise ValueError("on_change is about an earlier run's checkpoint, so it needs a name")
        if self.name is not None and self.has_own_dir and not self.dir.startswith("/"):
            raise ValueError("with a name, dir must be an absolute path, as a later run may start in another folder")
        return self


class Pack(Checked):
    """Run `size` elements of an array in each job, `slots` at a time. See docs/guides/packs.md."""

    error_title: ClassVar[str] = "Invalid pack"

    size: Count
    slots: Annotated[Count, Field(le=MAX_SLOTS)] = 1

    if TYPE_CHECKING:

        def __init__(self, /, **fields: Any) -> None: ...


def _paths(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


class Cache(Checked):
    """Do not do again what has succeeded before. See docs/guides/cache.md."""

    error_title: ClassVar[str] = "Invalid cache"

    version: Annotated[str, PlainValidator(as_text)] = ""
    max_age: DurationField | None = None
    files: Annotated[tuple[Word, ...], BeforeValidator(_paths)] = ()
    max_size: SizeField = Size(2**30)
    refresh: bool = False

    if TYPE_CHECKING:

        def __init__(self, /, **fields: Any) -> None: ...


class RightSize(Checked):
    """Ask for the memory and time that jobs of this name have needed. See docs/guides/right-size.md."""

    error_title: ClassVar[str] = "Invalid right_size"

    min_runs: Annotated[Count, Field(le=RUNS)] = 3
    margin: Annotated[float, Field(ge=0, le=100)] = 0.2

    if TYPE_CHECKING:

        def __init__(self, /, **fields: Any) -> None: ...


def _pack(value: object) -> object:
    if isinstance(value, bool | float):
        raise ValueError("expected the number of elements for each job, or Pack(size=..., slots=...)")
    return {"size": value} if isinstance(value, int | str) else value


def _switch(value: object) -> object:
    if isinstance(value, str):
        value = {"true": True, "false": False}.get(value.strip().lower(), value)
    return {} if value is True else None if value is False else value


def _allowance(value: object) -> int | float:
    if isinstance(value, str) and value.strip().isdigit():
        return int(value)
    if (type(value) is int and value >= 0) or (isinstance(value, float) and 0 <= value < 1):
        return value
    raise ValueError("expected a number of elements, or a share below 1 such as 0.05")


def _web_address(url: str) -> str:
    # No error quotes the URL, which is a secret.
    with contextlib.suppress(ValueError):
        address = urlsplit(url)
        if address.scheme in ("https", "http") and address.hostname and address.port != 0:
            return url
    raise ValueError("expected an https:// or http:// URL with a valid host and port")


class RunOptions(Checked):
    """The keywords of `gridjobs.run`, which the engines' tasks take too. `None` leaves one at its default."""

    key: Annotated[str, PlainValidator(check_key)] | None = None
    timeout: SecondsField | None = None
    queue_timeout: SecondsField | None = None
    resubmit: Annotated[Resubmit | None, BeforeValidator(_switch)] = None
    checkpoint: Annotated[Checkpoint | None, BeforeValidator(_switch)] = None
    pack: Annotated[Pack | None, BeforeValidator(_pack)] = None
    cache: Annotated[Cache | None, BeforeValidator(_switch)] = None
    right_size: Annotated[RightSize | None, BeforeValidator(_switch)] = None
    allow_failures: Annotated[int | float, PlainValidator(_allowance)] = 0
    outputs_on_failure: bool = False
    strategy: Annotated[str | UserStrategy, PlainValidator(check_strategy)] = "in_order"
    replicas: Annotated[int, Field(ge=1, le=MAX_REPLICAS)] = 1
    per_cluster: dict[str, dict[str, Any]] = Field(default={})
    probe_timeout: SecondsField = 20
    succeed_when: Literal["all", "first"] = "all"
    on_replica_failure: Literal["cancel", "keep"] = "cancel"
    webhook: Annotated[Word, AfterValidator(_web_address)] | None = Field(default=None, repr=False)
    log_limit: Annotated[Size, PlainValidator(lambda v: Size(0) if v in (0, "0") else parse_size(v))] = Size(10 * 2**20)

    def __init__(self, /, **fields: Any) -> None:
        known = type(self).model_fields
        super().__init__(**{name: value for name, value in fields.items() if value is not None or name not in known})

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.pack and self.checkpoint:
            raise ValueError("pack is for short elements and checkpoint for long ones, so give only one of them")
        if self.cache and (self.key is not None or self.replicas > 1):
            raise ValueError("cache finds one result by what decides it, so it goes with neither a key nor replicas")
        return self

    @field_validator("per_cluster")
    @classmethod
    def _check_fields(cls, per_cluster: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        for changes in per_cluster.values():
            JobSpec(**changes)
        return per_cluster
