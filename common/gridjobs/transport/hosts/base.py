"""What every host can do."""

from __future__ import annotations

import contextlib
import posixpath
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gridjobs.concurrency import finish
from gridjobs.model.errors import GridError, Rejected

CHUNK = 2**20
TIMEOUT = 60.0
Kind = Literal["file", "folder", "link", "other"]


@dataclass(frozen=True)
class Completed:
    """A command that ran. As in a shell, 127 means that it was not found and 128+N that signal N ended it."""

    code: int
    stdout: bytes
    stderr: bytes

    @property
    def out(self) -> str:
        return self.stdout.decode(errors="replace")

    @property
    def err(self) -> str:
        return self.stderr.decode(errors="replace")


@dataclass(frozen=True)
class Entry:
    """Something in a tree of files. `path` is relative to the tree's top, which itself has an empty one."""

    path: str
    kind: Kind
    executable: bool = False
    private: bool = field(default=False, compare=False)
    """Known to be for its owner alone. Not every host can tell."""


def partial_name(path: str) -> str:
    """Return a hidden name beside `path`, for what is not whole yet."""
    return posixpath.join(posixpath.dirname(path), f".gridjobs-{secrets.token_hex(8)}.part")


class Host(ABC):
    """Makes one attempt at each call, and is shared by all callers on one event loop.

    A host that cannot be reached raises `Unavailable`, which is `maybe_done` once a command may have started.
    A file that cannot be used raises `Rejected`. Nothing that is created is writable by everyone.
    """

    look_seconds = 0.15
    """How often a folder may be listed at a fair cost."""

    name: str
    """The host, for messages."""

    identity: str = ""
    """Tells one login from another in `notes`. Empty where finding out costs too little to take notes."""

    async def saves_by_joining(self) -> bool:
        """Say whether a folder is better made by the next command's own shell line than by `mkdir`."""
        return False

    @abstractmethod
    async def run(
        self, argv: Sequence[str], *, stdin: bytes = b"", timeout: float = TIMEOUT, login: bool = False
    ) -> Completed:
        """Run a program to its end. With `login`, it gets the environment of the user's login shell."""

    @abstractmethod
    async def home(self) -> str: ...

    @abstractmethod
    async def absolute(self, path: str) -> str:
        """Expand `~` and a relative path, as every method here does."""

    @abstractmethod
    async def real(self, folder: str) -> str | None:
        """Return a folder's path with no link in it, or None if there is no such folder."""

    @abstractmethod
    async def read(self, path: str, offset: int = 0, size: int = CHUNK) -> bytes | None:
        """Return up to `size` bytes, or None if there is no such file. A negative `offset` is for `tail`."""

    async def tail(self, path: str, size: int) -> bytes | None:
        """Return the last `size` bytes, or None if there is no such file."""
        return await self.read(path, -size, size)

    @abstractmethod
    async def names(self, folder: str) -> list[str]:
        """Return the names in a folder, in no order; none if it does not exist."""

    @abstractmethod
    async def walk(self, path: str) -> list[Entry]:
        """Return `path` and all below it, following no link; nothing if it does not exist."""

    @abstractmethod
    async def mkdir(self, path: str, *, private: bool = False) -> None:
        """Make a folder with its parents. One that exists is left as it is."""

    @abstractmethod
    async def remove(self, path: str) -> None:
        """Remove a file, a link or a whole folder, if it exists."""

    @abstractmethod
    async def rename(self, source: str, target: str) -> None:
        """Move something into place in one step. The target must not be a folder, or a link to one."""

    @abstractmethod
    async def create(self, path: str, source: bytes | Path, mode: int) -> None:
        """Fill a new file from bytes or from a file of this machine. Others may see it while it grows."""

    @abstractmethod
    async def fetch(self, path: str, target: Path, mode: int) -> None:
        """Fill a new file of this machine. Others may see it while it grows."""

    async def write(self, path: str, data: bytes) -> None:
        """Store a file that only its owner can read. It appears whole or not at all."""
        async with self.draft(path) as draft:
            await self.create(draft, data, 0o600)
            await self.rename(draft, path)

    @contextlib.asynccontextmanager
    async def draft(self, path: str) -> AsyncIterator[str]:
        """Give a hidden name beside `path`, and clear it away after a failure."""
        draft = partial_name(await self.absolute(path))
        try:
            yield draft
        except BaseException:
            with contextlib.suppress(GridError):
                await finish(self.remove(draft))
            raise

    async def aclose(self) -> None:  # noqa: B027 (not every host has something to close)
        """Close what was opened."""

    def refusal(self, action: str, path: object, reason: object) -> Rejected:
        return Rejected(f"Cannot {action} {path} on {self.name}: {reason}")
