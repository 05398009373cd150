"""Cancels a flow run's jobs from their records, in any process."""

from __future__ import annotations

from collections.abc import Iterable
from uuid import UUID

from gridjobs import GridError
from gridjobs.engine.running import ClusterClient, JobEntry, Reporter, cancel_task, each
from prefect_grid.runtime.clusters import reached
from prefect_grid.server.api import Server
from prefect_grid.server.records import TASK, Document


def listed(jobs: Iterable[JobEntry]) -> str:
    """Name the jobs that may exist, or return ""."""
    ids: dict[str, list[str]] = {}
    for job in jobs:
        if job.handle or job.sent_at:
            ids.setdefault(job.cluster, []).append(job.handle.id if job.handle else "(id not known yet)")
    return "; ".join(f"job {', '.join(each)} on {cluster}" for cluster, each in ids.items())


async def cancel_documented(
    server: Server, documents: Iterable[Document], reporter: Reporter, home: ClusterClient | None = None
) -> None:
    """`home` is the cluster that the flow itself ran on, if it was a job."""

    async def cancel(document: Document) -> None:
        addresses = {job.cluster: document.contents.clusters[job.cluster] for job in document.live}
        if not addresses:
            return
        try:
            async with reached(addresses, server, home) as found:
                await cancel_task(document, found, reporter)
        except GridError as error:
            if unstopped := listed(document.unstopped):
                reporter.warning(f"J{unstopped[1:]} may still be running, as {error}")

    await each(cancel, documents, limit=64)


async def cancel_recorded(
    server: Server, flow_run_id: UUID, reporter: Reporter, home: ClusterClient | None = None
) -> None:
    await cancel_documented(server, (await Document.all_of(server, flow_run_id, TASK)).values(), reporter, home)
