"""The holds in one work directory, as files in `.gridjobs/holds1`. No lock is needed, as each has one writer.

    ID.task              whose hold it is, and its job
    ID.PATH.DIGEST.file  one declared entry. PATH has a digest for each part, so that a listing shows what may overlap.
                         An output's DIGEST is `out`, a folder output's `dir`, and that of patterns `any.out`
    ID.PATH.clash        written by another task: what the holder finds there may not be its own

Holds outlive releases, so none of this may change: tests/golden/holds.json holds it fast.
"""

from __future__ import annotations

import contextlib
import json
import posixpath
from collections.abc import Iterable
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError

from gridjobs.client.sharing.declared import FOLDER as FOLDER_OUTPUT, PATTERN, Declared
from gridjobs.concurrency import each
from gridjobs.model import JobHandle, digest
from gridjobs.model.errors import Rejected
from gridjobs.transport.hosts import Host

FOLDER = ".gridjobs/holds1"
_DEEPEST = 24
_MOST_BYTES = 2**28


class Holder(BaseModel):
    """Times are seconds since the epoch.

    `granted`: it has won any race. `seen_at`: its process was last alive, which counts until there is a `handle`.
    `silent_for`, `fetches_for`: how long it holds on without such a sign, and after its job has succeeded
    if it has outputs to fetch.
    """

    model_config = ConfigDict(defer_build=True)

    version: int = 1
    label: str
    url: str
    token: str
    name: str | None = None
    taken_at: float
    seen_at: float
    silent_for: float
    fetches_for: float | None
    granted: bool = False
    handle: JobHandle | None = None


class Clash(BaseModel):
    """With a `path`, it counts only if that turns out to be a file."""

    model_config = ConfigDict(defer_build=True)

    label: str
    path: str | None = None


class Name(NamedTuple):
    text: str
    hold: str
    path: str
    kind: str

    @property
    def owner(self) -> str:
        return self.hold.partition("-")[0]

    def overlaps(self, other: Name) -> bool:
        """Say whether two entries differ, and one is at or below the other's path."""
        nested = self.path.startswith(other.path) or other.path.startswith(self.path)
        if ".dir." in self.text + other.text:
            return nested and ".any." in self.text + other.text
        return nested and (self.text.split(".")[1:] != other.text.split(".")[1:] or ".out." in self.text)


def _name(text: str) -> Name:
    hold, *rest = text.split(".")
    return Name(text, hold, rest[0] if len(rest) > 1 else "", rest[-1] if rest else "")


def path_mark(path: str) -> str:
    return "".join(digest(part, 5) for part in path.split("/")[:_DEEPEST] if part)


def entry_name(hold: str, entry: Declared, *, is_output: bool) -> Name:
    content = "out" if is_output else digest(json.dumps(entry.files, sort_keys=True), 20)
    content = {PATTERN: "any.out", FOLDER_OUTPUT: "dir"}.get(entry.kind, content)
    return _name(f"{hold}.{path_mark(entry.path)}.{content}.file")


class Board:
    def __init__(self, host: Host, workdir: str) -> None:
        self.host = host
        self.workdir = workdir
        self._folder = posixpath.join(workdir, FOLDER)

    async def prepare(self) -> None:
        await self.host.mkdir(self._folder)

    async def names(self) -> list[Name]:
        return [_name(text) for text in await self.host.names(self._folder) if not text.startswith(".")]

    async def write(self, name: str, text: str) -> None:
        async with self.host.draft(path := posixpath.join(self._folder, name)) as draft:
            await self.host.create(draft, text.encode(), 0o664)
            await self.host.rename(draft, path)

    async def _read(self, name: str) -> bytes | None:
        path = posixpath.join(self._folder, name)
        # On a network disk, a file that is replaced or removed under the reader gives an error.
        for _ in range(2):
            with contextlib.suppress(Rejected):
                return await self.host.read(path, 0, _MOST_BYTES)
        return await self.host.read(path, 0, _MOST_BYTES)

    async def holder(self, hold: str) -> Holder | None:
        try:
            return Holder.model_validate_json(await self._read(f"{hold}.task") or b"")
        except ValidationError:
            return None

    async def files(self, name: Name) -> dict[str, str]:
        files: dict[str, str] = json.loads(await self._read(name.text) or b"{}")
        return files

    async def add_clash(self, hold: str, clash: Clash) -> None:
        await self.write(f"{hold}.{path_mark(clash.path) if clash.path else 'all'}.clash", clash.model_dump_json())

    async def clash(self, name: Name) -> Clash | None:
        text = await self._read(name.text)
        return Clash.model_validate_json(text) if text else None

    async def remove(self, names: Iterable[Name]) -> None:
        await each(lambda name: self.host.remove(posixpath.join(self._folder, name.text)), names, 4)
