import atexit
import os
import shutil
import tempfile

import pytest

from tests.airflow.scenarios import start_all
from tests.support.airflow import NEWEST, RELEASE, airflow_stack, connection_json, offline_settings

# Airflow reads its settings when it is first imported, and would otherwise make ~/airflow.
_home = tempfile.mkdtemp(prefix="gridjobs-airflow-unit-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
os.environ.update(offline_settings(_home))


@pytest.fixture(scope="package")
def airflow():
    """The one real Airflow, with example_dags/ and tests/airflow/dags/. A test that uses it is `slow`."""
    with airflow_stack(celery=RELEASE == NEWEST) as stack:
        yield stack


@pytest.fixture(scope="package")
def scenarios(request, airflow, slurm):
    wanted = [item for item in request.session.items if not any(mark.args[0] for mark in item.iter_markers("skipif"))]
    return start_all([item.name for item in wanted], airflow, slurm)


@pytest.fixture
def add_connection(monkeypatch):
    """Defines a connection for this process, where `operator.execute({})` runs a job to its end without the stack."""

    def add(conn_id, url, **settings):
        monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", connection_json(url, **settings))
        return conn_id

    return add


@pytest.fixture(autouse=True)
def _local_state(tmp_path, monkeypatch):
    monkeypatch.setenv("GRIDJOBS_LOCAL_STATE", str(tmp_path / "local-state"))
