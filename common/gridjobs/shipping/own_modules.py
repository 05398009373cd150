"""Finds the user's own modules that a function imports, without running any. They are those that are not installed."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from gridjobs.shipping.imports import is_installed
from gridjobs.shipping.syntax import parse


def imported_by(call: Mapping[str, Any]) -> dict[str, list[bytes]]:
    """Return the texts of each own module or whole package that a call imports, also through another of them."""
    sources = [*call["imports"], *(piece.get("source", "") for piece in [call, *call.get("helpers", ())])]
    wanted = {name.partition(".")[0] for name in call.get("modules", ())}.union(*map(_imported_in, sources))
    found: dict[str, list[bytes]] = {}
    while wanted := wanted - found.keys() - sys.stdlib_module_names:
        name = wanted.pop()
        found[name] = [file.read_bytes() for file in _files_of(name) if file.is_file()]
        wanted.update(*map(_imported_in, found[name]))
    return {name: texts for name, texts in sorted(found.items()) if texts}


@functools.lru_cache(maxsize=1024)
def _imported_in(source: str | bytes) -> frozenset[str]:
    names: list[str] = []
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
    return frozenset(name.partition(".")[0] for name in names)


def _files_of(name: str) -> list[Path]:
    """A job looks in its folder first, which may be the current one even if this process does not look there."""
    specs = [PathFinder.find_spec(name, [os.getcwd()])]
    with contextlib.suppress(ValueError):  # A module that was made by hand.
        specs.append(importlib.util.find_spec(name))
    places = (place for spec in specs if spec for place in spec.submodule_search_locations or [spec.origin or ""])
    own = dict.fromkeys(Path(place).resolve() for place in places if place and not is_installed(place))
    return [file for path in own for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]
