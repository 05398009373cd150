"""Finds the logs that our jobs have left among the user's files. A name alone is no proof."""

from __future__ import annotations

import contextlib
import posixpath

from gridjobs.cleaning.disk import Listing
from gridjobs.cleaning.places import Item, Kind, Places
from gridjobs.client.use_notes import Use
from gridjobs.families.batch import logs
from gridjobs.model.errors import Rejected

# By how much a disk's clock may differ from the scheduler's.
_CLOCK_SLACK = 120


async def _by_history(places: Places, paths: set[str]) -> dict[Item, Use]:
    """An earlier release kept no lists. Its log has the name, the folder and the time of one of our jobs."""
    session, named = places.disk.session, {posixpath.basename(path): path for path in paths}
    with contextlib.suppress(Rejected):
        found = await session.call(lambda: session.backend.unlisted_logs(named))
        spans = {named[name]: (start - _CLOCK_SLACK, end + _CLOCK_SLACK) for name, (_, start, end) in found.items()}
        tokens = {path: found[posixpath.basename(path)][0] for path in await places.disk.written_between(spans)}
        return {Item(Kind.LOG, path, t): Use(t, places.queue_mark, places.base_mark) for path, t in tokens.items()}
    return {}


async def find(places: Places, listing: Listing) -> tuple[dict[Item, Use], dict[str, set[str]]]:
    """Return the logs that are still the files which our jobs wrote, and the paths of those on each list."""
    named = {path: logs.LIST_NAME.fullmatch(posixpath.basename(path)) for path in listing.paths[places.log_lists]}
    queues = {path: found[1] for path, found in named.items() if found}
    lines = await places.disk.matches(places.log_lists.folder, queues, ".+")
    listed = [(path, log) for path, line in lines if (log := logs.parse(line))]
    paths = {log.path for _, log in listed}
    inodes, lists = await places.disk.inodes(paths), {path: set[str]() for path in queues}
    found = await _by_history(places, set(listing.paths[places.loose_files]) - paths)
    for path, log in listed:
        if inodes.get(log.path) == log.inode:
            found[Item(Kind.LOG, log.path, log.token)] = Use(log.token, queues[path], places.base_mark)
            lists[path].add(log.path)
    return found, lists
