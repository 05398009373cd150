"""What a scheduler knows of a job. Ids are text without `_`, which sets off one element's index."""

from __future__ import annotations

import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from gridjobs.model import JobRef, split_job_name

# Ways to number an array's tasks other than by the user's own indices.
FROM_ZERO = "position"
FROM_ONE = "from1"


@dataclass(frozen=True, slots=True, kw_only=True)
class Record(ABC):
    """One job, one task of an array, or all of an array's tasks that have not started.

    `state` is in the scheduler's own words. `tasks` are native indices; None if the list was cut short.
    Times are seconds since the epoch, and 0 if unknown. `accounted`: the usage is in, as the database has the end.
    `nodes` is empty until the job has started.
    """

    id: str
    state: tuple[str, ...]
    array_id: str = ""
    tasks: tuple[int, ...] | None = ()
    name: str = ""
    reason: str = ""
    exit_code: int | None = None
    signal: int = 0
    submitted: int = 0
    started: int = 0
    ended: int = 0
    restarts: int = 0
    nodes: str = ""
    user: str = ""
    group: str = ""
    account: str = ""
    partition: str = ""
    cluster: str = ""
    workdir: str = ""
    stdout: str = ""
    stderr: str = ""
    cpus: int | None = None
    memory: int | None = None
    cpu_seconds: float | None = None
    peak_memory: int | None = None
    accounted: bool = False
    # A part of it was killed for its memory, which only the database tells.
    short_of_memory: bool = False
    # It is in the queue, but will never run. It counts as over, and is removed if it is ours.
    parked: bool = False

    @property
    def job_id(self) -> str:
        """The id that the submit gave."""
        return self.array_id or self.id

    @property
    def token(self) -> str:
        return split_job_name(self.name)[1]

    @property
    @abstractmethod
    def is_over(self) -> bool: ...

    @property
    def is_worth_accounting(self) -> bool:
        """Its verdict is worth a short wait for the history, however briefly it ran."""
        return False

    def native(self) -> dict[str, Any]:
        """Return more for `JobStatus.native`."""
        return {}

    @property
    def hosts(self) -> tuple[str, ...]:
        return tuple(self.nodes.split(","))


R = TypeVar("R", bound=Record)


def id_order(job_id: str) -> tuple[int, str]:
    """Sort ids as the numbers that most of them are."""
    return len(job_id), job_id


def by_job(records: Iterable[R]) -> dict[str, list[R]]:
    jobs: dict[str, list[R]] = {}
    for record in records:
        jobs.setdefault(record.job_id, []).append(record)
    return jobs


def for_ids(records: Iterable[R], ids: Iterable[str]) -> dict[str, list[R]]:
    """Sort records under the ids that were asked for; a task of an array also answers to its own."""
    wanted = set(ids)
    found: dict[str, list[R]] = {}
    for record in records:
        for job_id in {record.id, record.job_id} & wanted:
            found.setdefault(job_id, []).append(record)
    return found


def well_formed(refs: Iterable[JobRef], id_pattern: re.Pattern[str]) -> list[JobRef]:
    """A handle is the user's text, and its id goes into URLs and argument lists."""
    is_id = re.compile(rf"(?:{id_pattern.pattern})(_\d+)?", re.ASCII).fullmatch
    return [ref for ref in refs if is_id(ref.id)]


def lookup_id(ref: JobRef) -> str:
    return ref.id.partition("_")[0]


def native_index(ref: JobRef, element: int) -> int:
    is_position = ref.get("index") and element in ref.indices
    return native_indices(ref)[ref.indices.index(element)] if is_position else element


def native_indices(ref: JobRef) -> Sequence[int]:
    first = int(ref.get("index") == FROM_ONE)
    return range(first, first + len(ref.indices)) if ref.get("index") else ref.indices


def is_same_job(ref: JobRef, record: Record) -> bool:
    """Ids wrap around, so the name decides. A job that was renamed since is known by its folder."""
    if not ref.token or not record.name or ref.token == record.token:
        return True
    return not record.token and posixpath.normpath(record.workdir or ".") == posixpath.normpath(ref.get("dir", "/"))


def by_task(ref: JobRef, records: Iterable[R]) -> dict[int | None, R]:
    """Sort the records of one job. Of several runs, the last counts."""
    job_id, _, task = ref.id.partition("_")
    own: dict[int | None, R] = {}
    rest: dict[int | None, R] = {}
    for record in records:
        if not is_same_job(ref, record):
            continue
        if record.array_id != job_id:
            own[None] = record
        elif record.tasks is not None and len(record.tasks) == 1:
            own[record.tasks[0]] = record
        else:
            rest |= dict.fromkeys(record.tasks or native_indices(ref) or (0,), record)
    found = rest | own
    if ref.indices or len(found) > 1:
        # Until a task's start has reached the database, that shows the task as a plain job with the array's id.
        found.pop(None, None)
    return ({None: found[int(task)]} if int(task) in found else {}) if task else found


def by_cluster(refs: Sequence[JobRef]) -> dict[str, list[JobRef]]:
    groups: dict[str, list[JobRef]] = {}
    for ref in refs:
        # References sort their data by name, and this is asked of every job at every poll.
        cluster = ref.data[0][1] if ref.data and ref.data[0][0] == "cluster" else ""
        groups.setdefault(cluster, []).append(ref)
    return groups
