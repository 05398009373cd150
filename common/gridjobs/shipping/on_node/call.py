"""Calls a function on the node. Both ends pack values with this, and jobs outlive releases, so no form may change.

A packed value is {"value": JSON}, with "tagged" if that holds what JSON lacks; {"pickle": base64}; or, when it is
large, {"file", "size", "sha256", "format"}.
"""

from __future__ import annotations
import __future__

import base64
import contextlib
import datetime
import hashlib
import importlib
import io
import json
import linecache
import math
import os
import pathlib
import pickle
import sys
import time
import traceback
import types
from typing import Any, Callable

FOLDER = ".gridjobs/values1"
MAX_BYTES = 2 * 2**30
ITEM = "GRID_ITEM"
MODULE = "gridjobs_function"
_TAG = "__gridjobs__"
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


def _is_numpy(value: Any) -> bool:
    return type(value).__module__ == "numpy" and hasattr(value, "tolist")


def _untagged(item: dict[str, Any]) -> Any:
    return _READERS[item[_TAG][0]](item[_TAG][1]) if _TAG in item else item


def name_in_file(value: Any) -> str:
    return str(value.__qualname__).rpartition("<locals>.")[2]


def pickled(value: Any, is_own: Callable[[Any], bool]) -> bytes:
    """Classes and functions of the user's own file go by their bare names, as its module has another on the node."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> str | None:
            return name_in_file(item) if isinstance(item, (type, types.FunctionType)) and is_own(item) else None

    file = io.BytesIO()
    Pickler(file, 5).dump(value)
    return file.getvalue()


def unpickled(data: bytes, own: Callable[[str], Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            first, *rest = name.split(".")
            found = own(first)
            for part in rest:
                found = getattr(found, part)
            return found

    return Unpickler(io.BytesIO(data)).load()


def pack(value: Any, is_own: Callable[[Any], bool] | None, most: int, folder: Callable[[], str]) -> dict[str, Any]:
    """Pack as JSON, or with `is_own` as a pickle. What takes more than `most` bytes goes into a file in `folder`."""
    entry: dict[str, Any] = {}
    if is_own:
        data = pickled(value, is_own)
        entry = {"pickle": base64.b64encode(data).decode()} if len(data) * 4 / 3 + 20 < most else {}
    else:
        try:
            data = json.dumps({"value": value}, allow_nan=False).encode()
        except (TypeError, ValueError):
            data = json.dumps({"value": _tagged(value), "tagged": True}).encode()
        entry = json.loads(data) if len(data) <= most else {}
    if len(data) > MAX_BYTES:
        raise ValueError(f"it takes {len(data):,} bytes, and the limit is {MAX_BYTES:,}; use a file")
    if entry:
        return entry
    digest = hashlib.sha256(data).hexdigest()
    path = pathlib.Path(folder(), digest)
    draft = path.with_name(f"{digest}.{os.urandom(4).hex()}")
    draft.write_bytes(data)
    draft.replace(path)
    return {"file": str(path), "size": len(data), "sha256": digest, "format": "pickle" if is_own else "json"}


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


def define(names: dict[str, Any]) -> None:
    """Fill the function's module. Each piece keeps its place in its file, for tracebacks."""
    call = _call()
    for line in [*call["imports"], *call.get("submodules", ())]:
        exec(line, names)
    for piece in [*call.get("helpers", ()), call]:
        if "pickle" in piece:
            names[piece["name"]] = unpack(piece, names.__getitem__)
            continue
        file, source = piece.get("file", "<constant>"), "\n" * (piece.get("line", 1) - 1) + piece["source"]
        known: Any = linecache.cache.setdefault(file, (0, None, [], file))
        lines = source.splitlines(True)
        known[2].extend(["\n"] * (len(lines) - len(known[2])))
        for number in range(piece.get("line", 1) - 1 + piece["source"].startswith("if 1:\n"), len(lines)):
            known[2][number] = lines[number]
        exec(compile(source, file, "exec", __future__.annotations.compiler_flag), names)


def _folder_for_values(start: str) -> str:
    folder = pathlib.Path(start, FOLDER)
    folder.mkdir(parents=True, exist_ok=True)
    if os.urandom(1)[0] < 16:
        for old in folder.iterdir():
            with contextlib.suppress(OSError):
                if old.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    old.unlink()
    return str(folder)


def _read(entry: dict[str, Any], names: dict[str, Any], start: str) -> Any:
    if "file" not in entry:
        return unpack(entry, names.__getitem__)
    path = pathlib.Path(start, entry["file"])
    if hashlib.sha256(data := path.read_bytes()).hexdigest() != entry["sha256"]:
        raise RuntimeError(f"gridjobs: the arguments in {path} are not those that were sent")
    return unpack(entry, names.__getitem__, data)


def _run(call: dict[str, Any], start: str) -> Any:
    item = os.environ.pop(ITEM, None) if call.get("each") else None
    names = vars(importlib.import_module(MODULE))
    args, kwargs = _read(call["arguments"], names, start)

    def once(*first: Any) -> Any:
        value = names[call["name"]](*first, *args, **kwargs)
        if isinstance(value, types.CoroutineType):
            import asyncio

            return asyncio.run(value)
        return value

    if call.get("chunk"):
        chunk, args = args[0], args[1:]
        return [once(*each) for each in chunk]
    return once() if item is None else once(_read(json.loads(item), names, start))


def _result(call: dict[str, Any], start: str) -> dict[str, Any]:
    is_own = (lambda item: item.__module__ == MODULE) if call.get("serializer") == "pickle" else None
    try:
        value = _run(call, start)
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_next and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        sys.stdout.flush()
        sys.stderr.write(text)
        result: dict[str, Any] = {"traceback": text[-8000:]}
        with contextlib.suppress(Exception):
            if is_own:
                result["raised"] = pack(error, is_own, _INLINE_ERROR, lambda: _folder_for_values(start))
        return result
    try:
        return pack(value, is_own, _INLINE_VALUE, lambda: _folder_for_values(start))
    except Exception as error:
        sys.exit(f"gridjobs: the value of {call['name']}() cannot be sent home: {error}")


def main() -> None:
    here = os.path.dirname(__file__)
    start = pathlib.Path(here, "workdir").read_text()
    # As a module that can be imported, so that multiprocessing and joblib find it in their workers.
    pathlib.Path(here, f"{MODULE}.py").write_text("import gridjobs_call\ngridjobs_call.define(globals())\n")
    sys.modules["gridjobs_call"] = sys.modules[__name__]
    sys.path[:] = [os.getcwd(), *sys.path[1:], here]
    result = _result(_call(), start)
    if os.environ.get("GRID_RANK", "0") == "0":
        pathlib.Path(os.environ["GRID_RESULT"]).write_text(json.dumps(result))
    sys.exit(1 if "traceback" in result else 0)


if __name__ == "__main__":
    main()
