"""Copies a job's inputs to its work directory, and its outputs back.

Each file or folder is built under a hidden name and then moved into place, so a half-copied one never looks whole.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import posixpath
import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from urllib.parse import unquote, urlsplit

from gridjobs.concurrency import each
from gridjobs.model import JobSpec, patterns
from gridjobs.model.errors import InvalidSpec, Rejected
from gridjobs.transport.hosts.base import Entry, Host, Kind
from gridjobs.transport.hosts.local import LocalHost, entry_of

MAX_ENTRIES = 100_000
_HERE = LocalHost()
_AT_ONCE = 4
Copy = Callable[[str, str, int], Awaitable[None]]
Approve = Callable[[str, str], Awaitable[None]]


def check(spec: JobSpec) -> None:
    """Refuse what cannot be staged, whatever files exist."""
    for field, files in (("inputs", spec.inputs), ("outputs", spec.outputs)):
        for inside, outside in files.items():
            _inside(field, inside)
            _outside(field, outside)
    _check_apart("inputs", (_inside("inputs", path) for path in spec.inputs))
    _check_apart("outputs", (_outside("outputs", _as_copied(*entry)) for entry in spec.outputs.items()))


def _as_copied(inside: str, outside: str) -> str:
    if not patterns.is_pattern(inside):
        return outside
    return posixpath.join(patterns.folder_for(inside, outside), patterns.split(inside)[1])


def _inside(field: str, path: str) -> str:
    if path.startswith(("/", "~/")) or path == "~" or ".." in path.split("/") or posixpath.normpath(path) == ".":
        raise InvalidSpec(
            f"Invalid job spec: {field}: {path!r} must name something inside the work directory, with no '..'; "
            "the form is {path in the job: path on this machine}"
        )
    return posixpath.normpath(path)


def _outside(field: str, path: str) -> str:
    if re.match(r"file://(localhost)?/", path):
        path = unquote(urlsplit(path).path)
    elif found := re.match(r"([A-Za-z][A-Za-z0-9+.-]*)://", path):
        raise InvalidSpec(
            f"Invalid job spec: {field}: this cluster copies files of this machine, not {found[1]}:// URLs; "
            "transfer those in the job's own commands"
        )
    return posixpath.normpath(path)


def _check_apart(field: str, targets: Iterable[str]) -> None:
    seen = set()
    for target in targets:
        if target in seen:
            raise InvalidSpec(f"Invalid job spec: {field}: two entries would both be copied to {target!r}")
        seen.add(target)


async def input_trees(spec: JobSpec) -> dict[str, tuple[str, list[Entry]]]:
    """Return where each input is and what it holds, by its path in the job. Links count as what they point to."""
    check(spec)
    trees = {}
    for inside, outside in spec.inputs.items():
        source = await _HERE.absolute(_outside("inputs", outside))
        try:
            trees[_inside("inputs", inside)] = source, await _input_tree(source)
        except Rejected as error:
            raise InvalidSpec(f"The input {inside!r} cannot be copied. {error}") from None
    return trees


async def stage_in(host: Host, spec: JobSpec, workdir: str, approve: Approve | None = None) -> None:
    """Copy the inputs, having seen that all of them exist. `approve` is called before each is moved into place."""
    trees = await input_trees(spec)
    if not trees:
        return

    async def copy(source: str, target: str, mode: int) -> None:
        await host.create(target, Path(source), mode)

    await host.mkdir(workdir)
    top = await host.real(workdir) or await host.absolute(workdir)
    for inside, (source, entries) in sorted(trees.items()):
        target = posixpath.join(top, inside)
        if not (isinstance(host, LocalHost) and await _same(source, target)):
            await _check_no_link(host, top, posixpath.dirname(inside))
            await _place(host, source, target, entries, copy, approve)


async def target_of(outside: str) -> str:
    """Return the path on this machine that an output is copied to."""
    return await _HERE.absolute(_outside("outputs", outside))


async def fetch_output(host: Host, workdir: str, inside: str, outside: str, approve: Approve | None = None) -> None:
    """Copy one output. `approve` sees the whole copy and its target before it is moved there, and may raise."""
    source, target = posixpath.join(await host.absolute(workdir), _inside("outputs", inside)), await target_of(outside)
    await _fetch(host, source, target, await _output_tree(host, source), approve)


async def fetch_some(host: Host, folder: str, files: list[Entry], outside: str, approve: Approve | None = None) -> None:
    """Copy these of a folder's files into the folder `outside`, as `fetch_output` would."""
    source = await host.absolute(folder)
    _check_entries(host, source, files)
    folders = {str(parent) for file in files for parent in Path(file.path).parents[:-1]}
    entries = [*(Entry(path, "folder") for path in ("", *sorted(folders))), *await _without_links(host, source, files)]
    await _fetch(host, source, await target_of(outside), entries, approve)


async def _fetch(host: Host, source: str, target: str, entries: list[Entry], approve: Approve | None) -> None:
    async def copy(source: str, target: str, mode: int) -> None:
        await host.fetch(source, Path(target), mode)

    if not (isinstance(host, LocalHost) and await _same(source, target)):
        # The user named this place, so a link to a folder is theirs to follow.
        await _place(_HERE, source, await _HERE.real(target) or target, entries, copy, approve)
    elif approve:
        await approve(target, target)


def not_copied(inside: str, error: Rejected) -> str:
    return f"The output {inside!r} cannot be copied. {error}"


def missing(host: Host, path: str) -> Rejected:
    return host.refusal("find", path, "it does not exist")


def join(top: str, path: str) -> str:
    return posixpath.join(top, path) if top and path else top or path


async def _same(one: str, other: str) -> bool:
    return await _HERE.resolve(one) == await _HERE.resolve(other)


async def _input_tree(path: str, above: tuple[str, ...] = ()) -> list[Entry]:
    real = await _HERE.resolve(path)
    if real in above:
        raise _HERE.refusal("follow", path, "the link leads back to a folder that holds it")
    entries = []
    for entry in await _tree(_HERE, real, path):
        if entry.kind != "link":
            entries.append(entry)
            continue
        for found in await _input_tree(join(path, entry.path), (*above, real)):
            entries.append(replace(found, path=join(entry.path, found.path)))
        _check_count(_HERE, path, entries)
    return entries


async def _output_tree(host: Host, path: str) -> list[Entry]:
    return await _without_links(host, path, await _tree(host, await host.real(path) or path, path))


async def _without_links(host: Host, path: str, listed: list[Entry]) -> list[Entry]:
    """A link to a file is copied as that file; no link is ever made on this machine."""
    entries = []
    for entry in listed:
        if entry.kind == "link" and await host.real(full := join(path, entry.path)):
            raise host.refusal("copy", full, "it is a link to a folder; name it as an output of its own")
        entries.append(Entry(entry.path, "file") if entry.kind == "link" else entry)
    return entries


async def _tree(host: Host, real: str, path: str) -> list[Entry]:
    entries = await host.walk(real)
    if not entries:
        raise missing(host, path)
    _check_entries(host, path, entries)
    return entries


def _check_entries(host: Host, path: str, entries: list[Entry]) -> None:
    _check_count(host, path, entries)
    for entry in entries:
        if entry.path.startswith("/") or ".." in entry.path.split("/"):
            raise host.refusal("copy", path, f"its listing holds {entry.path!r}, which is not inside it")
        if entry.kind == "other":
            raise host.refusal("copy", join(path, entry.path), "it is neither a file nor a folder")


def _check_count(host: Host, path: str, entries: list[Entry]) -> None:
    if len(entries) > MAX_ENTRIES:
        raise host.refusal("copy", path, f"it holds more than {MAX_ENTRIES:,} files; pack them into an archive")


async def _check_no_link(host: Host, top: str, folder: str) -> None:
    """Refuse a folder below `top` that a link would lead elsewhere."""
    while folder:
        if real := await host.real(path := posixpath.join(top, folder)):
            if not f"{real}/".startswith(f"{top.rstrip('/')}/"):
                raise host.refusal("write into", path, f"a link leads out of the work directory, to {real}")
            return
        folder = posixpath.dirname(folder)


async def _place(
    host: Host, source: str, target: str, entries: list[Entry], copy: Copy, approve: Approve | None = None
) -> None:
    """Copy a tree to `target` on `host`. Into a folder that exists, files are moved only once all have arrived."""
    await host.mkdir(posixpath.dirname(target))
    is_folder = any(entry.kind == "folder" for entry in entries)
    merging = await host.real(target) is not None
    there = await _in_the_way(host, target, entries) if merging or is_folder else {}
    for entry in entries:
        found = there.get(entry.path)
        if found and (found == "folder") != (entry.kind == "folder") and (found != "link" or entry.kind == "folder"):
            raise host.refusal("write", join(target, entry.path), f"a {found} is in the way of the {entry.kind}")
    merging = there.get("") == "folder"
    # Inside a folder that exists: its parent may be another file system, or not the user's to write in.
    async with host.draft(posixpath.join(target, "_") if merging else target) as draft:
        folders = sorted((entry for entry in entries if entry.kind == "folder"), key=_depth)
        for _, level in groupby(folders, _depth):
            await each(lambda folder: host.mkdir(join(draft, folder.path), private=folder.private), level, _AT_ONCE)

        async def copy_file(file: Entry) -> None:
            mode = (0o775 if file.executable else 0o664) & (0o700 if file.private else 0o777)
            await copy(join(source, file.path), join(draft, file.path), mode)

        async def move(path: str) -> None:
            if there.get(path) == "link":
                await host.remove(join(target, path))
            try:
                await host.rename(join(draft, path), join(target, path))
            except Rejected:
                # Another copy may have made the folder since we looked.
                inside = [entry for entry in entries if entry.path and posixpath.dirname(entry.path) == path]
                there.update(await _in_the_way(host, target, [Entry(path, "folder"), *inside]))
                if there.get(path) != "folder" or all(folder.path != path for folder in folders):
                    raise
                await each(move, [entry.path for entry in inside], _AT_ONCE)
                await host.remove(join(draft, path))

        await each(copy_file, [entry for entry in entries if entry.kind == "file"], _AT_ONCE)
        if approve:
            await approve(draft, target)
        if not merging:
            await move("")
            return
        new = [entry.path for entry in entries if there.get(entry.path) != "folder"]
        await each(move, [path for path in new if there.get(posixpath.dirname(path)) == "folder"], _AT_ONCE)
        await host.remove(draft)


async def _in_the_way(host: Host, target: str, entries: list[Entry]) -> dict[str, Kind]:
    """On this machine the target may be a whole project's folder, which is not listed for a few files."""

    def look() -> dict[str, Kind]:
        there = {}
        for entry in entries:
            with contextlib.suppress(OSError):
                there[entry.path] = entry_of(entry.path, os.lstat(join(target, entry.path)).st_mode).kind
        return there

    if host is _HERE:
        return await asyncio.to_thread(look)
    return {entry.path: entry.kind for entry in await host.walk(target)}


def _depth(entry: Entry) -> int:
    return entry.path.count("/") + bool(entry.path)
