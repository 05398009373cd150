"""A batch system as a backend, made from its `Scheduler`."""

from __future__ import annotations

import re
import time
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gridjobs.backend import SCRIPTED_FIELDS, Backend, Capabilities, Check, Chunk, Control, Found, Submission
from gridjobs.concurrency import each
from gridjobs.families.batch import doctor, listing, logs
from gridjobs.families.batch.accounting import Accounting
from gridjobs.families.batch.cancels import Cancels
from gridjobs.families.batch.early_polls import EarlyPolls
from gridjobs.families.batch.files import Outputs
from gridjobs.families.batch.lookup import Lookup
from gridjobs.families.batch.notes import Notes
from gridjobs.families.batch.preparing import Preparer
from gridjobs.families.batch.records import by_task, native_index, native_indices, well_formed
from gridjobs.families.batch.request import path_in
from gridjobs.families.batch.scheduler import S, Scheduler
from gridjobs.families.batch.seals import KeyFolder
from gridjobs.families.batch.tracker import Tracker
from gridjobs.families.batch.twins import Twins
from gridjobs.launch import seal
from gridjobs.model import Capacity, JobFilter, JobRef, JobSpec, JobStatus, split_job_name
from gridjobs.model.errors import GridError, JobNotFound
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
        self._preparer = Preparer(host, scheduler)
        keeps_notes = scheduler.keeps_notes
        notes = Notes(host, self.settings.backend_name, self._preparer.marks_folder) if host and keeps_notes else None
        self._tracker = Tracker(scheduler, self._accounting, self.settings.lost_after, notes)
        self._lookup = Lookup(host, scheduler, self._accounting, self._preparer, notes)
        self._twins = Twins(self._tracker, self._key_folder, self._lookup)
        self._early_polls = EarlyPolls(host, scheduler, self._tracker) if host else None
        self._outputs = Outputs(host, scheduler, self._tracker.record) if host else None
        self._cancels = Cancels(scheduler, self._twins, self._writable_key_folder, notes)
        self.lists_at_once = True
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
        return self._scheduler.render(replace(self._preparer.draft(job), secrets={}, files={}))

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
        return well_formed(refs, self._scheduler.id_pattern)

    def _key_folder(self, ref: JobRef) -> KeyFolder | None:
        if self._host is None or ref.sealed is False or not (ref.get("marks") and _TOKEN.fullmatch(ref.token)):
            return None
        return KeyFolder(self._host, path_in(ref, ref.get("marks")), ref.token)

    def _writable_key_folder(self, ref: JobRef) -> KeyFolder | None:
        return self._key_folder(ref) if self._preparer.makes_folders else None

    async def _as_sent(self, ref: JobRef, element: int | None) -> tuple[JobRef, int | None]:
        """Complete a reference that was attached, listed, or found without its spec."""
        if (
            ref.get("dir")
            or not self._scheduler.keeps_notes
            or not (record := await self._tracker.record(ref, element))
        ):
            return ref, element
        folder = KeyFolder(self._files(), await self._preparer.marks_folder(), record.token)
        if not record.token or not (sent := await folder.sent(split_job_name(record.name)[2])):
            return ref, element
        task = next(iter(record.tasks or ()), None) if element is None else native_index(ref, element)
        users = dict(zip(native_indices(sent), sent.indices, strict=True))
        return replace(sent, id=record.job_id), None if task is None else users.get(task)

    async def find(self, jobs: Sequence[Submission]) -> Mapping[str, Found]:
        return await self._lookup.find(jobs)

    async def status(self, refs: Sequence[JobRef]) -> Mapping[JobRef, JobStatus | GridError]:
        began = time.monotonic()
        answers = await self._twins.status(self._well_formed(refs))
        await each(lambda ref: self._tidy_up(ref, answers[ref]), filter(self._may_need_tidying, answers), 8)
        if self._early_polls:
            self._early_polls.polled(began)
        else:
            self.poll_interval = self._scheduler.poll_interval
        return answers

    def _may_need_tidying(self, ref: JobRef) -> bool:
        job = self._tracker.jobs.get(ref)
        return bool(ref.get("secrets") or (job and any(record.parked for record in job.answer or ())))

    async def _tidy_up(self, ref: JobRef, answer: JobStatus | GridError) -> None:
        if job := self._tracker.jobs.get(ref):
            await self._cancels.remove_parked(ref, by_task(ref, job.answer or ()))
            if self._early_polls and any(record.parked and not record.is_over for record in job.answer or ()):
                self._early_polls.expect_end(ref)
        # One that never began may have a successor under the same key.
        is_over = isinstance(answer, JobStatus) and answer.state.ended and answer.exit_code != seal.CUT_CODE
        if is_over and _TOKEN.fullmatch(ref.get("secrets")) and (folder := self._key_folder(ref)):
            await folder.forget_secrets(ref.get("secrets"))

    async def nudged(self, refs: Collection[JobRef]) -> None:
        await (self._early_polls.wait(self._twins.view_of(refs)) if self._early_polls else super().nudged(refs))

    async def cancel(self, ref: JobRef) -> None:
        await self._cancels.cancel(ref)
        if self._early_polls:
            self._early_polls.expect_end(self._twins.winner(ref))

    async def _target(self, ref: JobRef) -> tuple[str, str]:
        if ref.sealed is not False:
            await self._twins.status(self._well_formed([ref]))
        if not await self._cancels.present([ref := self._twins.winner(ref)], ref.get("cluster")):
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
        return await self._outputs.read(*await self._as_sent(ref, element), cursor, ended=ended)

    async def tail(self, ref: JobRef, element: int | None, size: int) -> bytes:
        if self._outputs is None:
            raise self.unsupported("output")
        return await self._outputs.tail(*await self._as_sent(ref, element), size)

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
        ref, _ = await self._as_sent(ref, next(iter(ref.indices), None))
        record = None if ref.get("dir") else await self._tracker.record(ref, next(iter(ref.indices), None))
        if not (folder := record.workdir if record else ref.get("dir")):
            raise JobNotFound(f"{self.settings.title} no longer knows where job {ref.id} ran")
        return self._files(), folder

    def listing(self, wanted: JobFilter, *, history: bool) -> AsyncIterator[JobStatus]:
        cluster = wanted.cluster or "" if self._scheduler.by_commands else ""
        return listing.list_jobs(self._scheduler, self._accounting, wanted, history=history, cluster=cluster)

    async def other_clusters(self) -> list[str]:
        return await self._lookup.other_clusters() if self._scheduler.by_commands else []

    async def unlisted_logs(self, names: Collection[str]) -> Mapping[str, tuple[str, int, int]]:
        ids = {name: job_id for name in names if (job_id := self._scheduler.job_of_log(name))}
        if not ids or not (base := await self.base_folder()):
            return {}
        runs = logs.runs_in(base[1], await self._accounting.records(set(ids.values()), ""))
        return {name: runs[job_id] for name, job_id in ids.items() if job_id in runs}

    async def clock_lead(self) -> float:
        return await self._scheduler.now() - time.time()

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
