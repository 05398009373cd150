"""How a job is named once it exists."""

from __future__ import annotations

import functools
import re
import sys
from dataclasses import dataclass, replace
from typing import Any, Self
from urllib.parse import quote, unquote

from pydantic_core import core_schema

from gridjobs.model.array import format_indices, parse_indices
from gridjobs.model.base_errors import InvalidSpec

_VERSION = 1
_SEALS = {"1": True, "maybe": None}
_HANDLE = re.compile(r"grid(\d{1,4}):([a-z0-9_]+):(\S*)")


@dataclass(frozen=True, slots=True)
class JobRef:
    """One native job: what a backend needs to find it again from any process. It holds no secret.

    The core fills in `token` (the key's mark) and `indices` (the user's array indices that this job runs). Both are
    empty for a job that was started elsewhere.
    """

    id: str
    token: str = ""
    indices: tuple[int, ...] = ()
    data: tuple[tuple[str, str], ...] = ()

    def __hash__(self) -> int:
        return hash((self.id, self.token))

    def get(self, name: str, default: str = "") -> str:
        """Return one of the backend's own values."""
        return next((value for key, value in self.data if key == name), default)

    @property
    def sealed(self) -> bool | None:
        """Whether the job's script ends with a closing line; None for one that was found and may be of any release."""
        return _SEALS.get(self.get("seal"), False)

    def with_seal(self, sealed: bool | None) -> JobRef:
        return self.having(seal=next((mark for mark, meaning in _SEALS.items() if meaning is sealed), ""))

    def having(self, **values: str) -> JobRef:
        """Return a copy with more of the backend's own values. Empty ones are left out."""
        merged = {**dict(self.data), **values}
        return replace(self, data=_shared(tuple(sorted(item for item in merged.items() if item[1]))))

    def __str__(self) -> str:
        fields = [("@k", self.token), ("@i", format_indices(self.indices)), *self.data]
        return ",".join([_quote(self.id), *(f"{name}={_quote(value)}" for name, value in fields if value)])

    @classmethod
    def parse(cls, text: str) -> JobRef:
        native_id, *pairs = text.split(",")
        if not native_id:
            raise ValueError("an id is missing")
        values = {name: unquote(value) for name, value in (pair.split("=") for pair in pairs)}
        return cls(unquote(native_id), values.pop("@k", ""), parse_indices(values.pop("@i", ""))).having(**values)


@functools.lru_cache(maxsize=256)
def _shared(data: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
    """Most of a connection's jobs have the same folders, so thousands of handles can hold one copy."""
    return data


def _quote(text: str) -> str:
    return quote(text, safe="/:")


@dataclass(frozen=True, slots=True)
class JobHandle:
    """Names a job, from any process and in any later release. `str(handle)` and `JobHandle.parse` round-trip."""

    backend: str
    refs: tuple[JobRef, ...] = ()

    @property
    def id(self) -> str:
        """The backend's own id; the first one for a split array, and empty for an empty array."""
        return self.refs[0].id if self.refs else ""

    @property
    def ids(self) -> list[str]:
        """The backend's own ids: more than one only for a split array."""
        return [ref.id for ref in self.refs]

    def __str__(self) -> str:
        return f"grid{_VERSION}:{self.backend}:{'+'.join(map(str, self.refs))}"

    @classmethod
    def parse(cls, text: str | JobHandle) -> JobHandle:
        """Read what `str(handle)` wrote."""
        if isinstance(text, JobHandle):
            return text
        match = _HANDLE.fullmatch(text.strip()) if isinstance(text, str) else None
        if not match:
            raise InvalidSpec(f"{text!r:.100} is not a job handle; for the cluster's own job id, use attach()")
        if int(match[1]) > _VERSION:
            raise InvalidSpec("This job handle was written by a newer gridjobs; upgrade to read it")
        try:
            return cls(
                sys.intern(match[2]), tuple(JobRef.parse(part) for part in match[3].split("+")) if match[3] else ()
            )
        except ValueError as error:
            raise InvalidSpec(f"The job handle {text!r:.100} is damaged: {error}") from None

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[Self], handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(cls.parse, serialization=core_schema.to_string_ser_schema())
