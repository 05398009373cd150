"""Cancels a flow run's jobs from their records, in any process."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from uuid import UUID

from prefect.client.schemas.objects import FlowRun
from prefect.logging.loggers import flow_run_logger

from gridjobs.client.blocking import block_on
from gridjobs.client.cluster import Cluster
from gridjobs.concurrency.tasks import each
from gridjobs.lifecycle import stopping
from gridjobs.lifecycle.record import JobEntry
from gridjobs.lifecycle.report import Reporter
from gridjobs.model.errors import GridError
from prefect_grid.runtime.clusters import reached
from prefect_grid.server.api import Server
from prefect_grid.server.records import TASK, Document

_PATIENCE = 60


def listed(jobs: Iterable[JobEntry]) -> str:
    """Name the jobs that may exist, or return ""."""
    ids: dict[str, list[str]] = {}
    for job in jobs:
        if job.handle or job.sent_at:
            ids.setdefault(job.cluster, []).append(job.handle.id if job.handle else "(id not known yet)")
    return "; ".join(f"job {', '.join(each)} on {cluster}" for cluster, each in ids.items())


async def cancel_documented(
    server: Server, documents: Iterable[Document], reporter: Reporter, home: Cluster | None = None
) -> None:
    """`home` is the cluster that the flow itself ran on, if it was a job."""

    async def cancel(document: Document) -> None:
        addresses = {job.cluster: document.contents.clusters[job.cluster] for job in document.live}
        if not addresses:
            return
        try:
            async with reached(addresses, server, home) as found:
                await stopping.cancel_task(document, found, reporter)
        except GridError as error:
            if unstopped := listed(document.unstopped):
                reporter.warning(f"J{unstopped[1:]} may still be running, as {error}")

    await each(cancel, documents, limit=64)


async def cancel_recorded(server: Server, flow_run_id: UUID, reporter: Reporter, home: Cluster | None = None) -> None:
    await cancel_documented(server, (await Document.all_of(server, flow_run_id, TASK)).values(), reporter, home)


def cancel_flow_jobs(flow: Any, flow_run: FlowRun, state: Any) -> None:
    """A flow's hook that cancels every job that the run has started: `@flow(on_cancellation=[cancel_flow_jobs])`."""

    async def cancel() -> None:
        async with Server(_PATIENCE) as server:
            await cancel_recorded(server, flow_run.id, Reporter(flow_run_logger(flow_run, flow)))

    block_on(cancel())
