import json
import subprocess

import httpx
import pytest

import gridjobs
from gridjobs import InvalidSpec, JobState, Rejected, Unsupported
from gridjobs.backends.modelarts.signing import authorization
from tests.support.ai_standins import ModelArts, modelarts
from tests.support.common import ROOT
from tests.support.isolated import isolated
from tests.support.ray import AI_BIN, isolated_env

pytestmark = pytest.mark.parametrize("site", [ModelArts], indirect=True)


@pytest.mark.slow
def test_huaweis_sdk_agrees_on_signatures_requests_and_replies(site, connect, job, tmp_path):
    options = {"modelarts": {"flavor_id": "v100.1", "spec": {"log_export_path": {"obs_url": "obs://logs/"}}}}
    with connect(workspace="0") as cluster:
        body = cluster.render(job("echo 雪; exit 3", time_limit="90m", nodes=2, options=options))
    command = isolated(AI_BIN / "python", "-m", "tests.support.ai_standins.huawei_sdk")
    env = isolated_env(tmp_path)
    done = subprocess.run(command, input=json.dumps(body), env=env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert seen["body"] == body
    log = "雪\n[gridjobs result 2 g1rbzhbuglyvqk6n..0 end] code=3 .\n"
    assert (seen["status"], seen["log"], seen["cards"]) == (["Failed", 3], log, ["1", "Ascend-Snt9"])
    assert seen["listed"] == [body["metadata"]["name"]]
    assert len(seen["requests"]) == 6
    for method, target, headers, content in seen["requests"]:
        request = httpx.Request(method, f"http://{headers['Host']}{target}", headers=headers, content=content)
        assert authorization(request, "AK", site.settings["secret_key"]) == headers["Authorization"]


@pytest.mark.parametrize(
    ("fields", "flavor"),
    [
        ({}, "cpu.2"),
        ({"memory": "16G"}, "cpu.8"),
        ({"gpus": 1}, "v100.1"),
        ({"gpus": 2, "gpu_type": "V100"}, "v100.8"),
        ({"gpus": 1, "gpu_type": "ascend"}, "ascend.1"),
        ({"options": {"modelarts": {"flavor_id": "cpu.8"}}}, "cpu.8"),
        ({"gpus": 4, "partition": "pool-1"}, "modelarts.pool.visual.4xlarge"),
    ],
)
def test_the_smallest_flavour_that_fits_is_chosen(sent, fields, flavor):
    assert sent(**fields)["spec"]["resource"]["flavor_id"] == flavor


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"image": None}, InvalidSpec, "needs an image"),
        ({"partition": "pool-1", "cpus": 4}, Unsupported, "decide cpus"),
        ({"partition": "pool-1", "gpus": 3}, InvalidSpec, "not 3"),
        ({"options": {"modelarts": {"metadata": {"name": "mine"}}}}, InvalidSpec, "metadata.name"),
        ({"options": {"modelarts": {"flavor_id": "v100"}}}, Rejected, "did you mean"),
        ({"gpus": 1, "options": {"modelarts": {"flavor_id": "cpu.2"}}}, Rejected, "no GPUs"),
    ],
)
def test_what_cannot_be_honoured_is_refused(site, sent, fields, error, words):
    with pytest.raises(error, match=words):
        sent(**fields)
    assert not site.jobs


def test_a_card_without_a_name_does_not_pass_for_the_one_asked_for(sent, monkeypatch):
    flavor = {"flavor_id": "x", "flavor_type": "GPU", "flavor_info": {"gpu": {"unit_num": 1}}}
    monkeypatch.setattr(modelarts, "FLAVORS", [flavor])
    with pytest.raises(Rejected, match="unnamed cards, not A100"):
        sent(gpus=1, gpu_type="A100")


async def test_a_dedicated_pool_is_not_judged_by_the_public_flavours(site, job):
    clusters = [gridjobs.connect(site.url, **site.settings)]
    assert (await gridjobs.place(job(gpus=16, partition="pool-1"), clusters)).assignments == {site.url: 1}
    with pytest.raises(Rejected, match="the job needs 16"):
        await gridjobs.place(job(gpus=16), clusters)


def test_the_platforms_own_limit_comes_after_the_scripts(sent):
    assert sent(time_limit="2h")["spec"]["auto_stop"] == {"time_unit": "HOURS", "duration": 3}
    assert "auto_stop" not in sent()["spec"]


def test_a_workspace_and_temporary_keys_are_used(site, connect, job):
    with connect(workspace="w1", security_token="temporary") as cluster:
        assert cluster.submit(job(), key="k").id == cluster.submit(job(), key="k").id
    assert [job.request["metadata"]["workspace_id"] for job in site.jobs.values()] == ["w1"]
    assert all("x-security-token" in request.headers["Authorization"] for request in site.requests)


def test_output_that_the_preview_has_lost_is_remarked_on(site, cluster, job):
    handle = cluster.submit(job("echo early; echo end"))
    assert cluster.wait(handle, 60).state is JobState.SUCCEEDED
    site.preview_bytes = len(site.log_of(site.jobs[handle.id])) - len("ear")
    assert list(cluster.logs(handle)) == ["gridjobs: the cluster no longer shows 6 bytes of output here", "end"]


def test_exit_codes_come_although_the_listing_lacks_them(cluster, job):
    status = cluster.wait(cluster.submit(job('exit "$GRID_ARRAY_INDEX"', array=[0, 3, 4, 5])), 60)
    assert [element.exit_code for element in status.elements.values()] == [0, 3, 4, 5]
