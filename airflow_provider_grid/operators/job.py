"""A job on any cluster as a task. Loading this module is part of parsing a DAG, so running is `execution`'s."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow_provider_grid.compat.operators import SIGTERM_STOPS_THE_TASK, TaskDeferralError
from airflow_provider_grid.operators.description import JobDescription

if TYPE_CHECKING:
    from airflow.providers.common.compat.sdk import Context

    from airflow_provider_grid.runtime.execution import Execution


class GridJobOperator(JobDescription):
    """Runs a job, and returns its outcome as a dict. docs/reference/airflow.md describes the arguments.

    A subclass for one system sets `backend`, and may override `targets`, `build_spec` and `task_value`.
    """

    _execution: Execution | None = None
    _last_visit: tuple[Any, Any, Any] = (None, None, {})

    def _visit(self, context: Context, event: dict[str, Any] | None) -> Any:
        from airflow_provider_grid.runtime.execution import Execution

        self.begin_visit(context)
        self._execution = execution = Execution(self, context, event)
        try:
            return execution.go_on()
        finally:
            self._execution, self._last_visit = None, (execution.spec, execution.outcome, execution.places)

    def execute(self, context: Context) -> Any:
        return self._visit(context, None)

    def execute_complete(self, context: Context, event: dict[str, Any] | None = None) -> Any:
        return self._visit(context, event)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        from airflow_provider_grid.runtime.execution import Execution

        try:
            return super().resume_execution(next_method, next_kwargs, context)
        except TaskDeferralError as error:
            Execution(self, context).clean_up_after(error)
            raise

    def on_kill(self) -> None:
        """Airflow calls this on SIGTERM. Where it then lets the task run on, it is for us to stop waiting."""
        if self._execution and self._execution.stoppable and not SIGTERM_STOPS_THE_TASK:
            self._execution.stoppable = False
            raise WorkerStopped("The worker was told to stop")

    def get_openlineage_facets_on_start(self) -> Any:
        from airflow_provider_grid.runtime.lineage import lineage_of

        return lineage_of(self, *self._last_visit)

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        return self.get_openlineage_facets_on_start()


class WorkerStopped(BaseException):
    """Like KeyboardInterrupt, this may be raised anywhere, and so must pass every `except Exception`."""
