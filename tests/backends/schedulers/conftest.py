import pytest

import gridjobs


@pytest.fixture(params=["gridengine", "htcondor"])
def lab(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def scratch(lab):
    return lab.new_folder()


@pytest.fixture
def connect(lab, scratch):
    """Each `weight` gives a connection of its own, which knows as little as another process would."""
    return lambda **settings: gridjobs.connect(lab.url, **{**lab.settings, "scratch": str(scratch), **settings})


@pytest.fixture
async def cluster(connect):
    async with connect() as cluster:
        yield cluster
