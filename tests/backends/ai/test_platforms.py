"""What holds on all four hosted platforms."""

import asyncio
import json
from datetime import UTC, datetime

import pytest

import gridjobs
from gridjobs import AuthError, InvalidSettings, InvalidSpec, JobState, Rejected, Unavailable
from gridjobs.client import submitter
from tests.backends.ai.faults import run_through, without_seal
from tests.support.ai_standins import ModelArts, Octopus, OpenI, SCNet
from tests.support.common import GOLDEN
from tests.support.docs import run_examples
from tests.support.proxy import FaultProxy
from tests.support.standin import Reply

REFUSALS = {
    "modelarts": {"error_code": "ModelArts.2750", "error_msg": "no money left"},
    "octopus": {"success": False, "error": {"code": 400, "subcode": 15006, "message": "no money left"}},
    "openi": {"code": 2006, "msg": "no money left"},
    "scnet": {"code": "716865", "msg": "no money left"},
}
EMPTY_SUCCESSES = {"modelarts": {}, "octopus": {"success": True}, "openi": {"code": 0}, "scnet": {"code": "0"}}


def fill(site, count, age=0):
    """Add queued jobs that are not ours."""
    site.paused = True
    for number in range(count):
        site.add(f"other-{number}").created -= age


def test_a_refusal_inside_http_200_is_an_error(site, cluster, job):
    site.refusal = Reply(REFUSALS[site.scheme])
    with pytest.raises(Rejected, match="no money left") as refused:
        cluster.submit(job())
    assert not refused.value.maybe_done


def test_a_success_without_an_id_is_no_job(site, connect, job):
    site.refusal = Reply(EMPTY_SUCCESSES[site.scheme])
    with connect(retry_for=0) as cluster, pytest.raises(Unavailable, match="no id") as unclear:
        cluster.submit(job())
    assert unclear.value.maybe_done


@pytest.mark.parametrize(
    ("site", "body"),
    [(Octopus, {"success": True, "payload": ["j1"]}), (OpenI, {"code": 0, "data": 7}), (ModelArts, {"metadata": 7})],
    indirect=["site"],
)
def test_an_answer_of_another_shape_is_unclear_and_no_crash(site, connect, job, body):
    site.refusal = Reply(body)
    with connect(retry_for=0) as cluster, pytest.raises(Unavailable) as unclear:
        cluster.submit(job())
    assert unclear.value.maybe_done


def test_a_key_is_found_beyond_the_first_page(site, cluster, job):
    site.paused = True
    handle = cluster.submit(job(), key="early")
    fill(site, 230)
    assert cluster.submit(job(), key="early").id == handle.id
    assert len(site.jobs) == len(cluster.jobs(limit=None)) == 231


@pytest.mark.parametrize("site", [ModelArts, OpenI], indirect=True)
async def test_a_look_up_stops_at_jobs_older_than_the_key(site, job):
    fill(site, 500, age=86400)
    async with gridjobs.connect(site.url, **site.settings) as cluster:
        order = submitter.Order(spec=job(), key="new", since=datetime.now(UTC))
        assert not (await submitter.find(cluster._client.session, order)).refs
    assert len(site.requests) == 1


async def test_one_request_reports_on_many_jobs(site, job):
    site.paused = True
    async with gridjobs.connect(site.url, **site.settings) as cluster:
        handles = [await cluster.submit(job()) for _ in range(20)]
        site.requests.clear()
        statuses = await asyncio.gather(*map(cluster.status, handles))
    assert {status.state for status in statuses} == {JobState.QUEUED}
    assert all(status.reason for status in statuses)
    assert len(site.requests) == 1


def test_an_unheard_of_state_is_shown_and_is_not_final(site, cluster, job):
    site.paused = True
    handle = cluster.submit(job())
    site.jobs[handle.id].shown = "Hibernating"
    status = cluster.status(handle)
    assert not status.state.ended
    assert "Hibernating" in status.reason


def test_a_job_cancelled_elsewhere_is_cancelled(site, cluster, job):
    site.paused = True
    handle = cluster.submit(job())
    site.jobs[handle.id].stop()
    assert cluster.wait(handle, 60).state is JobState.CANCELLED


def test_long_output_comes_whole_and_in_order(cluster, job):
    lines = [f"{number:0500}" for number in range(1, 2501)]
    handle = cluster.submit(job("seq -f %0500g 2500"))
    assert cluster.wait(handle, 60).state is JobState.SUCCEEDED
    assert list(cluster.logs(handle)) == lines


def test_followed_output_comes_once(cluster, job, tmp_path):
    handle = cluster.submit(job(f"echo one; echo; until [ -e {tmp_path}/go ]; do sleep 0.05; done; echo two"))
    lines = []
    for line in cluster.logs(handle, follow=True):
        lines.append(line)
        (tmp_path / "go").touch()
    assert lines == ["one", "", "two"]


def test_awkward_names_become_valid_and_stay_distinct(site, cluster, job):
    site.paused = True
    name = "Train.Models_With_Capitals." * 3
    assert len({site.jobs[cluster.submit(job(name=name), key=key).id].name for key in "ab"}) == 2
    assert cluster.status(cluster.submit(job(name="plain-name"))).name == "plain-name"


def test_unknown_options_are_refused(site, cluster, job):
    with pytest.raises(InvalidSpec, match="unknown field 'colour'"):
        cluster.submit(job(options={site.scheme: {"colour": "red"}}))
    assert not site.requests


def test_an_impossible_job_fails_at_once(site, cluster, job):
    with pytest.raises(Rejected, match="the job needs 64"):
        cluster.submit(job(gpus=64))
    assert not site.jobs


def test_a_wrong_address_is_not_taken_for_a_missing_job(site, job):
    with gridjobs.connect_blocking(f"{site.url}/elsewhere", **site.settings) as cluster:
        with pytest.raises(InvalidSettings, match="right address"):
            cluster.attach("1001")
        with pytest.raises(InvalidSettings, match="right address"):
            cluster.submit(job())


@pytest.mark.parametrize("site", [Octopus, SCNet], indirect=True)
def test_a_sign_in_that_has_run_out_is_renewed(site, cluster, job):
    handle = cluster.submit(job())
    site.tokens.clear()
    assert cluster.wait(handle, 60).state is JobState.SUCCEEDED
    assert len(site.tokens) == 1


@pytest.mark.parametrize("site", [Octopus, SCNet], indirect=True)
@pytest.mark.parametrize("body", [{"token": "hunter22"}, '{"data": {"token": "hunter22'])
def test_an_odd_answer_to_a_sign_in_is_not_quoted(site, connect, body):
    site.trouble = lambda request, route: Reply(body)
    with connect(retry_for=0) as cluster, pytest.raises(Unavailable, match="sign-in") as error:
        cluster.jobs()
    assert "hunter22" not in str(error.value)


def test_a_refused_sign_in_is_not_repeated(site, connect):
    with connect(**site.bad_credentials) as cluster:
        for _ in range(3):
            with pytest.raises(AuthError):
                cluster.jobs()
    assert len(site.requests) == 1


@pytest.mark.slow
@pytest.mark.parametrize("site", [ModelArts, Octopus], indirect=True)
def test_the_script_keeps_the_time_limit(cluster, job):
    late, unlucky = cluster.submit(job("sleep 300", time_limit="1s")), cluster.submit(job("exit 124", time_limit="1h"))
    assert cluster.wait(late, 60).cause == "time_limit"
    assert (cluster.wait(unlucky, 60).cause, cluster.status(unlucky).exit_code) == ("exit_code", 124)


@pytest.mark.parametrize("site", [ModelArts, Octopus], indirect=True)
def test_each_node_learns_its_rank(site, cluster, job):
    handle = cluster.submit(job('echo "$GRID_RANK/$GRID_NODES $GRID_HEAD_ADDR"; exit "$GRID_NODE_RANK"', nodes=2))
    assert cluster.wait(handle, 60).state is JobState.FAILED
    firsts = [process.output.splitlines()[0] for process in site.jobs[handle.id].processes]
    assert firsts == [b"0/2 pod-0", b"1/2 pod-0"]


@pytest.mark.parametrize("site", [ModelArts, Octopus, SCNet], indirect=True)
def test_a_script_past_the_size_limit_is_refused(site, cluster, job):
    with pytest.raises(InvalidSpec, match="limit is 120,000"):
        cluster.submit(job(command=None, script="echo $x\n" * 12_000))
    assert not site.requests


def test_names_and_handles_never_change(site, cluster, job):
    golden = json.loads((GOLDEN / "ai_clusters.json").read_text())[site.scheme]
    site.paused = True
    handle = cluster.submit(job(name="Train.Large Model"), key="golden")
    assert {"name": site.jobs[handle.id].name, "handle": str(without_seal(handle))} == golden
    assert str(handle) == json.loads((GOLDEN / "ai_clusters-v2.json").read_text())["handles"][site.scheme]


@pytest.mark.slow
async def test_a_faulty_network_gives_no_duplicate_and_no_wrong_verdict(site, job, brief_pauses):
    with FaultProxy(site.http_url, rate=0.15, seed=8, delay=0.02) as proxy:
        site.public_url = proxy.url
        await run_through(proxy, site.scheme, site.settings, job, 20)
    assert len(site.jobs) == 20


async def test_placement_uses_the_platforms_prices_and_cards():
    with ModelArts() as huawei, Octopus() as octopus, SCNet() as sugon:
        clusters = {site.scheme: gridjobs.connect(site.url, **site.settings) for site in (huawei, sugon, octopus)}
        changes = {site.scheme: site.spec for site in (huawei, sugon, octopus)}
        spec = gridjobs.JobSpec(command="true", gpus=1)
        plan = await gridjobs.place(spec, clusters, strategy="cheapest", per_cluster=changes)
        assert (plan.assignments, [item.price for item in plan.candidates]) == ({"octopus": 1}, [2, None, None])
        plan = await gridjobs.place(spec.replace(gpu_type="v100"), clusters, per_cluster=changes)
        assert (plan.assignments, set(plan.rejected)) == ({"modelarts": 1}, {"octopus", "scnet"})


@pytest.mark.slow
def test_the_examples_in_the_manual(monkeypatch):
    with ModelArts() as huawei, Octopus() as octopus, OpenI() as openi, SCNet() as sugon:
        openi.files["train.py"] = "import sys; print(sys.argv[1:])"
        secrets = {"HUAWEI_SK": "the-secret-key", "OCTOPUS_PASSWORD": "the-password", "OPENI_TOKEN": "the-token"}
        for name, value in {**secrets, "SCNET_SK": "the-secret-key"}.items():
            monkeypatch.setenv(name, value)
        sites = (huawei, octopus, openi, sugon)
        examples = {type(site): gridjobs.backend.registry.model_for(site.url).example_url for site in sites}
        program = {"python train.py": "true"}
        for site, replace in zip(sites, (program | {"0123abcd": "project1"}, program, {}, program), strict=True):
            url = {examples[type(site)]: f"{site.url}?poll_interval=0.05"}
            run_examples(f"docs/clusters/{type(site).__name__.lower()}.md", url | replace)
        assert [[job.phase for job in site.jobs.values()] for site in sites] == [["succeeded"]] * 4
