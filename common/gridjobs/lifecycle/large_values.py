"""Reads the files in which functions have left values that are too large for a result."""

from __future__ import annotations

import asyncio
import functools
import hashlib
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gridjobs.client import closings
from gridjobs.client.inner import ClusterClient
from gridjobs.lifecycle.record import Record
from gridjobs.model import JobRef
from gridjobs.model.errors import Rejected
from gridjobs.shipping.on_node.call import FOLDER, MAX_BYTES


def _files_in(result: Any) -> list[dict[str, Any]]:
    if isinstance(result, list):
        return [entry for item in result for entry in _files_in(item)]
    entry = result.get("raised", result) if isinstance(result, dict) else None
    return [entry] if isinstance(entry, dict) and entry.keys() == {"file", "size", "sha256", "format"} else []


async def read_in(result: Any, record: Record, clusters: Mapping[str, ClusterClient]) -> Any:
    """Return a task's result with each file's `data`, or the `trouble` with it; None if it names no file."""
    if not _files_in(result):
        return None
    places = {
        entry["file"]: (clusters[job.cluster], None if job.cached else job.status.handle.refs[0])
        for job in record.current
        if job.status and job.status.handle.refs and job.cluster in clusters
        for entry in _files_in(job.status.result)
    }

    async def whole(item: Any) -> Any:
        if isinstance(item, list):
            return [await whole(each) for each in item]
        for entry in _files_in(item):
            try:
                read = entry | {"data": await _read(*places[entry["file"]], entry)}
            except (Rejected, KeyError) as error:
                read = entry | {"trouble": str(error)}
            return read if entry is item else item | {"raised": read}
        return item

    return await whole(result)


async def are_there(result: Any, cluster: ClusterClient) -> bool:
    """Say whether the files of a result from the cache are as their job left them."""
    try:
        for entry in _files_in(result):
            await _read(cluster, None, entry)
    except Rejected:
        return False
    return True


async def _read(cluster: ClusterClient, ref: JobRef | None, entry: Mapping[str, Any]) -> bytes:
    """Without `ref`, the job has ended long ago."""
    session, settings, path = cluster.session, cluster.settings, str(entry["file"])
    folder_of = functools.partial(session.backend.folder_of, ref) if ref else session.backend.base_folder
    place = await session.call(folder_of) if cluster.backend.capabilities.has_files else None
    if place is None:
        raise Rejected(f"it takes {entry['size']:,} bytes, and the limit is 65,536 where files cannot be reached")
    if not path.endswith(f"/{FOLDER}/{entry['sha256']}") or entry["size"] > MAX_BYTES:
        raise Rejected(f"{path} is no file of a value")

    async def fetch() -> bytes:
        with tempfile.TemporaryDirectory(prefix="gridjobs-value-") as folder:
            if not await place[0].read(path, entry["size"] - 1, 1):
                return b""
            await place[0].fetch(path, copy := Path(folder, "value"), 0o600)
            return await asyncio.to_thread(copy.read_bytes)

    deadline, tries = time.monotonic() + settings.lost_after * session.backend.output_lags * bool(ref), 0
    while True:
        data = await session.call(fetch, patience=5 * settings.retry_for)
        if (await asyncio.to_thread(hashlib.sha256, data)).hexdigest() == entry["sha256"]:
            return data
        if not await closings.pause_until(deadline, tries := tries + 1):
            raise Rejected(f"{path} is gone, or is not what the job left")
