"""A task's whole life within one process."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from gridjobs.backend import registry
from gridjobs.client import output
from gridjobs.client.inner import ClusterClient
from gridjobs.client.targets import Clusters, opened
from gridjobs.concurrency import block_on, finish
from gridjobs.lifecycle.policy import RunOptions
from gridjobs.lifecycle.record import MemoryStore, Store
from gridjobs.lifecycle.report import Reporter
from gridjobs.lifecycle.run import Run
from gridjobs.lifecycle.steps import Done, Wait, Watched
from gridjobs.lifecycle.verdict import explain
from gridjobs.lifecycle.waiting import Reconnect, watch
from gridjobs.model import JobHandle, JobSpec, JobStatus, Outcome


async def drive(
    run: Run,
    *,
    should_cancel: Callable[[], Awaitable[bool]] | None = None,
    progress: Store | None = None,
    reconnect: Reconnect | None = None,
    gate: contextlib.AbstractAsyncContextManager[None] | None = None,
) -> Done:
    """Advance and wait until the task is done.

    If this is cancelled, so are the jobs, unless `should_cancel` finds that only the waiter is going away.
    The first step is made inside `gate`.
    """
    progress = progress or MemoryStore()

    async def clean_up() -> None:
        if should_cancel is None or await should_cancel():
            await run.cancel()

    try:
        async with gate or contextlib.nullcontext():
            step = await run.advance()
        while isinstance(step, Wait):
            step = await run.advance(await watch(step, run.clusters, run.reporter, progress, reconnect))
    except asyncio.CancelledError:
        await finish(clean_up())
        raise
    return step


async def observe(cluster: ClusterClient, handle: JobHandle | str, reporter: Reporter) -> Done:
    """Watch a job that is not ours to its end, with its output. This never cancels it."""
    name = cluster.settings.url
    news = await watch(Wait(jobs=(Watched(cluster=name, handle=cluster.own(handle)),)), {name: cluster}, reporter)
    return await account_of(cluster, news.statuses[0], reporter)


async def account_of(cluster: ClusterClient, status: JobStatus, reporter: Reporter) -> Done:
    """Return the outcome, with its result and its explanation, of an ended job that has no record."""
    status = reporter.masked_status(await output.with_results(cluster.session, status))
    await reporter.tell(cluster.settings.url, status)
    return await explain(cluster, cluster.settings.url, status, reporter)


async def arun(spec: JobSpec, on: Clusters = registry.DEFAULT_PROFILE, **options: Any) -> Outcome:
    """Run a job to its end and return the outcome; raise `JobFailed` unless it succeeded.

    `on` is a profile, a URL or a cluster, or a list or mapping of them. The job is cancelled if this call is.
    The `options`, such as `key`, `queue_timeout`, `resubmit` and `allow_failures`, are in docs/reference/python.md.
    """
    checked = RunOptions(**options)
    async with opened(on) as clusters:
        task = Run(spec, clusters, checked)
        try:
            done = await drive(task)
        except Exception:
            # No retry follows that would find the jobs again.
            await finish(task.cancel())
            raise
    return done.checked()


def run(spec: JobSpec, on: Clusters = registry.DEFAULT_PROFILE, **options: Any) -> Outcome:
    """`arun` for code that is not async. Ctrl-C cancels the job."""
    return block_on(arun(spec, on, **options))
