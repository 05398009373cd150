import pytest

from gridjobs.testing.conformance import BackendConformance, Target
from tests.support.origins import SaysItsOrigin


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    return Target(url=f"local://{folder}", settings={"workdir": str(folder), "poll_interval": 0.2})


class TestLocal(SaysItsOrigin, BackendConformance):
    pass
