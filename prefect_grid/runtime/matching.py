"""Which of a flow run's records a call may have, among those that go by the same name.

That name leaves out what may change between tries, such as secrets and settings. Calls that differ only in those
come in any order on a retry, and a call whose task or subflow has a stored result does not come again at all.
"""

from __future__ import annotations

import asyncio
import functools
import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from uuid import UUID

from prefect.exceptions import ObjectNotFound

from gridjobs import JobSpec
from gridjobs.engine import as_first_released, digest, steady
from gridjobs.engine.running import ClusterClient, RunOptions, specs_by_cluster
from prefect_grid.runtime.caller import Caller
from prefect_grid.server.api import Server
from prefect_grid.server.records import Document

_ROUNDS = 100_000


@dataclass(frozen=True, kw_only=True)
class Wish:
    """What a call is looking for."""

    name: str
    # What the first release called the job. A function's line number and comments counted in that.
    former_name: str | None = None
    # A digest of all that makes the job what it is, and one of the tasks and subflows that may store its result.
    variant: str | None = None
    owner: str | None = None
    # Whether another variant is another call for certain.
    exact: bool = False
    # The one document that it wants, whoever has had that.
    slot: str | None = None

    @classmethod
    def for_slot(cls, slot: str) -> Wish:
        return cls(name=slot, slot=slot)

    def seats(self, alike: Collection[tuple[Document, int]]) -> list[tuple[Document, int]]:
        """Return the places in packs that may be this call's, by the rules of `fitting`."""
        members = [(document, index, *document.contents.members[index][1:]) for document, index in alike]
        is_one = len({variant for _, _, variant, _ in members}) == 1
        return [
            (document, index)
            for document, index, variant, owner in members
            if (is_one or variant == self.variant) and (owner == self.owner or document.is_open)
        ]

    def fitting(self, alike: Collection[Document], free: Collection[Document]) -> list[Document]:
        """Return those of the `free` documents that the call may take. `alike` are all that have its name."""
        # With one variant, a difference is a change since the last try. With more, it is another call.
        if self.exact or len({each.contents.variant for each in alike} - {None}) > 1:
            free = [each for each in free if each.contents.variant in (None, self.variant)]
        own = [each for each in free if each.contents.owner == self.owner]
        # Nobody has a stored result yet from a job that was still being waited for.
        return own or [each for each in free if each.contents.owner is None or (each.contents.awaited and each.is_open)]

    def sign(self, document: Document) -> None:
        contents = document.contents
        contents.variant, contents.owner = contents.variant or self.variant, self.owner
        if not contents.slot.startswith(self.name):
            contents.known_as = self.name


def slot_for(spec: JobSpec, names: list[str], options: RunOptions, detach: bool) -> str:
    """Return what a job is known by within its flow run. Records outlive releases, so this may not change."""
    specs = {name: each.to_dict() for name, each in specs_by_cluster(spec, names, options.per_cluster).items()}
    return digest(json.dumps([options.key or specs, options.replicas, detach], sort_keys=True), 20)


async def wish_for(
    caller: Caller, spec: JobSpec, clusters: Mapping[str, ClusterClient], options: RunOptions, detach: bool, owner: str
) -> Wish:
    names = list(clusters)
    specs = specs_by_cluster(spec, names, options.per_cluster)
    return Wish(
        name=slot_for(steady(spec), names, options, detach),
        former_name=slot_for(as_first_released(spec) or steady(spec), names, options, detach),
        variant=await _variant_of(caller, specs, clusters),
        owner=owner,
        exact=bool(options.key and caller.map_id),
    )


class Owners:
    """A subflow is known by its name and by how many of it came before, which outlast a change of its code."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._places: dict[UUID, str] = {}
        self._turn = asyncio.Lock()

    async def of(self, caller: Caller) -> str:
        names = [*caller.stored_tasks, *[(name, await self._place(run_id)) for name, run_id in caller.subflows]]
        return digest(json.dumps(names), 12) if names else ""

    async def _place(self, task_run_id: UUID) -> str:
        async with self._turn:
            if task_run_id not in self._places:
                try:
                    key = (await self._server.call(lambda client: client.read_task_run(task_run_id))).dynamic_key
                except ObjectNotFound:
                    key = ""
                # In another process than its parent's, a subflow gets a random key.
                self._places[task_run_id] = key if key.isdigit() else ""
            return self._places[task_run_id]


@functools.lru_cache(maxsize=1024)
def _slow_digest(secrets: str, salt: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", secrets.encode(errors="replace"), salt.encode(), _ROUNDS).hex()


async def _variant_of(caller: Caller, specs: Mapping[str, JobSpec], clusters: Mapping[str, ClusterClient]) -> str:
    settings = {name: cluster.settings for name, cluster in clusters.items()}
    plain = [
        {name: steady(spec).to_dict() for name, spec in specs.items()},
        {name: each.model_dump(mode="json", exclude_defaults=True) for name, each in settings.items()},
    ]
    secrets = sorted(
        {(key, value.get_secret_value()) for each in specs.values() for key, value in each.secrets.items()}
    )
    # The digest is stored, so it must be no quick way to try out guesses.
    hidden = await asyncio.to_thread(_slow_digest, json.dumps(secrets), str(caller.root_id)) if secrets else ""
    return digest(json.dumps([plain, hidden], sort_keys=True), 12)
