import runpy
import subprocess
import sys

import pytest

from tests.airflow.scenarios import scenario
from tests.support.common import ROOT
from tests.support.projects import OFFLINE
from tests.support.sshd import sshd

EXAMPLES = sorted(set((ROOT / "example_dags").glob("*.py")) - {ROOT / "example_dags" / "run_demo.py"})


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_parses_and_is_stored_the_same_each_time(path):
    from airflow.serialization.serialized_objects import DagSerialization

    first, second = (runpy.run_path(str(path))["dag"] for _ in range(2))
    assert first.dag_id == path.stem
    assert first.tasks
    assert DagSerialization.to_dict(first) == DagSerialization.to_dict(second)


@pytest.mark.slow
def test_the_demo_prints_its_result():
    done = subprocess.run([sys.executable, ROOT / "example_dags" / "run_demo.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    _, _, shallow, deep, verdict = done.stdout.splitlines()
    assert float(shallow.removeprefix("  accuracy(Config(depth=1)) = ")) < 0.7
    assert float(deep.removeprefix("  accuracy(Config(depth=6)) = ")) > 0.85
    assert verdict == "The best depth is 6."
    assert not done.stderr


@pytest.mark.every_airflow
@scenario()
def test_fan_out(scene):
    run = scene.airflow.trigger("fan_out").wait()
    assert run.task("combine").xcom() == {"primes": 664_579, "largest": 9_999_991}
    assert run.task("combine").xcom("outcome")["state"] == "succeeded"
    log = run.task("count", 0).log()
    assert "No conn_id is given, so the job runs on this machine" in log
    assert "183,072 primes from 2 to 2,500,000" in log


@pytest.mark.every_airflow
@scenario()
def test_slurm_script(scene):
    run = scene.airflow.trigger("slurm_script").wait()
    assert f"Run {run.run_id} has 2 CPUs" in run.task("simulate").lines()
    assert run.task("report").xcom() == 16


@pytest.mark.every_airflow
@scenario()
def test_own_folders(scene):
    scene.airflow.add_connection("samples", "local://", scratch=str(scene.folder / "scratch"))
    run = scene.airflow.trigger("own_folders", folder=str(scene.folder)).wait()
    assert run.task("report").xcom() == {"liver": "GATTACA", "lung": "CATTAG"}


@pytest.mark.every_airflow
@scenario()
def test_project(scene):
    server = scene.enter(sshd(scene.slurm))
    scene.airflow.add_connection(
        "project", server.url(), **server.settings, scratch=str(scene.folder), defaults=OFFLINE
    )
    run = scene.airflow.trigger("project").wait()
    assert run.task("best").xcom() == 6
    assert "Pins for Python 3.13-" in run.task("score", 0).log()


@pytest.mark.every_airflow
@scenario()
def test_submit_then_sense(scene):
    run = scene.airflow.trigger("submit_then_sense").wait()
    assert run.task("submit").xcom()["state"] == "queued"
    assert run.task("finished").xcom()["result"] == 42


@pytest.mark.every_airflow
@scenario()
def test_a_functions_value_comes_back_from_slurm_over_an_airflow_ssh_connection(scene):
    server = scene.enter(sshd(scene.slurm))
    scene.airflow.add_connection(
        "slurm_ssh",
        conn_type="ssh",
        fields={"host": "127.0.0.1", "port": server.port, "login": "root"},
        private_key=server.key_file.read_text(),
        host_key=server.host_key,
        conn_timeout=10,
        ssh_config=server.settings["ssh_config"],
        scratch=str(scene.folder),
        poll_interval=2,
    )
    run = scene.airflow.trigger("python_function").wait()
    assert run.task("report").xcom() == [format(97, "x"), format(871, "x")]
    assert len({description["job"] for description in run.task("describe").xcom()}) == 1
