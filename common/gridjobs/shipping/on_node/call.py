"""Calls a function on the node. Both ends pack values with this, and jobs outlive releases, so no form may change.

A packed value is {"value": JSON}, with "tagged" if that holds what JSON lacks; {"pickle": base64}; or, when it is
large, {"file", "size", "sha256", "format"}.
"""

from __future__ import annotations
import __future__

import ast
import base64
import collections
import contextlib
import datetime
import functools
import hashlib
import importlib
import inspect
import io
import json
import linecache
import math
import os
import pathlib
import pickle
import signal
import sys
import time
import traceback
import types
from typing import Any, Callable

FOLDER = ".gridjobs/values1"
MAX_BYTES = 2 * 2**30
ITEM = "GRID_ITEM"
MODULE = "gridjobs_function"
CALLED, CELLS, SET_DEFAULTS = "gridjobs_called", "gridjobs_cells", "gridjobs_set_defaults"
_TAG = "__gridjobs__"
_DONE = "GRID_DONE_FILE"
_KEPT_SECONDS = 30 * 86400
# A result holds 64 KiB, and a failure's has its traceback too.
_INLINE_VALUE = 64 * 1024
_INLINE_ERROR = 12 * 1024
_READERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "path": pathlib.Path,
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": lambda parts: datetime.timedelta(*parts),
    "dict": dict,
}


def _tagged(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return {_TAG: ["float", repr(float(value))]}
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (list, tuple)):
        return [_tagged(item) for item in value]
    if isinstance(value, dict):
        items = {(key.item() if _is_numpy(key) else key): _tagged(item) for key, item in value.items()}
        return {_TAG: ["dict", list(items.items())]} if _TAG in items else items
    if isinstance(value, pathlib.PurePath):
        return {_TAG: ["path", str(value)]}
    if isinstance(value, datetime.timedelta):
        return {_TAG: ["timedelta", [value.days, value.seconds, value.microseconds]]}
    for kind in (datetime.datetime, datetime.date, datetime.time):
        if isinstance(value, kind):
            return {_TAG: [kind.__name__, kind.isoformat(value)]}  # type: ignore[arg-type]
    if _is_numpy(value) and value.dtype.kind in "Mm" and "ns" in value.dtype.name:
        value = value.astype(value.dtype.name.replace("ns", "us"))  # Or it would become a bare number.
    if _is_numpy(value) and not _is_numpy(value.tolist()):
        return _tagged(value.tolist())
    raise TypeError(f"{type(value).__name__} has no JSON form; serializer='pickle' carries it")


def _without_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        key = collections.Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"two keys of a dict are both {key!r} in JSON; serializer='pickle' keeps them apart")
    return found


def _is_numpy(value: Any) -> bool:
    return type(value).__module__ == "numpy" and hasattr(value, "tolist")


def _untagged(item: dict[str, Any]) -> Any:
    return _READERS[item[_TAG][0]](item[_TAG][1]) if _TAG in item else item


def name_in_file(value: Any) -> str:
    return str(value.__qualname__).rpartition("<locals>.")[2]


class _Pickler(pickle.Pickler):
    name_of: Callable[[Any], str | None]

    def persistent_id(self, item: Any) -> str | None:
        return self.name_of(item) if isinstance(item, (type, types.FunctionType)) else None


class _Unpickler(pickle.Unpickler):
    own: Callable[[str], Any]

    def persistent_load(self, name: str) -> Any:
        first, *rest = name.split(".")
        return functools.reduce(getattr, rest, self.own(first))


def pickled(value: Any, name_of: Callable[[Any], str | None]) -> bytes:
    """Classes and functions of the user's own file go by their bare names, as its module has another on the node."""
    pickler = _Pickler(file := io.BytesIO(), 5)
    pickler.name_of = name_of
    pickler.dump(value)
    return file.getvalue()


def unpickled(data: bytes, own: Callable[[str], Any]) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.own = own
    return unpickler.load()


def pack(
    value: Any, name_of: Callable[[Any], str | None] | None, most: int, folder: Callable[[], str]
) -> dict[str, Any]:
    """Pack as JSON, or with `name_of` as a pickle. What takes more than `most` bytes goes into a file in `folder`."""
    entry: dict[str, Any] = {}
    if name_of:
        data = pickled(value, name_of)
        entry = {"pickle": base64.b64encode(data).decode()} if len(data) * 4 / 3 + 20 < most else {}
    else:
        try:
            data = json.dumps({"value": value}, allow_nan=False).encode()
        except (TypeError, ValueError):
            data = json.dumps({"value": _tagged(value), "tagged": True}).encode()
        entry = json.loads(data, object_pairs_hook=_without_twins)
        entry = entry if len(data) <= most else {}
    if len(data) > MAX_BYTES:
        raise ValueError(f"it takes {len(data):,} bytes, and the limit is {MAX_BYTES:,}; use a file")
    if entry:
        return entry
    digest = hashlib.sha256(data).hexdigest()
    path = pathlib.Path(folder(), digest)
    draft = path.with_name(f"{digest}.{os.urandom(4).hex()}")
    draft.write_bytes(data)
    draft.replace(path)
    return {"file": str(path), "size": len(data), "sha256": digest, "format": "pickle" if name_of else "json"}


def unpack(entry: dict[str, Any], own: Callable[[str], Any] | None, data: bytes | None = None) -> Any:
    """`data` is the content of the entry's file. Without `own`, a pickle is refused."""
    if "pickle" in entry or entry.get("format") == "pickle":
        if own is None:
            raise ValueError("it is a pickle, and serializer='pickle' was not chosen")
        return unpickled(base64.b64decode(entry["pickle"]) if data is None else data, own)
    entry = entry if data is None else json.loads(data)
    return json.loads(json.dumps(entry["value"]), object_hook=_untagged) if "tagged" in entry else entry["value"]


def _call() -> dict[str, Any]:
    """The call is a comment on the second line of the job's script."""
    line = pathlib.Path(__file__).with_name("script").read_bytes().split(b"\n", 2)[1]
    call: dict[str, Any] = json.loads(line.partition(b" ")[2])
    return call


def _set_defaults(function: Any, values: dict[str, Any], decorated: bool) -> None:
    function = inspect.unwrap(getattr(function, "__func__", function)) if decorated else function
    code, old = function.__code__, function.__defaults__ or ()
    positional = code.co_varnames[: code.co_argcount]
    values = {**dict(zip(positional[::-1], old[::-1])), **(function.__kwdefaults__ or {}), **values}
    function.__defaults__ = tuple(values.pop(name) for name in positional if name in values) or None
    function.__kwdefaults__ = values or None


def _bare_function(piece: dict[str, Any], source: str, names: dict[str, Any]) -> Any:
    """Compile a `def` within a function that is never called, so that none of its decorators and defaults run."""
    node: Any = ast.parse(source).body[0]
    node = node.body[0] if isinstance(node, ast.If) else node
    first = "pass" if node.name in piece["cells"] else f"global {node.name}"
    outer: Any = ast.parse(f"def gridjobs_outer({', '.join(piece['cells'])}): {first}")
    outer.body[0].body.append(node)
    codes = [compile(outer, piece["file"], "exec", __future__.annotations.compiler_flag)]
    while (code := codes.pop(0)).co_name != node.name:
        codes += filter(inspect.iscode, code.co_consts)
    cells = tuple(names[CELLS][piece["cells"].get(name, name)] for name in code.co_freevars)
    function = types.FunctionType(code, names, None, None, cells)
    function.__qualname__ = piece["name"]
    noted = {each.arg: each.annotation for each in ast.walk(node.args) if isinstance(each, ast.arg)}
    for name, note in {**noted, "return": node.returns}.items():
        if note:
            function.__annotations__[name] = ast.get_source_segment(source, note)
    return function


def _run_piece(piece: dict[str, Any], names: dict[str, Any]) -> None:
    """Each piece keeps its place in its file, for tracebacks."""
    if "pickle" in piece:
        names[piece["name"]] = unpack(piece, names.__getitem__)
        return
    file, source = piece.get("file", "<constant>"), "\n" * (piece.get("line", 1) - 1) + piece["source"]
    known: Any = linecache.cache.setdefault(file, (0, None, [], file))
    lines = source.splitlines(True)
    known[2].extend(["\n"] * (len(lines) - len(known[2])))
    for number in range(piece.get("line", 1) - 1 + piece["source"].startswith("if 1:\n"), len(lines)):
        known[2][number] = lines[number]
    if "cells" in piece:
        names[piece["name"]] = _bare_function(piece, source, names)
    else:
        exec(compile(source, file, "exec", __future__.annotations.compiler_flag), names)


def define(names: dict[str, Any]) -> None:
    """Fill the function's module.

    A value may hold a class that is defined after it, so one that fails is tried again at the end. Those marked
    "again" are run then in any case, as decorators and the bodies of classes may have changed what they set.
    """
    call, again = _call(), []
    names.update({CELLS: collections.defaultdict(types.CellType), SET_DEFAULTS: _set_defaults})
    for line in [*call["imports"], *call.get("submodules", ())]:
        exec(line, names)
    for piece in [call, *call.get("helpers", ())]:
        try:
            _run_piece(piece, names)
            again += [piece] * piece.get("again", False)
        except (NameError, KeyError):
            if "line" in piece:
                raise
            again.append(piece)
    for piece in again:
        _run_piece(piece, names)


def _folder_for_values(start: str) -> str:
    folder = pathlib.Path(start, FOLDER)
    folder.mkdir(parents=True, exist_ok=True)
    if os.urandom(1)[0] < 16:
        for old in folder.iterdir():
            with contextlib.suppress(OSError):
                if old.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    old.unlink()
    return str(folder)


@functools.lru_cache(maxsize=2)
def _checked(path: pathlib.Path, sha256: str) -> bytes:
    if hashlib.sha256(data := path.read_bytes()).hexdigest() != sha256:
        raise RuntimeError(f"gridjobs: the arguments in {path} are not those that were sent")
    return data


def _read(text: str, names: dict[str, Any], start: str) -> Any:
    """Each call gets arguments of its own, whatever the one before it has done to its."""
    entry = json.loads(text)
    read = _checked if os.environ.get("GRID_ARRAY_INDEX") else _checked.__wrapped__
    data = read(pathlib.Path(start, entry["file"]), entry["sha256"]) if "file" in entry else None
    return unpack(entry, names.__getitem__, data)


def _run(call: dict[str, Any], start: str, item: str) -> Any:
    names = vars(importlib.import_module(MODULE))
    args, kwargs = _read(item if call.get("whole_calls") else call["arguments"], names, start)
    if item and not call.get("whole_calls"):
        args = [_read(item, names, start), *args]
    value = names[call["name"]](*args, **kwargs)
    if isinstance(value, types.CoroutineType):
        import asyncio

        return asyncio.run(value)
    return value


class _Portable:
    """Pickles an exception so that its `__init__`, which may take other arguments than it passes on, is not called."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __reduce__(self) -> Any:
        error = self._error
        base = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        return getattr(base, "__new__"), (type(error), *error.args), {**vars(error), "args": error.args}  # noqa: B009


def _portable(error: Exception) -> object:
    has_own = any("__reduce__" in vars(kind) for kind in type(error).__mro__ if kind not in (BaseException, object))
    return _Portable(error) if inspect.isfunction(type(error).__init__) and not has_own else error


def _own_name(item: Any) -> str | None:
    return name_in_file(item) if item.__module__ == MODULE else None


def _result(call: dict[str, Any], start: str, item: str) -> dict[str, Any]:
    name_of = _own_name if call.get("serializer") == "pickle" else None
    try:
        value = _run(call, start, item)
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_next and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        with contextlib.suppress(ValueError):
            sys.stdout.flush()
        sys.stderr.write(text)
        result: dict[str, Any] = {"traceback": text[-8000:]}
        with contextlib.suppress(Exception):
            if name_of:
                result["raised"] = pack(_portable(error), name_of, _INLINE_ERROR, lambda: _folder_for_values(start))
        return result
    try:
        return pack(value, name_of, _INLINE_VALUE, lambda: _folder_for_values(start))
    except Exception as error:
        sys.exit(f"gridjobs: the function's value cannot be sent home: {error}")


def _note_finished(call: dict[str, Any]) -> None:
    """A function that returns has finished, although it was warned. One that names the file says so itself."""
    texts = [piece.get("source", "") for piece in [call, *call.get("helpers", ())]]
    if _DONE in os.environ and not any(_DONE in text for text in texts):
        with contextlib.suppress(OSError):
            pathlib.Path(os.environ[_DONE]).touch()


def main() -> None:
    if "GRID_STOP_FILE" in os.environ:
        # The file is the function's warning. It may still set a handler of its own.
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    here = os.path.dirname(__file__)
    start = pathlib.Path(here, "workdir").read_text()
    # As a module that can be imported, so that multiprocessing and joblib find it in their workers.
    pathlib.Path(here, f"{MODULE}.py").write_text("import gridjobs_call\ngridjobs_call.define(globals())\n")
    sys.modules["gridjobs_call"] = sys.modules[__name__]
    sys.path[:] = [os.getcwd(), *sys.path[1:], here]
    call = _call()
    call["arguments"], item = json.dumps(call["arguments"]), os.environ.pop(ITEM) if call.get("each") else ""
    if item and "GRID_PACK" in os.environ:
        importlib.import_module("gridjobs_slot").serve(functools.partial(_result, call, start), item)
        return
    result = _result(call, start, item)
    if os.environ.get("GRID_RANK", "0") == "0":
        pathlib.Path(os.environ["GRID_RESULT"]).write_text(json.dumps(result))
    if "traceback" in result:
        sys.exit(1)
    _note_finished(call)


if __name__ == "__main__":
    main()
