import asyncio
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

import gridjobs
from gridjobs import AuthError, InvalidSettings, InvalidSpec, JobSpec, Rejected, Unavailable, Unsupported
from gridjobs.client import session
from gridjobs.concurrency.backoff import Backoff
from gridjobs.model.errors import NoRoom
from gridjobs.testing import FakeCluster
from gridjobs.testing.conformance import Faults
from gridjobs.testing.fake import FakeBackend
from tests.support.waiting import TIMEOUT, until

JOB = JobSpec(command="work")


@pytest.fixture
def faults(monkeypatch):
    return Faults(FakeBackend, monkeypatch)


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(session, "_AFTER_OUTAGE", Backoff(0.01, 0.01))


@pytest.mark.parametrize(
    ("url", "settings", "message"),
    [
        ("slrum://", {}, "did you mean 'slurm'"),
        ("login.example.org", {}, "named by a URL"),
        ("tes+ftp://h", {}, "must start with"),
        ("tes+https://", {}, "names no host"),
        ("tes+https://h:port", {}, "Port"),
        ("tes+https://me:hunter22@h", {}, "password in a URL"),
        ("tes+https://h?token=hunter22", {}, "'token' is not allowed in a URL"),
        ("slurm+https://me@h?token_command=x", {}, "'token_command' is not allowed in a URL"),
        ("local://?pol_interval=1", {}, "did you mean 'poll_interval'"),
        ("local://", {"poll_interval": "soon"}, "poll_interval"),
        ("local://", {"defaults": {"memory": "lots"}}, "defaults.*not a size"),
        ("local://", {"defaults": {"secrets": {"A": "hunter22"}}}, "cannot hold secrets"),
    ],
)
def test_bad_settings_name_their_cause(url, settings, message):
    with pytest.raises(InvalidSettings, match=message) as error:
        gridjobs.connect(url, **settings)
    assert "hunter22" not in str(error.value)


@pytest.mark.parametrize(
    ("url", "missing", "extra"), [("gcpbatch://p/us-east1", "google", "google"), ("slurm+ssh://h", "asyncssh", "ssh")]
)
def test_a_missing_extra_is_named(url, missing, extra):
    code = f"import sys; sys.modules[{missing!r}] = None; import gridjobs; gridjobs.connect({url!r})"
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert f"pip install 'gridjobs[{extra}]'" in stderr.splitlines()[-1]


async def test_options_for_a_misspelt_backend_are_not_dropped(fake):
    with pytest.raises(InvalidSpec, match="did you mean 'slurm'"):
        await fake.connect().submit(JOB.replace(options={"slrum": {"qos": "high"}}))
    await fake.connect().submit(JOB.replace(options={"slurm": {"qos": "high"}}))
    assert len(fake.jobs) == 1


async def test_a_thousand_keyed_submits_and_waits_share_their_calls(fake, faults):
    async with fake.connect() as cluster, fake.connect() as twin:
        handles = await asyncio.gather(*(cluster.submit(JOB, f"key {n}") for n in range(1000)))
        await asyncio.gather(*((cluster, twin)[n % 2].wait(handle) for n, handle in enumerate(handles)))
    assert faults.done["submit"] == 1000
    assert faults.done["find"] <= 2
    assert faults.done["status"] <= 2


async def test_a_key_known_to_be_new_needs_no_look_up(fake, faults):
    await gridjobs.arun(JOB, on=fake.connect())
    await fake.connect().submit(JOB)
    assert (faults.done["submit"], faults.done["find"]) == (2, 0)


async def test_waiters_that_trickle_in_do_not_each_cost_a_call(faults):
    fake = FakeCluster(poll_interval=3600)
    fake.play("running", times=100)
    async with fake.connect() as cluster:
        waits = []
        for _ in range(100):
            waits.append(asyncio.create_task(cluster.wait(await cluster.submit(JOB))))
            await asyncio.sleep(0.005)
        for wait in waits:
            wait.cancel()
    assert faults.done["status"] <= 12


def test_threads_share_one_poll_and_a_forked_child_gets_its_own(fake, monkeypatch):
    real = FakeBackend.status

    async def end_them_once_one_call_is_about_all(self, refs):
        for job in fake.jobs if len(refs) == 40 else ():
            job.become("succeeded")
        return await real(self, refs)

    monkeypatch.setattr(FakeBackend, "status", end_them_once_one_call_is_about_all)
    fake.play("running", times=40)
    with fake.connect_blocking() as cluster, ThreadPoolExecutor(40) as pool:
        handles = [cluster.submit(JOB) for _ in range(40)]
        assert {status.state for status in pool.map(cluster.wait, handles, [TIMEOUT] * 40)} == {"succeeded"}
    code = """
import os, gridjobs, gridjobs.testing
run = lambda: gridjobs.run(gridjobs.JobSpec(command="x"), on=gridjobs.testing.FakeCluster().connect()).state
run()
if os.fork() == 0:
    print(run(), flush=True)
    os._exit(0)
os.wait()
"""
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120, env=os.environ) == "succeeded\n"
    )


@pytest.mark.parametrize(
    ("patience", "repeatable", "retry_after", "tries"),
    [(20, True, None, 2), (0, True, None, 1), (20, False, None, 1), (20, True, 600, 1)],
)
async def test_a_first_try_that_hangs_does_not_use_up_the_patience(
    monkeypatch, patience, repeatable, retry_after, tries
):
    made = []

    async def hang():
        made.append(90)
        raise Unavailable("no answer in 90 s", maybe_done=True, retry_after=retry_after)

    monkeypatch.setattr(session, "time", SimpleNamespace(monotonic=lambda: sum(made)))
    monkeypatch.setattr(session, "_AFTER_OUTAGE", Backoff(0.01, 0.01))
    async with FakeCluster().connect() as cluster:
        with pytest.raises(Unavailable):
            await cluster._client.session.call(hang, repeatable=repeatable, patience=patience)
    assert len(made) == tries


async def test_a_create_that_arrives_late_is_not_sent_again(monkeypatch):
    fake, real = FakeCluster(retry_for=60), FakeBackend.submit

    async def slow_submit(self, job):
        asyncio.get_running_loop().call_later(0.1, asyncio.ensure_future, real(self, job))
        raise Unavailable("timed out", maybe_done=True)

    monkeypatch.setattr(FakeBackend, "submit", slow_submit)
    monkeypatch.setattr(FakeBackend, "settle_time", 0.3)
    assert (await fake.connect().submit(JOB)).id == "1"
    assert len(fake.jobs) == 1


async def test_an_unclear_submit_that_cannot_be_settled_says_how_to_find_the_job(fake, faults):
    faults.lose_replies["submit"] = 1
    with pytest.raises(Unavailable) as error:
        await fake.connect().submit(JOB, key="mine")
    assert error.value.maybe_done
    assert "key='mine' finds it" in error.value.__notes__[0]
    assert (await fake.connect().submit(JOB, key="mine")).id == "1"


async def test_a_submit_waits_for_room(fake, caplog):
    fake.refuse(NoRoom("10 jobs at most"))
    assert (await fake.connect().submit(JOB)).id == "1"
    assert "Waiting for room: 10 jobs at most" in caplog.text


async def test_a_refused_sign_in_is_tried_once(fake, monkeypatch):
    calls = []

    async def refuse(self, job):
        calls.append(job)
        await asyncio.sleep(0.01)
        raise AuthError("wrong password")

    monkeypatch.setattr(FakeBackend, "submit", refuse)
    async with fake.connect() as cluster:
        errors = await asyncio.gather(*(cluster.submit(JOB) for _ in range(50)), return_exceptions=True)
    assert {type(error) for error in errors} == {AuthError}
    assert len(calls) == 1


@pytest.mark.parametrize("error", [Unavailable("503"), AuthError("expired", retry_after=0.05), KeyError("bug")])
async def test_a_wait_rides_out_trouble_without_calling_the_job_lost(fake, caplog, error):
    fake.play("running")
    async with fake.connect() as cluster:
        wait = asyncio.create_task(cluster.wait(await cluster.submit(JOB)))
        fake.error = error
        await until(lambda: "Still waiting" in caplog.text)
        await asyncio.sleep(0.3)
        fake.error = None
        fake.jobs[0].become("succeeded")
        assert (await wait).state == "succeeded"
    assert len([r for r in caplog.records if r.levelno == logging.WARNING and "Still waiting" in r.message]) == 1


async def test_a_wait_on_a_connection_that_never_worked_fails(fake):
    async with fake.connect() as cluster:
        handle = await cluster.submit(JOB)
    fake.error = AuthError("wrong token")
    with pytest.raises(AuthError):
        await fake.connect().wait(handle)


async def test_a_job_that_vanishes_is_lost(fake):
    fake.play("running")
    async with fake.connect() as cluster:
        handle = await cluster.submit(JOB)
        fake.jobs.clear()
        assert (await cluster.wait(handle)).state == "lost"
        with pytest.raises(gridjobs.JobNotFound):
            await cluster.status(handle)


@pytest.fixture
def small_arrays(monkeypatch):
    async def ten(self):
        return 10

    monkeypatch.setattr(FakeBackend, "max_array_size", ten)


async def test_a_large_array_is_split_and_keeps_its_indices_and_its_cap(fake, small_arrays):
    fake.play()
    fake.play(elements={12: {"exit_code": 3}}, output="hello\n")
    async with fake.connect() as cluster:
        handle = await cluster.submit(JOB.replace(array=25, max_parallel=2), "key")
        status = await cluster.wait(str(handle))
        assert [line async for line in cluster.logs(handle, element=12)] == ["hello"]
        assert await cluster.submit(JOB.replace(array=25, max_parallel=2), "key") == handle
    assert (handle.ids, list(status.elements), status.failed_indices) == (["1", "2", "3"], list(range(25)), [12])
    assert [job._submission.after and job._submission.after.id for job in fake.jobs] == [None, "1", "2"]


async def test_a_refused_part_leaves_no_orphans(fake, small_arrays):
    fake.play("running")
    fake.refuse(Rejected("over quota"))
    with pytest.raises(Rejected):
        await fake.connect().submit(JOB.replace(array=20))
    assert [job.cancelled for job in fake.jobs] == [True]


async def test_an_emulated_array_is_started_in_turn_by_its_owner(fake, monkeypatch):
    monkeypatch.setattr(FakeBackend, "capabilities", replace(FakeBackend.capabilities, native_arrays=False))
    spec = JOB.replace(array=5, max_parallel=2)
    with pytest.raises(Unsupported, match="gridjobs.run"):
        await fake.connect().submit(spec)
    fake.play("running", times=5)
    run = asyncio.create_task(gridjobs.arun(spec, on=fake.connect()))
    most = 0
    while not run.done():
        await asyncio.sleep(0.05)
        live = [job for job in fake.jobs if not job.status.state.ended]
        most = max(most, len(live))
        if len(live) == 2 or len(fake.jobs) == 5:
            for job in live[:1]:
                job.become(result=job.spec.array.indices[0])
    assert (most, run.result().result) == (2, [0, 1, 2, 3, 4])


async def test_listings_are_filtered_and_paged(fake):
    async with fake.connect() as cluster:
        for number in range(6):
            fake.play(exit_code=number % 2)
            await cluster.submit(JOB)
        assert [s.handle.id for s in await cluster.jobs(state="failed", limit=2, offset=1)] == ["4", "2"]
        with pytest.raises(InvalidSpec, match="did you mean 'state'"):
            await cluster.jobs(stat="failed")
        with pytest.raises(Unsupported, match="the filter qos"):
            await cluster.history(qos="high")


async def test_a_wait_learns_what_a_status_call_has_seen():
    fake = FakeCluster(poll_interval=3600)
    fake.play("running")
    async with fake.connect() as cluster:
        handle = await cluster.submit(JOB)
        wait = asyncio.create_task(cluster.wait(handle, timeout=60))
        await cluster.wait(handle, until="running")
        fake.jobs[0].become("succeeded")
        await cluster.status(handle)
        assert (await wait).state == "succeeded"
