"""The tasks, in flows that are called in this process against the real server."""

import asyncio
import json

import pytest
from prefect import flow, task, unmapped
from prefect.runtime import flow_run
from prefect.task_runners import ThreadPoolTaskRunner

import gridjobs
from gridjobs import InvalidSettings, InvalidSpec, JobFailed, JobSpec, Rejected, Unavailable
from gridjobs.testing.fake import FakeBackend, FakeCluster
from prefect_grid import (
    LocalCluster,
    SlurmCluster,
    TesCluster,
    acancel_job,
    arun_job,
    asubmit_job,
    await_for_job,
    cancel_flow_jobs,
    cancel_job,
    grid_task,
    run_job,
    run_job_deferred,
    submit_job,
    wait_for_job,
)
from prefect_grid.runtime.caller import Caller
from prefect_grid.runtime.calls import Call
from prefect_grid.runtime.scope import Hold
from tests.prefect.helpers import BOTH
from tests.support.common import eventually
from tests.support.prefect import FlowRun
from tests.support.tes_standin import TesStandIn

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("server")]
TRUE = JobSpec(command="true")


def called(server, function, **options):
    """Run a function as a flow, and return its value and its run."""
    state = flow(function, **options)(return_state=True)
    return state.result(), FlowRun(server, state.state_details.flow_run_id)


def test_a_job_gives_its_result_its_output_and_an_artifact(server, here):
    spec = JobSpec(name="sum", command='echo "key $KEY"; echo 42 >$GRID_RESULT', secrets={"KEY": "hunter22"})
    outcome, run = called(server, lambda: run_job(spec, on=here.url))
    assert (outcome.state, outcome.exit_code, outcome.result) == ("succeeded", 0, 42)
    log = run.until_logged("succeeded")
    assert "key ***" in log
    (table,) = (artifact["data"] for artifact in run.artifacts("markdown"))
    for row in (
        f"| Job | {outcome.handle.id} |",
        "| State | succeeded |",
        "| Started | 20",
        "| Ended | 20",
        "| Usage |",
    ):
        assert row in table
    assert "hunter22" not in log + table + json.dumps(run.artifacts("gridjobs-task"))


def test_exit_3_fails_the_task_with_its_code_and_last_lines(here):
    with pytest.raises(JobFailed, match=r"(?s)exit code 3.*no such input") as caught:
        flow(lambda: run_job(JobSpec(command="echo no such input; exit 3"), on=here.url))()
    assert caught.value.outcome.exit_code == 3


def test_a_job_that_is_cancelled_outside_fails_the_task(here):
    @flow
    def waits():
        future = run_job.submit(JobSpec(command=here.held), on=here.url)
        here.until("running")
        here.cluster.cancel(here.jobs()[0].handle)
        return future.result()

    with pytest.raises(JobFailed, match="was cancelled"):
        waits()


def test_a_queue_reason_is_logged_once_and_the_queue_time_out_cancels(server, fake_cluster):
    fake_cluster.play("queued", reason="QOSMaxJobsPerUser")
    state = flow(lambda: run_job(TRUE, queue_timeout=3))(return_state=True)
    with pytest.raises(JobFailed, match="still queued at its queue_timeout"):
        state.result()
    assert fake_cluster.jobs[0].cancelled
    log = FlowRun(server, state.state_details.flow_run_id).until_logged("queue_timeout")
    assert log.count("is queued: QOSMaxJobsPerUser") == 1


def test_an_array_shows_its_progress(server, fake_cluster):
    fake_cluster.play("running", elements={0: {"state": "succeeded"}})

    def watches():
        future, run = run_job.submit(TRUE.replace(array=4)), FlowRun(server, flow_run.id)
        eventually(lambda: [bar["data"] for bar in run.artifacts("progress")] == [25], every=0.5)
        fake_cluster.jobs[0].become("succeeded")
        return future.result()

    _, run = called(server, watches)
    (bar,) = run.artifacts("progress")
    assert bar["data"] == 100
    assert "4 of 4" in bar["description"]


def test_submit_wait_and_cancel(server, here):
    def steps():
        first, second = (submit_job(JobSpec(command=here.held), on=here.url) for _ in range(2))
        with pytest.raises(TimeoutError, match="left as it is"):
            wait_for_job(first, on=here.url, timeout=0.5)
        cancel_job(str(second), on=here.url)
        with pytest.raises(JobFailed, match="cancelled"):
            wait_for_job(second, on=here.url)
        here.release()
        return wait_for_job(first, on=here.url)

    outcome, run = called(server, steps)
    assert outcome.state == "succeeded"
    assert here.states() == ["succeeded", "cancelled"]
    assert "released" in run.until_logged("succeeded")
    assert len(run.artifacts("markdown")) == 2


def test_the_async_twins(fake_cluster):
    fake_cluster.play(result=1)
    fake_cluster.play(result=2)
    fake_cluster.play("running")

    @flow
    async def steps():
        results = [(await arun_job(TRUE)).result, (await await_for_job(await asubmit_job(TRUE))).result]
        await acancel_job(await asubmit_job(TRUE))
        return results

    assert asyncio.run(steps()) == [1, 2]
    assert fake_cluster.jobs[2].cancelled


def test_the_fake_cluster_stands_in_for_urls_blocks_and_names(fake_cluster):
    @flow
    def pipeline():
        block = SlurmCluster(url="slurm+ssh://me@login.example.org")
        for on in (block, "grid-slurm/never-saved", ["gcpbatch://my-project/us-central1", block]):
            run_job(JobSpec(command="train", gpus=2), on=on)
        return run_job_deferred(TRUE, on=block).result

    fake_cluster.play(times=3)
    fake_cluster.play(result={"loss": 0.1})
    assert pipeline() == {"loss": 0.1}
    assert [spec.gpus for spec in fake_cluster.specs] == [2, 2, 2, None]


def test_replicas_are_placed_across_clusters_and_one_may_be_down(server):
    dear, cheap, down = (FakeCluster(price_per_cpu_hour=price) for price in (2, 1, 0))
    down.error = Unavailable("no route")
    on = {"dear": dear.connect(), "cheap": cheap.connect(), "down": down.connect()}
    outcome, run = called(server, lambda: run_job(TRUE, on=on, strategy="cheapest", replicas=2))
    assert (len(outcome.jobs), len(cheap.jobs), len(dear.jobs)) == (2, 2, 0)
    assert "no route" in run.until_logged("Placed by cheapest")
    called(server, lambda: run_job(TRUE, on=on, strategy="replicate"))
    assert (len(cheap.jobs), len(dear.jobs)) == (3, 1)


def test_bad_input_is_refused_before_anything_is_submitted(here):
    for call, error, message in [
        (lambda: run_job.fn("true", on=here.url), InvalidSpec, "Expected a JobSpec"),
        (lambda: run_job.fn(TRUE, on=here.url, resumbit=True), InvalidSpec, "did you mean 'resubmit'"),
        (lambda: run_job.fn(TRUE, on=[here.url, here.url]), InvalidSettings, "listed twice"),
        (lambda: run_job.fn(TRUE, on=7), InvalidSettings, "not int"),
        (lambda: run_job.fn(TRUE, on=next(iter(LocalCluster()))), InvalidSettings, r"unmapped\(block\)"),
        (lambda: submit_job.fn(TRUE, on=[here.url, "slurm://"]), InvalidSpec, "one cluster"),
        (lambda: wait_for_job.fn("41", on=here.url), InvalidSpec, "not a job handle"),
        (lambda: run_job_deferred(TRUE, on=here.url, check_every="soon"), InvalidSpec, "check_every"),
        (task(lambda: run_job_deferred(TRUE, on=here.url)), InvalidSpec, "from the flow's body"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert here.jobs() == []


def test_a_task_retry_replaces_a_failed_job_and_keeps_what_was_learnt(fake_cluster):
    fake_cluster.play(cause="out_of_memory")
    resubmit = gridjobs.Resubmit(attempts=1)
    flow(lambda: run_job.with_options(retries=1)(TRUE.replace(memory="1G"), resubmit=resubmit))()
    assert [(job.attempt, str(job.spec.memory)) for job in fake_cluster.jobs] == [(1, "1G"), (2, "2G")]


def test_a_flow_retry_finds_live_and_succeeded_jobs_and_replaces_failed_ones(fake_cluster):
    fake_cluster.play("running")
    fake_cluster.play("succeeded")
    fake_cluster.play(exit_code=1)
    seen = []

    @flow(retries=1)
    def pipeline():
        seen.extend([submit_job(TRUE.replace(name="live")).id, run_job(TRUE.replace(name="good")).handle.id])
        return run_job(TRUE.replace(name="bad")).handle.id

    assert pipeline() == "4"
    assert seen == ["1", "2", "1", "2"]
    assert [spec.name for spec in fake_cluster.specs] == ["live", "good", "bad", "bad"]


@pytest.mark.parametrize("backend", BOTH)
def test_retries_of_task_and_flow_replace_only_the_failed_job_on_a_real_cluster(site, backend):
    @flow(retries=1)
    def pipeline():
        live = submit_job(JobSpec(name="live", command=here.held), on=here.url)
        run_job(TRUE.replace(name="good"), on=here.url)
        run_job.with_options(retries=1)(JobSpec(name="bad", command='[ "$GRID_ATTEMPT" = 3 ]'), on=here.url)
        here.release()
        wait_for_job(live, on=here.url)
        return flow_run.run_count

    with site.place(backend) as here:
        assert pipeline() == 2
        assert here.names() == ["live", "good", "bad", "bad", "bad"]
        assert here.states() == ["succeeded", "succeeded", "failed", "failed", "succeeded"]


@pytest.mark.parametrize("retried", ["task", "subflow", "parent flow"])
def test_a_retry_of_what_encloses_the_call_finds_its_jobs(fake_cluster, retried):
    seen = []

    def step():
        seen.append([run_job(TRUE).handle.id, run_job.submit(TRUE).result().handle.id])
        assert len(seen) == 2

    inner = task(step, retries=1) if retried == "task" else flow(step, retries=int(retried == "subflow"))
    flow(lambda: inner(), retries=int(retried == "parent flow"))()
    assert seen == [["1", "2"], ["1", "2"]]


def test_awaited_jobs_that_outlive_a_failed_try_are_taken_over_once(fake_cluster):
    fake_cluster.play("running")
    fake_cluster.play(exit_code=1)

    @flow(retries=1)
    async def pipeline():
        slow = asyncio.ensure_future(arun_job(TRUE.replace(name="slow"), resubmit={"delay": 0}))
        await asyncio.to_thread(eventually, lambda: fake_cluster.jobs)
        await arun_job(TRUE.replace(name="flaky"))
        fake_cluster.jobs[0].become(cause="node_failure")
        return await slow

    assert asyncio.run(pipeline()).state == "succeeded"
    assert [spec.name for spec in fake_cluster.specs] == ["slow", "flaky", "flaky", "slow"]


def test_identical_jobs_are_separate_jobs_also_where_results_are_cached(fake_cluster):
    @flow(persist_result=True, retries=1)
    def pipeline():
        outcomes = [run_job(TRUE), run_job(TRUE), *run_job.map([TRUE] * 3).result()]
        assert flow_run.run_count == 2
        return {outcome.handle.id for outcome in outcomes}

    assert pipeline() == {"1", "2", "3", "4", "5"}
    assert len(fake_cluster.jobs) == 5


def test_a_key_names_one_job_across_flow_runs(fake_cluster):
    keyed = flow(lambda spec: run_job(spec, key="train-1").handle.id)
    assert [keyed(TRUE), keyed(TRUE)] == ["1", "1"]
    with pytest.raises(Rejected, match="another spec"):
        keyed(TRUE.replace(cpus=2))


@pytest.mark.parametrize("way", ["called", "awaited", "submitted"])
def test_a_time_out_of_prefects_cancels_the_job(fake_cluster, way):
    fake_cluster.play("running")

    @flow
    async def awaited():
        waiting = asyncio.ensure_future(arun_job(TRUE))
        await asyncio.to_thread(eventually, lambda: fake_cluster.jobs)
        await asyncio.wait_for(waiting, 0.1)

    @flow(timeout_seconds=3)
    def submitted():
        run_job.submit(TRUE)
        eventually(lambda: False)

    ways = {"awaited": lambda: asyncio.run(awaited()), "submitted": submitted}
    with pytest.raises(TimeoutError):
        ways.get(way, flow(lambda: run_job.with_options(timeout_seconds=3)(TRUE)))()
    # On a slow machine the time may be up before there is a job.
    assert all(job.cancelled for job in fake_cluster.jobs)


async def test_a_call_that_is_interrupted_while_it_stops_its_work_waits_for_that():
    call, hold, steps = Call(Caller.current()), Hold(None), []

    async def work():
        hold.replaced.set()
        try:
            await asyncio.Event().wait()
        finally:
            calling.cancel()
            await asyncio.sleep(0.05)
            steps.append("cleaned up")

    calling = asyncio.create_task(call.make(lambda call: call.guarded(work(), hold)))
    await asyncio.wait([calling])
    assert (calling.cancelled(), steps) == (True, ["cleaned up"])


def test_the_hook_cancels_from_the_record_and_names_what_it_cannot_reach(server, here):
    @flow(on_failure=[cancel_flow_jobs])
    def fails():
        submit_job(JobSpec(command=here.held), on=here.url)
        with TesStandIn(token="hunter22") as tes:
            submit_job(TRUE, on=TesCluster(url=tes.url, **tes.settings))
        raise ValueError

    state = fails(return_state=True)
    assert "ValueError" in state.message
    run = FlowRun(server, state.state_details.flow_run_id)
    here.until("cancelled")
    assert "save them as a block" in run.until_logged("may still be running")


@pytest.mark.parametrize("way", ["awaited", "mapped", "mapped async"])
def test_many_waits_share_one_poll(way, monkeypatch):
    fake, count, asked = FakeCluster(poll_interval=0.2), 40 if way == "awaited" else 12, []
    fake.play("running", times=count)
    status = FakeBackend.status

    async def counting(self, refs):
        asked.append(len(refs))
        if len(refs) == count:
            for job in fake.jobs:
                job.become("succeeded")
        return await status(self, refs)

    # The jobs end only when one call asks about all of them.
    monkeypatch.setattr(FakeBackend, "status", counting)
    specs, block = [TRUE.replace(name=f"job-{n}") for n in range(count)], LocalCluster()

    @flow
    async def awaited():
        return await asyncio.gather(*(arun_job(spec, on=block) for spec in specs))

    mapped = flow(lambda: (run_job if way == "mapped" else arun_job).map(specs, on=unmapped(block)).result())
    with fake.everywhere():
        outcomes = asyncio.run(awaited()) if way == "awaited" else mapped()
    assert len({outcome.handle.id for outcome in outcomes}) == count == max(asked)


def test_a_concurrency_limit_holds_mapped_jobs_to_a_number_at_a_time(fake_cluster):
    fake_cluster.play("running", times=5)

    def live():
        return [job for job in fake_cluster.jobs if not job.status.state.ended]

    @flow(task_runner=ThreadPoolTaskRunner(max_workers=2))
    def limited():
        futures = run_job.map([TRUE] * 5)
        for left in (2, 2, 2, 2, 1):
            eventually(lambda: len(live()) >= left)  # noqa: B023
            assert len(live()) == left
            live()[0].become("succeeded")
        return futures.result()

    assert len(limited()) == 5


def test_a_task_that_only_waits_masks_the_jobs_secrets(fake_cluster):
    fake_cluster.play(exit_code=1, output="token=made-up-value\n")

    @flow
    def steps():
        wait_for_job(submit_job(JobSpec(command="work", secrets={"T": "made-up-value"})))

    with pytest.raises(JobFailed, match=r"token=\*\*\*"):
        steps()


def test_two_identical_function_calls_are_two_jobs_also_where_results_persist(fake_cluster):
    fake_cluster.play(result={"value": 1})
    fake_cluster.play(result={"value": 2})

    @grid_task
    def draw():
        return 0

    @flow(persist_result=True)
    def twice():
        return [draw(), draw()]

    assert twice() == [1, 2]
