"""What this process knows about one flow run: its records, and which call each belongs to.

Task runs have no identity that outlives a retry, so a job is known by what it is, and by how many of its like the
flow has asked for before it. All of this lives on the core's shared event loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import json
import weakref
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID, uuid4

import httpx

from gridjobs.engine import digest
from prefect_grid.runtime.caller import Caller, Tries, retries
from prefect_grid.runtime.interrupts import Lookout
from prefect_grid.runtime.matching import Owners, Wish
from prefect_grid.server.api import Server
from prefect_grid.server.records import TASK, Document

_scopes: dict[UUID, Scope] = {}
_STARTING_AT_ONCE = 4
_LONGEST_TURN_SECONDS = 3


@dataclass
class Hold:
    """A call's right to drive a document. It must let go once a later try sets `replaced`."""

    document: Document
    replaced: asyncio.Event = field(default_factory=asyncio.Event)
    released: asyncio.Event = field(default_factory=asyncio.Event)


class Scope:
    def __init__(self, caller: Caller) -> None:
        self.server = Server()
        self.documents: dict[str, Document] = {}
        # Of the run's jobs, so that a task which only waits for one masks them too.
        self.secrets: set[str] = set()
        self.owners = Owners(self.server)
        self.lookout = Lookout()
        # Whether Ctrl-C has stopped a call in this pass through the flow.
        self.interrupted = False
        self._announced = False
        self._flow_run_id = caller.flow_run_ids[0] if caller.flow_run_ids else None
        self.root = weakref.ref(caller.root or self)
        self._loaded = False
        self._pass = (caller.run_count, caller.pass_id)
        self._claims: dict[str, Tries] = {}
        self._named: dict[str, list[Document]] = {}
        self._seats: dict[str, list[tuple[Document, int]]] = {}
        # This pass's packs: by their slots, and those that still take calls by the kind of those.
        self.packs: dict[object, Any] = {}
        self.holds: dict[str, Hold] = {}
        self._turn = asyncio.Lock()
        self._starting = asyncio.Semaphore(_STARTING_AT_ONCE)

    @staticmethod
    def of(caller: Caller) -> Scope:
        for run_id, scope in list(_scopes.items()):
            if run_id != caller.root_id and scope.root() is None and not scope.holds:
                del _scopes[run_id]
        if caller.root_id is None:
            return Scope(caller)
        if caller.root_id not in _scopes:
            _scopes[caller.root_id] = Scope(caller)
        return _scopes[caller.root_id]

    def is_claimed(self, slot: str) -> bool:
        """Return whether a call in this pass through the flow has asked for a slot's job."""
        return slot in self._claims

    def announce_ctrl_c(self, caller: Caller) -> None:
        if not self._announced:
            self._announced = True
            caller.logger.warning(
                "Ctrl-C: cancelling the jobs of this run's tasks. Another press may leave them running"
            )

    @contextlib.asynccontextmanager
    async def starting(self) -> AsyncIterator[None]:
        """Let a map's tasks submit a few at a time. All at once, each would wait at every step for all the others.

        One that is slow, as with large inputs, goes on without holding up the rest.
        """
        await self._starting.acquire()
        release = functools.cache(self._starting.release)
        timer = asyncio.get_running_loop().call_later(_LONGEST_TURN_SECONDS, release)
        try:
            yield
        finally:
            timer.cancel()
            release()

    async def until_idle(self) -> None:
        for hold in list(self.holds.values()):
            await hold.released.wait()

    async def refresh(self, caller: Caller) -> None:
        """Have the documents as they are, for the caller's pass through the flow."""
        async with self._turn:
            await self._refresh(caller)

    async def _refresh(self, caller: Caller) -> None:
        self.root = weakref.ref(caller.root or self)
        if caller.pass_id != self._pass[1] and caller.run_count >= self._pass[0]:
            # When one of several awaited tasks fails the flow, the others live on into its retry.
            await self._replace(list(self.holds.values()))
            self._pass, self._claims, self._loaded = (caller.run_count, caller.pass_id), {}, False
            self.interrupted = self._announced = False
            self.packs = {}
        if self._flow_run_id and (caller.distributed or not self._loaded):
            held = {slot: hold.document for slot, hold in self.holds.items()}
            found = await Document.all_of(self.server, self._flow_run_id, TASK) | held
            self.documents, self._named, self._seats = {}, {}, {}
            for slot in sorted(found, key=lambda slot: int(slot.rpartition("-")[2])):
                self._add(found[slot])
            self._loaded = True

    @staticmethod
    async def _replace(holds: list[Hold]) -> None:
        for hold in holds:
            hold.replaced.set()
        for hold in holds:
            await hold.released.wait()

    @contextlib.asynccontextmanager
    async def holding(self, caller: Caller, wish: Wish) -> AsyncIterator[Hold]:
        """Give the caller the first document that fits, and that no other call in this pass has, or has had."""
        async with self._turn:
            await self._refresh_in_time(caller)
            document = self.documents[wish.slot] if wish.slot else await self._claim(caller, wish)
            slot = document.contents.slot
            await self._replace([self.holds[slot]] if slot in self.holds else [])
            wish.sign(document)
            hold = self.holds[slot] = Hold(document)
        try:
            yield hold
        finally:
            del self.holds[slot]
            hold.released.set()

    async def _refresh_in_time(self, caller: Caller) -> None:
        await self._refresh(caller)
        if caller.pass_id != self._pass[1]:
            raise asyncio.CancelledError("a later try of the flow has taken over")

    async def take_seat(self, caller: Caller, wish: Wish) -> tuple[Document, int] | None:
        """Give the caller the first place in an earlier pack that fits, and that no other call in this pass has had."""
        async with self._turn:
            await self._refresh_in_time(caller)
            for document, index in wish.seats(self._seats.get(wish.name, ())):
                if document.contents.record and await self._take(caller, f"{document.contents.slot}-{index}"):
                    return document, index
        return None

    async def seat(self, document: Document, members: Sequence[tuple[Caller, Wish]]) -> None:
        """Note who is in a new pack, before its record is first saved."""
        async with self._turn:
            for index, (caller, wish) in enumerate(members):
                await self._take(caller, f"{document.contents.slot}-{index}")
                document.contents.members.append((wish.name, wish.variant, wish.owner))
                self._seats.setdefault(wish.name, []).append((document, index))

    def _add(self, document: Document) -> None:
        contents = document.contents
        self.documents[contents.slot] = document
        for name in filter(None, (contents.slot.rpartition("-")[0], contents.known_as)):
            self._named.setdefault(name, []).append(document)
        for index, (name, _, _) in enumerate(contents.members):
            self._seats.setdefault(name, []).append((document, index))

    async def _claim(self, caller: Caller, wish: Wish) -> Document:
        names = filter(None, (wish.former_name, wish.name))
        alike = list(dict.fromkeys(document for name in names for document in self._named.get(name, ())))
        free = [document for document in alike if self._is_free(caller, document.contents.slot)]
        while fitting := wish.fitting(alike, free):
            if await self._take(caller, fitting[0].contents.slot):
                return fitting[0]
            free.remove(fitting[0])
        for number in itertools.count():
            slot = f"{wish.name}-{number}"
            if slot not in self.documents and await self._take(caller, slot):
                break
        self._add(Document.new(self.server, self._flow_run_id, TASK, slot))
        return self.documents[slot]

    def _is_free(self, caller: Caller, slot: str) -> bool:
        return slot not in self._claims or retries(caller.tries, self._claims[slot])

    async def _take(self, caller: Caller, slot: str) -> bool:
        if caller.distributed and slot not in self._claims:
            holder = await self._claim_on_server(caller, slot)
            if holder is not None:
                self._claims[slot] = holder
        if taken := self._is_free(caller, slot):
            self._claims[slot] = caller.tries
        return taken

    async def _claim_on_server(self, caller: Caller, slot: str) -> Tries | None:
        """Return who was first, if not we. A flow run's inputs are the one thing that Prefect keeps unique."""
        run_id, key = caller.flow_run_ids[0], f"gridjobs-{digest(caller.pass_id, 8)}-{slot}"
        claim = json.dumps({"tries": caller.tries, "call": uuid4().hex})
        try:
            await self.server.call(lambda client: client.create_flow_run_input(run_id, key, claim))
        except httpx.HTTPStatusError as error:
            if error.response.status_code != 409:
                raise
            first = await self.server.call(lambda client: client.read_flow_run_input(run_id, key))
            # After a lost reply, the claim that is in the way is our own.
            return None if first == claim else dict(json.loads(first)["tries"])
        return None
