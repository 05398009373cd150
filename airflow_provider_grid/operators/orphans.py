"""Finds the jobs that no process was left to cancel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import BaseOperator

from gridjobs import GridError, InvalidSpec

if TYPE_CHECKING:
    from airflow.providers.common.compat.sdk import Context

    from gridjobs.engine.running import ClusterClient

_ACTIONS = ("list", "cancel")


class GridOrphansOperator(BaseOperator):
    """Lists or cancels this installation's live jobs whose task has ended or is gone, and returns them."""

    template_fields: Sequence[str] = ("conn_id", "on", "action")
    ui_color = "#d9ecf2"

    def __init__(
        self, *, conn_id: str | None = None, on: str | None = None, action: str = "list", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.conn_id = conn_id
        self.on = on
        self.action = action

    def execute(self, context: Context) -> list[dict[str, Any]]:
        from airflow_provider_grid.connections.address import ClusterAddress
        from airflow_provider_grid.runtime.execution import without_retries
        from gridjobs.engine.running import block_on, client_of

        with without_retries():
            if self.action not in _ACTIONS:
                raise InvalidSpec(f"action is 'list' or 'cancel', not {self.action!r}")
            cluster = client_of(ClusterAddress(self.conn_id, on=self.on).cluster())
            try:
                return block_on(self._sweep(cluster))
            finally:
                block_on(cluster.close())

    async def _sweep(self, cluster: ClusterClient) -> list[dict[str, Any]]:
        from airflow_provider_grid.compat.calls import off_loop
        from airflow_provider_grid.compat.database import state_of
        from airflow_provider_grid.runtime.identity import installation, task_in
        from airflow_provider_grid.runtime.records import forget_if_ended
        from airflow_provider_grid.runtime.task import ENDED
        from gridjobs.engine.running import jobs_with_origins

        # The jobs are listed before any state is read, so that none is of a try that began after its task's end.
        jobs = [pair for pair in await jobs_with_origins(cluster.session) if not pair[0].state.ended]
        ours, counts = installation(), Counter(origin["airflow"] for _, origin in jobs if "airflow" in origin)
        self.log.info("%d live jobs are of this installation, %r", counts.pop(ours, 0), ours)
        if counts:
            self.log.info("Those of other installations are left alone: %s", dict(counts))
        orphans, failures = [], []
        for job, origin in jobs:
            if origin.get("airflow") != ours or origin.get("keep") == "detached":
                continue
            if (state := await off_loop(state_of, task := task_in(origin))) not in ENDED:
                continue
            fate = "is left running" + (", as another task may wait for its key" if "keep" in origin else "")
            cancelled = False
            if self.action == "cancel" and "keep" not in origin:
                try:
                    await cluster.cancel(job.handle)
                except GridError as error:
                    failures.append(f"job {job.handle.id}: {error}")
                else:
                    fate, cancelled = "is cancelled", True
                    await off_loop(forget_if_ended, task)
            self.log.warning("Job %s of the task %s (%s) %s", job.handle.id, task, state, fate)
            found = {"job_id": job.handle.id, "handle": str(job.handle), "task_state": state, "cancelled": cancelled}
            orphans.append(found | task._asdict())
        if failures:
            raise GridError(f"Could not cancel {'; '.join(failures)}")
        return orphans
