"""A job on any cluster as a task. Loading this module is part of parsing a DAG, so running is `execution`'s."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow_provider_grid.operators.description import JobDescription

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_provider_grid.runtime.execution import Execution


class GridJobOperator(JobDescription):
    """Runs a job, and returns its outcome as a dict. docs/airflow.md describes the arguments.

    A subclass for one system sets `backend`, and may override `targets`, `build_spec` and `task_value`.
    """

    _execution: Execution | None = None

    def _visit(self, context: Context, event: dict[str, Any] | None) -> Any:
        from airflow_provider_grid.runtime.execution import Execution

        self._execution = Execution(self, context)
        try:
            return self._execution.go_on(event)
        finally:
            self._execution = None

    def execute(self, context: Context) -> Any:
        return self._visit(context, None)

    def execute_complete(self, context: Context, event: dict[str, Any] | None = None) -> Any:
        return self._visit(context, event)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        from airflow.sdk.exceptions import TaskDeferralError

        from airflow_provider_grid.runtime.execution import Execution

        try:
            return super().resume_execution(next_method, next_kwargs, context)
        except TaskDeferralError as error:
            Execution(self, context).clean_up_after(error)
            raise

    def on_kill(self) -> None:
        """Airflow calls this on SIGTERM and then lets the task run on, so it is for us to stop waiting."""
        if self._execution and self._execution.stoppable:
            self._execution.stoppable = False
            raise WorkerStopped("The worker was told to stop")


class WorkerStopped(BaseException):
    """Like KeyboardInterrupt, this may be raised anywhere, and so must pass every `except Exception`."""
