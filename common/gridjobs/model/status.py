"""Where a job stands."""

from __future__ import annotations

import signal
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from decimal import Decimal
from enum import StrEnum
from typing import Any, NamedTuple, Self

from pydantic import TypeAdapter

from gridjobs.model.array import format_indices
from gridjobs.model.handle import JobHandle


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUSPENDED = "suspended"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    LOST = "lost"

    @property
    def ended(self) -> bool:
        return self not in (JobState.QUEUED, JobState.RUNNING, JobState.SUSPENDED)


class Cause(StrEnum):
    """Why a job failed."""

    EXIT_CODE = "exit_code"
    SIGNAL = "signal"
    OUT_OF_MEMORY = "out_of_memory"
    TIME_LIMIT = "time_limit"
    PREEMPTED = "preempted"
    NODE_FAILURE = "node_failure"
    OUT_OF_CREDITS = "out_of_credits"
    NEVER_STARTED = "never_started"
    STAGING = "staging"
    UNKNOWN = "unknown"


class Fate(NamedTuple):
    """The part of a status that a backend translates from its cluster's words."""

    state: JobState
    cause: Cause | None = None
    exit_code: int | None = None
    reason: str = ""


def by_exit(code: int, signal_number: int = 0) -> Fate:
    """Return the fate of a job whose script has ended by itself."""
    if signal_number:
        name = next((f" ({known.name})" for known in signal.Signals if known == signal_number), "")
        return Fate(JobState.FAILED, Cause.SIGNAL, 128 + signal_number, f"killed by signal {signal_number}{name}")
    return Fate(JobState.FAILED, Cause.EXIT_CODE, code) if code else Fate(JobState.SUCCEEDED, exit_code=0)


# The worst first.
_BAD_ENDS = (JobState.FAILED, JobState.LOST, JobState.CANCELLED)
_WARNING = "warning: "
_adapters: dict[type, TypeAdapter[Any]] = {}


def _adapter(kind: type) -> TypeAdapter[Any]:
    if kind not in _adapters:
        _adapters[kind] = TypeAdapter(kind)
    return _adapters[kind]


class PlainJson:
    """Gives a dataclass its JSON form."""

    __slots__ = ()

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON, which `from_dict` reads back."""
        data: dict[str, Any] = _adapter(type(self)).dump_python(self, mode="json")
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        value: Self = _adapter(cls).validate_python(data)
        return value


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """What a job used, and what it was given, over all its tasks. `None` is unknown. Memory is in bytes."""

    cpu_seconds: float | None = None
    peak_memory: int | None = None
    cpus: int | None = None
    memory: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ElementStatus(PlainJson):
    """One element of an array; also the part of a job's status that an element shares. Times carry a zone."""

    state: JobState
    cause: Cause | None = None
    exit_code: int | None = None
    reason: str = ""
    started_at: datetime | None = None
    ended_at: datetime | None = None
    nodes: tuple[str, ...] = ()
    usage: Usage | None = None
    result: Any = None

    @property
    def warning(self) -> str:
        """What is in doubt although the job has succeeded. It is the end of `reason`."""
        return self.reason.partition(_WARNING)[2] if self.state is JobState.SUCCEEDED else ""

    def warned(self, text: str) -> Self:
        if not text or text in self.warning:
            return self
        addition = text if self.warning else _WARNING + text
        return replace(self, reason="; ".join(filter(None, (self.reason, addition))))

    @property
    def run_seconds(self) -> float | None:
        return (self.ended_at - self.started_at).total_seconds() if self.started_at and self.ended_at else None

    @property
    def cpu_efficiency(self) -> float | None:
        """The share of its CPUs' time that the job used."""
        if self.usage and self.usage.cpus and self.usage.cpu_seconds is not None and self.run_seconds:
            return self.usage.cpu_seconds / (self.usage.cpus * self.run_seconds)
        return None


@dataclass(frozen=True, slots=True, kw_only=True)
class JobStatus(ElementStatus):
    """A job at one moment. `elements` is by array index; `native` has the backend's own fields, as plain JSON."""

    handle: JobHandle
    name: str = ""
    submitted_at: datetime | None = None
    cost: Decimal | None = None
    url: str | None = None
    elements: dict[int, ElementStatus] | None = None
    native: dict[str, Any] = field(default_factory=dict)

    @property
    def queued_seconds(self) -> float | None:
        return (self.started_at - self.submitted_at).total_seconds() if self.submitted_at and self.started_at else None

    @property
    def failed_indices(self) -> list[int]:
        """The array's elements that have ended without success."""
        return [index for index, item in (self.elements or {}).items() if item.state in _BAD_ENDS]

    def as_element(self) -> ElementStatus:
        return ElementStatus(**{name: getattr(self, name) for name in ElementStatus.__dataclass_fields__})

    def with_elements(self, elements: Mapping[int, ElementStatus]) -> JobStatus:
        """Return this array's status summed up anew from other elements."""
        own = ("name", "submitted_at", "cost", "url", "native", "usage")
        return self.of_array(self.handle, elements, **{name: getattr(self, name) for name in own})

    @classmethod
    def of_array(cls, handle: JobHandle, elements: Mapping[int, ElementStatus], **fields: Any) -> JobStatus:
        """Sum up an array: it ends when all its elements have, and succeeds only if they all did."""
        ordered = {index: elements[index] for index in sorted(elements)}
        items = ordered.values()
        by_state: dict[JobState, list[int]] = defaultdict(list)
        for index, item in ordered.items():
            by_state[item.state].append(index)
        state = _overall(by_state.keys())
        alike = [ordered[index] for index in by_state.get(state, ())]
        # Elements that never started may only have shared a job with the one that is to blame.
        first = next((item for item in alike if item.cause is not Cause.NEVER_STARTED), next(iter(alike), None))
        starts = [item.started_at for item in items if item.started_at]
        ends = [item.ended_at for item in items if item.ended_at]
        results = [item.result for item in items]
        summed: dict[str, Any] = {
            "state": state,
            "cause": first.cause if first and state.ended else None,
            "exit_code": (first.exit_code if first else 0) if state.ended else None,
            "reason": first.reason if first and state is JobState.QUEUED else _tally(ordered, by_state, state.ended),
            "started_at": min(starts, default=None),
            "ended_at": max(ends, default=None) if state.ended else None,
            "result": None if results and all(result is None for result in results) else results,
            "nodes": tuple(dict.fromkeys(node for item in items for node in item.nodes)),
        }
        return cls(handle=handle, elements=ordered, **(summed | fields))


def _overall(states: Collection[JobState]) -> JobState:
    live = {state for state in states if not state.ended}
    if live:
        if JobState.RUNNING in live or len(live) < len(states):
            return JobState.RUNNING
        return JobState.SUSPENDED if JobState.SUSPENDED in live else JobState.QUEUED
    return next((state for state in _BAD_ENDS if state in states), JobState.SUCCEEDED)


def _tally(elements: Mapping[int, ElementStatus], by_state: Mapping[JobState, list[int]], name_them: bool) -> str:
    parts = []
    for state in JobState:
        if indices := by_state.get(state):
            which = f" (elements {format_indices(indices)})" if name_them and state is not JobState.SUCCEEDED else ""
            parts.append(f"{len(indices)} {state}{which}")
    tally = ", ".join(parts) or "the array is empty"
    if not name_them:
        return tally
    stuck = [index for index, item in elements.items() if item.cause is Cause.NEVER_STARTED]
    if stuck and (reason := elements[stuck[0]].reason):
        are_all = len(stuck) == len(by_state.get(JobState.FAILED, ()))
        tally += f"; {reason}" if are_all else f"; elements {format_indices(stuck)}: {reason}"
    if doubted := [index for index, item in elements.items() if item.reason and item.warning]:
        return f"{tally}; {_WARNING}elements {format_indices(doubted)}: {elements[doubted[0]].warning}"
    return tally
