"""Where logs go on real Slurm, and their cleaning."""

import asyncio
import os
import re
import shutil
from datetime import timedelta

import pytest

from gridjobs import GridError, JobSpec
from gridjobs.cleaning import sweep
from gridjobs.client.targets import client_of
from gridjobs.launch import seal
from tests.backends.slurm.routes import until
from tests.support.ageing import age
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


async def test_a_log_that_no_job_has_listed_is_known_by_the_history(routes, monkeypatch):
    async def scenario(cluster, route):
        spec, key = JobSpec(command="echo 7 >$GRID_RESULT"), str(route.workdir)
        ours, rewritten = await cluster.submit(spec, key), await cluster.submit(spec)
        by_hand = (await route.run("sbatch", "--parsable", "--wait", f"--chdir={route.workdir}", "--wrap=true")).strip()
        assert [(await cluster.wait(handle)).result for handle in (ours, rewritten)] == [7, 7]
        # As the first release left it.
        shutil.rmtree(route.workdir / ".gridjobs")
        age(route.workdir / f"slurm-{rewritten.id}.out")
        await asyncio.sleep(2)

        async def plan():
            found = await sweep.plan(client_of(cluster).session, timedelta(seconds=1))
            return found.sizes and found

        await sweep.carry_out(await until(plan, 1))
        assert {path.name for path in route.workdir.iterdir()} == {f"slurm-{n}.out" for n in (rewritten.id, by_hand)}
        monkeypatch.setattr(seal, "KEPT_DAYS", 0)
        async with route.connect(weight=2, lost_after=0) as later:
            again = await later.wait(await later.submit(spec, key))
        assert (again.handle.id, again.result, "any result is missing" in again.warning) == (ours.id, None, True)

    await routes.each(scenario, ["24-commands-root"])


async def test_the_clusters_that_jobs_have_named_are_listed_too(routes):
    async def scenario(cluster, route):
        name = re.search(r"ClusterName += (\S+)", await route.run("scontrol", "show", "config"))[1]
        handle = await cluster.submit(JobSpec(command="true", options={"slurm": {"hold": True, "clusters": name}}))
        session = client_of(cluster).session
        assert await session.backend.other_clusters() == [name]
        assert handle.id in [job.handle.id for job in await cluster.jobs(cluster=name)]
        await cluster.cancel(handle)
        (route.workdir / ".gridjobs/named-clusters1/gone").mkdir()
        with pytest.raises(GridError, match="cluster gone is gone"):
            await sweep.plan(session, timedelta(days=1))

    await routes.each(scenario, ["24-commands-root"], retry_for=0)
