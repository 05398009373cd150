"""Status, cancel, panic, listings and providers, against the chain."""

import asyncio
from decimal import Decimal

import pytest

import gridjobs
from gridjobs import Cause, InvalidSpec, JobHandle, JobNotFound, JobState, Rejected
from gridjobs.backends.deepsquare import abi, node
from gridjobs.backends.deepsquare.backend import DeepSquareBackend
from gridjobs.backends.deepsquare.wallet import Call
from gridjobs.model.handle import JobRef
from tests.backends.deepsquare.helpers import chain_id, finish, job, parked, running
from tests.support.deepsquare_standin.provider import CREDIT, FAILED, FINISHED, OUT_OF_CREDITS, PANICKED, RUNNING
from tests.support.proxy import FaultProxy
from tests.support.standin import Reply

pytestmark = pytest.mark.slow
DOCUMENT = """\ufeff# as an editor on Windows saves it\r
resources: {tasks: 2, cpusPerTask: 1, memPerCpu: 512, gpus: 4}\r
env: [{key: COUNT, value: 7}]\r
steps:\r
  - run:\r
      command: echo "$SLURM_PROCID has $SLURM_GPUS_PER_TASK, $COUNT $WHO"\r
"""


async def test_steps_get_the_tasks_and_gpus_that_are_paid_for(deepsquare):
    async def lines(spec):
        handle = await deepsquare.submit(spec)
        return {line async for line in deepsquare.logs(handle, follow=True) if line[0].isdigit()}

    own, given = await asyncio.gather(
        lines(job('echo "$GRID_RANK has $SLURM_GPUS_PER_TASK"', tasks=3, gpus=1, image="debian:12")),
        lines(job(None, {"job": DOCUMENT}, env={"WHO": "me"})),
    )
    assert own == {"0 has 1", "1 has 1", "2 has 1"}
    assert given == {"0 has 2, 7 me", "1 has 2, 7 me"}


async def test_a_time_limit_ends_the_job(deepsquare):
    status = await deepsquare.wait(await deepsquare.submit(job("sleep 300", time_limit="1s")), 120)
    assert (status.state, status.cause) == (JobState.FAILED, Cause.TIME_LIMIT)


async def test_ends_are_told_apart_in_one_batch_that_a_bad_id_does_not_harm(network, customer, proxy):
    ends = {
        (FINISHED, 0): (JobState.SUCCEEDED, None, 0),
        (FINISHED, 3 << 8): (JobState.FAILED, Cause.EXIT_CODE, 3),
        (FINISHED, 9): (JobState.FAILED, Cause.SIGNAL, 137),
        (FINISHED, 253): (JobState.FAILED, Cause.OUT_OF_MEMORY, None),
        (FAILED, 0): (JobState.FAILED, Cause.UNKNOWN, None),
        (OUT_OF_CREDITS, 0): (JobState.FAILED, Cause.OUT_OF_CREDITS, None),
        (PANICKED, 0): (JobState.FAILED, Cause.UNKNOWN, None),
    }
    settings = customer.settings | {"logger": None}
    async with gridjobs.connect(f"deepsquare+{proxy.url}", **settings) as cluster:
        handles = await asyncio.gather(*(running(network, cluster) for _ in ends))
        for handle, (phase, wait_status) in zip(handles, ends, strict=True):
            network.provider.report(chain_id(handle), phase, 10, "as the provider says", wait_status)
        proxy.requests.clear()
        bad = ["grid1:deepsquare:987654", "grid1:deepsquare:nonsense"]
        answers = await asyncio.gather(*map(cluster.status, [*bad, *handles]), return_exceptions=True)
    assert len(proxy.requests) == 1
    assert [type(answer) for answer in answers[:2]] == [JobNotFound] * 2
    assert [(status.state, status.cause, status.exit_code) for status in answers[2:]] == list(ends.values())
    assert all("as the provider says" in status.reason and status.started_at for status in answers[2:])
    assert {status.cost for status in answers[2:]} == {Decimal("20.24")}
    assert customer.spent == len(ends) * Decimal("20.24")


async def test_a_status_that_goes_backwards_is_waited_out(network, customer, deepsquare):
    handle = await deepsquare.submit(parked())
    wait = asyncio.create_task(deepsquare.wait(handle, 120))
    network.provider.claim(chain_id(handle))
    assert network.provider.address in (await deepsquare.status(handle)).reason
    network.chain.scheduler.send("refuseJob", chain_id(handle), by=network.provider.address)
    status = await deepsquare.status(handle)
    assert (status.state, status.native["status"], status.native["provider"]) == (JobState.QUEUED, "PENDING", None)
    network.logger.write(customer.address, handle.id, b"---")
    network.provider.claim(chain_id(handle))
    network.provider.report(chain_id(handle), FAILED)
    status = await wait
    assert (status.cause, status.started_at, status.cost, customer.spent) == (Cause.NEVER_STARTED, None, 0, 0)
    assert "expires after an hour" in status.reason


async def test_a_cancel_waits_on_the_provider_and_the_job_may_still_finish(network, customer, deepsquare):
    handle = await running(network, deepsquare)
    await deepsquare.cancel(handle)
    sent = customer.count()
    await deepsquare.cancel(handle)
    status = await deepsquare.status(handle)
    assert (status.state, customer.count()) == (JobState.RUNNING, sent)
    assert "until provider" in status.reason
    finish(network, customer, handle)
    assert (await deepsquare.wait(handle)).state is JobState.SUCCEEDED


async def test_a_job_that_no_provider_takes_is_cancelled_and_refunded(customer, caplog):
    async with gridjobs.connect(customer.url, **customer.settings | {"logger": None}) as cluster:
        assert cluster._client.backend.queue_timeout == 3600
        with pytest.raises(gridjobs.JobFailed):
            await gridjobs.arun(parked(), on=cluster, queue_timeout="0.3s")
    assert "No provider seems" in caplog.text
    assert (len(customer.jobs), customer.spent) == (1, 0)


async def test_the_default_hour_spares_a_job_that_a_provider_has_claimed(network, customer, monkeypatch):
    monkeypatch.setattr(DeepSquareBackend, "queue_timeout", 3)
    async with gridjobs.connect(customer.url, **customer.settings | {"logger": None}) as cluster:
        handle = await cluster.submit(parked(), "claimed")
        network.provider.claim(chain_id(handle))
        with pytest.raises(gridjobs.JobFailed) as failure:
            await gridjobs.arun(parked(), on=cluster, key="claimed", timeout=8)
    assert "queue_timeout" not in str(failure.value)


async def test_a_job_that_its_provider_has_lost_is_a_node_failure(network, deepsquare):
    handle = await running(network, deepsquare)
    network.provider.report(chain_id(handle), PANICKED, 1, "provider lost the job")
    assert (await deepsquare.wait(handle)).cause is Cause.NODE_FAILURE


async def test_only_its_customer_cancels_a_job_and_only_an_operator_panics(network, customer, deepsquare):
    handle, other = await running(network, deepsquare), network.customer()
    async with gridjobs.connect(other.url, **other.settings | {"logger": None}) as stranger:
        with pytest.raises(Rejected, match=f"(?i)CustomerOnly: only the job's customer {customer.address}"):
            await stranger.cancel(handle)
        with pytest.raises(Rejected, match="only the network's operators"):
            await stranger.panic(handle, "bad node")
        network.chain.scheduler.send("addOperator", other.address)
        await stranger.panic(handle, "bad node")
        status = await stranger.status(handle)
    assert (status.state, customer.spent) == (JobState.FAILED, 0)
    assert status.reason.endswith("(PANICKED): bad node")


async def test_a_handle_from_another_deployment_touches_nothing(customer, deepsquare):
    handle = await deepsquare.submit(parked())
    foreign = JobHandle("deepsquare", (JobRef(handle.id, token="g1" + "a" * 14),))
    await deepsquare.cancel(foreign)
    with pytest.raises(JobNotFound):
        await deepsquare.status(foreign)
    assert customer.spent == 100


async def test_reverts_are_named(network, deepsquare):
    def request(tasks=1, credits=100, storage=0):
        return abi.REQUEST_NEW_JOB.encode((0, 1, 1, tasks, "x", storage, [], []), credits * CREDIT, bytes(32), False)

    handle = await deepsquare.submit(parked())
    await deepsquare.cancel(handle)
    for data, words in {
        request(credits=7): "InsufficientFunds: 7 credits are below the minimum of 100",
        request(tasks=0): "InvalidJobDefinition",
        request(storage=5): "gave no reason",
        request(): "ERC20: insufficient allowance",
        abi.CANCEL_JOB.encode(chain_id(handle)): r"JobHotStatusOnly: .*\(CANCELLED\)",
        abi.CANCEL_JOB.encode(bytes(32)): "InvalidJob: there is no such job",
        abi.TOP_UP_JOB.encode(chain_id(handle), 1): "RunningScheduledStatusOnly: the job is CANCELLED",
    }.items():
        call = Call(to=network.chain.scheduler.address, data=data)
        with pytest.raises(Rejected, match=words):
            await deepsquare._client.session.backend._wallet.transact(lambda _, call=call: asyncio.sleep(0, call))


async def test_jobs_are_listed_by_customer_and_attached_by_either_form_of_id(network, customer, deepsquare):
    first, second = await deepsquare.submit(parked(name="first")), await running(network, deepsquare, name="second")
    assert [status.name for status in await deepsquare.history()] == ["second", "first"]
    assert [status.handle.id for status in await deepsquare.jobs(state="queued")] == [first.id]
    async with gridjobs.connect(network.url, **network.settings) as other:
        assert await other.jobs() == []
        assert len(await other.jobs(user=customer.address.upper())) == 2
        assert (await other.attach(int(second.id, 16))).id == second.id
        with pytest.raises(InvalidSpec, match="not an address"):
            await other.jobs(user="me")
    assert customer.jobs[1].status == RUNNING


class Stingy(FaultProxy):
    """A node that takes batches of two, and searches the logs only five blocks at a time."""

    def handle(self, request):
        calls = request.json()
        if isinstance(calls, list) and len(calls) > 2:
            return Reply([{"id": calls[0]["id"], "error": {"code": -32600, "message": "batch too large"}}])
        if isinstance(calls, list) and calls[0]["method"] == "eth_getLogs":
            wanted = calls[0]["params"][0]
            if int(wanted["toBlock"], 16) - int(wanted["fromBlock"], 16) >= 5:
                return Reply([{"id": calls[0]["id"], "error": {"code": -32000, "message": "too many blocks"}}])
        return super().handle(request)


async def test_providers_give_capacity_and_estimates(network, customer, monkeypatch):
    monkeypatch.setattr(node, "_LOG_WINDOW", 5)
    manager, (cheap, banned, unapproved) = network.chain.providers, network.chain.others[1:4]
    for address in (cheap, banned, unapproved):
        manager.send("register", (1, [0], [8], [8192]), (0, CREDIT // 2, 0), [("arch", "arm64")], by=address)
    for call in (("approve", cheap), ("approve", banned), ("ban", banned)):
        manager.send(*call)
    with Stingy(network.chain.url) as stingy:
        async with gridjobs.connect(f"deepsquare+{stingy.url}", **customer.settings) as cluster:
            big, small = (await cluster.capacity()).pools
            both = await cluster.estimate(job(cpus=2, time_limit="90m"))
            with_gpu = await cluster.estimate(job(gpus=1, options={"affinity": "compute.gflops >= 99"}))
            assert await cluster.estimate(job(options={"uses": {"arch": "riscv"}})) == []
    assert (big.nodes, big.cpus, big.gpus, big.node_memory, big.price_per_gpu_hour) == (2, 48, 8, 64 * 2**30, 300)
    assert (small.partition, small.gpus, small.free_cpus) == (cheap, 0, None)
    assert [(item.provider, item.price_per_minute, item.minutes, item.cost) for item in both] == [
        (cheap, 1, 100, 90),
        (network.provider.address, Decimal("4.048"), 24, Decimal("364.32")),
    ]
    assert [(item.price_per_minute, item.cost) for item in with_gpu] == [(Decimal("7.024"), None)]
