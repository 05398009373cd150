"""The cache's entries in the store. Each is written whole under its key, so writers need no lock.

An entry is a line with its own digest, and then JSON. One that is damaged, in any way, is a miss.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import itertools
import json
import os
import stat
import tempfile
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from gridjobs.client.sharing.declared import sha256_of
from gridjobs.history.work import Parts
from gridjobs.model import JobHandle, digest, patterns
from gridjobs.model.errors import GridError, InvalidSpec, Rejected
from gridjobs.shipping.store import Store
from gridjobs.transport.hosts import Host, LocalHost, staging
from gridjobs.transport.hosts.base import CHUNK

_CHECK = 'cd "$1" && $(command -v sha256sum || echo shasum -a 256) -c - >/dev/null'
_CHECK_SECONDS = 3600
_PRINT_EACH = 'cd "$1" && LC_ALL=C xargs grep -ahs ""'
_FEW, _AT_A_TIME = 16, 1000
# What a job has in another form than an array, which is no change of the user's.
_BY_FORM = frozenset({"the outputs' names", "the arguments", "the elements"})


class File(NamedTuple):
    sha256: str
    size: int
    mode: int


# An output's files, and with None its folders, by their paths within it. It itself has the empty path,
# which the matches of a pattern lack.
Manifest = dict[str, File | None]


class Entry(BaseModel):
    """`job` did the work. `results` has one for each element."""

    model_config = ConfigDict(defer_build=True)

    version: Literal[1] = 1
    key: str
    job: JobHandle
    kept_at: datetime
    results: list[Any]
    outputs: dict[str, Manifest]


def _entry_name(key: str) -> str:
    return f"v1/cache/{key[:2]}/{key}"


def _file_name(sha256: str) -> str:
    return f"v1/files/{sha256[:2]}/{sha256}"


def _last_run_name(name: str) -> str:
    return f"v1/last-runs/{digest(name, 32)}"


def _sealed(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode() + b"\n" + body


async def _read(store: Store, name: str) -> bytes:
    """Return nothing for what is missing or damaged."""
    data = b""
    with contextlib.suppress(Rejected):
        while piece := await store.host.read(store.path(name), len(data)):
            data += piece
            if len(piece) < CHUNK:
                break
    body = data.partition(b"\n")[2]
    return body if data == _sealed(body) else b""


async def read(store: Store, key: str) -> Entry | None:
    with contextlib.suppress(ValueError, InvalidSpec):
        if (body := await _read(store, _entry_name(key))) and (entry := Entry(**json.loads(body))).key == key:
            return entry
    return None


async def read_many(store: Store, keys: Sequence[str]) -> dict[str, Entry]:
    """Return entries with few round trips. One that is left out may still be there, so `read` has the last word."""
    found: dict[str, Entry] = {}
    for start in range(0, len(keys), _AT_A_TIME) if len(keys) > _FEW else ():
        names = "\n".join(map(_entry_name, keys[start : start + _AT_A_TIME])).encode()
        with contextlib.suppress(GridError):
            words = ["/bin/sh", "-c", _PRINT_EACH, "sh", await store.host.absolute(store.folder)]
            for first, body in itertools.pairwise((await store.host.run(words, stdin=names)).stdout.split(b"\n")):
                with contextlib.suppress(ValueError, InvalidSpec):
                    if first + b"\n" + body == _sealed(body):
                        entry = Entry(**json.loads(body))
                        found[entry.key] = entry
    return found


async def write(store: Store, entry: Entry) -> None:
    await store.put(_entry_name(entry.key), _sealed(json.dumps(entry.model_dump(mode="json")).encode()))


async def changes_since_last_run(store: Store, name: str, parts: Parts) -> list[str] | None:
    """Return what differs from the last run of this name, or None if there was none, and note this one."""
    before = await _read(store, _last_run_name(name))
    known: Parts | None = json.loads(before)["parts"] if before else None
    if known != parts:
        await store.put(_last_run_name(name), _sealed(json.dumps({"version": 1, "parts": parts}).encode()))
    if known is None or ("the program" in known) != ("the program" in parts):
        return None
    comparable = (part for part in parts | known if part not in _BY_FORM or (part in parts and part in known))
    return [part for part in comparable if parts.get(part) != known.get(part)]


def _manifest_of(top: str, matches: Sequence[str] | None) -> Manifest:
    def file(path: str) -> File:
        found = os.stat(path)
        return File(sha256_of(path), found.st_size, found.st_mode & 0o777)

    if matches is not None:
        return {path: file(os.path.join(top, path)) for path in matches}
    manifest: Manifest = {} if os.path.isdir(top) else {"": file(top)}
    for folder, _, names in os.walk(top):
        inside = os.path.relpath(folder, top) if folder != top else ""
        manifest[inside] = None
        manifest |= {os.path.join(inside, name): file(os.path.join(folder, name)) for name in names}
    return manifest


async def keep_output(store: Store, copy: str, most: int, matches: Sequence[str] | None = None) -> Manifest:
    """Describe an output that has just been fetched, and put its files into the store unless it is too large."""
    manifest = await asyncio.to_thread(_manifest_of, copy, matches)
    files = {path: file for path, file in manifest.items() if file and file.size}
    for path, file in files.items() if sum(file.size for file in files.values()) <= most else ():
        if not await store.host.read(store.path(_file_name(file.sha256)), file.size - 1, 1):
            await store.put(_file_name(file.sha256), Path(staging.join(copy, path)))
    return manifest


async def is_in_place(host: Host, folder: str, entry: Entry) -> bool:
    """Say whether a shared folder still has the job's outputs, on which other jobs there may build."""
    trees = ((inside if "" in tree else patterns.split(inside)[0], tree) for inside, tree in entry.outputs.items())
    files = ((staging.join(top, path), file) for top, tree in trees for path, file in tree.items())
    if not (listed := "".join(f"{file.sha256}  ./{path}\n" for path, file in files if file)):
        return True
    words = ["/bin/sh", "-c", _CHECK, "sh", await host.absolute(folder)]
    return not (await host.run(words, stdin=os.fsencode(listed), timeout=_CHECK_SECONDS)).code


def _differing(manifest: Manifest, top: str) -> Manifest:
    def is_there(path: str, file: File | None) -> bool:
        if file is None:
            return os.path.isdir(path)
        if not os.path.isfile(path) or (os.stat(path).st_mode ^ file.mode) & stat.S_IXUSR:
            return False
        return os.path.getsize(path) == file.size and sha256_of(path) == file.sha256

    return {path: file for path, file in manifest.items() if not is_there(staging.join(top, path), file)}


async def restore(store: Store, entry: Entry, outputs: Mapping[str, str], approve: staging.Approve) -> list[str] | None:
    """Make the outputs as the job left them. Return those that had to be restored, or None if one cannot be."""
    restored = []
    for inside, outside in outputs.items():
        if (manifest := entry.outputs.get(inside)) is None:
            return None
        place = outside if "" in manifest else patterns.folder_for(inside, outside)
        try:
            if wanted := await asyncio.to_thread(_differing, manifest, await staging.target_of(place)):
                with tempfile.TemporaryDirectory(prefix="gridjobs-cache-") as folder:
                    for path, file in wanted.items():
                        await _bring(store, file, Path(folder, "output", path))
                    check = approve if "" in manifest else partial(_approve_each, approve, list(wanted))
                    await staging.fetch_output(LocalHost(), folder, "output", place, check)
                restored.append(outside)
        except (Rejected, OSError):
            return None
    return restored


async def _approve_each(approve: staging.Approve, paths: Sequence[str], copy: str, target: str) -> None:
    for path in paths:
        await approve(os.path.join(copy, path), os.path.join(target, path))


async def _bring(store: Store, file: File | None, path: Path) -> None:
    await LocalHost().mkdir(str(path.parent if file else path))
    if file and not file.size:
        await LocalHost().create(str(path), b"", file.mode)
    elif file:
        await store.host.fetch(source := store.path(_file_name(file.sha256)), path, file.mode)
        if await asyncio.to_thread(sha256_of, str(path)) != file.sha256:
            # The job that runs now puts a good one in its place.
            await store.host.remove(source)
            raise Rejected(f"{source} is damaged")
