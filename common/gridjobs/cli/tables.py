"""Statuses and plans as tables."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime

from rich.table import Table
from rich.text import Text

from gridjobs.cli.terminal import new_table, plain
from gridjobs.lifecycle.wording import happened, mend, usage_summary
from gridjobs.model import Cause, ElementStatus, JobState, JobStatus, format_seconds

_STYLES = {
    JobState.QUEUED: "yellow",
    JobState.RUNNING: "cyan",
    JobState.SUSPENDED: "magenta",
    JobState.SUCCEEDED: "green",
    JobState.FAILED: "red",
    JobState.CANCELLED: "bright_black",
    JobState.LOST: "red",
}
_FAILED_ELEMENTS_SHOWN = 10


def state_of(item: ElementStatus) -> Text:
    return plain(item.state, _STYLES[item.state])


def run_time(item: ElementStatus) -> str:
    """Return how long a job ran, or has run so far."""
    end = item.ended_at if item.state.ended else datetime.now(UTC)
    return format_seconds((end - item.started_at).total_seconds()) if item.started_at and end else ""


def _local_time(moment: datetime | None, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return moment.astimezone().strftime(form) if moment else ""


def _why(status: JobStatus) -> str:
    cause = status.cause if status.cause not in (Cause.EXIT_CODE, Cause.UNKNOWN) else None
    return ": ".join(filter(None, (cause, " ".join(status.reason.split()))))


def job_list(statuses: Sequence[JobStatus]) -> Table:
    rows = (
        (
            status.handle.id,
            status.name,
            state_of(status),
            "" if status.exit_code is None else str(status.exit_code),
            _local_time(status.submitted_at, "%b %d %H:%M"),
            run_time(status),
            _why(status),
        )
        for status in statuses
    )
    headers = ("ID", "NAME", "STATE", "EXIT", "SUBMITTED", "TIME", "REASON")
    return new_table(headers, rows, wrapped=("NAME", "REASON"))


def tally(statuses: Sequence[JobStatus]) -> str:
    counts = Counter(status.state for status in statuses)
    return ", ".join(f"{counts[state]:,} {state}" for state in JobState if counts[state]) or "No jobs"


def job_details(status: JobStatus) -> Table:
    elements = status.elements or {}
    failed = [f"{index} {happened(elements[index])}" for index in status.failed_indices[:_FAILED_ELEMENTS_SHOWN]]
    facts: dict[str, Text | str | None] = {
        "id": ", ".join(status.handle.ids),
        "name": status.name,
        "state": state_of(status),
        "cause": status.cause,
        "exit code": None if status.exit_code is None else str(status.exit_code),
        "reason": status.reason,
        "elements": "\n".join([*failed, "..."] if len(status.failed_indices) > len(failed) else failed),
        "advice": mend(status),
        "submitted": _local_time(status.submitted_at),
        "started": _local_time(status.started_at),
        "ended": _local_time(status.ended_at),
        "nodes": ", ".join(status.nodes),
        "usage": usage_summary(status),
        "result": None if status.result is None else brief_json(status.result),
        "url": status.url,
        "handle": str(status.handle),
    }
    rows = ((plain(name, "bold"), value) for name, value in facts.items() if value)
    return new_table(("fact", "value"), rows, wrapped=("value",))


def brief_json(value: object, length: int = 2000) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= length else f"{text[:length]}... (--json gives all of it)"
