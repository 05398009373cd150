"""Where a connection's things are, and by which names they are known. Whatever has another name is left alone."""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from gridjobs.cleaning.disk import Disk, Shelf
from gridjobs.client import use_notes
from gridjobs.client.session import Session
from gridjobs.families.batch import logs, marks, notes, seals
from gridjobs.history import cache
from gridjobs.launch import project, seal
from gridjobs.model.errors import Rejected, Unsupported
from gridjobs.shipping import store

TOKEN = "g1[a-z2-7]{14}"
SHA256 = "[0-9a-f]{64}"
_DIGEST = "[a-z2-7]{20,}"
_DRAFT = r"\.gridjobs-[0-9a-f]{16}\.part"


class Kind(StrEnum):
    FOLDER = "task folder"
    LOG = "log"
    CODE = "snapshot"
    ENVIRONMENT = "environment"
    PACKAGE = "package"
    ENTRY = "cache entry"
    OUTPUT = "kept output"
    DRAFT = "unfinished copy"
    RECORD = "record"


class Item(NamedTuple):
    """`name` is what a note calls it by."""

    kind: Kind
    path: str
    name: str = ""


class Rack(NamedTuple):
    """A shelf of one kind of thing. The first group of `name` is what others call it by.

    `needs_note`: the user has things there too, so a name is no proof.
    """

    kind: Kind
    shelf: Shelf
    name: str
    needs_note: bool = False


@dataclass(frozen=True)
class Places:
    """`base` and `store` have no link in them. `now` is the cluster's time."""

    disk: Disk
    now: int
    base: str
    store: str
    queue_mark: str
    base_mark: str

    @classmethod
    async def of(cls, session: Session) -> Places:
        """Nothing is made. The folders that the settings name may be links, as /scratch often is."""
        settings = session.backend.settings
        if (place := await session.call(session.backend.base_folder)) is None:
            has_setting = "files" in type(settings).model_fields
            raise Unsupported(
                f"There is nothing to clean from here, as the files of {settings.url} are out of reach"
                + ("; the setting files says how to reach them as the jobs' own user" if has_setting else "")
            )
        host, disk = place[0], Disk(session, place[0])

        async def real(folder: str) -> str:
            return await host.real(folder) or await host.absolute(folder)

        now, user = await disk.clock_and_user()
        base, named = await session.call(lambda: real(place[1])), settings.store
        kept = await session.call(lambda: real(named)) if named else posixpath.join(base, store.DEFAULT + user)
        return cls(disk, now, base, kept, settings.queue_mark(), use_notes.base_mark(place[1]))

    def _in_base(self, name: str) -> str:
        return posixpath.join(self.base, ".gridjobs", name)

    def in_store(self, name: str) -> str:
        return posixpath.join(self.store, name)

    @property
    def uses(self) -> list[Shelf]:
        folders = posixpath.join(self.base, use_notes.IN_BASE), self.in_store(use_notes.IN_STORE)
        return [Shelf(folder, "f") for folder in folders]

    @property
    def log_lists(self) -> Shelf:
        return Shelf(self._in_base(logs.FOLDER), "f")

    @property
    def claims(self) -> list[Shelf]:
        return [Shelf(self._in_base(seals.FOLDER), kind, 2, seal.CLAIM) for kind in "lf"]

    @property
    def claimants(self) -> Shelf:
        """The files that claims lead to, which are named after their jobs."""
        return Shelf(self._in_base(seals.FOLDER), "f", 2, "*.[0-9][0-9]*[0-9]")

    @property
    def marks(self) -> Shelf:
        return Shelf(self._in_base(marks.FOLDER), "f")

    @property
    def loose_files(self) -> Shelf:
        return Shelf(self.base, "f")

    @property
    def key_folders(self) -> Rack:
        return Rack(Kind.RECORD, Shelf(self._in_base(seals.FOLDER), "d"), rf"({TOKEN})(?:\.[a-z2-7]{{8}})?")

    @property
    def racks(self) -> list[Rack]:
        def stored(name: str, kind: str, depth: int = 1) -> Shelf:
            return Shelf(self.in_store(name), kind, depth)

        own = [
            Rack(Kind.FOLDER, Shelf(self.base, "d"), f"({TOKEN})", needs_note=True),
            Rack(Kind.FOLDER, Shelf(posixpath.join(self.base, project.FOLDERS), "d"), f"({TOKEN})"),
            Rack(Kind.FOLDER, stored(store.CHORES, "d"), f"((?:probe|build)-{_DIGEST})"),
            Rack(Kind.CODE, stored(store.CODE, "f"), rf"({SHA256})\.tar\.gz"),
            Rack(Kind.ENVIRONMENT, stored(store.ENVIRONMENTS, "f"), rf"({_DIGEST})\.tar"),
            Rack(Kind.ENVIRONMENT, stored(store.UNPACKED, "d"), rf"({_DIGEST})\.\d+"),
            Rack(Kind.PACKAGE, stored(store.PACKAGES, "f"), r"([\w.+-]+-[a-z2-7]{16})\.tar\.gz"),
            Rack(Kind.ENTRY, stored(cache.ENTRIES, "f", 2), f"({SHA256})"),
            Rack(Kind.OUTPUT, stored(cache.FILES, "f", 2), f"({SHA256})"),
        ]
        # What a submit, a build or a cleaning left when it was killed.
        drafts = [
            *(Rack(Kind.DRAFT, rack.shelf._replace(type=kind), f"({_DRAFT})") for rack in own for kind in "df"),
            *(Rack(Kind.DRAFT, rack.shelf, rf"({TOKEN})\.\d+\.part", rack.needs_note) for rack in own[:2]),
            Rack(Kind.DRAFT, stored(store.ENVIRONMENTS, "f"), rf"({_DIGEST})\.tar\.[0-9a-f]{{8}}\.part"),
            Rack(Kind.DRAFT, stored(store.UNPACKED, "d"), r"(tmp\w{8})\.part"),
        ]
        job_notes = Rack(Kind.RECORD, Shelf(self._in_base(notes.FOLDER), "d"), r"([a-z_]+\.\d+)")
        return [*own, *drafts, self.key_folders, job_notes]

    def check_links(self, linked: list[str]) -> None:
        """Without the notes, nobody can tell what is in use."""
        for shelf in (shelf for shelf in self.uses if shelf.folder in linked):
            raise Rejected(f"Nothing was removed: {shelf.folder} is reached through a symbolic link")


def name_on(rack: Rack, path: str) -> str | None:
    found = re.fullmatch(rack.name, posixpath.basename(path), re.ASCII)
    return found[1] if found else None
