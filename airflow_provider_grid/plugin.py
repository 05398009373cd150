"""What gridjobs does in Airflow's own long-lived processes."""

from __future__ import annotations

import os
import sys
from typing import Any

from airflow.providers.common.compat.sdk import AirflowPlugin

from airflow_provider_grid.compat.port_zero import MIDDLEWARES
from airflow_provider_grid.provider_info import FIRST_PROCESS


class GridPlugin(AirflowPlugin):
    name = "gridjobs"
    fastapi_root_middlewares = MIDDLEWARES

    @classmethod
    def on_load(cls, *args: Any, **kwargs: Any) -> None:
        """Where tasks are forked from, load once what each of a task's visits would otherwise load anew."""
        if os.getpid() == FIRST_PROCESS and (sys.argv[1:2] == ["scheduler"] or sys.argv[1:3] == ["celery", "worker"]):
            import airflow_provider_grid.runtime.execution  # noqa: F401
            from gridjobs.engine.running import load_ahead

            load_ahead()
