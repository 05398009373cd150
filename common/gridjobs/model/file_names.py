"""`{name}` in the paths of inputs and outputs: a call's argument, or a column of an array's rows."""

from __future__ import annotations

import difflib
import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gridjobs.model import patterns
from gridjobs.model.errors import InvalidSpec
from gridjobs.model.spec import JobSpec
from gridjobs.model.values import as_word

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


def _filled(path: str, values: Mapping[str, Any], escape: Callable[[str], str] = str) -> str:
    return _FIELD.sub(lambda name: escape(word_for(name[1], values[name[1]])) if name[1] in values else name[0], path)


def _filled_entry(kind: str, inside: str, outside: str, values: Mapping[str, Any]) -> tuple[str, str]:
    """In a pattern, a value stays plain text."""
    if kind != "outputs" or not patterns.is_pattern(inside):
        return _filled(inside, values), _filled(outside, values)
    own, folder = _filled(inside, values, _escaped), patterns.folder_for(inside, outside)
    if folder == outside:
        return own, _filled(outside, values)
    start = len(outside.rstrip("/")) - len(patterns.split(inside)[1])
    return own, _filled(outside[:start], values) + _filled(outside[start:], values, _escaped)


def _escaped(value: str) -> str:
    return glob.escape(value) if patterns.is_pattern(value) else value


def filled_in(kind: str, files: Mapping[str, str], values: Mapping[str, Any]) -> dict[str, str]:
    """Fill in the names that `values` has. Other braces stay as they are."""
    return dict(
        (inside, outside) if _is_literal(kind, outside) else _filled_entry(kind, inside, outside, values)
        for inside, outside in files.items()
    )


def _refuse_if_ambiguous(outside: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Such a file is mostly left by a slip, and every element would get it in place of its own."""
    for row in rows:
        try:
            own = _filled(outside, row)
        except InvalidSpec:
            continue  # No path can hold that value.
        if own != outside and os.path.exists(os.path.expanduser(own)):
            raise InvalidSpec(
                f"inputs: {outside!r} could mean the file of that very name, or {own!r}; delete or rename the first"
            )


def doubtful_names(spec: JobSpec, rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yield a warning for each name in braces that seems meant to be filled in from the rows, but will not be."""
    known = set[str]().union(*rows)
    for outside in spec.inputs.values():
        if _is_literal("inputs", outside) and (used := names_in(outside) & known):
            _refuse_if_ambiguous(outside, rows)
            yield f"inputs: {outside!r} exists under that very name, so {{{min(used)}}} is not filled in"
    for kind in ("inputs", "outputs"):
        paths = (" ".join(pair) for pair in getattr(spec, kind).items() if not _is_literal(kind, pair[1]))
        for name in {name for path in paths for name in _FIELD.findall(path)}.difference(known):
            for near in difflib.get_close_matches(name, list(map(str, known)), 1):
                yield f"{kind}: {{{name}}} names nothing, so it stays as it is; did you mean {{{near}}}?"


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
    changes: dict[str, dict[str, str]] = {"inputs": {}, "outputs": {}}
    owners: dict[str, int | None] = {}
    for kind, files in changes.items():
        for inside, outside in getattr(spec, kind).items():
            used = set() if _is_literal(kind, outside) else columns.intersection(_FIELD.findall(inside + outside))
            for index, row in rows.items() if used else ():
                if missing := used - row.keys():
                    raise InvalidSpec(f"{kind}: row {index} has no column {min(missing)} for the path {outside!r}")
                own, place = _filled_entry(kind, inside, outside, row)
                if (kind == "outputs" and own in files) or files.setdefault(own, place) != place:
                    raise InvalidSpec(
                        f"{kind}: the elements share a folder, and several would have {own!r} in it; "
                        "name it after a column that differs in every row, as in '{sample}.txt'"
                    )
                owners[own] = index if owners.get(own, index) == index else None
            if not used:
                files[inside] = outside
    return spec.model_copy(update=changes), {path: index for path, index in owners.items() if index is not None}


def output_patterns(spec: JobSpec) -> list[str]:
    """Return those of `by_row`'s outputs that are patterns. A wildcard in a row's value does not make one."""
    own = {inside: outside for inside, outside in spec.outputs.items() if patterns.is_pattern(inside)}
    return list(by_row(spec.model_copy(update={"inputs": {}, "outputs": own}))[0].outputs) if own else []


def output_places(spec: JobSpec) -> list[str]:
    """Return where the outputs go. For a pattern, that is the folder that gets its matches."""
    wild, files = set(output_patterns(spec)), by_row(spec)[0].outputs
    places = (patterns.folder_for(inside, outside) if inside in wild else outside for inside, outside in files.items())
    return list(dict.fromkeys(places))


def check_patterns(spec: JobSpec) -> None:
    """Refuse a pattern that would not do what it seems to, or by which one element could take another's files."""
    rows = (spec.array.rows if spec.array else None) or {}
    for inside in filter(patterns.is_pattern, spec.outputs):
        patterns.check(inside, spec.outputs[inside])
        own = {index: posixpath.normpath(_filled(inside, row, _escaped)) for index, row in rows.items()}
        for one, other in patterns.suspects(own) if len(set(own.values())) > 1 else ():
            if patterns.overlap(own[one], own[other]):
                raise InvalidSpec(
                    f"outputs: the elements share a folder, and one file could match both {own[one]!r} of row {one} "
                    f"and {own[other]!r} of row {other}; set the value apart by a sign that no value holds, "
                    "as in '{sample}/*'"
                )
