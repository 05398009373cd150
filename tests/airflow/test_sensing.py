"""Deferred sensors and the API's view of connections, under a real Airflow."""

import time

import pytest

from tests.airflow.scenarios import scenario
from tests.support.airflow import PATIENCE
from tests.support.common import eventually


@pytest.mark.long_on_airflow
@scenario()
def test_a_sensor_follows_a_job_started_elsewhere_and_a_mark_leaves_it_alone(scene):
    job_id = scene.sbatch()
    marked, kept = (scene.start("sense_job", job_id=job_id) for _ in range(2))
    trigger_id = marked.wait("deferred").wait_for_line("begun").row["trigger_id"]
    marked.mark("failed")
    eventually(lambda: not scene.airflow.sql("select 1 from trigger where id = ?", trigger_id), PATIENCE, 1)
    time.sleep(10)  # For a cancel that must not come.
    kept.wait("deferred")
    scene.open_gate()
    assert kept.wait("success").xcom()["state"] == "succeeded"
    assert "ended" in kept.lines()
    assert scene.states() == ["COMPLETED"]


@pytest.mark.long_on_airflow
@scenario()
def test_a_sensors_timeout_leaves_the_job_alone(scene):
    scene.start("sense_timeout", job_id=scene.sbatch()).wait("skipped")
    scene.wait_for_jobs("RUNNING")


@pytest.mark.long_on_airflow
@scenario()
def test_an_id_that_never_existed_is_no_success(scene):
    assert "knows no job 9999999" in scene.start("sense_job", job_id="9999999").wait("failed").log()


@pytest.mark.long_on_airflow
@scenario()
def test_the_capacity_sensor_waits_for_free_gpus(scene):
    log = scene.folder / f"slurm-{scene.sbatch('--gres=gpu:1')}.out"
    eventually(lambda: log.exists() and "begun" in log.read_text(), PATIENCE, 1)
    task = scene.start("sense_room").wait("deferred")
    scene.open_gate()
    assert task.wait("success").xcom() == 1


@scenario()
def test_the_api_serves_the_forms_hides_secrets_and_tests_a_connection(scene):
    call = scene.airflow.call
    forms = {form["connection_type"]: form for form in call("GET", f"{scene.airflow.url}/ui/connections/hook_meta")}
    assert forms["gridslurm"]["extra_fields"]["key_secret"]["schema"]["format"] == "password"
    scene.airflow.add_connection(scene.name, "slurm+ssh://me@127.0.0.1:1", "gridslurm", key_secret="the key's text")
    assert "the key's text" not in call("GET", f"connections/{scene.name}")["extra"]

    extra = f'{{"url": "{scene.slurm.url}"}}'
    body = {"connection_id": "tried", "conn_type": "gridslurm", "extra": extra, "password": scene.slurm.token}
    assert call("POST", "connections/test", body)["status"] is True
    assert call("POST", "connections/test", body | {"password": scene.slurm.token[:-4]})["status"] is False
