"""Slurm's calls through sbatch, squeue, sacct, scancel, scontrol and sinfo."""

from __future__ import annotations

import asyncio
import math
import re
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gridjobs.backends.slurm import sbatch
from gridjobs.backends.slurm.commands import decode, site_defaults
from gridjobs.backends.slurm.commands.suite import SUITE, failure
from gridjobs.backends.slurm.records import Association, Node, Partition, Record
from gridjobs.backends.slurm.request import Request
from gridjobs.backends.slurm.settings import SlurmSettings
from gridjobs.backends.slurm.transport import Transport, error_from
from gridjobs.families.batch.commands import Runner, batches, plain
from gridjobs.families.batch.records import for_ids
from gridjobs.families.batch.request import DEFAULT_MAX_ARRAY_SIZE
from gridjobs.families.batch.scheduler import NoAccounting, Search
from gridjobs.model.errors import GridError, JobNotFound, Rejected, Unavailable, Unsupported
from gridjobs.transport.hosts import Host
from gridjobs.transport.http.credentials import Once

_SUBMITTED = re.compile(r"Submitted batch job (\d+)(?: on cluster ([\w.-]+))?", re.ASCII)
_PARSABLE = re.compile(r"^(\d+)(?:;([\w.-]+))?$", re.ASCII | re.MULTILINE)
_NOT_CANCELLED = re.compile(r"error on job id (\d+\w*): (?!.*already complet|Invalid job id)(.+)")
# Unless states are named, sacct leaves out a job that was cancelled before it was eligible to run.
_ALL_STATES = "PD,R,S,RQ,CD,CA,F,TO,NF,PR,BF,DL,OOM"
# While the controller's queue is full, sbatch tries again for two minutes. It must be over before we look for the job.
_SBATCH_SECONDS = 200


def _on(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def _for_sbatch(request: Request) -> tuple[list[str], str]:
    """Return the command line and the script."""
    # NIL keeps the submitter's variables out of the job. The options are all here, so the script's are not read.
    ours: sbatch.Options = {"export": "NIL", "ignore-pbs": True}
    components = [component | ours for component in request.components]
    if len(components) == 1:
        return ["sbatch", *sbatch.to_arguments(components)], request.script
    # On the command line, a later component's options would also reach those before it.
    first, _, rest = request.script.partition("\n")
    return ["sbatch", *sbatch.to_arguments([ours])], "\n".join([first, *sbatch.to_directives(components), rest])


class CommandTransport(Transport):
    actions = frozenset({"hold", "release", "suspend", "resume", "requeue", "signal", "history", "capacity"})
    makes_folders = True

    def __init__(self, settings: SlurmSettings, host: Host) -> None:
        super().__init__(settings, settings.max_array_size)
        self._host = host
        self._runner = Runner(SUITE, host, settings.bin_dir)
        self._site_defaults = Once(self._read_site_defaults)
        self._names: dict[str, str] = {}
        self._config: str | None = None
        self._zone_offset: int | None = None
        self._own_rows: dict[int, Record] = {}

    def render(self, request: Request) -> dict[str, Any]:
        return dict(zip(("command", "script"), _for_sbatch(request), strict=True))

    async def release(self) -> str:
        return f"Slurm {await self._runner.release() or 'of an unknown release'}"

    async def user(self) -> str:
        return await self._runner.user(self.settings.address.username)

    async def _read_site_defaults(self) -> site_defaults.SiteDefaults:
        is_ours_to_do = self.settings.site_defaults and await self._runner.sets_variables()
        return site_defaults.SiteDefaults(await site_defaults.variables_on(self._host) if is_ours_to_do else {})

    async def completed(self, request: Request) -> Request:
        return (await self._site_defaults.get()).under(request)

    async def submit(self, request: Request) -> tuple[str, str]:
        line, script = _for_sbatch(request)
        done = await self._runner.run(
            line,
            stdin=script,
            secrets=request.secrets,
            timeout=_SBATCH_SECONDS,
            folders=request.unmade,
        )
        out = plain(done.out)
        # A site's wrapper may add --parsable, but a bare number may also be its banner's: then we look the job up.
        answers = set(_SUBMITTED.findall(out) or (_PARSABLE.findall(out) if done.code == 0 else ()))
        if len(answers) == 1:
            job_id, cluster = answers.pop()
            if _SUBMITTED.search(out) or await self._is_named(job_id, cluster, request):
                self.pass_on(" ".join(re.findall(r"^sbatch: (?!error)(?:lua: )?(.+)", plain(done.err), re.MULTILINE)))
                return job_id, cluster
        if done.code == 0 or answers:
            raise Unavailable(f"sbatch named no job: {' '.join(out.split())[-300:]}", maybe_done=True)
        error = failure(done, "take the job")
        if isinstance(error, Rejected) and "Unspecified error" in done.err:
            raise Rejected(f"{error}; a site's submit filter refuses in these words")
        raise error

    async def is_elsewhere(self, cluster: str) -> bool:
        own = re.search(r"^ClusterName\s*=\s*(\S+)", await self._configuration(), re.MULTILINE)
        return own is not None and own[1].lower() != cluster.lower()

    async def script_of(self, job_id: str, cluster: str) -> str:
        done = await self._runner.run(["scontrol", *_on(cluster), "write", "batch_script", job_id, "-"])
        if done.code and isinstance(error := failure(done, "show a job's script"), Unavailable):
            raise error
        # Whatever a site's wrapper prints comes first.
        return "" if done.code else "".join(plain(done.out).partition("#!")[1:])

    async def _is_named(self, job_id: str, cluster: str, request: Request) -> bool:
        try:
            records = await self._squeue([f"--jobs={job_id}", *_on(cluster)])
        except GridError:
            return bool(cluster)  # A bare number is then looked up by its key.
        return any(record.name == request.name for record in records)

    async def _table(self, argv: Sequence[str], doing: str) -> str:
        done = await self._runner.run(argv)
        text = done.out
        if "accounting storage is disabled" in (done.err + text[:2000]).lower():
            raise NoAccounting
        # sacct can lose its database and still print a header and exit with 0.
        if done.code or not decode.has_header(text) or "sacct: error" in done.err:
            if done.code == 127 and argv[0] == "sacct":
                raise NoAccounting
            error = failure(done, doing)
            if argv[0] == "sacct" and isinstance(error, Rejected):
                raise Rejected(f"{error}; if the site keeps sacct from its users, set accounting=false")
            raise error
        return plain(text)

    async def _squeue(self, selection: Sequence[str]) -> list[Record]:
        argv = ["squeue", "--all", "--array", "--states=all", *selection]
        try:
            text = await self._table([*argv, f"--Format={decode.layout(decode.QUEUE_COLUMNS)}"], "report on jobs")
        except JobNotFound:
            return []
        known = self._own_rows if "--me" in selection else None
        return await asyncio.to_thread(decode.queue, text, await self._zone(), known)

    async def current(self, ids: Collection[str], cluster: str) -> Mapping[str, Sequence[Record]]:
        # With two ids squeue loads everybody's jobs, and without --local it first asks about federations.
        selection = f"--jobs={next(iter(ids))}" if len(ids) == 1 else "--me"
        listed = await self._squeue([selection, *(_on(cluster) or ["--local"])])
        found = await asyncio.to_thread(for_ids, listed, ids)
        moved = [job_id for job_id, records in found.items() if any("REVOKED" in r.state for r in records)]
        for batch in batches([*moved, *(job_id for job_id in ids if job_id not in found and len(ids) > 1)]):
            found |= for_ids(await self._squeue([f"--jobs={','.join(batch)}", *_on(cluster)]), batch)
        return found

    async def live(self, user: str | None, cluster: str) -> list[Record]:
        return await self._squeue([*([f"--user={user}"] if user else []), *_on(cluster)])

    async def named(self, cluster: str) -> Collection[Record]:
        return await self._squeue(["--me", *_on(cluster)])

    async def comments(self) -> Mapping[str, str]:
        # Not among the columns of a poll, where a line break in a comment would hide the job.
        argv = ["squeue", "--all", "--me", "--states=all", f"--Format={decode.layout(decode.COMMENT_COLUMNS)}"]
        return decode.comments(await self._table(argv, "report on jobs"))

    async def _sacct(self, selection: Sequence[str]) -> list[Record]:
        files = ("StdOut", "StdErr") if await self._runner.release() >= "24.05" else ()
        columns = (*decode.PAST_COLUMNS[:-1], *files, decode.PAST_COLUMNS[-1])
        argv = ["sacct", "--parsable", f"--delimiter={decode.SEPARATOR}", "--noconvert", *selection]
        text = await self._table([*argv, f"--format={','.join(columns)}"], "read its accounting")
        records = await asyncio.to_thread(decode.past, text, await self._zone(), columns)
        for uid in {record.cancelled_by for record in records} - {"", *self._names}:
            found = re.search(r"uid=\d+\(([^)]+)\)", (await self._host.run(["id", uid])).out)
            self._names[uid] = found[1] if found else f"user {uid}"
        return [replace(r, cancelled_by=self._names[r.cancelled_by]) if r.cancelled_by else r for r in records]

    async def ended(self, ids: Collection[str], cluster: str) -> list[Record]:
        records = []
        for batch in batches(ids):
            records += await self._sacct([f"--jobs={','.join(batch)}", *_on(cluster)])
        return records

    async def history(self, search: Search) -> list[Record]:
        filters = {"user": search.user, "accounts": search.account, "partition": search.partition}
        selection = ["--allocations", f"--starttime=now-{math.ceil(search.age)}seconds", *_on(search.cluster)]
        selection += ["--endtime=now+60seconds", f"--state={_ALL_STATES}"]
        selection += [f"--{name}={value}" for name, value in filters.items() if value]
        selection += ["--allclusters"] if search.all_clusters and not search.cluster else []
        selection += ["--allusers"] if search.user is None else []
        records = []
        for names in [[f"--name={','.join(batch)}"] for batch in batches(search.names)] or [[]]:
            records += await self._sacct([*selection, *names])
        return records

    async def cancel(self, ids: Sequence[str], cluster: str) -> Mapping[str, GridError]:
        refusals: dict[str, GridError] = {}
        for batch in batches(ids):
            done = await self._runner.run(["scancel", *_on(cluster), *batch])
            found = _NOT_CANCELLED.findall(done.err)
            if done.code and "error on job id" not in done.err:
                raise failure(done, "cancel jobs")
            refusals |= {job_id: error_from(words, f"cancel job {job_id}") for job_id, words in found}
        return refusals

    async def _act(self, argv: Sequence[str], doing: str) -> None:
        done = await self._runner.run(argv)
        # For an array of which some tasks have ended, scontrol fails and yet has done the rest.
        if (done.code or f"{argv[0]}: error:" in done.err) and ": No error" not in done.err:
            raise failure(done, doing)

    async def control(self, action: str, job_id: str, cluster: str) -> None:
        try:
            await self._act(["scontrol", *_on(cluster), action, job_id], f"{action} job {job_id}")
        except Rejected as error:
            if action in ("suspend", "resume") and "permission denied" in str(error).lower():
                raise Unsupported(f"Slurm lets only its operators {action} a job; try signal STOP or CONT") from None
            raise

    async def signal(self, job_id: str, cluster: str, name: str) -> None:
        await self._act(["scancel", *_on(cluster), "--full", f"--signal={name}", job_id], f"signal job {job_id}")

    async def machines(self) -> tuple[list[Partition], list[Node]]:
        text = await self._table(
            ["sinfo", "--all", "--Node", f"--Format={decode.layout(decode.NODE_COLUMNS)}"], "list nodes"
        )
        return await asyncio.to_thread(decode.machines, text)

    async def submit_limits(self) -> list[Association]:
        columns = "format=Account,User,ParentName,GrpSubmit,MaxSubmit"
        rows = await self._runner.run(["sacctmgr", "-nP", "show", "assoc", columns])
        own = await self._runner.run(["sacctmgr", "-nP", "show", "user", await self.user(), "format=DefaultAccount"])
        return decode.associations(plain(rows.out), own.out.split()[-1:])

    async def clock(self) -> float | None:
        return await self._runner.clock()

    async def _configuration(self) -> str:
        if self._config is None:
            done = await self._runner.run(["scontrol", "show", "config"])
            if done.code and isinstance(error := failure(done, "show its configuration"), Unavailable):
                raise error
            self._config = done.out
            now = re.search(r"data as of (\S+)", done.out)
            stamp = decode.epoch(now[1], 0) if now else 0
            self._zone_offset = round((stamp - time.time()) / 900) * 900 if stamp else 0
        return self._config

    async def _zone(self) -> int:
        """Return the cluster's offset from UTC, where times come in its own zone."""
        if self._zone_offset is None and not await self._runner.sets_variables():
            await self._configuration()
        return self._zone_offset or 0

    async def max_array_size(self) -> int:
        limits = re.findall(r"(?:^MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", await self._configuration(), re.M)
        return min(map(int, limits), default=DEFAULT_MAX_ARRAY_SIZE)
