"""Waiting is prompt and nearly free. The regular poll is set to an hour where only marks should be at work."""

import asyncio
import uuid

import pytest

from gridjobs import Cause, JobSpec, JobState
from gridjobs.families.batch.commands import Runner
from tests.backends.slurm.routes import Route, lines, until
from tests.support.proxy import FaultProxy
from tests.support.sshd import sshd

pytestmark = pytest.mark.slow
GATE = "echo begun; until [ -e $SLURM_JOB_ID.go ]; do sleep 0.1; done"


async def test_marks_tell_of_the_start_and_of_every_kind_of_end(routes):
    async def run(cluster, route, ending, expected):
        handle = await cluster.submit(JobSpec(command=f"{GATE}; {ending}"))
        waiting = asyncio.create_task(cluster.wait(handle))
        async for line in cluster.logs(handle, follow=True):
            if line == "begun" and ending.startswith("sleep"):
                await route.run("scancel", *ending.split("#")[1].split(), handle.id)
            (route.workdir / f"{handle.id}.go").touch()
        status = await waiting
        assert (status.state, status.cause) == expected

    async def scenario(cluster, route):
        await asyncio.gather(
            run(cluster, route, "true", (JobState.SUCCEEDED, None)),
            run(cluster, route, "kill -9 $PPID", (JobState.FAILED, Cause.SIGNAL)),
            run(cluster, route, "sleep 300 #", (JobState.CANCELLED, None)),
        )
        array = await cluster.submit(JobSpec(command="true", array=2, max_parallel=1))
        assert (await cluster.wait(array)).state is JobState.SUCCEEDED

    await routes.each(scenario, ["24-rest-root", "24-openssh-root", "22-ssh-labuser"], poll_interval=3600)


async def test_our_own_cancel_of_a_queued_job_is_seen_without_a_mark(routes):
    async def scenario(cluster, route):
        handle = await cluster.submit(JobSpec(command="true", partition="closed"))
        waiting = asyncio.create_task(cluster.wait(handle))
        await cluster.wait(handle, until="queued")
        await cluster.cancel(handle)
        assert (await waiting).state is JobState.CANCELLED

    await routes.each(scenario, ["24-rest-root", "22-ssh-root"], poll_interval=3600)


async def test_a_job_from_elsewhere_is_polled_as_it_leaves_no_mark(routes, monkeypatch):
    monkeypatch.setattr("gridjobs.families.batch.backend._SLOW_POLL", 3600)
    monkeypatch.setattr("gridjobs.backends.slurm.commands.transport.CommandTransport.poll_interval", 0.5)
    monkeypatch.setattr("gridjobs.families.batch.early_polls._FOLLOW_UPS", ())

    async def scenario(cluster, route):
        job = await route.run("sbatch", "--parsable", "-D", route.workdir, "-a", "1-2", "--wrap", "sleep 1; echo hi")
        status = await cluster.wait(await cluster.attach(job))
        assert (status.state, await lines(cluster, status.handle)) == (JobState.SUCCEEDED, ["[1] hi", "[2] hi"])

    await routes.each(scenario, ["24-commands-root", "22-ssh-root"], poll_interval=None)


async def test_marks_that_cannot_be_written_do_not_slow_a_wait(routes, monkeypatch):
    """Another user owns the folder, so it holds marks but never ours."""
    monkeypatch.setattr("gridjobs.families.batch.backend._SLOW_POLL", 3600)
    monkeypatch.setattr("gridjobs.backends.slurm.commands.transport.CommandTransport.poll_interval", 0.5)

    async def scenario(cluster, route):
        (route.workdir / ".gridjobs/marks1").mkdir(parents=True)
        (route.workdir / ".gridjobs/marks1/1_.0.end").touch()
        handle = await cluster.submit(JobSpec(command=GATE))

        async def has_begun():
            return (route.workdir / f"slurm-{handle.id}.out").exists()

        await until(has_begun)
        waiting = asyncio.create_task(cluster.wait(handle))
        await cluster.wait(handle, until="running")
        (route.workdir / f"{handle.id}.go").touch()
        assert (await waiting).state is JobState.SUCCEEDED

    await routes.each(scenario, ["24-ssh-labuser"], poll_interval=None)


async def test_over_rest_calls_do_not_grow_with_the_jobs(routes):
    route, name = routes("24-rest-root"), uuid.uuid4().hex
    spec = JobSpec(command="true", name=name, partition="closed")
    with FaultProxy(route.lab.rest_url) as proxy:
        through = Route(route.lab, proxy.url.replace("http", "slurm+http"), route.settings, "root")
        async with through.connect(api_version=42, poll_interval=3600) as cluster:
            handles = await asyncio.gather(*(cluster.submit(spec, f"{name}-{n}") for n in range(100)))
            kinds = [request.method for request in proxy.requests if "/job/" not in request.path]
            assert (len(route.lab.jobs_named(name)), len(kinds) < 8) == (100, True)
            proxy.requests.clear()
            statuses = await asyncio.gather(*map(cluster.status, handles))
            assert {(status.state, status.name) for status in statuses} == {(JobState.QUEUED, name)}
            assert len(proxy.requests) <= 2
            proxy.requests.clear()
            await asyncio.gather(*map(cluster.cancel, handles))
            assert [request.method for request in proxy.requests].count("DELETE") == 1
            assert {status.state for status in await asyncio.gather(*map(cluster.wait, handles))} == {"cancelled"}


async def test_a_hundred_waits_over_ssh_share_one_connection_and_then_fall_silent(routes, monkeypatch):
    rest, commands = routes("24-rest-root"), []
    run = Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, argv, **more: commands.append(argv[0]) or run(self, argv, **more))
    async with rest.connect() as other:
        handles = await asyncio.gather(*(other.submit(JobSpec(command="true", partition="closed")) for _ in range(100)))
    with sshd(rest.lab) as server:
        async with Route(rest.lab, server.url(), server.settings, "root").connect(poll_interval=3600) as cluster:
            await asyncio.gather(*(cluster.wait(handle, until="queued") for handle in handles))
            assert commands == ["squeue"]
            await asyncio.gather(*map(cluster.cancel, handles))
            await asyncio.gather(*map(cluster.wait, handles))
            assert (commands.count("scancel"), server.connections) == (1, 1)
            before = len(commands), server.sessions
            await asyncio.sleep(1)
            assert (len(commands), server.sessions) == before


async def test_the_reason_for_a_wait_follows_changes_among_other_jobs(routes):
    async def scenario(cluster, route):
        handles = [await cluster.submit(JobSpec(command="true", partition="closed")) for _ in range(3)]
        await asyncio.gather(*map(cluster.status, handles))
        await route.run("scontrol", "hold", handles[1].id)

        async def is_held():
            return "JobHeldAdmin" in (await asyncio.gather(*map(cluster.status, handles)))[1].reason

        await until(is_held)
        await asyncio.gather(*map(cluster.cancel, handles))

    await routes.each(scenario, ["24-rest-root", "22-rest-root", "24-commands-root"], poll_interval=0.1)
