"""From a key's token to its job: on whichever cluster that went to, and never one whose script was cut."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import posixpath
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gridjobs.backend import Found, Submission
from gridjobs.concurrency import each
from gridjobs.families.batch.accounting import Accounting
from gridjobs.families.batch.keys import Keys
from gridjobs.families.batch.notes import Notes
from gridjobs.families.batch.preparing import Preparer
from gridjobs.families.batch.records import Record
from gridjobs.families.batch.request import Request
from gridjobs.families.batch.scheduler import AnyScheduler
from gridjobs.families.batch.seals import KeyFolder, UsedKeys
from gridjobs.launch import seal
from gridjobs.model import JobRef, JobSpec, split_job_name
from gridjobs.model.errors import GridError, InvalidSpec, Rejected
from gridjobs.transport.hosts import Host

# A shorter script travels in one piece.
_CUTTABLE_BYTES = 16 * 1024
_CLUSTER = re.compile(r"\w[\w.-]*", re.ASCII)
# The clusters that the site has chosen for jobs, and those that the user has.
_ROUTED, _NAMED = "clusters1", "named-clusters1"


class Lookup:
    def __init__(
        self, host: Host | None, scheduler: AnyScheduler, past: Accounting, preparer: Preparer, notes: Notes | None
    ) -> None:
        self._notes = notes
        self.is_id = scheduler.id_pattern.fullmatch
        self._host = host
        self._scheduler = scheduler
        self._accounting = past
        self._preparer = preparer
        # Only a cluster that has taken a job is remembered, so that a mistyped one harms no later look-up.
        self._keys = {"": Keys(scheduler, past, "", UsedKeys(host, self._own_marks) if host else None)}
        self.unanswered: set[str] = set()
        """Tokens whose submit got no answer."""

    async def _own_marks(self) -> str | None:
        folder = await self._preparer.marks_folder()
        return folder if self._preparer.makes_folders else None

    def _keys_on(self, cluster: str) -> Keys:
        return self._keys.get(cluster) or Keys(self._scheduler, self._accounting, cluster)

    async def _routes_folder(self, name: str = _ROUTED) -> str:
        return posixpath.join(posixpath.dirname(await self._preparer.marks_folder()), name)

    async def went_to(self, cluster: str, request: Request) -> None:
        """Note a job's cluster. Where the site chose it, other processes have no other way to know it at once."""
        if cluster not in self._keys:
            self._keys[cluster] = self._keys_on(cluster)
            if self._host:
                with contextlib.suppress(GridError):
                    folder = await self._routes_folder(_NAMED if request.clusters else _ROUTED)
                    await self._host.mkdir(posixpath.join(folder, cluster))

    async def other_clusters(self) -> list[str]:
        host, folders = self._host, [await self._routes_folder(name) for name in (_ROUTED, _NAMED)]
        names = {name for folder in folders for name in await host.names(folder)} if host else set()
        return sorted(filter(_CLUSTER.fullmatch, names))

    async def _routed_to(self) -> list[str]:
        with contextlib.suppress(Rejected):
            names = await self._host.names(await self._routes_folder()) if self._host else []
            return [name for name in names if _CLUSTER.fullmatch(name)]
        return []

    async def find(self, jobs: Sequence[Submission]) -> Mapping[str, Found]:
        places = dict(self._keys)
        for job in jobs if self._scheduler.by_commands else ():
            places |= {name: self._keys_on(name) for name in await self._clusters_of(job) if name not in places}
        routed = [name for name in await self._routed_to() if name not in places] if self._scheduler.by_commands else []
        found: dict[str, Found] = {}
        for cluster in (*places, *routed):
            if wanted := [job for job in jobs if job.token not in found]:
                # A cluster to which the site once sent jobs may be gone.
                with contextlib.suppress(*([Rejected] if cluster in routed else [])):
                    found |= await self._find_on(places.get(cluster) or self._keys_on(cluster), cluster, wanted)
        return found

    async def _find_on(
        self, keys: Keys, cluster: str, jobs: Sequence[Submission], *, thorough: bool = False
    ) -> dict[str, Found]:
        records = await keys.find([await self._as_named(job) for job in jobs], thorough=thorough)
        if self._notes:
            unknown = [job.token for job in jobs if job.token not in records]
            noted = zip(unknown, await each(self._noted, unknown, 8), strict=True)
            records = {**records, **{token: notes for token, notes in noted if notes}}
        present = [job for job in jobs if job.token in records]
        whole = await each(functools.partial(self._first_whole, records, cluster), present, 8)
        found = {job.token: item for job, item in zip(present, whole, strict=True) if item}
        if not thorough and (all_cut := [job for job in present if job.token not in found]):
            # The whole one may have left the queue before a cut one arrived.
            found |= await self._find_on(keys, cluster, all_cut, thorough=True)
        return found

    async def _noted(self, token: str) -> list[Record]:
        """Find by its claim a job that is no longer in the queue, and not yet or never in the history."""
        assert self._host is not None
        assert self._notes is not None
        owner = await KeyFolder(self._host, await self._preparer.marks_folder(), token).owner()
        notes = await self._notes.of(JobRef(owner, token)) if owner and self.is_id(owner) else []
        return [*notes[:1]]

    async def _first_whole(self, records: Mapping[str, list[Record]], cluster: str, job: Submission) -> Found | None:
        """Pass over, and cancel, a job whose script was cut on its way: none of it can ever run."""
        for record in records[job.token]:
            found, size = await self._found(job, record, await self._cluster_of(record, cluster))
            if self._host is None:
                return replace(found, sealed=True)
            folder = KeyFolder(self._host, await self._preparer.marks_folder(), job.token)
            found = replace(found, sealed=await folder.exists() or (False if self._preparer.makes_folders else None))
            if not found.sealed and await self._has_left_nothing(job, record, found.ref):
                # It is then missed aloud. Read as a job without the seal, it would seem to have had no result.
                found = replace(found, sealed=True)
            in_doubt = size > _CUTTABLE_BYTES or job.token in self.unanswered or len(records[job.token]) > 1
            if not in_doubt or await folder.owner() == record.job_id:
                return found
            if not await folder.is_noted_cut(record.job_id):
                if not seal.is_cut(await self._scheduler.script_of(record.job_id, found.ref.get("cluster")), job.token):
                    return found
                # A scheduler forgets the script long before the job.
                await folder.note_cut(record.job_id)
                await self.dismiss(found.ref)
        return None

    async def _has_left_nothing(self, job: Submission, record: Record, ref: JobRef) -> bool:
        """Say whether a job is so old that its closing line has been cleared away, and its log is gone too."""
        if self._host is None or not (record.is_over and 0 < record.ended < time.time() - seal.KEPT_DAYS * 86400):
            return False

        async def record_of(*_: object) -> Record:
            return record

        ref = replace(ref, indices=job.spec.array.indices if job.spec.array else ())
        with contextlib.suppress(Rejected):
            paths, _ = await self._scheduler.output_files(self._host, record_of, ref, next(iter(ref.indices), None))
            return bool(paths) and await self._host.read(paths[0], 0, 1) is None
        return False

    async def _cluster_of(self, record: Record, asked: str) -> str:
        if asked:
            return record.cluster if asked == "all" else asked
        return record.cluster if record.cluster and await self._scheduler.is_elsewhere(record.cluster) else ""

    async def _as_named(self, job: Submission) -> Submission:
        """A script on the cluster may name the job in its header."""
        if job.spec.script_path and job.since is None and not job.spec.name:
            with contextlib.suppress(InvalidSpec):
                name = split_job_name((await self._preparer.request(job)).name)[0]
                return replace(job, spec=job.spec.replace(name=name))
        return job

    async def _clusters_of(self, job: Submission) -> list[str]:
        if job.spec.script_path:
            with contextlib.suppress(InvalidSpec):
                return (await self._preparer.request(job)).clusters.split(",")
        return self._scheduler.clusters_of(job).split(",")

    async def _found(self, job: Submission, record: Record, cluster: str) -> tuple[Found, int]:
        """Rebuild the reference that the submit gave, and the size of its script. Without the spec, the record does."""
        fingerprint = split_job_name(record.name)[2]
        await asyncio.sleep(0)
        if job.is_known_by(fingerprint) and job.spec.has_program:
            with contextlib.suppress(InvalidSpec, Rejected):
                request = await self._preparer.request(job)
                # Where a job runs also depends on the settings, which may have changed since.
                if record.workdir in ("", request.workdir):
                    return Found(request.ref(record.job_id, cluster), fingerprint), len(request.script)
        index = self._scheduler.numbering(job.spec, await self._preparer.site(job.spec))
        ref = JobRef(record.job_id).having(cluster=cluster, index=index, marks=await self._preparer.marks_folder())
        return Found(ref, fingerprint), _CUTTABLE_BYTES + 1

    async def open_key(self, job: Submission, host: Host) -> JobRef | None:
        """Free the claim of a job that is forgotten, or return the twin that has made it since we looked."""
        folder = KeyFolder(host, await self._preparer.marks_folder(), job.token)
        if claim := await folder.claim():
            if found := (await self.find([job])).get(job.token):
                if not job.is_known_by(found.fingerprint):
                    raise Rejected(f"The key already names job {found.ref.id}, which has another spec")
                return found.ref
            await folder.free(claim)
        await folder.make()
        return None

    async def ids_under(self, ref: JobRef, name: str) -> list[str]:
        """Return the ids of all jobs, live or ended, with this one's token. `name` is its own in full."""
        stem, _, fingerprint = split_job_name(name)
        job = Submission(spec=JobSpec(name=stem or None), token=ref.token, fingerprint=fingerprint)
        found = await self._keys_on(ref.get("cluster")).find([job], thorough=True)
        return [record.job_id for record in found.get(ref.token, ())]

    async def dismiss(self, ref: JobRef) -> None:
        """Take a job that can never run the program out of the queue."""
        with contextlib.suppress(GridError):
            await self._scheduler.cancel([ref.id], ref.get("cluster"))
