"""Finds the source of a function or class, in a file or in a notebook's cells."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import inspect
import linecache
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gridjobs.model.errors import InvalidSpec
from gridjobs.shipping.syntax import parse


@dataclass(frozen=True)
class Definition:
    name: str
    source: str
    line: int
    file: str

    def node(self) -> Any:
        first = parsed(self.source).body[0]
        return first.body[0] if isinstance(first, ast.If) else first

    def piece(self) -> dict[str, Any]:
        return {"file": self.file.rpartition("/")[2], "source": self.source, "line": self.line}


@functools.lru_cache(maxsize=256)
def parsed(text: str) -> ast.Module:
    try:
        return parse(text)
    except SyntaxError:
        return ast.Module([], [])


def definition_of(value: Any, *, decorated: bool, near: str = "") -> Definition:
    """Return the source of a function or class, with its decorators or without. `near` is a file that may hold it."""
    try:
        file, lines, first = _class_lines(value, near) if isinstance(value, type) else _function_lines(value)
    except (OSError, TypeError, AttributeError):
        raise InvalidSpec(f"The source of {value!r} cannot be read; define it with `def` in a file") from None
    # Dedenting would change the text of multi-line strings, so an indented definition gets a block to stand in.
    indented = lines[0][:1].isspace()
    node = next(iter(parsed(("if 1:\n" if indented else "") + "".join(lines)).body), None)
    node = node.body[0] if isinstance(node, ast.If) else node
    name = value.__name__ if isinstance(value, type) else value.__code__.co_name
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) or node.name != name:
        raise InvalidSpec("Only a function that is defined with `def` can run as a job")
    skipped = 0 if decorated else node.lineno - 1 - indented
    source = ("if 1:\n" if indented else "") + "".join(lines[skipped:])
    return Definition(node.name, source, max(first + skipped - indented, 1), file)


def file_of(function: Any) -> str:
    """cloudpickle, by which Prefect and Dask hand a function to another process, keeps only its module's file name."""
    file: str = function.__code__.co_filename
    return function.__globals__.get("__file__", file) if file == "<dynamic-code>" else file


def _function_lines(function: Any) -> tuple[str, list[str], int]:
    file = file_of(function)
    linecache.lazycache(file, function.__globals__)
    lines, first = inspect.getsourcelines(function.__code__.replace(co_filename=file))
    _check_unedited(function, "".join(linecache.getlines(file, function.__globals__)))
    return file, lines, first


@functools.lru_cache(maxsize=32)
def _compiled(text: str) -> dict[tuple[str, int], Any]:
    found, codes = {}, []
    with contextlib.suppress(SyntaxError):
        codes.append(compile(text, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True))
    for code in codes:
        found[code.co_name, code.co_firstlineno] = code
        codes += filter(inspect.iscode, code.co_consts)
    return found


def _check_unedited(function: Any, text: str) -> None:
    """After an edit, the lines at which a function began may be those of another with its name."""
    code, compiled = function.__code__, _compiled(text)
    if compiled and code.co_name.isidentifier() and (code.co_name, code.co_firstlineno) not in compiled:
        raise InvalidSpec(f"{file_of(function)} has been edited since it was loaded, so {code.co_name}() is not found")


def _texts_of(cls: type, near: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the files that may hold a class. A notebook's cells are in the line cache, the latest last."""
    methods = (getattr(item, "__code__", None) for item in vars(cls).values())
    files = [code.co_filename for code in methods if code and code.co_qualname.startswith(f"{cls.__qualname__}.")]
    files.append(getattr(sys.modules.get(cls.__module__), "__file__", None) or near)
    files += [frame.f_code.co_filename for frame in _frames() if frame.f_globals.get("__name__") == cls.__module__]
    for file in (*files, *_cells()[::-1]):
        yield file, linecache.getlines(file)


def _cells() -> list[str]:
    return [name for name, entry in list(linecache.cache.items()) if len(entry) == 4 and entry[1] is None]


def texts_from(file: str) -> list[str]:
    """Return a file's text, or that of a notebook's cell and of all later ones."""
    cells = _cells()
    return ["".join(linecache.getlines(name)) for name in (cells[cells.index(file) :] if file in cells else [file])]


def _frames() -> Iterator[Any]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def _classes(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, ast.ClassDef]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef):
            yield prefix + child.name, child
            yield from _classes(child, f"{prefix}{child.name}.")
        elif isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _classes(child, f"{prefix}{child.name}.<locals>.")
        elif not isinstance(child, ast.expr):
            yield from _classes(child, prefix)


def _class_lines(cls: type, near: str) -> tuple[str, list[str], int]:
    for file, lines in _texts_of(cls, near):
        found = [node for name, node in _classes(parsed("".join(lines))) if name == cls.__qualname__]
        if found[1:]:
            raise InvalidSpec(f"{file} defines the class {cls.__name__} twice, so it is unclear which to send")
        for node in found:
            first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            return file, lines[first - 1 : node.end_lineno], first
    raise OSError


def assignment_of(value: Any, home: dict[str, Any]) -> Definition | None:
    """Return the line that makes a class by a call, as `namedtuple` does."""
    file = home.get("__file__", "")
    text = "".join(linecache.getlines(file, home)) if file and isinstance(value, type) else ""
    for node in parsed(text).body[::-1]:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == value.__name__:
            return Definition(value.__name__, f"{ast.get_source_segment(text, node)}\n", node.lineno, file)
    return None


def imports_in(namespace: Mapping[str, Any]) -> dict[str, list[tuple[str, str]]]:
    """Return, by the name that each binds, the module and attribute of a file's `from ... import` lines."""
    found: dict[str, list[tuple[str, str]]] = {}
    for node in ast.walk(parsed("".join(linecache.getlines(namespace.get("__file__") or "")))):
        if isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                module = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), namespace.get("__package__")
                )
                for alias in node.names:
                    found.setdefault(alias.asname or alias.name, []).append((module, alias.name))
    return found
