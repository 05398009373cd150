"""A job's output files: where they are, and reading them by offset."""

from __future__ import annotations

import posixpath
import re
import zlib
from collections.abc import Sequence

from gridjobs.backend import Chunk
from gridjobs.backends.slurm import patterns
from gridjobs.backends.slurm.records import Record, expand_hosts
from gridjobs.backends.slurm.tracker import Tracker, native_index
from gridjobs.launch.result import MARK
from gridjobs.model.handle import JobRef
from gridjobs.transport.hosts import Host
from gridjobs.transport.hosts.base import CHUNK

# A requeued job writes its file anew, so a cursor holds a checksum of the bytes just before its offset.
_OVERLAP = 64
_ERROR_TAIL = 8 * 1024
_START = "0:0"
_ANY_HOST = "\0"


def path_in(ref: JobRef, path: str) -> str:
    return path if path.startswith("~") else posixpath.join(ref.get("dir"), path)


def _own_patterns(ref: JobRef, *, array: bool) -> list[str]:
    named = (ref.get("out") or patterns.default(array=array), ref.get("err"))
    folder = patterns.literal(ref.get("dir"))
    return [path if path.startswith("~") else posixpath.join(folder, path) for path in named if path]


def _recorded_patterns(record: Record) -> list[str]:
    default = patterns.default(array=bool(record.array_id))
    # For an array with the default name, old releases show a plain job's.
    named = [default if re.search(r"(^|/)slurm-\d+\.out$|^$", record.stdout) else record.stdout]
    named += [record.stderr] if record.stderr not in ("", record.stdout) else []
    return [posixpath.join(patterns.literal(record.workdir), path) for path in named]


class Outputs:
    """Standard error follows standard output, line by line, where the job keeps them in two files."""

    def __init__(self, host: Host, tracker: Tracker) -> None:
        self._host = host
        self._tracker = tracker

    async def _paths(self, ref: JobRef, element: int | None) -> tuple[list[str], bool]:
        """Return the files, and whether all the elements of an array share them."""
        named = _own_patterns(ref, array=element is not None) if ref.get("dir") else []
        letters = set().union(*map(patterns.letters, named))
        record = Record(id=ref.id, state=())
        if not named or letters & set("uN" if element is None else "uNjJ"):
            if (found := await self._tracker.record(ref, element)) is None:
                return [], False
            record, named = found, named or _recorded_patterns(found)
        index = element if element is None or ref.get("index") == "mapped" else native_index(ref, element)
        values = {
            "job": record.id,
            "array": record.array_id or ref.id,
            "index": record.tasks[0] if index is None and record.tasks else index,
            "user": record.user,
            "node": _ANY_HOST,
            "name": record.name,
        }
        paths = [patterns.expand(pattern, **values) for pattern in named]  # type: ignore[arg-type]
        shared = element is not None and bool(ref.indices[1:]) and not patterns.letters(named[0]) & set("ajJ")
        if shared and element != ref.indices[0]:
            return [], True
        node = next(iter(expand_hosts(record.nodes)), "")
        return [await self._on_host(path, node) for path in paths if path != "/dev/null"], shared

    async def _on_host(self, path: str, node: str) -> str:
        """Fill in `%N`. It is the host's own name, which need not be the name that Slurm has for the node."""
        folder, name = posixpath.split(path)
        folder, likely = folder.replace(_ANY_HOST, node), name.replace(_ANY_HOST, node)
        if likely != name and await self._host.read(posixpath.join(folder, likely), 0, 1) is None:
            shape = re.compile(r"[\w-]+".join(map(re.escape, name.split(_ANY_HOST))))
            likely = min(filter(shape.fullmatch, await self._host.names(folder)), default=likely)
        return posixpath.join(folder, likely)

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
