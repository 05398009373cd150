"""Polls and look-ups that take many requests, of which some get no answer."""

import asyncio
import itertools

import pytest

import gridjobs
from gridjobs import JobState, Unavailable
from gridjobs.client import submitter
from gridjobs.model.handle import JobRef
from tests.backends.ai.faults import started_without_seal
from tests.support.ai_standins import Octopus, SCNet
from tests.support.common import eventually
from tests.support.standin import LoopbackServer, Reply

BUSY = Reply("busy", 503)


class WrittenRay(LoopbackServer):
    """Gives replies that a real head cannot be made to give. `away` counts the 404s that its ingress still sends."""

    def __init__(self):
        super().__init__()
        self.away = 0
        self.replies = {"/api/version": Reply({"ray_version": "2.61.0", "session_name": "second"})}

    def record(self, job_id, status="RUNNING", **fields):
        self.replies[f"/api/jobs/{job_id}"] = Reply({"submission_id": job_id, "status": status, **fields})

    def handle(self, request):
        self.away -= 1
        if self.away >= 0:
            return Reply("default backend - 404", 404)
        return self.replies.get(request.path, Reply("Job x does not exist", 404))


@pytest.fixture
async def head():
    with WrittenRay() as head:
        async with gridjobs.connect(f"ray+{head.url}", retry_for=0) as cluster:
            head.backend = cluster._client.session.backend
            yield head


@pytest.fixture
async def session(site):
    async with gridjobs.connect(site.url, **site.settings) as cluster:
        await cluster.capacity()
        yield cluster._client.session


def states(answers):
    return [type(answer) if isinstance(answer, Exception) else answer.state for answer in answers.values()]


async def test_a_long_look_up_gets_through_although_every_other_page_fails(site, session, job):
    site.paused = True
    handle = await submitter.submit(session, submitter.Order(spec=job(), key="early"))
    for number in range(250):
        site.add(f"other-{number}")
    fates = itertools.cycle([None, BUSY])
    site.trouble = lambda request, route: route != "history" and next(fates)
    # With two parts, the platform cannot search for one name.
    found = await submitter.find(session, submitter.Order(spec=job(array=2), key="early"), patience=0)
    assert found.id == handle.id


async def test_a_job_that_cannot_be_asked_about_costs_only_its_own_answer(site, session):
    site.paused = True
    oldest, *_, newest = (site.add(f"job-{number}").id for number in range(150))

    def trouble(request, route):
        return BUSY if route == "get" or request.param("start") == "100" else None

    site.trouble = trouble
    assert states(await session.backend.status([JobRef(newest), JobRef(oldest)])) == [JobState.QUEUED, Unavailable]


async def test_an_outage_fails_the_poll_after_one_request(site, session):
    site.trouble = lambda request, route: BUSY
    site.requests.clear()
    with pytest.raises(Unavailable, match="503"):
        await session.backend.status([JobRef(str(number)) for number in range(50)])
    assert len(site.requests) == 1


@pytest.mark.parametrize("site", [Octopus, SCNet], indirect=True)
async def test_a_lost_request_does_not_lose_the_exit_code_nor_a_dead_log_the_verdict(site, cluster, session, job):
    (ref,) = (await asyncio.to_thread(started_without_seal, cluster, job(), "echo old; exit 3")).refs
    eventually(lambda: not site.jobs[ref.id].live)
    fates = iter([BUSY, None])
    site.trouble = lambda request, route: route in ("log", "content") and next(fates, BUSY)
    assert (await session.backend.status([ref]))[ref].exit_code == 3
    status = (await session.backend.status([ref]))[ref]
    assert (status.state, status.exit_code, "could not be read" in status.reason) == (JobState.FAILED, None, True)


async def test_on_ray_a_failed_request_costs_only_one_jobs_answer(head):
    head.record("fine")
    head.record("late", "FAILED", driver_exit_code=124)
    head.replies["/api/jobs/unlucky"] = head.replies["/api/jobs/late/logs"] = BUSY
    answers = await head.backend.status([JobRef("fine"), JobRef("unlucky"), JobRef("late")])
    assert states(answers) == [JobState.RUNNING, Unavailable, JobState.FAILED]
    with pytest.raises(Unavailable):
        await head.backend.status([JobRef("unlucky")])


async def test_on_ray_only_a_new_head_makes_a_job_lost_at_once(head):
    head.record("fine")
    refs = [JobRef("fine"), JobRef("gone").having(head="first")]
    assert states(await head.backend.status(refs)) == [JobState.RUNNING, JobState.LOST]
    head.replies["/api/version"] = BUSY
    assert states(await head.backend.status(refs)) == [JobState.RUNNING, Unavailable]


async def test_a_cancel_that_rays_ingress_swallowed_is_sent_again(head):
    head.record("job")
    head.replies["/api/jobs/job/stop"], head.away = Reply({"stopped": True}), 1
    await head.backend.cancel(JobRef("job"))
    assert [request.method for request in head.requests].count("POST") == 2


async def test_a_ray_head_without_a_usage_report_has_unknown_room(head):
    node = {"node_id": "a", "resources_total": {"CPU": 2, "GPU": 1}}
    head.replies |= {"/api/v0/nodes": Reply({"data": {"result": {"result": [node]}}}), "/api/cluster_status": BUSY}
    assert [(pool.gpus, pool.free_gpus) for pool in (await head.backend.capacity()).pools] == [(1, None)]
