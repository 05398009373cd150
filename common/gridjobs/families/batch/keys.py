"""Finds jobs by the token in their names.

A history can only be searched for a whole name. That finds a job of any age if its spec is the same, which prevents a
second job. To notice a key that comes back with another spec, the recent history is listed as well. That takes
longer with every job of the day, so it is left out for keys that the seal's folders show to be new.
"""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from gridjobs.backend import Submission
from gridjobs.concurrency import spawn
from gridjobs.families.batch.accounting import Accounting
from gridjobs.families.batch.records import Record, id_order
from gridjobs.families.batch.scheduler import AnyScheduler, Search
from gridjobs.families.batch.seals import UsedKeys
from gridjobs.model.errors import Rejected

_DAY = 86400
_FEW = 16
# The second is for sites that limit the range of a query.
_AGES = (3650 * _DAY, 28 * _DAY)
_SEARCHABLE = re.compile(r"[\w .:@=+/-]+", re.ASCII)
_CLOCK_SLACK = 300
# No job is submitted, ends and leaves the controller faster than this: Slurm's MinJobAge cannot be lower.
_SHORTEST_STAY = 2.0
_MOST_REMEMBERED = 200_000
_ByToken = dict[str, dict[str, Record]]


class Keys:
    """The look-ups on one cluster. Each part of the history is listed once."""

    def __init__(
        self, scheduler: AnyScheduler, accounting: Accounting, cluster: str, used: UsedKeys | None = None
    ) -> None:
        self._used = used
        self._scheduler = scheduler
        self._accounting = accounting
        self._cluster = cluster
        self._seen: _ByToken = {}
        self._listed: tuple[float, float] | None = None

    async def find(self, jobs: Sequence[Submission], *, thorough: bool = False) -> Mapping[str, list[Record]]:
        """Return each token's jobs by rising id. Unless `thorough`, the history is left out for one in the queue."""
        if len(self._seen) > _MOST_REMEMBERED:
            self._seen, self._listed = {}, None
        # Of many keys some are sure to need the database, so it is asked at the same time.
        early = spawn(self._look_back(jobs)) if len(jobs) > _FEW else None
        try:
            live = _by_token(await self._scheduler.named(self._cluster))
            if wanted := [job for job in jobs if thorough or job.token not in live]:
                await (early or self._look_back(wanted))
        finally:
            if early:
                early.cancel()
        both = ((job.token, self._seen.get(job.token, {}), live.get(job.token, {})) for job in jobs)
        found = {token: past | now if thorough else now or past for token, past, now in both}
        return {
            token: [records[i] for i in sorted(records, key=id_order)] for token, records in found.items() if records
        }

    async def _look_back(self, jobs: Sequence[Submission]) -> None:
        await self._scheduler.connect()
        now = time.time()
        by_name = [job for job in jobs if job.since is None and _SEARCHABLE.fullmatch(self._scheduler.job_name(job))]
        new = await self._used.new_among([job.token for job in by_name]) if self._used and by_name else set()
        if doubtful := [job for job in jobs if job.token not in new]:
            await self._list_history(now - max(self._age(job, now) for job in doubtful), now)
        if self._used and len(new) < len(by_name) and self._accounting.exists:
            await self._used.note_earlier(self._seen)
        unseen = [job for job in jobs if job.token not in self._seen and job.since is None]
        former = [replace(job, fingerprint=job.former_fingerprint) for job in unseen if job.former_fingerprint]
        await self._search([self._scheduler.job_name(job) for job in (*unseen, *former)])

    def _age(self, job: Submission, now: float) -> float:
        if job.since is not None:
            return max(now - job.since.timestamp(), 0) + _CLOCK_SLACK
        return self._scheduler.scan_seconds * (1 if _SEARCHABLE.fullmatch(self._scheduler.job_name(job)) else 5)

    async def _history(self, age: float, names: Sequence[str] = ()) -> None:
        # A start-up file or a wrapper may send jobs to another cluster.
        user = await self._scheduler.user() or None
        search = Search(age=age, user=user, names=names, cluster=self._cluster, all_clusters=True)
        for token, records in _by_token(await self._accounting.search(search)).items():
            self._seen[token] = self._seen.get(token, {}) | records

    async def _list_history(self, start: float, now: float) -> None:
        first, last = self._listed or (now, 0.0)
        if start < first:
            await self._history(time.time() - start)
        elif now - last >= _SHORTEST_STAY:
            await self._history(time.time() - last + _SHORTEST_STAY)
        else:
            return
        self._listed = (min(start, first), now)

    async def _search(self, names: list[str]) -> None:
        names = [name for name in names if _SEARCHABLE.fullmatch(name)]
        for age in _AGES if names else ():
            with contextlib.suppress(Rejected):
                return await self._history(age, names)
        return None


def _by_token(records: Iterable[Record]) -> _ByToken:
    """A token has several jobs if it was sent twice, or is a heterogeneous job's, whose leader comes first."""
    found: _ByToken = {}
    for record in records:
        if token := record.token:
            found.setdefault(token, {})[record.job_id] = record
    return found
