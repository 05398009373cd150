"""The hook."""

from __future__ import annotations

import asyncio

from airflow.providers.common.compat.sdk import BaseHook

from airflow_provider_grid.connections.address import ClusterAddress
from airflow_provider_grid.connections.forms import GENERIC_TYPE
from gridjobs import BlockingCluster, Cluster, GridError
from gridjobs.engine.running import block_on, client_of

_TEST_SECONDS = 30


class GridHook(BaseHook):
    """Gives the cluster of a connection, or of the profile `on`; with neither, `local://`."""

    conn_name_attr = "conn_id"
    default_conn_name = "grid_default"
    conn_type = GENERIC_TYPE
    hook_name = "Grid: any cluster"

    def __init__(self, conn_id: str | None = None, *, on: str | None = None) -> None:
        super().__init__()
        self.conn_id = conn_id
        self.on = on

    def get_conn(self) -> BlockingCluster:
        """Return the cluster with blocking methods. Use it in a `with` block."""
        return BlockingCluster(ClusterAddress(self.conn_id, on=self.on).cluster())

    async def aget_conn(self) -> Cluster:
        """Return the cluster with async methods. Use it in an `async with` block."""
        return await ClusterAddress(self.conn_id, on=self.on).acluster()

    def test_connection(self) -> tuple[bool, str]:
        """Check the settings, reach and sign-in, starting no job."""
        try:
            return block_on(_diagnose(ClusterAddress(self.conn_id, on=self.on).cluster()))
        except GridError as error:
            return False, str(error)
        except TimeoutError:
            return False, f"The cluster gave no answer within {_TEST_SECONDS} s"


async def _diagnose(cluster: Cluster) -> tuple[bool, str]:
    async with asyncio.timeout(_TEST_SECONDS), cluster:
        checks = [check async for check in client_of(cluster).session.backend.diagnose()]
    failed = [check for check in checks if check.ok is False]
    return not failed, "; ".join(f"{check.name}: {check.detail} {check.mend}".strip() for check in failed or checks)
