"""The Kubernetes backend."""

from __future__ import annotations

import asyncio
import bisect
import contextlib
import os
import re
import secrets
import time
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from gridjobs.backend import SCRIPTED_FIELDS, Backend, Capabilities, Check, Chunk, Control, Found, Submission
from gridjobs.backends.kubernetes import creating, doctor, logs, marks, render
from gridjobs.backends.kubernetes.api import EVENTS, JOBS, MERGE_PATCH, Api, Forbidden
from gridjobs.backends.kubernetes.capacity import capacity_of
from gridjobs.backends.kubernetes.marks import Object, annotation
from gridjobs.backends.kubernetes.settings import KubernetesSettings
from gridjobs.backends.kubernetes.status import NO_POD, container_of, indices_of, lags, status_of
from gridjobs.backends.kubernetes.views import View, Views
from gridjobs.concurrency import each
from gridjobs.launch.directives import check_directives
from gridjobs.model import Capacity, JobFilter, JobRef, JobSpec, JobStatus
from gridjobs.model.errors import GridError, JobNotFound, Rejected
from gridjobs.transport.hosts import Host, LocalHost, staging

_FIELDS = {"image", "labels", "secrets", "cpus", "memory", "gpus", "gpu_type", "disk", "tasks", "nodes"}
_FIELDS |= {"time_limit", "partition"}
_SET_FILES = "put scratch on a volume that is mounted here too, and set files to 'local'"
_WHY_NOT = {
    **dict.fromkeys(("inputs", "outputs", "outputs_on_failure"), _SET_FILES),
    "account": "the namespace stands for one; see also the option service_account",
    "spot": "pick such nodes with node_selector, and tolerations in pod_template",
    "capacity": "the account may not list nodes",
}
_IS_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?", re.ASCII).fullmatch
_UID = 8
_PAGE = 200
_ASK_WHY_AFTER = 3


def _is_its(ref: JobRef, job: Object | None) -> bool:
    """Once a Job is deleted, another can take its key, and so its name."""
    return bool(job and job["metadata"]["uid"].startswith(ref.get("uid")) and not annotation(job, marks.UNFINISHED))


def _ref_of(job: Object) -> JobRef:
    metadata = job["metadata"]
    return JobRef(metadata["name"]).having(uid=metadata["uid"][:_UID], dir=annotation(job, marks.FOLDER))


class KubernetesBackend(Backend[KubernetesSettings]):
    poll_interval = 10.0
    # The server refuses a second Job of one name, so a create that lands late does no harm.
    settle_time = 1.0

    def __init__(self, settings: KubernetesSettings) -> None:
        super().__init__(settings)
        self._api = Api(settings)
        self._views = Views(self._api)
        self._creator = creating.Creator(self._api)
        self._host = LocalHost() if settings.files else None
        self._user = (os.getuid(), os.getgid()) if settings.files else None
        self._cost = 0.0
        self._refused: tuple[float, Mapping[str, str]] = -self.poll_interval, {}
        self.output_lags = bool(settings.files)
        self.capabilities = Capabilities(
            fields=SCRIPTED_FIELDS | _FIELDS | ({"inputs", "outputs"} if settings.files else set()),
            actions=frozenset({"jobs", "history", "capacity", "delete"}),
            filters=frozenset({"labels"}),
            why_not=_WHY_NOT,
            native_arrays=True,
            has_files=bool(settings.files),
        )

    def interpret(self, spec: JobSpec) -> JobSpec:
        check_directives(spec, None, self.settings.title)
        return spec

    def render(self, job: Submission) -> Any:
        staging.check(job.spec)
        objects = render.objects_for(job, self.settings, self._user, "new")
        hidden = [
            item | {"data": dict.fromkeys(item["data"], "***")} if "data" in item else item
            for item in objects.companions
        ]
        return {"apiVersion": "v1", "kind": "List", "items": [objects.job, *hidden]}

    async def submit(self, job: Submission) -> JobRef:
        nonce = secrets.token_hex(3)
        objects = await asyncio.to_thread(render.objects_for, job, self.settings, self._user, nonce)
        created = await self._creator.create(objects, nonce)
        if annotation(created, marks.FINGERPRINT) != job.fingerprint:
            raise Rejected(f"The key already names job {created['metadata']['name']}, which has another spec")
        return _ref_of(created)

    async def find(self, jobs: Sequence[Submission]) -> Mapping[str, Found]:
        return {
            marks.token_of(job): Found(_ref_of(job), annotation(job, marks.FINGERPRINT), sealed=True)
            for job in await self._views.jobs({job.token for job in jobs})
            if not annotation(job, marks.UNFINISHED)
        }

    async def status(self, refs: Sequence[JobRef]) -> Mapping[JobRef, JobStatus | GridError]:
        views = await self._views.of({ref.id for ref in refs if _IS_NAME(ref.id)})
        behind = [name for name, view in views.items() if view.is_watched and "read" not in view.derived and lags(view)]
        views = {**views, **await self._views.read(behind)}
        began, answers = time.monotonic(), {}
        for ref in refs:
            if (view := views.get(ref.id)) and _is_its(ref, view.job):
                view.derived["read"] = True
                view.derived[ref] = answers[ref] = view.derived.get(ref) or status_of(view, self.handle(ref))
        self._cost = time.monotonic() - began
        return await self._with_refusals(answers)  # type: ignore[arg-type]

    async def _with_refusals(self, answers: dict[JobRef, JobStatus]) -> dict[JobRef, JobStatus]:
        """Only an event tells that a quota or a policy keeps a Job from making its pods."""
        now = datetime.now(UTC)
        podless = [ref for ref, s in answers.items() if s.reason == NO_POD and s.submitted_at]
        if any((now - (answers[ref].submitted_at or now)).total_seconds() > _ASK_WHY_AFTER for ref in podless):
            answers |= {
                ref: replace(answers[ref], reason=why)
                for ref in podless
                if (why := (await self._refusals()).get(ref.id))
            }
        return answers

    async def _refusals(self) -> Mapping[str, str]:
        if time.monotonic() - self._refused[0] > self.poll_interval:
            self._refused = time.monotonic(), {}
            with contextlib.suppress(GridError):
                events = await self._api.items(EVENTS, fieldSelector="reason=FailedCreate,involvedObject.kind=Job")
                self._refused = (
                    time.monotonic(),
                    {event["involvedObject"]["name"]: event["message"] for event in events},
                )
        return self._refused[1]

    async def nudged(self, refs: Collection[JobRef]) -> None:
        # Summing up a large array anew takes at most a tenth of the time.
        await asyncio.sleep(self._cost * 10)
        await self._views.changed({ref.id for ref in refs})

    async def _job(self, ref: JobRef) -> Object | None:
        job = await self._api.get(f"{JOBS}/{ref.id}") if _IS_NAME(ref.id) else None
        return job if _is_its(ref, job) else None

    async def cancel(self, ref: JobRef) -> None:
        """Its deadline ends it. Deleted, it would free its key; suspended, it would never be cleaned up."""
        if (job := await self._job(ref)) and not marks.condition(job, "Complete", "Failed"):
            metadata = {"uid": job["metadata"]["uid"], "annotations": {marks.CANCELLED: "true"}}
            patch = {"metadata": metadata, "spec": {"activeDeadlineSeconds": 1, "suspend": False}}
            if job["spec"].get("suspend") or not job.get("status", {}).get("active"):
                patch["spec"]["parallelism"] = 0
            with contextlib.suppress(JobNotFound):
                await self._api.call("PATCH", f"{JOBS}/{ref.id}", patch, MERGE_PATCH)

    async def control(self, action: Control, ref: JobRef) -> None:
        if job := await self._job(ref):
            await creating.delete(self._api, job)

    async def attach(self, native_id: str) -> JobRef:
        if not (job := await self._job(JobRef(native_id))):
            raise JobNotFound(f"The namespace {self._api.namespace} has no Job {native_id!r}")
        return _ref_of(job)

    async def _pods(self, ref: JobRef, element: int | None, *, ended: bool) -> list[Object | None]:
        """Return the pod of a job or an element, or one for each node."""

        def among(view: View) -> list[Object | None]:
            if view.job is None or not _is_its(ref, view.job):
                return []
            if element is None:
                return [view.by_index().get(n) for n in range(int(annotation(view.job, marks.NODES) or 1))]
            return [view.by_index().get(bisect.bisect_left(indices_of(view.job, ref.indices), element))]

        pods = among((await self._views.of([ref.id], not_before=0))[ref.id])
        if pods and all(pod and "terminated" in container_of(pod) for pod in pods):
            return pods
        return among((await self._views.of([ref.id], not_before=time.monotonic() - (0.5 if ended else 2)))[ref.id])

    async def read(self, ref: JobRef, element: int | None, cursor: str | None, *, ended: bool) -> Chunk:
        pods = await self._pods(ref, element, ended=ended)
        places = [*(cursor or "").split(","), *[""] * len(pods)][: len(pods) or None]
        data, more = b"", False
        for number, pod in enumerate(pods):
            if pod and not more:
                chunk = await logs.read(self._api, pod, places[number], ended=ended)
                is_open = len(pods) > 1 and chunk.data[-1:] not in b"\n"
                data, places[number], more = data + chunk.data + b"\n" * is_open, chunk.cursor, chunk.more
        return Chunk(data, ",".join(places), more)

    async def result_tail(self, ref: JobRef, element: int | None, size: int) -> bytes:
        pods = [pod for pod in await self._pods(ref, element, ended=True) if pod]
        return b"".join(await each(lambda pod: logs.tail(self._api, pod, size), pods[::-1], 4))

    async def tail(self, ref: JobRef, element: int | None, size: int) -> bytes:
        return (await self.result_tail(ref, element, size))[-size:]

    async def base_folder(self) -> tuple[Host, str] | None:
        return (self._host, self.settings.scratch) if self._host and self.settings.scratch else None

    async def shared_folder(self, job: Submission) -> tuple[Host, str] | None:
        return (self._host, render.work_folder(job.spec, self.settings)) if self._host and not job.own_folder else None

    async def stage_in(self, job: Submission) -> None:
        await staging.stage_in(LocalHost(), job.spec, render.work_folder(job.spec, self.settings))

    async def folder_of(self, ref: JobRef) -> tuple[Host, str] | None:
        return (self._host, ref.get("dir")) if self._host and ref.get("dir") else None

    def deciding_options(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        return render.options_of(options, self.settings).model_dump(include={"volumes", "pod_template"})

    async def listing(self, wanted: JobFilter, *, history: bool) -> AsyncIterator[JobStatus]:
        found = []
        async for page in self._api.pages(JOBS):
            found += [
                (job["metadata"]["creationTimestamp"], replace(_ref_of(job), token=marks.token_of(job)))
                for job in page
                if (wanted.labels or {}).items() <= job["metadata"].get("labels", {}).items()
                and wanted.name in (None, annotation(job, marks.NAME) or job["metadata"]["name"])
            ]
        refs = [ref for _, ref in sorted(found, key=lambda pair: pair[0], reverse=True)]
        for start in range(0, len(refs), _PAGE):
            answers = await self.status(refs[start : start + _PAGE])
            for answer in answers.values():
                assert isinstance(answer, JobStatus)
                yield answer

    async def capacity(self) -> Capacity:
        try:
            nodes = await self._api.items("/api/v1/nodes")
        except Forbidden:
            raise self.unsupported("capacity") from None
        pods = None
        with contextlib.suppress(Forbidden):
            pods = await self._api.items("/api/v1/pods", fieldSelector="status.phase!=Succeeded,status.phase!=Failed")
        return capacity_of(nodes, pods, self.settings)

    def diagnose(self) -> AsyncIterator[Check]:
        return doctor.diagnose(self._api, self.settings)

    async def aclose(self) -> None:
        await self._views.aclose()
        await self._api.aclose()
