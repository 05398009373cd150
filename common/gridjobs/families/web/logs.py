"""Output from a cursor, where a platform sends a job's whole log each time."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from gridjobs.backend import Chunk
from gridjobs.model import JobRef

CHUNK_BYTES = 2**20


class WholeLogs:
    """`fetch` returns the log, or the end of it that is kept, and how many bytes come before that."""

    def __init__(self, fetch: Callable[[JobRef], Awaitable[tuple[bytes, int]]]) -> None:
        self._fetch = fetch
        # What is left of the last long log, so that it is not downloaded again for each chunk.
        self._rest: dict[tuple[JobRef, int], memoryview] = {}

    async def read(self, ref: JobRef, cursor: str | None) -> Chunk:
        offset, note = int(cursor or 0), b""
        rest = kept = self._rest.pop((ref, offset), None)
        if rest is None:
            data, start = await self._fetch(ref)
            if start > offset:
                note = b"gridjobs: the cluster no longer shows %d bytes of output here\n" % (start - offset)
                offset = start
            rest = memoryview(data)[offset - start :]
        piece = bytes(rest[:CHUNK_BYTES])
        offset += len(piece)
        if left := len(rest) > CHUNK_BYTES:
            self._rest = {(ref, offset): rest[CHUNK_BYTES:]}
        # What was kept may be older than the job's end, so only a fresh download can be the last.
        return Chunk(note + piece, str(offset), more=left or kept is not None)

    async def tail(self, ref: JobRef, size: int) -> bytes:
        data, _ = await self._fetch(ref)
        return data[-size:]
