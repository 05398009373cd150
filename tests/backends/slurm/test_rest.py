"""What only slurmrestd brings: versions, tokens, a network in between, and no files."""

import asyncio
import json
import uuid
from collections import Counter

import pytest

import gridjobs
from gridjobs import AuthError, InvalidSettings, JobSpec, JobState, Rejected, Unsupported
from tests.backends.slurm.routes import finish, lines, until
from tests.support.proxy import FaultProxy
from tests.support.standin import LoopbackServer, Reply

pytestmark = pytest.mark.slow
BOTH = ["24-rest-root", "22-rest-root"]


def through(proxy, route, **settings):
    return gridjobs.connect(proxy.url.replace("http", "slurm+http"), **{**route.settings, **settings})


def is_submit(request):
    return request.path.endswith("/job/submit")


async def test_every_version_that_the_lab_serves(routes):
    route = routes("24-rest-root")

    async def scenario(version):
        async with route.connect(api_version=version) as cluster:
            array, plain = await asyncio.gather(
                finish(cluster, command="exit $GRID_ARRAY_INDEX", array=3, max_parallel=2),
                finish(cluster, command="echo hi", time_limit="7m"),
            )
        assert [element.exit_code for element in array[0].elements.values()] == [0, 1, 2]
        assert ((await route.show(plain[0].handle.id))["TimeLimit"], plain[1]) == ("00:07:00", ["hi"])

    await asyncio.gather(*map(scenario, ("v0.0.40", 41, 42)))


async def test_a_lost_reply_gives_one_job(routes):
    async def scenario(_, route):
        name = uuid.uuid4().hex
        with FaultProxy(route.lab.rest_url) as proxy:
            proxy.fail("drop_reply", when=is_submit)
            async with through(proxy, route) as cluster:
                status, _ = await finish(cluster, command="true", name=name)
        assert (proxy.made, route.lab.jobs_named(name)) == (["drop_reply"], {status.handle.id: "COMPLETED"})

    await routes.each(scenario, BOTH)


async def test_random_faults_cause_no_duplicate_and_no_wrong_verdict(routes):
    async def scenario(_, route):
        name = uuid.uuid4().hex

        async def run(number):
            spec = JobSpec(command=f"echo {number} >>runs; exit {number % 2}", name=name)
            return await cluster.wait(await cluster.submit(spec, f"{name}{number}"))

        with FaultProxy(route.lab.rest_url, rate=0.12, seed=7, delay=0.05) as proxy:
            async with through(proxy, route, api_version=42) as cluster:
                statuses = await asyncio.gather(*map(run, range(20)))
        assert proxy.made
        assert Counter((route.workdir / "runs").read_text().split()) == {str(number): 1 for number in range(20)}
        words = {JobState.SUCCEEDED: "COMPLETED", JobState.FAILED: "FAILED"}
        assert {status.handle.id: words[status.state] for status in statuses} == route.lab.jobs_named(name)

    await routes.each(scenario, ["24-rest-root"])


async def test_one_lost_read_among_many_does_not_fail_the_answer(routes):
    route, held = routes("24-rest-root"), JobSpec(command="true", options={"slurm": {"hold": True}})
    async with route.connect() as direct:
        handles = await asyncio.gather(*(direct.submit(held) for _ in range(4)))
        with FaultProxy(route.lab.rest_url) as proxy:
            proxy.fail("drop_reply", 2, when=lambda request: "/job/" in request.path)
            async with through(proxy, route, retry_for=0) as cluster:
                statuses = await asyncio.gather(*map(cluster.status, handles))
        await asyncio.gather(*map(direct.cancel, handles))
    assert (proxy.made, {status.state for status in statuses}) == (["drop_reply"] * 2, {JobState.QUEUED})


async def test_an_expiring_token_is_read_again(routes, tmp_path, monkeypatch):
    monkeypatch.setattr("gridjobs.backends.slurm.rest.client.RETRY_SECONDS", 0.2)

    async def scenario(cluster, route):
        handle = await cluster.submit(JobSpec(command="true", options={"slurm": {"hold": True}}))
        file = tmp_path / uuid.uuid4().hex
        file.write_text(await route.run("scontrol", "token", "lifespan=1"))
        # Only the first is short, or a stall could outlast each new one too.
        lifespan = f"$(mkdir {file}.asked 2>/dev/null && echo 4 || echo 3600)"

        async def has_expired():
            try:
                await by_file.status(handle)
            except AuthError as error:
                return str(error)

        async with (
            route.connect(token=None, token_file=str(file)) as by_file,
            route.connect(
                token=None, token_command=f"echo Welcome; {route.lab.folder}/bin/scontrol token lifespan={lifespan}"
            ) as by_command,
        ):
            assert "expired" in await until(has_expired)
            first = await by_command._client.session.backend._scheduler._client._tokens.get()
            waiting = asyncio.create_task(by_command.wait(handle))
            file.write_bytes(f"\ufeffSLURM_JWT={route.lab.token}\r\n".encode())

            async def is_renewed():
                return first.expired and not await has_expired()

            await until(is_renewed)
            await by_file.release(handle)
            assert (await waiting).state is JobState.SUCCEEDED

    await routes.each(scenario, BOTH)


async def test_the_token_comes_from_the_environment_and_names_the_user(routes, monkeypatch):
    route = routes("22-rest-root")
    url = route.url.replace("root@", "")
    async with gridjobs.connect(url) as cluster:
        with pytest.raises(AuthError, match="needs a token"):
            await cluster.capacity()
    async with gridjobs.connect(url, token="nonsense") as cluster:
        with pytest.raises(AuthError, match="refused the token"):
            await cluster.capacity()
    monkeypatch.setenv("SLURM_JWT", route.lab.token)
    async with gridjobs.connect(url) as cluster:
        assert [pool.partition for pool in (await cluster.capacity()).pools if pool.default] == ["main"]


async def test_without_files_or_a_work_directory_a_job_runs_at_home(routes):
    async def scenario(with_files, route):
        async with gridjobs.connect(route.url, token=route.settings["token"], poll_interval=0.3) as cluster:
            # The lab's labuser has /tmp for a home.
            folder = route.workdir.relative_to("/tmp") / "made"
            status = await cluster.wait(await cluster.submit(JobSpec(command="pwd; exit 5", workdir=str(folder))))
            assert status.exit_code == 5
            assert (route.workdir / f"made/slurm-{status.handle.id}.out").read_text() == f"{route.workdir}/made\n"
            with pytest.raises(Unsupported, match="set files"):
                await lines(cluster, status.handle)
            with pytest.raises(Unsupported, match="SBATCH"):
                await cluster.submit(JobSpec(script_path="job.sh"))

    await routes.each(scenario, ["24-rest-labuser", "22-rest-labuser"])


async def test_a_job_that_the_server_understands_only_in_part_never_runs(routes):
    class Misspelling(FaultProxy):
        def handle(self, request):
            if is_submit(request):
                request.body = request.body.replace(b'"time_limit"', b'"time_limix"')
            return super().handle(request)

    async def scenario(_, route):
        name = uuid.uuid4().hex
        with Misspelling(route.lab.rest_url) as proxy:
            async with through(proxy, route) as cluster:
                with pytest.raises(Rejected, match="time_limix"):
                    await cluster.submit(JobSpec(command="true", name=name, time_limit="1m", partition="closed"))
        return list(route.lab.jobs_named(name).values())

    assert await routes.each(scenario, BOTH) == [["CANCELLED"], []]


async def test_another_kind_of_server_is_named_as_such():
    class Website(LoopbackServer):
        def handle(self, request):
            return Reply(json.dumps({"detail": "not found"}), 404)

    with Website() as site:
        async with gridjobs.connect(site.url.replace("http", "slurm+http"), token="t") as cluster:
            with pytest.raises(InvalidSettings, match="serves none"):
                await cluster.submit(JobSpec(command="true"))
