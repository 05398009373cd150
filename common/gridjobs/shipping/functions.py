"""A Python function as a job. It travels as source, so the node needs only a Python, of any release."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import json
import os
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

from gridjobs.model import JobSpec, digest, suggest
from gridjobs.model.errors import InvalidSpec
from gridjobs.shipping import imports
from gridjobs.shipping.arguments import ArgumentPacker, Arguments
from gridjobs.shipping.definitions import definition_of
from gridjobs.shipping.on_node import call as on_node
from gridjobs.shipping.source import Collector
from gridjobs.shipping.syntax import parse

MAX_MODULE_BYTES = 2**20


def check_function(function: Callable[..., Any]) -> None:
    """Refuse a function that cannot be sent, so that an engine can say so when it is decorated."""
    definition_of(inspect.unwrap(function), decorated=False)


def check_serializer(serializer: object) -> None:
    if serializer not in ("json", "pickle"):
        raise InvalidSpec(f"serializer is 'json' or 'pickle', not {serializer!r}")


class Shipped:
    """A callable with all that it needs. Unless `as_task`, its decorators travel too; a task's are the engine's.

    `with_project`: the job has the user's packages, so a function of one is imported there, as its fellows may do too.
    `stand_in` returns what is to travel in place of a value that the function uses: that, another or an `Expression`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        serializer: str = "json",
        *,
        as_task: bool = True,
        with_project: bool = False,
        stand_in: Callable[[Any], Any] | None = None,
    ) -> None:
        check_serializer(serializer)
        self._serializer = serializer
        self._callable = inspect.unwrap(function) if as_task else function
        inner = function
        while isinstance(inner, functools.partial):
            inner = inner.func
        inner = inspect.unwrap(getattr(inner, "__func__", inner))
        self._title = getattr(inner, "__name__", type(inner).__name__)
        home = inner.__globals__ if isinstance(inner, FunctionType) else {}
        if not as_task and not home:
            owner = inner if isinstance(inner, type) else type(inner)
            home = vars(module) if (module := inspect.getmodule(owner)) else {}
        if not as_task and _is_importable(home, inner, with_project):
            home = {}
        self._collector = Collector(home, f"{self._title}()", may_pickle=serializer == "pickle", stand_in=stand_in)
        if as_task:
            self._main = self._collector.task(inner)
        else:
            if self._title == "<lambda>":
                raise InvalidSpec("Only a function that is defined with `def` can run as a job")
            label = self._title if function is inner else on_node.CALLED
            self._main = {"name": self._collector.held(label, function), "source": ""}
        imports.warn_of_changed_modules(inner.__globals__ if isinstance(inner, FunctionType) else {})

    def mark(self) -> str:
        """Return what is the same for two that run the same code on the same constants."""
        return digest(json.dumps([self._main, self._collector.pieces(), self._collector.imports]), 26)

    def helpers(self) -> list[Any]:
        """Return what it uses of its own file, without the places there."""
        return [{name: piece[name] for name in piece.keys() - {"line", "file"}} for piece in self._collector.pieces()]

    def own(self, name: str) -> Any:
        """Return what a name of the function's module on the node stands for here."""
        return self._collector.lookup(name)

    def spec(
        self,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        items: Sequence[Any] | None = None,
        calls: Sequence[Arguments] | None = None,
        python: str | Sequence[str] | None = None,
        fields: Mapping[str, Any] | None = None,
    ) -> JobSpec:
        """Return the job that makes the call, or with `items` an array that passes each as the first argument.

        With `calls`, it is an array that makes each of those. `python` is the interpreter on the node.
        """
        collector, signature = self._collector, None
        with contextlib.suppress(TypeError, ValueError):
            signature = inspect.signature(self._callable, follow_wrapped=False)
        arguments = ArgumentPacker(self._title, collector.name_of if self._serializer == "pickle" else None)
        packed = (
            arguments.pack(signature, args, kwargs or {}, items)
            if calls is None
            else arguments.pack_all(signature, calls)
        )
        call = self._main | packed
        more = {"helpers": collector.pieces(), "submodules": collector.submodules}
        more |= {"modules": sorted(collector.modules), "serializer": self._serializer * (self._serializer != "json")}
        call |= {"imports": collector.imports, **{name: value for name, value in more.items() if value}}
        return arguments.spec(call, python, fields)


def _is_importable(home: Mapping[str, Any], inner: Any, with_project: bool) -> bool:
    file = str(home.get("__file__") or "")
    is_installed = not file or imports.is_installed(file)
    is_member = with_project and bool(home.get("__package__")) and "<locals>" not in getattr(inner, "__qualname__", "")
    is_loaded = home.get("__name__") != "__main__" and home.get("__spec__") is not None
    return is_loaded and (is_installed or (is_member and not os.path.basename(file).startswith("test_")))


def function_spec(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    serializer: str = "json",
    **more: Any,
) -> JobSpec:
    """Return the job that calls a task's function; see `Shipped.spec`."""
    return Shipped(function, serializer).spec(args, kwargs, **more)


def module_spec(
    source: str,
    file: str,
    name: str,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    items: Sequence[Any] | None = None,
    python: str | None = None,
    fields: Mapping[str, Any] | None = None,
) -> JobSpec:
    """Like `function_spec`, for a function in a file's text. The whole file travels, and none of it runs here."""
    arguments = ArgumentPacker(name, None)
    call = {"name": name, "file": file.rpartition("/")[2], "source": source, "line": 1, "imports": []}
    return arguments.spec(
        call | arguments.pack(_signature_in(source, file, name), args, kwargs or {}, items), python, fields
    )


def _signature_in(source: str, file: str, name: str) -> inspect.Signature:
    try:
        body = parse(source, file).body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise InvalidSpec(f"{file} is not valid Python: {error}") from None
    defined = {node.name: node for node in body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    if name not in defined:
        hint = f"; {suggest(name, defined)}" if defined else ""
        raise InvalidSpec(f"{file} defines no function {name!r} at its top level{hint}")
    if defined[name].decorator_list:
        # A decorator may change what the function takes.
        return inspect.signature(lambda *args, **kwargs: None)
    given, kinds = defined[name].args, inspect.Parameter
    positional = [
        *((arg, kinds.POSITIONAL_ONLY) for arg in given.posonlyargs),
        *((arg, kinds.POSITIONAL_OR_KEYWORD) for arg in given.args),
    ]
    defaults = [*[None] * (len(positional) - len(given.defaults)), *given.defaults]
    parts = [
        *((arg, kind, default) for (arg, kind), default in zip(positional, defaults, strict=True)),
        (given.vararg, kinds.VAR_POSITIONAL, None),
        *((arg, kinds.KEYWORD_ONLY, default) for arg, default in zip(given.kwonlyargs, given.kw_defaults, strict=True)),
        (given.kwarg, kinds.VAR_KEYWORD, None),
    ]
    return inspect.Signature([kinds(arg.arg, kind, default=has or kinds.empty) for arg, kind, has in parts if arg])
