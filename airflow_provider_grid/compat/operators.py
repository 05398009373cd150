"""What an operator needs while its DAG is parsed, and where Airflow calls it in different ways."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import BaseOperator

from airflow_provider_grid.compat.version import AIRFLOW, HAS_TASK_SDK

if TYPE_CHECKING or AIRFLOW >= (3, 2):
    from airflow.sdk.exceptions import TaskDeferralError
else:
    from airflow.exceptions import TaskDeferralError

if TYPE_CHECKING:
    from collections.abc import Iterable
    from datetime import timedelta

__all__ = ["LINKS_ARE_READ_LATER", "SIGTERM_STOPS_THE_TASK", "PortableOperator", "TaskDeferralError", "is_resumed"]

# Airflow 3 calls `on_kill` and lets the task run on.
SIGTERM_STOPS_THE_TASK = not HAS_TASK_SDK
# Airflow 2 asks for a link in its web server, and Airflow 3 on the worker.
LINKS_ARE_READ_LATER = not HAS_TASK_SDK


def is_resumed(ti: Any) -> bool:
    """Say whether this visit follows a deferral."""
    return bool(getattr(getattr(ti, "_ti_context_from_server", ti), "next_method", None))


class PortableOperator(BaseOperator):
    """Has hooks round templating, keeps the rendered view as the first visit left it, and owns its time-out."""

    _own_timeout: timedelta | None = None
    _first_view: Any = None

    def before_templating(self) -> None:
        """`dag.test()` renders the same operator again at each visit."""

    def after_templating(self, before: dict[str, Any], context: Any) -> None:
        """`before` has the templated fields as they were given."""

    # The one method that Airflow calls for plain and for mapped tasks.
    def _do_render_template_fields(
        self, parent: Any, template_fields: Iterable[str], context: Any, jinja_env: Any, seen_oids: set[int]
    ) -> None:
        if parent is not self:
            super()._do_render_template_fields(parent, template_fields, context, jinja_env, seen_oids)
            return
        self.before_templating()
        before = {name: getattr(self, name, None) for name in template_fields}
        super()._do_render_template_fields(parent, template_fields, context, jinja_env, seen_oids)
        self.after_templating(before, context)
        if is_resumed(ti := context.get("ti")):
            if HAS_TASK_SDK:
                # With no fields, the worker stores no view.
                self.template_fields = ()
            else:
                self._first_view = _views().get_templated_fields(ti)

    def begin_visit(self, context: Any) -> None:
        vars(self).pop("template_fields", None)
        if self._first_view:
            _views()(context["ti"], render_templates=False, rendered_fields=self._first_view).write()

    @property
    def task_timeout(self) -> timedelta | None:
        """The `execution_timeout` that the task was given."""
        return self._own_timeout or self.execution_timeout

    if not TYPE_CHECKING and not HAS_TASK_SDK:

        def pre_execute(self, context: Any) -> None:
            """Airflow 2 fails a deferred task at its time-out without running it, so nobody would stop the job."""
            if getattr(self, "deferrable", False) and self.execution_timeout:
                self._own_timeout, self.execution_timeout = self.execution_timeout, None
            super().pre_execute(context)


def _views() -> Any:
    from airflow.models.renderedtifields import RenderedTaskInstanceFields

    return RenderedTaskInstanceFields
