import asyncio
import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from types import SimpleNamespace

import pytest

import gridjobs
from gridjobs import InvalidSpec, JobNotFound, Rejected
from gridjobs.backends.deepsquare import abi
from gridjobs.client.targets import client_of
from gridjobs.lifecycle.record import Turn
from gridjobs.lifecycle.report import Reporter
from gridjobs.lifecycle.run import Run
from gridjobs.lifecycle.waiting import watch
from tests.backends.deepsquare.helpers import chain_id, finish, job, no_blocks, parked, running, sends, until
from tests.support.deepsquare_standin.provider import CREDIT, RUNNING
from tests.support.fixtures import JsonStore
from tests.support.proxy import FaultProxy
from tests.support.standin import Reply

pytestmark = pytest.mark.slow
# At the stand-in's prices, 10 credits a minute: so 100 credits last 10 minutes.
TEN_A_MINUTE = {"cpus": 5, "memory": "5000M"}


def restarted(customer, number=1, **settings):
    """A connection that shares nothing with the others, as in a new process."""
    return gridjobs.connect(customer.url, **customer.settings, weight=1 + number, **settings)


async def test_a_key_pays_once_from_any_process(network, customer, deepsquare):
    handle = await running(network, deepsquare)

    async def top_up(number, key):
        async with restarted(customer, number) as cluster:
            await cluster.top_up(str(handle), "12.5", key)

    await asyncio.gather(*(top_up(number, "first") for number in range(3)), top_up(3, "second"))
    assert (customer.spent, customer.allowance) == (125, 0)
    await asyncio.gather(deepsquare.top_up(handle, 1), deepsquare.top_up(handle, 1))
    assert (await deepsquare.status(handle)).native["locked_credits"] == "127"
    with pytest.raises(Rejected, match="already topped up .* by 12.5"):
        await deepsquare.top_up(handle, 13, "first")
    finish(network, customer, handle, minutes=10)
    await top_up(4, "first")
    assert customer.spent == (await deepsquare.status(handle)).cost == Decimal("20.24")


async def test_a_lost_reply_pays_once(network, customer, proxy, proxied):
    handle = await running(network, proxied)
    proxy.fail("drop_reply", 4, sends(abi.TOP_UP_JOB))
    await proxied.top_up(handle, 30)
    assert (len(proxy.made), customer.spent) == (4, 130)


async def test_a_retry_while_the_payment_is_unmined_pays_once(network, customer, deepsquare):
    handle = await running(network, deepsquare)
    with no_blocks(network):
        async with restarted(customer) as first:
            dying = asyncio.create_task(first.top_up(handle, 30, "key"))
            await until(lambda: customer.count("pending") == 3)
            network.chain.rpc("evm_mine")
            await until(lambda: customer.count("pending") == 4)
            dying.cancel()
        retry = asyncio.create_task(deepsquare.top_up(handle, 30, "key"))
    await retry
    assert (customer.spent, customer.count("pending")) == (130, 4)


class MidBlock(FaultProxy):
    """A node that is caught mining: once, it names an old block and gives the newest nonce for that."""

    def __init__(self, upstream, block):
        super().__init__(upstream)
        self.block, self.steps = block, [b"eth_blockNumber", b"eth_getTransactionCount"]

    def handle(self, request):
        if self.steps and self.steps[0] in request.body:
            if self.steps.pop(0) == b"eth_blockNumber":
                return Reply({"id": request.json()["id"], "jsonrpc": "2.0", "result": self.block})
            request.body = request.body.replace(f'"{self.block}"'.encode(), b'"latest"')
            request.headers.replace_header("Content-Length", str(len(request.body)))
        return super().handle(request)


async def test_a_nonce_that_is_newer_than_the_other_reads_is_not_used(network, customer, deepsquare):
    handle = await running(network, deepsquare)
    await deepsquare.top_up(handle, 30, "key")
    before_payment = hex(int(network.chain.rpc("eth_blockNumber"), 16) - 1)
    network.chain.rpc("anvil_impersonateAccount", customer.address)
    network.chain.credit.send("approve", network.chain.scheduler.address, 30 * CREDIT, by=customer.address)
    with MidBlock(network.chain.url, before_payment) as node:
        async with gridjobs.connect(f"deepsquare+{node.url}", **customer.settings) as cluster:
            await cluster.top_up(handle, 30, "key")
    assert (node.steps, customer.spent) == ([], 130)


async def test_refused_top_ups_send_nothing(network, customer, deepsquare):
    waiting, handle = await deepsquare.submit(parked()), await running(network, deepsquare)
    sent = customer.count()
    with pytest.raises(Rejected, match="is PENDING"):
        await deepsquare.top_up(waiting, 1)
    with pytest.raises(Rejected, match="has 9800 credits"):
        await deepsquare.top_up(handle, 9801)
    with pytest.raises(InvalidSpec, match="18 decimal places"):
        await deepsquare.top_up(handle, "1e-19")
    with pytest.raises(JobNotFound):
        await deepsquare.top_up("grid1:deepsquare:987654", 1)
    async with restarted(customer, max_credits=150) as capped:
        with pytest.raises(Rejected, match="max_credits of 150"):
            await capped.top_up(handle, "50.1")
    assert (customer.count("pending"), customer.spent) == (sent, 200)


async def upkeep(customer, handle, number, **options):
    async with restarted(customer, number) as cluster:
        return await cluster._client.session.backend.upkeep(handle.refs[0], {"credits": 100, **options})


async def test_automatic_top_ups_follow_the_time_left_and_stop_at_the_budget(network, customer, deepsquare):
    handle = await running(network, deepsquare, **TEN_A_MINUTE)
    started = datetime.fromtimestamp(customer.jobs[0].time.start, UTC)
    again = await upkeep(customer, handle, 1, budget=400, top_up_before="1m")
    assert customer.spent == 100
    assert abs((again - started).total_seconds() - 9 * 60) < 120
    # Three at once, and one more after a restart, each with no memory of the others.
    low = {"budget": 400, "top_up": 150, "top_up_before": "15m"}
    await asyncio.gather(*(upkeep(customer, handle, number, **low) for number in range(3)))
    assert await upkeep(customer, handle, 4, **low) > again
    assert customer.spent == 250
    for _ in range(2):
        assert await upkeep(customer, handle, 5, budget=333, top_up_before="5h") is None
        assert (customer.spent, customer.allowance) == (333, 0)


async def test_automatic_top_ups_buy_whole_minutes(network, customer, deepsquare):
    handle = await running(network, deepsquare, **TEN_A_MINUTE)
    await upkeep(customer, handle, 1, budget=1000, top_up=159, top_up_before="15m")
    assert customer.spent == 250


async def test_top_ups_end_when_the_budget_is_taken_out_of_a_waiting_task(network, customer, deepsquare):
    handle = await running(network, deepsquare, **TEN_A_MINUTE)
    assert await upkeep(customer, handle, 1) is None
    assert customer.spent == 100


def through_json(value):
    return type(value).from_dict(json.loads(json.dumps(value.to_dict())))


async def test_a_deferred_task_tops_up_from_its_stored_record(network, customer, monkeypatch):
    """Each step has a new `Run` and a new connection, and shares only JSON with the one before."""
    spec, store = parked({"budget": 400, "top_up": 200, "top_up_before": "15m"}, **TEN_A_MINUTE), JsonStore()
    settings = customer.settings | {"logger": None}

    async def step(news=None, try_id="1"):
        async with gridjobs.connect(customer.url, **settings) as cluster:
            return await Run(spec, {"site": client_of(cluster)}, store=store, turn=Turn(try_id=try_id)).advance(news)

    async def wait_for(wait):
        async with gridjobs.connect(customer.url, **settings) as cluster, asyncio.timeout(300):
            return through_json(await watch(through_json(wait), {"site": client_of(cluster)}, Reporter()))

    wait = await step()
    job_id = chain_id(wait.jobs[0].handle)
    network.provider.claim(job_id)
    network.provider.report(job_id, RUNNING)
    news = await wait_for(wait)
    assert customer.spent == 100

    # The worker dies between paying and saving that it has.
    store.die_at = store.saves + 1
    with pytest.raises(ProcessLookupError):
        await step(news)
    assert customer.spent == 300
    store.die_at = None
    wait = await step(news, try_id="2")
    assert customer.spent == 300
    started = datetime.fromtimestamp(customer.jobs[0].time.start, UTC)
    assert started + timedelta(minutes=10) < wait.until < started + timedelta(minutes=20)

    later = wait.until + timedelta(minutes=1)
    with monkeypatch.context() as clock:
        for module in ("run", "waiting"):
            clock.setattr(f"gridjobs.lifecycle.{module}.now", lambda: later)
        clock.setattr("gridjobs.backends.deepsquare.topups.time", SimpleNamespace(time=later.timestamp))
        wait = await step(await wait_for(wait), try_id="2")
    assert (customer.spent, customer.allowance, wait.until) == (400, 0, None)

    finish(network, customer, wait.jobs[0].handle, minutes=10)
    outcome = (await step(await wait_for(wait), try_id="2")).checked()
    assert (len(customer.jobs), customer.spent, outcome.jobs[0].cost) == (1, 100, 100)


async def test_no_automatic_top_up_for_a_job_being_cancelled_or_from_an_empty_account(network, caplog):
    customer = network.customer(150)
    async with restarted(customer, 0) as cluster:
        handle = await running(network, cluster, **TEN_A_MINUTE)
        assert await upkeep(customer, handle, 1, budget=400, top_up_before="15m")
        assert "cannot be topped up" in caplog.text
        await cluster.cancel(handle)
    assert await upkeep(customer, handle, 1, budget=150, top_up_before="15m") is None
    assert customer.spent == 100


async def test_a_run_is_topped_up_and_gets_back_what_it_did_not_use(customer, deepsquare, tmp_path):
    options = {"budget": 250, "top_up_before": "1h"}
    spec = job(f"until [ -e {tmp_path}/go ]; do sleep 0.05; done", options, **TEN_A_MINUTE)
    run = asyncio.create_task(gridjobs.arun(spec, on=deepsquare))
    await until(lambda: run.done() or customer.spent == 250)
    (tmp_path / "go").touch()
    outcome = await run
    assert customer.jobs[0].cost.maxCost == 250 * CREDIT
    assert customer.spent == outcome.jobs[0].cost < 100


async def test_a_budget_that_nobody_would_look_after_is_refused(customer, deepsquare):
    with pytest.raises(gridjobs.GridError, match="gridjobs.run"):
        await deepsquare.submit(job(options={"budget": 200}))
    assert customer.count("pending") == 0
