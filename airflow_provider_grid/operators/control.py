"""Acts on a job that another task, or somebody else, has started."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import BaseOperator

from airflow_provider_grid.operators.arguments import is_known
from gridjobs import InvalidSpec, JobHandle
from gridjobs.engine import suggest

if TYPE_CHECKING:
    from airflow.providers.common.compat.sdk import Context

    from gridjobs import BlockingCluster

_ACTIONS = ("cancel", "hold", "release", "suspend", "resume", "requeue", "signal", "delete")


def check_job(handle: object, job_id: object) -> None:
    if (handle is None) == (job_id is None):
        raise InvalidSpec("Give either handle, which may be a task's outcome, or the cluster's own job_id")


def find_job(cluster: BlockingCluster, handle: Any, job_id: str | int | None) -> JobHandle:
    """Return the job that a handle, a task's outcome or a native id names."""
    check_job(handle, job_id)
    if job_id is not None:
        return cluster.attach(job_id)
    return JobHandle.parse(handle.get("handle", "") if isinstance(handle, Mapping) else handle)


class GridJobControlOperator(BaseOperator):
    """Cancels, holds, releases, suspends, resumes, requeues, signals or deletes a job, and returns its handle."""

    template_fields: Sequence[str] = ("conn_id", "on", "action", "handle", "job_id", "signal")
    ui_color = "#d9ecf2"

    def __init__(
        self,
        *,
        action: str,
        conn_id: str | None = None,
        on: str | None = None,
        handle: Any = None,
        job_id: str | int | None = None,
        signal: str | int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.action = action
        self.conn_id = conn_id
        self.on = on
        self.handle = handle
        self.job_id = job_id
        self.signal = signal
        check_job(handle, job_id)
        if is_known(action):
            self._check_action()

    def _check_action(self) -> None:
        if self.action not in _ACTIONS:
            raise InvalidSpec(f"No action is called {self.action!r}; {suggest(str(self.action), _ACTIONS)}")
        if (self.action == "signal") != (self.signal is not None):
            raise InvalidSpec("signal, such as 'USR1', goes with action='signal'")

    def execute(self, context: Context) -> str:
        from airflow_provider_grid.hooks import GridHook
        from airflow_provider_grid.runtime.execution import without_retries

        with without_retries(), GridHook(self.conn_id, on=self.on).get_conn() as cluster:
            self._check_action()
            handle = find_job(cluster, self.handle, self.job_id)
            getattr(cluster, self.action)(handle, *([] if self.signal is None else [self.signal]))
        self.log.info("Asked the cluster to %s job %s", self.action, handle.id)
        return str(handle)
