"""docs/guides/airflow.md, and a user's own test of a whole DAG."""

import os
import subprocess
import sys

import pytest

from tests.support.airflow import offline_settings
from tests.support.common import ROOT
from tests.support.docs import run_examples

USERS_TEST = """
from airflow.utils.db import initdb
from python_function import dag


def test_the_whole_dag(fake_cluster):
    initdb()
    fake_cluster.play(result={"value": 97}, times=2)
    fake_cluster.play(result={"value": {"digits": "61"}})
    run = dag.test()
    assert run.state == "success"
    assert run.get_task_instance("report").xcom_pull(task_ids="report") == ["61", "61"]
    assert [spec.name for spec in fake_cluster.specs] == ["longest_chain", "longest_chain", "describe"]
"""


def test_the_examples_run(fake_cluster):
    names = run_examples("docs/guides/airflow.md")
    run_examples("docs/guides/testing.md")["test_training"](fake_cluster)
    assert names["running"] == []
    fake_cluster.play(result={"value": "scored"})
    assert names["functions"].get_task("sweep").execute({"ds": "2030-01-02"}) == ["scored"] * 3
    assert names["service"].get_task("stop").upstream_task_ids == {"server", "up"}


@pytest.mark.slow
def test_a_user_can_run_a_whole_dag_against_the_fake_cluster(tmp_path):
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags" / "python_function.py").write_text((ROOT / "example_dags" / "python_function.py").read_text())
    (tmp_path / "test_dag.py").write_text(USERS_TEST)
    env = os.environ | offline_settings(tmp_path) | {"PYTHONPATH": str(tmp_path / "dags")}
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]
