"""Hooks for a flow."""

from __future__ import annotations

from typing import Any

from prefect.client.schemas.objects import FlowRun
from prefect.logging.loggers import flow_run_logger

from gridjobs.engine.running import Reporter, block_on
from prefect_grid.runtime.cancelling import cancel_recorded
from prefect_grid.server.api import Server

_PATIENCE = 60


def cancel_flow_jobs(flow: Any, flow_run: FlowRun, state: Any) -> None:
    """A flow's hook that cancels every job that the run has started: `@flow(on_cancellation=[cancel_flow_jobs])`."""

    async def cancel() -> None:
        async with Server(_PATIENCE) as server:
            await cancel_recorded(server, flow_run.id, Reporter(flow_run_logger(flow_run, flow)))

    block_on(cancel())
