"""A batch system as a backend, made from its `Scheduler`."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gridjobs.backend import SCRIPTED_FIELDS, Backend, Capabilities, Check, Chunk, Control, Found, Submission
from gridjobs.concurrency import Batcher, each
from gridjobs.families.batch import doctor, listing
from gridjobs.families.batch.accounting import Accounting
from gridjobs.families.batch.early_polls import EarlyPolls
from gridjobs.families.batch.files import Outputs
from gridjobs.families.batch.lookup import Lookup
from gridjobs.families.batch.preparing import Preparer
from gridjobs.families.batch.records import Record, by_cluster, by_task, lookup_id
from gridjobs.families.batch.request import path_in
from gridjobs.families.batch.scheduler import S, Scheduler
from gridjobs.families.batch.seals import KeyFolder
from gridjobs.families.batch.tracker import Tracker
from gridjobs.families.batch.twins import Twins
from gridjobs.launch import seal
from gridjobs.model import Capacity, JobFilter, JobRef, JobSpec, JobStatus
from gridjobs.model.errors import GridError, JobNotFound, Rejected
from gridjobs.model.origin import origin_in
from gridjobs.transport.hosts import Host, staging

_TOKEN = re.compile(r"\w+", re.ASCII)
# With marks to tell of starts and ends, the regular poll only has to catch what leaves none.
_SLOW_POLL = 60.0
# How much older than our look-up a claim must be to count as stale, where only the clocks can tell. With accounting,
# a key hardly ever becomes free, so this can leave room for clocks that differ.
_STALE_SECONDS = {True: 600, False: 2}


class BatchBackend(Backend[S]):
    """A subclass picks the host that has the files, if any, and the scheduler, and declares the spec's fields."""

    def __init__(self, host: Host | None, scheduler: Scheduler[S, Any, Any], *, accounting: bool = True) -> None:
        super().__init__(scheduler.settings)
        self._host = host
        self._scheduler = scheduler
        self._accounting = Accounting(scheduler, wanted=accounting and "history" in scheduler.actions)
        self._tracker = Tracker(scheduler, self._accounting, self.settings.lost_after)
        self._preparer = Preparer(host, scheduler)
        self._lookup = Lookup(host, scheduler, self._accounting, self._preparer)
        self._twins = Twins(self._tracker, self._key_folder, self._lookup)
        self._early_polls = EarlyPolls(host, scheduler, self._tracker) if host else None
        self._outputs = Outputs(host, scheduler, self._tracker.record) if host else None
        self._cancels: Batcher[JobRef, Mapping[str, GridError]] = Batcher(self._cancel_all)
        self._is_ref_id = re.compile(rf"(?:{scheduler.id_pattern.pattern})(_\d+)?", re.ASCII).fullmatch
        self.poll_interval = _SLOW_POLL if host else scheduler.poll_interval
        self.capabilities = Capabilities(
            fields=SCRIPTED_FIELDS | {"inputs", "outputs"} if host else SCRIPTED_FIELDS - {"script_path"},
            has_files=host is not None,
            actions=scheduler.actions | {"jobs"},
            filters=frozenset(scheduler.filters),
            native_arrays=True,
            output=host is not None,
        )

    def interpret(self, spec: JobSpec) -> JobSpec:
        return self._scheduler.read_header(spec)

    def render(self, job: Submission) -> Any:
        staging.check(job.spec)
        return self._scheduler.render(replace(self._preparer.draft(job), secrets={}))

    async def max_array_size(self) -> int:
        return await self._preparer.max_array_size()

    async def submit(self, job: Submission) -> JobRef:
        request = await self._preparer.request(job)
        if job.looked_at and not self._preparer.makes_folders:
            stale = job.looked_at.timestamp() - _STALE_SECONDS[self._accounting.exists]
            request = replace(request, script=seal.passing_over_claims(request.script, stale))
        elif job.looked_at and (twin := await self._lookup.open_key(job, self._files())):
            return twin
        request = await self._preparer.make_folders(request)
        try:
            job_id, cluster = await self.send(request, job)
        except GridError as error:
            if error.maybe_done:
                self._lookup.unanswered.add(job.token)
            raise
        self._lookup.unanswered.discard(job.token)
        await self._lookup.went_to(cluster, request)
        return request.ref(job_id, cluster)

    async def send(self, request: Any, job: Submission) -> tuple[str, str]:
        return await self._scheduler.submit(request)

    def _well_formed(self, refs: Sequence[JobRef]) -> list[JobRef]:
        """A handle is the user's text, and its id goes into URLs and argument lists."""
        return [ref for ref in refs if self._is_ref_id(ref.id)]

    def _key_folder(self, ref: JobRef) -> KeyFolder | None:
        if self._host is None or ref.sealed is False or not (ref.get("marks") and _TOKEN.fullmatch(ref.token)):
            return None
        return KeyFolder(self._host, path_in(ref, ref.get("marks")), ref.token)

    async def find(self, jobs: Sequence[Submission]) -> Mapping[str, Found]:
        return await self._lookup.find(jobs)

    async def status(self, refs: Sequence[JobRef]) -> Mapping[JobRef, JobStatus | GridError]:
        began = time.monotonic()
        answers = await self._twins.status(self._well_formed(refs))
        if self._early_polls:
            self._early_polls.polled(began)
        else:
            self.poll_interval = self._scheduler.poll_interval
        return answers

    async def nudged(self, refs: Collection[JobRef]) -> None:
        await (self._early_polls.wait(self._twins.view_of(refs)) if self._early_polls else super().nudged(refs))

    async def cancel(self, ref: JobRef) -> None:
        if error := (await self._cancels.ask([ref])).get(ref.id):
            raise error
        if self._early_polls:
            self._early_polls.expect_end(self._twins.winner(ref))

    async def _present(self, refs: Sequence[JobRef], cluster: str) -> dict[JobRef, list[Record]]:
        """Keep the jobs that the controller has. By now, an old handle's id may be somebody else's."""
        refs = self._well_formed(refs)
        current = await self._scheduler.current(set(map(lookup_id, refs)), cluster) if refs else {}
        found = ((ref, by_task(ref, current.get(lookup_id(ref), ()))) for ref in refs)
        return {ref: list(records.values()) for ref, records in found if records}

    async def _cancel_all(self, refs: list[JobRef]) -> Mapping[str, GridError]:
        refusals: dict[str, GridError] = {}
        for cluster, group in by_cluster(refs).items():
            present = await self._present(group, cluster)
            if present:
                refusals |= await self._scheduler.cancel(list(dict.fromkeys(ref.id for ref in present)), cluster)
            if keyed := [ref for ref in group if ref.token and ref.sealed is not False and ref.id not in refusals]:
                with contextlib.suppress(Rejected):
                    await self._cancel_twins(keyed, present, cluster)
        return refusals

    async def _cancel_twins(self, refs: list[JobRef], present: Mapping[JobRef, list[Record]], cluster: str) -> None:
        """The key is barred before the queue is listed, so a twin is either seen or too late to win."""
        unstarted = [ref for ref in refs if ref in present and not any(record.nodes for record in present[ref])]
        folders = {
            ref.id: folder for ref in unstarted if (folder := self._key_folder(ref)) and self._preparer.makes_folders
        }
        await each(lambda job_id: folders[job_id].bar(job_id), folders, 8)
        names = {record.name for ref in refs for record in present.get(ref, ())}
        ids = (
            {record.job_id for record in await self._scheduler.named(cluster) if record.name in names}
            if names
            else set()
        )
        if gone := [ref for ref in self._well_formed(refs) if ref not in present]:
            # Its key may have become free and be another job's, so only the twin that it lost to is cancelled.
            await self._twins.status(gone)
            ids |= {winner.id for winner in await self._present(list(map(self._twins.winner, gone)), cluster)}
        if ids := ids - {ref.id for ref in present}:
            await self._scheduler.cancel(sorted(ids), cluster)

    async def _target(self, ref: JobRef) -> tuple[str, str]:
        if ref.sealed is not False:
            await self._twins.status(self._well_formed([ref]))
        if not await self._present([ref := self._twins.winner(ref)], ref.get("cluster")):
            raise JobNotFound(f"{self.settings.title}'s queue has no job {ref.id}")
        return ref.id, ref.get("cluster")

    async def control(self, action: Control, ref: JobRef) -> None:
        await self._scheduler.control(action, *await self._target(ref))

    async def signal(self, ref: JobRef, name: str) -> None:
        await self._scheduler.signal(*await self._target(ref), name)

    def _files(self) -> Host:
        if self._host is None:
            raise self.unsupported("output")
        return self._host

    async def read(self, ref: JobRef, element: int | None, cursor: str | None, *, ended: bool) -> Chunk:
        if self._outputs is None:
            raise self.unsupported("output")
        return await self._outputs.read(ref, element, cursor, ended=ended)

    async def tail(self, ref: JobRef, element: int | None, size: int) -> bytes:
        if self._outputs is None:
            raise self.unsupported("output")
        return await self._outputs.tail(ref, element, size)

    async def result_tail(self, ref: JobRef, element: int | None, size: int) -> bytes:
        folder = self._key_folder(ref)
        return (await folder.closing_text(ref, element) if folder else b"") or await self.tail(ref, element, size)

    async def has_output(self, ref: JobRef, element: int | None, sizes: Sequence[int]) -> bool:
        return self._outputs is None or await self._outputs.holds(ref, element, sizes)

    async def vouches_for(self, ref: JobRef, element: int | None) -> bool:
        """A script of which only the `#!` line arrived exits with 0, and leaves neither a claim nor a word."""
        folder = self._key_folder(ref)
        return (
            not (folder and self._outputs)
            or await folder.was_claimed()
            or not await self._outputs.is_empty(ref, element)
        )

    async def base_folder(self) -> tuple[Host, str] | None:
        site = await self._preparer.site()
        if self._host is None or not self._preparer.makes_folders:
            return None
        return self._host, site.folder(self.settings.scratch or self.settings.workdir or "~")

    async def shared_folder(self, job: Submission) -> tuple[Host, str] | None:
        folder, is_shared = await self._preparer.work_folder(job)
        return (self._files(), folder) if is_shared else None

    async def stage_in(self, job: Submission) -> None:
        await staging.stage_in(self._files(), job.spec, (await self._preparer.work_folder(job))[0])

    async def folder_of(self, ref: JobRef) -> tuple[Host, str]:
        record = None if ref.get("dir") else await self._tracker.record(ref, next(iter(ref.indices), None))
        if not (folder := record.workdir if record else ref.get("dir")):
            raise JobNotFound(f"{self.settings.title} no longer knows where job {ref.id} ran")
        return self._files(), folder

    def listing(self, wanted: JobFilter, *, history: bool) -> AsyncIterator[JobStatus]:
        cluster = wanted.cluster or "" if self._scheduler.by_commands else ""
        return listing.list_jobs(self._scheduler, self._accounting, wanted, history=history, cluster=cluster)

    async def origins(self, jobs: Sequence[JobStatus]) -> list[str]:
        comments = await self._scheduler.comments()

        async def origin(job: JobStatus) -> str:
            ref = job.handle.refs[0]
            if origin_in(comment := comments.get(ref.id, "")) or job.state.ended or not ref.token:
                return comment
            return await self._scheduler.script_of(ref.id, ref.get("cluster"))

        return await each(origin, jobs, 4)

    async def capacity(self) -> Capacity:
        return await self._scheduler.capacity()

    def diagnose(self) -> AsyncIterator[Check]:
        async def workdir() -> str:
            return (await self._preparer.site()).folder(self.settings.scratch or self.settings.workdir)

        return doctor.diagnose(self._scheduler, self._accounting, self._host, workdir)

    async def aclose(self) -> None:
        await self._scheduler.aclose()
        if self._host is not None:
            await self._host.aclose()
