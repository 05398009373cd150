"""Each step is made by a new `Run` from JSON, as it is under an engine."""

import asyncio
import json
from dataclasses import replace
from datetime import timedelta

import pytest

import gridjobs
from gridjobs import AuthError, Checkpoint, InvalidSpec, JobFailed, JobSpec, Rejected, Resubmit, Unavailable, Usage
from gridjobs.client import session
from gridjobs.client.targets import client_of
from gridjobs.concurrency.backoff import Backoff
from gridjobs.lifecycle import delivering, stopping, waiting
from gridjobs.lifecycle.policy import RunOptions
from gridjobs.lifecycle.record import Turn
from gridjobs.lifecycle.run import Run
from gridjobs.lifecycle.standalone import drive
from gridjobs.lifecycle.steps import News, Wait
from gridjobs.lifecycle.waiting import watch
from gridjobs.model.errors import NoRoom
from gridjobs.testing import FakeCluster
from gridjobs.testing.conformance import Faults
from gridjobs.testing.fake import FakeBackend

JOB = JobSpec(command="work", memory="1G", time_limit="1h")
AT_ONCE = {"delay": 0.01}


def through_json(value):
    return type(value).from_dict(json.loads(json.dumps(value.to_dict())))


@pytest.fixture
def task(fake, store, progress, log):
    class Task:
        spec, options, clusters = JOB, {}, {"site": client_of(fake.connect())}
        try_id, generation = 1, 0

        def run(self, **more):
            turn = Turn(try_id=str(self.try_id), generation=str(self.generation))
            return Run(self.spec, self.clusters, RunOptions(**self.options), store, turn, log, **more)

        async def step(self, news=None):
            return await self.run().advance(news)

        async def wait(self, step):
            return through_json(await watch(through_json(step), self.clusters, log, progress))

        async def finish(self):
            step = await self.step()
            while isinstance(step, Wait):
                step = await self.step(await self.wait(step))
            return step

        def retry(self):
            self.try_id += 1

        def clear(self):
            self.try_id += 1
            self.generation += 1

    return Task()


async def until(check):
    async with asyncio.timeout(60):
        while not check():
            await asyncio.sleep(0.01)


async def test_a_failure_explains_itself_and_hides_secrets(task, fake, store, log):
    task.spec = JOB.replace(secrets={"T": "hunter22"}, name="align")
    fake.play(cause="out_of_memory", reason="OOM killer", output="token hunter22\nlast words\n", nodes=["n1"])
    done = await task.finish()
    assert done.message.splitlines() == [
        "Job 1 (align) on site ran out of memory on n1: OOM killer",
        "Ask for more `memory`, or let `resubmit` raise it.",
        "Last lines of output:",
        "  token ***",
        "  last words",
    ]
    assert "hunter22" not in f"{store.text}{log.lines}{done.outcome.to_dict()}"
    assert through_json(done.outcome) == done.outcome


@pytest.mark.parametrize("after_saving", [False, True])
@pytest.mark.parametrize("die_at", range(1, 8))
async def test_a_crash_at_any_save_starts_no_second_job(task, fake, store, die_at, after_saving):
    task.options = {"resubmit": True}
    fake.play(cause="out_of_memory")
    store.die_at, store.die_after_saving = die_at, after_saving
    try:
        await task.finish()
    except ProcessLookupError:
        task.retry()
    store.die_at = None
    assert (await task.finish()).outcome.state == "succeeded"
    assert [str(spec.memory) for spec in fake.specs] == ["1G", "2G"]


async def test_a_retry_finds_its_job_even_if_the_spec_has_changed(task, fake, store):
    store.die_at = 2
    with pytest.raises(ProcessLookupError):
        await task.step()
    store.die_at, task.spec = None, JOB.replace(command="work --try 2")
    task.retry()
    assert (await task.finish()).outcome.handle.id == "1"
    assert len(fake.jobs) == 1


@pytest.mark.parametrize(("meanwhile", "jobs"), [("running", 1), ("succeeded", 1), ("failed", 2), ("cancelled", 2)])
async def test_a_retry_keeps_a_good_job_and_replaces_a_bad_one(task, fake, log, meanwhile, jobs):
    fake.play("running", output="hello\n")
    await task.step()
    fake.jobs[0].become(meanwhile)
    task.retry()
    assert isinstance(await task.step(), Wait)
    fake.jobs[-1].become("succeeded")
    assert (await task.finish()).outcome.state == "succeeded"
    assert len(fake.jobs) == jobs
    assert "hello" in log or jobs == 2


async def test_each_retry_starts_one_job_and_success_is_final(task, fake):
    fake.play(exit_code=3, times=2)
    for expected in ("failed", "failed", "succeeded", "succeeded"):
        assert (await task.finish()).outcome.state == expected
        assert (await task.finish()).outcome.state == expected
        task.retry()
    assert [job.attempt for job in fake.jobs] == [1, 2, 3]


@pytest.mark.parametrize("key", [None, "mine"])
@pytest.mark.parametrize("old", ["running", "succeeded", "never reported"])
async def test_a_clear_ends_the_old_job_and_starts_exactly_one(task, fake, store, key, old):
    task.options = {"key": key}
    fake.play("succeeded" if old == "succeeded" else "running")
    store.die_at = 2 if old == "never reported" else None
    await asyncio.gather(task.step(), return_exceptions=True)
    store.die_at = None
    task.clear()
    outcome = (await task.finish()).outcome
    assert [status.handle.id for status in outcome.jobs] == ["2"]
    assert [job.cancelled for job in fake.jobs] == [old != "succeeded", False]


async def test_two_installations_never_share_a_key(fake):
    for _ in range(2):
        await drive(Run(JOB, {"site": client_of(fake.connect())}, turn=Turn(try_id="1", label="dag.task")))
    assert len(fake.jobs) == 2


async def test_a_users_key_finds_the_job_and_its_attempts_without_a_record(fake):
    fake.play(cause="out_of_memory")
    for _ in range(2):
        outcome = await gridjobs.arun(JOB, on=fake.connect(), key="mine", resubmit=True)
        assert [status.handle.id for status in outcome.jobs] == ["1", "2"]
    assert (await fake.connect().submit(JOB, key="mine")).id == "1"
    with pytest.raises(Rejected, match="another spec"):
        await gridjobs.arun(JOB.replace(command="other"), on=fake.connect(), key="mine")


@pytest.mark.parametrize(
    ("option", "state", "cause"), [("timeout", "running", "time_limit"), ("queue_timeout", "queued", "never_started")]
)
async def test_a_time_out_cancels_the_job_and_says_so(task, fake, clock, option, state, cause):
    task.options = {option: 0.2}
    fake.play(state)
    await task.step()
    clock.start()
    done = await task.finish()
    assert (done.outcome.state, done.outcome.cause, fake.jobs[0].cancelled) == ("failed", cause, True)
    assert "so it was cancelled" in done.message
    task.options = {option: 600}
    task.retry()
    assert (await task.finish()).outcome.handle.id == "2"


async def test_the_first_deadline_holds_and_the_waiter_enforces_it(task, fake, clock):
    task.options = {"timeout": 1}
    fake.play("running")
    step = await task.step()
    clock.skip(0.8)
    assert (await task.step()).deadline == step.deadline
    clock.start()
    await task.wait(step)
    assert fake.jobs[0].cancelled


async def test_a_job_that_has_started_is_spared_by_the_queue_time_out(task, fake):
    task.options = {"queue_timeout": 0.3}
    fake.play("running")
    wait = asyncio.create_task(task.wait(await task.step()))
    await asyncio.sleep(0.6)
    assert not wait.done()
    stale = News(
        statuses={0: gridjobs.JobStatus(handle=(await task.step()).jobs[0].handle, state=gridjobs.JobState.QUEUED)}
    )
    assert isinstance(await task.step(through_json(stale)), Wait)
    assert not fake.jobs[0].cancelled
    wait.cancel()


async def test_a_job_that_will_not_stop_is_named_and_not_replaced(task, fake, monkeypatch):
    async def ignore(self, ref):
        pass

    task.options = {"queue_timeout": 0.05}
    fake.play("queued")
    monkeypatch.setattr(stopping, "STOP_GRACE", timedelta(seconds=0.2))
    monkeypatch.setattr(stopping, "_CONFIRM_SECONDS", 0.05)
    with monkeypatch.context() as patch:
        patch.setattr(FakeBackend, "cancel", ignore)
        for _ in range(2):
            assert "MAY STILL BE RUNNING" in (await task.finish()).message
            task.retry()
    assert len(fake.jobs) == 1
    task.options = {}
    monkeypatch.setattr(stopping, "STOP_GRACE", timedelta(seconds=60))
    assert (await task.finish()).outcome.state == "succeeded"
    assert [job.cancelled for job in fake.jobs] == [True, False]


async def test_output_and_queue_reasons_are_logged_once_across_restarts(task, fake, log):
    fake.play("queued", reason="Priority")
    step = await task.step()
    changes = [
        ({"state": "queued", "reason": "Priority"}, "Priority"),
        ({"state": "queued", "reason": "Priority"}, "Priority"),
        ({"state": "queued", "reason": "Resources"}, "Resources"),
        ({"state": "running", "output": "one\ntw"}, "one"),
        ({"state": "running", "output": "o\n"}, "two"),
    ]
    for change, shown in changes:
        fake.jobs[0].become(**change)
        wait = asyncio.create_task(task.wait(step))
        await until(lambda shown=shown: shown in log)
        await asyncio.sleep(0.05)
        wait.cancel()
        await asyncio.wait([wait])
    fake.jobs[0].become(output="three")
    await task.wait(step)
    assert [line for line in log.lines[1:] if "running" not in line] == [
        "Job 1 is queued: Priority",
        "Job 1 is queued: Resources",
        "one",
        "two",
        "three",
    ]


async def test_the_log_gets_only_so_much_output(task, fake, log):
    task.options = {"log_limit": "1K"}
    fake.play("running", output="x\n" * 1000)
    wait = asyncio.create_task(task.finish())
    await until(lambda: "passed log_limit (1K)" in log)
    fake.jobs[0].become(output="more\n")
    assert (await wait).outcome.state == "succeeded"
    assert (log.lines.count("x"), "more" in log.lines) == (512, False)


async def test_a_wait_picks_up_renewed_credentials(task, fake, log, monkeypatch):
    monkeypatch.setattr(waiting, "_RECONNECT_SECONDS", 0.05)
    step, renewed = await task.step(), FakeCluster()
    renewed.jobs, fake.error = fake.jobs, AuthError("the token has expired")

    async def reconnect(name):
        return client_of(renewed.connect())

    assert (await watch(step, task.clusters, log, reconnect=reconnect)).statuses[0].state == "succeeded"
    assert "Still waiting for job 1: the token has expired" in log


async def test_cancelling_the_owner_cancels_the_job_even_in_mid_submit(fake, monkeypatch):
    real, begun = FakeBackend.submit, asyncio.Event()

    async def slow_submit(self, job):
        begun.set()
        await asyncio.sleep(0.1)
        return await real(self, job)

    monkeypatch.setattr(FakeBackend, "submit", slow_submit)
    fake.play("running")
    run = asyncio.create_task(gridjobs.arun(JOB, on=fake.connect()))
    await begun.wait()
    run.cancel()
    await asyncio.wait([run])
    assert [job.cancelled for job in fake.jobs] == [True]


async def test_a_waiter_that_only_goes_away_spares_the_job(task, fake, store, log):
    async def no():
        return False

    fake.play("running")
    run = asyncio.create_task(drive(task.run(), should_cancel=no))
    await until(lambda: "is running" in log)
    run.cancel()
    await asyncio.wait([run])
    assert not fake.jobs[0].cancelled
    await stopping.cancel_task(store, task.clusters, log)
    assert fake.jobs[0].cancelled


async def test_a_full_site_and_an_unclear_submit_are_waited_out(task, fake, log, monkeypatch):
    faults = Faults(FakeBackend, monkeypatch)
    fake.refuse(NoRoom("10 at most"), times=2)
    faults.lose_replies["submit"], faults.lose_requests["find"] = 1, 2
    assert (await task.finish()).outcome.state == "succeeded"
    assert len(fake.jobs) == 1
    assert log.lines.count("Waiting for room on site: 10 at most") == 1


@pytest.mark.parametrize("error", [Rejected("no such partition"), AuthError("bad", retry_after=0), Unavailable("down")])
async def test_a_refusal_is_raised_as_it_is_and_a_retry_asks_again(task, fake, error):
    fake.refuse(error)
    with pytest.raises(type(error), match=f"^{error}$"):
        await task.step()
    task.retry()
    assert (await task.finish()).outcome.state == "succeeded"
    assert [job.attempt for job in fake.jobs] == [1]


async def test_submitting_without_waiting(task, fake):
    fake.play("running")
    for _ in range(2):
        outcome = (await task.run(detach=True).advance()).checked()
        assert (outcome.state, outcome.handle.id) == ("queued", "1")
        task.retry()
    task.options = {"resubmit": True}
    with pytest.raises(InvalidSpec, match="resubmit needs a task that waits"):
        task.run(detach=True)


@pytest.mark.parametrize(
    ("fate", "policy", "sizes"),
    [
        ({"cause": "out_of_memory"}, {}, ["1G 1:00:00", "2G 1:00:00", "4G 1:00:00"]),
        ({"cause": "out_of_memory"}, {"max_memory": "1.5G"}, ["1G 1:00:00", "1536M 1:00:00"]),
        ({"cause": "time_limit"}, {"max_time": "3h", "attempts": 9}, ["1G 1:00:00", "1G 2:00:00", "1G 3:00:00"]),
        ({"exit_code": 1}, {}, ["1G 1:00:00"]),
        ({"exit_code": 1}, {"exit_codes": [1], "attempts": 2}, ["1G 1:00:00"] * 2),
        ({"state": "cancelled"}, {}, ["1G 1:00:00"]),
        ({"state": "lost"}, {}, ["1G 1:00:00"]),
    ],
)
async def test_each_cause_gets_its_own_remedy(task, fake, fate, policy, sizes):
    task.options = {"resubmit": Resubmit(**policy, **AT_ONCE)}
    fake.play(**fate, times=9)
    assert len((await task.finish()).outcome.jobs) == len(sizes)
    assert [f"{spec.memory} {spec.time_limit}" for spec in fake.specs] == sizes


async def test_memory_grows_from_the_clusters_default_too(task, fake):
    task.spec, task.options = JobSpec(command="work"), {"resubmit": True}
    fake.play(cause="out_of_memory", usage=Usage(memory=2**29))
    await task.finish()
    assert str(fake.specs[1].memory) == "1G"


async def test_a_bad_node_is_avoided_after_a_delay_and_spot_is_given_up(task, fake, log, clock):
    task.spec, task.options = JOB.replace(spot=True), {"resubmit": {"attempts": 4, "delay": 0.2}}
    fake.play(cause="node_failure", nodes=["n1"])
    fake.play(cause="preempted", times=2)
    step = await task.step(await task.wait(await task.step()))
    assert (step.jobs, len(fake.jobs)) == ((), 1)
    clock.start()
    await task.finish()
    assert [spec.spot for spec in fake.specs] == [True, True, True, False]
    assert fake.jobs[-1]._submission.avoid_nodes == ("n1",)
    assert "away from n1: its node failed" in log


async def test_what_was_learnt_survives_the_engines_retry(task, fake):
    task.options = {"resubmit": {"attempts": 2}}
    fake.play(cause="out_of_memory", times=2)
    await task.finish()
    task.retry()
    await task.finish()
    assert [(job.attempt, str(job.spec.memory)) for job in fake.jobs] == [(1, "1G"), (2, "2G"), (3, "4G")]


async def test_only_failed_elements_run_again_each_with_its_remedy(task, fake):
    task.spec, task.options = JOB.replace(array=[{"S": n} for n in range(10)]), {"resubmit": True}
    oom = {"cause": "out_of_memory"}
    fake.play(result="first", elements={3: oom, 7: oom, 8: {"cause": "time_limit"}})
    fake.play(result="again", times=2)
    outcome = (await task.finish()).outcome
    assert {str(spec.memory): spec.array.rows for spec in fake.specs[1:]} == {
        "2G": {3: {"S": "3"}, 7: {"S": "7"}},
        "1G": {8: {"S": "8"}},
    }
    assert outcome.result == ["again" if n in (3, 7, 8) else "first" for n in range(10)]


@pytest.mark.parametrize(("allowed", "state"), [(0, "failed"), (1, "failed"), (2, "succeeded"), (0.2, "succeeded")])
async def test_a_few_elements_may_fail_and_are_always_named(task, fake, allowed, state):
    task.spec, task.options = JOB.replace(array=10), {"allow_failures": allowed}
    fake.play(elements={3: {"exit_code": 1}, 7: {"exit_code": 1}})
    done = await task.finish()
    assert (done.outcome.state, done.outcome.failed_indices) == (state, (3, 7))
    assert "3,7" in done.message
    task.retry()
    await task.finish()
    assert [spec.array.indices for spec in fake.specs[1:]] == ([(3, 7)] if state == "failed" else [])


async def test_an_empty_array_succeeds_without_a_job(task, fake):
    task.spec = JOB.replace(array=[])
    outcome = (await task.finish()).outcome
    assert (outcome.state, outcome.result, fake.jobs) == ("succeeded", [], [])


async def test_a_job_continues_in_the_same_folder_up_to_a_limit(task, fake):
    task.options = {"checkpoint": Checkpoint(max_runs=3), "resubmit": True}
    fake.play(exit_code=75, times=9)
    assert "max_runs" in (await task.finish()).message
    assert fake.specs == [JOB] * 3
    assert (
        len({(job._submission.variables["GRID_CHECKPOINT_DIR"], job._submission.warn_after) for job in fake.jobs}) == 1
    )
    assert fake.jobs[0]._submission.warn_after == 55 * 60


@pytest.mark.parametrize("array", [None, 2])
@pytest.mark.parametrize(("checkpoint", "code", "paused"), [(True, 75, True), (True, 1, False), (None, 75, False)])
async def test_a_job_that_asks_to_continue_is_not_said_to_have_failed(task, fake, log, array, checkpoint, code, paused):
    task.spec, task.options = JOB.replace(array=array), {"checkpoint": checkpoint}
    fake.play(exit_code=code)
    await task.finish()
    assert ("stopped at a checkpoint" in log, "failed with exit code" in log) == (paused, not paused)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"queue_timeuot": 1}, "did you mean 'queue_timeout'"),
        ({"resubmit": {"atempts": 2}}, "did you mean 'attempts'"),
        ({"strategy": "cheepest"}, "did you mean 'cheapest'"),
        ({"allow_failures": -1}, "allow_failures"),
        ({"key": ""}, "A key is"),
        ({"checkpoint": {"warn_before": "2h"}}, "longer than its warn_before"),
        ({"per_cluster": {"elsewhere": {}}}, "not among the clusters"),
    ],
)
def test_bad_options_submit_nothing(fake_cluster, options, message):
    with pytest.raises(InvalidSpec, match=message):
        gridjobs.run(JOB, **options)
    assert not fake_cluster.jobs


async def test_a_missing_output_fails_the_task_and_an_outage_does_not(task, fake, monkeypatch):
    errors = [Unavailable("ssh is down"), Rejected("out.txt is missing")]

    async def stage_out(self, ref, spec):
        raise errors.pop(0)

    monkeypatch.setattr(FakeBackend, "stage_out", stage_out)
    monkeypatch.setattr(delivering, "_RETRY_SECONDS", 0.05)
    task.spec = JOB.replace(outputs={"out.txt": "/results/out.txt"})
    with pytest.raises(JobFailed, match="out.txt is missing") as error:
        (await task.finish()).checked()
    assert (error.value.outcome.cause, len(fake.jobs)) == ("staging", 1)


async def test_slow_staging_is_not_queueing(task, fake, monkeypatch):
    async def stage_in(self, job):
        await asyncio.sleep(0.2)

    monkeypatch.setattr(FakeBackend, "stage_in", stage_in)
    task.spec, task.options = JOB.replace(inputs=["/data/x"]), {"queue_timeout": 0.1}
    fake.play("running")
    await task.step()
    await asyncio.sleep(0.15)
    fake.error = Unavailable("503")
    assert isinstance(await task.step(), Wait)
    fake.error = None
    assert isinstance(await task.step(), Wait)
    assert not fake.jobs[0].cancelled


async def test_a_requeued_job_is_spared_by_the_queue_time_out(task, fake, log):
    task.options = {"queue_timeout": 0.3}
    fake.play("running")
    wait = asyncio.create_task(task.finish())
    await until(lambda: "is running" in log)
    fake.jobs[0].become("queued")
    await asyncio.sleep(0.6)
    assert not fake.jobs[0].cancelled
    fake.jobs[0].become("succeeded")
    assert (await wait).outcome.state == "succeeded"


async def test_allowed_failures_cover_neither_missing_outputs_nor_a_cancel(task, fake, monkeypatch):
    async def stage_out(self, ref, spec):
        raise Rejected("out is missing")

    monkeypatch.setattr(FakeBackend, "stage_out", stage_out)
    task.spec, task.options = JOB.replace(array=10, outputs={"out": "/o"}), {"resubmit": True, "allow_failures": 2}
    fake.play(elements={3: {"cause": "out_of_memory"}})
    outcome = (await task.finish()).outcome
    assert (outcome.state, outcome.cause, outcome.reason) == ("failed", "staging", "out is missing")
    task.spec = JOB.replace(array=10)
    task.clear()
    fake.play(elements={3: {"state": "cancelled"}})
    assert (await task.finish()).outcome.state == "cancelled"


async def test_a_request_that_arrives_after_its_resend_was_refused_is_adopted(monkeypatch, log):
    fake, real, sent = FakeCluster(retry_for=5, lost_after=60), FakeBackend.submit, []

    async def submit(self, job):
        sent.append(job)
        if len(sent) == 3:
            await real(self, sent[0])
        raise Rejected("the disk is full") if sent[1:] else Unavailable("frozen", maybe_done=True)

    monkeypatch.setattr(FakeBackend, "submit", submit)
    done = await drive(Run(JOB, {"site": client_of(fake.connect())}, reporter=log))
    assert (done.outcome.state, len(fake.jobs), len(sent)) == ("succeeded", 1, 3)


async def test_a_lost_reply_beside_a_full_site_starts_no_element_twice(task, fake, monkeypatch):
    real, faults = FakeBackend.submit, {0: NoRoom("full"), 1: Unavailable("lost", maybe_done=True)}

    async def submit(self, job):
        fault = faults.pop(job.spec.array.indices[0], None)
        await asyncio.sleep(0.05 if fault and fault.maybe_done else 0.01)
        ref = None if isinstance(fault, NoRoom) else await real(self, job)
        if fault:
            raise fault
        return ref

    monkeypatch.setattr(FakeBackend, "submit", submit)
    monkeypatch.setattr(FakeBackend, "capabilities", replace(FakeBackend.capabilities, native_arrays=False))
    await task.clusters["site"].session.call(task.clusters["site"].session.backend.capacity)
    task.spec = JOB.replace(array=2)
    await task.finish()
    assert sorted(spec.array.indices for spec in fake.specs) == [(0,), (1,)]


async def test_a_retry_that_has_lost_its_cluster_says_so(task, fake):
    fake.play("running")
    await task.step()
    task.clusters = {"other": client_of(FakeCluster().connect())}
    task.retry()
    with pytest.raises(gridjobs.InvalidSettings, match="no longer among its clusters"):
        await task.step()


async def test_a_retry_heeds_a_changed_array_and_a_larger_size(task, fake):
    task.spec, task.options = JOB.replace(array=2), {"resubmit": {"attempts": 2}}
    fake.play("running")
    await task.step()
    task.spec = JOB.replace(array=5)
    task.retry()
    fake.play(cause="out_of_memory", times=2)
    await task.finish()
    task.spec = JOB.replace(array=5, memory="64G")
    task.retry()
    await task.finish()
    assert fake.jobs[0].cancelled
    assert [(len(s.array.indices), str(s.memory)) for s in fake.specs[1:]] == [(5, "1G"), (5, "2G"), (5, "64G")]


async def test_an_error_in_the_wait_orphans_nothing(fake, monkeypatch):
    async def status(self, refs):
        return dict.fromkeys(refs, Rejected("not yours"))

    monkeypatch.setattr(FakeBackend, "status", status)
    fake.play("running")
    with pytest.raises(Rejected):
        await gridjobs.arun(JOB, on=fake.connect())
    assert fake.jobs[0].cancelled


async def test_a_secret_in_a_traceback_or_reason_is_not_stored(task, fake, store):
    task.spec = JOB.replace(secrets={"T": "hunter22"}, array=2)
    fake.play(exit_code=1, reason="bad hunter22", result={"traceback": "HTTPError: /?token=hunter22"})
    done = await task.finish()
    assert "token=***" in done.message
    assert "hunter22" not in f"{store.text}{done.outcome.to_dict()}"


async def test_a_result_is_read_after_an_outage(task, monkeypatch):
    fake, errors = FakeCluster(retry_for=600), [Unavailable("503")] * 3

    async def result_tail(self, ref, element, size):
        if element == 1 and errors:
            raise errors.pop()
        return b"[gridjobs result 1] 7\n[gridjobs result 1 end] 1\n"

    monkeypatch.setattr(FakeBackend, "result_tail", result_tail)
    # Longer than retry_for, so that no single call rides the outage out.
    monkeypatch.setattr(session, "_AFTER_OUTAGE", Backoff(3600))
    monkeypatch.setattr(gridjobs.lifecycle.ending, "_RETRY_SECONDS", 0.01)
    task.spec, task.clusters = JOB.replace(array=3), {"site": client_of(fake.connect())}
    assert (await task.finish()).outcome.result == [7, 7, 7]


async def test_a_successor_that_must_wait_its_turn_wakes_nobody(task, fake):
    task.spec, task.options = JOB.replace(array=2, max_parallel=1), {"resubmit": AT_ONCE}
    fake.play(elements={0: {"cause": "out_of_memory"}, 1: {"cause": "node_failure"}})
    fake.play("running")
    await task.step(await task.wait(await task.step()))
    await asyncio.sleep(0.05)
    assert ((await task.step()).until, len(fake.jobs)) == (None, 2)


async def test_a_lapsed_sign_in_between_attempts_is_waited_out(task, fake):
    task.options = {"resubmit": True}
    fake.play(cause="out_of_memory")
    fake.refuse(AuthError("expired", retry_after=0.05))
    assert (await task.finish()).outcome.state == "succeeded"


async def test_a_task_that_could_send_nothing_is_cancelled_without_a_search_or_a_warning(fake, log, monkeypatch):
    tried = asyncio.Event()

    async def refused(self, job):
        tried.set()
        raise Unavailable("connection refused")

    monkeypatch.setattr(FakeBackend, "submit", refused)
    monkeypatch.setattr(FakeBackend, "find", lambda *_: pytest.fail("nothing was sent, so nothing is to be found"))
    patient = FakeCluster(retry_for=3600)
    task = asyncio.create_task(drive(Run(JobSpec(command="x"), {"site": client_of(patient.connect())}, reporter=log)))
    await tried.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert "may still be running" not in log


async def test_a_tasks_time_out_bounds_the_retries_of_its_submit(log, clock):
    patient = FakeCluster(retry_for=3600)
    patient.error = Unavailable("No space left on device")
    with pytest.raises(Unavailable, match="No space left"):
        await drive(
            Run(JobSpec(command="x"), {"site": client_of(patient.connect())}, RunOptions(timeout=0.3), reporter=log)
        )
    assert "may still be running" not in log
