"""What the jobs of each name have needed. A sample is the name of an empty file, so one listing reads them all."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import re
from collections.abc import Sequence
from urllib.parse import quote, unquote
from weakref import WeakKeyDictionary

from gridjobs.client import arrays, surveys
from gridjobs.client.session import Session
from gridjobs.concurrency import Batcher, each
from gridjobs.history.needs import RUNS, Sample
from gridjobs.model import JobFilter, JobSpec, JobState, JobStatus, digest
from gridjobs.model.errors import Rejected, Unsupported
from gridjobs.model.file_names import by_row
from gridjobs.shipping.store import Store
from gridjobs.transport.hosts import staging

_FOLDER = "v1/sizes"
_SAMPLE = re.compile(r"(\d{1,12})_(\w+?)" + r"_(\d{1,18})" * 5, re.ASCII)
_LONGEST_NAME = 200
_FROM_ACCOUNTING = 20
# A scheduler looks at a job's memory now and then. Of a short job it may have seen only our shell, at the start.
_SURELY_SAMPLED_SECONDS = 60
_MORE_THAN_A_SHELL = 16 * 2**20
_asking: WeakKeyDictionary[Session, dict[str, Batcher[None, list[JobStatus]]]] = WeakKeyDictionary()


def _folder_of(name: str) -> str:
    quoted = quote(name, safe="").replace(".", "%2E")
    return f"{_FOLDER}/{quoted if len(quoted) <= _LONGEST_NAME else quoted[:150] + digest(name, 16)}"


def _file_of(sample: Sample) -> str:
    return "_".join(map(str, sample))


def sample_of(status: JobStatus, ranks: int = 1) -> Sample | None:
    """Return what a job's successes have needed, if anything is known of that."""
    items = [item for _, item in arrays.elements_of(status) if item.state is JobState.SUCCEEDED]
    if not items or status.ended_at is None:
        return None
    seconds = max((math.ceil(item.run_seconds) or 1 for item in items if item.run_seconds is not None), default=0)
    usages = [item.usage for item in (*items, status) if item.usage]
    peak = max((usage.peak_memory or 0 for usage in usages), default=0)
    is_sampled = peak >= _MORE_THAN_A_SHELL or seconds >= _SURELY_SAMPLED_SECONDS
    asked = max((usage.memory or 0 for usage in usages), default=0) // ranks
    return Sample(int(status.ended_at.timestamp()), job_mark(status), peak // ranks * is_sampled, seconds, 0, asked)


def job_mark(status: JobStatus) -> str:
    token = status.handle.refs[0].token if status.handle.refs else ""
    return digest(f"{status.handle.id} {token or status.submitted_at}", 8)


async def input_bytes(spec: JobSpec) -> int:
    """Return the size of the inputs that the job reads: of an array, those of the element with the most."""
    spread, owners = by_row(spec)
    trees = await staging.input_trees(spread)

    def count() -> int:
        owner_of, sizes = {os.path.normpath(path): index for path, index in owners.items()}, dict[int | None, int]()
        for inside, (source, entries) in trees.items():
            size = sum(os.path.getsize(staging.join(source, entry.path)) for entry in entries if entry.kind == "file")
            sizes[owner_of.get(inside)] = sizes.get(owner_of.get(inside), 0) + size
        return sizes.pop(None, 0) + max(sizes.values(), default=0)

    return await asyncio.to_thread(count)


async def names(store: Store) -> list[str]:
    return sorted(map(unquote, await store.host.names(store.path(_FOLDER))))


async def stored(store: Store, name: str) -> list[Sample]:
    """Return a name's samples, oldest first. Those that no longer count are removed now and then."""
    folder = store.path(_folder_of(name))
    found = filter(None, map(_SAMPLE.fullmatch, await store.host.names(folder)))
    samples = sorted(Sample(int(each[1]), each[2], *map(int, each.groups()[2:])) for each in found)
    if len(samples) > 2 * RUNS:
        with contextlib.suppress(Rejected):
            await each(lambda old: store.host.remove(f"{folder}/{_file_of(old)}"), samples[:-RUNS][:RUNS])
    return samples[-RUNS:]


async def note(store: Store, name: str, sample: Sample) -> None:
    await store.put(f"{_folder_of(name)}/{_file_of(sample)}", b"")


async def accounted_jobs(session: Session, wanted: JobFilter, most: int) -> list[JobStatus]:
    """Return jobs from the cluster's history, with their usage; none if it has no history."""
    with contextlib.suppress(Unsupported, Rejected):
        if "history" in session.backend.capabilities.actions:
            jobs = await surveys.listed(session, wanted, history=True, most=most)
            refs = [job.handle.refs[0] for job in jobs]
            answers = await session.retrying(lambda: session.statuses.ask(refs)) if refs else {}
            return [answer for ref in refs if isinstance(answer := answers.get(ref), JobStatus)]
    return []


async def accounted(session: Session, name: str, ranks: int) -> list[Sample]:
    """Tasks that start together ask once."""

    async def ask(_: object) -> list[JobStatus]:
        return await accounted_jobs(
            session, JobFilter(name=name, state=frozenset({JobState.SUCCEEDED})), _FROM_ACCOUNTING
        )

    askers = _asking.setdefault(session, {})
    try:
        jobs = await askers.setdefault(name, Batcher(ask)).ask([])
    finally:
        askers.pop(name, None)
    return [sample for job in jobs if (sample := sample_of(job, ranks))]


def merged(ours: Sequence[Sample], theirs: Sequence[Sample]) -> list[Sample]:
    known, peaks = {sample.job for sample in ours}, {sample.job: sample.peak for sample in theirs}
    completed = (sample._replace(peak=sample.peak or peaks.get(sample.job, 0)) for sample in ours)
    return sorted([*completed, *(sample for sample in theirs if sample.job not in known)])
