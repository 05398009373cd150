import pytest

import gridjobs
from tests.support.deepsquare_standin import DeepSquareStandIn
from tests.support.proxy import FaultProxy


@pytest.fixture(scope="module")
def network():
    with DeepSquareStandIn() as network:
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
