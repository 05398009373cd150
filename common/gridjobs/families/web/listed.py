"""A backend for a platform that lists jobs by the page, newest first, and knows them by a name of our choice."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, TypeVar

from gridjobs.backend import Backend, Check, Found, Submission
from gridjobs.concurrency import each
from gridjobs.families.web.flavors import Flavor
from gridjobs.families.web.many_requests import answers, poll_result
from gridjobs.families.web.replies import Row, asking, count, dig
from gridjobs.launch.closing import read_closing
from gridjobs.model import Capacity, JobFilter, JobRef, JobState, JobStatus, split_job_name
from gridjobs.model.errors import GridError, JobNotFound, Rejected, Unavailable
from gridjobs.transport.http.client import HttpClient, HttpSettings, insist

S = TypeVar("S", bound=HttpSettings)
Page = tuple[list[Row], int]
# How far the platform's clock may be behind ours.
CLOCK_SKEW = timedelta(hours=1)


async def scan(
    page: Callable[[int], Awaitable[Page]],
    id_of: Callable[[Row], str],
    last: Callable[[Row], bool] = lambda row: False,
) -> AsyncIterator[list[Row]]:
    """Yield the new rows of each page, from page 0 to the one that ends with a `last` row.

    If a row may have been missed, this raises at the end: whoever has found what they wanted need not care.
    """
    seen: set[str] = set()
    number = before = 0
    whole = True
    while True:
        rows, total = await (insist(page, number) if number else page(number))
        fresh = [row for row in rows if id_of(row) not in seen]
        # A deletion moves a row up to a page that has been read.
        whole = whole and total >= before and bool(fresh or not rows)
        seen.update(map(id_of, fresh))
        yield fresh
        if not fresh or last(rows[-1]) or (whole and 0 < total <= len(seen)):
            break
        number, before = number + 1, total
    if not whole:
        raise Unavailable("The list of jobs changed while it was read")


def earliest(jobs: Sequence[Submission]) -> datetime | None:
    """Return a time before which none of these jobs can have been created, where that is known."""
    times = [job.since for job in jobs if job.since]
    return min(times) - CLOCK_SKEW if times and len(times) == len(jobs) else None


class ListedBackend(Backend[S]):
    """Relies on no code for "no such job" or "already ended": the listing and the job's state settle those."""

    _http: HttpClient
    # The nested keys under which a row has the job's id, and its name.
    _id_at: tuple[str, ...] = ("id",)
    _name_at: tuple[str, ...] = ("name",)
    poll_interval = 10.0
    output_interval = 10.0
    settle_time = 10.0

    async def _call(self, method: str, path: str, **request: Any) -> Row:
        reply: Row = await self._http.call(method, path, **request)
        return reply

    @abstractmethod
    async def _page(self, number: int, containing: str) -> Page:
        """Return a page, counted from 0, and the total. It may leave out jobs whose name lacks `containing`."""

    @abstractmethod
    async def _job(self, job_id: str) -> Row: ...

    @abstractmethod
    async def _stop(self, job_id: str) -> None: ...

    @abstractmethod
    async def _flavors(self) -> list[Flavor]: ...

    @abstractmethod
    def _sealed(self, row: Row) -> bool | None: ...

    @abstractmethod
    def _status(self, ref: JobRef, row: Row) -> JobStatus: ...

    async def _explain(self, ref: JobRef, failure: JobStatus) -> JobStatus:
        """Return a failure with what further requests can tell about it."""
        return failure

    async def _offered(self) -> list[Flavor]:
        with asking(self.settings.url):
            return await self._flavors()

    def _scan(self, containing: str = "", since: datetime | None = None) -> AsyncIterator[list[Row]]:
        async def page(number: int) -> Page:
            with asking(self.settings.url):
                return await self._page(number, containing)

        def is_older(row: Row) -> bool:
            submitted = since and self._status(self._ref(row), row).submitted_at
            return bool(since and submitted and submitted < since)

        return scan(page, self._id, is_older)

    def _id(self, row: Row) -> str:
        return str(dig(row, *self._id_at))

    def _name(self, row: Row) -> str:
        return dig(row, *self._name_at) or ""

    def _ref(self, row: Row) -> JobRef:
        return JobRef(self._id(row), split_job_name(self._name(row))[1])

    async def find(self, jobs: Sequence[Submission]) -> Mapping[str, Found]:
        tokens = {job.token for job in jobs}
        found: dict[str, Found] = {}
        async for rows in self._scan(jobs[0].token if len(tokens) == 1 else "", earliest(jobs)):
            for row in rows:
                _, token, fingerprint = split_job_name(self._name(row))
                if token in tokens:
                    found[token] = Found(self._ref(row), fingerprint, self._sealed(row))
            if len(found) == len(tokens):
                break
        return found

    async def _listed(self, ids: set[str], *, thrifty: bool) -> dict[str, Row | Unavailable]:
        """Return these jobs' rows. If `thrifty`, stop once more pages were read than jobs are left to ask for."""
        found: dict[str, Row | Unavailable] = {}
        pages = 0
        try:
            async for rows in self._scan():
                found |= {self._id(row): row for row in rows if self._id(row) in ids}
                pages += 1
                if len(ids) - len(found) <= (pages if thrifty else 0):
                    break
        except Unavailable as error:
            if not (thrifty and pages):
                return dict.fromkeys(ids, error) | found
        return found

    async def _rows(self, ids: set[str]) -> dict[str, Row | Unavailable]:
        rows = await self._listed(ids, thrifty=True) if len(ids) > 1 else {}

        async def ask(job_id: str) -> Row | None:
            with contextlib.suppress(JobNotFound, Rejected):
                if self._id(row := await self._job(job_id)) == job_id:
                    return row
            return None

        asked = await answers(ask, ids - rows.keys(), repeat=len(ids) > 1)
        rows |= {job_id: row for job_id, row in asked.items() if row is not None}
        if missing := ids - rows.keys():
            rows |= await self._listed(missing, thrifty=False)
        return rows

    async def status(self, refs: Sequence[JobRef]) -> Mapping[JobRef, JobStatus | GridError]:
        rows = await self._rows({ref.id for ref in refs})
        statuses = {
            ref: row if isinstance(row, Unavailable) else self._status(ref, row)
            for ref in refs
            if (row := rows.get(ref.id)) is not None
        }
        return await poll_result(refs, statuses, self._explain)

    async def cancel(self, ref: JobRef) -> None:
        try:
            await self._stop(ref.id)
        except (JobNotFound, Rejected) as error:
            row = (await self._rows({ref.id})).get(ref.id)
            if isinstance(row, Unavailable):
                raise row from None
            if row is not None and not self._status(ref, row).state.ended and not self._is_stopping(row):
                raise Unavailable(f"Job {ref.id} cannot be stopped just now: {error}") from None

    def _is_stopping(self, row: Row) -> bool:
        return False

    async def listing(self, wanted: JobFilter, *, history: bool) -> AsyncIterator[JobStatus]:
        async for rows in self._scan():
            for row in rows:
                status = self._status(self._ref(row), row)
                if wanted.since and status.submitted_at and status.submitted_at < wanted.since:
                    return
                yield status

    async def origins(self, jobs: Sequence[JobStatus]) -> list[str]:
        """It is in the job's command or description, which only the job's own page is sure to hold."""

        async def page(job: JobStatus) -> str:
            with contextlib.suppress(JobNotFound):
                if job.handle.refs[0].token and not job.state.ended:
                    return str(await self._job(job.handle.id))
            return ""

        return await each(page, jobs, 4)

    async def capacity(self) -> Capacity:
        return Capacity(tuple(flavor.pool for flavor in await self._offered()))

    async def diagnose(self) -> AsyncIterator[Check]:
        await anext(self._scan())
        yield Check("sign-in", True, f"{self.settings.address.hostname} lists this account's jobs")
        flavors = len(await self._offered())
        mend = "" if flavors else "ask the site to give this account training resources"
        yield Check("flavours", bool(flavors), f"{flavors} on offer", mend)

    async def aclose(self) -> None:
        await self._http.aclose()


class PodBackend(ListedBackend[S]):
    """Runs the job's script in a pod on each node, each with a log of its own. The first is the job's output."""

    @abstractmethod
    def _nodes(self, row: Row) -> int | None: ...

    @abstractmethod
    async def _tail(self, ref: JobRef, node: int, size: int) -> bytes: ...

    def _ref(self, row: Row) -> JobRef:
        return on_nodes(super()._ref(row), self._nodes(row))

    async def tail(self, ref: JobRef, element: int | None, size: int) -> bytes:
        return await self._tail(ref, 0, size)

    async def result_tail(self, ref: JobRef, element: int | None, size: int) -> bytes:
        """The closing line of a failure is in the log of the node that failed."""
        nodes = range(count(ref.get("nodes")) or 1)
        first = await self._tail(ref, 0, size)
        if len(nodes) > 1 and self._status(ref, await self._job(ref.id)).state is JobState.FAILED:
            for node in nodes:
                with contextlib.suppress(JobNotFound, Rejected):
                    tail = await self._tail(ref, node, size) if node else first
                    if (closing := read_closing(tail, ref.token, element)) and closing.code:
                        return tail
        return first


def on_nodes(ref: JobRef, nodes: int | None) -> JobRef:
    return ref.having(nodes=str(nodes)) if nodes and nodes > 1 else ref
