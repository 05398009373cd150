import asyncio
import os
import time
from pathlib import Path
from unittest.mock import patch

import pytest

import gridjobs
from gridjobs import InvalidSettings, InvalidSpec, JobHandle, JobState, Rejected, Unavailable, Unsupported
from gridjobs.backends.scnet.backend import SCNetBackend
from gridjobs.backends.scnet.status import status_of
from gridjobs.model.handle import JobRef
from tests.support.ai_standins import SCNet
from tests.support.ai_standins.scnet import failure, success
from tests.support.common import eventually

pytestmark = pytest.mark.parametrize("site", [SCNet], indirect=True)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"cpus": 4, "memory": "2G"}, {"GAP_QUEUE": "cpu", "GAP_NPROC": "4", "GAP_JOB_MEM": "2048MB", "GAP_NGPU": ""}),
        ({"gpus": 2}, {"GAP_QUEUE": "gpu", "GAP_NGPU": "2", "GAP_NDCU": ""}),
        ({"gpus": 2, "gpu_type": "DCU"}, {"GAP_QUEUE": "dcu", "GAP_NGPU": "", "GAP_NDCU": "2"}),
        ({"gpus": 1, "partition": "dcu"}, {"GAP_QUEUE": "dcu", "GAP_NGPU": "", "GAP_NDCU": "1"}),
        ({"time_limit": "2-01:30:05"}, {"GAP_WALL_TIME": "49:30:05"}),
        ({"options": {"scnet": {"exclusive": True}}}, {"GAP_EXCLUSIVE": "1"}),
    ],
)
def test_fields_become_the_forms_text(sent, fields, expected):
    assert expected.items() <= sent(**fields).items()


def test_what_cannot_be_honoured_is_refused(site, sent):
    with pytest.raises(InvalidSpec, match="needs a time_limit"):
        sent(time_limit=None)
    with pytest.raises(Unsupported, match="'gpu' or 'dcu'"):
        sent(gpus=1, gpu_type="a100")
    assert not site.requests


def test_capacity_names_the_kinds_of_card(cluster):
    rows = [(p.partition, p.gpu_type, p.node_gpus, p.free_cpus, p.free_gpus) for p in cluster.capacity().pools]
    assert rows == [("dcu", "DCU", 4, 320, None), ("gpu", "GPU", 8, 64, None), ("cpu", None, 0, 128, None)]


def test_completed_in_the_live_list_is_no_success(site, cluster, job):
    site.accounting = False
    handle = cluster.submit(job("exit 5"))
    eventually(lambda: not site.jobs[handle.id].live)
    status = cluster.status(handle)
    assert (status.state, "statC" in status.reason) == (JobState.RUNNING, True)
    site.accounting = True
    status = cluster.status(handle)
    assert (status.state, status.exit_code) == (JobState.FAILED, 5)


@pytest.mark.parametrize(
    ("word", "state", "cause"),
    [
        ("statT", "failed", "time_limit"),
        ("statN", "failed", "node_failure"),
        ("statC", "failed", "exit_code"),
        ("statRQ", "running", None),
    ],
)
def test_the_history_gives_the_verdict(site, cluster, job, word, state, cause):
    site.linger = 0
    handle = cluster.submit(job("exit 5"))
    eventually(lambda: not site.jobs[handle.id].live)
    site.jobs[handle.id].shown = word
    status = cluster.status(handle)
    assert (status.state, status.cause) == (state, cause)


@pytest.mark.parametrize(("word", "started"), [("statRQ", "09:00:00"), ("statC", "10:05:00")])
def test_an_earlier_run_is_no_verdict_on_a_job_that_was_run_again(site, word, started):
    live = {"jobStatus": word, "jobStartTime": f"2026-01-01 {started}"}
    past = {"jobState": "statN", "jobEndTime": "2026-01-01 10:00:00"}
    assert status_of(JobHandle("scnet"), live, past).state is JobState.RUNNING


@pytest.mark.parametrize("accounting", [True, False])
async def test_two_requests_report_on_many_ended_jobs(site, accounting):
    site.paused, site.accounting = True, accounting
    for number in range(20):
        site.add(f"job-{number}").stop()
    async with gridjobs.connect(site.url, **site.settings) as cluster:
        await cluster.capacity()
        site.requests.clear()
        statuses = await asyncio.gather(*(cluster.status(JobHandle("scnet", (JobRef(n),))) for n in site.jobs))
    assert {status.state for status in statuses} == {JobState.CANCELLED if accounting else JobState.RUNNING}
    assert len(site.requests) == 2


async def test_a_history_that_refuses_costs_only_the_ended_jobs_answers(site):
    site.paused = True
    waiting, ended = site.add("waiting"), site.add("ended")
    ended.stop()
    ended.ended = time.time() - 600
    site.trouble = lambda request, route: route == "history" and failure("10004", "illegal parameter")
    async with gridjobs.connect(site.url, **site.settings) as cluster:
        answers = await cluster._client.session.backend.status([JobRef(waiting.id), JobRef(ended.id)])
    assert answers[JobRef(waiting.id)].state is JobState.QUEUED
    assert isinstance(answers[JobRef(ended.id)], Unavailable)


def test_a_refused_cancel_is_not_taken_for_done_in_an_unknown_state(site, cluster, job):
    site.paused = True
    handle = cluster.submit(job())
    site.jobs[handle.id].shown = "Hibernating"
    site.trouble = lambda request, route: route == "stop" and failure("10004", "illegal parameter")
    with pytest.raises(Rejected, match="illegal"):
        cluster.cancel(handle)


def test_an_unreadable_file_is_not_taken_for_no_result(site, cluster, job):
    site.trouble = lambda request, route: route == "content" and success({"success": "false", "errmsg": "denied"})
    status = cluster.wait(cluster.submit(job('echo 7 >"$GRID_RESULT"')), 60)
    assert (status.state, "denied" in status.reason) == (JobState.SUCCEEDED, True)


def test_a_job_that_ended_days_ago_is_still_found(site, cluster, job):
    handle = cluster.submit(job("echo done"), key="old")
    cluster.wait(handle, 60)
    site.jobs[handle.id].ended -= 9 * 86400
    assert cluster.submit(job("echo done"), key="old").id == handle.id
    assert list(cluster.logs(cluster.attach(handle.id))) == ["done"]
    assert (cluster.jobs(), [status.state for status in cluster.history()]) == ([], [JobState.SUCCEEDED])


def test_a_result_is_read_from_the_last_pages(cluster, job):
    assert cluster.wait(cluster.submit(job('seq 2999; echo 7 >"$GRID_RESULT"')), 60).result == 7


def test_one_of_several_regions_must_be_named(site, connect):
    site.regions = {"1": "East", "2": "West"}
    with connect() as cluster, pytest.raises(InvalidSettings, match=r"region to one of 1 \(East\), 2 \(West\)$"):
        cluster.jobs()
    for region in ("West", "2"):
        with connect(region=region) as cluster:
            assert cluster.jobs() == []


@pytest.mark.parametrize("words", ["Socket timed out on send/recv operation", "Unable to contact slurm controller"])
def test_a_scheduler_that_is_slow_or_away_may_have_queued_the_job(site, connect, job, words):
    site.refusal = failure("716865", f"sbatch: error: {words}")
    with connect(retry_for=0) as cluster, pytest.raises(Unavailable) as unclear:
        cluster.submit(job())
    assert unclear.value.maybe_done


def test_an_id_cannot_name_a_second_job_to_cancel(site, cluster, job):
    site.paused = True
    first, second = (cluster.submit(job()).id for _ in range(2))
    cluster.cancel(JobHandle("scnet", (JobRef(f"{first}:;1638523853,acme:{second}"),)))
    assert all(job.live for job in site.jobs.values())


def twin(cluster, spec):
    """Submit as a process does whose look-up came too early."""
    with patch.object(SCNetBackend, "find", return_value={}):
        return cluster.submit(spec, key="k")


def test_of_twins_one_runs_and_each_handle_stands_for_it(site, cluster, job, tmp_path):
    site.paused = True
    handles = [twin(cluster, job(f'echo ran | tee -a {tmp_path}/runs; echo 7 >"$GRID_RESULT"')) for _ in range(3)]
    site.resume()
    statuses = [cluster.wait(handle, 60) for handle in handles]
    assert len({status.handle for status in statuses}) == 1
    assert [(s.result, list(cluster.logs(h))) for s, h in zip(statuses, handles, strict=True)] == [(7, ["ran"])] * 3
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_cancelling_a_twin_ends_the_winner(site, cluster, job):
    winner = twin(cluster, job("echo begun; sleep 300"))
    assert "begun" in cluster.logs(winner, follow=True)
    loser = twin(cluster, job("echo begun; sleep 300"))
    eventually(lambda: not site.jobs[loser.id].live)
    assert cluster.status(loser).state is JobState.RUNNING
    cluster.cancel(loser)
    assert [cluster.wait(handle, 60).state for handle in (winner, loser)] == [JobState.CANCELLED] * 2


def test_a_twin_with_another_spec_does_not_get_the_winners_result(cluster, job):
    cluster.wait(twin(cluster, job('echo 7 >"$GRID_RESULT"')), 60)
    status = cluster.wait(twin(cluster, job('echo 8 >"$GRID_RESULT"')), 60)
    assert (status.cause, status.result, "another spec" in status.reason) == ("never_started", None, True)


def test_a_key_that_the_history_has_forgotten_runs_again(site, cluster, job):
    old = cluster.wait(cluster.submit(job(), key="k"), 60).handle
    site.jobs[old.id].ended = ended = time.time() - 30.1 * 86400
    os.utime(Path(site.home, ".gridjobs/scnet1/1638523853", old.refs[0].token), (ended, ended))
    new = cluster.wait(cluster.submit(job(), key="k"), 60)
    assert (new.state, new.handle.id) == (JobState.SUCCEEDED, "1002")
