"""What this process knows about one flow run: its records, and which call each belongs to.

Task runs have no identity that outlives a retry, so a job is known by what it is, and by how many of its like the
flow has asked for before it. All of this lives on the core's shared event loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import weakref
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from uuid import UUID, uuid4

import httpx

from gridjobs.model.identity import digest
from prefect_grid.caller import Caller, Tries, retries
from prefect_grid.interrupts import Lookout
from prefect_grid.records import TASK, Document
from prefect_grid.server import Server

_scopes: dict[UUID, Scope] = {}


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
        self.lookout = Lookout()
        # Whether Ctrl-C has stopped a call in this pass through the flow.
        self.interrupted = False
        self._announced = False
        self._flow_run_id = caller.flow_run_ids[0] if caller.flow_run_ids else None
        self._root = weakref.ref(caller.root or self)
        self._loaded = False
        self._pass = (caller.run_count, caller.pass_id)
        self._claims: dict[str, list[Tries]] = {}
        self._holds: dict[str, Hold] = {}
        self._turn = asyncio.Lock()

    @staticmethod
    def of(caller: Caller) -> Scope:
        for run_id, scope in list(_scopes.items()):
            if run_id != caller.root_id and scope._root() is None and not scope._holds:
                del _scopes[run_id]
        if caller.root_id is None:
            return Scope(caller)
        if caller.root_id not in _scopes:
            _scopes[caller.root_id] = Scope(caller)
        return _scopes[caller.root_id]

    def is_claimed(self, slot: str) -> bool:
        """Return whether a call in this pass through the flow has asked for a slot's job."""
        what, _, number = slot.rpartition("-")
        return int(number) < len(self._claims.get(what, ()))

    def announce_ctrl_c(self, caller: Caller) -> None:
        if not self._announced:
            self._announced = True
            caller.logger.warning(
                "Ctrl-C: cancelling the jobs of this run's tasks. Another press may leave them running"
            )

    async def until_idle(self) -> None:
        for hold in list(self._holds.values()):
            await hold.released.wait()

    async def refresh(self, caller: Caller) -> None:
        """Have the documents as they are, for the caller's pass through the flow."""
        async with self._turn:
            await self._refresh(caller)

    async def _refresh(self, caller: Caller) -> None:
        self._root = weakref.ref(caller.root or self)
        if caller.pass_id != self._pass[1] and caller.run_count >= self._pass[0]:
            # When one of several awaited tasks fails the flow, the others live on into its retry.
            await self._replace(list(self._holds.values()))
            self._pass, self._claims, self._loaded = (caller.run_count, caller.pass_id), {}, False
            self.interrupted = self._announced = False
        if self._flow_run_id and (caller.distributed or not self._loaded):
            held = {slot: hold.document for slot, hold in self._holds.items()}
            self.documents = await Document.all_of(self.server, self._flow_run_id, TASK) | held
            self._loaded = True

    @staticmethod
    async def _replace(holds: list[Hold]) -> None:
        for hold in holds:
            hold.replaced.set()
        for hold in holds:
            await hold.released.wait()

    @contextlib.asynccontextmanager
    async def holding(self, caller: Caller, what: str) -> AsyncIterator[Hold]:
        """Give the caller the first document for `what` that no other call in this pass has, or has had."""
        async with self._turn:
            await self._refresh(caller)
            if caller.pass_id != self._pass[1]:
                raise asyncio.CancelledError("a later try of the flow has taken over")
            slot = f"{what}-{await self._claim(caller, what)}"
            await self._replace([self._holds[slot]] if slot in self._holds else [])
            if slot not in self.documents:
                self.documents[slot] = Document.new(self.server, self._flow_run_id, TASK, slot)
            hold = self._holds[slot] = Hold(self.documents[slot])
        try:
            yield hold
        finally:
            del self._holds[slot]
            hold.released.set()

    async def _claim(self, caller: Caller, what: str) -> int:
        claims = self._claims.setdefault(what, [])
        for number in itertools.count():
            if number == len(claims):
                holder = await self._claim_on_server(caller, f"{what}-{number}") if caller.distributed else None
                claims.append(caller.tries if holder is None else holder)
                if holder is None:
                    break
            if retries(caller.tries, claims[number]):
                claims[number] = caller.tries
                break
        return number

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
