"""The TES backend."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import UTC, datetime

from gridjobs.backend import SCRIPTED_FIELDS, Backend, Capabilities, Check, Chunk, Found, Submission
from gridjobs.backends.tes import keys
from gridjobs.backends.tes.api import MAX_PAGE_SIZE, Api, Task
from gridjobs.backends.tes.document import Options
from gridjobs.backends.tes.nodes import capacity_of, why_queued
from gridjobs.backends.tes.output import kept_output, read_output
from gridjobs.backends.tes.render import OWNER_TAG, SPEC_TAG, is_sealed, render_task
from gridjobs.backends.tes.settings import TesSettings
from gridjobs.backends.tes.status import complaints, read_time, state_name, state_of, status_of, tags_of
from gridjobs.concurrency import Batcher, each
from gridjobs.launch.script import CONTAINER_CODES
from gridjobs.model import Capacity, JobFilter, JobRef, JobSpec, JobState, JobStatus
from gridjobs.model.errors import AuthError, GridError, Rejected, Unavailable

_RESOURCES = {"cpus", "memory", "disk", "time_limit", "spot", "partition"}
# Funnel writes SYSTEM_ERROR first, and the reason for it a moment later.
_REASON_DELAY = 1.0


def _age(task: Task) -> datetime:
    return read_time(task.get("creation_time")) or datetime.min.replace(tzinfo=UTC)


class TesBackend(Backend[TesSettings]):
    capabilities = Capabilities(
        fields=SCRIPTED_FIELDS | _RESOURCES | {"image", "labels", "inputs", "outputs"},
        actions=frozenset({"jobs", "history", "capacity"}),
        filters=frozenset({"labels"}),
        why_not={
            "secrets": "all who can see a task see its variables",
            "gpus": "TES has no field for them; some servers take them among the option backend_parameters",
            "capacity": "only Funnel's own scheduler lists its nodes",
        },
    )

    def __init__(self, settings: TesSettings) -> None:
        super().__init__(settings)
        # Funnel rewrites a task's output about as often as we poll.
        self.output_interval = min(settings.poll_interval or self.poll_interval, self.poll_interval)
        self._api = Api(settings)
        self._keys = keys.Keys(self._api)
        self._races: Batcher[str, dict[str, Task]] = Batcher(self._keys.settle)

    def interpret(self, spec: JobSpec) -> JobSpec:
        options = spec.options.get("tes", {})
        return spec.over(Options(task=options["task"]).spec_fields()) if "task" in options else spec

    def render(self, job: Submission) -> Task:
        return render_task(job, self.settings.owner)

    async def submit(self, job: Submission) -> JobRef:
        task_id = await self._api.create(self.render(job))
        self._keys.created(job.token, task_id)
        try:
            oldest = (await self._races.ask([job.token])).get(job.token)
        except (AuthError, Rejected):
            # Looking again would not help, and the task must not be left without a handle.
            oldest = None
        except GridError as error:
            # The core now looks the key up, which settles any race as well.
            raise Unavailable(f"Task {task_id} is created, but cannot be checked: {error}", maybe_done=True) from None
        if oldest is None or oldest["id"] == task_id:
            return JobRef(task_id)
        if tags_of(oldest).get(SPEC_TAG) != job.fingerprint:
            raise Rejected(f"The key already names job {oldest['id']}, which has another spec")
        return JobRef(oldest["id"])

    async def find(self, jobs: Sequence[Submission]) -> Mapping[str, Found]:
        tasks = await self._keys.settle({job.token for job in jobs})
        return {
            token: Found(JobRef(task["id"]), tags_of(task).get(SPEC_TAG, ""), is_sealed(task))
            for token, task in tasks.items()
        }

    async def status(self, refs: Sequence[JobRef]) -> Mapping[JobRef, JobStatus | GridError]:
        listed = await self._listed({ref.id for ref in refs if ref.token})
        # Only the full view says why a task failed.
        tasks = {task_id: task for task_id, task in listed.items() if state_of(task) is not JobState.FAILED}
        troubles: dict[str, GridError] = {}

        async def fetch(task_id: str) -> None:
            try:
                if (task := await self._api.get(task_id, "FULL")) is not None:
                    tasks[task_id] = task
            except GridError as error:
                if isinstance(error, AuthError) or len(refs) == 1:
                    raise
                # Funnel answers 500 for another user's task, which must not hold up the rest.
                troubles[task_id] = error

        await each(fetch, {ref.id for ref in refs} - tasks.keys())
        if silent := [i for i, task in tasks.items() if state_name(task) == "SYSTEM_ERROR" and not complaints(task)]:
            await asyncio.sleep(_REASON_DELAY)
            await each(fetch, silent)
        queued = any(state_name(task) == "QUEUED" for task in tasks.values())
        nodes = await self._api.nodes_if_any() if queued else None
        answers: dict[JobRef, JobStatus | GridError] = {ref: troubles[ref.id] for ref in refs if ref.id in troubles}
        for ref in refs:
            if (task := tasks.get(ref.id)) is not None and ref not in answers:
                waiting_for = why_queued(task, nodes) if state_name(task) == "QUEUED" else ""
                answers[ref] = status_of(task, self.handle(ref), waiting_for)
        return answers

    async def _listed(self, wanted: set[str]) -> dict[str, Task]:
        """Return those of our tasks that a listing finds in fewer calls than asking for each would take."""
        found: dict[str, Task] = {}
        if len(wanted) > 1:
            pages, size = 0, min(max(2 * len(wanted), 256), MAX_PAGE_SIZE)
            async for page in self._api.pages({OWNER_TAG: self.settings.owner}, size):
                found.update({task["id"]: task for task in page if task.get("id") in wanted})
                pages += 1
                if len(wanted) - len(found) <= pages:
                    break
        return found

    async def cancel(self, ref: JobRef) -> None:
        await keys.cancel(self._api, ref.id)

    async def read(self, ref: JobRef, element: int | None, cursor: str | None, *, ended: bool) -> Chunk:
        return read_output(await self._api.get(ref.id, "FULL") or {}, cursor, ended=ended)

    async def result_tail(self, ref: JobRef, element: int | None, size: int) -> bytes | None:
        task = await self._api.get(ref.id, "FULL")
        return b"" if task is None else kept_output(task)

    def is_scripts_code(self, ref: JobRef, code: int | None) -> bool:
        return code not in CONTAINER_CODES

    async def listing(self, wanted: JobFilter, *, history: bool) -> AsyncIterator[JobStatus]:
        labels = wanted.labels or {}
        pages = self._api.pages(labels)
        tasks = await anext(pages)
        # TES promises no order. Funnel lists newest first; from a server that does not, all is read and sorted.
        if (tasks and _age(tasks[0]) <= _age(tasks[-1])) or tasks != sorted(tasks, key=_age, reverse=True):
            tasks = sorted([*tasks, *[task async for page in pages for task in page]], key=_age, reverse=True)
        page: list[Task] | None = tasks
        while page is not None:
            for task in page:
                if labels.items() <= tags_of(task).items():
                    yield status_of(task, self.handle(JobRef(task["id"])))
            page = await anext(pages, None)

    async def capacity(self) -> Capacity:
        if not (nodes := await self._api.nodes()):
            raise self.unsupported("capacity")
        return capacity_of(nodes)

    async def diagnose(self) -> AsyncIterator[Check]:
        yield Check("TES", True, f"can list tasks at {self.settings.base_url}{await self._api.prefix()}")
        if nodes := await self._api.nodes_if_any():
            alive = sum(pool.nodes or 0 for pool in capacity_of(nodes).pools)
            yield Check("nodes", bool(alive), f"{alive} of {len(nodes)} are alive", "" if alive else "start a node")
        else:
            yield Check("nodes", None, "the server lists none, so its capacity and reasons for queueing are unknown")

    async def aclose(self) -> None:
        await self._api.aclose()
