"""Where logs go on real Slurm, and their cleaning."""

import os

import pytest

from tests.support.litter import leave_and_clean
from tests.support.sshd import USERS

pytestmark = pytest.mark.slow


async def test_only_the_litter_goes(routes):
    async def scenario(_, route):
        scratch, shared = route.workdir / "scratch", route.workdir / "shared folder"
        shared.mkdir()
        os.chown(shared, USERS[route.user], USERS[route.user])
        async with route.connect(scratch=str(scratch)) as cluster:
            # The site takes no such index, so Slurm's own counts from 0.
            await leave_and_clean(cluster, scratch, shared, array=(3, 70_000) if route.is_rest else (3, 7))

    await routes.each(scenario, ["24-rest-root", "24-ssh-labuser", "24-commands-root"])
