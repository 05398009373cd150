"""A record with its store. What is saved at each step stays small, however many jobs the task has had."""

from __future__ import annotations

import json
from typing import Any

from gridjobs.concurrency import Batcher
from gridjobs.lifecycle.record import VERSION, JobEntry, Record, RecordStore, check_version
from gridjobs.model import digest
from gridjobs.model.errors import GridError

PAGE_JOBS = 50


class Ledger:
    """Saves that are asked for together are made as one, and never out of order."""

    def __init__(self, record: Record, store: RecordStore) -> None:
        self.record = record
        self._store = store
        self._saves: Batcher[None, None] = Batcher(self._write, linger=0, shared=False)
        self._saved: dict[str, Any] | None = None

    async def save(self) -> None:
        await self._saves.ask([])

    async def _write(self, _: list[None]) -> None:
        data = self.record.to_dict()
        if data != self._saved:
            await self._store.save(data)
            self._saved = data

    async def shelve(self) -> None:
        """Move the closed jobs of replicas that go on to pages, which are written once.

        The latest stay, as they show that their cluster works.
        """
        record, moved = self.record, set[int]()
        for replica in {job.replica for job in record.open}:
            past = [job for job in record.current if job.replica == replica and job.closed and job.ended]
            for start in range(0, len(past) - PAGE_JOBS, PAGE_JOBS):
                jobs = past[start : start + PAGE_JOBS]
                page = {
                    "version": VERSION,
                    "jobs": [job.model_dump(mode="json", exclude_defaults=True) for job in jobs],
                }
                await self._store.save_page(name := digest(json.dumps(page), 16), page)
                moved.update(job.number for job in jobs)
                record.jobs = [job for job in record.jobs if job.number not in moved]
                record.pages = {**record.pages, name: replica}

    async def recall(self, replica: int | None = None) -> None:
        """Bring back the shelved jobs of a replica, or of all. No replica may be judged without them."""
        record = self.record
        if names := [name for name, owner in record.pages.items() if replica in (None, owner)]:
            jobs: list[JobEntry] = []
            for page in await self._store.load_pages(names):
                if page is None:
                    raise GridError("A part of this task's record is gone; start the task over")
                check_version(page, VERSION, "record")
                jobs += map(JobEntry.model_validate, page["jobs"])
            record.jobs = sorted([*jobs, *record.jobs], key=lambda job: job.number)
            record.pages = {name: owner for name, owner in record.pages.items() if replica not in (None, owner)}
