"""Arrays that are started in turn, whose record would otherwise grow with every element."""

import dataclasses

import pytest

from gridjobs import GridError, JobSpec
from gridjobs.client.targets import client_of
from gridjobs.lifecycle.record import Turn
from gridjobs.lifecycle.run import Run
from gridjobs.lifecycle.steps import Wait
from gridjobs.lifecycle.waiting import watch
from gridjobs.testing import FakeCluster
from gridjobs.testing.fake import FakeBackend


@pytest.fixture(autouse=True)
def _without_arrays(monkeypatch):
    monkeypatch.setattr(FakeBackend, "capabilities", dataclasses.replace(FakeBackend.capabilities, native_arrays=False))


async def visit_after_visit(fake, count, store, progress, log, try_id="1", visits=10**6):
    """Each step is a new worker's, as under Airflow. Return the last, and the largest record saved before it."""
    spec, news, largest = JobSpec(command="x", array=count, max_parallel=40), None, 0
    async with client_of(fake.connect()) as cluster:
        for _ in range(visits):
            step = await Run(spec, {"a": cluster}, store=store, turn=Turn(try_id=try_id), reporter=log).advance(news)
            if not isinstance(step, Wait):
                break
            largest = max(largest, len(store.text) + len(progress.text))
            news = await watch(step, {"a": cluster}, log, progress)
    return step, largest


async def test_what_is_saved_at_each_step_does_not_grow_with_the_array(store, progress, log):
    sizes = {}
    for count in (400, 2400):
        fake = FakeCluster()
        store.__init__(), progress.__init__()
        for index in range(count):
            fake.play(result=index)
        done, sizes[count] = await visit_after_visit(fake, count, store, progress, log)
        ran = {job.spec.array.indices[0]: job.status.result for job in fake.jobs}
        assert (len(fake.jobs), done.outcome.result) == (count, [ran[index] for index in range(count)])
    assert sizes[2400] < 1.3 * sizes[400]


async def test_an_early_failure_is_remembered_and_a_retry_runs_only_that(fake, store, progress, log):
    fake.play(exit_code=3)
    await visit_after_visit(fake, 400, store, progress, log, visits=6)
    assert store.pages
    done, _ = await visit_after_visit(fake, 400, store, progress, log)
    assert done.outcome.failed_indices == fake.jobs[0].spec.array.indices
    done, _ = await visit_after_visit(fake, 400, store, progress, log, "2")
    assert (done.outcome.state, len(fake.jobs)) == ("succeeded", 401)


async def test_a_retry_in_the_middle_knows_what_is_shelved(fake, store, progress, log):
    fake.play(exit_code=3)
    await visit_after_visit(fake, 400, store, progress, log, visits=6)
    done, _ = await visit_after_visit(fake, 400, store, progress, log, "2")
    assert (done.outcome.state, len(fake.jobs)) == ("succeeded", 401)


async def test_a_page_that_is_gone_is_an_error_and_no_success(fake, store, progress, log):
    await visit_after_visit(fake, 400, store, progress, log, visits=6)
    store.pages.clear()
    with pytest.raises(GridError, match="part of this task's record is gone"):
        await visit_after_visit(fake, 400, store, progress, log)
