"""What a function gets of its task's context."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import UTC, datetime
from types import CodeType
from typing import Any

from gridjobs import InvalidSpec

# These are plain values, and stay the same from one visit to the next. A run without a date has None for most.
_VALUES = (
    *("ds", "ds_nodash", "ts", "ts_nodash", "ts_nodash_with_tz", "run_id", "params"),
    *("logical_date", "data_interval_start", "data_interval_end"),
)
_LIVE_OBJECTS = ("ti", "task_instance", "task", "dag", "dag_run", "var", "conn", "macros")
_LIVE_OBJECTS_HINT = "Pass what it needs as an argument, such as '{{ ti.try_number }}' or '{{ dag_run.conf.sample }}'"


def _constants(code: CodeType) -> Iterator[object]:
    for constant in code.co_consts:
        yield from _constants(constant) if isinstance(constant, CodeType) else [constant]


def _unpacks(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return any(step.opname == "DICT_MERGE" for step in dis.get_instructions(code)) or any(map(_unpacks, inner))


def _standard(value: Any) -> Any:
    """A node has no Pendulum."""
    return datetime.fromisoformat(value.isoformat()).astimezone(UTC) if isinstance(value, datetime) else value


def from_context(
    function: Callable[..., Any], positional: int, given: Collection[str], context: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the values for the parameters that a call leaves open, as Airflow fills them for any task function.

    `**context` gets all the plain ones. So does `**kwargs`, unless it may hold the caller's own options or be
    passed on as keywords: then it gets those whose names are among the function's strings.
    """
    parameters = list(inspect.signature(function).parameters.values())
    named = {item.name: item for item in parameters if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)}
    by_position = [name for name, item in named.items() if item.kind is not item.KEYWORD_ONLY][:positional]
    values: dict[str, Any] = {}
    for name in (name for name in named if name not in by_position and name not in given):
        if name in _LIVE_OBJECTS and name in context:
            raise InvalidSpec(f"The context's {name!r} cannot travel to a node. {_LIVE_OBJECTS_HINT}")
        if name in context:
            values[name] = context[name]
        elif name in _VALUES and named[name].default is inspect.Parameter.empty:
            values[name] = None
    if parameters and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
        code, rest = inspect.unwrap(function).__code__, parameters[-1].name
        is_free = rest == "kwargs" and named.keys() >= set(given) and not _unpacks(code)
        wanted = _VALUES if rest == "context" or is_free else list(_constants(code))
        values |= {name: context.get(name) for name in _VALUES if name in wanted and name not in (*named, *given)}
    return {name: _standard(value) for name, value in values.items()}
