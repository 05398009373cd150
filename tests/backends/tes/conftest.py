import pytest

import gridjobs
from gridjobs.backends.tes.backend import TesBackend
from tests.support.tes_standin import TesStandIn


@pytest.fixture
def quick_settling(monkeypatch):
    """The stand-in lists a task as soon as it has taken it."""
    monkeypatch.setattr(TesBackend, "settle_time", 0.2)


@pytest.fixture
def server(quick_settling):
    with TesStandIn() as server:
        yield server


@pytest.fixture
def connect(server):
    return lambda url=server.url, **settings: gridjobs.connect(url, **{**server.settings, **settings})


@pytest.fixture
async def cluster(connect):
    async with connect() as cluster:
        yield cluster
