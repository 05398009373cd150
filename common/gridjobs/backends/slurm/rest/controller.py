"""The controller's jobs, at the least cost.

A job's full record is 8 kB and a call of its own, and the list of all records can be 100 MB. So one cheap call
gives the states of all jobs, and a record is fetched only when its state has changed.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gridjobs.backends.slurm.records import Record, is_over
from gridjobs.backends.slurm.rest import decode
from gridjobs.backends.slurm.rest.client import Client, NoSuchPath
from gridjobs.families.batch.records import for_ids
from gridjobs.model.errors import JobNotFound, Rejected
from gridjobs.transport.http.client import read_each

States = Mapping[str, tuple[str, ...]]
_FEW = 32
# Without the call for states, more jobs than this are polled by listing all.
FEW_WITHOUT_STATES = 4
# One record fetched alone takes about as long as this many in the list of all.
_LIST_ADVANTAGE = 10
_MOST_FILTERED = 400
_MOST_REMEMBERED = 100_000


async def decoded(items: Sequence[dict[str, Any]], read: Callable[[dict[str, Any]], Record]) -> list[Record]:
    if len(items) < 100:
        return [read(item) for item in items]
    return await asyncio.to_thread(lambda: [read(item) for item in items])


def is_owner(user: str | None, record: Record) -> bool:
    """A slurmrestd that cannot resolve user ids, as in a container, shows no owner."""
    return not user or record.user in (user, "", "nobody")


def _agree(records: Sequence[Record], states: States) -> bool:
    """Say whether the records still hold. A started task is listed under its array's id or, by version, its own."""
    for record in records:
        if not record.array_id:
            if states.get(record.id) != record.state:
                return False
            continue
        for task in record.tasks or ():
            state = states.get(f"{record.id}_{task}") or states.get(f"{record.array_id}_{task}")
            if state != record.state and not (state is None and record.is_over):
                return False
        if record.tasks is None:
            return False
    return True


class Controller:
    def __init__(self, client: Client, refresh_seconds: float) -> None:
        self._client = client
        self._refresh_seconds = refresh_seconds
        self._refreshed_at = time.monotonic()
        self._known: dict[str, Sequence[Record]] = {}
        self._owners: dict[str, Record | None] = {}
        self.has_states = True

    def remember(self, record: Record) -> None:
        """Note a job that we have just submitted, so that nobody need ask for its name."""
        self._owners[record.id] = record
        _trim(self._owners)

    def forget(self, job_id: str) -> None:
        """Fetch the job's record next time: a hold changes its reason, but not its state."""
        self._known.pop(job_id, None)

    async def everything(self) -> list[Record]:
        return await decoded((await self._client.slurm("GET", "/jobs", "list the jobs"))["jobs"], decode.job)

    async def _one(self, job_id: str) -> list[Record]:
        # LOCAL saves a question about federations, and so half the calls.
        queries = ("?flags=LOCAL", "") if await self._client.version() >= 40 else ("",)
        records: list[Record] = []
        with contextlib.suppress(JobNotFound):
            for query in queries:
                reply = await self._client.slurm("GET", f"/job/{job_id}{query}", f"show job {job_id}")
                records = await decoded(reply["jobs"], decode.job)
                if not any("REVOKED" in record.state for record in records):
                    break
        return records

    async def _fetch(self, ids: Collection[str], *, singly: bool) -> dict[str, list[Record]]:
        if not singly:
            return for_ids(await self.everything(), ids)
        return for_ids(await self._each(ids), ids)

    async def _each(self, ids: Collection[str]) -> list[Record]:
        return list(itertools.chain.from_iterable(await read_each(self._one, ids, limit=4)))

    async def _states(self, ids: Collection[str] = ()) -> States | None:
        self.has_states = self.has_states and await self._client.version() >= 40
        if not self.has_states:
            return None
        query = "&".join(f"job_id={job_id}" for job_id in ids) if len(ids) <= _MOST_FILTERED else ""
        try:
            reply = await self._client.slurm("GET", f"/jobs/state/?{query}".rstrip("?"), "report on jobs")
        except (NoSuchPath, Rejected):
            self.has_states = False
            return None
        except JobNotFound:
            return {}
        # Part 2 of a heterogeneous job is listed as its own id and "+2".
        return {row["job_id"].partition("+")[0]: tuple(row["state"]) for row in reply["jobs"]}

    async def current(self, ids: Collection[str]) -> Mapping[str, Sequence[Record]]:
        known = self._known
        is_lone_job = len(ids) == 1 and len(known.get(next(iter(ids)), ())) <= 1
        states = None if is_lone_job else await self._states(ids)
        if states is None:
            stale = list(ids)
            singly = len(stale) <= FEW_WITHOUT_STATES
        else:
            stale = await self._stale(ids, states)
            singly = len(stale) <= _FEW or len(stale) * _LIST_ADVANTAGE < len(await self._states() or ())
        fetched = await self._fetch(stale, singly=singly)
        for job_id in stale:
            known.pop(job_id, None)
        known.update(fetched)
        answer = {job_id: known[job_id] for job_id in ids if job_id in known}
        _trim(known, max(2 * len(ids), 20_000))
        return answer

    async def _stale(self, ids: Collection[str], states: States) -> list[str]:
        """Return the jobs whose records are worth fetching, and bring the others' states up to date."""
        known = self._known
        stale, moved = [], []
        has_tasks = {key.partition("_")[0] for key in states if "_" in key}
        for count, job_id in enumerate(ids, 1):
            if count % 2000 == 0:
                await asyncio.sleep(0)
            records, state = known.get(job_id), states.get(job_id)
            if state is None and job_id not in has_tasks:
                known.pop(job_id, None)
            elif records and _agree(records, states):
                continue
            elif state is None or is_over(state):
                stale.append(job_id)
            else:
                moved.append(job_id)
        if len(moved) <= _FEW:
            stale += moved
        else:
            for count, job_id in enumerate(moved, 1):
                before = known[job_id][0] if job_id in known else self._owners.get(job_id)
                known[job_id] = [replace(before or Record(id=job_id, state=()), state=states[job_id], reason="")]
                if count % 500 == 0:
                    await asyncio.sleep(0)
        return stale or self._next_to_refresh(ids)

    def _next_to_refresh(self, ids: Collection[str]) -> list[str]:
        """The reason for a wait changes without the state, so queued jobs take turns at being fetched."""
        if time.monotonic() - self._refreshed_at < self._refresh_seconds:
            return []
        self._refreshed_at = time.monotonic()
        wanted = set(ids)
        for job_id, records in self._known.items():
            if job_id in wanted and any("PENDING" in record.state or not record.submitted for record in records):
                return [job_id]
        return []

    async def named(self, user: str) -> list[Record]:
        """Return the user's jobs that bear a token. There is no filter by name, so each job is read once."""
        before = set(self._owners)
        states = await self._states()
        present = {key.partition("_")[0] for key in states or ()}
        new = present - self._owners.keys()
        if states is None or (len(new) > _FEW and len(new) * _LIST_ADVANTAGE > len(present)):
            records = await self.everything()
            present = {record.id for record in records}
        else:
            records = await self._each(new)
        for record in records:
            self._owners[record.id] = record if record.token and is_owner(user, record) else None
        found = [record for record in self._owners.values() if record]
        for job_id in before - present:
            self._owners.pop(job_id, None)
        return found


def _trim(items: dict[str, Any], most: int = _MOST_REMEMBERED) -> None:
    for key in list(itertools.islice(items, max(len(items) - most, 0))):
        del items[key]
