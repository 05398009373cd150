"""Killed workers and outages, each soak on a lab of its own."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.soak.lab_sites import SCHEDULERS
from tests.soak.torment import KILLS, soak

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2000)]


def test_the_promises_hold_under_faults(tmp_path):
    with ThreadPoolExecutor() as pool:
        for name, found in zip(SCHEDULERS, pool.map(soak, SCHEDULERS.values(), [tmp_path] * 2), strict=True):
            assert (found.duplicates, found.orphans, found.wrong_verdicts) == ([], [], []), name
            assert (+found.faults).keys() >= KILLS
