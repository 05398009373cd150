import os

import pytest

from gridjobs.testing.conformance import BackendConformance, Target
from tests.support.google_batch_standin import BatchStandIn
from tests.support.origins import SaysItsOrigin

pytestmark = pytest.mark.slow


class TestStandIn(SaysItsOrigin, BackendConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def target(cls):
        with BatchStandIn(page_cap=3, log_page_cap=2, empty_log_pages=True, same_log_time=True) as server:
            yield Target(url=server.url, settings=server.settings, unknown_id="no-such-job")


@pytest.mark.timeout(3600)
class TestRealProject(SaysItsOrigin, BackendConformance):
    """Starts some thirty small jobs, which cost money, under Google's default credentials."""

    __test__ = "GRIDJOBS_TEST_GOOGLE_BATCH" in os.environ

    @pytest.fixture
    def target(self):
        url = os.environ["GRIDJOBS_TEST_GOOGLE_BATCH"]
        return Target(url=url, spec={"time_limit": "15m"}, unknown_id="no-such-job", timeout=900)
