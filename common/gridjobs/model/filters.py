"""Which jobs a listing should hold."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Annotated, ClassVar

from pydantic import AfterValidator, BeforeValidator

from gridjobs.model.spec import Word
from gridjobs.model.status import JobState, JobStatus
from gridjobs.model.units import parse_duration
from gridjobs.model.validation import Checked

_MOMENTS = ("since", "until", "started_since", "started_until", "ended_since", "ended_until")
# These are applied to every listing by `JobFilter.accepts`; a backend declares the others that it honours.
COMMON_FILTERS = frozenset({"state", "name", "node", "exit_code", *_MOMENTS})


def _is_a_duration(value: object) -> bool:
    return isinstance(value, timedelta) or (isinstance(value, str) and value[-1:].islower())


def _ago(value: object) -> object:
    return datetime.now(UTC) - parse_duration(value) if _is_a_duration(value) else value


def by_our_clock(filters: Mapping[str, object]) -> list[str]:
    """Name the filters that are given as so long ago."""
    return [name for name in _MOMENTS if _is_a_duration(filters.get(name))]


def _is_between(moment: datetime | None, since: datetime | None, until: datetime | None) -> bool:
    return not (since or until) or (moment is not None and (since or moment) <= moment <= (until or moment))


class Page(list[JobStatus]):
    """Some of the jobs that pass a filter. `total` is how many do, or None if they were not all counted."""

    total: int | None = None


Moment = Annotated[datetime, BeforeValidator(_ago), AfterValidator(lambda value: value.astimezone(UTC))]
States = Annotated[frozenset[JobState], BeforeValidator(lambda v: v.split(",") if isinstance(v, str) else v)]


class JobFilter(Checked):
    """`since` and `until` bound the time of submission: a time, or a duration such as `2h` for that long ago."""

    error_title: ClassVar[str] = "Invalid filter"

    state: States | None = None
    name: Word | None = None
    node: Word | None = None
    exit_code: int | None = None
    since: Moment | None = None
    until: Moment | None = None
    started_since: Moment | None = None
    started_until: Moment | None = None
    ended_since: Moment | None = None
    ended_until: Moment | None = None
    user: Word | None = None
    group: Word | None = None
    account: Word | None = None
    partition: Word | None = None
    cluster: Word | None = None
    qos: Word | None = None
    reservation: Word | None = None
    wckey: Word | None = None
    constraints: Word | None = None
    labels: dict[str, str] | None = None

    def accepts(self, status: JobStatus) -> bool:
        submitted = status.submitted_at
        return (
            (self.state is None or status.state in self.state)
            and (self.name is None or status.name == self.name)
            and (self.node is None or self.node in status.nodes)
            and (self.exit_code is None or status.exit_code == self.exit_code)
            and (self.since is None or submitted is None or submitted >= self.since)
            and (self.until is None or submitted is None or submitted <= self.until)
            and _is_between(status.started_at, self.started_since, self.started_until)
            and _is_between(status.ended_at, self.ended_since, self.ended_until)
        )
