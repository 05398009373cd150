"""The steps of `gridjobs doctor` on Slurm."""

from __future__ import annotations

import posixpath
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable

from gridjobs.backend import Check
from gridjobs.backends.slurm.accounting import Accounting
from gridjobs.backends.slurm.transport import Search, Transport
from gridjobs.model.errors import GridError
from gridjobs.transport.hosts import Host


async def diagnose(
    transport: Transport, accounting: Accounting, host: Host | None, workdir: Callable[[], Awaitable[str]]
) -> AsyncIterator[Check]:
    yield Check("reach", True, await transport.release())
    # slurmrestd answers a ping whatever the token, so this takes a real call.
    partitions, _ = await transport.machines()
    user = await transport.user()
    yield Check("sign-in", True, f"as {user or 'the token says'}; partitions: {', '.join(p.name for p in partitions)}")
    yield await _accounting(accounting, user)
    if host is None:
        detail = "slurmrestd cannot show files, so there is no output, result or staging, and ends are seen later"
        yield Check("output", None, detail, "set files to 'local' or to an ssh:// URL of a login node")
        return
    try:
        folder = await workdir()
        probe = posixpath.join(folder, f".gridjobs-{uuid.uuid4().hex}")
        await host.mkdir(folder)
        await host.write(probe, b"probe")
        await host.read(probe)
        await host.remove(probe)
    except GridError as error:
        yield Check("work directory", False, str(error), "set scratch to a folder of yours that the nodes share")
    else:
        yield Check("work directory", True, f"{folder} is writable")
        yield Check("output", True, f"read from {host.name}")


async def _accounting(accounting: Accounting, user: str) -> Check:
    try:
        await accounting.search(Search(age=60, user=user or None))
    except GridError as error:
        return Check("accounting", False, str(error), "ask the site about slurmdbd, or set accounting=false")
    if accounting.exists:
        return Check("accounting", True, "the history of jobs can be read")
    detail = "there is no history: a few minutes after its end, a job and its key are forgotten"
    return Check("accounting", None, detail, "keep a waiter running, or ask the site for slurmdbd")
