"""Reads jobs from the metascheduler's contracts."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from gridjobs.backends.deepsquare import abi
from gridjobs.backends.deepsquare.abi import ChainJob
from gridjobs.backends.deepsquare.node import Node, Read, Reverted, required
from gridjobs.backends.deepsquare.settings import DeepSquareSettings
from gridjobs.concurrency import Batcher
from gridjobs.model import JobRef, split_job_name
from gridjobs.model.errors import GridError, InvalidSettings, JobNotFound, Unavailable
from gridjobs.transport.http.credentials import Once

_PAGE = 100
# How far this host's clock may be ahead of the chain's.
_CLOCK_SLACK = 24 * 3600


def parse_id(text: str) -> bytes | None:
    """Read a job's id in hex, or in decimal as DeepSquare's own command line prints it."""
    if not re.fullmatch(r"0x[0-9a-f]{1,64}|[0-9]{1,77}", text := text.lower()):
        return None
    return int(text, 16 if text.startswith("0x") else 10).to_bytes(32)


def format_id(job_id: bytes) -> str:
    return f"0x{job_id.hex()}"


@dataclass(frozen=True)
class Deployment:
    """The contracts' addresses, and the chain that they are on."""

    scheduler: str
    jobs: str
    credit: str
    providers: str
    constants: str
    chain_id: int


class Ledger:
    def __init__(self, settings: DeepSquareSettings, node: Node) -> None:
        self.node = node
        self._settings = settings
        self._deployment = Once(self._discover)

    async def deployment(self) -> Deployment:
        return await self._deployment.get()

    async def _discover(self) -> Deployment:
        chain_id, expected = await self.node.eth.chain_id, self._settings.chain_id
        if expected not in (None, chain_id):
            raise InvalidSettings(f"The node is on chain {chain_id}, and chain_id says {expected}")
        scheduler = self._settings.contract
        parts = (abi.JOBS, abi.CREDIT, abi.PROVIDER_MANAGER, abi.CONSTANTS)
        answers = await self.node.read([Read(scheduler, part) for part in parts])
        if any(isinstance(answer, Reverted) for answer in answers):
            raise InvalidSettings(f"The contract at {scheduler} is not a MetaScheduler; check `contract`")
        jobs, credit, providers, constants = required(answers)
        return Deployment(scheduler, jobs, credit, providers, constants, chain_id)

    async def _records(
        self, ids: Sequence[bytes], block: int | None, tries: int = 4
    ) -> list[ChainJob | GridError | None]:
        address = (await self.deployment()).jobs
        records = await self.node.read([Read(address, abi.GET_JOB, (job_id,)) for job_id in ids], block, tries=tries)
        jobs: list[ChainJob | GridError | None] = []
        for record in records:
            if isinstance(record, GridError):
                jobs.append(None if isinstance(record, Reverted) and record.name == "InvalidJob" else record)
            else:
                job = ChainJob.read(record)
                jobs.append(job if int(job.customer, 16) else None)
        return jobs

    async def jobs(
        self, refs: Sequence[JobRef], block: int | None = None, *, tries: int = 4
    ) -> dict[JobRef, ChainJob | GridError]:
        """Read many jobs in one batch, leaving out the unknown ones."""
        ids = {ref: job_id for ref in refs if (job_id := parse_id(ref.id))}
        answers = zip(ids, await self._records(list(ids.values()), block, tries), strict=True)
        # Ids are counters, so on another deployment a handle's id names a stranger's job. The token tells them apart.
        return {
            ref: job
            for ref, job in answers
            if job is not None and (isinstance(job, GridError) or ref.token in ("", split_job_name(job.name)[1]))
        }

    async def job(self, ref: JobRef, block: int | None = None) -> ChainJob:
        job = (await self.jobs([ref], block)).get(ref) or JobNotFound(f"DeepSquare knows no job {ref.id}")
        return required([job])[0]

    async def ids_of(self, customer: str, block: int | None = None) -> Sequence[bytes]:
        """Return the ids of a customer's jobs, oldest first."""
        read = Read((await self.deployment()).jobs, abi.GET_BY_CUSTOMER, (customer,))
        ids: Sequence[bytes] = required(await self.node.read([read], block))[0]
        return ids

    async def newest_first(self, ids: Sequence[bytes], since: datetime | None) -> AsyncIterator[ChainJob]:
        """Yield these jobs, a page at a time, until they are surely older than `since`."""
        for end in range(len(ids), 0, -_PAGE):
            for job in required(await self._records(ids[max(end - _PAGE, 0) : end][::-1], None)):
                if job is None:
                    raise Unavailable("The node lists a job that it cannot show yet")
                if since and job.submitted < since.timestamp() - _CLOCK_SLACK:
                    return
                yield job


class Marks:
    """Which of one account's jobs carry which token. A job's name never changes, so each is read only once."""

    def __init__(self, ledger: Ledger, customer: str) -> None:
        self._ledger = ledger
        self._read: set[bytes] = set()
        self._by_token: dict[str, dict[bytes, str]] = {}
        self._ids: Batcher[int, Sequence[bytes]] = Batcher(lambda blocks: ledger.ids_of(customer, max(blocks)))
        self._first_count: int | None = None
        self._reading = asyncio.Lock()

    async def carrying(
        self, tokens: Sequence[str], block: int, *, history: bool = False, since: datetime | None = None
    ) -> dict[str, list[tuple[bytes, str]]]:
        """Return the id and fingerprint of each job with these tokens, at a block or later, oldest first.

        Without `history`, no job from before our first look is read: the core has looked for any key that old.
        """
        ids = await self._ids.ask([block])
        async with self._reading:
            if self._first_count is None:
                self._first_count = len(ids)
            unread = [job_id for job_id in ids[0 if history else self._first_count :] if job_id not in self._read]
            async for job in self._ledger.newest_first(unread, since):
                _, token, fingerprint = split_job_name(job.name)
                self._read.add(job.id)
                self._by_token.setdefault(token, {})[job.id] = fingerprint
            marked = {token: self._by_token.get(token, {}) for token in tokens}
            return {token: [(i, own[i]) for i in ids if i in own] if own else [] for token, own in marked.items()}
