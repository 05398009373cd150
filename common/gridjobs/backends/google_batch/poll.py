"""The status of many jobs in few calls, although Batch has no call that gets many."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from gridjobs.backends.google_batch import names
from gridjobs.backends.google_batch.client import Client
from gridjobs.backends.google_batch.status import LIVE_STATES, code_in_prose, has_ended, id_of, state_name
from gridjobs.concurrency import each
from gridjobs.model import JobRef
from gridjobs.model.errors import Rejected

log = logging.getLogger(__name__)
_LIVE = "(" + " OR ".join(f'status.state="{state}"' for state in LIVE_STATES) + ")"
# When more jobs than this fail at once, the exit code in each one's last event saves a call for each.
_FEW_FAILURES = 8
# A large array takes many pages, so its elements are read again no faster than this.
_TASKS_PER_SECOND = 500
# Seconds after a failed array's end for which its tasks are waited for.
_TASKS_PATIENCE = 600


def created(operator: str, seconds: float) -> str:
    return f'createTime {operator} "{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"'


def labelled(key: str, value: str) -> str:
    """Both must be legal as labels. Quoted, as other clients send a key with a hyphen."""
    return f'labels."{key}"="{value}"'


def owned_by(owner: str | None) -> str:
    return labelled(names.OWNER_LABEL, owner) if owner else ""


def awaits_tasks(job: Any) -> bool:
    """Say whether an array is worth waiting for its tasks: without them, elements that succeeded would run again."""
    some_succeeded = any(group.counts.get("SUCCEEDED") for group in job.status.task_groups.values())
    recent = time.time() - job.update_time.seconds < _TASKS_PATIENCE
    return state_name(job) == "FAILED" and some_succeeded and recent


class _Tasks(NamedTuple):
    counts: Any
    read_at: float
    tasks: dict[int, Any]


class Poller:
    def __init__(self, client: Client, owner: str | None) -> None:
        self._client = client
        self._owner = owner
        self._arrays: dict[str, _Tasks] = {}

    async def jobs(self, refs: Sequence[JobRef]) -> dict[str, Any]:
        """Return jobs by id: the live ones from one listing, those that have just ended from another."""
        found: dict[str, Any] = {}
        ours = owned_by(self._owner) or (f'labels."{names.KEY_LABEL}":*' if all(ref.token for ref in refs) else "")
        for live in (True, False):
            missing = {ref.id: int(ref.get("t")) for ref in refs if ref.id not in found and ref.get("t").isdigit()}
            if len(missing) > 1:
                span = [created(">=", min(missing.values())), created("<=", max(missing.values()) + 1)]
                await self._list([ours, *span, _LIVE if live else ""], set(missing), found)
        # Only this call can say that a job is gone: a listing may lag.
        rest = list({ref.id for ref in refs} - found.keys())
        found.update(zip(rest, await each(self._client.get, rest), strict=True))
        return found

    async def _list(self, conditions: list[str], wanted: set[str], found: dict[str, Any]) -> None:
        pages = 0
        try:
            async for page in self._client.jobs(*conditions):
                found.update({id_of(job): job for job in page if id_of(job) in wanted})
                pages += 1
                # Among very many other jobs, asking for the rest one by one is cheaper.
                if len(wanted - found.keys()) < pages:
                    return
        except Rejected as error:
            log.warning("Asking for each job by itself, as listing them is refused: %s", error)

    async def tasks(self, jobs: Mapping[JobRef, Any]) -> dict[JobRef, dict[int, Any]]:
        """Return the tasks of those jobs whose status needs them."""
        failed = [ref for ref, job in jobs.items() if not ref.indices and state_name(job) == "FAILED"]
        if len(failed) > _FEW_FAILURES:
            failed = [ref for ref in failed if code_in_prose(jobs[ref]) is None]
        arrays = [ref for ref, job in jobs.items() if ref.indices and state_name(job) not in ("QUEUED", "SCHEDULED")]
        refs = [*failed, *arrays]
        return dict(zip(refs, await each(lambda ref: self._tasks(ref, jobs[ref]), refs), strict=True))

    async def _tasks(self, ref: JobRef, job: Any) -> dict[int, Any]:
        if has_ended(job):
            self._arrays.pop(job.uid, None)
            return await self._client.tasks(ref.id)
        counts = [dict(group.counts) for group in job.status.task_groups.values()]
        known = self._arrays.get(job.uid)
        due = known is None or time.monotonic() - known.read_at >= len(ref.indices) / _TASKS_PER_SECOND
        if known is None or (due and (known.counts != counts or not known.tasks)):
            known = self._arrays[job.uid] = _Tasks(counts, time.monotonic(), await self._client.tasks(ref.id))
        return known.tasks
