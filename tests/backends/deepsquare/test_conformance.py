import secrets

import pytest

from gridjobs.testing.conformance import BackendConformance, Target

pytestmark = pytest.mark.slow


class TestDeepSquare(BackendConformance):
    @pytest.fixture
    def target(self, customer):
        return Target(
            url=customer.url,
            settings=customer.settings,
            spec={"options": {"deepsquare": {"credits": 100}}},
            bad_credentials={"private_key": secrets.token_hex(32)},
        )
