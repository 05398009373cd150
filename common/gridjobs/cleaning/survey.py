"""Decides what can go. A thing goes only if it is proved ours, has not changed within the age, and nothing needs it.

A task needs what its note names for as long as the note, its job or its folder shows any life within the age.
"""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from gridjobs.cleaning import jobs, logs
from gridjobs.cleaning.disk import Listing
from gridjobs.cleaning.places import SHA256, TOKEN, Item, Kind, Places, name_on
from gridjobs.client import use_notes
from gridjobs.client.use_notes import Use
from gridjobs.families.batch import marks
from gridjobs.families.batch.notes import folder_name
from gridjobs.history import cache
from gridjobs.launch.seal import KEPT_DAYS
from gridjobs.shipping import store
from gridjobs.shipping.on_node.call import FOLDER as VALUES

# For how long a job that was noted and has not been seen yet may still be on its way, however short the age.
_ON_ITS_WAY = 3600


@dataclass(frozen=True)
class Survey:
    """`notes` are among the `items`. `built` are the environments in the store.

    `elsewhere` counts the old jobs whose files stay because another connection has sent them.
    """

    items: list[Item]
    notes: frozenset[str]
    built: frozenset[str]
    elsewhere: int
    linked: list[str]


def notes_in(listing: Listing, places: Places) -> dict[str, Use]:
    places.check_links(listing.linked)
    paths = (path for shelf in places.uses for path in listing.paths[shelf])
    return {path: use for path in paths if (use := use_notes.parse(posixpath.basename(path)))}


def needed_by(uses: Iterable[Use], items: Iterable[Item], built: frozenset[str]) -> set[Item]:
    """Packages are needed only until their environment is built."""
    uses = list(uses)
    names = {name for use in uses for name in (use.token, use.folder, use.code, use.environment) if name}
    is_building = any(use.environment and use.environment not in built for use in uses)
    return {item for item in items if item.name in names or (item.kind is Kind.PACKAGE and is_building)}


def _queues_here(places: Places, uses: Iterable[Use], known: set[str]) -> set[str]:
    """Another address leads to this cluster too, if a job that was sent only by it is listed here."""
    queues = defaultdict[str, set[str]](set)
    for use in (use for use in uses if use.token in known):
        queues[use.token].add(use.queue)
    return {places.queue_mark}.union(*(marks for marks in queues.values() if len(marks) == 1))


def _items_in(listing: Listing, places: Places, notes: Iterable[Use]) -> list[Item]:
    noted = {use.folder for use in notes}
    return [
        Item(rack.kind, path, name)
        for rack in places.racks
        for path in listing.paths[rack.shelf]
        if (name := name_on(rack, path)) and (name in noted or not rack.needs_note)
    ]


async def _add_marked(listed: jobs.Jobs, places: Places, listing: Listing, since: float) -> None:
    """A job that has left a mark of late is active too. One that was killed may not be in the history yet."""
    fresh = await places.disk.touched(listing.paths[places.marks], since)
    ids = {mark.job_id for path in fresh if (mark := marks.parse(posixpath.basename(path)))}
    claimants = (path.split("/")[-2:] for path in listing.paths[places.claimants])
    listed.active.update(token for token, name in claimants if name.rpartition(".")[0] in ids)
    listed.places.update(folder_name(places.disk.session.backend.settings.backend_name, job_id) for job_id in ids)


async def _in_the_cache(places: Places, entries: list[str]) -> set[str]:
    """Return the names of the kept outputs, and of the task folders with large values, that these entries need."""
    found = await places.disk.matches(places.in_store(cache.ENTRIES), entries, f"{TOKEN}/{VALUES}|{SHA256}")
    return {match.partition("/")[0] for _, match in found}


async def take(places: Places, since: float) -> Survey:
    disk, racks = places.disk, places.racks
    listed = await jobs.look_up(disk.session, since)
    shelves = [*(rack.shelf for rack in racks), places.log_lists, places.loose_files, places.marks, places.claimants]
    listing = await disk.listing(list(dict.fromkeys([*shelves, *places.claims, *places.uses])))
    notes = notes_in(listing, places)
    await _add_marked(listed, places, listing, since)
    log_uses, log_lists = await logs.find(places, listing)
    items = [*_items_in(listing, places, notes.values()), *log_uses]
    built = frozenset(item.name for item in items if item.path == places.in_store(store.environment_name(item.name)))
    uses = [*notes.values(), *log_uses.values()]

    seen = listed.known | {path.split("/")[-2] for shelf in places.claims for path in listing.paths[shelf]}
    unseen = [path for path, use in notes.items() if use.token and use.token not in seen]
    noted = await disk.touched(notes, since) | await disk.touched(unseen, places.now - _ON_ITS_WAY)
    alive = {notes[path] for path in noted} | {use for use in uses if use.token in listed.active}
    kept = needed_by(alive, items, built)
    kept |= {item for item in items if item.name in listed.active or item.name in listed.places}

    # Only now, so that the trees of what is known to be in use are not gone through.
    changed = await disk.touched([item.path for item in items if item not in kept], since)
    kept |= {item for item in items if item.path in changed}
    cached = await _in_the_cache(places, [item.path for item in kept if item.kind is Kind.ENTRY])
    kept |= {item for item in items if item.kind in (Kind.FOLDER, Kind.OUTPUT) and item.name in cached}
    lively = {item.name for item in kept if item.kind in (Kind.FOLDER, Kind.LOG, Kind.RECORD)}
    alive |= {use for use in uses if use.folder in lively or use.token in lively}

    here = _queues_here(places, uses, listed.known)
    foreign = {use for use in uses if use.token and (use.queue not in here or use.base != places.base_mark)}
    kept |= needed_by(alive | foreign, items, built)

    going = {item.path for item in items} - {item.path for item in kept}
    items += [Item(Kind.RECORD, path) for path, paths in log_lists.items() if paths <= going]
    # A key whose job has lost its folder still gives that job's result, for as long as it would anyway.
    records = [item.path for item in items if item.kind is Kind.RECORD and item not in kept]
    young = await disk.touched(records, min(since, places.now - KEPT_DAYS * 86400))
    staying = young | {item.path for item in kept}
    spent = {path: use for path, use in notes.items() if use not in alive and use not in foreign}
    # A log in a folder that goes is not listed by itself.
    unused = {i.path: i for i in items if i.path not in staying and posixpath.dirname(i.path) not in going}
    return Survey(
        items=[*unused.values(), *(Item(Kind.RECORD, path, use.folder) for path, use in spent.items())],
        notes=frozenset(spent),
        built=built,
        elsewhere=len({use.token for use in foreign - alive}),
        linked=sorted(set(listing.linked)),
    )
