"""Notes of what a job uses on a cluster. They tell `gridjobs clean` which folders are ours, and what keeps them alive.

A note is an empty file, and its time of change is the last use. It is written before what it names is looked at.
Jobs outlive releases, so the names may not change: tests/golden/cleaning.json holds them fast.

    TOKEN.QUEUE.BASE.FOLDER.CODE.ENVIRONMENT.use
"""

from __future__ import annotations

import functools
import logging
import posixpath
import re
from collections.abc import Sequence
from typing import NamedTuple

from gridjobs.backend import Submission
from gridjobs.client import chores
from gridjobs.client.session import Session
from gridjobs.concurrency import each
from gridjobs.model import digest
from gridjobs.model.errors import Rejected
from gridjobs.transport.hosts import Host

log = logging.getLogger(__name__)
# Connections may share a store, so a job that uses one is noted there.
IN_BASE, IN_STORE = ".gridjobs/uses1", "v1/uses"
_NAME = re.compile(r"([\w-]*)\." * 6 + "use", re.ASCII)


class Use(NamedTuple):
    """`token` is empty for a task that has no job yet. `queue` and `base` are marks of the connection."""

    token: str = ""
    queue: str = ""
    base: str = ""
    folder: str = ""
    code: str = ""
    environment: str = ""

    @property
    def file_name(self) -> str:
        return ".".join([*self, "use"])


def parse(file_name: str) -> Use | None:
    return Use(*found.groups()) if (found := _NAME.fullmatch(file_name)) else None


def base_mark(base: str) -> str:
    return digest(posixpath.normpath(base), 8)


async def _write(host: Host, top: str, inside: str, use: Use) -> None:
    path = posixpath.join(folder := posixpath.join(top, inside), use.file_name)
    if await host.saves_by_joining() and not (await host.run(["touch", path])).code:
        return
    try:
        await host.write(path, b"")
    except Rejected:
        await host.mkdir(top, private=inside == IN_STORE)
        await host.mkdir(folder)
        await host.write(path, b"")


async def note(host: Host, base: str, store: str, use: Use) -> None:
    """A job runs although its note cannot be written."""
    try:
        await _write(host, store or base, IN_STORE if store else IN_BASE, use)
    except Rejected as error:
        if store and use.token:
            log.warning("gridjobs clean will not know that this job uses the store: %s", error)


def _use_of(job: Submission, *, same_host: bool) -> tuple[str, Use]:
    """Return the job's store, if it has one, and what it uses."""
    spec, shipment = job.spec, job.shipment
    if chore := chores.place_in(spec):
        return chore.store, Use(folder=chore.folder, environment=chore.environment)
    # On this machine, the folder of a job that has only inputs or outputs goes with the job's record.
    is_staged = spec.workdir is None and bool(spec.inputs or spec.outputs) and not same_host
    has_folder = job.own_folder or is_staged or bool(shipment.folders)
    return shipment.store, Use(folder=job.family * has_folder, code=shipment.code, environment=shipment.environment)


async def note_jobs(session: Session, jobs: Sequence[Submission], patience: float | None) -> None:
    """Note the parts of one order, unless they use nothing of ours."""
    backend = session.backend
    store, use = _use_of(jobs[0], same_host=backend.capabilities.same_host) if jobs else ("", Use())
    if (store or use.folder) and (place := await session.call(backend.base_folder, patience=patience)):
        host, base = place
        use = use._replace(queue=backend.settings.queue_mark(), base=base_mark(base))
        calls = [functools.partial(note, host, base, store, use._replace(token=job.token)) for job in jobs]
        await each(lambda call: session.call(call, patience=patience), calls, 8)
