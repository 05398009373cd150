"""Plain values as Python expressions, which any release of Python reads and no unpickling is needed for."""

from __future__ import annotations

import datetime
import decimal
import logging
import pathlib
import re
from collections.abc import Callable
from typing import Any

SCALARS = (type(None), bool, int, str, bytes, float)


class NoLiteral(Exception):
    pass


def literal(value: Any, other: Callable[[Any], str]) -> str:
    """`other` is asked for what is not plain, and may raise `NoLiteral`."""
    kind = type(value)
    if kind in (float, complex):
        return f"__import__('builtins').{kind.__name__}({repr(value)!r})"
    if kind in (*SCALARS, range):
        return repr(value)
    if kind in (list, tuple, set, frozenset):
        items = [literal(item, other) for item in value]
        ordered = items if kind in (list, tuple) else sorted(items)
        return f"__import__('builtins').{kind.__name__}([{', '.join(ordered)}])"
    if kind is dict:
        return f"{{{', '.join(f'{literal(key, other)}: {literal(item, other)}' for key, item in value.items())}}}"
    if isinstance(value, pathlib.PurePath):
        return f"__import__('pathlib').Path({str(value)!r})"
    if kind is re.Pattern:
        return f"__import__('re').compile({value.pattern!r}, {value.flags})"
    if kind is decimal.Decimal:
        return f"__import__('decimal').{value!r}"
    if isinstance(value, logging.Logger):
        return f"__import__('logging').getLogger({None if value is logging.root else value.name!r})"
    if kind in (datetime.date, datetime.datetime, datetime.time):
        return f"__import__('datetime').{kind.__name__}.fromisoformat({value.isoformat()!r})"
    if kind is datetime.timedelta:
        return repr(value).replace("datetime", "__import__('datetime')", 1)
    if kind.__module__ == "numpy" and getattr(value, "shape", None) == () and value.dtype.kind in "biuf":
        return literal(value.item(), other)
    return other(value)
