"""Training jobs on an OpenI Octopus site."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from gridjobs.backend import SCRIPTED_FIELDS, Capabilities, Chunk, Submission
from gridjobs.backends.octopus.request import flavor_of, request_for
from gridjobs.backends.octopus.settings import OctopusSettings
from gridjobs.families.web.flavors import Flavor, choose
from gridjobs.families.web.listed import Page, PodBackend, on_nodes
from gridjobs.families.web.logs import CHUNK_BYTES
from gridjobs.families.web.many_requests import offers
from gridjobs.families.web.replies import Row, asking, count, created_id, dig, envelope, moment, refusal, signed_in
from gridjobs.families.web.shell import explained, has_seal
from gridjobs.launch.result import TAIL_BYTES
from gridjobs.model import Cause, JobRef, JobState, JobStatus, split_job_name
from gridjobs.model.errors import AuthError, GridError, InvalidSettings, JobNotFound, Rejected, Unavailable
from gridjobs.transport.http.client import HttpClient, error_for, read_bytes, segment

if TYPE_CHECKING:
    import httpx

_JOBS = "/trainmanage/trainjob"
_STATES = {
    "preparing": JobState.QUEUED,
    "pending": JobState.QUEUED,
    "running": JobState.RUNNING,
    "succeeded": JobState.SUCCEEDED,
    "failed": JobState.FAILED,
    "stopped": JobState.CANCELLED,
}
_ERRORS: dict[int | None, type[GridError]] = {
    **dict.fromkeys((16002, 16004, 16005, 16006, 16007, 16009, 16010, 16020, 16025), AuthError),
    # As we always send a token, 16001 means that the job is somebody else's.
    **dict.fromkeys((10003, 15006, 15007, 16001), Rejected),
    10054: JobNotFound,
    # The name is taken, so the core looks the job up.
    15011: Unavailable,
}


def _read(response: httpx.Response) -> Row:
    """Octopus sends its errors with HTTP 200, and the status that they stand for inside."""
    body = envelope(response, "success")
    if body["success"] is True:
        if not isinstance(payload := body.get("payload") or {}, dict):
            raise Unavailable(f"{response.url.host} gave a payload that is no object", maybe_done=True)
        return payload
    code, status, *words = (dig(body, "error", name) for name in ("subcode", "code", "message", "subMessage"))
    kind = _ERRORS.get(count(code), Rejected if 400 <= (count(status) or 500) < 500 else Unavailable)
    raise refusal(kind, response, code, ": ".join(str(word) for word in words if word))


def _read_range(response: httpx.Response) -> tuple[bytes, bool]:
    """Return some of a log, and whether it is the range that was asked for rather than the whole."""
    if response.status_code in (404, 416):
        return b"", True
    if response.status_code == 403:
        # The file server's verdict on one file. As a refused sign-in it would halt the polls of all jobs.
        raise Rejected(str(error_for(response)))
    return read_bytes(response), response.status_code == 206


def _task(row: Row) -> Row:
    task: Row = (row.get("config") or [{}])[0]
    return task


class OctopusBackend(PodBackend[OctopusSettings]):
    capabilities = Capabilities(
        fields=SCRIPTED_FIELDS | {"image", "cpus", "memory", "gpus", "gpu_type", "nodes", "time_limit", "partition"},
        actions=frozenset({"jobs", "history", "capacity"}),
        why_not={
            "secrets": "Octopus shows a job's variables in its record; keep them in a file in your home folder there",
            "tasks": "the command runs once on each node; start a process for each card from it, as torchrun does",
            "inputs": "mount a data set with options={'octopus': {'dataSetId': ..., 'dataSetVersion': ...}}",
        },
        exit_codes=False,
    )

    def __init__(self, settings: OctopusSettings) -> None:
        super().__init__(settings)
        base_url = settings.base_url + settings.api_prefix.rstrip("/")
        self._http = HttpClient(settings, base_url=base_url, sign_in=self._sign_in, read=_read)

    async def _sign_in(self) -> Mapping[str, str]:
        settings = self.settings
        account = {"username": settings.user, "password": settings.password.get_secret_value()}
        with asking(settings.url):
            reply = signed_in(await self._http.send("POST", "/authmanage/token", json=account), "success", _read)
        if not reply.get("token"):
            raise AuthError(f"{settings.url} gave {settings.user} no token")
        space = {"Octopus-Space-Id": settings.workspace} if settings.workspace else {}
        return {"Authorization": f"Bearer {reply['token']}", **space}

    def render(self, job: Submission) -> Row:
        return request_for(job)

    async def submit(self, job: Submission) -> JobRef:
        request = request_for(job)
        (task,) = request["config"]
        flavor = choose(await self._offered(), job.spec, "Octopus", task["resourceSpecId"])
        request["resourcePool"], task["resourceSpecId"] = flavor.pool.partition, flavor.id
        try:
            reply = await self._call("POST", _JOBS, json=request)
        except JobNotFound as error:
            raise Rejected(f"{error}; check the ids of the image, the algorithm and the data set") from None
        return on_nodes(JobRef(created_id(reply.get("jobId"))), job.spec.nodes)

    async def _pools(self) -> list[str]:
        user = (await self._call("GET", "/usermanage/user")).get("user") or {}
        if not (workspace := self.settings.workspace):
            return user.get("resourcePools") or []
        spaces = (await self._call("GET", f"/usermanage/user/{segment(user['id'])}/workspace")).get("workspaces") or []
        for space in spaces:
            if space.get("id") == workspace:
                return space.get("resourcePools") or []
        known = ", ".join(f"{space.get('id')} ({space.get('name')})" for space in spaces) or "none"
        raise InvalidSettings(f"{self.settings.user} is in no workspace with the id {workspace!r}; theirs are {known}")

    async def _flavors(self) -> list[Flavor]:
        async def of_pool(pool: str) -> list[Flavor]:
            reply = await self._call("GET", "/resourcemanage/resourcespec", params={"resourcePool": pool})
            return [flavor_of(row, pool) for row in dig(reply, "mapResourceSpecIdList", "train", "resourceSpecs") or []]

        return await offers(of_pool, await self._pools())

    async def _page(self, number: int, containing: str) -> Page:
        reply = await self._call(
            "GET", _JOBS, params={"pageIndex": number + 1, "pageSize": 100, "searchKey": containing}
        )
        return reply.get("trainJobs") or [], count(reply.get("totalSize")) or 0

    async def _job(self, job_id: str) -> Row:
        return (await self._call("GET", f"{_JOBS}/{segment(job_id)}")).get("trainJob") or {}

    async def _stop(self, job_id: str) -> None:
        await self._call("POST", f"{_JOBS}/{segment(job_id)}/stop", json={})

    def _sealed(self, row: Row) -> bool | None:
        return has_seal(_task(row).get("command"))

    def _nodes(self, row: Row) -> int | None:
        return count(_task(row).get("taskNumber"))

    def _status(self, ref: JobRef, row: Row) -> JobStatus:
        word, started = str(row.get("status")), moment(row.get("startedAt"))
        state = _STATES.get(word.lower()) or (JobState.RUNNING if started else JobState.QUEUED)
        task = _task(row)
        return JobStatus(
            handle=self.handle(ref),
            state=state,
            cause=Cause.UNKNOWN if state is JobState.FAILED else None,
            exit_code=0 if state is JobState.SUCCEEDED else None,
            reason="" if state.ended or word == "running" else f"Octopus reports {word}",
            name=split_job_name(self._name(row))[0],
            submitted_at=moment(row.get("createdAt")),
            started_at=started,
            ended_at=moment(row.get("completedAt")),
            native={"status": word, **{name: task.get(name) for name in ("resourceSpecName", "resourceSpecPrice")}},
        )

    async def _explain(self, ref: JobRef, failure: JobStatus) -> JobStatus:
        return failure if ref.sealed else explained(failure, await self.tail(ref, None, TAIL_BYTES))

    async def _log(self, ref: JobRef, byte_range: str, node: int = 0) -> tuple[bytes, bool]:
        url = f"{self.settings.base_url}/log/user/trainjob/{segment(ref.id)}/task0/{node}/index.log"
        headers = {"Range": f"bytes={byte_range}", "Accept": "*/*", "Accept-Encoding": "identity"}
        reply: tuple[bytes, bool] = await self._http.call("GET", url, headers=headers, read=_read_range)
        return reply

    async def read(self, ref: JobRef, element: int | None, cursor: str | None, *, ended: bool) -> Chunk:
        offset = int(cursor or 0)
        data, is_range = await self._log(ref, f"{offset}-{offset + CHUNK_BYTES - 1}")
        data = data if is_range else data[offset:]
        return Chunk(data, str(offset + len(data)), more=is_range and len(data) == CHUNK_BYTES)

    async def _tail(self, ref: JobRef, node: int, size: int) -> bytes:
        data, _ = await self._log(ref, f"-{size}", node)
        return data[-size:]
