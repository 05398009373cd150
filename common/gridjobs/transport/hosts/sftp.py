"""Files over SFTP, which starts no process for each call. Where there is no SFTP, commands do the same."""

from __future__ import annotations

import asyncio
import contextlib
import os
import posixpath
import stat
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable
from pathlib import Path
from typing import TypeVar

from asyncssh import SFTPAttrs, SFTPClient, SFTPClientFile, SFTPError, SFTPNoSuchFile, SFTPOpUnsupported

from gridjobs.concurrency import each
from gridjobs.transport.hosts.base import CHUNK, TIMEOUT, Entry
from gridjobs.transport.hosts.local import entry_of, open_new
from gridjobs.transport.hosts.process import pieces
from gridjobs.transport.hosts.remote import RemoteHost

T = TypeVar("T")
# The size of request that every server takes.
_BLOCK = 2**15
_IN_FLIGHT = CHUNK // _BLOCK


async def _timely(call: Awaitable[T]) -> T:
    async with asyncio.timeout(TIMEOUT):
        return await call


async def _mode(sftp: SFTPClient, path: bytes, *, follow: bool) -> int:
    """Return 0 for what does not exist."""
    try:
        return (await _timely(sftp.stat(path) if follow else sftp.lstat(path))).permissions or 0
    except SFTPNoSuchFile:
        return 0


@contextlib.asynccontextmanager
async def _opened(sftp: SFTPClient, path: bytes, how: str, mode: int | None = None) -> AsyncIterator[SFTPClientFile]:
    # asyncssh's own parallel transfer logs an error for each request that a lost connection cuts off.
    file = await _timely(sftp.open(path, how, SFTPAttrs(permissions=mode), encoding=None, block_size=0))
    try:
        yield file
    except TimeoutError:
        raise
    except BaseException:
        with contextlib.suppress(Exception):
            await asyncio.wait_for(file.close(), 5)
        raise
    await _timely(file.close())


async def _size(file: SFTPClientFile) -> int:
    attributes = await _timely(file.stat())
    if stat.S_ISDIR(attributes.permissions or 0):
        raise SFTPError(4, "Is a directory")
    return attributes.size or 0


async def _span(file: SFTPClientFile, start: int, end: int) -> bytes:
    """Read a range, or as much of its beginning as the file still holds."""

    async def block(offset: int) -> bytes:
        data, size = b"", min(_BLOCK, end - offset)
        while len(data) < size:
            piece: bytes = await _timely(file.read(size - len(data), offset + len(data)))
            if not piece:
                break
            data += piece
        return data

    blocks = await each(block, range(start, end, _BLOCK), _IN_FLIGHT)
    whole = next((number for number, data in enumerate(blocks) if len(data) < _BLOCK), len(blocks))
    return b"".join(blocks[: whole + 1])


async def _write(file: SFTPClientFile, start: int, data: bytes) -> None:
    await each(
        lambda at: _timely(file.write(data[at : at + _BLOCK], start + at)), range(0, len(data), _BLOCK), _IN_FLIGHT
    )


async def _children(sftp: SFTPClient, folder: bytes) -> dict[str, int]:
    try:
        found = await _timely(sftp.readdir(folder))
    except SFTPNoSuchFile:
        return {}
    modes = {os.fsdecode(name.filename): name.attrs.permissions or 0 for name in found}
    return {name: mode for name, mode in modes.items() if name not in ("", ".", "..") and "/" not in name}


async def _mkdir(sftp: SFTPClient, path: bytes, mode: int) -> None:
    if stat.S_ISDIR(await _mode(sftp, path, follow=True)) or path == b"/":
        return
    await _mkdir(sftp, posixpath.dirname(path), 0o775)
    try:
        await _timely(sftp.mkdir(path, SFTPAttrs(permissions=mode)))
    except SFTPError:
        if not stat.S_ISDIR(await _mode(sftp, path, follow=True)):
            raise


async def _remove(sftp: SFTPClient, path: bytes) -> None:
    with contextlib.suppress(SFTPNoSuchFile):
        if stat.S_ISDIR(await _mode(sftp, path, follow=False)):
            await each(lambda name: _remove(sftp, path + b"/" + os.fsencode(name)), await _children(sftp, path), 4)
            await _timely(sftp.rmdir(path))
        else:
            await _timely(sftp.remove(path))


class SftpHost(RemoteHost):
    @abstractmethod
    def _sftp(self, action: str, path: str) -> contextlib.AbstractAsyncContextManager[SFTPClient | None]:
        """Give the client if the site has SFTP, and turn its errors into ours."""

    async def _full(self, path: str) -> bytes:
        return os.fsencode(await self.absolute(path))

    async def home(self) -> str:
        if not (await self._look()).home:
            async with self._sftp("find", "the home folder") as sftp:
                if sftp:
                    return os.fsdecode(await _timely(sftp.realpath(b".")))
        return await super().home()

    async def real(self, folder: str) -> str | None:
        full = await self._full(folder)
        async with self._sftp("find", folder) as sftp:
            if not sftp:
                return await super().real(folder)
            is_folder = stat.S_ISDIR(await _mode(sftp, full, follow=True))
            return os.fsdecode(await _timely(sftp.realpath(full))) if is_folder else None

    async def read(self, path: str, offset: int = 0, size: int = CHUNK) -> bytes | None:
        full = await self._full(path)
        async with self._sftp("read", path) as sftp:
            if not sftp:
                return await super().read(path, offset, size)
            try:
                async with _opened(sftp, full, "rb") as file:
                    length = await _size(file)
                    start = offset if offset >= 0 else max(length + offset, 0)
                    return await _span(file, start, min(start + size, length))
            except SFTPNoSuchFile:
                return None

    async def names(self, folder: str) -> list[str]:
        full = await self._full(folder)
        async with self._sftp("list", folder) as sftp:
            return list(await _children(sftp, full)) if sftp else await super().names(folder)

    async def walk(self, path: str) -> list[Entry]:
        top = await self._full(path)
        async with self._sftp("list", path) as sftp:
            if not sftp:
                return await super().walk(path)
            mode = await _mode(sftp, top, follow=False)
            entries = [entry_of("", mode)] if mode else []
            for entry in entries:  # It grows meanwhile.
                if entry.kind == "folder":
                    found = await _children(sftp, posixpath.join(top, os.fsencode(entry.path)))
                    entries.extend(entry_of(posixpath.join(entry.path, name), mode) for name, mode in found.items())
            return entries

    async def mkdir(self, path: str, *, private: bool = False) -> None:
        full = await self._full(path)
        async with self._sftp("make the folder", path) as sftp:
            await (_mkdir(sftp, full, 0o700 if private else 0o775) if sftp else super().mkdir(path, private=private))

    async def remove(self, path: str) -> None:
        full = await self._full(path)
        async with self._sftp("remove", path) as sftp:
            await (_remove(sftp, full) if sftp else super().remove(path))

    async def rename(self, source: str, target: str) -> None:
        old, new = await self._full(source), await self._full(target)
        async with self._sftp("write", target) as sftp:
            if sftp:
                with contextlib.suppress(SFTPOpUnsupported):
                    await _timely(sftp.posix_rename(old, new))
                    return
            await super().rename(source, target)

    async def create(self, path: str, source: bytes | Path, mode: int) -> None:
        full = await self._full(path)
        async with self._sftp("write", path) as sftp:
            if not sftp:
                await super().create(path, source, mode)
                return
            with self._local_errors("read", source if isinstance(source, Path) else path):
                async with _opened(sftp, full, "xb", mode) as file:
                    length = 0
                    async for piece in pieces(source):
                        await _write(file, length, piece)
                        length += len(piece)

    async def fetch(self, path: str, target: Path, mode: int) -> None:
        full = await self._full(path)
        async with self._sftp("read", path) as sftp:
            if not sftp:
                await super().fetch(path, target, mode)
                return
            with self._local_errors("write", target), await asyncio.to_thread(open_new, target, mode) as copy:
                async with _opened(sftp, full, "rb") as file:
                    length = await _size(file)
                    for start in range(0, length, CHUNK):
                        await asyncio.to_thread(copy.write, await _span(file, start, min(start + CHUNK, length)))
                if copy.tell() != length:
                    raise self.refusal("read", path, "it shrank while it was copied")
