import os
from dataclasses import replace

import pytest

from gridjobs.testing.conformance import BackendConformance, Target
from tests.support.origins import SaysItsOrigin
from tests.support.tes_standin import FUNNEL, STRICT, TesStandIn

pytestmark = pytest.mark.slow
NO_NODES = frozenset({"capacity"})


@pytest.mark.usefixtures("quick_settling")
class TestFunnelStandIn(SaysItsOrigin, BackendConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def target(cls):
        with TesStandIn(replace(FUNNEL, page_cap=3), token="good-token") as server:
            yield Target(url=server.url, settings=server.settings, bad_credentials={"token": "wrong-token"})


@pytest.mark.usefixtures("quick_settling")
class TestStrictStandIn(SaysItsOrigin, BackendConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def target(cls):
        with TesStandIn(STRICT, users={"me": "pässword"}) as server:
            settings = {**server.settings, "user": "me", "password": "pässword"}
            yield Target(
                url=server.url, settings=settings, bad_credentials={"password": "wrong-password"}, lacks=NO_NODES
            )


class TestRealServer(SaysItsOrigin, BackendConformance):
    __test__ = "GRIDJOBS_TEST_TES" in os.environ

    @pytest.fixture
    def target(self):
        secrets = {name: os.environ.get(f"GRIDJOBS_TEST_TES_{name.upper()}") for name in ("token", "password")}
        return Target(
            url=os.environ["GRIDJOBS_TEST_TES"],
            settings=secrets,
            spec={"image": "debian:12"},
            timeout=300,
            lacks=NO_NODES,
        )
