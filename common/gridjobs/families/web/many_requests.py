"""Calls that take many requests. The core repeats a call only as a whole, which on a lossy line may never succeed."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import replace
from typing import TypeVar

from gridjobs.concurrency import each
from gridjobs.model import JobRef, JobState, JobStatus
from gridjobs.model.errors import GridError, JobNotFound, Rejected, Unavailable
from gridjobs.transport.http.client import insist, read_each

T = TypeVar("T")
R = TypeVar("R")
# After so many items in a row without an answer it is an outage, and the rest are not asked.
_OUTAGE = 4


async def answers(
    ask: Callable[[T], Awaitable[R]], items: Collection[T], *, repeat: bool = True
) -> dict[T, R | Unavailable]:
    """Ask about each item. One that gets no answer has the error in its place."""
    silences: list[Unavailable] = []

    async def answer(item: T) -> R | Unavailable:
        if len(silences) >= _OUTAGE:
            return silences[-1]
        try:
            result = await (insist(ask, item) if repeat else ask(item))
        except Unavailable as error:
            silences.append(error)
            return error
        silences.clear()
        return result

    return dict(zip(items, await each(answer, items), strict=True))


async def offers(ask: Callable[[str], Awaitable[list[R]]], pools: Collection[str]) -> list[R]:
    """Return what all these pools offer. One that is closed to the account offers nothing, unless all are."""
    refusals: list[GridError] = []

    async def offer(pool: str) -> list[R]:
        try:
            return await ask(pool)
        except (JobNotFound, Rejected) as error:
            refusals.append(error)
            return []

    offered = [item for items in await read_each(offer, pools) for item in items]
    if refusals and not offered:
        raise refusals[0]
    return offered


async def poll_result(
    refs: Collection[JobRef],
    statuses: Mapping[JobRef, JobStatus | Unavailable],
    explain: Callable[[JobRef, JobStatus], Awaitable[JobStatus]],
) -> dict[JobRef, JobStatus | GridError]:
    """Return the statuses with each failure explained. Raise if no job got an answer, so that the watcher backs off.

    The verdict stands without the explanation: a log that stays unreadable must not keep a wait from ending.
    """
    silences = [status for status in statuses.values() if isinstance(status, Unavailable)]
    if silences and len(silences) == len(refs):
        raise silences[0]
    failures = {ref: s for ref, s in statuses.items() if isinstance(s, JobStatus) and s.state is JobState.FAILED}

    async def explained(ref: JobRef) -> JobStatus:
        try:
            status = await explain(ref, failures[ref])
        except Unavailable:
            raise
        except GridError:
            return failures[ref]
        return status if status.state is JobState.FAILED else failures[ref]

    for ref, answer in (await answers(explained, list(failures))).items():
        if isinstance(answer, Unavailable):
            words = (failures[ref].reason, f"the details could not be read: {answer}")
            answer = replace(failures[ref], reason="; ".join(filter(None, words)))
        failures[ref] = answer
    return {**statuses, **failures}
