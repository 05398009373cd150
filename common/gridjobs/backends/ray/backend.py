"""Jobs on a Ray cluster, through its dashboard's REST API."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import re
import shlex
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gridjobs.backend import SCRIPTED_FIELDS, Backend, Capabilities, Check, Chunk, Found, Submission
from gridjobs.backends.ray.nodes import Node, capacity_of, fitted
from gridjobs.backends.ray.request import ENTRYPOINT, FINGERPRINT, ID_PREFIX, package_of, request_for, zipped
from gridjobs.backends.ray.settings import RaySettings
from gridjobs.backends.ray.status import gist, ref_of, status_of
from gridjobs.families.web.logs import WholeLogs
from gridjobs.families.web.many_requests import answers, poll_result
from gridjobs.families.web.replies import Row, asking, created_id, dig, envelope
from gridjobs.families.web.shell import explained, has_seal
from gridjobs.launch.result import TAIL_BYTES
from gridjobs.launch.script import TIME_LIMIT_CODE
from gridjobs.model import Capacity, JobFilter, JobRef, JobState, JobStatus, digest
from gridjobs.model.errors import GridError, InvalidSettings, JobNotFound, Rejected, Unavailable
from gridjobs.transport.http.client import HttpClient, error_for, insist, read_bytes, read_json, segment

if TYPE_CHECKING:
    import httpx

_JOBS = "/api/jobs/"
# The listing holds every job since the head started, so up to this many are asked for one by one.
_FEW = 3
_REMOVES = "gridjobs/removes"
_REMOVE = "import ray, sys; ray.kill(ray.get_actor(sys.argv[1], 'SUPERVISOR_ACTOR_RAY_NAMESPACE'))"
_RUN_BEGINS = re.compile(rb"\tINFO job_manager\.py:\d+ -- Runtime env is setting up\.\n")


class _NotText(Rejected):
    """The jobs API cannot send a log that is not UTF-8."""


def _read(response: httpx.Response) -> Any:
    """Ray's errors are tracebacks, and it answers 500 also where the request is at fault."""
    if response.status_code in (400, 500):
        words = gist(response.text)
        if "UnicodeDecodeError" in words:
            raise _NotText(words)
        # For an id that is taken, the core looks the job up.
        if "Request failed with status code 400" in response.text and "already exists" not in words:
            raise Rejected(f"Ray refused the request: {words}")
        raise error_for(response, words)
    return read_json(response)


class RayBackend(Backend[RaySettings]):
    capabilities = Capabilities(
        fields=SCRIPTED_FIELDS | {"labels", "image", "cpus", "memory", "gpus", "gpu_type", "time_limit"},
        actions=frozenset({"jobs", "history", "capacity"}),
        filters=frozenset({"labels"}),
        why_not={
            "secrets": "Ray shows a job's variables to everyone who can list jobs; keep them in a file on the cluster",
            **dict.fromkeys(("nodes", "tasks"), "a Ray job is one program, which starts its own tasks on other nodes"),
            "delete": "Ray can bring back the record of a job that has just ended; use `ray job delete` later",
            "partition": "choose nodes with options={'ray': {'label_selector': {...}}}",
            "inputs": "give an archive's URL as options={'ray': {'runtime_env': {'working_dir': ...}}}",
        },
    )
    poll_interval = 2.0
    # Ray refuses an id that is taken, so a resend can do no harm.
    settle_time = 0.0
    # Ray serves the very file that the job writes.
    output_lags = False

    def __init__(self, settings: RaySettings) -> None:
        super().__init__(settings)
        self._http = HttpClient(settings, sign_in=self._sign_in, read=_read)
        self._logs = WholeLogs(self._log)

    async def _sign_in(self) -> Mapping[str, str]:
        token = self.settings.token.get_secret_value() if self.settings.token else ""
        if path := self.settings.token_file:
            try:
                token = await asyncio.to_thread(lambda: Path(path).expanduser().read_text("utf-8-sig"))
            except (OSError, UnicodeError) as error:
                raise InvalidSettings(f"Cannot read token_file {path}: {type(error).__name__}") from None
        return {"Authorization": f"Bearer {token.strip()}"} if token.strip() else {}

    async def _version(self) -> Row:
        with asking(self.settings.url):
            version: Row = await self._http.call("GET", "/api/version", read=lambda r: envelope(r, "ray_version"))
        return version

    async def _session(self) -> str:
        """Return a mark that is new each time the head starts afresh."""
        name = (await self._version()).get("session_name")
        return digest(name, 6) if name else ""

    async def _nodes(self) -> list[Node]:
        with asking(self.settings.url):
            alive = {"filter_keys": "state", "filter_predicates": "=", "filter_values": "ALIVE"}
            reply = await self._http.call("GET", "/api/v0/nodes", params={"detail": 1, "limit": 10_000, **alive})
        if not (rows := dig(reply, "data", "result", "result")):
            raise Unavailable("The Ray cluster lists no live node")
        return [Node.read(row) for row in rows]

    async def _all(self) -> list[Row]:
        with asking(self.settings.url):
            records = await self._http.call("GET", _JOBS)
        if not isinstance(records, list):
            raise Unavailable(f"{self.settings.url} gave no list of jobs")
        return [record for record in records if record.get("submission_id")]

    async def _about(self, job_id: str, method: str = "GET", action: str = "") -> Row | None:
        """Make a request about one job, and return None if Ray does not know it."""
        ask = functools.partial(self._http.call, method, f"{_JOBS}{segment(job_id)}{action}")
        reply: Row | None = None
        with contextlib.suppress(JobNotFound):
            try:
                reply = await ask()
            except JobNotFound as error:
                # An ingress answers 404 too while the head is away, and the head may be back by now.
                if "does not exist" not in str(error):
                    await self._version()
                    reply = await ask()
        return reply

    async def _records(self, ids: Collection[str]) -> Mapping[str, Row | Unavailable | None]:
        if len(ids) > _FEW:
            return {record["submission_id"]: record for record in await self._all()}
        return await answers(self._about, ids, repeat=len(ids) > 1)

    def render(self, job: Submission) -> Row:
        return request_for(job)

    async def send_code(self, job: Submission) -> None:
        path = f"/api/packages/gcs/{package_of(job)}"
        try:
            await self._http.call("GET", path, read=read_bytes)
        except JobNotFound:
            content = await asyncio.to_thread(zipped, job.shipment.archive)
            await self._http.call("PUT", path, content=content, read=read_bytes)

    async def submit(self, job: Submission) -> JobRef:
        request, spec = request_for(job), job.spec
        if spec.cpus or spec.gpus or spec.memory:
            request = fitted(request, job, await self._nodes(), autoscaling=self.settings.autoscaling)
        session = await self._session()
        reply = await self._http.call("POST", _JOBS, json=request)
        return JobRef(created_id(dig(reply, "submission_id"))).having(head=session)

    async def find(self, jobs: Sequence[Submission]) -> Mapping[str, Found]:
        tokens = {ID_PREFIX + job.token: job.token for job in jobs}
        records = {}
        for job_id, record in (await self._records(tokens)).items():
            if isinstance(record, Unavailable):
                raise record
            if record and job_id in tokens:
                records[job_id] = record
        session = await self._session() if records else ""
        return {
            tokens[job_id]: Found(
                JobRef(job_id).having(head=session),
                dig(record, "metadata", FINGERPRINT) or "",
                has_seal(dig(record, "runtime_env", "env_vars", "GRID_SCRIPT")),
            )
            for job_id, record in records.items()
        }

    def _status(self, ref: JobRef, record: Row) -> JobStatus:
        return status_of(self.handle(ref), record, f"{self.settings.base_url}/#/jobs/{segment(ref.id)}")

    async def status(self, refs: Sequence[JobRef]) -> Mapping[JobRef, JobStatus | GridError]:
        records = await self._records({ref.id for ref in refs})
        statuses = {
            ref: record if isinstance(record, Unavailable) else self._status(ref, record)
            for ref in refs
            if (record := records.get(ref.id))
        }
        if missing := [ref for ref in refs if ref not in statuses and ref.get("head")]:
            statuses |= await self._forgotten(missing)
        return await poll_result(refs, statuses, self._explain)

    async def _forgotten(self, refs: Sequence[JobRef]) -> dict[JobRef, JobStatus | Unavailable]:
        try:
            session = await self._session()
        except Unavailable as error:
            return dict.fromkeys(refs, error)
        reason = "the Ray head was restarted, which ends and forgets all its jobs"
        lost = [ref for ref in refs if session and session != ref.get("head")]
        return {ref: JobStatus(handle=self.handle(ref), state=JobState.LOST, reason=reason) for ref in lost}

    async def _explain(self, ref: JobRef, failure: JobStatus) -> JobStatus:
        if ref.sealed or failure.exit_code != TIME_LIMIT_CODE:
            return failure
        return explained(failure, await self._logs.tail(ref, TAIL_BYTES))

    async def cancel(self, ref: JobRef) -> None:
        record = await self._about(ref.id, "POST", "/stop") and await self._about(ref.id)
        if record and record.get("status") == "PENDING":
            await self._remove(record)

    async def _remove(self, record: Row) -> None:
        """End a waiting job. Ray leaves it waiting after a stop, and starts its command once resources come free.

        The REST API has no call for this, so a small job on the head ends the waiting job's supervisor.
        """
        job_id = record["submission_id"]
        request = {
            "submission_id": f"{ID_PREFIX}remove-" + digest(f"{job_id} {record.get('start_time')}", 16),
            "entrypoint": shlex.join(["python", "-c", _REMOVE, f"_ray_internal_job_actor_{job_id}"]),
            "metadata": {_REMOVES: job_id},
        }
        try:
            await self._http.call("POST", _JOBS, json=request)
        except Unavailable as error:
            if "already exists" not in str(error):
                raise

    async def _log(self, ref: JobRef) -> tuple[bytes, int]:
        try:
            data = (dig(await self._http.call("GET", f"{_JOBS}{segment(ref.id)}/logs"), "logs") or "").encode()
        except _NotText:
            node = dig(await self._about(ref.id), "driver_node_id")
            where = {"node_id": node, "filename": f"job-driver-{ref.id}.log", "lines": -1}
            raw = await self._http.call("GET", "/api/v0/logs/file", params=where, read=read_bytes)
            # As the jobs API does, so that a cursor holds for both.
            data = raw.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        # The log of a deleted job stays, ahead of the next run under its id. Ray's echo can land amid the output.
        begins = max((match.end() for match in _RUN_BEGINS.finditer(data)), default=0) if ref.token else 0
        return data[begins:].replace(f"Running entrypoint for job {ref.id}: {ENTRYPOINT}\n".encode(), b"", 1), 0

    async def read(self, ref: JobRef, element: int | None, cursor: str | None, *, ended: bool) -> Chunk:
        return await self._logs.read(ref, cursor)

    async def tail(self, ref: JobRef, element: int | None, size: int) -> bytes:
        return await self._logs.tail(ref, size)

    async def attach(self, native_id: str) -> JobRef:
        return ref_of({"submission_id": native_id})

    async def listing(self, wanted: JobFilter, *, history: bool) -> AsyncIterator[JobStatus]:
        for record in sorted(await self._all(), key=lambda record: record.get("start_time") or 0, reverse=True):
            labels = record.get("metadata") or {}
            if _REMOVES not in labels and (wanted.labels or {}).items() <= labels.items():
                yield self._status(ref_of(record), record)

    async def capacity(self) -> Capacity:
        # The report on usage rewrites the names of cards, so those come from the nodes.
        nodes, report = await self._nodes(), None
        # A head that lists its nodes takes jobs, also while it cannot say what is free.
        with contextlib.suppress(JobNotFound, Unavailable):
            report = await insist(functools.partial(self._http.call, "GET"), "/api/cluster_status")
        usage = dig(report, "data", "clusterStatus", "loadMetricsReport", "usageByNode") or {}
        return capacity_of(nodes, usage, autoscaling=self.settings.autoscaling)

    async def diagnose(self) -> AsyncIterator[Check]:
        mode = await self._http.send("GET", "/api/authentication_mode")
        yield Check("reach", True, f"{self.settings.base_url} answers")
        has_token = bool(await self._sign_in())
        if mode.is_success and (wants := '"token"' in mode.text) != has_token:
            mend = "set token or token_file" if wants else "leave out token and token_file"
            yield Check("sign-in", False, f"the cluster's authentication is {'on' if wants else 'off'}", mend)
            return
        yield Check("sign-in", True, f"Ray {(await self._version())['ray_version']}")
        nodes = await self._nodes()
        gpus = sum(node.resources.get("GPU", 0) for node in nodes)
        yield Check("nodes", True, f"{len(nodes)} alive, with {gpus:g} GPUs")

    async def aclose(self) -> None:
        await self._http.aclose()
