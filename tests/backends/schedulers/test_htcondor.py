"""HTCondor's own traps, on the real one."""

import asyncio
import json

import pytest

import gridjobs
from gridjobs import Cause, InvalidSpec, JobSpec
from tests.support.same_everywhere import ended, lines_of, until, with_reason

pytestmark = pytest.mark.slow


@pytest.fixture
def lab(htcondor):
    return htcondor


def lines(**given):
    return {"options": {"htcondor": given}}


async def test_a_job_that_is_held_for_good_fails_with_the_reason_and_leaves_the_queue(lab, cluster):
    policy = {"periodic_hold": "JobStatus == 2", "periodic_hold_reason": '"used more memory than requested"'}
    unreadable, too_large = await asyncio.gather(
        ended(cluster, command="true", **lines(input="/etc/shadow")),
        ended(cluster, command="sleep 900", **lines(**policy)),
    )
    assert (unreadable.cause, too_large.cause) == (Cause.NEVER_STARTED, Cause.OUT_OF_MEMORY)
    assert "/etc/shadow" in unreadable.reason
    assert not lab.run("condor_q", unreadable.handle.id, too_large.handle.id, "-af", "ClusterId")


async def test_a_removed_job_that_exits_with_0_is_no_success(lab, cluster):
    handle = await cluster.submit(JobSpec(command="trap 'echo told; exit 0' TERM; echo begun; sleep 900 & wait"))
    await until(lambda: lines_of(cluster, handle))
    lab.run("condor_rm", handle.id)
    assert (await cluster.wait(handle, 400)).state == "cancelled"
    assert await lines_of(cluster, handle) == ["begun", "told"]


async def test_a_job_that_fits_nowhere_says_so(cluster):
    handle = await cluster.submit(JobSpec(command="true", cpus=500))
    assert (await with_reason(cluster, handle, "no match")).state == "queued"
    await cluster.cancel(handle)


async def test_fields_and_native_lines_reach_the_job(lab, cluster):
    asked = {"cpus": 2, "memory": "1G", "gpus": 1, "disk": "10M", "account": "lab"}
    line = 'echo "$HOME $TEXT $NATIVE $_CONDOR_AssignedGPUs"'
    native = lines(environment='"NATIVE=yes"', **{"+Project": '"liver"'})
    status = await ended(cluster, command=line, env={"TEXT": "$(HOME)x $$(y)"}, **asked, **native)
    assert (await lines_of(cluster, status))[0][:-1] == "/tmp $(HOME)x $$(y) yes GPU-"

    async def in_history():
        return json.loads(lab.run("condor_history", status.handle.id, "-json") or "[]")

    (ad,) = await until(in_history)
    assert [ad[name] for name in ("RequestCpus", "RequestMemory", "AcctGroup", "Project")] == [2, 1024, "lab", "liver"]


async def test_a_mistyped_line_is_refused_before_anything_is_queued(cluster):
    with pytest.raises(InvalidSpec, match="no submit command 'requirments'"):
        await cluster.submit(JobSpec(command="true", name="mistyped", **lines(requirments="true")))
    assert not await cluster.jobs(name="mistyped")


async def test_an_evicted_pack_is_not_run_twice(lab, cluster, scratch):
    line = f"echo $GRID_ARRAY_INDEX >>{scratch}/runs; [ $GRID_ARRAY_INDEX$GRID_ATTEMPT != 11 ] || sleep 900"
    spec = JobSpec(command=line, array=2, name="evicted")
    run = asyncio.create_task(gridjobs.arun(spec, on=cluster, pack=2, resubmit={"delay": 0}))

    async def second_has_begun():
        return (scratch / "runs").exists() and "1" in (scratch / "runs").read_text()

    await until(second_has_begun)
    lab.run("condor_vacate_job", (await cluster.jobs(name="evicted"))[0].handle.id)
    assert ((await run).state, (scratch / "runs").read_text().split()) == ("succeeded", ["0", "1", "1"])
