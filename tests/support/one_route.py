"""The conformance suite for one route. conformance.py runs it, in a process for each."""

import json
import os

import pytest

from gridjobs.testing.conformance import BackendConformance, Target
from tests.support.origins import SaysItsOrigin


class TestRoute(SaysItsOrigin, BackendConformance):
    @pytest.fixture
    def target(self):
        given = json.loads(os.environ["GRIDJOBS_TEST_TARGET"])
        return Target(**given | {"lacks": frozenset(given.get("lacks", ()))})
