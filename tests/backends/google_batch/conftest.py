import pytest

import gridjobs
from tests.support.google_batch_standin import BatchStandIn


@pytest.fixture
def server():
    with BatchStandIn() as server:
        yield server


@pytest.fixture
def connect(server):
    return lambda **settings: gridjobs.connect(server.url, **{**server.settings, **settings})


@pytest.fixture
async def cluster(connect):
    async with connect() as cluster:
        yield cluster
