"""Every connection here leads to the stand-in, so Google's default credentials are never looked for."""

import json
from datetime import timedelta

import pytest
from google.cloud import batch_v1

import gridjobs
from gridjobs import InvalidSettings, InvalidSpec, JobFailed
from tests.support.google_batch_standin import BatchStandIn
from tests.support.google_batch_standin.job import JOB

PLACE = {"project_id": "test-project", "region": "us-central1"}


def operator(**arguments):
    from airflow_provider_grid.operators import GoogleBatchJobOperator

    return GoogleBatchJobOperator(task_id="Train.Model", **arguments)


def native_job(text):
    runnable = batch_v1.Runnable(container={"image_uri": "busybox", "entrypoint": "/bin/sh", "commands": ["-c", text]})
    task = batch_v1.TaskSpec(
        runnables=[runnable], compute_resource={"cpu_milli": 500}, max_run_duration={"seconds": 3600}
    )
    policy = {"machine_type": "g2-standard-4", "accelerators": [{"type_": "nvidia-l4", "count": 1}]}
    return batch_v1.Job(
        task_groups=[{"task_spec": task, "task_count": 2}],
        allocation_policy={"instances": [{"policy": policy}]},
        labels={"env": "testing"},
        logs_policy={"destination": batch_v1.LogsPolicy.Destination.CLOUD_LOGGING},
    )


@pytest.fixture
def google_connection(monkeypatch):
    def add(**extras):
        connection = {"conn_type": "google_cloud_platform", "extra": extras}
        monkeypatch.setenv("AIRFLOW_CONN_GOOGLE_CLOUD_DEFAULT", json.dumps(connection))

    return add


@pytest.fixture
def server(google_connection):
    with BatchStandIn() as server:
        google_connection(num_retries=5, **server.settings)
        yield server


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", [lambda job: job, batch_v1.Job.to_dict, lambda job: json.loads(batch_v1.Job.to_json(job))]
)
def test_the_arguments_of_googles_own_operator(server, form):
    values = []
    for _ in range(2):
        task = operator(
            job=form(native_job("test {{ word }} = yes")), job_name="nightly", polling_period_seconds=0.05, **PLACE
        )
        task.render_template_fields({"word": "yes"})
        values.append(task.execute({}))
    assert [(value["name"], value["uid"]) for value in values] == [
        (m.message.name, m.message.uid) for m in server.created
    ]
    first, second = server.created
    assert (first.id, second.id[:10], first.message.labels["env"]) == ("nightly", "nightly-g1", "testing")
    assert (first.group.task_count, first.group.task_spec.compute_resource.cpu_milli) == (2, 500)
    assert first.message.allocation_policy.instances[0].policy.accelerators[0].type_ == "nvidia-l4"
    assert f"/jobs/{second.id}?project=test-project" in task.job_url


@pytest.mark.slow
def test_a_failure_and_a_time_out(server, add_connection):
    with pytest.raises(JobFailed, match="exit code 3"):
        operator(conn_id=add_connection("batch", server.url, **server.settings), command="exit 3").execute({})
    assert server.created[0].id.startswith("train-model-g1")
    task = operator(job=native_job("sleep 300"), timeout_seconds=1, **PLACE)
    assert task.execution_timeout == timedelta(seconds=1)
    with pytest.raises(JobFailed):
        task.execute({})
    assert {made.state for made in server.created[1:]} <= {JOB.CANCELLATION_IN_PROGRESS, JOB.CANCELLED}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({"region": "r"}, "needs a conn_id, or project_id and region"), ({"conn_id": "c", **PLACE}, "takes the place")],
)
def test_the_place_is_named_once(arguments, words):
    with pytest.raises(InvalidSpec, match=words):
        operator(command="true", **arguments)


def test_a_google_connections_key_reaches_the_settings_and_not_the_trigger(google_connection):
    """The clusters are built, and make no call."""
    google_connection(extra__google_cloud_platform__keyfile_dict={"private_key": "hunter2"}, impersonation_chain="a")
    (target,) = operator(command="true", impersonation_chain=("b", "c"), **PLACE).targets()
    settings = target.cluster()._client.settings
    assert (settings.url, settings.impersonation_chain) == ("gcpbatch://test-project/us-central1", "b,c")
    assert json.loads(settings.credentials.get_secret_value()) == {"private_key": "hunter2"}
    assert "hunter2" not in json.dumps(target.to_dict())
    google_connection(key_path="/keys/k.json", project="p", region="r", is_anonymous=False)
    settings = operator(command="true", conn_id="google_cloud_default").targets()[0].cluster()._client.settings
    assert (settings.url, settings.credentials_file) == ("gcpbatch://p/r", "/keys/k.json")
    google_connection(key_secret_name="s")
    with pytest.raises(InvalidSettings, match="key_secret_name is not supported"):
        target.cluster()


def test_a_dict_may_hold_whatever_googles_job_takes():
    from google.protobuf.duration_pb2 import Duration

    for limit in (Duration(seconds=5400), timedelta(minutes=90)):
        native = {
            "task_groups": [{"task_spec": {"runnables": [{"script": {"text": "true"}}], "max_run_duration": limit}}],
            "logs_policy": {"destination": batch_v1.LogsPolicy.Destination.CLOUD_LOGGING},
        }
        spec = operator(job=native, **PLACE).build_spec({}, {})
        sent = gridjobs.connect("gcpbatch://p/r", endpoint="127.0.0.1:1", insecure=True).render(spec)["job"]
        assert sent["task_groups"][0]["task_spec"]["max_run_duration"] == "5400s"


def test_a_mapped_task_takes_googles_arguments():
    from airflow.sdk import DAG
    from airflow.serialization.serialized_objects import DagSerialization

    from airflow_provider_grid.operators import GoogleBatchJobOperator

    with DAG("mapped") as dag:
        partial = GoogleBatchJobOperator.partial(task_id="t", job=batch_v1.Job.to_dict(native_job("true")), **PLACE)
        mapped = partial.expand(job_name=["a", "b"])
    assert DagSerialization.to_dict(dag)
    task = mapped.unmap({"job_name": "b"})
    assert task.targets()[0].name == "gcpbatch://test-project/us-central1"
    assert task.build_spec({}, {}).options["google_batch"]["job_id"] == "b"


@pytest.mark.slow
def test_the_example(airflow, server):
    airflow.add_connection("google_batch", server.url, **server.settings)
    airflow.add_connection("google_cloud_default", conn_type="google_cloud_platform", **server.settings)
    run = airflow.trigger("google_batch", **PLACE).wait()
    assert run.task("squares").xcom()["result"] == [1, 4, 9, 16]
    report = run.task("report")
    assert (report.xcom()["uid"], len(server.created)) == (server.jobs["report"].message.uid, 2)
    assert "sum: 30" in report.log()
    assert report.xcom("_link_JobLink").startswith("https://console.cloud.google.com/batch/")
