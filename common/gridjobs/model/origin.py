"""Whose job it is: a line that an engine gives each job, and that can be found again in whatever the cluster shows.

Jobs outlive releases, so tests/golden/origin.json holds the form fast.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from urllib.parse import quote, unquote

_START = "gridjobs-origin1:"
_ORIGIN = re.compile(rf"{_START}([\w=.:,+~/-]+),end\b", re.ASCII)


def origin_line(fields: Mapping[str, str]) -> str:
    """Return one word that no shell, scheduler or JSON needs to quote. `~` stands where a URL would have `%`."""
    values = (quote(value, safe=":+/").replace("~", "%7E").replace("%", "~") for value in fields.values())
    return _START + "".join(f"{name}={value}," for name, value in zip(fields, values, strict=True)) + "end"


def origin_in(text: str) -> dict[str, str]:
    """Return the fields of the first whole origin in `text`, or none."""
    found = _ORIGIN.search(text)
    pairs = (pair.partition("=") for pair in found[1].split(",")) if found else ()
    return {name: unquote(value.replace("~", "%")) for name, _, value in pairs}
