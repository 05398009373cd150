"""The seal on real Slurm: twins, cut scripts, late files, and results that say whose they are."""

import asyncio
import contextlib
import json
import stat
import sys
import uuid
from pathlib import Path

import pytest

import gridjobs
import gridjobs.client.submitter
from gridjobs import InvalidSpec, JobFailed, JobSpec, JobState, Rejected
from gridjobs.model.identity import token_of
from tests.backends.slurm.routes import finish, lines, until
from tests.support.sshd import sshd

pytestmark = pytest.mark.slow
SOME = ["24-ssh-labuser", "24-rest-root", "22-commands-root", "22-rest-labuser"]
ONE = ["24-ssh-labuser"]


def new_name():
    return f"n{uuid.uuid4().hex[:12]}"


async def twins(route, spec, count, key=None, **settings):
    """Send one key from several connections, none of which sees the others' jobs in time."""
    key, handles = key or new_name(), []
    for number in range(count):
        async with route.connect(weight=number + 2, **settings) as cluster:
            order = gridjobs.client.submitter.Order(
                spec=spec[number] if isinstance(spec, list) else spec, key=key, new=True
            )
            handles.append(await gridjobs.client.submitter.submit(cluster._client.session, order))
    assert len({handle.id for handle in handles}) == count
    return handles


RACER = """
import json, sys, gridjobs
url, settings, spec, key = json.loads(sys.argv[1])
with gridjobs.connect_blocking(url, **settings) as cluster:
    cluster.capacity(), print(flush=True), input()
    outcome = gridjobs.run(gridjobs.JobSpec(**spec), on=cluster, key=key)
print(json.dumps([outcome.handle.id, outcome.result]))
"""


async def test_eight_processes_with_one_new_key_run_the_program_once_and_all_get_that_job(routes):
    route = routes("24-ssh-labuser")
    spec = {"command": 'echo "$SLURM_JOB_ID" >>runs; echo "$SLURM_JOB_ID" >"$GRID_RESULT"'}
    order = json.dumps([route.url, route.settings, spec, new_name()])
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    racers = [await asyncio.create_subprocess_exec(sys.executable, "-c", RACER, order, **pipes) for _ in range(8)]
    await asyncio.gather(*(racer.stdout.readline() for racer in racers))
    answers = [json.loads(out) for out, _ in await asyncio.gather(*(racer.communicate(b"\n") for racer in racers))]
    (winner,) = (route.workdir / "runs").read_text().split()
    assert answers == [[winner, int(winner)]] * 8


async def test_any_twins_handle_gives_the_winners_status_output_and_result(routes):
    async def scenario(cluster, route):
        script = '#!/bin/sh\n#SBATCH --output=job.out\necho "ran" | tee -a runs\necho 7 >"$GRID_RESULT"\n'
        plain = await twins(route, JobSpec(script=script), 1, key := new_name())
        await cluster.wait(plain[0])
        plain += await twins(route, JobSpec(script=script), 2, key)
        arrays = await twins(
            route, JobSpec(command='echo >>elements; echo $GRID_ARRAY_INDEX >"$GRID_RESULT"', array=3), 2
        )
        for handle in plain:
            status = await cluster.wait(str(handle))
            assert (status.state, status.result, status.handle) == ("succeeded", 7, plain[0])
            assert await lines(cluster, handle) == ["ran"]
        assert [(await cluster.wait(handle)).result for handle in arrays] == [[0, 1, 2]] * 2
        assert [(route.workdir / name).read_text() for name in ("runs", "elements")] == ["ran\n", "\n" * 3]

    await routes.each(scenario, SOME)


async def test_over_rest_alone_a_loser_stands_for_the_winner_and_a_programs_own_118_is_a_failure(routes):
    async def scenario(cluster, route):
        handles = await twins(route, JobSpec(command="echo >>runs; exit 3"), 3, files=None)
        assert [(await cluster.wait(handle)).exit_code for handle in handles] == [3] * 3
        assert (route.workdir / "runs").read_text() == "\n"
        assert (await cluster.wait(await cluster.submit(JobSpec(command="exit 118")))).exit_code == 118

    await routes.each(scenario, ["24-rest-root"], files=None)


async def test_a_queued_loser_shows_the_winner_and_a_cancel_covers_all_twins(routes):
    async def scenario(cluster, route):
        spec = JobSpec(command="sleep 300", name=new_name(), options={"slurm": {"hold": True}})
        first, second, third = await twins(route, spec, 3)
        await route.run("scontrol", "release", second.id)

        async def runs():
            return (await cluster.status(first)).state is JobState.RUNNING

        await until(runs)
        await cluster.cancel(third)
        assert (await cluster.wait(first)).state is JobState.CANCELLED
        assert set(route.lab.jobs_named(spec.name).values()) == {"CANCELLED"}

    await routes.each(scenario, SOME)


async def test_a_job_that_could_not_be_launched_stands_for_the_twin_that_runs_in_its_place(routes):
    async def scenario(cluster, route):
        spec = JobSpec(command='echo 7 >"$GRID_RESULT"', name=new_name(), options={"slurm": {"hold": True}})
        first, second = await twins(route, spec, 2)
        await route.run("scontrol", "update", f"JobId={first.id}", "StdOut=/proc/nowhere/log")
        await route.run("scontrol", "release", first.id)
        await until(lambda: route.run("squeue", "-h", "-tfailed", f"-j{first.id}"))
        assert (await cluster.status(first)).state is JobState.QUEUED
        await route.run("scontrol", "release", second.id)
        status = await cluster.wait(first)
        assert (status.state, status.result) == (JobState.SUCCEEDED, 7)

    await routes.each(scenario, SOME)


async def test_a_twin_that_lands_after_the_cancel_does_not_run(routes):
    async def scenario(cluster, route):
        spec = JobSpec(command="touch ran", options={"slurm": {"hold": True}})
        await cluster.cancel(await cluster.submit(spec, key := new_name()))
        (late,) = await twins(route, spec, 1, key)
        await route.run("scontrol", "release", late.id)
        await until(lambda: route.run("squeue", "-h", "-tfailed", f"-j{late.id}"))
        assert ((await cluster.wait(late)).state, (route.workdir / "ran").exists()) == ("cancelled", False)

    await routes.each(scenario, ONE)


async def test_a_twin_with_another_spec_never_gets_the_winners_result(routes):
    async def scenario(cluster, route):
        await cluster.wait(await cluster.submit(JobSpec(command='echo 1 >"$GRID_RESULT"'), key := new_name()))
        status = await cluster.wait(*await twins(route, JobSpec(command='echo 2 >"$GRID_RESULT"'), 1, key))
        assert (status.state, status.result, "another spec" in status.reason) == ("failed", None, True)

    await routes.each(scenario, SOME)


async def test_the_claim_of_a_job_that_slurm_has_forgotten_is_freed(routes):
    async def scenario(cluster, route):
        folder = route.workdir / ".gridjobs" / "seals1" / token_of(key := new_name())
        await route.run("runuser", "-u", route.user, "--", "mkdir", "-p", folder)
        (folder / "claim").write_text("999999.1700000000\n")
        assert (await gridjobs.arun(JobSpec(command="true"), on=cluster, key=key)).state == "succeeded"

    await routes.each(scenario, SOME)
    await routes.each(scenario, ["24-rest-root"], files=None)


@pytest.fixture
def cutting(slurm, routes):
    """Gives a connection whose first sbatch gets only the first part of its script."""

    def connect(size, then):
        server = stack.enter_context(sshd(slurm))
        first = f'head -c {size} | /usr/bin/sbatch "$@" {then}'
        body = f'if mkdir {workdir}/once 2>/dev/null; then {first}; else /usr/bin/sbatch "$@"; fi'
        server.install("sbatch", f"#!/bin/sh\n{body}\n")
        settings = {**server.settings, "workdir": str(workdir), "poll_interval": 0.3, "lost_after": 2}
        return gridjobs.connect(server.url("labuser"), **settings), workdir

    workdir = routes("24-ssh-labuser").workdir
    with contextlib.ExitStack() as stack:
        yield connect


LONG = JobSpec(script=f'#!/bin/sh\necho begun >>runs\n{"# filler" * 10_000}\necho 7 >"$GRID_RESULT"\n')


@pytest.mark.parametrize("size", [10, 32768])
async def test_a_script_that_was_cut_with_its_link_is_sent_again(cutting, size):
    cluster, workdir = cutting(size, ">/dev/null; exit 255")
    async with cluster:
        handle = await cluster.submit(LONG, key := new_name())
        assert ((await cluster.wait(handle)).result, await cluster.submit(LONG, key)) == (7, handle)
    assert (workdir / "runs").read_text() == "begun\n"


async def test_a_task_sends_a_script_again_that_says_it_was_cut(cutting):
    cluster, workdir = cutting(32768, "")
    outcome = await gridjobs.arun(LONG, on=cluster)
    assert (outcome.result, [job.cause for job in outcome.jobs]) == (7, ["never_started", None])
    assert (workdir / "runs").read_text() == "begun\n"


async def test_a_script_of_which_only_the_first_line_arrived_is_no_success_and_no_proof(cutting):
    cluster, workdir = cutting(10, "")
    with pytest.raises(JobFailed, match="may not have run") as failure:
        await gridjobs.arun(LONG, on=cluster)
    assert (len(failure.value.outcome.jobs), (workdir / "runs").exists()) == (1, False)


async def test_runs_and_elements_that_share_one_log_each_get_their_own_result(routes):
    async def scenario(cluster, route):
        script = '#!/bin/sh\n#SBATCH --output=%x.out\necho "$V"; echo "\\"$V\\"" >"$GRID_RESULT"\n'
        handles = []
        for value in "AB":
            handles.append(await cluster.submit(JobSpec(script=script, name="same", env={"V": value})))
            await until(lambda: route.run("squeue", "-h", "-tcompleted", f"-j{handles[-1].id}"))
        assert [(await cluster.wait(handle)).result for handle in handles] == ["A", "B"]
        assert await lines(cluster, handles[1]) == ["B"]
        status = await cluster.wait(await cluster.submit(JobSpec(script=script, array=[{"V": "x"}, {"V": "y"}])))
        assert status.result == ["x", "y"]

    await routes.each(scenario, SOME, lost_after=3)


@contextlib.asynccontextmanager
async def hidden(aside, *paths):
    """Take files out of sight, and bring them back one by one, as a file system does that shows them late."""

    async def bring_back():
        for path in paths:
            await asyncio.sleep(1)
            (aside / path.name).rename(path)

    aside.mkdir()
    for path in paths:
        path.rename(aside / path.name)
    returning = asyncio.create_task(bring_back())
    yield
    await returning


@pytest.mark.parametrize("code", [0, 3])
async def test_files_that_show_late_are_waited_for(routes, tmp_path, code):
    async def scenario(cluster, route):
        line = f'echo last words; mkdir d; echo a >d/a; echo b >d/b; echo c >c.txt; echo 7 >"$GRID_RESULT"; exit {code}'
        spec = JobSpec(command=line, outputs={"d": tmp_path / "d", "c.txt": tmp_path / "c.txt"})
        handle = await cluster.submit(spec, key := new_name())
        await until(lambda: route.run("squeue", "-h", "-tcompleted,failed", f"-j{handle.id}"))
        closing = next(route.workdir.glob(".gridjobs/seals1/*/*.end"))
        async with hidden(
            tmp_path / "aside", closing, *(route.workdir / name for name in (f"slurm-{handle.id}.out", "d/b", "c.txt"))
        ):
            if code:
                with pytest.raises(JobFailed, match="last words"):
                    await gridjobs.arun(spec, on=cluster, key=key)
                return
            outcome = await gridjobs.arun(spec, on=cluster, key=key)
        assert (outcome.result, outcome.reason) == (7, "")
        assert [(tmp_path / name).read_text() for name in ("d/a", "d/b", "c.txt")] == ["a\n", "b\n", "c\n"]

    await routes.each(scenario, ONE)


async def test_a_deleted_folder_or_a_closing_line_that_never_comes_is_a_warning(routes, caplog):
    async def scenario(cluster, route):
        deleted = await gridjobs.arun(JobSpec(command='rm -r "$PWD"', workdir="job"), on=cluster)
        assert "warning: its folder was deleted" in deleted.reason
        handle = await cluster.submit(JobSpec(command="echo hello"))
        await until(lambda: route.run("squeue", "-h", "-tcompleted", f"-j{handle.id}"))
        next(route.workdir.glob(f".gridjobs/seals1/*/{handle.id}_.end")).unlink()
        status = await cluster.wait(handle)
        assert (status.state, "closing line did not arrive" in status.reason) == ("succeeded", True)

    await routes.each(scenario, ONE, lost_after=1)
    assert "closing line did not arrive" in caplog.text


async def test_nothing_waits_for_a_killed_job_or_one_without_a_seal(routes, monkeypatch):
    def as_the_release(job, stage):
        return "#!/bin/sh\n" + (
            "echo '[gridjobs result 1] 5'; echo '[gridjobs result 1 end] 2'" if job.spec.env else ":"
        )

    async def scenario(cluster, route):
        killed, _ = await finish(cluster, command="kill -9 $PPID; sleep 5")
        assert (killed.cause, "closing" in killed.reason) == ("signal", False)
        specs = {new_name(): JobSpec(command="true", env=env) for env in ({"RESULT": "5"}, {})}
        with monkeypatch.context() as patch:
            patch.setattr("gridjobs.backends.slurm.request.job_script", as_the_release)
            handles = [(await twins(route, spec, 1, key))[0] for key, spec in specs.items()]
        outcomes = [await gridjobs.arun(spec, on=cluster, key=key) for key, spec in specs.items()]
        assert [(o.result, o.reason, o.handle.refs[0].sealed) for o in outcomes] == [(5, "", False), (None, "", False)]
        assert [outcome.handle.id for outcome in outcomes] == [handle.id for handle in handles]

    await routes.each(scenario, ONE, lost_after=3600)


async def test_scratch_and_a_shared_folder_over_every_transport(routes, tmp_path):
    async def scenario(cluster, route):
        def spec(sample, line=""):
            (source := tmp_path / f"{route.workdir.name}-{sample}").write_text(sample)
            files = {"inputs": {"reads.txt": source}, "outputs": {"calls.txt": f"{source}.out"}}
            return JobSpec(command=f"{line}cat reads.txt >calls.txt", **files)

        async with route.connect(scratch=str(route.workdir / "scratch")) as own:
            await asyncio.gather(*(gridjobs.arun(spec(sample), on=own) for sample in "abc"))
            (route.workdir / "here.sh").write_text('echo "\\"$PWD\\"" >"$GRID_RESULT"')
            ran_in = (await gridjobs.arun(JobSpec(script_path="here.sh"), on=own)).result
        assert Path(ran_in).parent == route.workdir / "scratch"
        assert [(tmp_path / f"{route.workdir.name}-{sample}.out").read_text() for sample in "abc"] == list("abc")
        handle = await cluster.submit(spec("d", "sleep 300; "))
        with pytest.raises(Rejected, match="scratch"):
            await cluster.submit(spec("e"))
        await cluster.cancel(handle)
        await cluster.wait(handle)
        await gridjobs.arun(spec("e"), on=cluster)
        assert (tmp_path / f"{route.workdir.name}-e.out").read_text() == "e"

    await routes.each(scenario, SOME)


async def test_a_line_end_in_a_value_arrives_and_a_secret_is_masked_in_a_private_log(routes):
    async def scenario(cluster, route):
        secret = "it's a sécret"
        line = 'printf %s "$V" | od -An -tx1; echo "$KEY"; set -x; : "$KEY"; LC_ALL=C; : "$KEY"'
        status, output = await finish(cluster, command=line, env={"V": "a\r\nb"}, secrets={"KEY": secret})
        assert output[:2] == [" 61 0d 0a 62", "***"]
        assert not [line for line in output if "cret" in line]
        assert stat.S_IMODE((route.workdir / f"slurm-{status.handle.id}.out").stat().st_mode) == 0o600

    await routes.each(scenario, SOME)


async def test_an_array_is_split_by_size_and_a_script_that_is_too_long_is_refused(routes):
    async def scenario(cluster, route):
        with pytest.raises(InvalidSpec, match="Slurm takes 4,194,303"):
            await cluster.submit(JobSpec(script="#!/bin/sh\n#" + "x" * (4 * 2**20 - 100)))
        rows = [{"ROW": f"{number}:" + "x" * 100_000} for number in range(50)]
        spec = JobSpec(command='echo "${ROW%:*}" >"$GRID_RESULT"', array=rows)
        handle = await cluster.submit(spec, key := new_name())
        assert (len(handle.refs), (await cluster.wait(handle)).result) == (2, list(range(50)))
        # As one who cancels finds it, without the rows.
        order = gridjobs.client.submitter.Order(spec=JobSpec(array=50), key=key)
        assert (await gridjobs.client.submitter.find(cluster._client.session, order)).ids == handle.ids

    await routes.each(scenario, ONE)


async def test_a_name_of_many_bytes_keeps_its_marks_in_the_history(routes):
    async def scenario(cluster, route):
        handle = await cluster.submit(JobSpec(command="true", name="实验" * 40), key := new_name())

        async def stored_name():
            # The database's name for a job of which it has heard only in part.
            return (await route.run("sacct", "-nPX", f"-j{handle.id}", "-ojobname")).strip().removeprefix("allocation")

        assert token_of(key) in await until(stored_name)
        assert "实验" * 38 in str(cluster.render(JobSpec(command="true", name="实验" * 38))["command"])

    await routes.each(scenario, ONE)
