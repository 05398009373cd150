"""All that one batch system has to supply. It translates and holds no policy."""

from __future__ import annotations

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from gridjobs.backend import Settings, Submission
from gridjobs.families.batch.records import FROM_ZERO, R, Record, for_ids, native_index
from gridjobs.families.batch.request import DEFAULT_MAX_ARRAY_SIZE, Request, Site, needs_positions, path_in
from gridjobs.model import Capacity, JobRef, JobSpec
from gridjobs.model.errors import GridError, Unsupported
from gridjobs.model.status import Fate
from gridjobs.transport.hosts import Host

_SAME_CLOCK_SECONDS = 30
S = TypeVar("S", bound=Settings)
Q = TypeVar("Q", bound=Request)
RecordOf = Callable[[JobRef, int | None], Awaitable[Record | None]]


class NoAccounting(Unsupported):
    def __init__(self) -> None:
        super().__init__("This cluster has no accounting database that can be reached this way")


@dataclass(frozen=True, kw_only=True)
class Search:
    """Narrows a look at the history, as far as that can be trusted. `age` is in seconds; no `user` is all."""

    age: float
    user: str | None
    names: Sequence[str] = ()
    account: str | None = None
    partition: str | None = None
    cluster: str = ""
    all_clusters: bool = False


class Scheduler(ABC, Generic[S, R, Q]):
    """`cluster` is empty but where one connection reaches several."""

    actions: frozenset[str] = frozenset()
    """Which of the `Control` words, `signal`, `history` and `capacity` it has."""
    filters: tuple[str, ...] = ("user",)
    """The fields of its records by which jobs can be listed."""
    id_pattern = re.compile(r"[A-Za-z0-9][A-Za-z0-9.-]*")
    by_commands = True
    """It is reached by its commands on the host that has the files, and not by a web API."""
    makes_folders = False
    """Its `submit` passes `Request.unmade` on to `Runner.run`."""
    told_by_history: tuple[str, ...] = ("cpu_seconds", "peak_memory", "short_of_memory")
    """The fields of an ended job's record that only the history has."""
    keeps_notes = False
    """Its history is late, or leaves jobs out, so `notes` are written and read."""
    poll_interval = 10.0
    """Seconds between status calls when nothing else tells of a change."""
    no_history_seconds = 600.0
    """For how long a cluster is believed that says it has no history."""
    scan_seconds = 6 * 86400.0
    """How much of the history can be listed in full: just under the shortest limit that sites commonly set."""

    def __init__(self, settings: S, array_limit: int | None = None) -> None:
        self.settings = settings
        self.array_limit = array_limit
        self._clock_lead: float | None = None

    @abstractmethod
    def request(self, job: Submission, site: Site, script: str | None = None) -> Q:
        """Translate a job. `script` is the text of `script_path`, once that has been read."""

    @abstractmethod
    async def submit(self, request: Q) -> tuple[str, str]:
        """Return the new job's id and its cluster."""

    @abstractmethod
    async def live(self, user: str | None, cluster: str) -> list[R]:
        """Return all the queue's records of one user, or of everybody."""

    @abstractmethod
    async def cancel(self, ids: Sequence[str], cluster: str) -> Mapping[str, GridError]:
        """Return the refusals, by id. An ended or unknown job is none. `41_3` is one task."""

    @abstractmethod
    def fate(self, record: R) -> Fate:
        """Say in our words where a job stands. An unknown state is not final."""

    @abstractmethod
    async def release(self) -> str:
        """Reach the scheduler, and return its release in words."""

    @abstractmethod
    async def user(self) -> str:
        """Return whose jobs these are, or nothing if that cannot be told."""

    async def ended(self, ids: Collection[str], cluster: str) -> list[R]:
        """Return the accounting's records with their usage, the latest run of each last."""
        raise NoAccounting

    async def history(self, search: Search) -> list[R]:
        raise NoAccounting

    async def current(self, ids: Collection[str], cluster: str) -> Mapping[str, Sequence[R]]:
        """Return the queue's records under each id that it knows."""
        return for_ids(await self.named(cluster), ids)

    async def named(self, cluster: str) -> Collection[R]:
        """Return the user's jobs in the queue. Beside a `current` of its own, only ids and names need be fresh."""
        return await self.live(await self.user() or None, cluster)

    def render(self, request: Q) -> dict[str, Any]:
        return {"script": request.script}

    def read_header(self, spec: JobSpec, script: str | None = None) -> JobSpec:
        """Fill the spec's unset fields from the directives in its script, or in this text of its `script_path`."""
        return spec

    def job_name(self, job: Submission) -> str:
        return job.name()

    def kept_name(self, name: str) -> str:
        """Return what `job_name` makes of the user's name, without the marks."""
        return name

    def numbering(self, spec: JobSpec, site: Site) -> str:
        """Return `FROM_ZERO` or `FROM_ONE` if an array's native indices are positions, and else nothing."""
        return FROM_ZERO * needs_positions(spec, site)

    def clusters_of(self, job: Submission) -> str:
        """Return the clusters that a job asks for, with commas."""
        return ""

    async def output_files(
        self, host: Host, record_of: RecordOf, ref: JobRef, element: int | None
    ) -> tuple[list[str], bool]:
        """Return the files, and whether all elements share them. The default is `out`, with `{id}` and `{index}`."""
        if not ref.get("out"):
            record = await record_of(ref, element)
            named = (record.stdout, record.stderr) if record else ()
            return [path for path in dict.fromkeys(named) if path not in ("", "/dev/null")], False
        index = "" if element is None else str(native_index(ref, element))
        name = ref.get("out").replace("{id}", ref.id).replace("{index}", index)
        return [path_in(ref, name)], False

    def job_of_log(self, file_name: str) -> str:
        """Return the id in a name that an earlier release gave to logs without listing them, and else nothing."""
        return ""

    async def connect(self) -> None:
        """Learn what `scan_seconds` depends on."""

    async def clock(self) -> float | None:
        """Return the cluster's time, if it tells."""
        return None

    async def now(self) -> float:
        """Return the time by the cluster's clock, which ours need not agree with."""
        if self._clock_lead is None:
            theirs = await self.clock()
            lead = 0 if theirs is None else theirs - time.time()
            self._clock_lead = lead if abs(lead) > _SAME_CLOCK_SECONDS else 0
        return time.time() + self._clock_lead

    async def sign_in(self) -> str:
        """Make a call that needs the user's credentials, and return what `doctor` shows of it."""
        return f"{len(await self.named(''))} jobs in the queue"

    async def is_elsewhere(self, cluster: str) -> bool:
        """Say whether this is known to name another cluster than the local one."""
        return False

    async def script_of(self, job_id: str, cluster: str) -> str:
        """Return a job's script as the scheduler has it, or nothing if that cannot be told."""
        return ""

    async def comments(self) -> Mapping[str, str]:
        """Return the comments of the user's jobs, by job id, where `request` puts a job's origin there."""
        return {}

    async def control(self, action: str, job_id: str, cluster: str) -> None:
        raise NotImplementedError

    async def signal(self, job_id: str, cluster: str, name: str) -> None:
        """Signal the script and its children."""
        raise NotImplementedError

    async def capacity(self) -> Capacity:
        raise NotImplementedError

    async def max_array_size(self) -> int:
        """Return the number above the highest native index. It is not asked if `array_limit` is given."""
        return DEFAULT_MAX_ARRAY_SIZE

    async def aclose(self) -> None:
        """Close what was opened."""


AnyScheduler = Scheduler[Any, Any, Any]
