"""Statuses in words: what happened, what it used, and what to change."""

from __future__ import annotations

from collections.abc import Iterator

from gridjobs.client.packs.verdicts import LATE
from gridjobs.model import Cause, ElementStatus, JobHandle, JobState, JobStatus, Size, format_seconds

_HAPPENED = {
    Cause.SIGNAL: "was killed by a signal",
    Cause.OUT_OF_MEMORY: "ran out of memory",
    Cause.TIME_LIMIT: "ran out of time",
    Cause.PREEMPTED: "was preempted",
    Cause.NODE_FAILURE: "lost its node",
    Cause.OUT_OF_CREDITS: "ran out of credits",
    Cause.NEVER_STARTED: "never started",
    Cause.STAGING: "could not hand over its files or result",
}
_MEND = {
    Cause.OUT_OF_MEMORY: "Ask for more `memory`, or let `resubmit` raise it.",
    Cause.TIME_LIMIT: "Raise `time_limit`, let `resubmit` raise it, or use `checkpoint`.",
    Cause.PREEMPTED: "Use `resubmit` to run it again, or capacity that is not preempted.",
    Cause.NODE_FAILURE: "This is not the job's fault; `resubmit` runs it again on another node.",
    Cause.OUT_OF_CREDITS: "Lock more credits, or allow top-ups.",
}
_MEND_BY_CODE = {
    75: "With `checkpoint`, this code asks to continue: set that option.",
    126: "That code usually means that a program lacks permission to run.",
    127: "That code usually means that a program was not found: check `setup`, PATH, the image and .gitignore.",
    137: "That code usually means SIGKILL, often for using too much memory.",
}
# Advice on a request is given only when the job ran this long, and used under a quarter of it.
_LONG_ENOUGH_SECONDS = 60


def happened(item: ElementStatus) -> str:
    """Return a status as the rest of a sentence: `failed with exit code 3`."""
    if item.state is JobState.FAILED:
        text = _HAPPENED.get(item.cause or Cause.UNKNOWN, "failed")
        text += f" with exit code {item.exit_code}" if item.exit_code and text == "failed" else ""
    elif item.state is JobState.SUCCEEDED:
        text = "succeeded"
    else:
        text = f"{'was' if item.state.ended else 'is'} {item.state}"
    if item.nodes and item.state in (JobState.RUNNING, JobState.FAILED):
        text += f" on {', '.join(item.nodes[:4])}{' and more' if len(item.nodes) > 4 else ''}"
    return f"{text}: {item.reason}" if item.reason and item.reason not in text else text


def logs_command(handle: JobHandle, url: str) -> str:
    return f"gridjobs logs '{handle!s:.2000}' --on '{url}'"


def mend(item: ElementStatus) -> str:
    """Return what to change after a failure, where something can be said."""
    if item.state is JobState.LOST:
        return "Its work may or may not be done; check what it should have written."
    if item.cause is Cause.EXIT_CODE:
        return _MEND_BY_CODE.get(item.exit_code or 0, "")
    if item.reason == LATE:
        return "Raise `time_limit`, or let `resubmit` raise it."
    return _MEND.get(item.cause or Cause.UNKNOWN, "")


def out_of_runs(max_runs: int, name: str | None) -> str:
    """Return what to change when a checkpoint's runs are used up."""
    later = (
        f"Run it again to go on from the checkpoint {name!r}."
        if name
        else "With a `name` for the checkpoint, a later run could go on from here."
    )
    return (
        f"The work is not finished, and has had its checkpoint's `max_runs` of {max_runs}. Raise that or `time_limit`, "
        f"and check that each run goes on from what the last has saved in $GRID_CHECKPOINT_DIR. {later}"
    )


def usage_summary(status: JobStatus) -> str:
    """Return one line on an ended job's times and usage. What the cluster does not report is left out."""
    parts = []
    if status.queued_seconds is not None:
        parts.append(f"queued {format_seconds(status.queued_seconds)}")
    if status.run_seconds is not None:
        parts.append(f"ran {format_seconds(status.run_seconds)}")
    items = list(status.elements.values()) if status.elements else [status]
    usages = [item.usage for item in items if item.usage]
    advice = []
    if (efficiency := _mean(item.cpu_efficiency for item in items)) is not None:
        cpus = max(usage.cpus or 0 for usage in usages)
        parts.append(f"used {efficiency:.0%} of {cpus} CPU{'s' if cpus > 1 else ''}")
        if cpus >= 4 and efficiency < 0.25:
            advice.append(f"{max(round(cpus * efficiency * 1.5), 1)} of the {cpus} CPUs")
    if peak := max((usage.peak_memory or 0 for usage in usages), default=0):
        asked = max(usage.memory or 0 for usage in usages)
        parts.append(f"peak memory {Size(peak).rounded}" + (f" of {Size(asked).rounded}" if asked else ""))
        if asked >= 2**30 and peak < asked / 4:
            advice.append(f"{Size(max(peak * 3 // 2, 2**27)).rounded} of memory")
    if status.cost is not None:
        parts.append(f"cost {status.cost.normalize():f}")
    telling = status.state is JobState.SUCCEEDED and (status.run_seconds or 0) >= _LONG_ENOUGH_SECONDS
    return ", ".join(parts) + (f". About {' and '.join(advice)} would do" if advice and telling else "")


def _mean(values: Iterator[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
