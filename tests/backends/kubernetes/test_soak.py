"""Killed workers and outages, on a real Kubernetes."""

import functools

import pytest

from tests.soak import lab_sites
from tests.soak.torment import KILLS, soak

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2000)]


def test_the_promises_hold_under_faults(lab, tmp_path):
    found = soak(functools.partial(lab_sites.kubernetes, lab), tmp_path)
    assert (found.duplicates, found.orphans, found.wrong_verdicts) == ([], [], [])
    assert (+found.faults).keys() >= KILLS
