import pytest

from gridjobs.testing.conformance import BackendConformance, Target
from tests.support.origins import SaysItsOrigin

pytestmark = pytest.mark.slow


class TestHostedPlatforms(SaysItsOrigin, BackendConformance):
    @pytest.fixture
    def target(self, site):
        return Target(
            url=site.url,
            settings=site.settings,
            spec=site.spec,
            bad_credentials=site.bad_credentials,
            shell=site.program,
        )
