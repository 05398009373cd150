"""Airflow's release, found without importing Airflow."""

from __future__ import annotations

from importlib.metadata import PackageNotFoundError, version

from packaging.version import Version

try:
    _installed = version("apache-airflow-core")
except PackageNotFoundError:
    _installed = version("apache-airflow")

AIRFLOW = Version(_installed).release[:2]
HAS_TASK_SDK = AIRFLOW >= (3, 0)
