"""What Airflow asks of a provider. This runs whenever Airflow is imported, so it must not import Airflow."""

from __future__ import annotations

import os
from importlib.metadata import version
from typing import Any

from airflow_provider_grid.connections.forms import connection_types

# A process with another id has been forked from the one that started Airflow.
FIRST_PROCESS = os.getpid()


def _option(kind: str, default: str, description: str) -> dict[str, Any]:
    return {"description": description, "version_added": None, "type": kind, "example": None, "default": default}


_OPTIONS = {
    "installation": _option(
        "string", "", "This Airflow's name on clusters: the same on all its hosts, and unlike any other's."
    ),
    "single_host": _option(
        "boolean", "False", "Workers and triggerer share one machine, so local:// jobs may defer under any executor."
    ),
    "shortest_deferral": _option(
        "float", "15", "Seconds that a task stays deferred at least, so that its executor has reported by then."
    ),
}


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "gridjobs",
        "name": "gridjobs",
        "description": "Jobs on batch schedulers, Kubernetes, Google Batch, TES and AI clusters as Airflow tasks.",
        "versions": [version("gridjobs")],
        "connection-types": connection_types(),
        "extra-links": ["airflow_provider_grid.links.JobLink"],
        "task-decorators": [{"name": "grid", "class-name": "airflow_provider_grid.decorators.grid_task"}],
        "triggers": [{"integration-name": "gridjobs", "python-modules": ["airflow_provider_grid.triggers"]}],
        "config": {"grid": {"description": "Settings of the gridjobs provider.", "options": _OPTIONS}},
    }
