"""A job's output files: reading them by offset."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence

from gridjobs.backend import Chunk
from gridjobs.families.batch.scheduler import AnyScheduler, RecordOf
from gridjobs.launch.result import MARK
from gridjobs.model import JobRef
from gridjobs.transport.hosts import Host
from gridjobs.transport.hosts.base import CHUNK

# A requeued job writes its file anew, so a cursor holds a checksum of the bytes just before its offset.
_OVERLAP = 64
_ERROR_TAIL = 8 * 1024
_START = "0:0"


class Outputs:
    """Standard error follows standard output, line by line, where the job keeps them in two files."""

    def __init__(self, host: Host, scheduler: AnyScheduler, record_of: RecordOf) -> None:
        self._host = host
        self._paths = functools.partial(scheduler.output_files, host, record_of)

    async def read(self, ref: JobRef, element: int | None, cursor: str | None, *, ended: bool) -> Chunk:
        paths, _ = await self._paths(ref, element)
        places = [*(cursor or _START).split(","), _START][: max(len(paths), 1)]
        data, more = b"", False
        for number, path in enumerate(paths):
            part, places[number], more = await self._read(path, places[number], whole=len(paths) > 1, ended=ended)
            data += part
            if more:
                break
        return Chunk(data, ",".join(places), more)

    async def _read(self, path: str, place: str, *, whole: bool, ended: bool) -> tuple[bytes, str, bool]:
        offset, checksum = map(int, place.split(":"))
        overlap = min(offset, _OVERLAP)
        data = await self._host.read(path, offset - overlap, CHUNK)
        if data is None:
            return b"", place, False
        if zlib.crc32(data[:overlap]) != checksum:
            return await self._read(path, _START, whole=whole, ended=ended)
        more = len(data) == CHUNK
        if whole and (more or not ended):
            end = data.rfind(b"\n", overlap) + 1
            data = data[: end or (CHUNK if more else overlap)]
        new = data[overlap:]
        place = f"{offset + len(new)}:{zlib.crc32(data[-_OVERLAP:])}"
        return (new + b"\n" if whole and not more and new[-1:] not in b"\n" else new), place, more

    async def holds(self, ref: JobRef, element: int | None, sizes: Sequence[int]) -> bool:
        """Say whether standard output and error have at least these sizes."""
        paths, _ = await self._paths(ref, element)
        if ref.get("out") == "/dev/null":
            sizes = sizes[1:]
        for path, size in zip(paths, sizes, strict=False):
            if size and not await self._host.read(path, size - 1, 1):
                return False
        return True

    async def is_empty(self, ref: JobRef, element: int | None) -> bool:
        paths, _ = await self._paths(ref, element)
        return bool(paths) and await self._host.read(paths[0], 0, 1) == b""

    async def tail(self, ref: JobRef, element: int | None, size: int) -> bytes:
        paths, shared = await self._paths(ref, element)
        tails = [
            await self._host.tail(path, part) or b"" for path, part in zip(paths, (size, _ERROR_TAIL), strict=False)
        ]
        data = b"".join(tail if tail[-1:] in b"\n" else tail + b"\n" for tail in tails)[-size:]
        if shared:
            # Nobody can tell whose result is in a file that all the elements write to.
            return b"".join(line for line in data.splitlines(keepends=True) if MARK.encode() not in line)
        return data
