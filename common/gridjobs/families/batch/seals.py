"""The submitter's side of the seal: each key's folder, with its claim and its jobs' closing lines.

Running jobs outlive releases, so the names may not change.
"""

from __future__ import annotations

import contextlib
import posixpath
import time
from collections.abc import Awaitable, Callable, Collection

from gridjobs.launch import closing, seal
from gridjobs.launch.result import TAIL_BYTES
from gridjobs.model import JobRef, digest
from gridjobs.model.errors import Rejected, Unavailable
from gridjobs.transport.hosts import Host

FOLDER = "seals1"
_EARLIER = ".earlier1"
_MOST_EARLIER_BYTES = 2**20
_FEW = 4


def ledger_beside(marks_folder: str) -> str:
    return posixpath.join(posixpath.dirname(marks_folder), FOLDER)


def secrets_name(fingerprint: str) -> str:
    """Name the file with a job's secrets, for a scheduler that would show its variables to everybody."""
    return f"{fingerprint}.secrets"


def sent_name(fingerprint: str) -> str:
    """Name the file with a job's reference, for one who comes to it by its id or its key alone."""
    return f"{fingerprint}.sent"


class UsedKeys:
    """Each key that was sent from here has a folder. One file lists those that the history held before there were any.

    `folder` returns the folder of marks, or None if we cannot write beside it.
    """

    def __init__(self, host: Host, folder: Callable[[], Awaitable[str | None]]) -> None:
        self._host = host
        self._folder = folder
        self._is_noted = False

    async def new_among(self, tokens: Collection[str]) -> set[str]:
        """Return the tokens of which there is no trace; none until the earlier ones have been noted."""
        if (marks := await self._folder()) is None:
            return set()
        with contextlib.suppress(Rejected):
            ledger = ledger_beside(marks)
            words = (await self._host.read(posixpath.join(ledger, _EARLIER), 0, _MOST_EARLIER_BYTES) or b"").split()
            self._is_noted = words[-1:] == [b"."]
            new = set(tokens).difference(word.decode(errors="replace") for word in words) if self._is_noted else set()
            if len(new) > _FEW:
                return new.difference(await self._host.names(ledger))
            return {token for token in new if await self._host.real(posixpath.join(ledger, token)) is None}
        return set()

    async def note_earlier(self, tokens: Collection[str]) -> None:
        if not self._is_noted and (marks := await self._folder()):
            with contextlib.suppress(Rejected):
                await self._host.mkdir(ledger_beside(marks))
                text = "\n".join([*tokens, ".\n"])
                await self._host.write(posixpath.join(ledger_beside(marks), _EARLIER), text.encode())


class KeyFolder:
    """What cannot be read or written here is no error: the look-up by key and the scheduler's verdict do without."""

    def __init__(self, host: Host, marks_folder: str, token: str) -> None:
        self._host = host
        self._path = posixpath.join(ledger_beside(marks_folder), token)

    async def _read(self, name: str, size: int = 256) -> bytes | None:
        with contextlib.suppress(Rejected):
            return await self._host.read(posixpath.join(self._path, name), 0, size)
        return None

    async def _create(self, name: str, text: str) -> None:
        with contextlib.suppress(Rejected):
            await self._host.mkdir(self._path)
            await self._host.create(posixpath.join(self._path, name), text.encode(), 0o664)

    async def exists(self) -> bool:
        with contextlib.suppress(Rejected):
            return await self._host.real(self._path) is not None
        return False

    async def make(self) -> None:
        """Its being there tells whoever finds the job by its key that this has the seal."""
        with contextlib.suppress(Rejected):
            await self._host.mkdir(self._path)

    async def claim(self) -> bytes | None:
        return await self._read(seal.CLAIM)

    async def owner(self) -> str | None:
        return seal.owner_in(await self.claim())

    async def was_claimed(self) -> bool:
        """Also on a full disk, where the claim's link leads nowhere."""
        with contextlib.suppress(Rejected):
            return seal.CLAIM in await self._host.names(self._path)
        return False

    async def free(self, claim: bytes) -> None:
        """Set the folder aside. The name is that claim's own, so a second submitter cannot set aside the next one."""
        with contextlib.suppress(Rejected):
            await self._host.rename(self._path, f"{self._path}.{digest(repr(claim), 8)}")

    async def bar(self, job_id: str) -> None:
        """Claim the key for a cancelled job, so that a twin which is still on its way does not run in its place."""
        await self._create(seal.CLAIM, f"{job_id}.{int(time.time())}\n")

    async def sent(self, fingerprint: str) -> JobRef | None:
        text = await self._read(sent_name(fingerprint), 2**20)
        with contextlib.suppress(ValueError):
            return JobRef.parse(text.decode()) if text else None
        return None

    async def forget_secrets(self, fingerprint: str) -> None:
        with contextlib.suppress(Rejected, Unavailable):
            await self._host.remove(posixpath.join(self._path, secrets_name(fingerprint)))

    async def note_cut(self, job_id: str) -> None:
        await self._create(f"{job_id}.cut", "")

    async def is_noted_cut(self, job_id: str) -> bool:
        return await self._read(f"{job_id}.cut") is not None

    async def closing_text(self, ref: JobRef, element: int | None) -> bytes:
        """Return nothing until the file is whole."""
        text = await self._read(closing.file_name(ref.id, element), TAIL_BYTES) or b""
        return text if closing.read_closing(text, ref.token, element) else b""
