"""Training jobs on Huawei Cloud ModelArts."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from datetime import timedelta

import httpx

from gridjobs.backend import SCRIPTED_FIELDS, Capabilities, Chunk, Submission
from gridjobs.backends.modelarts.request import request_for
from gridjobs.backends.modelarts.settings import ModelArtsSettings
from gridjobs.backends.modelarts.signing import Signer
from gridjobs.families.web.flavors import UNNAMED, Flavor, choose
from gridjobs.families.web.listed import Page, PodBackend, on_nodes
from gridjobs.families.web.logs import WholeLogs
from gridjobs.families.web.replies import Row, count, created_id, dig, envelope, moment, refusal
from gridjobs.families.web.shell import explained, has_seal
from gridjobs.launch.result import TAIL_BYTES
from gridjobs.launch.script import TIME_LIMIT_CODE
from gridjobs.model import Capacity, Cause, JobRef, JobState, JobStatus, Pool, split_job_name
from gridjobs.model.errors import Rejected, Unavailable
from gridjobs.transport.http.client import HttpClient, error_for, segment

_STATES = {
    "Creating": JobState.QUEUED,
    "Pending": JobState.QUEUED,
    "Running": JobState.RUNNING,
    "Completed": JobState.SUCCEEDED,
    "Failed": JobState.FAILED,
    "Terminated": JobState.CANCELLED,
}
# The exit code of a container that got SIGKILL.
_KILLED = 137
_MEMORY_UNITS = {"MB": 2**20, "GB": 2**30, "GIB": 2**30}


def _read(response: httpx.Response) -> Row:
    body = None
    with contextlib.suppress(ValueError):
        body = response.json()
    code = dig(body, "error_code") or dig(body, "errorCode")
    words = dig(body, "error_msg") or dig(body, "errorMsg")
    if not response.is_success:
        request_id = response.headers.get("x-request-id", "unknown")
        raise error_for(response, f"{words} (code {code}, request {request_id})" if code else None)
    if code:
        raise refusal(Rejected, response, code, words)
    return envelope(response) if response.content else {}


def _flavor(row: Row) -> Flavor:
    info = row.get("flavor_info")
    gpus, npus = (count(dig(info, kind, "unit_num")) or 0 for kind in ("gpu", "npu"))
    memory, unit = count(dig(info, "memory", "size")), _MEMORY_UNITS.get(str(dig(info, "memory", "unit")).upper())
    pool = Pool(
        gpu_type=(dig(info, "gpu" if gpus else "npu", "product_name") or UNNAMED) if gpus or npus else None,
        nodes=count(row.get("max_num") or dig(info, "max_num")) or None,
        gpus=None if gpus or npus else 0,
        node_gpus=gpus or npus,
        node_cpus=count(dig(info, "cpu", "core_num")),
        node_memory=memory * unit if memory and unit else None,
    )
    # A program for GPUs does not run on Ascend cards, so those come last.
    return Flavor(row["flavor_id"], pool, rank=1 if npus else 0)


def _failure(status: Row) -> Row:
    tasks = status.get("task_statuses") or []
    task: Row = next((task for task in tasks if task.get("exit_code")), tasks[0] if tasks else {})
    code, words = count(task.get("exit_code")) or None, task.get("message") or ""
    cause = Cause.EXIT_CODE if code else Cause.UNKNOWN if status.get("start_time") else Cause.NEVER_STARTED
    cause = Cause.SIGNAL if code == _KILLED else cause
    return {"cause": Cause.OUT_OF_MEMORY if "OOMKilled" in words else cause, "exit_code": code, "reason": words[:1000]}


class ModelArtsBackend(PodBackend[ModelArtsSettings]):
    capabilities = Capabilities(
        fields=SCRIPTED_FIELDS | {"image", "cpus", "memory", "gpus", "gpu_type", "nodes", "time_limit", "partition"},
        actions=frozenset({"jobs", "history", "capacity"}),
        why_not={
            "secrets": "ModelArts shows a job's variables to everyone in the workspace",
            "tasks": "the command runs once on each node; start a process for each card from it, as torchrun does",
            **dict.fromkeys(("inputs", "outputs"), "give OBS folders as options={'modelarts': {'algorithm': {...}}}"),
        },
    )
    _id_at = ("metadata", "id")
    _name_at = ("metadata", "name")

    def __init__(self, settings: ModelArtsSettings) -> None:
        super().__init__(settings)
        self._http = HttpClient(
            settings,
            base_url=f"{settings.base_url}/v2/{segment(settings.project_id)}",
            sign_in=self._sign_in,
            read=_read,
            auth=Signer(settings.access_key, settings.secret_key.get_secret_value().strip()),
        )
        self._logs = WholeLogs(self._log)

    async def _sign_in(self) -> Mapping[str, str]:
        token = self.settings.security_token
        temporary = {"X-Security-Token": token.get_secret_value().strip()} if token else {}
        return {"Content-Type": "application/json", "X-Project-Id": self.settings.project_id, **temporary}

    def render(self, job: Submission) -> Row:
        return request_for(job, self.settings.workspace)

    async def submit(self, job: Submission) -> JobRef:
        request = self.render(job)
        resource = request["spec"]["resource"]
        if "pool_id" not in resource:
            flavors = await self._offered()
            resource["flavor_id"] = choose(flavors, job.spec, "ModelArts", resource.get("flavor_id")).id
        reply = await self._call("POST", "/training-jobs", json=request)
        return on_nodes(JobRef(created_id(dig(reply, "metadata", "id"))), job.spec.nodes)

    async def _flavors(self) -> list[Flavor]:
        return [_flavor(row) for row in (await self._call("GET", "/training-job-flavors")).get("flavors") or []]

    async def capacity(self) -> Capacity:
        # The last pool stands for the dedicated ones, which the public flavours say nothing about.
        return Capacity((*(await super().capacity()).pools, Pool(default=False)))

    async def _page(self, number: int, containing: str) -> Page:
        # Here the offset counts pages, not jobs.
        search = {"offset": number, "limit": 50, "sort_by": "create_time", "order": "desc"}
        reply = await self._call(
            "POST", "/training-job-searches", json={"workspace_id": self.settings.workspace or "0", **search}
        )
        if "items" not in reply and "total" not in reply:
            raise Unavailable(f"{self.settings.url} gave no list of jobs")
        return reply.get("items") or [], count(reply.get("total")) or 0

    async def _job(self, job_id: str) -> Row:
        return await self._call("GET", f"/training-jobs/{segment(job_id)}")

    async def _stop(self, job_id: str) -> None:
        await self._call("POST", f"/training-jobs/{segment(job_id)}/actions", json={"action_type": "terminate"})

    def _is_stopping(self, row: Row) -> bool:
        return bool(dig(row, "status", "phase") == "Terminating")

    def _sealed(self, row: Row) -> bool | None:
        return has_seal(dig(row, "algorithm", "command"))

    def _nodes(self, row: Row) -> int | None:
        return count(dig(row, "spec", "resource", "node_count"))

    def _status(self, ref: JobRef, row: Row) -> JobStatus:
        status = row.get("status") or {}
        phase, started = status.get("phase"), moment(status.get("start_time"), 1000)
        state = _STATES.get(phase or "") or (JobState.RUNNING if started else JobState.QUEUED)
        duration = count(status.get("duration"))
        fields: Row = {"exit_code": 0} if state is JobState.SUCCEEDED else {}
        if phase not in _STATES:
            # Whether a job comes back from `Abnormal` is not known, so it is not taken for ended.
            fields["reason"] = f"ModelArts reports {phase}"
        elif state is JobState.QUEUED:
            fields["reason"] = status.get("secondary_phase") or phase
        elif state is JobState.FAILED:
            fields = _failure(status)
        return JobStatus(
            handle=self.handle(ref),
            state=state,
            name=split_job_name(self._name(row))[0],
            submitted_at=moment(dig(row, "metadata", "create_time"), 1000),
            started_at=started,
            ended_at=started + timedelta(milliseconds=duration) if state.ended and started and duration else None,
            native={
                **{name: status.get(name) for name in ("phase", "secondary_phase", "tasks", "task_statuses")},
                **{name: dig(row, "spec", "resource", name) for name in ("flavor_id", "node_count", "pool_id")},
            },
            **fields,
        )

    async def _explain(self, ref: JobRef, failure: JobStatus) -> JobStatus:
        if not failure.native["task_statuses"]:
            failure = self._status(ref, await self._job(ref.id))
        if ref.sealed or failure.exit_code != TIME_LIMIT_CODE:
            return failure
        return explained(failure, await self._logs.tail(ref, TAIL_BYTES))

    async def _log(self, ref: JobRef, node: int = 0) -> tuple[bytes, int]:
        reply = await self._call("GET", f"/training-jobs/{segment(ref.id)}/tasks/worker-{node}/logs/preview")
        whole, shown = count(reply.get("full_size")) or 0, count(reply.get("current_size")) or 0
        data, start = (reply.get("content") or "").encode(), max(whole - shown, 0)
        # The preview may begin inside a line of ours, which could not be told from the job's own.
        torn = data.find(b"\n", 0, TAIL_BYTES) + 1 if start else 0
        return data[torn:], start + torn

    async def read(self, ref: JobRef, element: int | None, cursor: str | None, *, ended: bool) -> Chunk:
        return await self._logs.read(ref, cursor)

    async def _tail(self, ref: JobRef, node: int, size: int) -> bytes:
        data, _ = await self._log(ref, node)
        return data[-size:]
