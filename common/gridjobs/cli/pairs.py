"""Flags of the form NAME=VALUE."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable
from typing import Any

from gridjobs.cli.files import read_text
from gridjobs.model import merge
from gridjobs.model.errors import InvalidSpec


def pairs(flag: str, words: Iterable[str] | None) -> dict[str, str]:
    """No value is echoed in an error, as it may be a secret given by mistake."""
    found: dict[str, str] = {}
    for word in words or ():
        name, equals, value = word.partition("=")
        if not equals or not name:
            raise InvalidSpec(f"{flag} takes NAME=VALUE")
        if name in found:
            raise InvalidSpec(f"{flag} gives {name!r} twice")
        found[name] = value
    return found


def typed(what: str, value: str) -> Any:
    """Read JSON only where it is unmistakable, so that `1.10` and `007` stay as they were typed."""
    if value.startswith("@"):
        try:
            return json.loads(read_text(value[1:], "JSON file"))
        except (ValueError, RecursionError) as error:
            raise InvalidSpec(f"{what}: {value[1:]} is not valid JSON: {error}") from None
    if re.fullmatch(r'true|false|null|0|-?[1-9][0-9]{0,17}|[{\["].*', value, re.DOTALL):
        try:
            return json.loads(value)
        except (ValueError, RecursionError) as error:
            if value.startswith("{"):
                raise InvalidSpec(f"{what} is not valid JSON: {error}") from None
    return value


def nested(flag: str, words: Iterable[str] | None, owners: Iterable[str] = ()) -> dict[str, Any]:
    """Read `a.b=1` as `{"a": {"b": 1}}`. Names among `owners` may hold dots themselves."""
    parts = []
    for name, text in pairs(flag, words).items():
        owner = max((owner for owner in owners if name.startswith(f"{owner}.")), key=len, default=None)
        path = [owner, *name[len(owner) + 1 :].split(".")] if owner else name.split(".")
        value = typed(f"{flag} {name}", text)
        for step in reversed(path):
            value = {step: value}
        parts.append(value)
    return functools.reduce(merge, parts, {})
