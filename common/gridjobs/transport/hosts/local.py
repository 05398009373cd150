"""This machine."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import io
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, TypeVar

from gridjobs.concurrency import finish
from gridjobs.model.errors import Unavailable
from gridjobs.transport.hosts.base import CHUNK, TIMEOUT, Completed, Entry, Host, Kind
from gridjobs.transport.hosts.framing import Frame
from gridjobs.transport.hosts.process import run_process

T = TypeVar("T")
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
_MISSING = (FileNotFoundError, NotADirectoryError)
# What a network file system or a busy machine answers for a while.
_PASSING = {errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM}


def entry_of(path: str, mode: int) -> Entry:
    kind = _KINDS.get(stat.S_IFMT(mode), "other")
    return Entry(path, kind, kind == "file" and bool(mode & stat.S_IXUSR), not mode & 0o077)


def open_new(path: str | Path, mode: int) -> BinaryIO:
    """Open a file that must not exist yet, so that no link is followed."""
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))


def _read(path: str, offset: int, size: int) -> bytes | None:
    try:
        with open(path, "rb") as file:
            file.seek(offset if offset >= 0 else max(os.fstat(file.fileno()).st_size + offset, 0))
            return file.read(size)
    except _MISSING:
        return None


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except _MISSING:
        return []


def _walk(top: str) -> Iterator[Entry]:
    paths = [""]
    while paths:
        path = paths.pop()
        full = os.path.join(top, path) if path else top
        with contextlib.suppress(*_MISSING):
            yield (entry := entry_of(path, os.lstat(full).st_mode))
            if entry.kind == "folder":
                paths.extend(os.path.join(path, name) for name in os.listdir(full))


def _mkdir(path: str, mode: int) -> None:
    if not os.path.isdir(path):
        # os.makedirs would leave the parents' mode to the umask alone.
        _mkdir(os.path.dirname(path), 0o775)
        os.makedirs(path, mode, exist_ok=True)


def _remove(path: str) -> None:
    with contextlib.suppress(*_MISSING):
        (shutil.rmtree if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)


def _create(path: str, source: bytes | Path, mode: int) -> None:
    with open_new(path, mode) as file:
        if isinstance(source, bytes):
            file.write(source)
        else:
            with source.open("rb") as original:
                shutil.copyfileobj(original, file, CHUNK)


class LocalHost(Host):
    """`env` is the whole environment of the commands; by default they get this process's."""

    name = "this machine"
    look_seconds = 0.1

    def __init__(self, env: Mapping[str, str] | None = None) -> None:
        self._env = env

    async def run(
        self, argv: Sequence[str], *, stdin: bytes = b"", timeout: float = TIMEOUT, login: bool = False
    ) -> Completed:
        output = io.BytesIO()
        frame = Frame(output.write)
        words, sink = (frame.wrap(argv, login=True), frame.feed) if login else (argv, output.write)
        try:
            code, errors = await run_process(words, stdin, sink, timeout, env=self._env)
        except TimeoutError:
            raise Unavailable(f"{argv[0]} gave no answer in {timeout:g} s", maybe_done=True) from None
        except OSError as error:
            if error.errno in _PASSING:
                raise Unavailable(f"Cannot start {argv[0]}: {error.strerror}") from error
            raise self.refusal("start", argv[0], error.strerror) from error
        return Completed(code, output.getvalue(), frame.inside(errors))

    async def home(self) -> str:
        return await self.absolute("~")

    async def absolute(self, path: str) -> str:
        return os.path.abspath(os.path.expanduser(path))  # noqa: ASYNC240 (no file is touched)

    async def real(self, folder: str) -> str | None:
        return await self._do("find", folder, lambda full: os.path.realpath(full) if os.path.isdir(full) else None)

    async def resolve(self, path: str) -> str:
        """Return any path with no link in it, whether it exists or not."""
        return await self._do("find", path, os.path.realpath)

    async def read(self, path: str, offset: int = 0, size: int = CHUNK) -> bytes | None:
        return await self._do("read", path, lambda full: _read(full, offset, size))

    async def names(self, folder: str) -> list[str]:
        return await self._do("list", folder, _names)

    async def walk(self, path: str) -> list[Entry]:
        return await self._do("list", path, lambda full: list(_walk(full)))

    async def mkdir(self, path: str, *, private: bool = False) -> None:
        await self._do("make the folder", path, lambda full: _mkdir(full, 0o700 if private else 0o775))

    async def remove(self, path: str) -> None:
        await self._do("remove", path, _remove)

    async def rename(self, source: str, target: str) -> None:
        old = await self.absolute(source)
        await self._do("write", target, lambda full: os.replace(old, full))

    async def create(self, path: str, source: bytes | Path, mode: int) -> None:
        # A thread cannot be stopped, and what it goes on writing would escape the clearing up.
        await finish(self._do("write", path, lambda full: _create(full, source, mode)))

    async def fetch(self, path: str, target: Path, mode: int) -> None:
        await self.create(str(target), Path(await self.absolute(path)), mode)

    async def _do(self, action: str, path: str, work: Callable[[str], T]) -> T:
        full = await self.absolute(path)
        try:
            return await asyncio.to_thread(work, full)
        except OSError as error:
            other = f" ({error.filename})" if error.filename not in (None, full) else ""
            refusal = self.refusal(action, full, f"{error.strerror or error}{other}")
            raise (Unavailable(str(refusal)) if error.errno in _PASSING else refusal) from error
