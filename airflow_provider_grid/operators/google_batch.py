"""Jobs on Google Batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow_provider_grid.operators.job import GridJobOperator
from gridjobs import InvalidSpec, JobSpec
from gridjobs.engine import merge

if TYPE_CHECKING:
    from airflow.providers.common.compat.sdk import Context

    from airflow_provider_grid.connections.address import ClusterAddress
    from gridjobs import Outcome

_DEFAULT_CONN_ID = "google_cloud_default"


def _plain(value: Any) -> Any:
    """Return Google's messages as dicts, which Airflow can template. Importing their classes would slow DAG parsing."""
    if type(value).__module__.startswith("google.cloud.") and hasattr(type(value), "to_dict"):
        return type(value).to_dict(value)
    if type(value).__module__.startswith("google.protobuf.") and hasattr(value, "ToJsonString"):
        return value.ToJsonString()
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


class GoogleBatchJobOperator(GridJobOperator):
    """`GridJobOperator` for Google Batch, which also takes the arguments of `CloudBatchSubmitJobOperator`.

    Give either `conn_id`, or `project_id` and `region`. docs/clusters/google-batch.md describes the rest.
    """

    backend = "google_batch"
    needs_conn_id = False
    template_fields: Sequence[str] = (
        *GridJobOperator.template_fields,
        *("job", "job_name", "project_id", "region", "gcp_conn_id", "impersonation_chain"),
    )
    template_fields_renderers = {**GridJobOperator.template_fields_renderers, "job": "json"}  # noqa: RUF012

    def __init__(
        self,
        *,
        job: Any = None,
        job_name: str | None = None,
        project_id: str | None = None,
        region: str | None = None,
        gcp_conn_id: str | None = _DEFAULT_CONN_ID,
        impersonation_chain: str | Sequence[str] | None = None,
        polling_period_seconds: float | None = None,
        timeout_seconds: float | None = None,
        **kwargs: Any,
    ) -> None:
        # Set first, as the base class calls check_conn_id.
        self._place = (project_id, region, gcp_conn_id)
        if timeout_seconds is not None:
            limits = (timedelta(seconds=timeout_seconds), kwargs.get("execution_timeout"))
            kwargs["execution_timeout"] = min(limit for limit in limits if limit is not None)
        super().__init__(**kwargs)
        self.job = _plain(job)
        self.job_name = job_name
        self.project_id = project_id
        self.region = region
        self.gcp_conn_id = gcp_conn_id
        self.impersonation_chain = impersonation_chain
        self.polling_period_seconds = polling_period_seconds
        self.timeout_seconds = timeout_seconds

    def check_conn_id(self) -> None:
        project_id, region, gcp_conn_id = self._place
        super().check_conn_id()
        is_named = self.conn_id is not None or self.on is not None
        if not is_named and (project_id is None or region is None):
            raise InvalidSpec(f"Task {self.task_id!r}: {type(self).__name__} needs a conn_id, or project_id and region")
        if is_named and (project_id or region or gcp_conn_id not in (None, _DEFAULT_CONN_ID)):
            raise InvalidSpec(f"Task {self.task_id!r}: conn_id takes the place of project_id, region and gcp_conn_id")

    def targets(self) -> list[ClusterAddress]:
        from airflow_provider_grid.connections.address import ClusterAddress

        settings = {"impersonation_chain": self.impersonation_chain, "poll_interval": self.polling_period_seconds}
        overrides: dict[str, Any] = {name: _plain(value) for name, value in settings.items() if value}
        if self.conn_id is not None or self.on is not None:
            return [ClusterAddress(target.conn_id, overrides, target.on) for target in super().targets()]
        self.check_conn_id()
        return [ClusterAddress(self.gcp_conn_id, {**overrides, "url": f"gcpbatch://{self.project_id}/{self.region}"})]

    def build_spec(self, fields: dict[str, Any], context: Context) -> JobSpec:
        from gridjobs.backends.google_batch.names import JOB_ID

        own = {} if self.job is None else {"job": _plain(self.job)}
        if self.job_name is not None:
            fields.setdefault("name", self.job_name)
            if JOB_ID.fullmatch(str(self.job_name)):
                own["job_id"] = self.job_name
        if own:
            fields["options"] = merge(fields.get("options", {}), {"google_batch": own})
        return super().build_spec(fields, context)

    def task_value(self, outcome: Outcome) -> Any:
        """Beside the outcome, `name` and `uid` are where Google's own operator has them."""
        native = next((job.native for job in outcome.jobs if job.handle == outcome.handle), {})
        return {**outcome.to_dict(), "name": native.get("name"), "uid": native.get("uid")}
