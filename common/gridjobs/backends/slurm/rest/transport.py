"""Slurm's calls over slurmrestd, v0.0.38 to v0.0.45."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from gridjobs.backends.slurm import sbatch
from gridjobs.backends.slurm.records import Association, Node, Partition, Record
from gridjobs.backends.slurm.request import Request
from gridjobs.backends.slurm.rest import decode
from gridjobs.backends.slurm.rest.client import Client, Json, NoSuchPath, Vague
from gridjobs.backends.slurm.rest.controller import FEW_WITHOUT_STATES, Controller, decoded, is_owner
from gridjobs.backends.slurm.sbatch import Options
from gridjobs.backends.slurm.settings import API_VERSIONS, SlurmSettings
from gridjobs.backends.slurm.transport import Transport, error_from
from gridjobs.concurrency import each
from gridjobs.families.batch.request import DEFAULT_MAX_ARRAY_SIZE
from gridjobs.families.batch.scheduler import Search
from gridjobs.model.errors import GridError, JobNotFound, NoRoom, Rejected, Unavailable, Unsupported
from gridjobs.transport.http.client import read_each

_POLL_SECONDS = 4.0
_COSTLY_POLL_SECONDS = 10.0
_POLICY = "accounting/qos policy"
_ALREADY_OVER = (2017, 2021)


def _body(request: Request, version: int) -> Json:
    if len(request.components) > 1:
        raise Unsupported("A heterogeneous job (hetjob) cannot be sent over REST; use slurm+ssh://")
    options = request.options
    if "clusters" in options:
        raise Unsupported("slurmrestd serves one cluster, so --clusters cannot be sent; use that cluster's own URL")
    # An empty environment is refused.
    variables = {"SLURM_EXPORT_ENV": "ALL", **sbatch.rest_variables(options, version), **request.secrets}
    environment = variables if version < 39 else [f"{name}={value}" for name, value in variables.items()]
    return {"script": request.script, "job": {**sbatch.to_rest(options, version), "environment": environment}}


class RestTransport(Transport):
    actions = frozenset({"hold", "release", "signal", "history", "capacity"})
    by_commands = False

    def __init__(self, settings: SlurmSettings) -> None:
        super().__init__(settings, settings.max_array_size)
        self._client = Client(settings)
        self._controller = Controller(self._client, refresh_seconds=min(3 * (settings.poll_interval or 5), 15))
        self.poll_interval = _POLL_SECONDS
        self.scan_seconds = 86400.0

    def render(self, request: Request) -> dict[str, Any]:
        return _body(request, self.settings.api_version or API_VERSIONS[0])

    async def connect(self) -> None:
        if await self._client.version() < 40:
            # These versions cannot list one user's history alone.
            self.scan_seconds = 3600.0

    async def release(self) -> str:
        meta = (await self._client.slurm("GET", "/ping", "answer")).get("meta") or {}
        release = (meta.get("slurm") or meta.get("Slurm") or {}).get("release", "of an unknown release")
        return f"Slurm {release}, REST v0.0.{await self._client.version()}"

    async def user(self) -> str:
        return await self._client.user()

    async def submit(self, request: Request) -> tuple[str, str]:
        """Slurm has one error for a full quota and for a job above its limits. A tiny job tells them apart."""
        for _ in range(3):
            try:
                return await self._post(request), ""
            except Rejected as error:
                if _POLICY not in str(error).lower():
                    raise
                refusal = error
            tiny = {n: value for n, value in request.options.items() if n in ("account", "partition", "qos", "array")}
            if _POLICY in await self._refusal_of(tiny):
                raise NoRoom(f"The site's limit on submitted jobs is reached ({refusal})")
        raise refusal

    async def _post(self, request: Request) -> str:
        body = _body(request, await self._client.version())
        reply = await self._answer_to(body, request.name)
        if not (job_id := str(decode.number(reply.get("job_id")) or "")):
            raise Unavailable("slurmrestd answered a submit with neither a job id nor an error", maybe_done=True)
        for warning in reply.get("warnings") or ():
            if "unknown field" in str(warning.get("description")).lower():
                where = warning.get("source") or "a part"
                await self.cancel([job_id], "")
                raise Rejected(f"Job {job_id} was withdrawn, as slurmrestd left out {where}: {warning['description']}")
        self.pass_on(reply.get("job_submit_user_msg") or "")
        name = str(request.options["job-name"])
        self._controller.remember(Record(id=job_id, state=("PENDING",), name=name, user=await self.user()))
        return job_id

    async def _answer_to(self, body: dict[str, Any], name: str) -> Json:
        """A site's filter refuses with the error of a controller that is down, or that has only just come back."""
        for _ in range(2):
            try:
                return await self._client.slurm("POST", "/job/submit", "take the job", json=body)
            except Vague as error:
                if not await self._is_up_without(name):
                    raise
                words = error.words
        raise Rejected(f"The site refused the job, as a submit filter does: {words}")

    async def _is_up_without(self, name: str) -> bool:
        with contextlib.suppress(GridError):
            pings = (await self._client.slurm("GET", "/ping", "answer")).get("pings") or ()
            if any("UP" in (ping.get("pinged"), ping.get("ping")) or ping.get("responding") for ping in pings):
                return all(record.name != name for record in await self._controller.named(await self.user()))
        return False

    async def submit_limits(self) -> list[Association]:
        return list(map(decode.association, (await self._client.database("/associations")).get("associations") or ()))

    async def clock(self) -> float | None:
        with contextlib.suppress(Rejected):
            statistics = (await self._client.slurm("GET", "/diag", "tell the time")).get("statistics") or {}
            return decode.number(statistics.get("req_time"))
        return None

    async def _refusal_of(self, options: Options) -> str:
        """Return Slurm's first objection to a job that it cannot accept: REST has no other way to ask for limits.

        Slurm checks the excluded nodes after the array and the quota, and before it gives out an id.
        """
        never: Options = {"job-name": "gridjobs-probe", "exclude": "gridjobs-no-such-node", "hold": True, "time": "1"}
        probe = Request(components=[{**options, **never, "chdir": "/tmp", "output": "/dev/null"}], script="#!/bin/sh\n")
        try:
            await self.cancel([await self._post(probe)], "")
        except (Rejected, NoRoom) as error:
            return str(error).lower()
        return ""

    async def max_array_size(self) -> int:
        fits, too_many = 0, DEFAULT_MAX_ARRAY_SIZE + 1
        size = DEFAULT_MAX_ARRAY_SIZE
        while fits + 1 < too_many:
            if "invalid job array" in await self._refusal_of({"array": f"0-{size - 1}"}):
                too_many = size
            else:
                fits = size
            size = (fits + too_many) // 2
        return fits

    async def current(self, ids: Collection[str], cluster: str) -> Mapping[str, Sequence[Record]]:
        self._check_local(cluster)
        records = await self._controller.current(ids)
        is_cheap = self._controller.has_states or len(ids) <= FEW_WITHOUT_STATES
        # The share of a core that polls take does not grow past that for 5,000 jobs.
        self.poll_interval = max(_POLL_SECONDS, len(ids) / 1250) if is_cheap else _COSTLY_POLL_SECONDS
        return records

    def _check_local(self, cluster: str) -> None:
        if cluster:
            raise Unsupported(f"The job is on cluster {cluster}, and slurmrestd serves only its own; use slurm+ssh://")

    async def live(self, user: str | None, cluster: str) -> list[Record]:
        return [record for record in await self._controller.everything() if is_owner(user, record)]

    async def named(self, cluster: str) -> Collection[Record]:
        return await self._controller.named(await self.user())

    async def comments(self) -> Mapping[str, str]:
        jobs = (await self._client.slurm("GET", "/jobs", "list the jobs"))["jobs"]
        return {str(decode.number(job.get("array_job_id")) or job["job_id"]): job.get("comment") or "" for job in jobs}

    async def _past(self, queries: Sequence[str]) -> list[Record]:
        async def ask(query: str) -> list[Record]:
            reply = await self._client.database(f"/jobs?{query}")
            return await decoded(reply.get("jobs") or (), decode.past_job)

        return list(itertools.chain.from_iterable(await read_each(ask, queries, limit=2)))

    async def ended(self, ids: Collection[str], cluster: str) -> list[Record]:
        return await self._past(await self._client.lists("step", list(ids)))

    async def history(self, search: Search) -> list[Record]:
        # Several filters are broken, and `groups` ends the server. Without submit_time, held jobs are left out.
        filters = {"account": search.account, "partition": search.partition}
        if await self._client.version() >= 40:
            filters |= {"users": search.user, "cluster": search.cluster}
        query = f"submit_time=now-{math.ceil(search.age)}seconds&skip_steps=true"
        query += "".join(f"&{name}={quote(value, safe='')}" for name, value in filters.items() if value)
        names = await self._client.lists("job_name", search.names)
        records = await self._past([f"{query}&{batch}" for batch in names] or [query])
        return [record for record in records if is_owner(search.user, record)]

    async def cancel(self, ids: Sequence[str], cluster: str) -> Mapping[str, GridError]:
        self._check_local(cluster)
        if len(ids) > 1 and await self._client.version() >= 40:
            with contextlib.suppress(NoSuchPath):
                reply = await self._client.slurm("DELETE", "/jobs/", "cancel jobs", json={"jobs": list(ids)})
                if not _failures(reply, ignore=_ALREADY_OVER):
                    return {}
        errors = await each(self._cancel_one, ids, limit=4)
        return {job_id: error for job_id, error in zip(ids, errors, strict=True) if error}

    async def _cancel_one(self, job_id: str) -> GridError | None:
        try:
            await self._act("DELETE", f"/job/{job_id}", f"cancel job {job_id}")
        except JobNotFound:
            return None
        except Rejected as error:
            return None if "already complet" in str(error) else error
        return None

    async def _act(self, method: str, path: str, doing: str, **request: Any) -> None:
        if failures := _failures(await self._client.slurm(method, path, doing, **request)):
            raise error_from(failures[0], doing)

    async def control(self, action: str, job_id: str, cluster: str) -> None:
        self._check_local(cluster)
        try:
            await self._act("POST", f"/job/{job_id}", f"{action} job {job_id}", json={"hold": action == "hold"})
        except Rejected as error:
            # v0.0.38 calls every update of an array failed, and adds a cause only if there is one.
            if not re.search(r"job array update from \S+ failed(: Job has already finished)?$", str(error)):
                raise
        self._controller.forget(job_id)

    async def signal(self, job_id: str, cluster: str, name: str) -> None:
        self._check_local(cluster)
        await self._act("DELETE", f"/job/{job_id}?signal=SIG{name}", f"signal job {job_id}")

    async def machines(self) -> tuple[list[Partition], list[Node]]:
        also_hidden = "?flags=ALL" if await self._client.version() >= 40 else ""
        partitions = await self._client.slurm("GET", f"/partitions{also_hidden}", "list the partitions")
        # Any flag would replace the default ones, which show hidden nodes and the GPUs that are in use.
        nodes = await self._client.slurm("GET", "/nodes", "list the nodes")
        return list(map(decode.partition, partitions["partitions"])), list(map(decode.node, nodes["nodes"]))

    async def aclose(self) -> None:
        await self._client.aclose()


def _failures(reply: Json, ignore: Collection[int] = ()) -> list[str]:
    """A failed cancel still answers 200, with the reason in a list of its own."""
    errors = (entry.get("error") or {} for entry in reply.get("status") or ())
    return [str(error.get("message")) for error in errors if error.get("code") and error["code"] not in ignore]
