"""What passes between the worker and whoever waits. `Wait` and `News` are stored by engines, as versioned JSON."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Self

from gridjobs.lifecycle.record import check_version
from gridjobs.model import JobHandle, JobState, JobStatus, Outcome, PlainJson
from gridjobs.model.errors import JobFailed
from gridjobs.shipping.values import Own, raised_in

VERSION = 1


@dataclass(frozen=True, kw_only=True)
class _Versioned(PlainJson):
    version: int = VERSION

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        check_version(data, VERSION, "wait")
        return super().from_dict(data)


@dataclass(frozen=True, kw_only=True)
class Watched:
    """One job to watch. The wait ends with it, when it is in one of `wake_on`, or is queued at `queue_deadline`."""

    number: int = 0
    cluster: str
    handle: JobHandle
    prefix: str = ""
    follow: bool = True
    queue_deadline: datetime | None = None
    wake_on: tuple[JobState, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Wait(_Versioned):
    """Wait for these jobs, at most until `until`. At `deadline`, the task's own time-out, they are cancelled."""

    jobs: tuple[Watched, ...] = ()
    until: datetime | None = None
    deadline: datetime | None = None
    log_limit: int = 10 * 2**20


@dataclass(frozen=True, kw_only=True)
class News(_Versioned):
    """The latest statuses, by `Watched.number`.

    Those in `with_results` have their results already: a waiter can share those reads among many tasks.
    Those in `started` have been seen out of the queue, even if they are back in it.
    """

    statuses: dict[int, JobStatus] = field(default_factory=dict)
    with_results: tuple[int, ...] = ()
    started: tuple[int, ...] = ()


@dataclass(frozen=True)
class Done:
    """The task's end. `message` explains it to a person. `is_function`: the job was a function's, if that is known."""

    outcome: Outcome
    message: str
    is_function: bool | None = None
    whole_result: Any = field(default=None, repr=False)
    """The outcome's result with the files of a function's large values read in, if it has any."""

    def with_values(self, own: Own | None = None) -> Outcome:
        """`checked`, for a function's job. With `own`, the function's exception is raised in place of `JobFailed`."""
        result = self.outcome.result if self.whole_result is None else self.whole_result
        if self.outcome.state is JobState.FAILED and (error := raised_in(result, own)):
            error.add_note(self.message.partition("\n")[0])
            raise error
        return replace(self.checked(), result=result)

    def checked(self) -> Outcome:
        """Return the outcome, or raise `JobFailed` if the task has ended without success."""
        if self.outcome.state.ended and self.outcome.state is not JobState.SUCCEEDED:
            raise JobFailed(self.message, self.outcome)
        return self.outcome
