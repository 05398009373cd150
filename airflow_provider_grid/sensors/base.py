"""What our sensors share."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import (
    AirflowFailException,
    AirflowSkipException,
    BaseSensorOperator,
    PokeReturnValue,
)

from gridjobs import JobFailed, Unavailable

if TYPE_CHECKING:
    from airflow.providers.common.compat.sdk import Context
    from airflow.triggers.base import BaseTrigger

    from gridjobs import BlockingCluster


class GridSensor(BaseSensorOperator):
    """Looks once, then defers; with `deferrable=False`, or in the mode `reschedule`, it pokes as any sensor does."""

    ui_color = "#e6f1f2"

    def __init__(
        self, *, conn_id: str | None = None, on: str | None = None, deferrable: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.conn_id = conn_id
        self.on = on
        self.deferrable = deferrable

    @abstractmethod
    def look(self, cluster: BlockingCluster, context: Context) -> PokeReturnValue:
        """Say whether the wait is over, and with which value."""

    @abstractmethod
    def trigger(self, cluster: BlockingCluster) -> BaseTrigger: ...

    @contextlib.contextmanager
    def connected(self) -> Iterator[BlockingCluster]:
        from airflow_provider_grid.hooks import GridHook
        from airflow_provider_grid.runtime.execution import without_retries

        try:
            with without_retries(), GridHook(self.conn_id, on=self.on).get_conn() as cluster:
                yield cluster
        except (AirflowFailException, JobFailed) as error:
            if self.soft_fail or self.never_fail:
                raise AirflowSkipException(str(error)) from None
            raise

    def poke(self, context: Context) -> PokeReturnValue:
        try:
            with self.connected() as cluster:
                return self.look(cluster, context)
        except Unavailable as error:
            self.log.warning("Still waiting: %s", error)
            return PokeReturnValue(False)

    def execute(self, context: Context) -> Any:
        from airflow_provider_grid.compat.workers import running_task
        from airflow_provider_grid.connections.address import ClusterAddress
        from airflow_provider_grid.runtime.execution import check_may_defer, without_retries
        from airflow_provider_grid.runtime.task import TaskView
        from airflow_provider_grid.triggers import GridJobTrigger
        from gridjobs.engine.running import client_of

        ti = running_task(context)
        if not self.deferrable or self.reschedule:
            return super().execute(context)
        with without_retries():
            check_may_defer(client := client_of(ClusterAddress(self.conn_id, on=self.on).cluster()), self.executor, ti)
        if client.backend.capabilities.same_process:
            return super().execute(context)
        if seen := self.poke(context):
            return seen.xcom_value
        with self.connected() as cluster:
            trigger = self.trigger(cluster)
        if ti and isinstance(trigger, GridJobTrigger):
            trigger.hand_over(TaskView(ti), None)
        # Airflow 3 does not apply execution_timeout to a task that is deferred.
        limits = [self.timeout, *([self.execution_timeout.total_seconds()] if self.execution_timeout else [])]
        return self.defer(trigger=trigger, method_name="execute_complete", timeout=timedelta(seconds=min(limits)))
