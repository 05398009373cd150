"""Sites that set limits, forget jobs at once, lose nodes and daemons, or keep no accounting.

These labs are this module's own, as the tests stop their daemons.
"""

import asyncio
import contextlib
import re
import shutil
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import gridjobs
from gridjobs import Cause, JobSpec, JobState, Rejected, Resubmit, Unavailable, Unsupported
from gridjobs.families.batch.keys import Keys
from tests.backends.slurm.routes import Routes, finish, lines, until
from tests.support.slurm import slurm_lab

pytestmark = pytest.mark.slow
RELEASES = {"24": "trixie", "22": "bookworm"}
BOTH_WAYS = ["24-rest-root", "24-commands-root", "22-rest-root", "22-commands-root"]
ONE_EACH = ["24-rest-root", "22-commands-root"]
CONF = "MaxArraySize=10\nAccountingStorageEnforce=limits\nMessageTimeout=5\nKillWait=1"


@pytest.fixture(scope="module")
def sites():
    def start(release):
        lab = stacks[release].enter_context(
            slurm_lab(RELEASES[release], SLURM_LAB_NODES="2", SLURM_LAB_MIN_JOB_AGE="2", SLURM_LAB_CONF=CONF)
        )
        lab.run("sacctmgr", "-i", "add", "account", "lab")
        lab.run("sacctmgr", "-i", "add", "user", "labuser", "account=lab", "MaxSubmitJobs=10")
        lab.run("sacctmgr", "-i", "modify", "qos", "normal", "set", "flags=DenyOnLimit", "MaxWall=60")
        return lab

    stacks = {release: contextlib.ExitStack() for release in RELEASES}
    with ThreadPoolExecutor() as pool:
        try:
            with Routes(dict(zip(RELEASES, list(pool.map(start, RELEASES)), strict=True)).get) as routes:
                yield routes
        finally:
            list(pool.map(contextlib.ExitStack.close, stacks.values()))


@pytest.fixture(scope="module")
def overdue(routes):
    """Jobs that are past their limit. Slurm looks only every half minute, so they wait while other tests run."""

    async def scenario(cluster, route):
        handle = await cluster.submit(JobSpec(command="sleep 600", time_limit="5m"))
        await cluster.wait(handle, until="running")
        # Slurm refuses an end that has passed by the time it hears of it.
        await route.run("scontrol", "update", f"job={handle.id}", "EndTime=now+30")
        return route, handle

    return asyncio.run(routes.each(scenario, BOTH_WAYS))


async def purged(route, *handles):
    async def gone():
        return not {handle.id for handle in handles} & set((await route.run("squeue", "-h", "-tall", "-o%F")).split())

    async def accounted():
        rows = await route.run("sacct", "-nPX", f"-j{','.join(h.id for h in handles)}", "-ojobid,jobname,end")
        has_all = all(re.search(rf"(?m)^{handle.id}[_|]", rows) for handle in handles)
        return has_all and not re.search(r"\|(allocation|Unknown)", rows)

    await until(gone, every=1)
    await until(accounted)


@pytest.mark.usefixtures("overdue")
async def test_ranks_on_two_nodes_meet(sites):
    program = """
import os, socket, time
rank, address = int(os.environ["GRID_RANK"]), (os.environ["GRID_HEAD_ADDR"], int(os.environ["GRID_HEAD_PORT"]))
me = f"{rank}:{os.environ['GRID_NODE_RANK']}/{os.environ['GRID_NODES']}"
if rank == 0:
    server = socket.create_server(address)
    print(*sorted([me, *(server.accept()[0].recv(99).decode() for _ in range(3))]))
while rank:
    try:
        rank = socket.create_connection(address).sendall(me.encode())
    except ConnectionRefusedError:
        time.sleep(0.1)
"""

    async def scenario(cluster, route):
        options = {"slurm": {"ntasks_per_node": 2}}
        status, output = await finish(cluster, command=["python3", "-c", program], tasks=4, nodes=2, options=options)
        assert (status.nodes, output) == (("lab1", "lab2"), ["0:0/2 1:0/2 2:1/2 3:1/2"])

    await sites.each(scenario, BOTH_WAYS)


async def test_an_array_above_the_sites_size_is_split_and_keeps_its_indices(sites):
    script = '#!/bin/sh\n#SBATCH -a 0-24 -o part-%2a.log\necho "$GRID_ARRAY_INDEX $SLURM_ARRAY_TASK_ID"'

    async def scenario(cluster, route):
        status, output = await finish(cluster, script=script)
        assert (status.state, len(status.handle.ids)) == (JobState.SUCCEEDED, 3)
        assert output == [f"[{index}] {index} {index}" for index in range(25)]
        assert (route.workdir / "part-24.log").read_text() == "24 24\n"
        assert not route.lab.jobs_named("gridjobs-probe")

    await sites.each(scenario, ["24-commands-root", "22-rest-root"])


async def test_only_the_failed_elements_run_again(sites):
    command = "echo $GRID_ARRAY_INDEX >>ran.$GRID_ATTEMPT; case $GRID_ATTEMPT$GRID_ARRAY_INDEX in 113|117) exit 9; esac"

    async def scenario(cluster, route):
        spec = JobSpec(command=command, array="10-19")
        outcome = await gridjobs.arun(spec, on=cluster, resubmit=Resubmit(exit_codes=[9], delay=0))
        assert outcome.state is JobState.SUCCEEDED
        assert sorted((route.workdir / "ran.2").read_text().split()) == ["13", "17"]

    await sites.each(scenario, ONE_EACH)


async def test_jobs_above_the_submit_limit_wait_for_room_and_impossible_ones_fail_at_once(sites, caplog):
    async def scenario(cluster, route):
        spec = JobSpec(command="until [ -e go ]; do sleep 0.5; done", time_limit="5m")
        with pytest.raises(Rejected, match="limit"):
            await cluster.submit(spec.replace(time_limit="2h"))
        first = await cluster.submit(spec.replace(array=9))
        with pytest.raises(Rejected, match="limit"):
            await cluster.submit(spec.replace(time_limit="2h"))
        submits = [asyncio.create_task(cluster.submit(spec)) for _ in range(5)]
        await asyncio.wait(submits, return_when=asyncio.FIRST_COMPLETED)

        async def others_wait():
            return sum("Waiting for room" in message for message in caplog.messages) == 8

        await until(others_wait)
        assert sum(task.done() for task in submits) == 1
        await everyone.wait()
        (route.workdir / "go").touch()
        handles = [first, *await asyncio.gather(*submits)]
        assert {status.state for status in await asyncio.gather(*map(cluster.wait, handles))} == {JobState.SUCCEEDED}
        await route.run("sacctmgr", "-i", "modify", "user", "labuser", "set", "MaxSubmitJobs=3")

        async def controller_has_it():
            return "MaxSubmitJobs=3(" in await route.run("scontrol", "show", "assoc_mgr", "flags=assoc")

        await until(controller_has_it)
        async with route.connect(weight=2) as fresh:
            with pytest.raises(Rejected, match="alone is above"):
                await fresh.submit(spec.replace(array=4))

    everyone = asyncio.Barrier(2)
    await sites.each(scenario, ["24-rest-labuser", "22-ssh-labuser"])


async def test_a_requeued_job_is_waited_for_under_its_id(sites):
    """Slurm requeues a preempted job by itself, and the second run writes its output anew."""
    command = 'echo "run ${SLURM_RESTART_COUNT:-0}"; [ -n "$SLURM_RESTART_COUNT" ] || sleep 300'

    async def scenario(cluster, route):
        name, whole = uuid.uuid4().hex, {"slurm": {"exclusive": True, "nodelist": "lab2"}}
        handle = await cluster.submit(JobSpec(command=command, name=name, partition="low", options=whole))
        waiting, seen = asyncio.create_task(cluster.wait(handle)), []
        async for line in cluster.logs(handle, follow=True):
            seen += [line] if line.startswith("run") else []
            if line == "run 0":
                await finish(cluster, command="true", partition="high", options=whole)
                assert "requeued" in (await cluster.wait(handle, until="queued")).reason
                assert list(route.lab.jobs_named(name)) == [handle.id]
                # Slurm would hold it back for two minutes, until the first run's credential has expired.
                await route.run("scontrol", "update", f"job={handle.id}", "StartTime=now", "ReqNodeList=lab1")
        status = await waiting
        assert (status.state, status.native["restarts"], seen) == (JobState.SUCCEEDED, 1, ["run 0", "run 1"])

    await sites.each(scenario, ONE_EACH)


async def test_the_attempt_after_a_node_failure_avoids_that_node(sites):
    command = """
if [ $GRID_ATTEMPT = 1 ]; then echo $SLURMD_NODENAME >broken; sleep 300; fi
scontrol show job $SLURM_JOB_ID | grep -o 'ExcNodeList=[^ ]*' >excluded"""

    async def scenario(cluster, route):
        spec = JobSpec(command=command, options={"slurm": {"no_requeue": True}})
        running = asyncio.create_task(gridjobs.arun(spec, on=cluster, resubmit=Resubmit(delay=1)))

        async def broken():
            return (route.workdir / "broken").exists() and (route.workdir / "broken").read_text().strip()

        node = await until(broken)
        for state in ("drain", "down"):
            await route.run("scontrol", "update", f"node={node}", f"state={state}", "reason=test")
        first, second = (await running).jobs
        pool = next(pool for pool in (await cluster.capacity()).pools if pool.partition == "short")
        await route.run("scontrol", "update", f"node={node}", "state=resume")
        assert (first.cause, second.state) == (Cause.NODE_FAILURE, JobState.SUCCEEDED)
        assert (route.workdir / "excluded").read_text() == f"ExcNodeList={node}\n"
        assert (pool.gpu_type, pool.gpus, pool.free_gpus, pool.cpus, pool.free_cpus) == ("fake", 8, 4, 128, 64)
        assert pool.max_time.total_seconds() == 300

    await sites.each(scenario, ["24-commands-root", "22-rest-root"])


async def test_a_new_key_needs_no_listing_of_the_day_and_one_without_a_folder_is_still_found(sites, monkeypatch):
    listings, history = [], Keys._history

    async def counted(self, age, names=()):
        listings.extend([] if names else [age])
        await history(self, age, names)

    async def scenario(cluster, route):
        spec, key = JobSpec(command="true", name=uuid.uuid4().hex), uuid.uuid4().hex
        # Another workdir has other folders, so here these jobs look like those of the first release.
        async with route.connect(workdir=f"{route.workdir}/other") as elsewhere:
            before = await elsewhere.submit(spec, f"{key}before")
            await purged(route, before)
            own = await cluster.submit(spec, f"{key}own")
            after = await elsewhere.submit(spec, f"{key}after")
        await purged(route, own, after)
        shutil.rmtree(route.workdir / ".gridjobs/seals1" / own.refs[0].token)
        listings.clear()
        async with route.connect(weight=2) as fresh:
            assert [(await fresh.submit(spec, key + name)).id for name in ("own", "after")] == [own.id, after.id]
            await fresh.submit(spec, f"{key}new")
            assert not listings
            with pytest.raises(Rejected, match="another spec"):
                await fresh.submit(spec.replace(command="false"), f"{key}before")

    monkeypatch.setattr(Keys, "_history", counted)
    await sites.each(scenario, ["24-rest-root"])


async def test_purged_jobs_and_their_keys_come_from_the_history(sites):
    """From here on, the labs keep their ended jobs."""

    def stop_the_database(lab):
        # Without it, an ended job must stay in the controller until a poll has seen it.
        with (lab.folder / "etc/slurm.conf").open("a") as conf:
            conf.write("MinJobAge=3600\n")
        lab.stop("slurmctld"), lab.start("slurmctld")
        lab.stop("slurmdbd")

    async def scenario(cluster, route):
        name = uuid.uuid4().hex
        specs = [JobSpec(command=line, name=name) for line in ("echo fine", "exit 3")]
        specs += [specs[0].replace(array=[1, 2]), specs[0].replace(options={"slurm": {"hold": True}})]
        handles = [await cluster.submit(spec, f"{name}{number}") for number, spec in enumerate(specs)]
        await cluster.cancel(handles[3])
        await purged(route, *handles)
        async with route.connect(weight=2) as fresh:
            statuses = await asyncio.gather(*map(fresh.wait, handles))
            assert [status.state for status in statuses] == ["succeeded", "failed", "succeeded", "cancelled"]
            # That history has no exit codes, so the code is known only while the closing line is.
            lacks_codes = route.is_rest and route.lab is sites("22-rest-root").lab
            assert statuses[1].exit_code in ((3, None) if lacks_codes else (3,))
            assert await lines(fresh, handles[2]) == ["[1] fine", "[2] fine"]
            assert await lines(fresh, await fresh.attach(handles[0].id)) == ["fine"]
            assert await asyncio.gather(*(fresh.submit(s, f"{name}{n}") for n, s in enumerate(specs))) == handles
            with pytest.raises(Rejected, match="another spec"):
                await fresh.submit(specs[0].replace(name="renamed"), f"{name}0")
            assert [status.handle.id for status in await fresh.history(name=name)] == [h.id for h in handles[::-1]]
            assert not await fresh.jobs(name=name)
            good, bad = ({"slurm": {"dependency": f"afterok:{handle.id}"}} for handle in handles[:2])
            assert (await finish(fresh, command="true", options=good))[0].state is JobState.SUCCEEDED
            with pytest.raises(Rejected, match="could never start"):
                await fresh.submit(JobSpec(command="true", options=bad))
        # A key that is older than the part of the history that gets listed is still found, by the job's whole name.
        async with route.connect(weight=3) as later:
            later._client.session.backend._lookup._keys[""]._listed = (0, time.time() + 3600)
            assert await later.submit(specs[0], f"{name}0") == handles[0]
        return route, handles[0], specs[0]

    async def while_the_database_is_down(route, handle, spec):
        async with route.connect(retry_for=0, lost_after=0) as cluster:
            for call in (cluster.status(handle), cluster.submit(spec, uuid.uuid4().hex)):
                with pytest.raises(Unavailable):
                    await call
            assert (await finish(cluster, command="true"))[0].state is JobState.SUCCEEDED

    ended = await sites.each(scenario, BOTH_WAYS)
    labs = {route.lab for route, _, _ in ended}
    await asyncio.gather(*(asyncio.to_thread(stop_the_database, lab) for lab in labs))
    try:
        await asyncio.gather(*(while_the_database_is_down(*case) for case in ended))
    finally:
        await asyncio.gather(*(asyncio.to_thread(lab.start, "slurmdbd") for lab in labs))


async def test_submits_and_waits_ride_out_a_controller_that_is_down(sites):
    """The controller stays down until every route has seen both a submit and a poll fail."""
    everyone = asyncio.Barrier(len(BOTH_WAYS))

    async def scenario(cluster, route):
        name = uuid.uuid4().hex
        before = await cluster.submit(JobSpec(command="true", name=name, options={"slurm": {"hold": True}}))
        waiting = asyncio.create_task(cluster.wait(before))
        await everyone.wait()
        if route.is_rest:
            await asyncio.to_thread(route.lab.stop, "slurmctld")
        await everyone.wait()
        submitting = asyncio.create_task(cluster.submit(JobSpec(command="echo ran >>runs", name=name)))
        async with route.connect(retry_for=0) as impatient:
            for _ in range(2):
                with pytest.raises(Unavailable):
                    await impatient.status(before)
        await everyone.wait()
        if route.is_rest:
            await asyncio.to_thread(route.lab.start, "slurmctld")
        during = await cluster.wait(await submitting)
        await cluster.release(before)
        assert ((await waiting).state, during.state) == (JobState.SUCCEEDED, JobState.SUCCEEDED)
        assert (route.workdir / "runs").read_text() == "ran\n"

    await sites.each(scenario, BOTH_WAYS)


async def test_a_job_past_its_time_limit_says_so(overdue):
    for route, handle in overdue:
        async with route.connect() as cluster:
            status = await cluster.wait(handle, 180)
        assert (status.state, status.cause, status.exit_code) == (JobState.FAILED, Cause.TIME_LIMIT, None)


async def test_without_accounting_verdicts_are_right_and_a_forgotten_job_is_lost(sites):
    """This takes the labs' accounting away for good, so it comes last."""

    def remove_accounting(lab):
        for daemon in ("slurmrestd", "slurmctld", "slurmdbd"):
            lab.stop(daemon)
        conf = lab.folder / "etc/slurm.conf"
        # With no history, an ended job must stay in the controller until a poll has seen it.
        conf.write_text(re.sub(r"(?m)^AccountingStorage.*\n", "", conf.read_text()) + "MinJobAge=3600\n")
        for daemon in ("slurmctld", "slurmrestd"):
            lab.start(daemon)

    async def scenario(cluster, route):
        specs = [JobSpec(command="true"), JobSpec(command="exit 3")]
        handles = [await cluster.submit(spec, uuid.uuid4().hex) for spec in specs]
        good, bad = await asyncio.gather(*map(cluster.wait, handles))
        assert (good.state, bad.state, bad.exit_code) == (JobState.SUCCEEDED, JobState.FAILED, 3)
        with pytest.raises(Unsupported, match="no accounting"):
            await cluster.history()
        checks = {check.name: check.ok async for check in cluster._client.session.backend.diagnose()}
        assert checks["accounting"] is None
        async with route.connect(lost_after=0.2) as fresh:
            assert (await fresh.wait("grid1:slurm:987654")).state is JobState.LOST

    await asyncio.gather(*(asyncio.to_thread(remove_accounting, sites(name).lab) for name in ONE_EACH))
    await sites.each(scenario, BOTH_WAYS)
