import pytest

import gridjobs
from gridjobs.backends.deepsquare.logs import Logs
from tests.support.deepsquare_standin import DeepSquareStandIn
from tests.support.proxy import FaultProxy
from tests.support.waiting import TIMEOUT


def patient_with(logger):
    """Return a `Logs._open` for which the stand-in's delay in sending the lines that it has is no silence."""
    open_stream = Logs._open

    async def patient(self, job_id):
        stream = await open_stream(self, job_id)
        record, name = stream.record, (self._wallet.address, job_id)
        stream.record = lambda silence: record(TIMEOUT if stream.count < len(logger._logs.get(name, ())) else silence)
        return stream

    return patient


@pytest.fixture(scope="module")
def network():
    with DeepSquareStandIn() as network, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Logs, "_open", patient_with(network.logger))
        yield network


@pytest.fixture
def customer(network):
    return network.customer()


@pytest.fixture
async def deepsquare(customer):
    async with gridjobs.connect(customer.url, **customer.settings) as cluster:
        yield cluster


@pytest.fixture
def proxy(network):
    with FaultProxy(network.chain.url) as proxy:
        yield proxy


@pytest.fixture
async def proxied(customer, proxy):
    async with gridjobs.connect(f"deepsquare+{proxy.url}", **customer.settings) as cluster:
        yield cluster
