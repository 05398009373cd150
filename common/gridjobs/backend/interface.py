"""The interface between the core and one kind of cluster.

A backend translates, and raises one of our errors. It never resends what may have taken effect, though it may repeat
a read, cache, and batch. The core polls, retries `Unavailable`, and looks first when the error is `maybe_done`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from gridjobs.backend.settings import Settings
from gridjobs.concurrency import forever
from gridjobs.model import Capacity, Estimate, JobFilter, JobHandle, JobRef, JobSpec, JobStatus, job_name
from gridjobs.model.array import Array
from gridjobs.model.errors import GridError, Unsupported

if TYPE_CHECKING:
    from gridjobs.transport.hosts import Host

S = TypeVar("S", bound=Settings)
Control = Literal["hold", "release", "suspend", "resume", "requeue", "delete"]

# What a backend honours by running `launch.script.job_script`.
SCRIPTED_FIELDS = frozenset({"command", "script", "script_path", "args", "setup", "name", "workdir", "env"})
SCRIPTED_FIELDS |= {"code", "requirements"}


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a backend can do. The core refuses the rest before the backend is called.

    `fields`: the spec fields that it honours. The core supplies `array` where `native_arrays` is false, by sending
    one job for each element.
    `actions`: among the `Control` words and `signal`, `top_up`, `panic`, `estimate`, `jobs`, `history`, `capacity`.
    `filters`: the `JobFilter` fields that it applies beyond the common ones.
    `why_not`: for a field or action that it lacks, what the user can do instead.
    `output`: whether output can be read. `exit_codes`: whether the cluster itself tells a failure's exit code.
    `seals`: a spec's program runs inside `launch.script.job_script`, and so ends with a closing line.
    `has_files`: the jobs' files can be read and written from here.
    `personal_options`: those that the jobs which probe a node and build an environment must not inherit.
    `same_host`: only processes on the submitting host can reach the job. `same_process`: only the submitter can.
    """

    fields: frozenset[str]
    actions: frozenset[str] = frozenset()
    filters: frozenset[str] = frozenset()
    why_not: Mapping[str, str] = field(default_factory=dict)
    personal_options: frozenset[str] = frozenset()
    native_arrays: bool = False
    output: bool = True
    exit_codes: bool = True
    seals: bool = True
    has_files: bool = False
    same_host: bool = False
    same_process: bool = False


@dataclass(frozen=True, kw_only=True)
class Shipment:
    """A spec's `code` and `requirements`, made ready for one cluster.

    `identity`: those two fields by their content. `code`: the snapshot's digest. With files, that is in `store`, and
    is unpacked into a folder under `folders`; without, it is `archive`, a tar.gz, which the backend sends.
    `starts_in_code`: the spec names no `workdir`, whichever the backend gives it.
    `wrapper`: shell words that run the rest in the `environment`, with the text `helper` as `$GRID_TMP/helper`.
    """

    identity: Mapping[str, Any] = field(default_factory=dict)
    code: str = ""
    store: str = ""
    folders: str = ""
    starts_in_code: bool = False
    archive: bytes = field(default=b"", repr=False)
    environment: str = ""
    wrapper: str = ""
    helper: str = field(default="", repr=False)


@dataclass(frozen=True, kw_only=True)
class Packed:
    """The user's `elements` that one native job runs, `size` in each of its own and `slots` at a time.

    `time_limit`, `cpus` and `gpus` are those of one element.
    `item`: for a function, the column with its argument. One interpreter then takes element after element.
    """

    elements: Array
    size: int
    slots: int
    time_limit: timedelta | None
    cpus: int | None
    gpus: int | None
    item: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Submission:
    """One native job to create.

    `spec` has the site's defaults in it, and its `array` holds only this job's elements. `options` is the part of
    `spec.options` for this backend. The job must carry `token` and `fingerprint` so that `find` can see them.
    `family`: a mark that all attempts and parts of one replica share, to name a folder by.
    `since`: no job with this token is older, where that is known.
    `after`: the previous part of a split array, which must end first so that `max_parallel` holds.
    `avoid_nodes`: a wish, not a demand: machines that failed an earlier attempt.
    `variables`: more `GRID_*` variables, which `job_script` sets.
    `warn_after`: seconds of running after which `job_script` tells the job to save its work and stop.
    `own_folder`: `spec.workdir` is the task's own folder under the setting `scratch`, or a chore's in the store.
    `looked_at`: when the look-up began that did not find the token; None for a key that was never sent.
    `former_fingerprint`: what an earlier release made of the same spec, where that differs.
    `owners`: the element of each input and output that is named after its row.
    `origin`: one word that says whose job it is. `job_script` holds it; put it also where the cluster's tools show it.
    `pack`: if set, `spec` asks for whole packs and its array counts those. The cluster must not run one twice.
    `whole`: the indices of the user's array, of which this job may run only some.
    """

    spec: JobSpec
    token: str
    fingerprint: str
    options: Mapping[str, Any] = field(default_factory=dict)
    family: str = ""
    attempt: int = 1
    since: datetime | None = None
    after: JobRef | None = None
    avoid_nodes: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    warn_after: int | None = None
    own_folder: bool = False
    looked_at: datetime | None = None
    former_fingerprint: str | None = None
    shipment: Shipment = Shipment()
    owners: Mapping[str, int] = field(default_factory=dict)
    origin: str = ""
    pack: Packed | None = None
    whole: Sequence[int] = ()

    def is_known_by(self, fingerprint: str) -> bool:
        return fingerprint in (self.fingerprint, self.former_fingerprint)

    def without_scratch(self) -> Submission:
        """Return the job as without the setting `scratch`: for a cluster that gives each job its own place anyway."""
        return replace(self, spec=self.spec.replace(workdir=None), own_folder=False) if self.own_folder else self

    def name(self, *, length: int = 200, strict: bool = False) -> str:
        """Return the user's name with both marks; `gridjobs.model.identity.split_job_name` takes it apart."""
        return job_name(self.spec.name or "job", self.token, self.fingerprint, length=length, strict=strict)


@dataclass(frozen=True)
class Found:
    """A job that carries a token that was looked for, and the fingerprint that it was created with.

    `sealed`: whether its script has the seal, which that of an earlier release lacks; None if that cannot be told.
    """

    ref: JobRef
    fingerprint: str
    sealed: bool | None = None


@dataclass(frozen=True)
class Chunk:
    """Some output, cut anywhere. `cursor` says where to go on, from any process; `more` that more is ready now."""

    data: bytes
    cursor: str
    more: bool = False


@dataclass(frozen=True)
class Check:
    """One step of `gridjobs doctor`. `ok` is None for a finding that limits the connection without breaking it."""

    name: str
    ok: bool | None
    detail: str
    mend: str = ""


class Backend(ABC, Generic[S]):
    """One connection to one cluster, used from one event loop by all who share it.

    The constructor must be quick, touch no network and need no running loop: open clients on first use. No method
    may block the loop. `element` is always the user's own array index, or None for a plain job.
    """

    capabilities: Capabilities
    poll_interval: float = 5.0
    """Seconds between status calls, unless the user sets another."""
    output_interval: float = 2.0
    """Seconds between reads of a live job's output."""
    output_while_queued: bool = False
    """Read a job's output although it was last seen queued: worth it where reads are cheap and polls are slow."""
    output_lags: bool = True
    """Output and files may show some time after the job's end does."""
    output_in_order: bool = True
    """A line of output never shows before those that were printed earlier."""
    lists_at_once: bool = False
    """Listing all the jobs that the cluster holds now costs no more than listing the first."""
    usage_lags: bool = False
    """What a job has used is known only some time after its end, from the history."""
    max_script_bytes: int | None = None
    """The size of the largest script that the cluster takes. An array's rows are split among jobs to stay below it."""
    queue_timeout: float | None = None
    """Seconds after which a queued job is given up if the user names none, where it could no longer run anyway."""
    settle_time: float = 5.0
    """Seconds after which a create that got no answer is either visible to `find` or never will be."""

    def __init__(self, settings: S) -> None:
        self.settings = settings

    def handle(self, ref: JobRef) -> JobHandle:
        return JobHandle(self.settings.backend_name, (ref,))

    def interpret(self, spec: JobSpec) -> JobSpec:
        """Lift what a native script or document asks for into the spec's unset fields. Pure and idempotent."""
        return spec

    @abstractmethod
    def render(self, job: Submission) -> Any:
        """Return the native request as plain JSON, without secret values. Pure; raises `InvalidSpec`."""

    @abstractmethod
    async def submit(self, job: Submission) -> JobRef:
        """Create the job, once. Raise `Unavailable(maybe_done=True)` unless it is sure that nothing was created."""

    @abstractmethod
    async def find(self, jobs: Sequence[Submission]) -> Mapping[str, Found]:
        """Return the jobs, live or ended, that carry these tokens, by token, in as few calls as possible.

        A spec here may hold only `name` and `array`. Raise rather than miss a job: a miss starts another.
        """

    @abstractmethod
    async def status(self, refs: Sequence[JobRef]) -> Mapping[JobRef, JobStatus | GridError]:
        """Report on many jobs in as few calls as possible. Leave out those that the cluster does not know.

        A `Rejected` for one job ends the waits on it. An unknown native state is not final.
        Build a native array's status with `JobStatus.of_array`.
        """

    @abstractmethod
    async def cancel(self, ref: JobRef) -> None:
        """Ask for the job to end. It is no error if it has ended or is unknown."""

    async def read(self, ref: JobRef, element: int | None, cursor: str | None, *, ended: bool) -> Chunk:
        """Return output from the cursor on, about 1 MiB at most; an empty chunk when there is none yet.

        With `ended`, the first chunk without `more` is the last that the core asks for.
        """
        raise self.unsupported("output")

    async def tail(self, ref: JobRef, element: int | None, size: int) -> bytes:
        """Return the last `size` bytes of an ended job's output. Override this where it can be done directly."""
        chunk = await self.read(ref, element, None, ended=True)
        data = chunk.data[-size:]
        while chunk.more:
            chunk = await self.read(ref, element, chunk.cursor, ended=True)
            data = (data + chunk.data)[-size:]
        return data

    async def result_tail(self, ref: JobRef, element: int | None, size: int) -> bytes | None:
        """Like `tail`, but only lines with `gridjobs.launch.result.MARK` are needed, which may be cheaper to get.

        Return None if no such line can ever come, as when the job's log is switched off: nothing then waits or warns.
        """
        return await self.tail(ref, element, size)

    def is_safely_queued(self, status: JobStatus) -> bool:
        """Say whether a queued job could still run after this backend's `queue_timeout`, which then begins anew."""
        return False

    def is_scripts_code(self, ref: JobRef, code: int | None) -> bool:
        """Say whether a failure's exit code must be the script's own, and not that of a kill or of another step."""
        return True

    async def has_output(self, ref: JobRef, element: int | None, sizes: Sequence[int]) -> bool:
        """Say whether as much output can be read as a closing line that came by another way tells of."""
        return True

    async def vouches_for(self, ref: JobRef, element: int | None) -> bool:
        """Say whether the cluster's word that a job succeeded can be trusted, although no closing line came."""
        return True

    async def attach(self, native_id: str) -> JobRef:
        """Return the reference for an id as the cluster shows it. The core then checks that the job exists."""
        return JobRef(native_id)

    async def nudged(self, refs: Collection[JobRef]) -> None:
        """Return at a cheap sign that one of these jobs has changed, to prompt a status call ahead of time.

        `refs` is a live view of the watched jobs. The core cancels this call at each poll, and then calls it again.
        """
        await forever()

    async def max_array_size(self) -> int | None:
        """Return how many elements a native array may hold. Larger ones are split."""
        return None

    async def base_folder(self) -> tuple[Host, str] | None:
        """Return where the connection's own folders are, if the cluster's files can be used from here."""
        return None

    async def send_code(self, job: Submission) -> None:
        """Without files: put `shipment.archive` where the job's `Stage.unpack` finds it, unless the request has it."""

    async def shared_folder(self, job: Submission) -> tuple[Host, str] | None:
        """Return where `stage_in` would copy to, if that is a folder which other tasks may use too."""
        return None

    async def folder_of(self, ref: JobRef) -> tuple[Host, str] | None:
        """Return where a job ran, if the core is to copy its outputs from there."""
        return None

    async def stage_in(self, job: Submission) -> None:
        """Copy `spec.inputs` before the job is created, unless the cluster does that itself."""

    async def stage_out(self, ref: JobRef, spec: JobSpec) -> None:
        """Copy `spec.outputs` after the job has succeeded, unless the cluster or, by `folder_of`, the core does."""

    def deciding_options(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return those of a job's options that may decide its result, and so count for the cache."""
        return options

    def needs_upkeep(self, options: Mapping[str, Any]) -> bool:
        """Say whether `upkeep` has to be called while a job with these options runs."""
        return False

    async def upkeep(self, ref: JobRef, options: Mapping[str, Any]) -> datetime | None:
        """Do what a running job needs from its owner, such as a top-up, and return when to be called again."""
        return None

    async def control(self, action: Control, ref: JobRef) -> None:
        raise self.unsupported(action)

    async def signal(self, ref: JobRef, name: str) -> None:
        """Send a signal, named without `SIG`."""
        raise self.unsupported("signal")

    async def top_up(self, ref: JobRef, amount: Decimal, token: str) -> None:
        """Pay more for a job, at most once for each token."""
        raise self.unsupported("top_up")

    async def panic(self, ref: JobRef, reason: str) -> None:
        raise self.unsupported("panic")

    async def estimate(self, job: Submission) -> list[Estimate]:
        raise self.unsupported("estimate")

    def listing(self, wanted: JobFilter, *, history: bool) -> AsyncIterator[JobStatus]:
        """Yield jobs newest first: those that the cluster holds now or, with `history`, also those long ended."""
        raise self.unsupported("history" if history else "jobs")

    async def other_clusters(self) -> list[str]:
        """Name the clusters to which jobs have gone that `listing` shows only with the filter `cluster`."""
        return []

    async def unlisted_logs(self, names: Collection[str]) -> Mapping[str, tuple[str, int, int]]:
        """Return the token, start and end of our ended jobs whose logs, in the base folder, would have these names."""
        return {}

    async def clock_lead(self) -> float:
        """Return by how many seconds the cluster's clock is ahead of ours, where that can be told."""
        return 0

    async def origins(self, jobs: Sequence[JobStatus]) -> list[str]:
        """Return for each listed job some text that holds its `Submission.origin`, if it has one."""
        return [str(job.native) for job in jobs]

    async def capacity(self) -> Capacity:
        raise self.unsupported("capacity")

    @abstractmethod
    def diagnose(self) -> AsyncIterator[Check]:
        """Check the connection step by step, from reach and sign-in on, starting no job. May stop by raising."""

    async def aclose(self) -> None:
        """Close what was opened."""

    def unsupported(self, what: str) -> Unsupported:
        hint = self.capabilities.why_not.get(what)
        return Unsupported(f"{self.settings.address.scheme}:// does not support {what}" + (f": {hint}" if hint else ""))
