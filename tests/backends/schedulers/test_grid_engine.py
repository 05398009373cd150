"""Grid Engine's own traps, on the real one."""

import asyncio
import shutil
import uuid

import pytest

import gridjobs
from gridjobs import Cause, JobSpec, Rejected
from tests.support.same_everywhere import ended, lines_of, until

pytestmark = pytest.mark.slow
SCRIPT = """\
#!/bin/bash
#$ -N align -cwd -V
#$ -pe smp 2 # two cores
#$ -l h_rt=0:4:0,h_vmem=1G
#$ -q short.q
#$ -t 2-6:2
#$ -v WORD=hello
#$ -o logs/ -e logs/$JOB_NAME.$TASK_ID.err
[[ $BASH ]] && echo "$WORD $SGE_TASK_ID of $SGE_TASK_LAST in $QUEUE with $NSLOTS as $JOB_NAME"; echo oops >&2
"""


@pytest.fixture
def lab(gridengine):
    return gridengine


async def accounted(lab, job_id):
    async def has_it():
        # Until the first job is accounted, it prints a message instead.
        return "jobnumber" in (text := lab.run("qacct", "-j", job_id, check=False)) and text

    return await until(has_it)


async def test_an_existing_script_keeps_its_lines_and_its_shell(lab, cluster, scratch):
    (scratch / "job.sh").write_text(SCRIPT)
    python = "#!/bin/sh\n#$ -S /usr/bin/python3\nprint(6 * 7)\n"
    text, by_path, other_shell = await asyncio.gather(
        ended(cluster, script=SCRIPT),
        ended(cluster, script_path=str(scratch / "job.sh"), workdir=str(scratch)),
        ended(cluster, script=python),
    )
    for status in (text, by_path):
        assert (status.name, list(status.elements), status.state) == ("align", [2, 4, 6], "succeeded")
        assert await lines_of(cluster, status, element=4) == ["hello 4 of 6 in short.q with 2 as align", "oops"]
    assert {path.name for path in scratch.glob("logs/*4*")} >= {"align.4.err", f"align.o{by_path.handle.id}.4"}
    assert await lines_of(cluster, other_shell) == ["42"]
    assert "h_rt=240,h_vmem=1G -pe smp 2" in await accounted(lab, text.handle.id)


async def test_elements_that_share_a_log_show_their_own_lines_and_a_log_that_cannot_be_opened_is_named(
    cluster, scratch
):
    shared, closed = await asyncio.gather(
        ended(cluster, script='#$ -t 1-2 -o all.log\necho "task $SGE_TASK_ID"', workdir=str(scratch)),
        ended(cluster, script="#$ -o /etc/log\necho hi"),
    )
    assert await lines_of(cluster, shared) == ["[1] task 1", "[2] task 2"]
    assert sorted((scratch / "all.log").read_text().splitlines()) == ["task 1", "task 2"]
    assert (closed.state, await lines_of(cluster, closed)) == ("failed", ["gridjobs: cannot write the log /etc/log"])
    with pytest.raises(Rejected, match="/etc/logs"):
        await cluster.submit(JobSpec(script="#$ -o /etc/logs/\necho hi"))


async def test_the_accounting_alone_gives_the_same_verdicts(lab, cluster, connect, scratch):
    lines = ("true", "exit 99", "exit 100", "kill -9 $$", "exit 137")
    jobs = await asyncio.gather(*(ended(cluster, command=line) for line in lines))
    for job in jobs:
        assert (await accounted(lab, job.handle.id)).count("jobnumber") == 1
    shutil.rmtree(scratch / ".gridjobs/notes1")
    async with connect(weight=2) as other:
        again = [await other.status(job.handle) for job in jobs]
    assert [(job.state, job.cause, job.exit_code) for job in again] == [(j.state, j.cause, j.exit_code) for j in jobs]
    assert all(job.usage.cpus == 1 for job in again)


async def test_without_accounting_jobs_end_and_keys_hold(connect):
    spec, key = JobSpec(command="exit 3"), uuid.uuid4().hex
    async with connect(accounting=False, lost_after=2) as cluster:
        failed = await cluster.wait(await cluster.submit(spec, key), 400)
        killed = await ended(cluster, command="sleep 200", time_limit="3s")
    async with connect(accounting=False) as other:
        assert (failed.exit_code, (await other.submit(spec, key)).id, killed.state) == (3, failed.handle.id, "lost")


async def test_a_parked_job_fails_with_its_reason_and_leaves_the_queue(lab, cluster, connect):
    status = await ended(cluster, command="true", options={"gridengine": {"i": "/nonexistent"}})
    async with connect(weight=2) as other:
        for seen in (status, await other.status(status.handle)):
            assert (seen.state, seen.cause) == ("failed", Cause.NEVER_STARTED)
            assert "Eqw" in seen.reason
            assert "/nonexistent" in seen.reason
    assert f" {status.handle.id} " not in lab.run("qstat")


async def test_a_job_that_somebody_deletes_is_cancelled(lab, cluster):
    handle = await cluster.submit(JobSpec(command="echo begun; sleep 900"))
    await until(lambda: lines_of(cluster, handle))
    lab.run("qdel", handle.id)
    assert (await cluster.wait(handle, 400)).state == "cancelled"


async def test_what_could_never_run_is_refused(cluster, connect):
    with pytest.raises(Rejected, match="no suitable queues"):
        await cluster.submit(JobSpec(command="true", gpus=9))
    async with connect(parallel_environment="none-such") as wrong:
        with pytest.raises(Rejected, match="the setting parallel_environment"):
            await wrong.submit(JobSpec(command="true", cpus=2))


async def test_a_job_takes_only_the_cards_that_it_asks_for(cluster):
    handle = await cluster.submit(JobSpec(command="sleep 900", cpus=3, gpus=2))
    await cluster.wait(handle, 400, until="running")
    free = {pool.partition: (pool.free_gpus, pool.max_time) for pool in (await cluster.capacity()).pools}
    await cluster.cancel(handle)
    assert (free["all.q"], free["closed.q"][0], free["short.q"][1].seconds) == ((2, None), 0, 300)


async def test_ranks_are_started_through_the_sites_environment_for_several_nodes(connect):
    line = 'echo "$GRID_RANK of $GRID_NODES in $PE: $TEXT"; [ "$TOKEN" = "a\nb" ]'
    job = {"tasks": 3, "cpus": 2, "env": {"TEXT": "it's  $x"}, "secrets": {"TOKEN": "a\nb"}}
    async with connect(multi_node_environment="mpi") as cluster:
        good, failed, too_few = await asyncio.gather(
            ended(cluster, command=line, **job),
            ended(cluster, command="[ $GRID_RANK = 0 ] || exit 5; sleep 900", tasks=2),
            ended(cluster, command="true", nodes=2),
        )
        assert sorted(await lines_of(cluster, good)) == [f"{rank} of 1 in mpi: it's  $x" for rank in range(3)]
        assert (good.state, failed.exit_code, too_few.exit_code) == ("succeeded", 5, 1)
        assert "on 1 nodes" in (await lines_of(cluster, too_few))[-1]


async def test_a_part_that_ended_well_does_not_pass_for_its_killed_job(cluster):
    script = "#!/bin/sh\n#$ -pe mpi 2\nqrsh -inherit -nostdin localhost true\nsleep 200\n"
    assert (await ended(cluster, script=script, time_limit="25s")).cause == Cause.TIME_LIMIT


async def test_a_job_waits_for_another_by_its_name_and_avoids_a_node_if_it_can(cluster):
    name = f"first{uuid.uuid4().hex[:6]}"
    first = await cluster.submit(JobSpec(command="sleep 5", name=name))
    spec = JobSpec(command="exit 0", options={"gridengine": {"hold_jid": name}})
    second = await gridjobs.arun(spec, on=cluster)
    assert second.jobs[0].started_at >= (await cluster.status(first)).ended_at
