"""Slurm as a backend: one translation and one tracker over either transport."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gridjobs.backend import SCRIPTED_FIELDS, Backend, Capabilities, Check, Chunk, Control, Found, Submission
from gridjobs.backends.slurm import doctor, listing, sbatch
from gridjobs.backends.slurm.accounting import Accounting
from gridjobs.backends.slurm.admission import Admission
from gridjobs.backends.slurm.capacity import capacity_of
from gridjobs.backends.slurm.commands.runner import local_environment
from gridjobs.backends.slurm.commands.transport import CommandTransport
from gridjobs.backends.slurm.files import Outputs, path_in
from gridjobs.backends.slurm.lookup import Lookup
from gridjobs.backends.slurm.nudges import Nudges
from gridjobs.backends.slurm.preparing import Preparer
from gridjobs.backends.slurm.records import Record
from gridjobs.backends.slurm.request import (
    MAX_SCRIPT_BYTES,
)
from gridjobs.backends.slurm.rest.transport import RestTransport
from gridjobs.backends.slurm.seals import KeyFolder
from gridjobs.backends.slurm.settings import SlurmSettings
from gridjobs.backends.slurm.tracker import Tracker, by_cluster, by_task, lookup_id
from gridjobs.backends.slurm.transport import Transport
from gridjobs.backends.slurm.twins import Twins
from gridjobs.concurrency.tasks import Batcher, each
from gridjobs.model.capacity import Capacity
from gridjobs.model.errors import GridError, JobNotFound, Rejected
from gridjobs.model.filters import JobFilter
from gridjobs.model.handle import JobRef
from gridjobs.model.spec import JobSpec
from gridjobs.model.status import JobStatus
from gridjobs.transport.hosts import Host, LocalHost, ssh_host, staging

_FIELDS = SCRIPTED_FIELDS | {"image", "secrets", "cpus", "memory", "gpus", "gpu_type", "disk", "tasks", "nodes"}
_FIELDS |= {"time_limit", "partition", "account", "inputs", "outputs"}
_NEED_FILES = frozenset({"script_path", "inputs", "outputs"})
_SET_FILES = "slurmrestd cannot show files; set files to 'local' or to an ssh:// URL of a login node"
_WHY_NOT = {
    **dict.fromkeys(("inputs", "outputs", "output"), _SET_FILES),
    **dict.fromkeys(("suspend", "resume", "requeue"), "slurmrestd has no such call; use slurm+ssh://"),
    "script_path": f"its #SBATCH lines have to be read, and {_SET_FILES}, or run it as a command",
    "labels": "Slurm has none; a comment or a wckey can be given in options",
    "spot": "name the site's preemptible partition or QOS instead",
}
_JOB_ID = re.compile(r"(\d{1,10}(?:_\d{1,10})?)(?:;([\w.-]+))?", re.ASCII)
_TOKEN = re.compile(r"\w+", re.ASCII)
_TASK_ID = re.compile(r"\d+_\d+", re.ASCII)
# With marks to tell of starts and ends, the regular poll only has to catch what leaves none.
_SLOW_POLL = 60.0
# How much older than our look-up a claim must be to count as stale, where only the clocks can tell. With accounting,
# a key hardly ever becomes free, so this can leave room for clocks that differ.
_STALE_SECONDS = {True: 600, False: 2}


class SlurmBackend(Backend[SlurmSettings]):
    max_script_bytes = MAX_SCRIPT_BYTES

    def __init__(self, settings: SlurmSettings) -> None:
        super().__init__(settings)
        self._host = host = _host_for(settings)
        self._transport: Transport = (
            RestTransport(settings) if settings.is_rest or host is None else CommandTransport(settings, host)
        )
        self._accounting = Accounting(self._transport, wanted=settings.accounting)
        self._tracker = Tracker(self._transport, self._accounting, settings.lost_after)
        self._admission = Admission(self._transport, self._tracker)
        self._preparer = Preparer(settings, host, self._transport)
        self._lookup = Lookup(settings, host, self._transport, self._accounting, self._preparer)
        self._twins = Twins(self._tracker, self._key_folder, self._lookup)
        self._nudges = Nudges(host, self._transport, self._tracker, settings) if host else None
        self._outputs = Outputs(host, self._tracker) if host else None
        self._cancels: Batcher[JobRef, Mapping[str, GridError]] = Batcher(self._cancel_all)
        self.poll_interval = _SLOW_POLL if host else self._transport.poll_interval
        self.capabilities = Capabilities(
            fields=_FIELDS if host else _FIELDS - _NEED_FILES,
            actions=self._transport.actions | {"signal", "jobs", "history", "capacity"},
            filters=listing.FILTERS,
            why_not=_WHY_NOT,
            native_arrays=True,
            output=host is not None,
        )

    def interpret(self, spec: JobSpec) -> JobSpec:
        return sbatch.lift(spec, self.settings.defaults)

    def render(self, job: Submission) -> Any:
        staging.check(job.spec)
        return self._transport.render(replace(self._preparer.draft(job), secrets={}))

    async def max_array_size(self) -> int:
        return await self._preparer.max_array_size()

    async def submit(self, job: Submission) -> JobRef:
        request = await self._preparer.request(job)
        if job.looked_at and not self._preparer.makes_folders:
            request = request.freeing(job.looked_at.timestamp() - _STALE_SECONDS[self._accounting.exists])
        elif job.looked_at and (twin := await self._lookup.open_key(job, self._files())):
            return twin
        await self._preparer.make_folders(request)
        try:
            job_id, cluster = await self._admission.submit(request, job.avoid_nodes)
        except GridError as error:
            if error.maybe_done:
                self._lookup.unanswered.add(job.token)
            raise
        self._lookup.unanswered.discard(job.token)
        await self._lookup.went_to(cluster, request)
        return request.ref(job_id, cluster)

    def _key_folder(self, ref: JobRef) -> KeyFolder | None:
        if self._host is None or ref.sealed is False or not (ref.get("marks") and _TOKEN.fullmatch(ref.token)):
            return None
        return KeyFolder(self._host, path_in(ref, ref.get("marks")), ref.token)

    async def find(self, jobs: Sequence[Submission]) -> Mapping[str, Found]:
        return await self._lookup.find(jobs)

    async def status(self, refs: Sequence[JobRef]) -> Mapping[JobRef, JobStatus | GridError]:
        began = time.monotonic()
        answers = await self._twins.status(_well_formed(refs))
        if self._nudges:
            self._nudges.polled(began)
        else:
            self.poll_interval = self._transport.poll_interval
        return answers

    async def nudged(self, refs: Collection[JobRef]) -> None:
        await (self._nudges.wait(self._twins.view_of(refs)) if self._nudges else super().nudged(refs))

    async def attach(self, native_id: str) -> JobRef:
        if not (match := _JOB_ID.fullmatch(native_id)):
            raise JobNotFound(f"{native_id!r} is not a Slurm job id, such as 41, 41_3 or 41;cluster")
        return JobRef("_".join(str(int(part)) for part in match[1].split("_"))).having(cluster=match[2] or "")

    async def cancel(self, ref: JobRef) -> None:
        if error := (await self._cancels.ask([ref])).get(ref.id):
            raise error
        if self._nudges:
            self._nudges.expect_end(self._twins.winner(ref))

    async def _present(self, refs: Sequence[JobRef], cluster: str) -> dict[JobRef, list[Record]]:
        """Keep the jobs that the controller has. By now, an old handle's id may be somebody else's."""
        refs = _well_formed(refs)
        current = await self._transport.current(set(map(lookup_id, refs)), cluster) if refs else {}
        found = ((ref, by_task(ref, current.get(lookup_id(ref), ()))) for ref in refs)
        return {ref: list(records.values()) for ref, records in found if records}

    async def _cancel_all(self, refs: list[JobRef]) -> Mapping[str, GridError]:
        refusals: dict[str, GridError] = {}
        for cluster, group in by_cluster(refs).items():
            present = await self._present(group, cluster)
            if present:
                refusals |= await self._transport.cancel(list(dict.fromkeys(ref.id for ref in present)), cluster)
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
            {record.job_id for record in await self._transport.named(cluster) if record.name in names}
            if names
            else set()
        )
        if gone := [ref for ref in _well_formed(refs) if ref not in present]:
            # Its key may have become free and be another job's, so only the twin that it lost to is cancelled.
            await self._twins.status(gone)
            ids |= {winner.id for winner in await self._present(list(map(self._twins.winner, gone)), cluster)}
        if ids := ids - {ref.id for ref in present}:
            await self._transport.cancel(sorted(ids), cluster)

    async def _target(self, ref: JobRef) -> tuple[str, str]:
        if ref.sealed is not False:
            await self._twins.status(_well_formed([ref]))
        if not await self._present([ref := self._twins.winner(ref)], ref.get("cluster")):
            raise JobNotFound(f"Slurm's queue has no job {ref.id}")
        return ref.id, ref.get("cluster")

    async def control(self, action: Control, ref: JobRef) -> None:
        await self._transport.control(action, *await self._target(ref))

    async def signal(self, ref: JobRef, name: str) -> None:
        await self._transport.signal(*await self._target(ref), name)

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

    async def shared_folder(self, job: Submission) -> tuple[Host, str] | None:
        folder, is_shared = await self._preparer.work_folder(job)
        return (self._files(), folder) if is_shared else None

    async def stage_in(self, job: Submission) -> None:
        await staging.stage_in(self._files(), job.spec, (await self._preparer.work_folder(job))[0])

    async def folder_of(self, ref: JobRef) -> tuple[Host, str]:
        record = None if ref.get("dir") else await self._tracker.record(ref, next(iter(ref.indices), None))
        if not (folder := record.workdir if record else ref.get("dir")):
            raise JobNotFound(f"Slurm no longer knows where job {ref.id} ran")
        return self._files(), folder

    def listing(self, wanted: JobFilter, *, history: bool) -> AsyncIterator[JobStatus]:
        cluster = "" if self.settings.is_rest else wanted.cluster or ""
        return listing.list_jobs(self._transport, self._accounting, wanted, history=history, cluster=cluster)

    async def capacity(self) -> Capacity:
        return await asyncio.to_thread(capacity_of, *await self._transport.machines())

    def diagnose(self) -> AsyncIterator[Check]:
        async def workdir() -> str:
            return (await self._preparer.site()).folder(self.settings.scratch or self.settings.workdir)

        return doctor.diagnose(self._transport, self._accounting, self._host, workdir)

    async def aclose(self) -> None:
        await self._transport.aclose()
        if self._host is not None:
            await self._host.aclose()


def _well_formed(refs: Sequence[JobRef]) -> list[JobRef]:
    """A handle is the user's text, and its id goes into URLs and argument lists."""
    return [ref for ref in refs if (ref.id.isdecimal() and ref.id.isascii()) or _TASK_ID.fullmatch(ref.id)]


def _host_for(settings: SlurmSettings) -> Host | None:
    if settings.ssh_url:
        return ssh_host(settings.ssh_url, settings)
    return LocalHost(local_environment()) if settings.files or not settings.is_rest else None
