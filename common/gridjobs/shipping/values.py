"""What a function has sent home: its value, or its exception."""

from __future__ import annotations

import contextlib
import datetime
import math
import os
from collections.abc import Callable
from typing import Any

from gridjobs.model import Outcome
from gridjobs.model.errors import JobFailed
from gridjobs.shipping.on_node import call as on_node

Own = Callable[[str], Any]


class RemoteTraceback(Exception):
    """The cause of an exception that was raised on a node."""


def traceback_in(result: Any) -> str | None:
    """Return the traceback that a function's job left as its result."""
    wrapped = isinstance(result, dict) and result.keys() - {"raised"} == {"traceback"}
    return result["traceback"] if wrapped and isinstance(result["traceback"], str) else None


def is_inline(result: Any) -> bool:
    """Say whether a function's value is in its job's result, and not in a file."""
    return isinstance(result, dict) and bool(result.keys() & {"value", "pickle"})


def _unpacked(entry: dict[str, Any], own: Own | None) -> Any:
    if "file" in entry and "data" not in entry:
        raise ValueError(entry.get("trouble") or f"it is in {entry['file']} on the cluster")
    return on_node.unpack(entry, own, entry.get("data"))


def value_of(outcome: Outcome, own: Own | None = None) -> Any:
    """Return what the function of a succeeded job returned: a list for `items`, with None for allowed failures.

    Only with `own`, which finds the classes of the function's file, is anything unpickled.
    """

    def unwrap(result: Any, index: int | None = None) -> Any:
        if isinstance(result, list):
            return [unwrap(item, position) for position, item in enumerate(result)]
        why = outcome.reason or "it left by sys.exit, or the connection cannot read output"
        if isinstance(result, dict) and result.keys() & {"value", "pickle", "file"}:
            try:
                return _unpacked(result, own)
            except Exception as error:
                why = str(error) if isinstance(error, ValueError) else f"it cannot be unpickled here: {error!r}"
        elif result is not None or index in outcome.failed_indices:
            return None
        raise JobFailed(
            f"Job {outcome.handle.id} succeeded, but the function's value did not come back: {why}", outcome
        )

    return unwrap(outcome.result)


def raised_in(result: Any, own: Own | None) -> Exception | None:
    """Return the exception of the first call that raised one, if it can be had."""
    for item in result if isinstance(result, list) else [result]:
        if own and (text := traceback_in(item)) and "raised" in item:
            with contextlib.suppress(Exception):
                if isinstance(error := _unpacked(item["raised"], own), Exception):
                    error.__cause__ = RemoteTraceback(f"\n{text.rstrip()}")
                    return error
    return None


def plain(value: Any, on_nan: Callable[[], object], *, dates: bool) -> Any:
    """Return a value for a place that holds no paths or NaN and, unless `dates`, no dates."""
    if isinstance(value, float) and not math.isfinite(value):
        on_nan()
        return None
    if type(value) is list:
        return [plain(item, on_nan, dates=dates) for item in value]
    if type(value) is dict:
        return {key: plain(item, on_nan, dates=dates) for key, item in value.items()}
    if isinstance(value, datetime.time) or (not dates and isinstance(value, datetime.date)):
        return value.isoformat()
    if not dates and isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
