import asyncio
import json

import pytest
from prefect import flow
from prefect.runtime import flow_run

from gridjobs import Unavailable
from gridjobs.client.cluster import Cluster
from prefect_grid import DeepSquareCluster, run_job
from prefect_grid.deepsquare import atop_up_job, top_up_job
from tests.backends.deepsquare.helpers import chain_id, job, parked
from tests.support.common import GOLDEN
from tests.support.deepsquare_standin import DeepSquareStandIn

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("server")]


@pytest.fixture(scope="module")
def network():
    with DeepSquareStandIn() as network:
        yield network


@pytest.fixture
def scheduled(network):
    """A customer, its block, and a job of 100 credits that can be topped up."""
    customer = network.customer()
    block = DeepSquareCluster(url=customer.url, **customer.settings)
    with block.connect_blocking() as cluster:
        handle = cluster.submit(parked())
    network.provider.claim(chain_id(handle))
    return customer, block, handle


def test_a_job_runs_on_a_saved_block(network):
    DeepSquareCluster(url=network.url, **network.settings, max_credits="150.5").save("stand-in")
    outcome = flow(lambda: run_job(job("echo 42 >$GRID_RESULT"), on="grid-deepsquare/stand-in"), name="paid")()
    assert (outcome.result, outcome.jobs[0].cost) == (42, network.account.spent)


def test_retries_of_the_task_and_of_the_flow_do_not_pay_again(scheduled, monkeypatch):
    (customer, block, handle), keys, top_up = scheduled, [], Cluster.top_up

    async def first_reply_is_lost(self, handle, amount, key):
        await top_up(self, handle, amount, key)
        keys.append(key)
        if len(keys) == 1:
            raise Unavailable("the reply was lost", maybe_done=True)

    monkeypatch.setattr(Cluster, "top_up", first_reply_is_lost)

    @flow(retries=1)
    def twice():
        top_up_job.with_options(retries=1)(handle, 10, on=block)
        top_up_job(handle, 10, on=block)
        assert flow_run.run_count == 2

    twice()
    assert (len(keys), customer.spent) == (5, 120)
    top_up_job.fn(handle, 1, block)
    assert customer.spent == 121
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Cluster, "top_up", lambda self, handle, amount, key: asyncio.sleep(0, keys.append(key)))
        run_id = flow(lambda: top_up_job("grid1:deepsquare:7", 1, block) or flow_run.id, name="golden")()
    assert keys[-1] == json.loads((GOLDEN / "deepsquare-top-up-keys.json").read_text())["prefect"].format(run_id)


def test_async_top_ups_pay_once_for_a_key(scheduled):
    customer, block, handle = scheduled

    @flow
    async def both():
        await asyncio.gather(atop_up_job(handle, 1, on=block), atop_up_job(handle, 20, on=block, key="once"))

    for _ in range(2):
        asyncio.run(both())
    assert customer.spent == 122
