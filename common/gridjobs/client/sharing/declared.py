"""The files that a spec declares, in the form in which two tasks' are compared."""

from __future__ import annotations

import asyncio
import hashlib
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass

from gridjobs.model import JobSpec, patterns
from gridjobs.model.errors import InvalidSpec
from gridjobs.transport.hosts import Host, LocalHost, staging

OUTPUT = "output"
# Until the job has made it, a name such as `results` may be a file's or a folder's.
FILE_OR_FOLDER = "unknown"
# These have keys that no file has, as they collide by other rules than an equal path.
PATTERN, FOLDER = "pattern", "folder"
_EXTENSION = re.compile(r"[^/]\.[A-Za-z0-9]*[A-Za-z][A-Za-z0-9]*$")


@dataclass(frozen=True)
class Declared:
    """One entry of `inputs` or `outputs`. `files` has an input's digests by path, or else an output's kind.

    The patterns that begin in one folder are one entry, with that folder's path.
    """

    path: str
    files: dict[str, str]

    @property
    def kind(self) -> str:
        kind = next(iter(self.files.values()), "")
        return kind if kind in (OUTPUT, FILE_OR_FOLDER, PATTERN, FOLDER) else ""


def taken_by_pattern(one: Mapping[str, str], other: Mapping[str, str]) -> tuple[str, str] | None:
    """Return the keys of two entries' `files` by which a pattern of one could take a file of the other."""
    for wild in (key for key, kind in one.items() if kind == PATTERN):
        pattern = wild.rstrip("/")
        for key, kind in other.items():
            path, may_hold = key.rstrip("/"), kind in (FOLDER, FILE_OR_FOLDER)
            if patterns.overlap(pattern, path) if kind == PATTERN else patterns.takes(pattern, path, or_below=may_hold):
                return wild, key
    return None


def sha256_of(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_named_like_a_file(inside: str, outside: str) -> bool:
    return not (inside.endswith("/") or outside.endswith("/")) and bool(_EXTENSION.search(inside))


async def declared(host: Host, folder: str, spec: JobSpec) -> list[Declared]:
    """Return a spec's inputs and outputs."""
    found = []
    for inside, (source, entries) in (await staging.input_trees(spec)).items():
        files = [entry.path for entry in entries if entry.kind == "file"]
        found.append(Declared(inside, await asyncio.to_thread(_digests, inside, source, files)))
    wild: dict[str, dict[str, str]] = {}
    for inside, outside in spec.outputs.items():
        if patterns.is_pattern(path := posixpath.normpath(inside)):
            wild.setdefault(patterns.split(path)[0], {})[f"{path}/"] = PATTERN
        kind = await _kind_of(host, folder, inside, outside)
        found.append(Declared(path, {path: kind} if kind else {f"{path}/": FOLDER}))
    return [*found, *(Declared(top, files) for top, files in wild.items())]


def _digests(inside: str, source: str, files: list[str]) -> dict[str, str]:
    try:
        return {staging.join(inside, path): sha256_of(staging.join(source, path)) for path in files}
    except OSError as error:
        raise InvalidSpec(f"The input {inside!r} cannot be copied. Cannot read it: {error}") from None


async def _kind_of(host: Host, folder: str, inside: str, outside: str) -> str | None:
    path = posixpath.join(folder, inside)
    if patterns.is_pattern(inside):
        # For a file of that very name.
        return OUTPUT
    if inside.endswith("/") or outside.endswith("/") or await host.real(path):
        return None
    if await LocalHost().real(await staging.target_of(outside)):
        return None
    is_file = is_named_like_a_file(inside, outside) or await host.walk(path)
    return OUTPUT if is_file else FILE_OR_FOLDER
