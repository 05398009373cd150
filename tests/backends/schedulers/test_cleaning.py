"""Where logs go on real Grid Engine and HTCondor, and their cleaning."""

import pytest

from tests.support.litter import leave_and_clean

pytestmark = pytest.mark.slow


async def test_only_the_litter_goes(cluster, lab, scratch):
    await leave_and_clean(cluster, scratch, lab.new_folder())
