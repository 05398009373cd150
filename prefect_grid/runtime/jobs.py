"""What the tasks do, once for the blocking and the async form of each."""

from __future__ import annotations

import asyncio
import contextlib
from datetime import timedelta

from gridjobs import InvalidSpec, JobHandle, JobSpec, Outcome
from gridjobs.engine.running import ClusterClient, Done, RunOptions, cancel_task, drive, finish, observe, opened
from prefect_grid.runtime.calls import Call
from prefect_grid.runtime.clusters import ClusterOrBlock, ClustersOrBlocks, by_name
from prefect_grid.server.records import Document


async def run(call: Call, spec: JobSpec, on: ClustersOrBlocks, options: RunOptions, *, detach: bool = False) -> Outcome:
    return (await see_through(call, spec, on, options, detach=detach)).checked()


async def see_through(
    call: Call, spec: JobSpec, on: ClustersOrBlocks, options: RunOptions, *, detach: bool = False
) -> Done:
    async with call.run(spec, on, options, detach=detach) as (task, hold):
        progress, gate = hold.document.progress, call.scope.starting()
        driving = drive(
            task, should_cancel=call.should_cancel, progress=progress, reconnect=call.reconnect(on), gate=gate
        )
        return await call.guarded(driving, hold)


def _only(on: ClustersOrBlocks) -> tuple[str, ClusterOrBlock]:
    named = by_name(on)
    if len(named) != 1:
        raise InvalidSpec("A handle belongs to one cluster; to choose among several, use run_job")
    return next(iter(named.items()))


async def submit(call: Call, spec: JobSpec, on: ClusterOrBlock, key: str | None) -> JobHandle:
    return (await run(call, spec, dict([_only(on)]), RunOptions(key=key), detach=True)).handle


async def _submitted_here(call: Call, handle: JobHandle) -> Document | None:
    await call.scope.refresh(call.caller)
    text = str(handle)
    for document in call.scope.documents.values():
        if any(job.get("handle") == text for job in (document.contents.record or {}).get("jobs", ())):
            return document
    return None


async def wait(
    call: Call, handle: JobHandle | str, on: ClusterOrBlock, timeout: float | str | timedelta | None
) -> Outcome:
    (name, target), handle = _only(on), JobHandle.parse(handle)
    seconds = RunOptions(timeout=timeout).timeout
    document = await _submitted_here(call, handle)
    reporter = call.reporter(document)

    async def clean_up(cluster: ClusterClient) -> None:
        if document and await call.run_is_cancelled():
            await cancel_task(document, dict.fromkeys(document.contents.clusters, cluster), reporter)

    async def watch(cluster: ClusterClient) -> Outcome:
        try:
            done = await observe(cluster, handle, reporter)
        except asyncio.CancelledError:
            await finish(clean_up(cluster))
            raise
        await reporter.flush()
        outcome = done.checked()
        reporter.info(done.message)
        return outcome

    async with opened({name: await call.cluster(target)}) as clusters:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await call.guarded(watch(clusters[name]))
    raise TimeoutError(f"Gave up waiting for job {handle.id}; it is left as it is")


async def cancel(call: Call, handle: JobHandle | str, on: ClusterOrBlock) -> None:
    name, target = _only(on)
    async with opened({name: await call.cluster(target)}) as clusters:
        await clusters[name].cancel(handle)
    call.caller.logger.info("Asked %s to cancel job %s", name, JobHandle.parse(handle).id)
