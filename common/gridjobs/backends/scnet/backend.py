"""Batch jobs on Sugon SCNet, through its OpenAPI."""

from __future__ import annotations

import contextlib
import re
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from gridjobs.backend import SCRIPTED_FIELDS, Backend, Capabilities, Check, Chunk, Found, Submission
from gridjobs.backends.scnet.claims import claim_path
from gridjobs.backends.scnet.client import SCNetClient, Site
from gridjobs.backends.scnet.request import flavors_of, job_info, output_path
from gridjobs.backends.scnet.settings import SCNetSettings
from gridjobs.backends.scnet.status import CHINA, TIME_FORMAT, is_live, status_of
from gridjobs.concurrency import Batcher
from gridjobs.families.web.flavors import Flavor, choose
from gridjobs.families.web.listed import CLOCK_SKEW, Page, earliest, scan
from gridjobs.families.web.many_requests import answers, poll_result
from gridjobs.families.web.replies import Row, asking, count, created_id, dig
from gridjobs.families.web.shell import explained
from gridjobs.launch.result import MARK, TAIL_BYTES
from gridjobs.launch.seal import KEPT_DAYS, owner_in
from gridjobs.model import Capacity, Cause, JobFilter, JobRef, JobState, JobStatus, split_job_name
from gridjobs.model.errors import GridError, JobNotFound, Rejected, Unavailable, Unsupported
from gridjobs.transport.http.client import segment

_PAGE_SIZE = 100
# The history is searched within a span of time, and slowly where that is long.
_JUST_NOW = 2 * CLOCK_SKEW
_RECENT = timedelta(days=1)
_REMEMBERED = timedelta(days=KEPT_DAYS)
_NO_FILE = re.compile("no such file|not exist|不存在", re.IGNORECASE)


class _Unread(Rejected):
    """A file cannot be read, which SCNet says inside a success."""


def _id(row: Row) -> str:
    return str(row.get("jobId"))


def _ref(row: Row) -> JobRef:
    return JobRef(_id(row), split_job_name(row.get("jobName") or "")[1])


def _fingerprint(status: JobStatus) -> str:
    return split_job_name(status.native.get("jobName") or "")[2]


def _last_run(rows: Sequence[Row]) -> Row:
    """The history has a row for each run of a job that was run again."""
    return max(rows, key=lambda row: str(row.get("jobEndTime")))


class SCNetBackend(Backend[SCNetSettings]):
    capabilities = Capabilities(
        fields=SCRIPTED_FIELDS | {"cpus", "memory", "gpus", "gpu_type", "time_limit", "partition"},
        actions=frozenset({"jobs", "history", "capacity"}),
        why_not={
            "secrets": "SCNet keeps a job's command in the clear; keep them in a file in your home folder there",
            "image": "its batch jobs run on the bare machine; use setup for `module load`, or start Apptainer yourself",
            **dict.fromkeys(("nodes", "tasks"), "reach the region with slurm+ssh:// for jobs of several ranks"),
        },
        exit_codes=False,
    )
    poll_interval = 15.0
    output_interval = 10.0
    settle_time = 15.0

    def __init__(self, settings: SCNetSettings) -> None:
        super().__init__(settings)
        self._client = SCNetClient(settings)
        self._cancels: Batcher[JobRef, dict[str, Row]] = Batcher(lambda _: self._live())

    def render(self, job: Submission) -> Row:
        spec, site = job.spec, Site(url="", scheduler="SCHEDULER", user="", home="~")
        return {"mapAppJobInfo": job_info(job, site, spec.partition or "", (spec.gpu_type or "gpu").upper())}

    async def submit(self, job: Submission) -> JobRef:
        site = await self._client.site()
        queue = choose(await self._flavors(), job.spec, "SCNet")
        info = job_info(job, site, queue.id, queue.pool.gpu_type or "")
        request = {"strJobManagerID": site.scheduler, "mapAppJobInfo": info}
        return JobRef(created_id(await self._client.call("POST", "/apptemplates/BASIC/BASE/job", json=request)))

    async def _flavors(self) -> list[Flavor]:
        site = await self._client.site()
        with asking(self.settings.url):
            path = f"/queuenames/users/{segment(site.user)}"
            queues = await self._client.call("GET", path, params={"strJobManagerID": site.scheduler})
        return [flavor for queue in queues or [] for flavor in flavors_of(queue)]

    async def _rows(self, path: str, params: Mapping[str, str]) -> AsyncIterator[Row]:
        start = 0

        async def page(_: int) -> Page:
            nonlocal start
            with asking(self.settings.url):
                reply = await self._client.call("GET", path, params={**params, "start": start, "limit": _PAGE_SIZE})
            if reply and not dig(reply, "list") and not start and count(dig(reply, "total")) != 0:
                raise Unavailable(f"{self.settings.url} gave no list of jobs")
            rows = dig(reply, "list") or []
            start += len(rows)
            return rows, count(dig(reply, "total")) or 0

        async for rows in scan(page, lambda row: f"{_id(row)} {row.get('acctTime')}"):
            for row in rows:
                yield row

    async def _live_rows(self) -> AsyncIterator[Row]:
        site = await self._client.site()
        async for row in self._rows("/jobs", {"strClusterIDList": site.scheduler, "strJobOwner": site.user}):
            yield row

    async def _live(self) -> dict[str, Row]:
        return {_id(row): row async for row in self._live_rows()}

    async def _history(self, since: datetime | None, **filters: str) -> AsyncIterator[Row]:
        """Yield the jobs that have ended since then, the last first."""
        site, now = await self._client.site(), datetime.now(UTC)
        params = {
            "strClusterNameList": site.scheduler,
            "strUser": site.user,
            "timeType": "CUSTOM",
            "isQueryByQueueTime": "false",
            "sort": "DESC",
            "startTime": (since or now - _REMEMBERED).astimezone(CHINA).strftime(TIME_FORMAT),
            "endTime": (now + CLOCK_SKEW).astimezone(CHINA).strftime(TIME_FORMAT),
        }
        async for row in self._rows("/historyjobs", {**params, **filters}):
            yield row

    async def _past(self, job_id: str, *, recent: bool = False) -> Row | None:
        for since in (datetime.now(UTC) - _RECENT, *([] if recent else [None])):
            if rows := [row async for row in self._history(since, jobId=job_id) if _id(row) == job_id]:
                return _last_run(rows)
        return None

    async def _just_ended(self, ids: Collection[str]) -> dict[str, Row] | None:
        """Return those of the jobs that the last hours' history has, or None if it is better to ask for each."""
        runs: dict[str, list[Row]] = {}
        with contextlib.suppress(Rejected, Unavailable):
            async for row in self._history(datetime.now(UTC) - _JUST_NOW):
                runs.setdefault(_id(row), []).append(row)
                if len(runs) > len(ids) * _PAGE_SIZE:
                    return None
            return {job_id: _last_run(runs[job_id]) for job_id in ids if job_id in runs}
        return None

    async def _pasts(self, ids: set[str], live: Collection[str]) -> Mapping[str, Row | Unavailable | None]:
        """Return the history's rows. A job that is still in the `live` list has only just ended."""

        async def ask(job_id: str) -> Row | None:
            try:
                return await self._past(job_id, recent=job_id in live)
            except Rejected as error:
                # As one job's answer, a refusal would end the wait.
                raise Unavailable(str(error)) from None

        if len(ids) > 1 and (rows := await self._just_ended(ids)) is not None:
            return {**rows, **await answers(ask, ids.difference(rows, live))}
        return await answers(ask, ids, repeat=len(ids) > 1)

    async def find(self, jobs: Sequence[Submission]) -> Mapping[str, Found]:
        tokens = {job.token for job in jobs}
        found: dict[str, Found] = {}

        # In this order, a job that ends meanwhile is seen in one or the other.
        for rows in (self._live_rows(), self._history(earliest(jobs))):
            async for row in rows:
                _, token, fingerprint = split_job_name(row.get("jobName") or "")
                if token in tokens:
                    found[token] = Found(_ref(row), fingerprint)
                if len(found) == len(tokens):
                    return found
        return found

    async def status(self, refs: Sequence[JobRef]) -> Mapping[JobRef, JobStatus | GridError]:
        statuses = await self._statuses(refs)
        # A twin that has lost fails. And only its claim tells that a job which was found by its name has the seal.
        ended = {
            ref: status
            for ref, status in statuses.items()
            if isinstance(status, JobStatus) and status.state.ended
            if ref.sealed is None or (ref.sealed and status.state is JobState.FAILED)
        }
        for ref, answer in (await answers(lambda ref: self._by_claim(ref, ended[ref]), list(ended))).items():
            age = datetime.now(UTC) - (ended[ref].ended_at or datetime.fromtimestamp(0, UTC))
            if answer is None:
                del statuses[ref]
            elif not isinstance(answer, Unavailable) or age.total_seconds() < self.settings.lost_after:
                statuses[ref] = answer
        return statuses

    async def _by_claim(self, ref: JobRef, own: JobStatus) -> JobStatus | GridError | None:
        """Return the status of the job that has claimed an ended job's key, or None if that is not known just now."""
        owner = None
        with contextlib.suppress(JobNotFound, Rejected):
            claim, _ = await self._text(claim_path(await self._client.site(), ref.token), 1)
            owner = owner_in(claim.strip() + b"\n")
        ref = ref.with_seal(ref.sealed or bool(owner))
        if not owner or owner == ref.id:
            return replace(own, handle=self.handle(ref))
        winner = replace(ref, id=owner)
        status = (await self._statuses([winner])).get(winner)
        if isinstance(status, JobStatus) and _fingerprint(status) != _fingerprint(own):
            reason = f"its key was claimed first by job {owner}, which has another spec"
            return replace(own, state=JobState.FAILED, cause=Cause.NEVER_STARTED, reason=reason)
        return status

    async def _statuses(self, refs: Sequence[JobRef]) -> dict[JobRef, JobStatus | GridError]:
        ids = {ref.id for ref in refs}
        live: dict[str, Row] = {}
        unseen: dict[str, Unavailable] = {}
        try:
            async for row in self._live_rows():
                live[_id(row)] = row
                if _id(row) in ids and ids <= live.keys():
                    break
        except Unavailable as error:
            unseen = dict.fromkeys(ids - live.keys(), error)
        ended = {job_id for job_id in ids - unseen.keys() if not is_live(live.get(job_id, {}))}
        pasts = {**await self._pasts(ended, live), **unseen}
        statuses = {
            ref: past if isinstance(past, Unavailable) else status_of(self.handle(ref), live.get(ref.id), past)
            for ref in refs
            if (past := pasts.get(ref.id)) or ref.id in live
        }
        return await poll_result(refs, statuses, self._explain)

    async def _explain(self, ref: JobRef, failure: JobStatus) -> JobStatus:
        return failure if ref.sealed else explained(failure, await self.tail(ref, None, TAIL_BYTES))

    async def cancel(self, ref: JobRef) -> None:
        await self._stop(ref)
        if ref.token and ref.sealed is not False:
            for row in (await self._cancels.ask([ref])).values():
                if is_live(row) and (twin := _ref(row)).token == ref.token and twin.id != ref.id:
                    await self._stop(twin)

    async def _stop(self, ref: JobRef) -> None:
        site = await self._client.site()
        # The request holds a list of jobs, and no job's id has that list's separators.
        if set(ref.id) & set(",:;"):
            return
        form = {"jobMethod": "5", "strJobInfoMap": f"{site.scheduler},{site.user}:{ref.id}:"}
        try:
            await self._client.call("DELETE", "/jobs", data=form)
        except Rejected:
            if is_live((await self._live()).get(ref.id, {})):
                raise

    async def _output(self, ref: JobRef) -> str:
        if ref.token:
            return output_path((await self._client.site()).home, ref.id)
        row = (await self._live()).get(ref.id) or await self._past(ref.id)
        if row is None:
            raise JobNotFound(f"{self.settings.url} knows no job {ref.id}")
        return row.get("outputPath") or row.get("stdout") or output_path(row.get("workdir") or "", ref.id)

    async def _text(self, path: str, page: int) -> tuple[bytes, int]:
        """Return a page of a file, of 1,000 lines and counted from 1, and how many pages there are."""
        form = {"hostName": "", "dirPath": path, "triggerNum": page, "rollDirection": "DOWN"}
        reply = await self._client.call("POST", "/file/content", data=form)
        if str(dig(reply, "success")).lower() == "false":
            raise _Unread(f"SCNet cannot read {path}: {dig(reply, 'errmsg') or 'no reason given'}")
        return (dig(reply, "data") or "").encode(), count(dig(reply, "totalTriggerTimes")) or 0

    async def read(self, ref: JobRef, element: int | None, cursor: str | None, *, ended: bool) -> Chunk:
        page, offset = map(int, (cursor or "1:0").split(":"))
        try:
            data, pages = await self._text(await self._output(ref), page)
        except _Unread:
            # A job that has not started has no file.
            if (page, offset) != (1, 0):
                raise
            data, pages = b"", 0
        # A page may lack its last line break, so each read ends a line, and the next passes over that break.
        data = data.removesuffix(b"\n")
        before, _, last = data.rpartition(b"\n")
        if not ended and page >= pages and MARK.encode() in last:
            # It may be half written, and its other half would pass for the job's own.
            data = before
        new = data[offset:]
        if new:
            new = (new.removeprefix(b"\n") if offset else new) + b"\n"
        more = page < pages
        return Chunk(new, f"{page + 1}:0" if more else f"{page}:{max(len(data), offset)}", more)

    async def tail(self, ref: JobRef, element: int | None, size: int) -> bytes:
        path = await self._output(ref)
        data, pages = await self._text(path, 1)
        if pages > 1:
            last = [(await self._text(path, page))[0] for page in (pages - 1, pages)]
            data = b"\n".join(text.removesuffix(b"\n") for text in last)
        return data[-size:]

    async def result_tail(self, ref: JobRef, element: int | None, size: int) -> bytes:
        try:
            return await self.tail(ref, element, size)
        except _Unread as error:
            # A short job's file may not show yet on the node that serves it.
            if ref.sealed and _NO_FILE.search(str(error)):
                return b""
            raise

    async def listing(self, wanted: JobFilter, *, history: bool) -> AsyncIterator[JobStatus]:
        live = await self._live()
        since = wanted.since if history else datetime.now(UTC) - _RECENT
        past: dict[str, Row] = {}
        if history or not all(map(is_live, live.values())):
            async for row in self._history(since):
                past.setdefault(_id(row), row)
        rows = {**past, **live} if history else live
        # Ids count upwards.
        for job_id in sorted(rows, key=lambda job_id: (len(job_id), job_id), reverse=True):
            yield status_of(self.handle(_ref(rows[job_id])), live.get(job_id), past.get(job_id))

    async def origins(self, jobs: Sequence[JobStatus]) -> list[str]:
        raise Unsupported("SCNet does not show a job's script, which says whose job it is")

    async def capacity(self) -> Capacity:
        return Capacity(tuple(flavor.pool for flavor in await self._flavors()))

    async def diagnose(self) -> AsyncIterator[Check]:
        site = await self._client.site()
        yield Check("sign-in", True, f"{site.user} on scheduler {site.scheduler} at {site.url}")
        queues = ", ".join(dict.fromkeys(flavor.id for flavor in await self._flavors()))
        yield Check("queues", bool(queues), queues or "none", "" if queues else "buy compute time in this region")

    async def aclose(self) -> None:
        await self._client.aclose()
