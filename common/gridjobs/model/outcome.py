"""How a task ended."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gridjobs.model.handle import JobHandle
from gridjobs.model.status import Cause, JobState, JobStatus, PlainJson


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome(PlainJson):
    """The end of one task, over all its replicas and attempts.

    `handle` is the job that decided it, `jobs` the last status of every job that it started, and `failed_indices`
    the elements of an array that did not succeed, also where `allow_failures` let the task pass.
    """

    state: JobState
    handle: JobHandle
    exit_code: int | None = None
    cause: Cause | None = None
    reason: str = ""
    result: Any = None
    failed_indices: tuple[int, ...] = ()
    jobs: tuple[JobStatus, ...] = ()

    @property
    def cached(self) -> bool:
        """Whether nothing had to run, as the cache had it all."""
        return bool(self.jobs) and all(job.native.get("cached") is True for job in self.jobs)

    def to_dict(self) -> dict[str, Any]:
        return PlainJson.to_dict(self) | ({"cached": True} if self.cached else {})
