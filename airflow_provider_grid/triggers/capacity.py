"""Waits for a cluster to have room."""

from __future__ import annotations

import asyncio

from airflow.triggers.base import TriggerEvent

from airflow_provider_grid.connections.address import ClusterAddress
from airflow_provider_grid.triggers.base import GridTrigger
from gridjobs import JobSpec


class GridCapacityTrigger(GridTrigger):
    """Fires with `{"room": n}` once `jobs` jobs like `spec` could start on `target`; it asks every `interval`."""

    async def wait(self) -> TriggerEvent:
        target, spec = ClusterAddress(**self.arguments["target"]), JobSpec(**self.arguments["spec"])
        async with await self.patiently(f"use {target.name}", target.acluster) as cluster:
            while True:
                capacity = await self.patiently(f"ask {target.name} what is free", cluster.capacity)
                if (room := capacity.room_for(spec) or 0) >= self.arguments["jobs"]:
                    return TriggerEvent({"room": room})  # type: ignore[no-untyped-call]
                await asyncio.sleep(self.arguments["interval"])
