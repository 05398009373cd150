"""Training tasks on OpenI, through the API of its web front end."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from gridjobs.backend import Capabilities, Chunk, Submission
from gridjobs.backends.openi.request import CLUSTER, DEFAULT_SOURCE, request_for
from gridjobs.backends.openi.settings import OpenISettings
from gridjobs.families.web.flavors import UNNAMED, Flavor, choose
from gridjobs.families.web.listed import ListedBackend, Page
from gridjobs.families.web.logs import WholeLogs
from gridjobs.families.web.many_requests import offers
from gridjobs.families.web.replies import Row, asking, count, created_id, dig, envelope, moment, number, refusal
from gridjobs.model import Cause, JobRef, JobState, JobStatus, Pool, split_job_name
from gridjobs.model.errors import GridError, NoRoom, Rejected, Unavailable
from gridjobs.transport.http.client import HttpClient, read_bytes, read_json, segment

if TYPE_CHECKING:
    import httpx

_SOURCES = (DEFAULT_SOURCE, "NPU", "GCU", "MLU", "DCU", "ILUVATAR-GPGPU", "METAX-GPGPU", "BIREN-GPU")
_NOT_CREATED = ("CREATED_FAILED", "CREATE_FAILED")
_STATES = {
    "PREPARING": JobState.QUEUED,
    "WAITING": JobState.QUEUED,
    "RUNNING": JobState.RUNNING,
    "SUCCEEDED": JobState.SUCCEEDED,
    "STOPPED": JobState.CANCELLED,
    **dict.fromkeys(("FAILED", *_NOT_CREATED), JobState.FAILED),
}
# Too many tasks; the name is taken, so the core looks the job up; a fault of the platform's own.
_ERRORS: dict[str, type[GridError]] = {"2004": NoRoom, "2005": Unavailable, "9009": Unavailable}


def _read(response: httpx.Response) -> Row:
    body = envelope(response, "code")
    if (code := str(body["code"])) != "0":
        raise refusal(_ERRORS.get(code, Rejected), response, code, body.get("msg"))
    return data if isinstance(data := body.get("data"), dict) else {}


def _read_log(response: httpx.Response) -> bytes:
    if response.status_code == 404:
        return b""
    log = read_bytes(response)
    if "json" in response.headers.get("content-type", ""):
        _read(response)
        return b""
    return log


def _flavors_in(offer: Row, source: str) -> list[Flavor]:
    def flavor(row: Row) -> Flavor:
        memory = number(row.get("mem_gi_b"))
        pool = Pool(
            partition=source,
            default=source == DEFAULT_SOURCE,
            gpu_type=row.get("acc_card_type") or UNNAMED,
            nodes=max(offer.get("allowed_worker_num") or [0]) or None,
            node_gpus=count(row.get("acc_cards_num")),
            node_cpus=count(row.get("cpu_cores")) or None,
            node_memory=int(memory * 2**30) if memory else None,
            price_per_node_hour=number(row.get("unit_price")),
        )
        return Flavor(str(row["id"]), pool)

    return [flavor(row) for row in dig(offer, "specs", "all") or []]


class OpenIBackend(ListedBackend[OpenISettings]):
    capabilities = Capabilities(
        seals=False,
        fields=frozenset(
            {"script_path", "args", "name", "image", "cpus", "memory", "gpus", "gpu_type", "nodes", "partition"}
        ),
        actions=frozenset({"jobs", "history", "capacity"}),
        why_not={
            **dict.fromkeys(("command", "script", "setup"), "it runs a .py file in the repository; give script_path"),
            **dict.fromkeys(("env", "secrets"), "it passes no variables; give args such as ['--epochs=3']"),
            "scratch": "each task has its own container there; leave the setting out",
            "inputs": "mount a data set with options={'openi': {'dataset_uuid_str': ...}}",
        },
        exit_codes=False,
    )
    _name_at = ("display_job_name",)

    def __init__(self, settings: OpenISettings) -> None:
        super().__init__(settings)
        self._http = HttpClient(settings, base_url=f"{settings.base_url}/api/v1", sign_in=self._sign_in, read=_read)
        self._repository = "/".join(map(segment, settings.repository.split("/")))
        self._logs = WholeLogs(self._log)

    async def _sign_in(self) -> Mapping[str, str]:
        return {"Authorization": f"Bearer {self.settings.token.get_secret_value().strip()}"}

    async def _offer(self, source: str) -> Row:
        wanted = {"job_type": "TRAIN", "compute_source": source, "cluster_type": CLUSTER}
        return await self._call("GET", "/ai_task/creation/required", params=wanted)

    async def _flavors(self) -> list[Flavor]:
        async def of_source(source: str) -> list[Flavor]:
            return _flavors_in(await self._offer(source), source)

        return await offers(of_source, _SOURCES)

    def render(self, job: Submission) -> Row:
        return request_for(job)

    async def submit(self, job: Submission) -> JobRef:
        request = request_for(job)
        source, wanted = request["compute_source"], request["spec_id"]
        with asking(f"{self.settings.url} with the repository {self.settings.repository}"):
            offer = await self._offer(source)
            if not request["branch_name"]:
                repository = await self._http.call("GET", f"/repos/{self._repository}", read=read_json)
                request["branch_name"] = dig(repository, "default_branch")
        flavors = _flavors_in(offer, source)
        request["spec_id"] = int(choose(flavors, job.spec, f"OpenI's {source}", wanted and str(wanted)).id)
        if offer.get("can_create_more") is False:
            raise NoRoom("OpenI allows this account no more training tasks until one ends")
        reply = await self._call("POST", f"/{self._repository}/ai_task/create", json=request)
        return JobRef(created_id(reply.get("id")))

    async def _page(self, number: int, containing: str) -> Page:
        # Clients spell the size both ways.
        reply = await self._call(
            "GET", "/ai_task/my_list", params={"page": number + 1, "pageSize": 50, "page_size": 50}
        )
        if "tasks" not in reply:
            raise Unavailable(f"{self.settings.url} gave no list of tasks")
        return [item.get("task") or item for item in reply["tasks"] or []], count(reply.get("total")) or 0

    async def _job(self, job_id: str) -> Row:
        reply = await self._call("GET", "/ai_task", params={"id": job_id})
        return reply.get("task") or reply

    async def _stop(self, job_id: str) -> None:
        await self._call("POST", "/ai_task/stop", params={"id": job_id})
        if (await self._job(job_id)).get("status") == "PREPARING":
            raise Unavailable(f"OpenI accepts, but ignores, a stop while task {job_id} is being prepared")

    def _is_stopping(self, row: Row) -> bool:
        return row.get("status") == "STOPPING"

    def _sealed(self, row: Row) -> bool:
        return False

    def _status(self, ref: JobRef, row: Row) -> JobStatus:
        word, started = str(row.get("status")), moment(row.get("start_time"))
        state = _STATES.get(word) or (JobState.RUNNING if started else JobState.QUEUED)
        failed, plain = state is JobState.FAILED, word in ("RUNNING", "SUCCEEDED", "STOPPED")
        words = " ".join(filter(None, ("OpenI reports", word, row.get("detailed_status"))))
        return JobStatus(
            handle=self.handle(ref),
            state=state,
            cause=(Cause.NEVER_STARTED if word in _NOT_CREATED else Cause.UNKNOWN) if failed else None,
            reason="" if plain else row.get("failed_reason") or words,
            name=split_job_name(self._name(row))[0],
            submitted_at=moment(row.get("created_unix")),
            started_at=started,
            ended_at=moment(row.get("end_time")) if state.ended else None,
            native={name: row.get(name) for name in ("status", "detailed_status", "compute_source", "ai_center")},
        )

    async def _explain(self, ref: JobRef, failure: JobStatus) -> JobStatus:
        # The listing leaves out the reason.
        return self._status(ref, await self._job(ref.id))

    async def _log(self, ref: JobRef) -> tuple[bytes, int]:
        return await self._http.call("GET", "/ai_task/log/download", params={"id": ref.id}, read=_read_log), 0

    async def read(self, ref: JobRef, element: int | None, cursor: str | None, *, ended: bool) -> Chunk:
        return await self._logs.read(ref, cursor)

    async def tail(self, ref: JobRef, element: int | None, size: int) -> bytes:
        return await self._logs.tail(ref, size)

    async def result_tail(self, ref: JobRef, element: int | None, size: int) -> bytes:
        # No script of ours runs here, so there is no result to download the log for.
        return b""
