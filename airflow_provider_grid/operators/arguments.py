"""Checks an operator's arguments when its DAG is parsed, as far as they are known by then."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gridjobs import InvalidSpec, JobSpec

SPEC_FIELDS = tuple(JobSpec.model_fields)
# RunOptions' fields but `timeout`, which is Airflow's execution_timeout. Named here, as that module is slow to load.
RUN_OPTIONS = (
    *("key", "queue_timeout", "resubmit", "checkpoint", "allow_failures", "strategy", "replicas", "per_cluster"),
    *("probe_timeout", "succeed_when", "on_replica_failure", "webhook", "log_limit", "outputs_on_failure", "pack"),
    *("cache", "right_size"),
)
# Without these, a job would run elsewhere or do something else.
_ALWAYS_TEXT = ("conn_id", "on", "command", "script", "gcp_conn_id", "impersonation_chain")
SECRET_PREFIXES = ("var:", "conn:")


def _items(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, Mapping) else value


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, Mapping | list | tuple):
        for item in _items(value):
            yield from _leaves(item)
    else:
        yield value


def is_known(value: object) -> bool:
    """Say whether a value is given, and holds no template, XCom or parameter."""
    return value is not None and not any(
        any(mark in leaf for mark in ("{{", "{%")) if isinstance(leaf, str) else _resolves(leaf)
        for leaf in _leaves(value)
    )


def as_meant(name: str, given: object, rendered: Any) -> Any:
    """Return a field after templating. A template gives text, where its author may mean a count, or nothing."""
    if name in ("inputs", "outputs") and isinstance(given, Mapping | list | tuple) and len(given) == len(rendered):
        # An empty path is refused, where `None` would pass for a file's name.
        paths = [as_meant("", *pair) or "" for pair in zip(_items(given), _items(rendered), strict=True)]
        return dict(zip(rendered, paths, strict=True)) if isinstance(rendered, Mapping) else paths
    if not (isinstance(given, str) and isinstance(rendered, str)) or is_known(given) or name in _ALWAYS_TEXT:
        return rendered
    text = rendered.strip()
    if name == "array" and text != "None":
        # An empty one has no elements, whereas a task without one runs a job.
        return int(text) if text.isdecimal() else rendered
    return None if text in ("", "None") else rendered


def _resolves(value: object) -> bool:
    return callable(value) or (hasattr(value, "resolve") and not hasattr(value, "__fspath__"))


def check_arguments(task_id: str, given: Mapping[str, Any]) -> None:
    known = {name: given[name] for name in (*SPEC_FIELDS, *RUN_OPTIONS) if is_known(given.get(name))}
    if str(known.get("webhook")).startswith(SECRET_PREFIXES):
        del known["webhook"]
    try:
        programs = [name for name in ("command", "script", "script_path", "script_file") if given.get(name) is not None]
        if len(programs) > 1:
            raise InvalidSpec(f"give only one of {' and '.join(programs)}")
        JobSpec(**{name: known[name] for name in known.keys() & SPEC_FIELDS})
        if options := {name: known[name] for name in known.keys() & RUN_OPTIONS}:
            from gridjobs.engine.running import RunOptions

            RunOptions(**options)
    except InvalidSpec as error:
        raise InvalidSpec(f"Task {task_id!r}: {error}") from None
