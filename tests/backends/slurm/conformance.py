"""The conformance suite for one route. test_conformance.py runs it, in a process for each."""

import json
import os

import pytest

from gridjobs.testing.conformance import BackendConformance, Target
from tests.support.origins import SaysItsOrigin


class TestSlurm(SaysItsOrigin, BackendConformance):
    @pytest.fixture
    def target(self):
        return Target(**json.loads(os.environ["SLURM_TEST_TARGET"]))
