"""The user's store on a cluster. Every entry is named by its content, and appears whole or not at all.

Later releases read what this one has stored, so the names may not change.
"""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gridjobs.model.errors import GridError, InvalidSettings, Rejected
from gridjobs.shipping import snapshot
from gridjobs.transport.hosts import Host

_OPEN = """\
store=$1${2:+$(id -un)}; mkdir -p "${store%/*}/" && { [ -d "$store" ] || mkdir -m 700 "$store" || [ -d "$store" ]; } &&
set -- $(ls -ldnL "$store") && printf '\\ngridjobs-store %s %s %s %s\\n' "$1" "$3" "$(id -u)" "$store\""""
# A new folder appears whole, as a twin may be starting in it. Into an old one, other code takes the last one's place.
_UNPACK = f"""\
umask o-w; top=$1; draft=$1.$$.part
if [ ! -d "$top" ]; then
  mkdir -p "$draft" && tar -xzmof "$2" -C "$draft" || {{ rm -rf "$draft"; exit 1; }}
  [ -d "$top" ] || mv "$draft" "$top"; rm -rf "$draft" "$top/${{draft##*/}}"
fi
cd "$top" || exit
[ "$(cat {snapshot.NAME} 2>/dev/null)" != "$3" ] || exit 0
[ ! -f {snapshot.LIST} ] || xargs -0 rm -f {snapshot.NAME} <{snapshot.LIST}
tar -xzmof "$2\""""
_TOUCH = 'cd "$1" && xargs -0 touch -c'
# With the user's name after it.
DEFAULT = ".gridjobs/store-"
CODE, PACKAGES, ENVIRONMENTS = "v1/code", "v1/packages", "v1/environments"
UNPACKED, CHORES = "v1/unpacked", "v1/chores"


def code_name(digest: str) -> str:
    return f"{CODE}/{digest}.tar.gz"


def package_name(package: str) -> str:
    return f"{PACKAGES}/{package}.tar.gz"


def environment_name(environment: str) -> str:
    return f"{ENVIRONMENTS}/{environment}.tar"


def platform_name(place: str) -> str:
    return f"v1/platforms/{place}"


@dataclass(frozen=True)
class Store:
    host: Host
    folder: str

    @classmethod
    async def open(cls, host: Host, base: str, setting: str | None) -> Store:
        """Make the folder if it is missing. What it holds is run, so nobody else may be able to change that."""
        wanted = await host.absolute(setting.rstrip("/") if setting else posixpath.join(base, DEFAULT))
        done = await host.run(["/bin/sh", "-c", _OPEN, "sh", wanted, "" if setting else "user"])
        if not (found := re.search(r"^gridjobs-store (\S+) (\d+) (\d+) (.+)$", done.out, re.MULTILINE)):
            raise Rejected(f"Cannot make the store {wanted} on {host.name}: {done.err.strip()[-500:]}")
        mode, owner, user, folder = found.groups()
        if owner != user or "w" in mode[4:10]:
            fault = "belongs to another user" if owner != user else "is writable by others (chmod go-w mends that)"
            raise InvalidSettings(f"The store {folder} on {host.name} {fault}, so its code cannot be trusted")
        return cls(host, folder)

    def path(self, name: str) -> str:
        return posixpath.join(self.folder, name)

    async def has(self, name: str) -> bool:
        return bool(await self.host.read(self.path(name), 0, 1))

    async def touch(self, names: Sequence[str]) -> None:
        """Note that entries are in use, for `gridjobs clean`. A failure costs at most their being made again."""
        if names:
            with contextlib.suppress(GridError):
                await self.host.run(["/bin/sh", "-c", _TOUCH, "sh", self.folder], stdin="\0".join(names).encode())

    async def put(self, name: str, source: bytes | Path) -> None:
        # Also the store itself, if that has been purged.
        await self.host.mkdir(self.folder, private=True)
        await self.host.mkdir(posixpath.dirname(path := self.path(name)))
        async with self.host.draft(path) as draft:
            await self.host.create(draft, source, 0o600)
            await self.host.rename(draft, path)

    async def unpack(self, digest: str, folder: str) -> None:
        """Put a snapshot into a task's folder, unless it is there."""
        archive = self.path(code_name(digest))
        done = await self.host.run(["/bin/sh", "-c", _UNPACK, "sh", folder, archive, digest], timeout=600)
        if done.code:
            # It may be damaged, and the next submit sends it again.
            await self.host.remove(archive)
            raise Rejected(f"Cannot unpack the code into {folder} on {self.host.name}: {done.err.strip()[-500:]}")
