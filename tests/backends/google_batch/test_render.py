"""What is sent to Google, and what is refused before anything is."""

import json

import pytest
from google.cloud import batch_v1
from hypothesis import given, strategies as st

import gridjobs
from gridjobs import InvalidSettings, InvalidSpec, JobHandle, Unsupported
from gridjobs.backend import Submission
from gridjobs.backends.google_batch import names
from gridjobs.backends.google_batch.status import ref_of
from gridjobs.model.identity import token_of
from tests.backends.google_batch.helpers import job
from tests.support.common import GOLDEN
from tests.support.google_batch_standin.rules import broken_rule

RUNNABLES = {"task_groups": [{"task_spec": {"runnables": [{"script": {"text": "true"}}]}}]}


def render(spec, **settings):
    """Return the request, and the job as Google's own class reads it. No call is made."""
    request = gridjobs.connect("gcpbatch://p/us-central1", endpoint="127.0.0.1:1", insecure=True, **settings).render(
        spec
    )
    message = batch_v1.Job.from_json(json.dumps(request["job"]))
    assert broken_rule(request["job_id"], batch_v1.Job.pb(message), "us-central1") is None
    return request, message


def test_resources_machines_and_network():
    options = {
        "machine_type": "n1-standard-8",
        "priority": 7,
        "retries": 2,
        "network": "global/networks/n",
        "subnetwork": "regions/us-central1/subnetworks/s",
        "external_ip": False,
        "service_account": "jobs@p.iam.gserviceaccount.com",
    }
    fields = {"cpus": 4, "memory": "8G", "disk": "50G", "gpus": 2, "gpu_type": "T4", "spot": True, "time_limit": "90m"}
    _, made = render(job("true", options, image="python:3.12", labels={"team": "a"}, **fields))
    task, policy = made.task_groups[0].task_spec, made.allocation_policy
    assert task.compute_resource == batch_v1.ComputeResource(cpu_milli=4000, memory_mib=8192, boot_disk_mib=51200)
    assert (task.max_run_duration.total_seconds(), task.max_retry_count, made.priority) == (5400, 2, 7)
    cards = [{"type_": "nvidia-tesla-t4", "count": 2}]
    machine = {"machine_type": "n1-standard-8", "provisioning_model": "SPOT", "accelerators": cards}
    assert policy.instances == [policy.InstancePolicyOrTemplate(policy=machine, install_gpu_drivers=True)]
    (interface,) = policy.network.network_interfaces
    assert (interface.network, interface.no_external_ip_address) == ("global/networks/n", True)
    assert policy.service_account.email == options["service_account"]
    assert made.labels["team"] == policy.labels["team"] == "a"
    assert made.logs_policy.destination.name == "CLOUD_LOGGING"
    container = task.runnables[0].container
    assert (container.image_uri, container.options, list(container.volumes)) == ("python:3.12", "", [])


def test_a_template():
    _, made = render(job("true", {"instance_template": "big", "gpu_drivers": True}))
    (instance,) = made.allocation_policy.instances
    assert (instance.instance_template, instance.install_gpu_drivers, "policy" in instance) == ("big", True, False)


def test_ranks_share_machines_and_their_cards():
    _, made = render(job("true", tasks=8, nodes=2, gpus=1, gpu_type="h100", image="i"))
    group = made.task_groups[0]
    assert (group.task_count, group.parallelism, group.task_count_per_node) == (8, 8, 4)
    assert (group.require_hosts_file, group.permissive_ssh) == (True, False)
    assert group.task_spec.runnables[1].container.options == "--network host"
    (card,) = made.allocation_policy.instances[0].policy.accelerators
    assert (card.type_, card.count) == ("nvidia-h100-80gb", 4)


@pytest.mark.parametrize(
    "native",
    [
        {"taskGroups": [{"runAsNonRoot": True, "taskSpec": {"maxRunDuration": "60s"}}], "uid": "old"},
        {"task_groups": [{"run_as_non_root": True, "task_spec": {"max_run_duration": {"seconds": 60}}}]},
    ],
)
def test_any_other_field_of_a_job_in_either_spelling(native):
    native = {**native, "allocation_policy": {"instances": [{"policy": {"min_cpu_platform": "Intel Ice Lake"}}]}}
    _, made = render(job("true", {"job": native, "machine_type": "n2-standard-2"}))
    group, policy = made.task_groups[0], made.allocation_policy.instances[0].policy
    assert (group.run_as_non_root, group.task_spec.max_run_duration.total_seconds(), made.uid) == (True, 60, "")
    assert (policy.min_cpu_platform, policy.machine_type) == ("Intel Ice Lake", "n2-standard-2")


def test_a_native_jobs_resources_win_over_the_sites_defaults_but_not_over_the_spec():
    task = {"computeResource": {"cpuMilli": 8000, "memoryMib": 100, "bootDiskMib": 7}, "maxRunDuration": "90s"}
    machine = {"provisioningModel": "SPOT", "accelerators": [{"type": "nvidia-l4", "count": 1}]}
    native = {"taskGroups": [{"taskSpec": task}], "allocationPolicy": {"instances": [{"policy": machine}]}}
    defaults = {"cpus": 1, "memory": "1G", "time_limit": "1h", "spot": False}
    _, made = render(job("true", {"job": native}, disk="1G"), defaults=defaults)
    task, policy = made.task_groups[0].task_spec, made.allocation_policy.instances[0].policy
    assert task.compute_resource == batch_v1.ComputeResource(cpu_milli=8000, memory_mib=100, boot_disk_mib=1024)
    assert (task.max_run_duration.seconds, policy.provisioning_model.name) == (90, "SPOT")
    assert policy.accelerators[0].type_ == "nvidia-l4"


def test_a_containers_own_volumes_do_not_hide_the_mounts():
    options = {"container": {"volumes": ["/etc/x:/x:ro"]}, "mounts": {"/mnt/disks/d": "nfs://10.0.0.2/share"}}
    task = render(job("true", options, image="i"))[1].task_groups[0].task_spec
    assert task.runnables[0].container.volumes == ["/etc/x:/x:ro", "/mnt/disks/d:/mnt/disks/d"]
    assert task.volumes == [
        batch_v1.Volume(nfs={"server": "10.0.0.2", "remote_path": "/share"}, mount_path="/mnt/disks/d")
    ]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (job("true", {"machine_typ": "x"}), "did you mean 'machine_type'"),
        (job("true", {"priority": 100}), "priority"),
        (job("true", {"job": {"taskGroup": []}}), "taskGroup"),
        (job("true", {"job": {"task_groups": [{}, {}]}}), "one task group"),
        (job("true", {"job": RUNNABLES}), "not in both"),
        (job(None, {"job": RUNNABLES}, array=3), "array cannot go"),
        (job(None, {"priority": 1}), "nothing to run"),
        (job("true", {"job_id": "Bad_Id"}), "job_id"),
        (job("true", {"instance_template": "t"}, spot=True), "template"),
        (job("true", {"instance_template": "t"}, gpus=1, gpu_type="l4"), "template"),
        (job("true", gpus=1), "needs gpu_type"),
        (job("true", gpus=1, gpu_type="voodoo"), "voodoo"),
        (job("true", {"external_ip": False}), "subnetwork"),
        (job("true", {"secret_variables": {"A": "hunter2"}}), "A must name a secret"),
        (job("true", {"container": {"password": "hunter2"}}, image="i"), "registry password"),
        (job("true", {"container": {"options": "--init"}}), "needs an image"),
        (job("true", {"container": {"imageUri": "x"}}, image="i"), "image_uri"),
        (job("true", {"mpi": True}, nodes=2, image="i"), "cannot have an image"),
        (job("true", {"mounts": {"data": "gs://b"}}), "absolute"),
        (job("true", inputs=["/home/me/file"]), "gs://"),
        (job("true", array=3, nodes=2), "not both"),
        (job("true", tasks=4, nodes=3), "evenly"),
        (job("true", tasks=5001), "5,000"),
        (job("true", time_limit="15d"), "14 days"),
        (job("true", labels={f"l{n}": "" for n in range(60)}), "63 labels"),
        (job(script="#" * 2**20), "1,000,000"),
    ],
)
def test_bad_jobs_are_refused(spec, words):
    with pytest.raises(InvalidSpec, match=words) as error:
        render(spec)
    assert "hunter2" not in str(error.value)


def test_secrets_point_to_secret_manager():
    with pytest.raises(Unsupported, match="secret_variables"):
        render(job("true", secrets={"A": "b"}))


@pytest.mark.parametrize(
    ("url", "settings", "words"),
    [
        ("gcpbatch://project", {}, "a project and a region"),
        ("gcpbatch://me@project/region", {}, "a project and a region"),
        ("gcpbatch://p/r", {"insecure": True}, "needs an endpoint"),
        ("gcpbatch://p/r", {"endpoint": "http://127.0.0.1:1"}, "host:port"),
        ("gcpbatch://p/r", {"insecure": True, "endpoint": "127.0.0.1:1", "credentials": "{}"}, "no credentials"),
        ("gcpbatch://p/r", {"credentials": "{}", "credentials_file": "k"}, "only one"),
        ("gcpbatch://p/r?log_calls_per_minute=61", {}, "60"),
        ("gcpbatch://p/r?credentials=x", {}, "not allowed in a URL"),
    ],
)
def test_bad_settings_are_refused(url, settings, words):
    with pytest.raises(InvalidSettings, match=words):
        gridjobs.connect(url, **settings)


words = st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1, max_size=80).filter(str.strip)


@given(words, words, words)
def test_any_name_label_and_owner_become_legal(name, key, value):
    render(job("true", name=name, labels={key: value, f"goog-{key}": "", "gridjobs-key": "x"}), owner=value)


def test_long_names_stay_distinct_and_legal_ones_unchanged():
    long, uuid = "Extract.Transform." + "X" * 51, "0f8fad5b-d9cb-469f-a165-70867728950e"
    request, made = render(
        job(
            "true",
            name="legal-name",
            labels={long + "a": long + "a", long + "b": long + "b", "run": uuid, "équipe": "雪"},
        )
    )
    own = {key: value for key, value in made.labels.items() if not key.startswith("gridjobs-")}
    assert (len(own), len(set(own.values())), own["run"], own["équipe"]) == (4, 4, uuid, "雪")
    assert request["job_id"].startswith("legal-name-g1")
    ids = {names.job_id(Submission(spec=job("true", name=long), token=token_of(key), fingerprint="")) for key in "ab"}
    assert [len(text) for text in ids] == [63, 63]


def test_what_is_stored_keeps_its_form():
    golden = json.loads((GOLDEN / "google_batch.json").read_text())
    request, made = render(job("true", name="My.Task 1", labels={"Run": "manual__2026-01-01T00:00"}), owner="Team A")
    made = batch_v1.Job.pb(made)
    made.name, made.uid, made.create_time.seconds = (
        f"projects/1/locations/r/jobs/{request['job_id']}",
        "u-1",
        1767225600,
    )
    assert golden == {
        "job_id": request["job_id"],
        "labels": dict(made.labels),
        "variables": dict(made.task_groups[0].task_spec.environment.variables),
        "handle": str(JobHandle("google_batch", (ref_of(made),))),
    }
