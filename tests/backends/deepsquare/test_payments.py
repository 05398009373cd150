"""Whatever goes wrong, the account's balance shows one payment."""

import asyncio
import json
import logging
from decimal import Decimal
from unittest.mock import AsyncMock

import pytest

import gridjobs
from gridjobs import AuthError, InvalidSettings, InvalidSpec, JobState, Rejected, Unavailable
from gridjobs.backends.deepsquare import abi
from gridjobs.client import submitter
from tests.backends.deepsquare.helpers import job, no_blocks, parked, sends, submitters, until
from tests.support.deepsquare_standin.chain import FEES, ChainError
from tests.support.deepsquare_standin.provider import CANCELLED, CREDIT, PENDING
from tests.support.proxy import FaultProxy
from tests.support.standin import Reply

pytestmark = pytest.mark.slow


async def test_the_chain_gets_what_was_asked_for_and_no_more_is_approved(network, customer, deepsquare):
    options = {"credits": "100.000000000000000001", "affinity": ["gpu == nvidia", "compute.gflops>5", "cpu in zen"]}
    handle = await deepsquare.submit(parked(options, name="Entraîner le modèle", tasks=2, cpus=4, memory="6G", gpus=2))
    (record,) = customer.jobs
    assert handle.id == f"0x{record.jobId.hex()}"
    assert record.definition[:4] == (4, 1536, 4, 2)
    assert record.definition.labels == (("moved", "by hand"),)
    assert record.definition.affinity == (
        (("gpu", "nvidia"), b"=="),
        (("compute.gflops", "5"), b">\0"),
        (("cpu", "zen"), b"in"),
    )
    assert record.cost == (100 * CREDIT + 1, 0, 0, False)
    assert (customer.spent, customer.allowance) == (Decimal("100.000000000000000001"), 0)
    stored = network.sbatch.documents[record.definition.batchLocationHash]
    assert stored["resources"] == {"tasks": 2, "cpusPerTask": 4, "memPerCpu": 1536, "gpus": 4}
    assert (await deepsquare.status(handle)).name == "Entraîner le modèle"


async def test_spending_is_delegated_when_asked_for(customer, deepsquare, caplog):
    await deepsquare.submit(parked({"delegate": True}))
    assert customer.jobs[0].cost.delegate
    assert "no allowance left" in caplog.text


async def test_what_cannot_be_paid_for_sends_nothing(network, customer, deepsquare):
    stored = len(network.sbatch.documents)
    with pytest.raises(Rejected, match="at least 100 credits, not 99.5"):
        await deepsquare.submit(job(options={"credits": 99.5}))
    with pytest.raises(Rejected, match="has 10000 credits, and 10001 are needed"):
        await deepsquare.submit(job(options={"credits": 10_001}))
    with pytest.raises(Rejected, match="buy no minute"):
        await deepsquare.submit(job(tasks=8, cpus=4, memory="8G", gpus=1))
    with pytest.raises(Rejected, match="image not found"):
        await deepsquare.submit(job(image="missing"))
    for run, words in (({}, "run.command: must be defined"), ({"command": "x", "shell": "fish"}, "oneof")):
        with pytest.raises(InvalidSpec, match=words):
            await deepsquare.submit(job(None, {"job": {"steps": [{"run": run}]}}))
    network.chain.scheduler.send("setEnableRequestNewJob", False)
    try:
        with pytest.raises(Rejected, match="takes no new jobs"):
            await deepsquare.submit(job())
    finally:
        network.chain.scheduler.send("setEnableRequestNewJob", True)
    assert len(network.sbatch.documents) == stored
    network.chain.rpc("anvil_setBalance", customer.address, "0x1")
    with pytest.raises(Rejected, match="to pay for gas") as error:
        await deepsquare.submit(job())
    assert not error.value.maybe_done
    assert (customer.count("pending"), customer.spent) == (0, 0)


async def test_wrong_settings_are_named(network, customer):
    for settings, kind, words in (
        ({"chain_id": 1}, InvalidSettings, "on chain 179188"),
        ({"contract": "0x" + "1" * 40}, InvalidSettings, "check `contract`"),
        ({"contract": network.chain.credit.address}, InvalidSettings, "not a MetaScheduler"),
        ({"sbatch_url": f"{network.sbatch.url}/elsewhere"}, InvalidSettings, "sbatch_url"),
        ({"private_key": "7" * 64}, AuthError, "check private_key"),
    ):
        async with gridjobs.connect(customer.url, **customer.settings | settings) as cluster:
            with pytest.raises(kind, match=words):
                await cluster.submit(job())
    assert customer.count("pending") == 0


async def test_submits_that_together_pass_the_balance_get_what_there_is(network):
    customer = network.customer(250)
    async with gridjobs.connect(customer.url, **customer.settings) as cluster:
        ends = await asyncio.gather(*(cluster.submit(parked()) for _ in range(4)), return_exceptions=True)
    assert sorted(type(end).__name__ for end in ends) == ["JobHandle", "JobHandle", "Rejected", "Rejected"]
    assert (customer.spent, customer.allowance) == (200, 0)


async def test_twenty_submits_from_one_process_share_blocks(network, customer, deepsquare):
    with no_blocks(network):
        submits = asyncio.gather(*(deepsquare.submit(parked(), f"key {n}") for n in range(20)))
        while not submits.done():
            await asyncio.wait([submits], timeout=0.5)
            network.chain.rpc("evm_mine")
    assert len({handle.id for handle in await submits}) == len(customer.jobs) == 20
    assert (customer.spent, customer.allowance) == (2000, 0)
    assert customer.count() < 40, "jobs share approvals"


def test_several_processes_with_one_account_and_overlapping_keys(customer):
    keys = [[f"key {n % 20}" for n in range(start, start + 8)] for start in (0, 7, 14)]
    with submitters(customer, parked(), *keys) as processes:
        answers = [json.loads(process.stdout.readline()) for process in processes]
    assert len({pair for answer in answers for pair in answer.items()}) == len(customer.jobs) == 20
    assert (customer.spent, customer.allowance) == (2000, 0)


@pytest.mark.parametrize(
    ("fault", "times", "function"),
    [("drop_reply", 1, abi.APPROVE), ("502_after", 1, None), ("drop_reply", 4, None), ("drop_request", 4, None)],
)
async def test_a_lost_request_or_reply_pays_once(customer, proxy, proxied, fault, times, function):
    proxy.fail(fault, times, sends(function or abi.REQUEST_NEW_JOB))
    handle = await proxied.submit(parked())
    assert len(proxy.made) == times
    assert [f"0x{record.jobId.hex()}" for record in customer.jobs] == [handle.id]
    assert (customer.spent, customer.allowance) == (100, 0)


async def _mine_approval(network, customer):
    """With blocks off, return once the approval is mined and the job's own transaction is waiting."""
    await until(lambda: customer.count("pending") == 1)
    network.chain.rpc("evm_mine")
    await until(lambda: customer.count("pending") == 2)


async def test_a_block_slower_than_the_time_out_pays_once(network, customer, caplog):
    async with gridjobs.connect(customer.url, **customer.settings, mining_timeout=0.3) as cluster:
        with no_blocks(network):
            submit = asyncio.create_task(cluster.submit(parked()))
            await _mine_approval(network, customer)
            await until(lambda: caplog.text.count("nonce 1 of account") >= 2)
        await submit
    assert (len(customer.jobs), customer.spent, customer.count()) == (1, 100, 2)


async def test_a_crash_after_signing_pays_once(network, customer, deepsquare):
    with no_blocks(network):
        with submitters(customer, parked(), ["key"]):
            await _mine_approval(network, customer)
        async with gridjobs.connect(customer.url, **customer.settings, mining_timeout=0.1, retry_for=0) as impatient:
            with pytest.raises(Unavailable, match="nonce 1 .* is not mined"):
                await impatient.submit(parked(), "key")
        submit = asyncio.create_task(deepsquare.submit(parked(), "key"))
    assert [(await submit).id] == [f"0x{record.jobId.hex()}" for record in customer.jobs]
    assert (customer.spent, customer.count()) == (100, 2)


class Withholding(FaultProxy):
    """Keeps back the transactions that create a job, as a slow network would."""

    def __init__(self, upstream):
        super().__init__(upstream)
        self.held = []

    def handle(self, request):
        if not sends(abi.REQUEST_NEW_JOB)(request):
            return super().handle(request)
        self.held.append(request.json()["params"][0])
        return Reply("later", 503, {"Retry-After": "1"})


async def test_a_transaction_that_arrives_after_its_retry_is_void(network, customer, deepsquare):
    with Withholding(network.chain.url) as slow:
        async with gridjobs.connect(f"deepsquare+{slow.url}", **customer.settings, retry_for=0) as cluster:
            with pytest.raises(Unavailable) as error:
                await cluster.submit(parked(), "key")
    assert error.value.maybe_done
    await deepsquare.submit(parked(), "key")
    with pytest.raises(ChainError, match="nonce too low"):
        network.chain.rpc("eth_sendRawTransaction", slow.held[0])
    assert (len(customer.jobs), customer.spent) == (1, 100)


@pytest.mark.parametrize("trouble", ["dropped", "underpriced"])
async def test_a_transaction_that_would_never_be_mined_is_sent_again(network, customer, trouble):
    def waiting():
        return list(network.chain.rpc("txpool_content")["pending"].get(customer.address, {}).values())

    async with gridjobs.connect(customer.url, **customer.settings, mining_timeout=1) as cluster:
        with no_blocks(network):
            submit = asyncio.create_task(cluster.submit(parked()))
            await _mine_approval(network, customer)
            (first,) = await until(waiting)
            if trouble == "dropped":
                network.chain.rpc("anvil_dropTransaction", first["hash"])
                await until(waiting)
            else:
                network.chain.rpc("anvil_setNextBlockBaseFeePerGas", hex(3 * int(first["gasPrice"], 16)))
                await until(lambda: any(item["hash"] != first["hash"] for item in waiting()))
        await submit
    assert (len(customer.jobs), customer.spent, customer.count()) == (1, 100, 2)


async def _lost_submit(network, customer, jobs=1):
    """Approve that many jobs, and lose the transaction for "key". Return its fields, without a nonce."""
    network.chain.rpc("anvil_impersonateAccount", customer.address)
    network.chain.credit.send("approve", network.chain.scheduler.address, jobs * 100 * CREDIT, by=customer.address)
    with Withholding(network.chain.url) as slow:
        async with gridjobs.connect(f"deepsquare+{slow.url}", **customer.settings, retry_for=0) as cluster:
            with pytest.raises(Unavailable):
                await cluster.submit(parked(), "key")
    call = slow.held[0][slow.held[0].index(abi.REQUEST_NEW_JOB.selector.hex()) :]
    return FEES | {"from": customer.address, "to": network.chain.scheduler.address, "data": f"0x{call}"}


@pytest.mark.parametrize("lost", [None, "reply", "cancel"])
async def test_a_twin_that_a_node_had_held_unseen_is_refunded(network, customer, proxy, proxied, lost):
    """The node loses the first of two transactions, whose sender dies. The second waits behind the gap."""
    network.chain.rpc("eth_sendTransaction", await _lost_submit(network, customer, jobs=2) | {"nonce": "0x2"})
    if lost == "reply":
        proxy.fail("drop_reply", 4, sends(abi.REQUEST_NEW_JOB))
    elif lost == "cancel":
        proxy.fail("drop_request", 4, sends(abi.CANCEL_JOB))
    handle = await proxied.submit(parked(), "key")
    assert len(proxy.made) == (4 if lost else 0)
    assert [record.status for record in customer.jobs] == [PENDING, CANCELLED]
    assert (handle.id, customer.spent) == (f"0x{customer.jobs[0].jobId.hex()}", 100)


async def test_a_twin_whose_retry_crashed_is_refunded_by_the_next(network, customer, deepsquare):
    lost = await _lost_submit(network, customer, jobs=2)
    network.chain.transact(lost)
    network.chain.transact(lost)
    handle = await deepsquare.submit(parked(), "key")
    assert [record.status for record in customer.jobs] == [PENDING, CANCELLED]
    assert (handle.id, customer.spent) == (f"0x{customer.jobs[0].jobId.hex()}", 100)


@pytest.mark.parametrize(
    ("balance", "command", "shows_late"), [(150, "true", False), (150, "true", True), (1000, "echo second try", False)]
)
async def test_a_job_that_lands_just_after_the_look_up_is_not_orphaned(
    network, monkeypatch, balance, command, shows_late
):
    """Neither the credits that it has taken nor a spec that has changed since may fail the task's retry."""
    customer = network.customer(balance)
    lost = await _lost_submit(network, customer)
    async with gridjobs.connect(customer.url, **customer.settings) as cluster:
        backend = cluster._client.session.backend
        submit = backend.submit

        async def overtaken(submission):
            monkeypatch.setattr(backend, "submit", submit)
            network.chain.transact(lost)
            with monkeypatch.context() as patch:
                if shows_late:
                    patch.setattr(backend._ledger, "_records", AsyncMock(return_value=[None]))
                return await submit(submission)

        monkeypatch.setattr(backend, "submit", overtaken)
        retry = submitter.Order(spec=parked().replace(command=command), key="key", any_spec=True)
        handle = await submitter.submit(cluster._client.session, retry)
    assert [f"0x{record.jobId.hex()}" for record in customer.jobs] == [handle.id]
    assert customer.spent == 100


async def test_twenty_jobs_over_a_bad_line(network, customer, caplog):
    caplog.set_level(logging.DEBUG)
    with (
        FaultProxy(network.chain.url, rate=0.2, seed=7, delay=0.1) as node,
        FaultProxy(network.sbatch.url, rate=0.1, seed=8, delay=0.1) as sbatch,
    ):
        settings = customer.settings | {"sbatch_url": sbatch.url}
        async with gridjobs.connect(f"deepsquare+{node.url}", **settings) as cluster:

            async def run(number):
                return await cluster.wait(await cluster.submit(job(f"exit {number % 2}"), f"key {number}"), 300)

            statuses = await asyncio.gather(*map(run, range(20)))
    assert len(node.made) > 10
    assert [status.state for status in statuses] == [JobState.SUCCEEDED, JobState.FAILED] * 10
    assert len(customer.jobs) == 20
    assert (customer.spent, customer.allowance) == (sum(status.cost for status in statuses), 0)
    shown = json.dumps([caplog.text, repr(cluster._client.settings), [status.to_dict() for status in statuses]])
    assert customer.key not in shown
    assert not [request for request in (*node.requests, *sbatch.requests) if customer.key.encode() in request.body]
