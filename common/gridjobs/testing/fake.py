"""A cluster that runs nothing: it records specs and plays the outcomes that a test gives it."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, ClassVar

from gridjobs.backend import Backend, Capabilities, Check, Chunk, Control, Found, Settings, Submission
from gridjobs.client import targets
from gridjobs.client.blocking import BlockingCluster
from gridjobs.client.cluster import Cluster
from gridjobs.model import Capacity, Cause, ElementStatus, JobFilter, JobRef, JobSpec, JobState, JobStatus, Pool
from gridjobs.model.errors import GridError

_fakes: dict[str, FakeCluster] = {}
_numbers = itertools.count(1)


@dataclass
class FakeJob:
    """A job that the fake cluster was given. `spec` has the connection's defaults in it."""

    id: str
    spec: JobSpec
    attempt: int
    status: ElementStatus
    output: str = ""
    elements: dict[int, ElementStatus] = field(default_factory=dict)
    actions: list[str] = field(default_factory=list)
    _submission: Submission | None = field(default=None, repr=False)

    @property
    def cancelled(self) -> bool:
        return self.status.state is JobState.CANCELLED

    def become(self, state: JobState | str | None = None, **verdict: Any) -> None:
        """Move the job to another state; this takes what `FakeCluster.play` takes."""
        self.output += verdict.pop("output", "")
        self.elements = {index: _status(**item) for index, item in verdict.pop("elements", {}).items()}
        self.status = _status(state, **verdict)


def _status(state: JobState | str | None = None, **fields: Any) -> ElementStatus:
    code, cause = fields.get("exit_code"), fields.get("cause")
    state = JobState(state or (JobState.FAILED if code or cause else JobState.SUCCEEDED))
    if state is JobState.SUCCEEDED:
        fields["exit_code"] = 0
    if state is JobState.FAILED:
        fields["cause"] = Cause(cause or (Cause.EXIT_CODE if code else Cause.UNKNOWN))
    return ElementStatus(state=state, **{**fields, "nodes": tuple(fields.get("nodes", ()))})


class FakeCluster:
    """Jobs succeed at once unless `play` or `refuse` has said otherwise. It lives in this process only.

    `pools` is what `capacity()` reports, and `error`, while set, is raised by every call.
    """

    def __init__(self, pools: Sequence[Pool] = (Pool(),), **settings: Any) -> None:
        self.jobs: list[FakeJob] = []
        self.pools = pools
        self.error: GridError | None = None
        self._script: deque[GridError | dict[str, Any]] = deque()
        quick = {"poll_interval": 0.02, "lost_after": 0.1, "retry_for": 0}
        self._settings = FakeSettings(url=f"fake://cluster-{next(_numbers)}", **{**quick, **settings})
        _fakes[self._settings.url] = self

    @property
    def specs(self) -> list[JobSpec]:
        """The specs that were submitted, in order."""
        return [job.spec for job in self.jobs]

    def play(self, state: JobState | str | None = None, *, times: int = 1, **verdict: Any) -> None:
        """Give the next job its fate: `exit_code`, `cause`, `reason`, `result`, `output`, `nodes`, `usage`.

        `elements` maps some of an array's indices to fates of their own. A job played as `queued` or `running`
        stays so until it is cancelled or told to `become` something else.
        """
        FakeJob("", JobSpec(), 1, _status()).become(state, **verdict)  # A mistake shows here, not in a poll.
        self._script.extend([{"state": state, **verdict}] * times)

    def refuse(self, error: GridError, *, times: int = 1) -> None:
        """Make the next submit raise this error."""
        self._script.extend([error] * times)

    def connect(self) -> Cluster:
        return Cluster(self._settings)

    def connect_blocking(self) -> BlockingCluster:
        return BlockingCluster(self.connect())

    @contextlib.contextmanager
    def everywhere(self) -> Iterator[FakeCluster]:
        """Stand in for every URL, Airflow connection and Prefect block while this is open."""

        async def awaited(*_: object) -> Settings:
            return self._settings

        with targets.replaced(
            settings=lambda *_, **__: self._settings,
            awaited_settings=awaited,
            secret=lambda source, _: f"<{source}>",
            webhook=lambda _: None,
        ):
            yield self


class FakeSettings(Settings):
    backend_name: ClassVar[str] = "fake"
    title: ClassVar[str] = "The fake cluster"
    schemes: ClassVar[tuple[str, ...]] = ("fake",)
    example_url: ClassVar[str] = "fake://"
    implementation: ClassVar[str] = "gridjobs.testing.fake:FakeBackend"

    def is_for(self, backend_name: str) -> bool:
        return True


class FakeBackend(Backend[FakeSettings]):
    capabilities = Capabilities(
        fields=frozenset(JobSpec.model_fields),
        actions=frozenset({"hold", "release", "suspend", "resume", "requeue", "signal", "jobs", "history", "capacity"}),
        native_arrays=True,
        seals=False,
        has_files=True,
        same_process=True,
    )
    output_interval = 0.02
    settle_time = 0

    @property
    def _fake(self) -> FakeCluster:
        fake = _fakes[self.settings.url]
        if fake.error is not None:
            raise fake.error
        return fake

    def _job(self, ref: JobRef) -> FakeJob | None:
        jobs = self._fake.jobs
        return jobs[int(ref.id) - 1] if ref.id.isdecimal() and 0 < int(ref.id) <= len(jobs) else None

    def render(self, job: Submission) -> Any:
        return job.spec.to_dict()

    async def submit(self, job: Submission) -> JobRef:
        fake = self._fake
        fate = fake._script.popleft() if fake._script else {}  # noqa: SLF001
        if isinstance(fate, GridError):
            raise fate
        made = FakeJob(str(len(fake.jobs) + 1), job.spec, job.attempt, _status(), _submission=job)
        made.become(**fate)
        fake.jobs.append(made)
        return JobRef(made.id)

    async def find(self, jobs: Sequence[Submission]) -> Mapping[str, Found]:
        made = ((job.id, job._submission) for job in self._fake.jobs)  # noqa: SLF001
        return {sent.token: Found(JobRef(job_id), sent.fingerprint) for job_id, sent in made if sent}

    def _report(self, ref: JobRef, job: FakeJob) -> JobStatus:
        handle, name = self.handle(ref), job.spec.name or ""
        if job.spec.array is None:
            fields = {key: getattr(job.status, key) for key in ElementStatus.__dataclass_fields__}
            return JobStatus(handle=handle, name=name, **fields)
        elements = {index: job.elements.get(index, job.status) for index in job.spec.array.indices}
        return JobStatus.of_array(handle, elements, name=name)

    async def status(self, refs: Sequence[JobRef]) -> Mapping[JobRef, JobStatus | GridError]:
        return {ref: self._report(ref, job) for ref in refs if (job := self._job(ref))}

    async def cancel(self, ref: JobRef) -> None:
        if (job := self._job(ref)) and not job.status.state.ended:
            job.status = replace(job.status, state=JobState.CANCELLED, ended_at=datetime.now(UTC), reason="")

    async def read(self, ref: JobRef, element: int | None, cursor: str | None, *, ended: bool) -> Chunk:
        data = job.output.encode() if (job := self._job(ref)) else b""
        return Chunk(data[int(cursor or 0) :], str(len(data)))

    async def control(self, action: Control, ref: JobRef) -> None:
        if job := self._job(ref):
            job.actions.append(action)

    async def signal(self, ref: JobRef, name: str) -> None:
        if job := self._job(ref):
            job.actions.append(f"signal {name}")

    async def listing(self, wanted: JobFilter, *, history: bool) -> AsyncIterator[JobStatus]:
        for job in self._fake.jobs[::-1]:
            yield self._report(JobRef(job.id), job)

    async def origins(self, jobs: Sequence[JobStatus]) -> list[str]:
        sent = {job.id: job._submission for job in self._fake.jobs}  # noqa: SLF001
        return [found.origin if (found := sent[job.handle.id]) else "" for job in jobs]

    async def capacity(self) -> Capacity:
        return Capacity(tuple(self._fake.pools))

    async def diagnose(self) -> AsyncIterator[Check]:
        yield Check("reach", True, f"{len(self._fake.jobs)} fake jobs")
