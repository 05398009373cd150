"""A task's state between steps: versioned JSON, with every deadline as an absolute time, and no secret."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gridjobs.client.chores import Chore, Readiness
from gridjobs.client.packs.layout import Layout
from gridjobs.model import JobHandle, JobStatus, parse_indices
from gridjobs.model.errors import GridError
from gridjobs.placement.plan import Plan

VERSION = 2
# Why we are ending a job: the task was cancelled or started over, ran out of time, or was decided without it.
Stop = Literal["cancelled", "timeout", "queue_timeout", "decided"]


def now() -> datetime:
    return datetime.now(UTC)


def check_version(data: Mapping[str, Any], known: int, what: str) -> None:
    if data.get("version", known) > known:
        raise GridError(f"This task's {what} was written by a newer gridjobs; upgrade to go on with it")


class Store(Protocol):
    """An engine's place for one JSON document."""

    async def load(self) -> dict[str, Any] | None: ...

    async def save(self, data: dict[str, Any]) -> None: ...


class RecordStore(Store, Protocol):
    """A record's place, with the pages that hold a long record's past. Only those in its `pages` need be kept."""

    async def load_pages(self, names: Sequence[str]) -> list[dict[str, Any] | None]: ...

    async def save_page(self, name: str, data: dict[str, Any]) -> None: ...


class MemoryStore:
    def __init__(self) -> None:
        self.data: dict[str, Any] | None = None
        self.pages: dict[str, dict[str, Any]] = {}

    async def load_pages(self, names: Sequence[str]) -> list[dict[str, Any] | None]:
        return [self.pages.get(name) for name in names]

    async def save_page(self, name: str, data: dict[str, Any]) -> None:
        self.pages[name] = data

    async def load(self) -> dict[str, Any] | None:
        return self.data

    async def save(self, data: dict[str, Any]) -> None:
        self.data = data


@dataclass(frozen=True, kw_only=True)
class Turn:
    """Which go at the task this is. Both values stay the same while one try waits and resumes.

    A new `try_id` is a retry: live and succeeded jobs are kept, and failed ones replaced.
    A new `generation` starts the task over: what still runs is cancelled, and nothing is reused.
    """

    try_id: str = ""
    generation: str = ""
    label: str = ""
    """The task's name for people, as the webhook gets it."""
    siblings: str = ""
    """Shared by the tasks of one mapping, which have different labels. No two may have one file as an output."""
    origin: Mapping[str, str] | None = None
    """What each of the task's jobs says on its cluster about whose it is."""
    first_epoch: int = 0
    """For a task that is started over after its record has gone: above any that its earlier jobs can have had."""


class Ending(BaseModel):
    """What the end of a job needs of the spec that it was submitted with, which may have been changed since."""

    model_config = ConfigDict(defer_build=True)

    outputs: dict[str, str] = Field(default={})
    inputs: tuple[str, ...] = ()
    # Its result is a function's value, in a wrapping.
    is_function: bool = False
    # The element of each output that is named after its row.
    owners: dict[str, int] = Field(default={})
    # The outputs that are patterns.
    patterns: tuple[str, ...] = ()


class JobEntry(BaseModel):
    """One attempt at one replica, or at some elements of its array."""

    model_config = ConfigDict(defer_build=True)

    number: int = 0
    epoch: int = 0
    replica: int = 0
    attempt: int = 1
    cluster: str
    key: str = ""
    name: str | None = None
    indices: str | None = None
    pack: Layout | None = None
    # Elements whose turn is far off. They get entries of their own as it nears.
    backlog: bool = False
    why: str = ""
    # Not the user's job, but one that gets its cluster ready. It has no replica, and no part in the verdict.
    chore: Chore | None = None

    # What earlier attempts have taught, and what they have used up.
    changes: dict[str, Any] = Field(default={})
    avoid_nodes: tuple[str, ...] = ()
    refused_by: tuple[str, ...] = ()
    moves: int = 0
    retries: int = 0
    continues: int = 0
    preemptions: int = 0
    resends: int = 0

    # The cache and the sizes of past runs have been asked. An engine's retry asks the cache again.
    consulted: bool = False
    is_retry: bool = False
    # What the task's work was known by at that time, until the job's successes are kept.
    work: str | None = None
    # Not a job, but what the cache had.
    cached: bool = False
    # The bytes of memory and seconds of time that it asks for instead of the spec's; None until that is decided.
    lowered: dict[str, int] | None = None
    input_bytes: int = 0

    not_before: datetime | None = None
    delays: int = 0
    # Set, and saved, before the first create: from then on a job may exist under the key.
    sent_at: datetime | None = None
    # When a resend first failed for sure. The request before it may yet arrive.
    doubted_at: datetime | None = None
    # The memory and time that it was sent with: the spec may have been changed since.
    asked: dict[str, Any] = Field(default={})
    # Its entry in the record's `endings`, and whether it was sent with the seal.
    ending: str | None = None
    sealed: bool = False
    handle: JobHandle | None = None
    queue_timeout: float | None = None
    queue_deadline: datetime | None = None
    started: bool = False
    needs_upkeep: bool = False
    upkeep_at: datetime | None = None

    stop: Stop | None = None
    stop_by: datetime | None = None
    status: JobStatus | None = None
    has_results: bool = False
    unread_since: datetime | None = None
    collected: bool = False
    outputs_missing: bool = False
    # A retry inherited this job, and replaces it if it turns out to have failed.
    redo: bool = False
    # Judged, and any successor is in the record.
    closed: bool = False

    @property
    def ended(self) -> bool:
        return self.status is not None and self.status.state.ended

    @property
    def elements(self) -> tuple[int, ...] | None:
        return None if self.indices is None else parse_indices(self.indices)

    @property
    def units(self) -> tuple[int | None, ...]:
        """The elements that this job runs; a plain job is the one element `None`."""
        return (None,) if self.elements is None else self.elements


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True)

    version: int
    # Random, so that two installations never share a key by chance. A user's own key is used in its place.
    nonce: str
    try_id: str
    generation: str
    epoch: int = 0
    deadline: datetime | None = None
    plan: Plan | None = None
    jobs: list[JobEntry] = Field(default=[])
    # The names of the pages to which closed jobs have been moved, each with their replica.
    pages: dict[str, int] = Field(default={})
    jobs_made: int = 0
    announced: list[int] = Field(default=[])
    endings: dict[str, Ending] = Field(default={})
    # A digest of the data that the jobs since the last start-over work on, and the try in which that last changed.
    subject: str | None = None
    changed_in: str | None = None
    readiness: dict[str, Readiness] = Field(default={})

    @classmethod
    def new(cls, turn: Turn) -> Record:
        return cls(
            version=VERSION,
            nonce=uuid.uuid4().hex,
            try_id=turn.try_id,
            generation=turn.generation,
            epoch=turn.first_epoch,
        )

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Record:
        check_version(data, VERSION, "record")
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise GridError(f"This task's record is damaged, so nothing was submitted: {error}") from None

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

    @property
    def current(self) -> list[JobEntry]:
        """The user's jobs since the task was last started over."""
        return [job for job in self.jobs if job.epoch == self.epoch and not job.chore]

    @property
    def has_live_jobs(self) -> bool:
        """Whether a job may be running that no cluster has agreed to cancel."""
        sent = (job for job in self.jobs if (job.handle or job.sent_at) and not job.ended and not job.chore)
        return any(job.stop is None or job.not_before or job.closed for job in sent)

    def ending_of(self, job: JobEntry) -> Ending:
        return self.endings.get(job.ending or "") or Ending()

    @property
    def open(self) -> list[JobEntry]:
        return [job for job in self.jobs if not job.closed]
