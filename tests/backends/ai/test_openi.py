import asyncio

import pytest

import gridjobs
from gridjobs import InvalidSettings, InvalidSpec, JobSpec, JobState, Unavailable, Unsupported
from tests.support.ai_standins import OpenI
from tests.support.ai_standins.openi import failure, success

pytestmark = pytest.mark.parametrize("site", [OpenI], indirect=True)


def test_a_file_of_the_repository_runs_with_its_arguments(site, cluster):
    site.files["src/train.py"] = "import sys; print(*sys.argv[1:])"
    handle = cluster.submit(JobSpec(script_path="src/train.py", args=["--lr=1e-3", "--shift", "-2"], **site.spec))
    assert cluster.wait(handle, 60).state is JobState.SUCCEEDED
    assert list(cluster.logs(handle)) == ["--lr=1e-3 --shift=-2"]


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"script_path": None, "command": "true"}, Unsupported, "give script_path"),
        ({"script_path": "run.sh"}, InvalidSpec, r"a \.py file"),
        ({"args": ["positional"]}, InvalidSpec, "--name=value"),
        ({"args": ["--flag", "--other=1"]}, InvalidSpec, "--name=value"),
        ({"args": ["--name=a b; c"]}, InvalidSpec, "only letters"),
        ({"array": 2}, Unsupported, "index"),
        ({"image": None}, InvalidSpec, "exactly one"),
    ],
)
def test_what_cannot_be_honoured_is_refused(site, sent, fields, error, words):
    with pytest.raises(error, match=words):
        sent(**fields)
    assert not site.requests


@pytest.mark.parametrize(
    ("fields", "source", "spec_id"),
    [
        ({}, "GPU", 210),
        ({"gpus": 1, "gpu_type": "a100"}, "GPU", 237),
        ({"gpus": 2}, "GPU", 211),
        ({"partition": "NPU"}, "NPU", 328),
        ({"options": {"openi": {"spec_id": 237}}}, "GPU", 237),
    ],
)
def test_the_cheapest_spec_that_fits_is_chosen(sent, fields, source, spec_id):
    request = sent(**fields)
    assert (request["compute_source"], request["spec_id"], request["branch_name"]) == (source, spec_id, "master")


def test_capacity_has_prices(cluster):
    rows = [(pool.partition, pool.gpu_type, pool.price_per_node_hour) for pool in cluster.capacity().pools]
    assert rows == [("GPU", "A100", 9), ("GPU", "V100", 6), ("GPU", "V100", 24), ("NPU", "ASCEND910", 3)]


def test_a_kind_of_card_that_is_closed_to_the_account_leaves_the_others(site, cluster):
    site.trouble = lambda request, route: request.param("compute_source") == "NPU" and failure(9003, "no permission")
    assert {pool.partition for pool in cluster.capacity().pools} == {"GPU"}


def test_details_of_an_unknown_shape_do_not_undo_a_failure(site, cluster):
    handle = cluster.submit(JobSpec(script_path="missing.py", **site.spec))
    site.trouble = lambda request, route: route == "get" and success(detail={})
    assert cluster.status(handle).state is JobState.FAILED


@pytest.mark.parametrize("spelling", ["CREATED_FAILED", "CREATE_FAILED"])
def test_a_task_that_could_not_be_created_never_started(site, cluster, spelling):
    handle = cluster.submit(JobSpec(script_path="missing.py", **site.spec))
    assert cluster.status(handle).reason == "Fail to load code"
    site.jobs[handle.id].shown = spelling
    status = cluster.wait(handle, 60)
    assert (status.state, status.cause) == (JobState.FAILED, "never_started")


@pytest.mark.slow
async def test_jobs_past_the_accounts_limit_wait_for_room(site, job, caplog):
    site.limit, site.paused = 1, True
    async with gridjobs.connect(site.url, **site.settings) as cluster:
        await cluster.submit(job())
        second = asyncio.create_task(cluster.submit(job()))
        while "Waiting for room" not in caplog.text and not second.done():
            await asyncio.sleep(0.02)
        assert len(site.jobs) == 1
        site.resume()
        assert (await cluster.wait(await second, 60)).state is JobState.SUCCEEDED


def test_a_stop_that_is_ignored_is_not_taken_for_done(site, connect, job):
    site.paused = True
    with connect(retry_for=0) as cluster:
        handle = cluster.submit(job())
        site.jobs[handle.id].shown = "PREPARING"
        with pytest.raises(Unavailable, match="being prepared"):
            cluster.cancel(handle)
        site.jobs[handle.id].shown = None
        cluster.cancel(handle)
        assert cluster.status(handle).state is JobState.CANCELLED


def test_a_wrong_repository_is_named(connect, job):
    with pytest.raises(InvalidSettings, match="owner/name"):
        connect(repository="project")
    with connect(repository="me/other") as cluster, pytest.raises(InvalidSettings, match="me/other"):
        cluster.submit(job())
