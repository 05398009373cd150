"""A host at the other end of SSH, used through commands alone."""

from __future__ import annotations

import asyncio
import contextlib
import io
import os
import posixpath
import re
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from gridjobs.concurrency import spawn
from gridjobs.model.errors import Rejected, Unavailable
from gridjobs.transport.hosts import notes
from gridjobs.transport.hosts.base import CHUNK, TIMEOUT, Completed, Entry, Host, Kind
from gridjobs.transport.hosts.framing import Frame, Sink, command_line
from gridjobs.transport.hosts.local import open_new
from gridjobs.transport.hosts.settings import SshAddress, SshSettings

T = TypeVar("T")
CONNECT_TIMEOUT = 30
_BLOCK = 4096
_MISSING = re.compile("No such file|Not a directory")
_PASSING = re.compile("Stale (NFS )?file handle|Input/output error|Resource temporarily unavailable")
_TESTS: dict[str, tuple[str, Kind]] = {
    "d": ("-type d", "folder"),
    "l": ("-type l", "link"),
    "x": ("-type f -perm -100", "file"),
    "f": ("-type f", "file"),
    "o": ("", "other"),
}
# A login that runs no shell line may be a passing state, such as maintenance.
_RECHECK_AFTER = 300


@dataclass(frozen=True)
class Login:
    """What signing in gives: `home` is None where no shell line is allowed, and `noisy` if text is printed unasked."""

    home: str | None
    noisy: bool
    seen: float


class Attempt(Generic[T]):
    """All who ask while it runs share its result or its error, so a refused sign-in is tried once, not once each."""

    def __init__(self, work: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._work = work
        self._task: asyncio.Task[T] | None = None

    async def join(self) -> T:
        if self._task is None or self._task.done():
            self._task = spawn(self._work(), shared=True)
        return await asyncio.shield(self._task)

    async def stop(self) -> None:
        if self._task and self._task.cancel():
            await asyncio.wait([self._task])


class Sessions:
    """Keeps the sessions of one connection within the server's limit, which shows only when it refuses one."""

    def __init__(self, limit: int) -> None:
        self._free = asyncio.Semaphore(limit)
        self._limit = limit
        self._excess = 0
        self.open = 0

    @contextlib.asynccontextmanager
    async def one(self) -> AsyncIterator[None]:
        await self._free.acquire()
        self.open += 1
        try:
            yield
        finally:
            self.open -= 1
            if self._excess:
                self._excess -= 1
            else:
                self._free.release()

    def shrink(self) -> bool:
        """Give up the caller's place for good, unless it is the last."""
        if self._limit == 1 or self.open == 1:
            return False
        self._limit -= 1
        self._excess += 1
        return True


class RemoteHost(Host):
    """Sends a bare command where that is safe, as some sites allow little else, and otherwise frames it."""

    frames_everything = False

    def __init__(self, target: SshAddress, settings: SshSettings) -> None:
        self.name = str(target)
        self._target = target
        self._settings = settings
        self.identity = f"{target} {settings.model_dump_json()}"
        self._login: Login | None = None
        self._probing = Attempt(self._probe)

    @abstractmethod
    async def _send(
        self, line: str, source: bytes | Path, sink: Sink, timeout: float, bulk: bool
    ) -> tuple[int | None, bytes]:
        """Run a line in the login shell, and return its exit code and stderr. None means that it was cut off."""

    async def _execute(
        self, what: str, words: Sequence[str], source: bytes | Path, sink: Sink, timeout: float, bulk: bool = False
    ) -> tuple[int | None, bytes]:
        try:
            return await self._send(command_line(words), source, sink, timeout, bulk)
        except TimeoutError:
            raise Unavailable(f"{what} on {self.name} gave no answer in {timeout:g} s", maybe_done=True) from None

    async def _look(self) -> Login:
        login = self._login
        if login is None or (login.home is None and time.monotonic() > login.seen + _RECHECK_AFTER):
            try:
                login = self._login = await self._probing.join()
            except Unavailable as error:
                raise Unavailable(str(error)) from None
        return login

    async def _probe(self) -> Login:
        if known := notes.recall(self.identity):
            return Login(known["home"], known["noisy"], time.monotonic())
        login = await self._ask_shell()
        if login.home:
            notes.note(self.identity, {"home": login.home, "noisy": login.noisy})
        return login

    async def _ask_shell(self) -> Login:
        raw, home = bytearray(), bytearray()
        frame = Frame(home.extend)
        code, errors = await self._execute(
            "The shell", frame.wrap(["sh", "-c", 'printf %s "$HOME"']), b"", raw.extend, TIMEOUT
        )
        frame.feed(bytes(raw))
        if code is None and frame.code is None and not self._was_turned_down(errors):
            raise self._cut_off("the shell", errors)
        if frame.code is None:
            return Login(None, False, time.monotonic())
        noisy = frame.has_surroundings(bytes(raw)) or frame.has_surroundings(errors)
        return Login(os.fsdecode(bytes(home)).removesuffix("\n") or "/", noisy, time.monotonic())

    def _was_turned_down(self, errors: bytes) -> bool:
        """Say whether a command that seems cut off did end by itself."""
        return False

    def _cut_off(self, what: str, errors: bytes) -> Unavailable:
        said = errors.decode(errors="replace").strip()[-300:]
        return Unavailable(
            f"The connection to {self.name} broke during {what}" + (f": {said}" if said else ""), maybe_done=True
        )

    async def _framed(
        self,
        what: str,
        argv: Sequence[str],
        source: bytes | Path,
        sink: Sink,
        timeout: float,
        *,
        login: bool = False,
        bulk: bool = False,
    ) -> tuple[int, bytes]:
        frame = Frame(sink)
        words = frame.wrap(argv, login=login)
        _, errors = await self._execute(what, words, source, frame.feed, timeout, bulk)
        if frame.code is None:
            raise self._cut_off(what, frame.inside(errors))
        return frame.code, frame.inside(errors)

    async def _bare(
        self, argv: Sequence[str], source: bytes | Path, sink: Sink, timeout: float, bulk: bool = False
    ) -> tuple[int, bytes]:
        code, errors = await self._execute(argv[0], argv, source, sink, timeout, bulk)
        if code is None and not self._was_turned_down(errors):
            raise self._cut_off(argv[0], errors)
        return 255 if code is None else code, errors

    async def run(
        self, argv: Sequence[str], *, stdin: bytes = b"", timeout: float = TIMEOUT, login: bool = False
    ) -> Completed:
        # BytesIO hands over its buffer without a copy, and a listing of the queue has megabytes.
        found, output = await self._look(), io.BytesIO()
        if found.home and (login or found.noisy or self.frames_everything):
            code, errors = await self._framed(argv[0], argv, stdin, output.write, timeout, login=login)
        else:
            code, errors = await self._bare(argv, stdin, output.write, timeout)
        return Completed(code, output.getvalue(), errors)

    async def _file_command(
        self,
        action: str,
        path: str,
        argv: Sequence[str],
        *,
        source: bytes | Path = b"",
        sink: Sink | None = None,
        may_miss: bool = False,
    ) -> bytes | None:
        """Return what the command prints, or None for a path that may be missing and is."""
        output = bytearray()
        bulk = sink is not None or isinstance(source, Path)
        sink = sink or output.extend
        if (await self._look()).home:
            code, errors = await self._framed(argv[0], ["env", "LC_ALL=C", *argv], source, sink, TIMEOUT, bulk=bulk)
        else:
            code, errors = await self._bare(argv, source, sink, TIMEOUT, bulk)
        said = errors.decode(errors="replace").strip()[-300:]
        if not code:
            return bytes(output)
        if may_miss and code < 126 and not output and _MISSING.search(said):
            return None
        refusal = self.refusal(action, path, said or f"{argv[0]} ended with code {code}")
        raise Unavailable(str(refusal)) if _PASSING.search(said) else refusal

    @contextlib.contextmanager
    def _local_errors(self, action: str, path: object) -> Iterator[None]:
        try:
            yield
        except (TimeoutError, ConnectionError):
            raise
        except OSError as error:
            raise Rejected(f"Cannot {action} {path} on this machine: {error.strerror or error}") from error

    async def home(self) -> str:
        if home := (await self._look()).home:
            return home
        lines = (await self.run(["pwd"])).out.splitlines()
        if not lines or not lines[-1].startswith("/"):
            raise self.refusal("find", "the home folder", "the site allows no command for it; give absolute paths")
        return lines[-1]

    async def absolute(self, path: str) -> str:
        if not path.startswith("/"):
            path = posixpath.join(await self.home(), re.sub(r"^~(/+|$)", "", path))
        return posixpath.normpath(path)

    async def real(self, folder: str) -> str | None:
        script = '[ ! -d "$1" ] || { cd -P "$1" && pwd -P; }'
        found = await self._file_command("find", folder, _shell(script, await self.absolute(folder)))
        return os.fsdecode(found).removesuffix("\n") if found else None

    async def read(self, path: str, offset: int = 0, size: int = CHUNK) -> bytes | None:
        if offset < 0:
            argv = ["tail", "-c", str(size), await self.absolute(path)]
            return await self._file_command("read", path, argv, may_miss=True)
        blocks, skip = divmod(offset, _BLOCK)
        where = [f"bs={_BLOCK}", f"skip={blocks}", f"count={(skip + size) // _BLOCK + 1}"]
        data = await self._file_command("read", path, ["dd", f"if={await self.absolute(path)}", *where], may_miss=True)
        return data and data[skip : skip + size]

    async def names(self, folder: str) -> list[str]:
        found = await self._file_command("list", folder, ["ls", "-A", f"{await self.absolute(folder)}/"], may_miss=True)
        return os.fsdecode(found or b"").split("\n")[:-1]

    async def walk(self, path: str) -> list[Entry]:
        top = await self.absolute(path)
        tests = " -o ".join(f"{test} -exec printf {mark}%s\\0 {{}} +" for mark, (test, _) in _TESTS.items())
        found = await self._file_command("list", path, ["find", top, *tests.split()], may_miss=True)
        rows = os.fsdecode(found or b"").split("\0")[:-1]
        return [Entry(row[1 + len(top) :].removeprefix("/"), _TESTS[row[0]][1], row[0] == "x") for row in rows]

    async def mkdir(self, path: str, *, private: bool = False) -> None:
        script = f'umask o-w && mkdir -p {"-m 700 " if private else ""}"$1"'
        await self._file_command("make the folder", path, _shell(script, await self.absolute(path)))

    async def remove(self, path: str) -> None:
        await self._file_command("remove", path, ["rm", "-rf", await self.absolute(path)])

    async def rename(self, source: str, target: str) -> None:
        # mv would put the source inside a folder of that name.
        script = '[ ! -d "$2" ] || { echo Is a directory >&2; exit 1; }; mv -f "$1" "$2"'
        argv = _shell(script, await self.absolute(source), await self.absolute(target))
        await self._file_command("write", target, argv)

    async def create(self, path: str, source: bytes | Path, mode: int) -> None:
        script = f'umask {"o-w" if mode & 0o077 else "077"} && set -C && cat >"$1"'
        argv = _shell(script + (' && chmod +x "$1"' if mode & 0o100 else ""), await self.absolute(path))
        with self._local_errors("read", source if isinstance(source, Path) else path):
            await self._file_command("write", path, argv, source=source)

    async def fetch(self, path: str, target: Path, mode: int) -> None:
        argv = ["cat", await self.absolute(path)]
        with self._local_errors("write", target), await asyncio.to_thread(open_new, target, mode) as file:
            await self._file_command("read", path, argv, sink=file.write)


def _shell(script: str, *arguments: str) -> list[str]:
    return ["sh", "-c", script, "sh", *arguments]
