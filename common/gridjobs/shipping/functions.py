"""A Python function as a job. It travels as source, so the node needs only a Python, of any release."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any

from gridjobs.model import PROGRAM_FIELDS, JobSpec, suggest
from gridjobs.model.errors import InvalidSpec
from gridjobs.model.file_names import for_calls, renamed, warn_of_typos
from gridjobs.shipping import calls, imports
from gridjobs.shipping.definitions import definition_of
from gridjobs.shipping.on_node import call as on_node
from gridjobs.shipping.source import Collector

MAX_MODULE_BYTES = 2**20
# What is larger goes through a file.
_INLINE_ARGUMENTS = 2**20
_INLINE_ITEM = 100_000
_COLUMN = "GRID_ITEM_"


def check_function(function: Callable[..., Any]) -> None:
    """Refuse a function that cannot be sent, so that an engine can say so when it is decorated."""
    definition_of(inspect.unwrap(function), decorated=False)


def check_serializer(serializer: object) -> None:
    if serializer not in ("json", "pickle"):
        raise InvalidSpec(f"serializer is 'json' or 'pickle', not {serializer!r}")


@functools.cache
def _own_folder(pid: int) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="gridjobs-arguments-")


def discard(spec: JobSpec) -> None:
    """Delete the files of a call's large arguments, which otherwise stay until the process ends."""
    for folder in {os.path.dirname(path) for path in calls.value_files(spec).values()}:
        if os.path.dirname(folder) == _own_folder(os.getpid()).name:
            shutil.rmtree(folder, ignore_errors=True)


class Shipped:
    """A callable with all that it needs. Unless `as_task`, its decorators travel too; a task's are the engine's.

    `with_project`: the job has the user's packages, so a function of one is imported there, as its fellows may do too.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        serializer: str = "json",
        *,
        as_task: bool = True,
        with_project: bool = False,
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
        self._collector = Collector(home, f"{self._title}()", may_pickle=serializer == "pickle")
        if as_task:
            self._main = self._collector.task(inner)
        else:
            if self._title == "<lambda>":
                raise InvalidSpec("Only a function that is defined with `def` can run as a job")
            label = self._title if function is inner else on_node.CALLED
            self._main = {"name": self._collector.held(label, function), "source": ""}
        imports.warn_of_changed_modules(inner.__globals__ if isinstance(inner, FunctionType) else {})

    def own(self, name: str) -> Any:
        """Return what a name of the function's module on the node stands for here."""
        return self._collector.lookup(name)

    def spec(
        self,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        items: Sequence[Any] | None = None,
        chunk: bool = False,
        python: str | Sequence[str] | None = None,
        fields: Mapping[str, Any] | None = None,
    ) -> JobSpec:
        """Return the job that makes the call, or with `items` an array that passes each as the first argument.

        With `chunk`, the one argument lists the arguments of several calls. `python` is the interpreter on the node.
        """
        collector, signature = self._collector, None
        with contextlib.suppress(TypeError, ValueError):
            signature = inspect.signature(self._callable, follow_wrapped=False)
        arguments = _Arguments(self._title, collector.name_of if self._serializer == "pickle" else None)
        if chunk:
            arguments.bind(signature, [(each, {}) for each in args[0]])
        call = self._main | arguments.pack(None if chunk else signature, args, kwargs or {}, items)
        more = {"helpers": collector.pieces(), "submodules": collector.submodules, "chunk": chunk}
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
    arguments = _Arguments(name, None)
    call = {"name": name, "file": file.rpartition("/")[2], "source": source, "line": 1, "imports": []}
    return arguments.spec(
        call | arguments.pack(_signature_in(source, file, name), args, kwargs or {}, items), python, fields
    )


def _signature_in(source: str, file: str, name: str) -> inspect.Signature:
    try:
        body = ast.parse(source, file).body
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


class _Arguments:
    """One call's arguments, with the files and rows that they make of its spec."""

    def __init__(self, title: str, name_of: Callable[[Any], str | None] | None) -> None:
        self._title = title
        self._name_of = name_of
        self._files: dict[str, str] = {}
        self._calls: list[dict[str, Any]] = [{}]
        self._items: list[Any] | None = None
        self._rows: list[dict[str, str]] | None = None
        self._first = ""
        self._folder = functools.cache(lambda: tempfile.mkdtemp(dir=_own_folder(os.getpid()).name))

    def _packed(self, value: Any, most: int) -> dict[str, Any]:
        try:
            entry = on_node.pack(value, self._name_of, most, self._folder)
        except InvalidSpec:
            raise
        except Exception as error:
            how = "pickled" if self._name_of else "sent as plain JSON"
            raise InvalidSpec(f"The arguments of {self._title}() cannot be {how}: {error}") from None
        if "file" in entry:
            inside = f"{on_node.FOLDER}/{entry['sha256']}"
            self._files[inside], entry["file"] = entry["file"], inside
        return entry

    def bind(
        self, signature: inspect.Signature | None, made: Iterable[tuple[Sequence[Any], Mapping[str, Any]]]
    ) -> None:
        """Check the arguments of each call that the job makes, and note them by name."""
        if signature is None:
            return
        self._calls, self._first = [], next(iter(signature.parameters), "")
        for args, kwargs in made:
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError as error:
                raise InvalidSpec(f"The arguments of {self._title}() must fit it: {error}") from None
            bound.apply_defaults()
            self._calls.append({**kwargs, **bound.arguments})

    def pack(
        self,
        signature: inspect.Signature | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        items: Iterable[Any] | None,
    ) -> dict[str, Any]:
        self.bind(signature, [(args if items is None else [None, *args], kwargs)])
        if items is not None:
            self._items = list(items)
            self._calls[0].pop(self._first, None)
            self._rows = [{on_node.ITEM: json.dumps(self._packed(item, _INLINE_ITEM))} for item in self._items]
        arguments = {"arguments": self._packed([list(args), dict(kwargs)], _INLINE_ARGUMENTS)}
        return arguments if items is None else {**arguments, "each": True}

    def _files_named(self, spec: JobSpec) -> dict[str, Any]:
        """Fill the arguments into the files' names. An array's item becomes a column, and so do its keys."""
        warn_of_typos(
            spec, {*self._calls[0], self._first}.union(*(i for i in self._items or () if isinstance(i, Mapping)))
        )
        files = {kind: for_calls(kind, getattr(spec, kind), self._calls) for kind in ("inputs", "outputs")}
        text, columns = repr(files), dict[str, str]()
        for item, row in zip(self._items or (), self._rows or (), strict=True):
            for name, value in (item if isinstance(item, Mapping) else {self._first: item}).items():
                if f"{{{name}}}" in text and str(name).isidentifier():
                    row[columns.setdefault(name, f"{_COLUMN}{len(columns)}")] = value
        return {kind: renamed(kind, paths, columns) for kind, paths in files.items()}

    def spec(
        self, call: dict[str, Any], python: str | Sequence[str] | None, fields: Mapping[str, Any] | None
    ) -> JobSpec:
        fields = {field: value for field, value in (fields or {}).items() if value is not None}
        for field in fields.keys() & {*PROGRAM_FIELDS, "args", "array"}:
            raise InvalidSpec(f"{field} cannot be set for a function, which is the job's program")
        spec = JobSpec(**{"name": self._title, **fields})
        files = self._files_named(spec)
        script = calls.script_of(
            call | {"python": [python] if isinstance(python, str) else list(python or ["python3"])}
        )
        return spec.replace(
            script=script, array=self._rows, inputs=files["inputs"] | self._files, outputs=files["outputs"]
        )
