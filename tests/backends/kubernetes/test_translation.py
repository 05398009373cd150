"""What is sent to Kubernetes, and how its logs and amounts are read. No server is needed."""

import asyncio
import json

import pytest
from hypothesis import given, strategies as st

import gridjobs
from gridjobs import InvalidSettings, InvalidSpec, JobSpec, Unsupported
from gridjobs.backends.kubernetes import logs, marks
from gridjobs.backends.kubernetes.capacity import quantity
from tests.support.common import GOLDEN


def rendered(settings=None, **fields):
    settings = dict(settings or {})
    with gridjobs.connect_blocking(settings.pop("url", "kubernetes://"), **settings) as cluster:
        return cluster.render(JobSpec(**{"command": "true", **fields}))["items"]


def test_resources_are_those_of_a_pods_ranks():
    job, service = rendered(cpus=2, memory="1G", gpus=1, gpu_type="NVIDIA-A100", tasks=4, nodes=2, partition="night")
    pod = job["spec"]["template"]["spec"]
    limits = {"memory": str(2**31), "nvidia.com/gpu": "2"}
    assert pod["containers"][0]["resources"] == {"limits": limits, "requests": limits | {"cpu": "4"}}
    assert pod["nodeSelector"] == {"nvidia.com/gpu.product": "NVIDIA-A100"}
    assert (job["metadata"]["labels"][marks.QUEUE], job["spec"]["suspend"], service["kind"]) == (
        "night",
        True,
        "Service",
    )


def test_the_connections_template_and_the_jobs_add_up():
    site = {"pod_template": {"spec": {"tolerations": [{"key": "a"}], "containers": [{"name": "job", "image": "site"}]}}}
    (job,) = rendered(site, options={"kubernetes": {"pod_template": {"spec": {"tolerations": [{"key": "b"}]}}}})
    pod = job["spec"]["template"]["spec"]
    assert (pod["tolerations"], [each["image"] for each in pod["containers"]]) == (
        [{"key": "a"}, {"key": "b"}],
        ["site"],
    )


@pytest.mark.parametrize(
    ("settings", "fields", "error", "words"),
    [
        ({"url": "kubernetes://arn:aws:eks/x"}, {}, InvalidSettings, "%3A"),
        ({"files": "local", "scratch": "/scratch"}, {}, InvalidSettings, "on one of the volumes"),
        ({"pod_template": {"tolerations": []}}, {}, InvalidSpec, "pod_template has 'tolerations'"),
        ({"pod_template": {"spec": {"containers": [{"name": "proxy"}]}}}, {}, InvalidSpec, "sidecar"),
        ({}, {"options": {"kubernetes": {"volume": {}}}}, InvalidSpec, "volumes"),
        ({}, {"labels": {"team": "a b"}}, InvalidSpec, "label team"),
        ({}, {"nodes": 2, "array": 2}, Unsupported, "either"),
        ({}, {"command": None, "script": "#SBATCH -a 1-2\ntrue"}, InvalidSpec, "Kubernetes does not read"),
        ({}, {"outputs": ["a"]}, Unsupported, "files"),
    ],
)
def test_bad_input_is_refused_with_its_cause(settings, fields, error, words):
    with pytest.raises(error, match=words):
        rendered(settings, **fields)


def test_checkpoints_need_a_volume(tmp_path):
    cluster = gridjobs.connect("kubernetes://", kubeconfig=str(tmp_path / "none"))
    with pytest.raises(InvalidSpec, match="checkpoints need"):
        gridjobs.run(JobSpec(command="true", time_limit="1h"), on=cluster, checkpoint=True)


async def test_a_missing_kubeconfig_is_named(tmp_path):
    async with gridjobs.connect("kubernetes://", kubeconfig=str(tmp_path / "none")) as cluster:
        with pytest.raises(InvalidSettings, match="no kubeconfig at"):
            await cluster.jobs()


@given(st.lists(st.integers(0, 3), max_size=12), st.sets(st.integers(0, 12)))
def test_a_growing_log_is_read_once_whatever_the_times_of_its_lines(times, stops):
    written = [f"2026-01-01T00:00:00.{time:09}Z {number}\n".encode() for number, time in enumerate(times)]

    async def so_far(count):
        for line in written[:count]:
            yield line

    async def read():
        data, cursor = b"", ""
        for count in (*sorted(stops), len(written)):
            chunk = await logs.after(so_far(count), cursor, ended=False)
            data, cursor = data + chunk.data, chunk.cursor
        return data

    assert asyncio.run(read()).split() == [b"%d" % number for number in range(len(times))]


@given(st.integers(0, 10**9), st.sampled_from([("", 1), ("k", 1000), ("Mi", 2**20), ("G", 10**9), ("e3", 1000)]))
def test_amounts_are_read_in_every_unit(number, unit):
    assert (quantity(f"{number}{unit[0]}"), quantity(f"{number}m") * 1000) == (number * unit[1], number)


def test_a_jobs_marks_never_change():
    stored = json.loads((GOLDEN / "kubernetes.json").read_text())
    assert {name: getattr(marks, name) for name in stored} == stored
