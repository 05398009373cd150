"""Slurm as a backend: one translation and one tracker over either transport."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import getpass
import os
import posixpath
import re
import time
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from gridjobs.aio import Batcher, each
from gridjobs.backend import SCRIPTED_FIELDS, Backend, Capabilities, Check, Chunk, Control, Found, Submission
from gridjobs.backends.slurm import doctor, listing, sbatch
from gridjobs.backends.slurm.accounting import Accounting
from gridjobs.backends.slurm.admission import Admission
from gridjobs.backends.slurm.capacity import capacity_of
from gridjobs.backends.slurm.commands.runner import local_environment
from gridjobs.backends.slurm.commands.transport import CommandTransport
from gridjobs.backends.slurm.files import Outputs, path_in
from gridjobs.backends.slurm.keys import Keys
from gridjobs.backends.slurm.nudges import Nudges
from gridjobs.backends.slurm.records import Record
from gridjobs.backends.slurm.request import (
    DEFAULT_MAX_ARRAY_SIZE,
    MAX_SCRIPT_BYTES,
    Request,
    Site,
    marks_folder,
    needs_positions,
    translate,
    work_folder,
)
from gridjobs.backends.slurm.rest.transport import RestTransport
from gridjobs.backends.slurm.seals import KeyFolder
from gridjobs.backends.slurm.settings import SlurmSettings
from gridjobs.backends.slurm.tracker import Tracker, by_cluster, by_task, lookup_id
from gridjobs.backends.slurm.transport import Transport
from gridjobs.backends.slurm.twins import Twins
from gridjobs.hosts import Host, LocalHost, ssh_host, staging
from gridjobs.launch import seal
from gridjobs.model.capacity import Capacity
from gridjobs.model.errors import GridError, InvalidSpec, JobNotFound, Rejected, Unsupported
from gridjobs.model.filters import JobFilter
from gridjobs.model.handle import JobRef
from gridjobs.model.identity import split_job_name
from gridjobs.model.spec import JobSpec
from gridjobs.model.status import JobStatus
from gridjobs.model.values import as_source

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
_FOLDER_MEMORY = 5.0
# A shorter script travels in one piece.
_CUTTABLE_BYTES = 16 * 1024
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
        self._twins = Twins(self._tracker, self._key_folder, self._ids_under, self._dismiss)
        self._unanswered: set[str] = set()
        self._nudges = Nudges(host, self._transport, self._tracker, settings) if host else None
        self._outputs = Outputs(host, self._tracker) if host else None
        self._cancels: Batcher[JobRef, Mapping[str, GridError]] = Batcher(self._cancel_all)
        self._keys = {"": Keys(self._transport, self._accounting, "")}
        self._site: Site | None = None
        # The core renders each job to check it, shortly before it is sent.
        self._rendered: WeakKeyDictionary[Submission, tuple[Site, Request]] = WeakKeyDictionary()
        self._max_array_size = settings.max_array_size
        self._asking = asyncio.Lock()
        self._made: dict[str, float] = {}
        self._makes_folders = host is not None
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
        site = self._from_here(Site(max_array_size=self._max_array_size or DEFAULT_MAX_ARRAY_SIZE))
        request = translate(job, self.settings, site)
        self._rendered[job] = site, request
        return self._transport.render(replace(request, secrets={}))

    async def _site_for(self, spec: JobSpec | None = None) -> Site:
        if self._site is None:
            async with self._asking:
                self._site = self._site or await self._find_site()
        site = self._from_here(self._site)
        if spec is None or spec.array is None:
            return site
        return replace(site, max_array_size=await self.max_array_size())

    async def _find_site(self) -> Site:
        if self._host is None:
            return Site()
        home = await self._host.home()
        if self.settings.files == "local" and (user := await self._transport.user()) not in ("", getpass.getuser()):
            # What we made would not be the user's to write in.
            self._makes_folders = False
            home = await asyncio.to_thread(os.path.expanduser, f"~{user}")
            home = home if home.startswith("/") else "~"
        return Site(home=home, start=home)

    def _from_here(self, site: Site) -> Site:
        """On this host, a job starts where sbatch would start it."""
        return replace(site, start=os.getcwd()) if self.settings.url.lower().startswith("slurm:") else site

    async def max_array_size(self) -> int:
        async with self._asking:
            self._max_array_size = self._max_array_size or await self._transport.max_array_size()
        if not self._max_array_size:
            raise Unsupported("This Slurm cluster has switched off arrays (MaxArraySize=0)")
        return self._max_array_size

    async def _request(self, job: Submission) -> Request:
        script = None
        if job.spec.script_path:
            site = await self._site_for()
            job, script = await self._with_header(job, job.spec.script_path, site)
        site, rendered = await self._site_for(job.spec), self._rendered.pop(job, None)
        return rendered[1] if rendered and rendered[0] == site else translate(job, self.settings, site, script)

    async def _with_header(self, job: Submission, path: str, site: Site) -> tuple[Submission, str]:
        """Return the job with what its script on the cluster asks for, and that script."""
        spec, folder = job.spec, work_folder(job, self.settings, site)
        if job.own_folder and not _is_input(spec, path):
            # A new folder has no script in it, and the script may name a folder of its own.
            spec, folder = spec.replace(workdir=None), site.folder(self.settings.workdir)
        script = await self._read_script(path := site.folder(folder, path))
        spec = sbatch.lift(spec.replace(script_path=path), self.settings.defaults, script)
        if job.own_folder and spec.workdir is None:
            spec = spec.replace(workdir=job.spec.workdir)
        return replace(job, spec=spec, own_folder=job.own_folder and spec.workdir == job.spec.workdir), script

    async def _work_folder(self, job: Submission) -> tuple[str, bool]:
        """Return where a job runs, and whether other tasks may run there too."""
        site, path = await self._site_for(), job.spec.script_path
        if path and not _is_input(job.spec, path):
            job, _ = await self._with_header(job, path, site)
        return work_folder(job, self.settings, site), job.spec.workdir is not None and not job.own_folder

    async def _read_script(self, path: str) -> str:
        data = await self._files().read(path, 0, MAX_SCRIPT_BYTES)
        if data is None:
            raise InvalidSpec(f"script_path: there is no file {path} on {self._files().name}")
        try:
            return as_source(data.decode(errors="replace").partition("\0")[0], 3 * MAX_SCRIPT_BYTES)
        except ValueError as error:
            raise InvalidSpec(f"script_path: {path} {error}") from None

    async def submit(self, job: Submission) -> JobRef:
        request = await self._request(job)
        if job.looked_at and not self._makes_folders:
            request = request.freeing(job.looked_at.timestamp() - _STALE_SECONDS[self._accounting.exists])
        elif job.looked_at and (twin := await self._open_key(job)):
            return twin
        for folder in request.folders if self._makes_folders else ():
            await self._make(folder)
        try:
            job_id, cluster = await self._admission.submit(request, job.avoid_nodes)
        except GridError as error:
            if error.maybe_done:
                self._unanswered.add(job.token)
            raise
        self._unanswered.discard(job.token)
        self._keys_on(cluster)
        return request.ref(job_id, cluster)

    async def _open_key(self, job: Submission) -> JobRef | None:
        """Free the claim of a job that Slurm has forgotten, or return the twin that has made it since we looked."""
        folder = KeyFolder(self._files(), marks_folder(self.settings, await self._site_for()), job.token)
        if claim := await folder.claim():
            if found := (await self.find([job])).get(job.token):
                if not job.is_known_by(found.fingerprint):
                    raise Rejected(f"The key already names job {found.ref.id}, which has another spec")
                return found.ref
            await folder.free(claim)
        await folder.make()
        return None

    def _key_folder(self, ref: JobRef) -> KeyFolder | None:
        if self._host is None or ref.sealed is False or not (ref.get("marks") and _TOKEN.fullmatch(ref.token)):
            return None
        return KeyFolder(self._host, path_in(ref, ref.get("marks")), ref.token)

    async def _ids_under(self, ref: JobRef, name: str) -> list[str]:
        stem, _, fingerprint = split_job_name(name)
        job = Submission(spec=JobSpec(name=stem or None), token=ref.token, fingerprint=fingerprint)
        found = await self._keys_on(ref.get("cluster")).find([job], thorough=True)
        return [record.job_id for record in found.get(ref.token, ())]

    async def _dismiss(self, ref: JobRef) -> None:
        """Take a job that can never run the program out of the queue."""
        with contextlib.suppress(GridError):
            await self._transport.cancel([ref.id], ref.get("cluster"))

    async def _make(self, folder: str) -> None:
        """Slurm would run the job in /tmp, or fail it without a word."""
        if time.monotonic() - self._made.get(folder, -_FOLDER_MEMORY) >= _FOLDER_MEMORY:
            await self._files().mkdir(folder)
            now = time.monotonic()
            self._made = {path: at for path, at in self._made.items() if now - at < _FOLDER_MEMORY}
            self._made[folder] = now

    def _keys_on(self, cluster: str) -> Keys:
        if cluster not in self._keys:
            self._keys[cluster] = Keys(self._transport, self._accounting, cluster)
        return self._keys[cluster]

    async def find(self, jobs: Sequence[Submission]) -> Mapping[str, Found]:
        # Only a cluster that has taken a job is remembered, so that a mistyped one harms no later look-up.
        places = dict(self._keys)
        for job in () if self.settings.is_rest else jobs:
            for cluster in await self._clusters_of(job):
                places.setdefault(cluster, Keys(self._transport, self._accounting, cluster))
        found: dict[str, Found] = {}
        for cluster, keys in places.items():
            wanted = [job for job in jobs if job.token not in found]
            records = await keys.find([await self._as_named(job) for job in wanted]) if wanted else {}
            present = [job for job in wanted if job.token in records]
            whole = await each(functools.partial(self._first_whole, records, cluster), present, 8)
            if all_cut := [job for job, item in zip(present, whole, strict=True) if not item]:
                # The whole one may have left the queue before a cut one arrived.
                records = await keys.find([await self._as_named(job) for job in all_cut], thorough=True)
                present += (all_cut := [job for job in all_cut if job.token in records])
                whole += await each(functools.partial(self._first_whole, records, cluster), all_cut, 8)
            found |= {job.token: item for job, item in zip(present, whole, strict=True) if item}
        return found

    async def _first_whole(self, records: Mapping[str, list[Record]], cluster: str, job: Submission) -> Found | None:
        """Pass over, and cancel, a job whose script was cut on its way: none of it can ever run."""
        for record in records[job.token]:
            found, size = await self._found(job, record, record.cluster if cluster == "all" else cluster)
            folder = self._key_folder(replace(found.ref, token=job.token).with_seal(True))
            if folder is None:
                return replace(found, sealed=True)
            found = replace(found, sealed=await folder.exists() or (False if self._makes_folders else None))
            in_doubt = size > _CUTTABLE_BYTES or job.token in self._unanswered or len(records[job.token]) > 1
            if not in_doubt or await folder.owner() == record.job_id:
                return found
            if not await folder.is_noted_cut(record.job_id):
                if not seal.is_cut(await self._transport.script_of(record.job_id, found.ref.get("cluster")), job.token):
                    return found
                # Slurm forgets the script long before the job.
                await folder.note_cut(record.job_id)
                await self._dismiss(found.ref)
        return None

    async def _as_named(self, job: Submission) -> Submission:
        """A script on the cluster may name the job in its header."""
        if job.spec.script_path and job.since is None and not job.spec.name:
            with contextlib.suppress(InvalidSpec):
                name = split_job_name(str((await self._request(job)).options["job-name"]))[0]
                return replace(job, spec=job.spec.replace(name=name))
        return job

    async def _clusters_of(self, job: Submission) -> list[str]:
        options = sbatch.job_options(job.spec, job.options, self.settings.defaults)[0]
        if job.spec.script_path:
            with contextlib.suppress(InvalidSpec):
                options = (await self._request(job)).options
        return str(options.get("clusters", "")).split(",")

    async def _found(self, job: Submission, record: Record, cluster: str) -> tuple[Found, int]:
        """Rebuild the reference that the submit gave, and the size of its script. Without the spec, the record does."""
        fingerprint, site = split_job_name(record.name)[2], await self._site_for(job.spec)
        await asyncio.sleep(0)
        if job.is_known_by(fingerprint) and job.spec.has_program:
            with contextlib.suppress(InvalidSpec, Rejected):
                request = await self._request(job)
                # Where a job runs also depends on the settings, which may have changed since.
                if record.workdir in ("", request.options["chdir"]):
                    return Found(request.ref(record.job_id, cluster), fingerprint), len(request.script)
        index = "position" * needs_positions(job.spec, site)
        ref = JobRef(record.job_id).having(cluster=cluster, index=index, marks=marks_folder(self.settings, site))
        return Found(ref, fingerprint), _CUTTABLE_BYTES + 1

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
        folders = {ref.id: folder for ref in unstarted if (folder := self._key_folder(ref)) and self._makes_folders}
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
        folder, is_shared = await self._work_folder(job)
        return (self._files(), folder) if is_shared else None

    async def stage_in(self, job: Submission) -> None:
        await staging.stage_in(self._files(), job.spec, (await self._work_folder(job))[0])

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
            return (await self._site_for()).folder(self.settings.scratch or self.settings.workdir)

        return doctor.diagnose(self._transport, self._accounting, self._host, workdir)

    async def aclose(self) -> None:
        await self._transport.aclose()
        if self._host is not None:
            await self._host.aclose()


def _well_formed(refs: Sequence[JobRef]) -> list[JobRef]:
    """A handle is the user's text, and its id goes into URLs and argument lists."""
    return [ref for ref in refs if (ref.id.isdecimal() and ref.id.isascii()) or _TASK_ID.fullmatch(ref.id)]


def _is_input(spec: JobSpec, path: str) -> bool:
    return any(f"{posixpath.normpath(path)}/".startswith(f"{posixpath.normpath(inside)}/") for inside in spec.inputs)


def _host_for(settings: SlurmSettings) -> Host | None:
    if settings.ssh_url:
        return ssh_host(settings.ssh_url, settings)
    return LocalHost(local_environment()) if settings.files or not settings.is_rest else None
