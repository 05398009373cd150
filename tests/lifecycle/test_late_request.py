"""A request that a frozen line holds while its task is stopped."""

from gridjobs import JobSpec, Unavailable
from gridjobs.client.targets import client_of
from gridjobs.lifecycle import stopping
from gridjobs.lifecycle.policy import RunOptions
from gridjobs.lifecycle.run import Run
from gridjobs.lifecycle.standalone import drive
from gridjobs.testing import FakeCluster
from gridjobs.testing.fake import FakeBackend


async def test_a_job_that_arrives_after_the_time_out_is_cancelled(monkeypatch, log, clock):
    fake, held, submit, carry_out = FakeCluster(lost_after=60), [], FakeBackend.submit, stopping.carry_out
    fake.play("running")

    async def freeze(backend, job):
        held[:] = [(backend, job)]
        clock.start()
        raise Unavailable("no answer", maybe_done=True)

    async def thaw_after_the_first_cancel(ledger, *args, **kwargs):
        await carry_out(ledger, *args, **kwargs)
        if held and any(job.stop for job in ledger.record.jobs):
            await submit(*held.pop())

    monkeypatch.setattr(FakeBackend, "submit", freeze)
    monkeypatch.setattr(stopping, "carry_out", thaw_after_the_first_cancel)
    monkeypatch.setattr(stopping, "_LOOK_AGAIN_SECONDS", 0.01)
    run = Run(JobSpec(command="work"), {"site": client_of(fake.connect())}, RunOptions(timeout=1), reporter=log)
    assert (await drive(run)).outcome.cause == "time_limit"
    assert [job.cancelled for job in fake.jobs] == [True]
