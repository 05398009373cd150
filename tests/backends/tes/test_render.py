"""What is sent, against the published interface, and what is refused before anything is."""

import json

import jsonschema
import pytest
import yaml

import gridjobs
from gridjobs import InvalidSettings, InvalidSpec, Unsupported
from gridjobs.backends.tes.output import read_output
from gridjobs.backends.tes.settings import TesSettings
from tests.backends.tes.helpers import document, job
from tests.support.common import GOLDEN, third_party_data

FULL = job(
    "true",
    {"volumes": ["/scratch"], "backend_parameters": {"VmSize": "D64"}, "task": {"description": "all fields"}},
    name="My.Task",
    image="debian:12",
    labels={"team": "a"},
    cpus=4,
    memory="1536M",
    disk="10G",
    spot=True,
    partition="west",
    time_limit="1h",
    inputs=["s3://b/reads.fq", "s3://b/ref/"],
    outputs={"/out/a.bam": "s3://b/a.bam"},
)


def render(spec, **settings):
    return gridjobs.connect("tes+http://127.0.0.1:1", **settings).render(spec)


@pytest.fixture(scope="module")
def validate():
    """Checks a task against the OpenAPI file, with unknown fields refused as Funnel does."""
    api = yaml.safe_load((third_party_data("tes") / "task_execution_service.openapi.yaml").read_text())
    for schema in api["components"]["schemas"].values():
        if "properties" in schema:
            schema["additionalProperties"] = False
    return jsonschema.Draft4Validator(
        {"$ref": "#/components/schemas/tesTask", "components": api["components"]}
    ).validate


def test_every_field_has_its_place():
    task = render(FULL)
    assert task["resources"] == {
        "cpu_cores": 4,
        "ram_gb": 1.5,
        "disk_gb": 10,
        "preemptible": True,
        "zones": ["west"],
        "backend_parameters": {"VmSize": "D64"},
        "backend_parameters_strict": True,
    }
    assert task["inputs"][:2] == [
        {"url": "s3://b/reads.fq", "path": "/gridjobs/work/reads.fq", "type": "FILE"},
        {"url": "s3://b/ref/", "path": "/gridjobs/work/ref", "type": "DIRECTORY"},
    ]
    assert task["outputs"] == [{"url": "s3://b/a.bam", "path": "/out/a.bam", "type": "FILE"}]
    assert (task["volumes"], task["description"]) == (["/scratch", "/gridjobs/work"], "all fields")


def test_what_we_send_meets_the_openapi_file(validate):
    timed = job(None, {"task": document("a", "b")}, time_limit="1m", env={"A": "b"}, array=2)
    for task in (render(FULL), render(job("true", image="i")), *render(timed)):
        validate(task)
    with pytest.raises(jsonschema.ValidationError):
        validate({**render(FULL), "time_limit": 5})


def test_funnels_examples_are_sent_as_they_are(validate):
    examples = sorted((third_party_data("tes") / "funnel-examples").glob("*.json"))
    assert examples
    for path in examples:
        task = render(job(None, {"task": "\ufeff" + path.read_text().replace("\n", "\r\n")}))
        validate(task)
        del task["tags"]
        assert task == json.loads(path.read_text().replace("ramGb", "ram_gb").replace("diskGb", "disk_gb"))


def test_a_documents_resources_win_over_the_sites_defaults_but_not_over_the_spec():
    task = document("true", name="Own", resources={"cpuCores": 8, "ramGb": 0.1, "diskGb": 3})
    sent = render(job(None, {"task": task}, disk="5G"), defaults={"name": "site", "cpus": 1, "memory": "1G"})
    assert (sent["name"], sent["resources"]) == ("Own", {"cpu_cores": 8, "ram_gb": 0.1, "disk_gb": 5})


def test_a_task_that_was_fetched_from_a_server_can_be_sent_again():
    fetched = document("true", id="old", state="COMPLETE", logs=[], creation_time="", resources=None)
    assert render(job(None, {"task": fetched})).keys() == {"executors", "tags"}


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (job("true"), "needs an image"),
        (job("true", {"zone": "a"}, image="i"), "did you mean 'zones'"),
        (job("true", {"task": document("true")}), "not in both"),
        (job(None, {"task": {"name": "x"}}), "nothing to run"),
        (job(None, {"task": "{"}), "JSON"),
        (job(None, {"task": document("true", gpus=1)}), "task.gpus"),
        (job(None, {"task": {"executors": [{"image": "i"}]}}), "command: is required"),
        (job(None, {"task": document("true", volumes=["data"])}), "absolute"),
        (job(None, {"task": document("true")}, setup="x"), "setup cannot go"),
        (job(None, {"task": document("true")}, inputs=["s3://b/a"]), "absolute"),
        (job("true", image="i", inputs=["/home/me/a"]), "must be a URL"),
        (job(script="#" * 140_000, image="i"), "131,072"),
    ],
)
def test_bad_jobs_are_refused(spec, words):
    with pytest.raises(InvalidSpec, match=words):
        render(spec)


def test_gpus_point_to_backend_parameters():
    with pytest.raises(Unsupported, match="backend_parameters"):
        render(job("true", image="i", gpus=1))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"password": "p"}, "needs a user"),
        ({"user": "u"}, "needs a password"),
        ({"token": "t", "password": "p"}, "one of"),
    ],
)
def test_bad_settings_are_refused(settings, words):
    with pytest.raises(InvalidSettings, match=words):
        render(FULL, **settings)


def test_an_engines_password_box_follows_the_url():
    urls = ("tes+https://host", "tes+https://me@host", "tes+https://host?user=me")
    assert [TesSettings.password_field_for(url) for url in urls] == ["token", "password", "password"]


def test_what_is_stored_keeps_its_form():
    golden = json.loads((GOLDEN / "tes.json").read_text())
    assert render(job("true", image="i"))["tags"] == golden["tags"]
    assert read_output({"logs": [{"logs": [{"stdout": "one\ntwo\n"}]}]}, golden["cursor"], ended=False).data == b"two\n"
