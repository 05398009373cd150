"""Jobs on a GA4GH TES server."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow_provider_grid.operators.job import GridJobOperator
from gridjobs import JobSpec
from gridjobs.engine import merge

if TYPE_CHECKING:
    from airflow.providers.common.compat.sdk import Context


class TesJobOperator(GridJobOperator):
    """`GridJobOperator` whose `conn_id` must lead to a TES server. `document` is a TES task, as a dict or JSON text."""

    backend = "tes"
    template_fields: Sequence[str] = (*GridJobOperator.template_fields, "document")
    template_fields_renderers = {**GridJobOperator.template_fields_renderers, "document": "json"}  # noqa: RUF012

    def __init__(self, *, document: Mapping[str, Any] | str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.document = document

    def build_spec(self, fields: dict[str, Any], context: Context) -> JobSpec:
        if self.document is not None:
            fields["options"] = merge(fields.get("options", {}), {"tes": {"task": self.document}})
        return super().build_spec(fields, context)
