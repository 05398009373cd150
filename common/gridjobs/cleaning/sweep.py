"""A cleaning: first the plan, which the user sees, and then the removal of as much of it as is still unused.

A submit writes its note and then looks at the files. We set the files aside and then look at the notes, so one of us
sees the other.
"""

from __future__ import annotations

import posixpath
from collections import defaultdict
from dataclasses import dataclass
from datetime import timedelta

from gridjobs.cleaning import survey
from gridjobs.cleaning.places import Item, Kind, Places
from gridjobs.cleaning.survey import Survey
from gridjobs.client.session import Session
from gridjobs.concurrency import finish
from gridjobs.model.errors import Rejected
from gridjobs.transport.hosts.base import partial_name

# What a new job may come to need.
_SHARED = (Kind.FOLDER, Kind.CODE, Kind.ENVIRONMENT, Kind.PACKAGE)
_FILES = (Kind.LOG, Kind.ENTRY, Kind.OUTPUT)


@dataclass(frozen=True)
class Plan:
    """`sizes` has what would go, with the bytes that each takes on the disk. For the others see `Survey`."""

    places: Places
    since: float
    sizes: dict[Item, int]
    elsewhere: int
    linked: list[str]


async def plan(session: Session, age: timedelta) -> Plan:
    """Look, and change nothing."""
    places = await Places.of(session)
    found = await survey.take(places, since := places.now - age.total_seconds())
    items = sorted(found.items, key=lambda item: (list(Kind).index(item.kind), item.path))
    sizes = await places.disk.sizes([item.path for item in items])
    return Plan(places, since, {item: sizes.get(item.path, 0) for item in items}, found.elsewhere, found.linked)


async def carry_out(shown: Plan) -> list[Item]:
    """Return what was removed. The user may have taken long to agree, so all is looked at again."""
    disk, found = shown.places.disk, await survey.take(shown.places, shown.since)
    still = set(found.items)
    items = [item for item in shown.sizes if item in still]
    spared, asides, troubles = await finish(_set_aside(shown, found, items))
    items = [item for item in items if item not in spared]
    notes = {item for item in items if item.path in found.notes}
    rest = [item.path for item in items if item.kind not in (*_SHARED, *_FILES) and item not in notes]
    troubles += await disk.remove([*asides, *rest])
    troubles += await disk.remove_files([item.path for item in items if item.kind in _FILES], shown.since)
    # Last, as a folder that is left without its note is no longer known to be ours.
    troubles = troubles or await disk.remove_files([item.path for item in notes], shown.since)
    if troubles:
        more = f" (and {len(troubles) - 1:,} more)" if troubles[1:] else ""
        raise Rejected(f"Not all could be removed on {disk.host.name}: {troubles[0]}{more}")
    return items


async def _needed_now(shown: Plan, found: Survey, items: list[Item]) -> set[Item]:
    places = shown.places
    notes = survey.notes_in(await places.disk.listing(places.uses, shown.since), places)
    return survey.needed_by(notes.values(), items, found.built)


async def _set_aside(shown: Plan, found: Survey, items: list[Item]) -> tuple[set[Item], list[str], list[str]]:
    """Return what a new job has come to need, the folders that hold the rest, and what went wrong."""
    disk, troubles = shown.places.disk, list[str]()
    spared, by_folder = await _needed_now(shown, found, items), defaultdict[str, list[Item]](list)
    for item in items:
        if item.kind in _SHARED and item not in spared:
            by_folder[posixpath.dirname(item.path)].append(item)
    asides = {partial_name(group[0].path): group for group in by_folder.values()}
    # If anything fails, all goes back.
    wanted = set(items)
    try:
        for aside, group in asides.items():
            troubles += await disk.move([item.path for item in group], aside)
        wanted = await _needed_now(shown, found, items)
    finally:
        for aside, group in asides.items():
            if failed := await disk.put_back([item.path for item in group if item in wanted], aside):
                raise Rejected(f"What a new job needs cannot be put back from {aside}: {failed[0]}")
    return spared | wanted, list(asides), troubles
