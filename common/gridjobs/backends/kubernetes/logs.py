"""A pod's log from a cursor. The server can start only at a whole second, so the cursor names the last line read."""

from __future__ import annotations

import contextlib
import re
from collections.abc import AsyncIterator
from datetime import datetime, timedelta

from gridjobs.backend import Chunk
from gridjobs.backends.kubernetes.api import PODS, Api, Forbidden
from gridjobs.backends.kubernetes.marks import Object
from gridjobs.backends.kubernetes.status import container_of
from gridjobs.model.errors import JobNotFound, Rejected

_CHUNK = 2**20
_LAST_LINES = 2000
# What the node says of a log that it has lost has no time before it.
_STAMPED = re.compile(rb"(\d{4}-\d\d-\d\dT\S+) ")


async def after(lines: AsyncIterator[bytes], cursor: str, *, ended: bool) -> Chunk:
    """Return the text of the stamped lines that follow the cursor: a time, and how many lines had that time."""
    last, _, count = cursor.partition(" ")
    anchor, to_pass = last.encode(), int(count or 0)
    seen: dict[bytes, int] = {}
    taken: list[bytes] = []
    size, place = 0, cursor
    async for line in lines:
        if not (found := _STAMPED.match(line)) or not (ended or line.endswith(b"\n")):
            continue
        stamp = found[1]
        seen[stamp] = seen.get(stamp, 0) + 1
        if stamp == anchor and seen[stamp] <= to_pass:
            # Times need not rise. Lines with a later one that stand before this were read too.
            taken, size, place = [], 0, cursor
        elif stamp > anchor or seen.get(anchor, 0) >= to_pass:
            taken.append(line[found.end() :])
            size, place = size + len(line), f"{stamp.decode()} {seen[stamp]}"
            if size >= _CHUNK:
                return Chunk(b"".join(taken), place, more=True)
    return Chunk(b"".join(taken), place)


@contextlib.asynccontextmanager
async def _log(api: Api, pod: Object, **query: object) -> AsyncIterator[AsyncIterator[bytes]]:
    """A pod that is gone, or has not started, has none."""

    async def nothing() -> AsyncIterator[bytes]:
        for line in list[bytes]():
            yield line

    async with contextlib.AsyncExitStack() as stack:
        lines = nothing()
        try:
            if not pod["gone"] and container_of(pod).keys() & {"running", "terminated"}:
                path, container = f"{PODS}/{pod['metadata']['name']}/log", pod["spec"]["containers"][0]["name"]
                lines = await stack.enter_async_context(api.lines(path, container=container, **query))
        except Forbidden:
            raise
        except (JobNotFound, Rejected):
            pass
        yield lines


async def read(api: Api, pod: Object, cursor: str, *, ended: bool) -> Chunk:
    since = datetime.fromisoformat(cursor.partition(" ")[0]) - timedelta(seconds=1) if cursor else None
    async with _log(api, pod, timestamps="true", sinceTime=since and since.isoformat(timespec="seconds")) as lines:
        return await after(lines, cursor, ended=ended)


async def tail(api: Api, pod: Object, size: int) -> bytes:
    kept = bytearray()
    async with _log(api, pod, tailLines=_LAST_LINES) as lines:
        async for line in lines:
            kept += line
            del kept[:-size]
    return bytes(kept)
