"""Sites that enforce memory, by cgroups or by watching."""

import uuid

import pytest

import gridjobs
from gridjobs import Cause, JobSpec, Pack
from gridjobs.backends.slurm.records import parse_bytes
from tests.backends.slurm.routes import Routes, finish, until
from tests.support.slurm import memory_lab, slurm_lab, using

pytestmark = pytest.mark.slow
WAYS = ["24-rest-root", "24-ssh-labuser", "24-commands-root"]


@pytest.fixture(scope="module")
def enforcing():
    with memory_lab() as lab, Routes(lambda release: lab) as routes:
        yield routes


@pytest.mark.usefixtures("patient_with_accounting")
async def test_a_rank_that_passes_its_memory_is_the_jobs_cause(enforcing):
    async def scenario(cluster, route):
        status, _ = await finish(
            cluster, command=f'[ "$GRID_RANK" != 0 ] || exec sleep 100; {using(400)}', tasks=2, memory="100M"
        )
        assert (status.state, status.cause) == ("failed", Cause.OUT_OF_MEMORY)
        assert (await finish(cluster, command="exit 1", tasks=2, memory="100M"))[0].cause is Cause.EXIT_CODE

    await enforcing.each(scenario, WAYS)


@pytest.mark.usefixtures("patient_with_accounting")
async def test_a_job_that_slurm_kills_for_what_it_has_seen_it_use():
    async def scenario(cluster, route):
        assert (await finish(cluster, command=using(150, seconds=60), memory="50M"))[0].cause is Cause.OUT_OF_MEMORY
        assert (await finish(cluster, command="kill -9 $$", memory="50M"))[0].cause is Cause.SIGNAL

    conf = "JobAcctGatherParams=OverMemoryKill\nJobAcctGatherFrequency=task=1"
    with slurm_lab(SLURM_LAB_CONF=conf) as lab, Routes(lambda release: lab) as routes:
        await routes.each(scenario, WAYS)


async def test_in_a_pack_only_the_element_that_was_killed_runs_again_with_more(enforcing):
    async def scenario(cluster, route):
        line = f'echo "$GRID_ARRAY_INDEX" >>ran; [ "$GRID_ARRAY_INDEX" != 1 ] || {using(250)}'
        spec = JobSpec(command=line, array=4, memory="100M")
        outcome = await gridjobs.arun(spec, on=cluster, pack=Pack(size=4, slots=2), resubmit={"memory_factor": 4})
        assert [item.cause for item in outcome.jobs[0].elements.values()] == [None, Cause.OUT_OF_MEMORY, None, None]
        assert sorted((route.workdir / "ran").read_text().split()) == ["0", "1", "1", "2", "3"]

    await enforcing.each(scenario, WAYS[:1])


async def test_right_size_starts_from_the_accounting_history(enforcing):
    hold = 'import os, time\ndata = b"x" * (100 << 20)\nwhile not os.path.exists("seen"): time.sleep(0.2)'

    async def scenario(cluster, route):
        spec = JobSpec(name=uuid.uuid4().hex, command=f"python3 -c '{hold}'", memory="4G", time_limit="2h")
        handles = [await cluster.submit(spec) for _ in range(2)]
        for handle in handles:
            await until(lambda handle=handle: is_seen(route, handle))
        (route.workdir / "seen").touch()
        for handle in handles:
            await until(lambda handle=handle: measured(cluster, handle))
        job = await route.show((await gridjobs.arun(spec, on=cluster, right_size={"min_runs": 2})).handle.id)
        assert (job["MinMemoryNode"] in ("128M", "144M", "160M"), job["TimeLimit"]) == (True, "00:05:00")

    async def is_seen(route, handle):
        peak = await route.run("sh", "-c", f"sstat -nP --noconvert -oMaxRSS -j{handle.id}.batch; true")
        return peak.strip() and parse_bytes(peak.strip()) >= 100 << 20

    async def measured(cluster, handle):
        return (usage := (await cluster.wait(handle)).usage) and usage.peak_memory

    await enforcing.each(scenario, WAYS[:2])


async def test_the_cache_restores_a_file_and_sees_one_on_the_cluster(enforcing, tmp_path):
    async def scenario(cluster, route):
        home, reference = tmp_path / route.user, route.workdir / "it's a reference"
        spec = JobSpec(command='cp "it\'s a reference" copy', outputs={"copy": str(home)})
        for text, cached in (("one", False), ("one", True), ("two", False), ("two", True)):
            reference.write_text(text)
            home.unlink(missing_ok=True)
            outcome = await gridjobs.arun(spec, on=cluster, cache={"files": reference.name})
            assert (outcome.cached, home.read_text()) == (cached, text)

    await enforcing.each(scenario, WAYS[:2])


async def test_an_element_that_runs_without_the_others_is_told_of_the_whole_array(enforcing):
    script = '#!/bin/sh\necho "[$SLURM_ARRAY_TASK_ID, $SLURM_ARRAY_TASK_COUNT]" >$GRID_RESULT\n'

    async def scenario(cluster, route):
        spec = JobSpec(script=f'{script}[ "$SLURM_ARRAY_TASK_ID$GRID_ATTEMPT" != 11 ]', memory="100M")
        for count in (2, 3):
            options = {"cache": True, "resubmit": {"exit_codes": [1], "delay": 0}}
            outcome = await gridjobs.arun(spec.replace(array=count), on=cluster, **options)
            assert outcome.result == [[index, count] for index in range(count)]

    await enforcing.each(scenario, WAYS[:1])


async def test_a_pipeline_in_a_pack_that_loses_a_part_to_a_memory_kill_is_no_success(enforcing):
    async def scenario(cluster, route):
        spec = JobSpec(
            command=f'{{ {using(250, seconds=0)} && echo 1; }} | cat >"$GRID_RESULT"', array=2, memory="100M"
        )
        assert (await gridjobs.arun(spec, on=cluster, pack=2, resubmit={"memory_factor": 4})).result == [1, 1]

    await enforcing.each(scenario, WAYS[:1])
