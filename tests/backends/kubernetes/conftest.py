import pytest

import gridjobs


@pytest.fixture
def lab(kubernetes):
    return kubernetes


@pytest.fixture
def connect(lab):
    """Each `weight` gives a connection of its own, which knows as little as another process would."""
    return lambda **settings: gridjobs.connect(lab.url, **{**lab.settings, **settings})


@pytest.fixture
async def cluster(connect):
    async with connect() as cluster:
        yield cluster
