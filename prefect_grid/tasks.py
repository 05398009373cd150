"""The tasks. docs/reference/prefect.md describes them."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

from gridjobs import JobHandle, JobSpec, Outcome
from gridjobs.engine import DEFAULT_PROFILE
from gridjobs.engine.running import RunOptions
from prefect_grid.runtime import jobs
from prefect_grid.runtime.calls import awaiting, blocking
from prefect_grid.runtime.clusters import ClusterOrBlock, ClustersOrBlocks
from prefect_grid.runtime.task_type import task

Seconds = float | str | timedelta | None


@task
def run_job(spec: JobSpec, on: ClustersOrBlocks = DEFAULT_PROFILE, **options: Any) -> Outcome:
    """Run a job to its end and return the outcome; raise `JobFailed` unless it succeeded.

    `on` is a URL, a cluster block or a saved block's name, or a list or mapping of those. The `options` are those
    of `gridjobs.run`.
    """
    return blocking(lambda call: jobs.run(call, spec, on, RunOptions(**options)))


@task
async def arun_job(spec: JobSpec, on: ClustersOrBlocks = DEFAULT_PROFILE, **options: Any) -> Outcome:
    """`run_job` for async flows."""
    return await awaiting(lambda call: jobs.run(call, spec, on, RunOptions(**options)))


@task
def submit_job(spec: JobSpec, on: ClusterOrBlock = DEFAULT_PROFILE, key: str | None = None) -> JobHandle:
    """Start a job and return its handle, without waiting for it."""
    return blocking(lambda call: jobs.submit(call, spec, on, key))


@task
async def asubmit_job(spec: JobSpec, on: ClusterOrBlock = DEFAULT_PROFILE, key: str | None = None) -> JobHandle:
    """`submit_job` for async flows."""
    return await awaiting(lambda call: jobs.submit(call, spec, on, key))


@task
def wait_for_job(handle: JobHandle | str, on: ClusterOrBlock = DEFAULT_PROFILE, timeout: Seconds = None) -> Outcome:
    """Wait for a job's end and return the outcome; raise `JobFailed` unless it succeeded.

    After `timeout` this raises `TimeoutError` and leaves the job alone.
    """
    return blocking(lambda call: jobs.wait(call, handle, on, timeout))


@task
async def await_for_job(
    handle: JobHandle | str, on: ClusterOrBlock = DEFAULT_PROFILE, timeout: Seconds = None
) -> Outcome:
    """`wait_for_job` for async flows."""
    return await awaiting(lambda call: jobs.wait(call, handle, on, timeout))


@task
def cancel_job(handle: JobHandle | str, on: ClusterOrBlock = DEFAULT_PROFILE) -> None:
    """Ask for a job to end. It is no error if it has ended already."""
    blocking(lambda call: jobs.cancel(call, handle, on))


@task
async def acancel_job(handle: JobHandle | str, on: ClusterOrBlock = DEFAULT_PROFILE) -> None:
    """`cancel_job` for async flows."""
    await awaiting(lambda call: jobs.cancel(call, handle, on))
