"""Jobs on DeepSquare, and more credits for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import BaseOperator

from airflow_provider_grid.operators.arguments import is_known
from airflow_provider_grid.operators.control import check_job, find_job
from airflow_provider_grid.operators.job import GridJobOperator
from gridjobs import InvalidSpec, JobSpec
from gridjobs.backends.deepsquare.credits import parse_credits
from gridjobs.backends.deepsquare.options import Options
from gridjobs.engine import merge

if TYPE_CHECKING:
    from airflow.providers.common.compat.sdk import Context

Amount = Decimal | int | float | str
_OPTIONS = tuple(Options.model_fields)


class DeepSquareJobOperator(GridJobOperator):
    """`GridJobOperator` for a DeepSquare `conn_id`, with that backend's options as arguments.

    `job_file` names a job document beside the DAG. docs/clusters/deepsquare.md describes the rest.
    """

    backend = "deepsquare"
    template_fields: Sequence[str] = (*GridJobOperator.template_fields, *_OPTIONS, "job_file")

    def __init__(
        self,
        *,
        credits: Amount | None = None,
        budget: Amount | None = None,
        top_up: Amount | None = None,
        top_up_before: timedelta | str | None = None,
        uses: Mapping[str, str] | None = None,
        affinity: str | Sequence[str] | None = None,
        delegate: bool | str | None = None,
        job: Mapping[str, Any] | str | None = None,
        job_file: str | Path | None = None,
        **kwargs: Any,
    ) -> None:
        given = dict(locals())
        super().__init__(**kwargs)
        for name in _OPTIONS:
            setattr(self, name, given[name])
        self.job = job
        self.job_file = job_file
        if not getattr(self, "_BaseOperator__from_mapped", False):
            self._check_known()

    def _check_known(self) -> None:
        # How top-ups fit their budget is checked later, as the connection's defaults may hold some of that.
        known = self.given(("credits", "budget", "uses", "affinity", "delegate"))
        try:
            Options(**{name: value for name, value in known.items() if is_known(value)})
        except InvalidSpec as error:
            raise InvalidSpec(f"Task {self.task_id!r}: {error}") from None

    def build_spec(self, fields: dict[str, Any], context: Context) -> JobSpec:
        own = self.given(_OPTIONS)
        if self.job_file is not None:
            if self.job is not None:
                raise InvalidSpec("give only one of job and job_file")
            text = self.read_file(Path(self.job_file), "job_file")
            own["job"] = self.render_template(text, context) if self.render_script else text
        spec = super().build_spec(fields, context)
        return spec.replace(options=merge(spec.options, {"deepsquare": own})) if own else spec


class DeepSquareTopUpOperator(BaseOperator):
    """Adds credits to a job, and returns its handle.

    One task instance pays once, however often it is retried or cleared. Tasks with one `key` pay once in all.
    """

    template_fields: Sequence[str] = ("conn_id", "on", "credits", "handle", "job_id", "key")
    ui_color = GridJobOperator.ui_color

    def __init__(
        self,
        *,
        conn_id: str | None = None,
        on: str | None = None,
        credits: Amount,
        handle: Any = None,
        job_id: str | int | None = None,
        key: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.conn_id = conn_id
        self.on = on
        self.credits = credits
        self.handle = handle
        self.job_id = job_id
        self.key = key
        check_job(handle, job_id)
        if conn_id is None and on is None:
            raise InvalidSpec(f"Task {self.task_id!r}: {type(self).__name__} needs a conn_id")
        if is_known(credits):
            try:
                parse_credits(credits)
            except ValueError as error:
                raise InvalidSpec(f"Task {self.task_id!r}: {error}") from None

    def execute(self, context: Context) -> str:
        from airflow_provider_grid.hooks import GridHook
        from airflow_provider_grid.runtime.execution import without_retries

        key = self.key
        if key is None and (ti := context.get("ti")):
            # Payments on the chain carry this key's mark, so it may never change.
            key = f"airflow/{ti.dag_id}/{ti.run_id}/{ti.task_id}/{-1 if ti.map_index is None else ti.map_index}"
        with without_retries(), GridHook(self.conn_id, on=self.on).get_conn() as cluster:
            handle = find_job(cluster, self.handle, self.job_id)
            cluster.top_up(handle, str(self.credits), key)
        self.log.info("Job %s has been topped up by %s credits", handle.id, self.credits)
        return str(handle)
