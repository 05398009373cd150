"""A call's arguments, with the files and rows that they make of its spec."""

from __future__ import annotations

import functools
import inspect
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gridjobs.model import PROGRAM_FIELDS, JobSpec
from gridjobs.model.errors import InvalidSpec
from gridjobs.model.file_names import doubtful_names, filled_in, names_in, renamed, word_for
from gridjobs.shipping import calls
from gridjobs.shipping.on_node import call as on_node

log = logging.getLogger(__name__)
# What is larger goes through a file.
_INLINE_ARGUMENTS = 2**20
_INLINE_ITEM = 100_000
_COLUMN = "GRID_ITEM_"
Arguments = tuple[Sequence[Any], Mapping[str, Any]]


@functools.cache
def _own_folder(pid: int) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="gridjobs-arguments-")


def discard(spec: JobSpec) -> None:
    """Delete the files of a call's large arguments, which otherwise stay until the process ends."""
    for folder in {os.path.dirname(path) for path in calls.value_files(spec).values()}:
        if os.path.dirname(folder) == _own_folder(os.getpid()).name:
            shutil.rmtree(folder, ignore_errors=True)


class ArgumentPacker:
    def __init__(self, title: str, name_of: Callable[[Any], str | None] | None) -> None:
        self._title = title
        self._name_of = name_of
        self._files: dict[str, str] = {}
        # The arguments by name: those of the whole job, and each element's own.
        self._shared: Mapping[str, Any] = {}
        self._own: list[Mapping[str, Any]] = []
        self._whole_calls = False
        self._rows: list[dict[str, str]] | None = None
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

    def _row(self, value: Any) -> dict[str, str]:
        return {on_node.ITEM: json.dumps(self._packed(value, _INLINE_ITEM))}

    def _by_name(self, signature: inspect.Signature | None, call: Arguments) -> dict[str, Any]:
        if signature is None:
            return {}
        try:
            bound = signature.bind(*call[0], **call[1])
        except TypeError as error:
            raise InvalidSpec(f"The arguments of {self._title}() must fit it: {error}") from None
        bound.apply_defaults()
        return {**call[1], **bound.arguments}

    def pack(
        self,
        signature: inspect.Signature | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        items: Iterable[Any] | None,
    ) -> dict[str, Any]:
        """Take one call or, with `items`, one that is made with each as its first argument."""
        self._shared = named = self._by_name(signature, (args if items is None else [None, *args], kwargs))
        if items is not None:
            first, items = next(iter(signature.parameters), "") if signature else "", list(items)
            named.pop(first, None)
            self._own = [item if isinstance(item, Mapping) else {first: item} for item in items]
            self._rows = list(map(self._row, items))
        arguments = {"arguments": self._packed([list(args), dict(kwargs)], _INLINE_ARGUMENTS)}
        return arguments if items is None else {**arguments, "each": True}

    def pack_all(self, signature: inspect.Signature | None, made: Sequence[Arguments]) -> dict[str, Any]:
        """Take a call for each element."""
        self._whole_calls = True
        self._own = [self._by_name(signature, call) for call in made]
        self._rows = [self._row([list(args), dict(kwargs)]) for args, kwargs in made]
        return {"arguments": self._packed([[], {}], _INLINE_ARGUMENTS), "each": True, "whole_calls": True}

    def _files_named(self, spec: JobSpec) -> dict[str, Any]:
        """Fill the arguments into the files' names. One that differs among the elements becomes a column."""
        files = {kind: filled_in(kind, getattr(spec, kind), self._shared) for kind in ("inputs", "outputs")}
        if not (used := names_in(repr(files))):
            return files
        for warning in doubtful_names(spec, [self._shared, *({**own, **self._shared} for own in self._own)]):
            log.warning("%s", warning)
        columns, same = dict[str, str](), dict[str, str]()
        for name in sorted(name for name in used if any(name in own for own in self._own)):
            words = [word_for(name, own[name]) if name in own else None for own in self._own]
            if self._whole_calls and len(words) > 1 and len(set(words)) == 1 and words[0]:
                same[name] = words[0]
                continue
            columns[name] = f"{_COLUMN}{len(columns)}"
            for row, word in zip(self._rows or (), words, strict=True):
                row.update({} if word is None else {columns[name]: word})
        return {kind: renamed(kind, filled_in(kind, paths, same), columns) for kind, paths in files.items()}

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
