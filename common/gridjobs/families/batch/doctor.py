"""The steps of `gridjobs doctor` on a batch system."""

from __future__ import annotations

import posixpath
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable

from gridjobs.backend import Check
from gridjobs.families.batch.accounting import Accounting
from gridjobs.families.batch.scheduler import AnyScheduler, Search
from gridjobs.model.errors import GridError
from gridjobs.transport.hosts import Host


async def diagnose(
    scheduler: AnyScheduler, accounting: Accounting, host: Host | None, workdir: Callable[[], Awaitable[str]]
) -> AsyncIterator[Check]:
    yield Check("reach", True, await scheduler.release())
    seen, user = await scheduler.sign_in(), await scheduler.user()
    yield Check("sign-in", True, f"as {user or 'the token says'}; {seen}")
    yield await _accounting(accounting, user)
    if host is None:
        detail = "the web API cannot show files, so there is no output, result or staging, and ends are seen later"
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
        return Check(
            "accounting", False, str(error), "ask the site about its accounting database, or set accounting=false"
        )
    if accounting.exists:
        return Check("accounting", True, "the history of jobs can be read")
    detail = "there is no history: a few minutes after its end, a job and its key are forgotten"
    return Check("accounting", None, detail, "keep a waiter running, or ask the site for an accounting database")
