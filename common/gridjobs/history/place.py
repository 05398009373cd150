"""Where a cluster's past runs are remembered."""

from __future__ import annotations

import asyncio
from weakref import WeakKeyDictionary

from gridjobs.client.session import Session
from gridjobs.model.errors import Unsupported
from gridjobs.shipping.store import Store
from gridjobs.transport.hosts import LocalHost

_opened: WeakKeyDictionary[Session, tuple[asyncio.Lock, list[Store]]] = WeakKeyDictionary()


async def store_of(session: Session, option: str) -> Store:
    """Return the cluster's store or, where its files are out of reach, the folder of this machine that is named so."""
    turn, known = _opened.setdefault(session, (asyncio.Lock(), []))
    async with turn:
        if not known:
            settings = session.backend.settings
            place = await session.backend.base_folder()
            if place is None and (not settings.store or "://" in settings.store):
                raise Unsupported(
                    f"{option} keeps what it learns in the store, and the files of {settings.url} are out of reach; "
                    "give a folder of this machine as the setting store"
                )
            known.append(await Store.open(*place or (LocalHost(), ""), settings.store))
    return known[0]
