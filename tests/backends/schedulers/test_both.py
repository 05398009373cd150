"""What Grid Engine and HTCondor have in common, on the real ones."""

import asyncio
import uuid

import pytest

import gridjobs
from gridjobs import JobSpec
from tests.support.docs import run_examples
from tests.support.same_everywhere import SameEverywhere, ended, lines_of, until, with_reason

pytestmark = pytest.mark.slow
HELD = {"gridengine": {"h": True}, "htcondor": {"hold": True}}


class TestJobs(SameEverywhere):
    pass


async def test_a_held_job_waits_until_it_is_released(cluster):
    handle = await cluster.submit(JobSpec(command="echo ran", options=HELD))
    assert (await with_reason(cluster, handle, "held")).state == "queued"
    await cluster.hold(handle)
    await cluster.release(handle)
    assert await lines_of(cluster, await cluster.wait(handle, 400)) == ["ran"]


async def test_a_hold_keeps_an_arrays_later_elements_back_and_spares_the_one_that_runs(cluster, scratch):
    line = f"touch {scratch}/$GRID_ARRAY_INDEX; until [ -e {scratch}/go ]; do sleep 0.2; done"
    handle = await cluster.submit(JobSpec(command=line, array=2, max_parallel=1))
    await until(lambda: asyncio.to_thread((scratch / "0").exists))
    await cluster.hold(handle)
    (scratch / "go").touch()

    async def first_has_ended():
        return (await cluster.status(handle)).elements[0].state == "succeeded"

    await until(first_has_ended)
    # A job that was sent later has run, so the scheduler has passed the element over.
    await ended(cluster, command="true")
    assert not (scratch / "1").exists()
    await cluster.release(handle)
    assert (await cluster.wait(handle, 400)).state == "succeeded"


async def test_a_job_that_is_cancelled_in_the_queue_stays_cancelled_under_its_key(cluster, connect):
    spec, key = JobSpec(command="true", options=HELD), uuid.uuid4().hex
    await cluster.cancel(handle := await cluster.submit(spec, key))
    async with connect(weight=2) as other:
        assert (await other.wait(handle, 400)).state == "cancelled"
        assert (await other.submit(spec, key)).id == handle.id


async def test_secrets_are_in_one_private_file_that_goes_with_the_job(lab, cluster, scratch):
    secret = f"{uuid.uuid4().hex}\n'$x"
    check = f'[ "$(printf %s "$TOKEN" | od -An -v -tx1 | tr -d " \\n")" = {secret.encode().hex()} ]'
    handle = await cluster.submit(JobSpec(command=check, secrets={"TOKEN": secret}, array=2, options=HELD))

    def holders():
        return [path for path in scratch.rglob("*") if path.is_file() and secret[:32] in path.read_text()]

    assert [path.stat().st_mode & 0o777 for path in holders()] == [0o600]
    shown = ["qstat", "-j", handle.id] if lab.name == "gridengine" else ["condor_q", "-long", handle.id]
    assert secret[:32] not in lab.run(*shown)
    await cluster.release(handle)
    assert ((await cluster.wait(handle, 400)).state, holders()) == ("succeeded", [])


async def test_a_job_that_is_attached_or_listed_shows_each_elements_own_output(lab, cluster, connect):
    status = await ended(cluster, command="echo element $GRID_ARRAY_INDEX", array=[3, 4, 9], name="listed")
    last = 3 if lab.name == "gridengine" else 2
    async with connect(weight=2) as other:
        assert await lines_of(other, await other.attach(status.handle.id), element=9) == ["element 9"]
        assert await lines_of(other, await other.attach(f"{status.handle.id}.{last}")) == ["element 9"]


async def test_a_poll_takes_as_many_commands_for_twelve_jobs_as_for_two(lab, cluster):
    handles = [await cluster.submit(JobSpec(command="true", options=HELD)) for _ in range(12)]
    backend, counts = cluster._client.backend, []
    run = backend._scheduler.runner.run
    backend._scheduler.runner.run = lambda argv, **options: counts.append(argv[0]) or run(argv, **options)
    for some in (handles[:2], handles):
        assert len(await backend.status([handle.refs[0] for handle in some])) == len(some)
    assert counts == ["qstat"] * 2 or counts == ["condor_q"] * 4
    await asyncio.gather(*map(cluster.cancel, handles))


async def test_placement_passes_over_a_cluster_that_is_too_small(lab, cluster, tmp_path):
    assert max(pool.free_gpus for pool in (await cluster.capacity()).pools) == (4 if lab.name == "gridengine" else 2)
    async with gridjobs.connect(f"local://{tmp_path}", cpus=1) as small:
        outcome = await gridjobs.arun(JobSpec(command="true", cpus=3), on=[small, cluster])
    assert outcome.handle.backend == lab.name


def test_the_manuals_examples_run(lab, scratch):
    page, url = {"gridengine": ("grid-engine", "login"), "htcondor": ("htcondor", "submit")}[lab.name]
    here = f'"{lab.url}", scratch="{scratch}", **{lab.settings}'
    names = run_examples(
        f"docs/clusters/{page}.md", {f'"{lab.name}+ssh://me@{url}.example.org", scratch="/scratch/me"': here}
    )
    assert names["outcome"].result == [1, 4, 9]
