"""The Google Batch backend."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gridjobs.backend import SCRIPTED_FIELDS, Backend, Capabilities, Check, Chunk, Control, Found, Submission
from gridjobs.backends.google_batch import files, names
from gridjobs.backends.google_batch.client import Client, IdTaken
from gridjobs.backends.google_batch.logs import Logs
from gridjobs.backends.google_batch.options import Options
from gridjobs.backends.google_batch.poll import Poller, awaits_tasks, created, labelled, owned_by
from gridjobs.backends.google_batch.render import MAX_TASKS, render_job
from gridjobs.backends.google_batch.settings import GoogleBatchSettings
from gridjobs.backends.google_batch.status import (
    has_ended,
    id_of,
    is_sealed,
    ref_of,
    state_name,
    status_of,
    with_elements,
)
from gridjobs.concurrency import each
from gridjobs.launch.script import CONTAINER_CODES
from gridjobs.model import JobFilter, JobRef, JobSpec, JobStatus, merge
from gridjobs.model.errors import AuthError, GridError, JobNotFound, Rejected, Unavailable, Unsupported

_RESOURCES = {"cpus", "memory", "disk", "gpus", "gpu_type", "tasks", "nodes", "time_limit", "spot"}
_KEYS_IN_A_FILTER = 20
_DELETING = "DELETION_IN_PROGRESS"


class GoogleBatchBackend(Backend[GoogleBatchSettings]):
    capabilities = Capabilities(
        fields=SCRIPTED_FIELDS | _RESOURCES | {"image", "labels", "inputs", "outputs"},
        actions=frozenset({"delete", "jobs", "history"}),
        filters=frozenset({"labels"}),
        why_not={
            "secrets": "all who can see a job see its variables; use the option secret_variables",
            "partition": "use the option machine_type or instance_template",
            "account": "the project pays; labels reach the bill",
        },
        native_arrays=True,
    )
    poll_interval = 10.0
    output_in_order = False
    # A job takes 1 MB.
    max_script_bytes = 1_000_000
    # A job's id comes from its key, so Google refuses a create that is sent twice.
    settle_time = 0.0

    def __init__(self, settings: GoogleBatchSettings) -> None:
        super().__init__(settings)
        self._owner = names.label_value(settings.owner) if settings.owner else None
        self._client = Client(settings)
        self._poller = Poller(self._client, self._owner)
        self._logs = Logs(self._client, settings)
        self.output_interval = self._logs.interval

    def interpret(self, spec: JobSpec) -> JobSpec:
        options = merge(spec.options.get("gcpbatch", {}), spec.options.get("google_batch", {}))
        return spec.over(Options(job=options["job"]).spec_fields()) if "job" in options else spec

    def render(self, job: Submission) -> dict[str, Any]:
        options = Options(**job.options)
        shared = self.settings.defaults.get("workdir", self.settings.workdir)
        document = render_job(job, options, self._owner, shared, files.code_url(job, self.settings.store))
        return {"job_id": options.job_id or names.job_id(job), "job": document}

    async def max_array_size(self) -> int:
        return MAX_TASKS

    async def send_code(self, job: Submission) -> None:
        if url := files.code_url(job, self.settings.store):
            await self._client.upload(url, job.shipment.archive)

    async def submit(self, job: Submission) -> JobRef:
        request = self.render(job)
        if Options(**job.options).create_buckets:
            await each(self._client.ensure_bucket, files.output_buckets(job.spec))
        # A wished id that another job holds gives way to the key's own.
        for job_id in dict.fromkeys((request["job_id"], names.job_id(job))):
            with contextlib.suppress(IdTaken):
                return ref_of(await self._client.create(job_id, request["job"]))
            try:
                holder = await self._client.get(job_id)
            except GridError as error:
                error.maybe_done = True
                raise
            if holder is not None and holder.labels.get(names.KEY_LABEL) != job.token:
                continue
            if holder is None or state_name(holder) == _DELETING:
                raise Unavailable(f"The job id {job_id} is taken, and its job cannot be seen", maybe_done=True)
            self._check_owner(holder)
            if holder.labels.get(names.SPEC_LABEL) != job.fingerprint:
                raise Rejected(f"The key already names job {job_id}, which has another spec")
            return ref_of(holder)
        raise Rejected(f"The job id {job_id} is taken by a job that was started elsewhere")

    async def find(self, jobs: Sequence[Submission]) -> Mapping[str, Found]:
        found: dict[str, Found] = {}

        def note(job: Any) -> None:
            if job is not None and self._is_ours(job) and state_name(job) != _DELETING:
                token, fingerprint = (job.labels.get(name, "") for name in (names.KEY_LABEL, names.SPEC_LABEL))
                found[token] = Found(ref_of(job), fingerprint, is_sealed(job))

        async def by_label(start: int) -> None:
            keys = (labelled(names.KEY_LABEL, job.token) for job in jobs[start : start + _KEYS_IN_A_FILTER])
            async for page in self._client.jobs(f"({' OR '.join(keys)})"):
                for job in page:
                    note(job)

        # The label finds a key under any name, and the id finds a job that is too new to be listed.
        await each(by_label, range(0, len(jobs), _KEYS_IN_A_FILTER))
        unseen = [job for job in jobs if job.token not in found]
        ids = {names.job_id(job) for job in unseen} | {str(job.options.get("job_id") or "") for job in unseen}
        for native in await each(self._client.get, ids):
            note(native)
        return {job.token: found[job.token] for job in jobs if job.token in found}

    def _is_ours(self, job: Any) -> bool:
        return self._owner is None or job.labels.get(names.OWNER_LABEL) == self._owner

    def _check_owner(self, job: Any) -> None:
        if not self._is_ours(job):
            raise Rejected(f"Job {id_of(job)} does not belong to the owner {self.settings.owner!r}")

    @staticmethod
    def _is_meant(job: Any, ref: JobRef) -> bool:
        return job is not None and ref.get("uid", job.uid) == job.uid

    async def _job(self, ref: JobRef) -> Any:
        """Return the job, or None if it is gone, once it is sure to be ours."""
        job = await self._client.get(ref.id)
        if not self._is_meant(job, ref):
            return None
        self._check_owner(job)
        return job

    def _status(self, job: Any, ref: JobRef, tasks: Mapping[int, Any]) -> JobStatus:
        region, project = self.settings.region, self.settings.project
        url = f"https://console.cloud.google.com/batch/jobsDetail/regions/{region}/jobs/{ref.id}?project={project}"
        return status_of(job, self.handle(ref), tasks, url)

    async def status(self, refs: Sequence[JobRef]) -> Mapping[JobRef, JobStatus | GridError]:
        by_id = await self._poller.jobs(refs)
        answers: dict[JobRef, JobStatus | GridError] = {}
        jobs = {}
        for ref in refs:
            if self._is_meant(job := by_id[ref.id], ref):
                try:
                    self._check_owner(job)
                    jobs[ref] = job
                except Rejected as error:
                    answers[ref] = error
        tasks = await self._poller.tasks(jobs)
        for ref, job in jobs.items():
            if ref.indices and not tasks.get(ref) and awaits_tasks(job):
                answers[ref] = Unavailable(f"Job {ref.id} has failed, and Google does not say which of its elements")
                continue
            status = answers[ref] = self._status(job, ref, tasks.get(ref, {}))
            self._logs.note(job.uid, status)
        return answers

    async def cancel(self, ref: JobRef) -> None:
        def runs_on(job: Any) -> bool:
            return job is not None and not has_ended(job) and not state_name(job).endswith("_IN_PROGRESS")

        if runs_on(await self._job(ref)):
            try:
                await self._client.cancel(ref.id)
            except (JobNotFound, Rejected):
                if runs_on(await self._job(ref)):
                    raise

    async def control(self, action: Control, ref: JobRef) -> None:
        job = await self._job(ref)
        if job is not None and state_name(job) != _DELETING:
            with contextlib.suppress(JobNotFound):
                await self._client.delete(ref.id)

    async def attach(self, native_id: str) -> JobRef:
        place, _, job_id = native_id.rpartition("/")
        here = not place or place.endswith(f"/locations/{self.settings.region}/jobs")
        job = await self._job(JobRef(job_id)) if here else None
        # A name may give the project by number, but one that gives neither ours nor its number is another project's.
        if job is None or (place and native_id != job.name and place.split("/")[1] != self.settings.project):
            raise JobNotFound(f"{self.settings.url} knows no job {native_id}")
        return with_elements(job)

    async def _logged(self, ref: JobRef, element: int | None) -> tuple[JobRef, int | None]:
        """Return a reference with all that reading needs, and the element's task."""
        if not ref.get("uid"):
            ref = replace(ref, data=(await self.attach(ref.id)).data)
        if ref.get("out") == "none":
            raise Unsupported(f"Job {ref.id} does not send its output to Cloud Logging; see its logs_policy")
        return ref, None if element is None else bisect.bisect_left(ref.indices, element)

    async def read(self, ref: JobRef, element: int | None, cursor: str | None, *, ended: bool) -> Chunk:
        return await self._logs.read(*await self._logged(ref, element), cursor, ended=ended)

    async def tail(self, ref: JobRef, element: int | None, size: int) -> bytes:
        return await self._logs.tail(*await self._logged(ref, element), size)

    async def result_tail(self, ref: JobRef, element: int | None, size: int) -> bytes | None:
        if ref.get("out") in ("plain", "none"):
            return None
        ref, task = await self._logged(ref, element)
        # With the seal, each rank's lines say whose they are, and any of them may tell of the failure.
        return await self._logs.results(ref, task if ref.sealed else task or 0)

    def is_scripts_code(self, ref: JobRef, code: int | None) -> bool:
        return code not in CONTAINER_CODES and not ref.get("steps")

    async def listing(self, wanted: JobFilter, *, history: bool) -> AsyncIterator[JobStatus]:
        conditions = [labelled(key, value) for key, value in names.legal_labels(wanted.labels or {}).items()]
        if wanted.since:
            conditions.append(created(">=", wanted.since.timestamp()))
        if wanted.until:
            conditions.append(created("<=", wanted.until.timestamp() + 1))
        async for page in self._client.jobs(owned_by(self._owner), *conditions, page_size=200):
            for job in filter(self._is_ours, page):
                tasks = await self._poller.tasks({ref: job}) if (ref := with_elements(job)).indices else {}
                yield self._status(job, ref, tasks.get(ref, {}))

    async def diagnose(self) -> AsyncIterator[Check]:
        await anext(self._client.jobs(page_size=1))
        yield Check("Batch", True, f"can list the jobs of {self.settings.project} in {self.settings.region}")
        try:
            await self._logs.probe()
        except (AuthError, Rejected, Unavailable) as error:
            yield Check("output", None, f"no output or results: {error}", "grant the role roles/logging.viewer")
        else:
            yield Check("output", True, "can read Cloud Logging")

    async def aclose(self) -> None:
        self._logs.stop()
        await self._client.aclose()
