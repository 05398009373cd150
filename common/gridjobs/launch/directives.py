"""Notices the lines of a script that are meant for another scheduler than the one that is to run it."""

from __future__ import annotations

import functools
import logging
import re

from gridjobs.model import JobSpec
from gridjobs.model.errors import InvalidSpec

log = logging.getLogger(__name__)
# How each starts, and its option for an array.
_KINDS = {"#SBATCH": "-a|--array", "#$": "-t", "#PBS": "-[Jt]", "#BSUB": r"-J\s*\S+\["}


@functools.lru_cache(maxsize=16)
def _warn_once(text: str) -> None:
    log.warning("Job script: %s", text)


def check_directives(spec: JobSpec, script: str | None, title: str, own: str = "") -> None:
    """A script that also has lines of its `own` kind was written for both."""
    text = script or spec.script or ""
    found = {kind: re.findall(rf"^{re.escape(kind)}(\s+-.*)", text, re.MULTILINE) for kind in _KINDS}
    for kind, lines in () if found.get(own) else found.items():
        if spec.array is None and any(re.search(rf"\s(?:{_KINDS[kind]})", line) for line in lines):
            raise InvalidSpec(
                f"The script asks for an array in a {kind} line, which {title} does not read; give the spec's array, "
                "and let the script use $GRID_ARRAY_INDEX"
            )
        if lines:
            _warn_once(f"{title} does not read its {kind} lines; give what they ask for as the spec's fields")
