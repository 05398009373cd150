"""The task's button that leads to its job's page."""

from __future__ import annotations

from typing import Any

from airflow.providers.common.compat.sdk import BaseOperatorLink

from airflow_provider_grid.compat.database import TaskKey, read_xcom
from airflow_provider_grid.compat.operators import LINKS_ARE_READ_LATER

LINK_KEY = "_link_JobLink"


class JobLink(BaseOperatorLink):
    name = "Job"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        if LINKS_ARE_READ_LATER:
            return str(read_xcom(TaskKey.of(ti_key), LINK_KEY) or "")
        # A mapped task that failed before it was expanded is no operator yet.
        return str(getattr(operator, "job_url", ""))
