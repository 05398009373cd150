import secrets

import pytest

from gridjobs.testing.conformance import BackendConformance, Target
from tests.support.origins import SaysItsOrigin

pytestmark = pytest.mark.slow


class TestDeepSquare(SaysItsOrigin, BackendConformance):
    @pytest.fixture
    def target(self, customer):
        return Target(
            url=customer.url,
            settings=customer.settings,
            spec={"options": {"deepsquare": {"credits": 100}}},
            bad_credentials={"private_key": secrets.token_hex(32)},
        )
