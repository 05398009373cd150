"""`*`, `?` and `[12]` in the paths of outputs. As in a shell, none stands for a `/` or for a name's leading dot."""

from __future__ import annotations

import fnmatch
import functools
import os
import posixpath
import re
import string
from collections.abc import Iterator, Mapping

from gridjobs.model.errors import InvalidSpec

# Brackets round anything else are plain text, as shells disagree about them.
WILDCARD = re.compile(r"(\*|\?|\[!?[\w.*?\[-]+\])", re.ASCII)
_ESCAPED = re.compile(r"\[([*?\[])\]")


def is_pattern(path: str) -> bool:
    return WILDCARD.search(path) is not None


def split(pattern: str) -> tuple[str, str]:
    """Return the folder in which a pattern begins to match, and the rest of it."""
    parts = posixpath.normpath(pattern).split("/")
    first = next((place for place, part in enumerate(parts) if is_pattern(_ESCAPED.sub("", part))), len(parts) - 1)
    return _ESCAPED.sub(r"\1", "/".join(parts[:first])), "/".join(parts[first:])


def folder_for(pattern: str, outside: str) -> str:
    """Return the folder that gets a pattern's matches: `outside`, less the pattern if that is repeated there."""
    rest, path = split(pattern)[1], outside.rstrip("/")
    return path.removesuffix(rest) or "." if f"/{path}".endswith(f"/{rest}") else outside


def check(pattern: str, outside: str) -> None:
    if "**" in pattern:
        raise InvalidSpec(
            f"Invalid job spec: outputs: {pattern!r} has **, and no pattern reaches into folders of any depth; "
            "write */ for each level, or name the folder"
        )
    if "/*" in f"/{folder_for(pattern, outside)}":
        raise InvalidSpec(
            f"Invalid job spec: outputs: what matches {pattern!r} keeps its name, so it cannot become {outside!r}; "
            "give the pattern and a folder, as in {'*/*.bam': 'results'}"
        )


def _signs(part: str) -> list[str]:
    pieces = WILDCARD.split(part)
    return [sign for place, piece in enumerate(pieces) for sign in ([piece] if place % 2 else piece)]


def _fits(sign: str, letter: str) -> bool:
    return fnmatch.fnmatchcase(letter, sign) if is_pattern(sign) else sign == letter


def _name_fits(part: str, name: str) -> bool:
    plain = "".join("[[]" if sign == "[" else sign for sign in _signs(part))
    return fnmatch.fnmatchcase(name, plain) and (part.startswith(".") or not name.startswith("."))


def takes(pattern: str, path: str, *, or_below: bool = False) -> bool:
    """Say whether a path matches or is in a folder that does. `or_below`: or whether something in it could match."""
    parts, names = pattern.split("/"), path.split("/")
    return (or_below or len(parts) <= len(names)) and all(map(_name_fits, parts, names))


@functools.lru_cache(maxsize=4096)
def _share_a_letter(one: str, other: str) -> bool:
    return any(_fits(one, letter) and _fits(other, letter) for letter in (*one, *other, *string.printable))


def _share_a_name(one: str, other: str) -> bool:
    left, right = _signs(one), _signs(other)
    ahead, seen = [(0, 0)], set[tuple[int, int]]()
    while ahead:
        if (place := ahead.pop()) in seen:
            continue
        seen.add(place)
        here, there = place
        mine, theirs = "".join(left[here : here + 1]), "".join(right[there : there + 1])
        if "*" in (mine, theirs):
            ahead += [(here + bool(mine), there), (here, there + bool(theirs))]
        elif mine and theirs and _share_a_letter(mine, theirs):
            ahead.append((here + 1, there + 1))
    return (len(left), len(right)) in seen


def overlap(one: str, other: str) -> bool:
    """Say whether some file could be taken by both patterns."""
    return all(map(_share_a_name, one.split("/"), other.split("/")))


def suspects(patterns: Mapping[int, str]) -> Iterator[tuple[int, int]]:
    """Yield the pairs that may overlap, of patterns that differ by a row's values, without trying every pair."""
    shared = len(posixpath.dirname(os.path.commonprefix(list(patterns.values()))))  # noqa: RUF071
    parts = {index: pattern[shared:].lstrip("/").partition("/")[0] for index, pattern in patterns.items()}
    starts = {index: part.partition("*")[0] for index, part in parts.items()}
    ends = {index: part.rpartition("*")[2][::-1] for index, part in parts.items()}
    keys = max(starts, ends, key=lambda keys: len(set(keys.values())))
    shorter: list[int] = []
    for index in sorted(keys, key=keys.__getitem__):
        while shorter and not keys[index].startswith(keys[shorter[-1]]):
            shorter.pop()
        yield from ((other, index) for other in shorter)
        shorter.append(index)
