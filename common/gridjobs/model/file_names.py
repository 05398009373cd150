"""`{name}` in the paths of inputs and outputs: a call's argument, or a column of an array's rows."""

from __future__ import annotations

import difflib
import logging
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from gridjobs.model.errors import InvalidSpec
from gridjobs.model.spec import JobSpec
from gridjobs.model.values import as_word

log = logging.getLogger(__name__)
_FIELD = re.compile(r"(?<!\$)\{(\w+)\}")


def _is_literal(kind: str, outside: str) -> bool:
    """An input that exists under its very name is that file."""
    return kind == "inputs" and "{" in outside and os.path.exists(os.path.expanduser(outside))


def names_in(text: str) -> set[str]:
    return set(_FIELD.findall(text))


def word_for(name: str, value: Any) -> str:
    try:
        return as_word(value.isoformat() if hasattr(value, "isoformat") else value)
    except ValueError as error:
        raise InvalidSpec(f"{{{name}}} cannot be filled into the path of an input or output: {error}") from None


def _filled(path: str, values: Mapping[str, Any]) -> str:
    return _FIELD.sub(lambda field: word_for(field[1], values[field[1]]) if field[1] in values else field[0], path)


def filled_in(kind: str, files: Mapping[str, str], values: Mapping[str, Any]) -> dict[str, str]:
    """Fill in the names that `values` has. Other braces stay as they are."""
    return dict(
        (inside, outside) if _is_literal(kind, outside) else (_filled(inside, values), _filled(outside, values))
        for inside, outside in files.items()
    )


def warn_of_typos(spec: JobSpec, known: Collection[Any]) -> None:
    for kind in ("inputs", "outputs"):
        paths = (" ".join(pair) for pair in getattr(spec, kind).items() if not _is_literal(kind, pair[1]))
        for name in {name for path in paths for name in _FIELD.findall(path)}.difference(known):
            for near in difflib.get_close_matches(name, list(map(str, known)), 1):
                log.warning("%s: {%s} names nothing, so it stays as it is; did you mean {%s}?", kind, name, near)


def renamed(kind: str, files: Mapping[str, str], names: Mapping[str, str]) -> dict[str, str]:
    return filled_in(kind, files, {name: f"{{{column}}}" for name, column in names.items()})


def as_pattern(path: str) -> str:
    """Return the glob for all that a path may stand for."""
    return _FIELD.sub("*", path)


def by_row(spec: JobSpec) -> tuple[JobSpec, dict[str, int]]:
    """Return the spec with an entry for each row's files, and the element of each file that only one of them has."""
    rows = spec.array.rows if spec.array else None
    if not rows or "{" not in "".join([*spec.inputs, *spec.inputs.values(), *spec.outputs, *spec.outputs.values()]):
        return spec, {}
    columns = set[str]().union(*rows.values())
    warn_of_typos(spec, columns)
    changes: dict[str, dict[str, str]] = {"inputs": {}, "outputs": {}}
    owners: dict[str, int | None] = {}
    for kind, files in changes.items():
        for inside, outside in getattr(spec, kind).items():
            used = set() if _is_literal(kind, outside) else columns.intersection(_FIELD.findall(inside + outside))
            for index, row in rows.items() if used else ():
                if missing := used - row.keys():
                    raise InvalidSpec(f"{kind}: row {index} has no column {min(missing)} for the path {outside!r}")
                own, place = _filled(inside, row), _filled(outside, row)
                if (kind == "outputs" and own in files) or files.setdefault(own, place) != place:
                    raise InvalidSpec(
                        f"{kind}: the elements share a folder, and several would have {own!r} in it; "
                        "name it after a column that differs in every row, as in '{sample}.txt'"
                    )
                owners[own] = index if owners.get(own, index) == index else None
            if not used:
                files[inside] = outside
    return spec.model_copy(update=changes), {path: index for path, index in owners.items() if index is not None}
