"""The calls that Slurm answers, whether by REST or by its commands. A transport holds no policy."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gridjobs.backends.slurm.records import Node, Partition, Record
from gridjobs.backends.slurm.request import Request
from gridjobs.model.errors import GridError, JobNotFound, NoRoom, Rejected, Unavailable, Unsupported

_NOT_SENT = re.compile(r"unable to contact slurm controller \(connect|connection refused|in standby mode", re.I)
# Whatever else sbatch said on the way, the job may have been queued.
_NO_ANSWER = re.compile(r"socket timed out|zero bytes were|unexpected message received", re.IGNORECASE)
_OUTAGE = re.compile(
    r"unable to contact|communication \w+ failure|message (send|receive) failure"
    r"|connection (reset|timed out|closed)|temporarily (unavailable|disabled|unable)|try again later|rate limit|backoff"
    r"|unable to connect|problem talking to the database|persistent connection|transport endpoint|broken pipe"
    r"|munge (en|de)code failed|unable to establish control",
    re.IGNORECASE,
)
_FULL = re.compile(r"Submit\w*Limit|MaxSubmit|unable to create job record|job queue full", re.IGNORECASE)
_HINTS = {
    "invalid partition": "capacity() lists the partitions",
    "invalid job array": "if the site's MaxArraySize is lower than it seemed, set max_array_size",
    "node configuration is not available": "no node of the partition has what the job asks for",
}


class NoAccounting(Unsupported):
    """The site has no accounting database, or does not show it."""

    def __init__(self) -> None:
        super().__init__("This Slurm cluster has no accounting database that can be reached this way")


@dataclass(frozen=True, kw_only=True)
class Search:
    """Narrows a look at the history, as far as Slurm can be trusted to. `age` is in seconds; no `user` is all."""

    age: float
    user: str | None
    names: Sequence[str] = ()
    account: str | None = None
    partition: str | None = None
    cluster: str = ""
    all_clusters: bool = False


def error_from(words: str, doing: str) -> GridError:
    """Return the error that Slurm's own words stand for; they are the same over every transport."""
    message = f"Slurm could not {doing}: {words}"
    if _NO_ANSWER.search(words):
        return Unavailable(message, maybe_done=True)
    if _FULL.search(words):
        return NoRoom(message)
    if _NOT_SENT.search(words) or _OUTAGE.search(words):
        return Unavailable(message, maybe_done=not _NOT_SENT.search(words))
    if "invalid job id" in words.lower():
        return JobNotFound(message)
    hint = next((f"; {hint}" for cause, hint in _HINTS.items() if cause in words.lower()), "")
    return Rejected(f"Slurm refused to {doing}: {words}{hint}")


class Transport(ABC):
    """`cluster` is a name as for `sbatch -M`, or empty for the local cluster."""

    actions: frozenset[str]
    """Which of hold, release, suspend, resume and requeue it has."""
    poll_interval: float
    """Seconds between status calls when nothing else tells of a change."""
    scan_seconds: float
    """How much of the history can be listed in full at a fair cost."""

    @abstractmethod
    def render(self, request: Request) -> dict[str, Any]: ...

    async def connect(self) -> None:  # noqa: B027 (the commands have nothing to learn first)
        """Learn what `scan_seconds` depends on."""

    @abstractmethod
    async def release(self) -> str:
        """Reach Slurm, and return its release in words."""

    @abstractmethod
    async def user(self) -> str:
        """Return whose jobs these are, or nothing if that cannot be told."""

    @abstractmethod
    async def submit(self, request: Request) -> tuple[str, str]:
        """Return the new job's id and its cluster."""

    async def is_elsewhere(self, cluster: str) -> bool:
        """Say whether this is known to name another cluster than the local one."""
        return False

    async def script_of(self, job_id: str, cluster: str) -> str:
        """Return a job's script as the controller has it, or nothing if that cannot be told."""
        return ""

    @abstractmethod
    async def current(self, ids: Collection[str], cluster: str) -> Mapping[str, Sequence[Record]]:
        """Return the controller's records under each id that it knows."""

    @abstractmethod
    async def queue(self, user: str | None, cluster: str) -> list[Record]:
        """Return all the controller's records of one user, or of everybody."""

    async def named(self, cluster: str) -> Collection[Record]:
        """Return the user's jobs in the controller. Only their ids and names need be up to date."""
        return await self.queue(await self.user() or None, cluster)

    @abstractmethod
    async def accounted(self, ids: Collection[str], cluster: str) -> list[Record]:
        """Return the database's records with their usage, the latest run of each last."""

    @abstractmethod
    async def history(self, search: Search) -> list[Record]: ...

    @abstractmethod
    async def cancel(self, ids: Sequence[str], cluster: str) -> Mapping[str, GridError]:
        """Return the refusals, by id. An ended or unknown job is none."""

    @abstractmethod
    async def control(self, action: str, job_id: str, cluster: str) -> None: ...

    @abstractmethod
    async def signal(self, job_id: str, cluster: str, name: str) -> None:
        """Signal the script and its children."""

    @abstractmethod
    async def machines(self) -> tuple[list[Partition], list[Node]]: ...

    @abstractmethod
    async def max_array_size(self) -> int:
        """Return the number above the highest native index."""

    async def aclose(self) -> None:  # noqa: B027 (the commands hold nothing of their own)
        """Close what was opened."""
