"""Jobs on a real Kubernetes, under the manual's role."""

import asyncio
import json
import os
import uuid

import pytest

import gridjobs
from gridjobs import Cause, JobSpec, Rejected, Unavailable
from gridjobs.backends.kubernetes import api
from tests.support.conformance import conformance_runs
from tests.support.docs import run_examples
from tests.support.labs import IMAGE
from tests.support.projects import write
from tests.support.same_everywhere import SameEverywhere, ended, lines_of, until, with_reason

pytestmark = pytest.mark.slow


@pytest.mark.timeout(1800)
def test_the_conformance_suite_passes(lab, tmp_path):
    refused = {"kubeconfig": lab.kubeconfig({"token": "not-a-token"})}
    target = {"url": lab.url, "settings": {**lab.settings, "poll_interval": 1}, "bad_credentials": refused}
    with conformance_runs(tmp_path) as runs:
        runs.start("kubernetes", target | {"lacks": ["capacity"], "timeout": 400})
        runs.check("kubernetes", has_credentials=True)


class TestOnAVolume(SameEverywhere):
    @pytest.fixture
    def connect(self, lab):
        folder = lab.new_folder()
        own = {**lab.settings, "volumes": lab.volume(folder), "scratch": str(folder), "files": "local"}
        return lambda **settings: gridjobs.connect(lab.url, **own, **settings)


async def gone(lab, kinds, handle):
    async def is_gone():
        return not await asyncio.to_thread(lab.get, kinds, "-l", f"gridjobs/key={handle.refs[0].token}")

    return await until(is_gone)


async def test_a_pod_that_cannot_start_says_why_and_its_time_does_not_run(lab, cluster):
    cases = {
        "ImagePull": {"image": "lab.invalid/none:1"},
        "Insufficient cpu": {"cpus": 500},
        "Insufficient nvidia.com/gpu": {"gpus": 1},
        "node affinity/selector": {"options": {"kubernetes": {"node_selector": {"pool": "none"}}}},
        'serviceaccount "none" not found': {"options": {"kubernetes": {"service_account": "none"}}},
        'persistentvolumeclaim "none"': {"options": {"kubernetes": {"volumes": {"/data": "none"}}}},
        "Kueue's queue night": {"partition": "night", "secrets": {"TOKEN": "x"}},
    }

    async def check(words, fields):
        handle = await cluster.submit(JobSpec(command="true", time_limit="1s", **fields))
        assert (await with_reason(cluster, handle, words)).state == "queued"
        await asyncio.sleep(2)
        assert (await cluster.status(handle)).state == "queued"
        await cluster.cancel(handle)
        assert (await cluster.wait(handle, 400)).state == "cancelled"
        assert await gone(lab, "pods", handle)

    await asyncio.gather(*(check(*case) for case in cases.items()))


async def test_a_memory_kill_is_seen_even_if_the_job_then_exits_with_0(cluster):
    hog = "python3 -c 'data = b\"x\" * (400 << 20)'"
    jobs = await asyncio.gather(*(ended(cluster, command=line, memory="64M") for line in (hog, f"{hog} | cat")))
    assert [job.cause for job in jobs] == [Cause.OUT_OF_MEMORY] * 2


async def test_an_evicted_job_that_exits_with_0_is_preempted(lab, cluster):
    handle = await cluster.submit(JobSpec(command="trap 'exit 0' TERM; echo begun; sleep 900 & wait"))
    waiting = asyncio.create_task(cluster.wait(handle, 400))
    await until(lambda: lines_of(cluster, handle))
    name = lab.get("pods", "-l", f"job-name={handle.id}")[0]["metadata"]["name"]
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
    lab.kubectl("create", "--raw", f"/api/v1/namespaces/jobs/pods/{name}/eviction", "-f", "-", input=eviction)
    assert (await waiting).cause == Cause.PREEMPTED


async def test_several_nodes_get_a_head_address_and_one_failure_is_the_jobs(lab, cluster):
    line = 'echo "$GRID_RANK $GRID_NODE_RANK $GRID_NODES $GRID_HEAD_ADDR"; echo $GRID_RANK >"$GRID_RESULT"'
    good, failed = await asyncio.gather(
        ended(cluster, command=line, nodes=2),
        ended(cluster, command="[ $GRID_RANK = 0 ] || exit 5; sleep 900", nodes=2),
    )
    name = good.handle.id
    assert (await lines_of(cluster, good), good.result) == ([f"{n} {n} 2 {name}-0.{name}" for n in (0, 1)], 0)
    pods = [(pod["spec"]["hostname"], pod["spec"]["subdomain"]) for pod in lab.get("pods", "-l", f"job-name={name}")]
    assert (sorted(pods), lab.get("service", name)["spec"]["clusterIP"]) == (
        [(f"{name}-{n}", name) for n in "01"],
        "None",
    )
    assert (failed.cause, failed.exit_code) == (Cause.EXIT_CODE, 5)


async def test_code_and_a_long_script_travel_in_secrets_that_go_with_the_job(lab, cluster, tmp_path):
    project = write(tmp_path / "project", {"noise": os.urandom(1_500_000).hex()})
    script = f'#!/bin/sh\n# {"x" * 1_200_000}\necho "[$(wc -c <noise), ${{#TOKEN}}, $$]" >"$GRID_RESULT"\n'
    spec = JobSpec(script=script, code=project, secrets={"TOKEN": "$(HOME)$$"})
    outcome = await gridjobs.arun(spec, on=cluster, key=(key := uuid.uuid4().hex))
    assert outcome.result[:2] == [3_000_000, 9]
    assert lab.get("job", outcome.handle.id)["spec"]["ttlSecondsAfterFinished"] == 7 * 86400
    await cluster.delete(outcome.handle)
    assert await gone(lab, "secrets,pods,jobs", outcome.handle)
    successor = await cluster.submit(JobSpec(command="exit 3"), key)
    assert (successor.id, (await cluster.wait(successor, 400)).exit_code) == (outcome.handle.id, 3)
    with pytest.raises(gridjobs.JobNotFound):
        await cluster.status(outcome.handle)


@pytest.mark.parametrize("step", ["secrets", "PATCH"])
async def test_a_submit_that_breaks_off_runs_nothing_and_the_next_one_runs_once(lab, connect, monkeypatch, step):
    spec, key = JobSpec(command='echo "$TOKEN"', secrets={"TOKEN": "x"}), uuid.uuid4().hex
    call, broken = api.Api.call, []

    async def breaking(self, method, path, *args, **query):
        if broken or step == method or path.endswith(step):
            broken.append(path)
            raise Unavailable("the process has died")
        return await call(self, method, path, *args, **query)

    with monkeypatch.context() as patch:
        patch.setattr(api.Api, "call", breaking)
        async with connect(retry_for=0) as dying:
            with pytest.raises(Unavailable):
                await dying.submit(spec, key)
    async with connect() as cluster:
        status = await cluster.wait(await cluster.submit(spec, key), 400)
    assert status.state == "succeeded"
    assert len(lab.get("pods", "-l", f"job-name={status.handle.id}")) == 1


async def test_a_template_is_merged_in_and_a_mistake_in_it_is_refused(cluster):
    container = {"name": "job", "env": [{"name": "FROM", "value": "template"}], "workingDir": "/etc"}
    template = {"spec": {"containers": [container], "securityContext": {"runAsUser": 65534}}}
    status = await ended(
        cluster, command="echo $FROM $PWD $(id -u)", options={"kubernetes": {"pod_template": template}}
    )
    assert await lines_of(cluster, status) == ["template /etc 65534"]
    with pytest.raises(Rejected, match="unknown field.*toleration"):
        await ended(cluster, command="true", options={"kubernetes": {"pod_template": {"spec": {"toleration": []}}}})


async def test_much_output_comes_once_and_in_order(cluster):
    handle = await cluster.submit(JobSpec(command="seq 60000; sleep 3; seq 60001 60010; printf end"))
    assert await lines_of(cluster, handle, follow=True) == [*map(str, range(1, 60011)), "end"]


def test_the_manuals_example_runs(lab, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", lab.settings["kubeconfig"])
    names = run_examples(
        "docs/clusters/kubernetes.md", {"my-context/my-namespace": "a%3Ab%2Fc/jobs", "python:3.13-slim": IMAGE}
    )
    assert names["outcome"].result == [1, 4, 9]
