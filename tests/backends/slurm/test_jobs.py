"""What a job gets and gives back, on real Slurm over every transport."""

import asyncio
import stat
import uuid

import pytest

import gridjobs
from gridjobs import Cause, InvalidSpec, JobSpec, JobState, Rejected, Unsupported
from tests.backends.slurm.routes import finish, lines, until

pytestmark = pytest.mark.slow


async def test_the_environment_is_usable_the_same_everywhere_and_not_the_waiters(routes, monkeypatch):
    for name in ("WAITERS_OWN", "SLURM_WAITERS_OWN", "SBATCH_PARTITION", "SQUEUE_USERS", "SLURM_JWT", "SLURM_JOB_ID"):
        monkeypatch.setenv(name, "nobody")
    script = "#!/bin/bash\n#SBATCH -J mine -c 2 --export=ALL,FROM_HEADER=1\n"
    script += "env; srun printenv FROM_HEADER; printenv KEY >made"

    async def scenario(cluster, route):
        status, output = await finish(cluster, script=script, secrets={"KEY": "two\nlines '$x"})
        env = dict(line.split("=", 1) for line in output if "=" in line)
        assert (status.state, status.name, output[-1]) == (JobState.SUCCEEDED, "mine", "1")
        assert (env["USER"], env["HOME"]) == (route.user, {"root": "/root", "labuser": "/tmp"}[route.user])
        assert "/usr/bin" in env["PATH"].split(":")
        assert env["PWD"] == env["SLURM_SUBMIT_DIR"] == str(route.workdir)
        assert (env["SLURM_JOB_NAME"], env["SLURM_CPUS_PER_TASK"], env["KEY"]) == ("mine", "2", "two")
        # What is read back is masked, so the job leaves the secret in a file.
        assert ("***" in output, (route.workdir / "made").read_text()) == (True, "two\nlines '$x\n")
        assert "nobody" not in env.values()
        assert "'$x" not in await route.run("scontrol", "write", "batch_script", status.handle.id, "-")
        assert not [path for path in route.workdir.rglob("*") if path.stat().st_mode & stat.S_IWOTH]
        return {name for name in env if not name.startswith(("SLURM", "HYDRA", "I_MPI", "OMPI", "PRTE", "MAIL"))}

    first, *others = await routes.each(scenario)
    assert others == [first] * len(others)


async def test_failures_name_their_cause(routes):
    async def scenario(cluster, route):
        specs = ({"command": "exit 137"}, {"command": "kill -9 $$"}, {"script": "#!/bin/sh\n#SBATCH -o /proc/%j/x\n"})
        ended = [status for status, _ in await asyncio.gather(*(finish(cluster, **spec) for spec in specs))]
        assert [(status.state, status.cause, status.exit_code) for status in ended] == [
            (JobState.FAILED, Cause.EXIT_CODE, 137),
            (JobState.FAILED, Cause.SIGNAL, 137),
            (JobState.FAILED, Cause.NEVER_STARTED, None),
        ]
        assert "SIGKILL" in ended[1].reason
        assert "must exist and be writable" in ended[2].reason

    await routes.each(scenario)


async def test_impossible_jobs_get_one_clear_error_and_submit_nothing(routes):
    async def scenario(cluster, route):
        name = uuid.uuid4().hex
        for fields, error, words in (
            ({"partition": "nowhere"}, Rejected, "[Ii]nvalid partition"),
            ({"options": {"slurm": {"reservation": "none"}}}, Rejected, "reservation"),
            ({"options": {"slurm": {"dependency": "singleton"}}}, InvalidSpec, "singleton"),
            ({"options": {"slurm": {"dependency": "afterok:987654"}}}, Rejected, "987654"),
            ({"options": {"slurm": {"export": "UNSET"}}}, InvalidSpec, "give UNSET in env"),
            ({"workdir": "/proc/version/work"}, Rejected, "/proc/version"),
        ):
            with pytest.raises(error, match=words):
                await cluster.submit(JobSpec(command="true", name=name, **fields))
        assert not route.lab.jobs_named(name)

    await routes.each(scenario)


async def test_resources_arrive_and_usage_comes_back(routes):
    async def scenario(cluster, route):
        fields = {"cpus": 2, "memory": "300M", "gpus": 1, "gpu_type": "fake", "time_limit": "4m", "partition": "short"}
        options = {"slurm": {"constraint": "lab", "qos": "normal", "comment": "kept"}}
        status, output = await finish(cluster, command="echo $CUDA_VISIBLE_DEVICES", options=options, **fields)
        shown = await route.show(status.handle.id)
        assert (shown["TimeLimit"], shown["Features"], shown["Comment"]) == ("00:04:00", "lab", "kept")
        assert output[0].isdigit()
        assert (status.nodes, status.native["partition"]) == (("lab1",), "short")
        assert status.submitted_at <= status.started_at <= status.ended_at

        async def usage():
            return (used := (await cluster.status(status.handle)).usage).cpu_seconds and used

        used = await until(usage)
        assert (used.cpus, used.memory) == (2, 300 * 2**20)

    await routes.each(scenario)


async def test_output_patterns_and_a_separate_error_file_survive(routes):
    header = "#!/bin/sh\n#SBATCH -J 'my 100%'\n#SBATCH -o logs/%x-%u-%6j-%N.out -e logs/%j.err\n"

    async def scenario(cluster, route):
        script = header + """echo out; printf 'bad \\377 byte' >&2; echo 7 >"$GRID_RESULT"; exit 2"""
        status, output = await finish(cluster, script=script, workdir="new/deep")
        job = status.handle.id
        assert (output, status.result) == (["out", "bad \ufffd byte"], 7)
        names = {path.name for path in (route.workdir / "new/deep/logs").iterdir()}
        assert names == {f"my 100%-{route.user}-{job.zfill(6)}-localhost.out", f"{job}.err"}
        assert await lines(cluster, await cluster.attach(job)) == output

    await routes.each(scenario)


async def test_a_script_on_the_cluster_keeps_its_header_and_takes_arguments(routes):
    async def scenario(cluster, route):
        text = '#!/bin/bash\r\n#SBATCH -J there -a 3,4 -c 2\r\necho "$1 $GRID_ARRAY_INDEX $SLURM_CPUS_ON_NODE"\r\n'
        (route.workdir / "job.sh").write_bytes(text.encode())
        spec, key = JobSpec(script_path="job.sh", args=["a b"]), uuid.uuid4().hex
        status = await cluster.wait(await cluster.submit(spec, key))
        assert (status.name, await lines(cluster, status.handle)) == ("there", ["[3] a b 3 2", "[4] a b 4 2"])
        assert await cluster.submit(spec, key) == status.handle
        with pytest.raises(InvalidSpec, match="no file .*missing.sh"):
            await cluster.submit(JobSpec(script_path="missing.sh"))

    await routes.each(scenario)


async def test_a_sample_sheet_runs_with_a_cap_and_tolerated_failures_are_named(routes):
    async def scenario(cluster, route):
        rows = [{"SAMPLE": "a"}, {"SAMPLE": "bad"}, {"SAMPLE": "c"}]
        command = '[ "$SAMPLE" != bad ] && echo "\\"$SAMPLE\\"" >"$GRID_RESULT"'
        outcome = await gridjobs.arun(
            JobSpec(command=command, array=rows, max_parallel=2), on=cluster, allow_failures=1
        )
        assert (outcome.result, outcome.failed_indices) == (["a", None, "c"], (1,))
        assert (await route.show(f"{outcome.handle.id}_2"))["ArrayTaskThrottle"] == "2"
        element = await cluster.status(await cluster.attach(f"{outcome.handle.id}_1"))
        assert (element.state, element.exit_code, element.elements) == (JobState.FAILED, 1, None)

    await routes.each(scenario)


async def test_an_element_that_is_cancelled_in_the_queue_does_not_hang_the_array(routes):
    async def scenario(cluster, route):
        handle = await cluster.submit(JobSpec(command="true", array=3, options={"slurm": {"hold": True}}))
        await cluster.status(handle)
        await route.run("scancel", f"{handle.id}_1")
        await cluster.release(handle)
        states = [element.state for element in (await cluster.wait(handle)).elements.values()]
        assert states == [JobState.SUCCEEDED, JobState.CANCELLED, JobState.SUCCEEDED]

    await routes.each(scenario, lost_after=1)


async def test_files_are_staged_in_and_out(routes, tmp_path):
    (tmp_path / "in.txt").write_text("shout")

    async def scenario(cluster, route):
        target = tmp_path / uuid.uuid4().hex / "out.txt"
        files = {"inputs": [tmp_path / "in.txt"], "outputs": {"out": target, "*.txt": target.parent}}
        await gridjobs.arun(JobSpec(command="tr a-z A-Z <in.txt | tee out >more.txt", **files), on=cluster)
        assert {path.name: path.read_text() for path in target.parent.iterdir()} == {
            "out.txt": "SHOUT",
            "more.txt": "SHOUT",
        }

    await routes.each(scenario)


async def test_a_failed_dependency_ends_the_job(routes):
    async def scenario(cluster, route):
        first = await cluster.submit(JobSpec(command="false"))
        status, _ = await finish(cluster, command="true", options={"slurm": {"dependency": f"afterok:{first.id}"}})
        assert (status.state, status.cause) == (JobState.FAILED, Cause.NEVER_STARTED)
        assert "depends on" in status.reason

    await routes.each(scenario)


async def test_hold_release_signal_and_a_cancel_from_outside(routes):
    async def scenario(cluster, route):
        command = "trap 'echo caught' USR1; echo ready; while :; do sleep 1 & wait; done"
        gate = await cluster.submit(JobSpec(command="true", partition="closed"))
        handle = await cluster.submit(
            JobSpec(command=command, options={"slurm": {"dependency": f"afterany:{gate.id}"}})
        )
        await cluster.hold(handle)
        await cluster.cancel(gate)
        assert (await cluster.status(handle)).state is JobState.QUEUED
        assert (await route.show(handle.id))["Priority"] == "0"
        await cluster.release(handle)
        async for line in cluster.logs(handle, follow=True):
            if line == "ready":
                await cluster.signal(handle, "USR1")
            elif line == "caught":
                await route.run("scancel", handle.id)
        status = await cluster.wait(handle)
        assert (status.state, status.exit_code) == (JobState.CANCELLED, None)

    await routes.each(scenario)


async def test_suspend_resume_and_requeue_where_slurm_allows_them(routes):
    async def scenario(cluster, route):
        handle = await cluster.submit(JobSpec(command="sleep 300"))
        await cluster.wait(handle, until="running")
        if route.is_rest or route.user != "root":
            with pytest.raises(Unsupported, match="suspend"):
                await cluster.suspend(handle)
        else:
            await cluster.suspend(handle)
            assert (await cluster.status(handle)).state is JobState.SUSPENDED
            await cluster.resume(handle)
            assert (await cluster.status(handle)).state is JobState.RUNNING
        if route.is_rest:
            with pytest.raises(Unsupported, match="requeue"):
                await cluster.requeue(handle)
        else:
            await cluster.requeue(handle)
            assert "requeued" in (await cluster.wait(handle, until="queued")).reason
        await cluster.cancel(handle)

    await routes.each(scenario)


async def test_a_handle_whose_id_now_names_another_job_neither_succeeds_nor_kills(routes):
    async def scenario(cluster, route):
        other = await cluster.submit(JobSpec(command="true", partition="closed"))
        stale = str(other).replace(other.refs[0].token, "g1aaaaaaaaaaaaaa")
        await cluster.cancel(stale)
        assert (await cluster.wait(stale)).state is JobState.LOST
        assert (await cluster.status(other)).state is JobState.QUEUED
        await route.run("scontrol", "update", f"job={other.id}", "name=renamed")
        assert (await cluster.status(other)).name == "renamed"
        await cluster.cancel(other)
        assert (await cluster.wait(other)).state is JobState.CANCELLED

    await routes.each(scenario, lost_after=0.2)


async def test_two_users_do_not_share_a_key_or_cancel_each_other(routes):
    key, spec = uuid.uuid4().hex, JobSpec(command="true", partition="closed")
    for mine, theirs in (("24-rest-root", "24-ssh-labuser"), ("22-ssh-root", "22-rest-labuser")):
        async with routes(mine).connect() as me, routes(theirs).connect() as other:
            first, second = await me.submit(spec, key), await other.submit(spec, key)
            assert first.id != second.id
            with pytest.raises(Rejected, match="denied"):
                await other.cancel(first)
            await asyncio.gather(me.cancel(first), me.cancel(second))
            assert {(await me.wait(handle)).state for handle in (first, second)} == {JobState.CANCELLED}


async def test_listings_page_and_filter(routes):
    async def scenario(cluster, route):
        name = uuid.uuid4().hex
        specs = (
            JobSpec(name=name, command="exit 4", partition="short", options={"slurm": {"constraint": "lab"}}),
            JobSpec(name=name, command="true", array=2),
            JobSpec(name=name, command="true", partition="closed"),
        )
        handles = [await cluster.submit(spec) for spec in specs]
        failed, array, queued = (handle.id for handle in handles)
        await asyncio.gather(*map(cluster.wait, handles[:2]))

        async def ids(listing, **filters):
            return [status.handle.id for status in await listing(name=name, since="30m", **filters)]

        assert await ids(cluster.jobs, limit=2) == [queued, array]
        assert await ids(cluster.jobs, limit=2, offset=2) == [failed]
        same = {"user": route.user, "group": route.user, "qos": "normal", "cluster": "lab"}
        expected = (
            (same, [queued, array, failed]),
            ({"user": "*", "state": "failed", "exit_code": 4, "node": "lab1"}, [failed]),
            ({"partition": "short", "constraints": "lab"}, [failed]),
            *(({name: "other"}, []) for name in ("group", "account", "qos", "reservation", "wckey")),
            ({"until": "20m"}, []),
        )
        found = await asyncio.gather(*(ids(cluster.history, **filters) for filters, _ in expected))
        assert found == [wanted for _, wanted in expected]
        await cluster.cancel(handles[2])

    await routes.each(scenario, ["24-rest-root", "24-ssh-labuser", "22-rest-labuser", "22-commands-root"])
