"""Jobs that really run on the stand-in, and what Google may do to them."""

import asyncio
import logging

import pytest
from google.cloud import batch_v1
from grpc import StatusCode as Code

import gridjobs
from gridjobs import AuthError, Cause, JobFailed, JobNotFound, JobState, Rejected, Unavailable
from gridjobs.backends.google_batch import client, poll
from tests.backends.google_batch.helpers import job
from tests.support.google_batch_standin.job import JOB, TASK
from tests.support.waiting import TIMEOUT, finish, lines_of, until

pytestmark = pytest.mark.slow


async def test_containers_scripts_and_script_paths(server, cluster):
    (server.bucket("code") / "run.sh").write_text("echo from a path $1\n")
    server.secrets["projects/p/secrets/s/versions/1"] = "sesame"
    secret = {"secret_variables": {"WORD": "projects/p/secrets/s/versions/1"}}
    specs = {
        "a b sesame": job(["sh", "-c", 'echo "$0 $WORD"', "a b"], secret, image="debian:12"),
        "from a script x": job(script="#!/bin/sh\r\necho from a script $1\r\n", args=["x"]),
        "from a path y": job(
            None, {"mounts": {"/mnt/disks/c": "gs://code"}}, script_path="/mnt/disks/c/run.sh", args=["y"]
        ),
        "long": job(script=f"# {'x' * 200_000}\necho long", image="debian:12"),
    }
    for line, status in zip(specs, await asyncio.gather(*(finish(cluster, s) for s in specs.values())), strict=True):
        assert (status.state, await lines_of(cluster, status.handle)) == (JobState.SUCCEEDED, [line])


async def test_a_status_names_the_job_as_google_and_the_user_do(server, cluster):
    status = await finish(cluster, job("true", name="My.Task", cpus=3))
    native = server.created[0].message
    assert (status.name, status.native["name"], status.native["uid"]) == ("My.Task", native.name, native.uid)
    assert status.url.endswith(f"/regions/us-central1/jobs/{status.handle.id}?project=test-project")
    assert status.submitted_at <= status.started_at <= status.ended_at
    assert status.usage.cpus == 3
    for name in (native.name, native.name.replace("123456789", "test-project")):
        assert (await cluster.attach(name)).id == status.handle.id
    for name in (native.name.replace("123456789", "other"), native.name.replace("us-central1", "asia-east1"), "a/b c"):
        with pytest.raises(JobNotFound):
            await cluster.attach(name)


async def test_the_epilogue_runs_after_a_failure(cluster):
    status = await finish(cluster, job("echo main; exit 4", {"prologue": "echo first", "epilogue": "echo last"}))
    assert (status.exit_code, await lines_of(cluster, status.handle)) == (4, ["first", "main", "last"])
    assert status.nodes == ("zones/us-central1-a/instances/1000",)
    assert status.reason.startswith("task 0: Task state is updated from RUNNING to FAILED")


async def test_a_whole_native_job_runs_as_it_is(server, cluster):
    runnable = {
        "container": {"imageUri": "busybox", "entrypoint": "sh", "commands": ["-c", "echo $A$BATCH_TASK_INDEX"]}
    }
    native = {"taskGroups": [{"taskCount": "2", "taskSpec": {"runnables": [runnable]}}]}
    status = await finish(cluster, job(None, {"job": native}, env={"A": "task "}))
    assert (status.state, server.count()["ListLogEntries"]) == (JobState.SUCCEEDED, 0)
    assert sorted(await lines_of(cluster, status.handle)) == ["task 0", "task 1"]


async def test_inputs_outputs_and_a_new_bucket(server, cluster):
    (server.bucket("in") / "a b.txt").write_text("1")
    (share := server.root / "nfs/filer/export/ref").mkdir(parents=True)
    (share / "r").write_text("2")
    files = {
        "inputs": {"x/a": "gs://in/a b.txt", "ref": "nfs://filer/export/ref/", "one": "nfs://filer/export/ref/r"},
        "outputs": {"out": "gs://new/results/"},
    }
    spec = job("mkdir out; cat x/a ref/r one >out/$GRID_ARRAY_INDEX", image="i", array=2, **files)
    refused = await finish(cluster, spec)
    assert (refused.cause, "bucket new does not exist" in refused.elements[0].reason) == (Cause.NEVER_STARTED, True)
    for _ in range(2):
        status = await finish(cluster, spec.replace(options={"google_batch": {"create_buckets": True}}))
        assert status.state is JobState.SUCCEEDED
    assert {f.name: f.read_text() for f in (server.bucket("new") / "results").iterdir()} == {"0": "122", "1": "122"}
    assert [request.json()["location"] for request in server.storage.requests if request.body] == ["us-central1"]


@pytest.mark.parametrize("side", ["inputs", "outputs"])
async def test_a_missing_file_is_a_staging_failure(server, cluster, side):
    server.bucket("b")
    with pytest.raises(JobFailed, match=f"cannot copy the {side[:-1]}") as failure:
        await gridjobs.arun(job("true", **{side: ["gs://b/absent"]}), on=cluster)
    assert failure.value.outcome.cause is Cause.STAGING


async def test_checkpoints_go_on_from_a_mount(server, cluster):
    server.bucket("saved")
    line = 'cd "$GRID_CHECKPOINT_DIR"; [ -e half ] || { touch half; exit 75; }'
    spec = job(line, {"mounts": {"/mnt/disks/saved": "gs://saved"}}, time_limit="1h")
    with pytest.raises(gridjobs.InvalidSpec, match="under one of the mounts"):
        await gridjobs.arun(spec, on=cluster, checkpoint=True)
    outcome = await gridjobs.arun(spec, on=cluster, checkpoint={"dir": "/mnt/disks/saved/run"})
    assert (outcome.state, len(server.created)) == (JobState.SUCCEEDED, 2)


async def test_an_array_is_one_job_with_a_cap(server, cluster, tmp_path):
    server.quirks.page_cap = 2
    line = f'mkdir {tmp_path}/busy && printf \'"%s"\' $S >"$GRID_RESULT" && rmdir {tmp_path}/busy'
    status = await finish(cluster, job(line, array=[{"S": s} for s in "abc"], max_parallel=1))
    assert (status.result, len(server.created), server.created[0].group.parallelism) == (["a", "b", "c"], 1, 1)


async def test_only_failed_elements_run_again(server, cluster):
    line = 'case $GRID_ATTEMPT.$GRID_ARRAY_INDEX in 1.3|1.7) exit 9;; esac; echo $GRID_ATTEMPT >"$GRID_RESULT"'
    outcome = await gridjobs.arun(job(line, array=10), on=cluster, resubmit={"exit_codes": [9], "delay": 0})
    assert outcome.result == [1, 1, 1, 2, 1, 1, 1, 2, 1, 1]
    assert [made.group.task_count for made in server.created] == [10, 2]


async def test_a_failed_array_waits_for_its_tasks_to_be_known(server, connect, monkeypatch):
    server.paused = server.quirks.tasks_unknown = True
    async with connect(retry_for=0, lost_after=0) as cluster:
        handle = await cluster.submit(job("true", array=2))
        (made,) = server.created
        made.move(JOB.RUNNING)
        made.end_task(0, 0)
        made.end_task(1, 3)
        made.conclude()
        with pytest.raises(Unavailable, match="which of its elements"):
            await cluster.status(handle)
        server.quirks.tasks_unknown = False
        assert [item.exit_code for item in (await cluster.status(handle)).elements.values()] == [0, 3]
        server.quirks.tasks_unknown = True
        monkeypatch.setattr(poll, "_TASKS_PATIENCE", 0)
        assert (await cluster.status(handle)).state is JobState.FAILED


async def test_a_role_that_may_not_list_tasks_still_sees_a_failure(server, cluster):
    server.fail("ListTasks", Code.PERMISSION_DENIED, times=1000)
    handle = await cluster.submit(job("exit 3"))
    await until(lambda: server.created[0].state == JOB.FAILED)
    assert (await cluster.status(handle)).exit_code == 3


async def test_an_array_ends_only_when_its_job_does(server, cluster):
    server.paused = True
    handle = await cluster.submit(job("true", array=2))
    (made,) = server.created
    made.move(JOB.RUNNING)
    for index in range(2):
        made.end_task(index, 0)
    assert (await cluster.status(handle)).state is JobState.RUNNING
    made.move(JOB.FAILED)
    assert (await cluster.status(handle)).state is JobState.FAILED


async def test_cancelling_an_array_keeps_what_has_ended(cluster, server):
    handle = await cluster.submit(job('[ "$GRID_ARRAY_INDEX" = 0 ] || sleep 300', array=3, max_parallel=1))
    await until(lambda: server.created[0].tasks[1].status.state == TASK.RUNNING)
    await cluster.cancel(handle)
    status = await cluster.wait(handle, TIMEOUT)
    assert [item.state for item in (status, *status.elements.values())] == [
        "cancelled",
        "succeeded",
        *["cancelled"] * 2,
    ]


async def test_ranks_and_mpi(server, cluster):
    line = 'echo $GRID_RANK $GRID_NODE_RANK $GRID_NODES $GRID_HEAD_ADDR $(wc -l <"$BATCH_HOSTS_FILE")'
    line += '; echo $GRID_RANK >"$GRID_RESULT"'
    each, once = [await finish(cluster, job(line, {"mpi": mpi}, tasks=4, nodes=2)) for mpi in (False, True)]
    assert sorted(await lines_of(cluster, each.handle)) == [f"{rank} {rank // 2} 2 localhost 2" for rank in range(4)]
    assert await lines_of(cluster, once.handle) == ["0 0 2 localhost 2"]
    assert (each.result, once.state, server.created[1].group.permissive_ssh) == (0, JobState.SUCCEEDED, True)


async def test_a_failed_mpirun_does_not_leave_the_other_machines_waiting(server, cluster):
    server.quirks.barriers_break = False
    assert (await finish(cluster, job("exit 3", {"mpi": True}, nodes=2))).exit_code == 3


@pytest.mark.parametrize("tasks_unknown", [False, True])
async def test_reserved_codes_become_causes(server, cluster, tasks_unknown):
    server.quirks.tasks_unknown = tasks_unknown
    causes = {50000: "unknown", 50001: "preempted", 50005: "time_limit"} | dict.fromkeys(
        (50002, 50003, 50004, 50006), "node_failure"
    )
    for code, cause in causes.items():
        handle = await cluster.submit(job("sleep 300"))
        server.jobs[handle.id].interrupt(code)
        status = await cluster.wait(handle, TIMEOUT)
        assert (status.state, status.cause, status.exit_code) == (JobState.FAILED, cause, None)
        assert str(code) in status.reason


async def test_more_time_after_the_time_limit(server, cluster):
    spec = job('[ "$GRID_ATTEMPT" = 2 ] || sleep 300', time_limit="1s")
    outcome = await gridjobs.arun(spec, on=cluster, resubmit={"time_factor": 100})
    assert outcome.jobs[0].cause is Cause.TIME_LIMIT
    assert [made.group.task_spec.max_run_duration.seconds for made in server.created] == [1, 100]


@pytest.mark.parametrize("array", [None, 1])
async def test_a_preemption_that_batch_retries_is_a_success(server, cluster, array):
    spec = job('[ "$BATCH_TASK_RETRY_ATTEMPT" = 1 ] || sleep 300', {"retries": 1}, spot=True, array=array)
    handle = await cluster.submit(spec)
    server.created[0].interrupt(50001)
    status = await cluster.wait(handle, TIMEOUT)
    assert (status.state, status.cause, status.exit_code, len(server.created)) == (JobState.SUCCEEDED, None, 0, 1)
    assert "50001" in str(server.created[0].tasks[0])


async def test_a_quota_wait_is_logged_once_and_ends_at_the_queue_timeout(server, cluster, caplog):
    caplog.set_level(logging.INFO, "gridjobs")
    server.paused = True
    run = asyncio.create_task(gridjobs.arun(job("true"), on=cluster))
    await until(lambda: server.created)
    for count in range(1, 4):
        server.created[0].event(
            f"Batch Error: code - CODE_GCE_QUOTA_EXCEEDED, description - error count is {count}, latest message "
            f"example: Instance 'vm-{count}' creation failed: Quota 'N2_CPUS' exceeded.  Limit: 24.0"
        )
        polls = server.count()["GetJob"]
        await until(lambda polls=polls: server.count()["GetJob"] > polls + 1)
    server.cancel(server.created[0])
    with pytest.raises(JobFailed, match="was cancelled"):
        await run
    assert caplog.text.count("CODE_GCE_QUOTA_EXCEEDED: Quota 'N2_CPUS' exceeded") == 1
    with pytest.raises(JobFailed, match="queue"):
        await gridjobs.arun(job("true"), on=cluster, queue_timeout=0.1)
    assert server.created[1].state in (JOB.CANCELLATION_IN_PROGRESS, JOB.CANCELLED)


async def test_an_unknown_state_is_not_final(server, cluster):
    server.paused = True
    handle = await cluster.submit(job("true"))
    server.created[0].move(42)
    status = await cluster.status(handle)
    assert (status.state.ended, status.reason) == (False, "Batch reports the state 42")


async def test_cancel_keeps_the_record_and_delete_frees_the_key(server, connect):
    server.quirks.id_rest = 0.3
    async with connect(lost_after=0) as cluster:
        first = await cluster.submit(job("sleep 300"), "key")
        await asyncio.gather(cluster.cancel(first), cluster.cancel(first))
        assert (await cluster.wait(first, TIMEOUT)).state is JobState.CANCELLED
        assert await cluster.submit(job("sleep 300"), "key") == first
        await cluster.delete(first)
        second = await cluster.submit(job("sleep 300"), "key")
        assert (second.id, len(server.created)) == (first.id, 2)
        # The old handle must not reach the new job that has its id.
        await cluster.cancel(first)
        await cluster.delete(first)
        assert (await cluster.wait(first, TIMEOUT)).state is JobState.LOST
        assert (await cluster.status(second)).state is JobState.RUNNING


async def test_other_owners_jobs_are_out_of_reach(server, connect):
    server.paused = True
    async with connect(owner="Team A") as ours, connect(owner="b") as theirs, connect() as anyone:
        mine = await ours.submit(job("true", labels={"Run": "1"}), "mine")
        await ours.submit(job("true"))
        other = await theirs.submit(job("true"), "theirs")
        for act in (ours.status, ours.cancel, ours.delete, ours.wait):
            with pytest.raises(Rejected, match="does not belong to the owner 'Team A'"):
                await asyncio.wait_for(act(other), TIMEOUT)
        with pytest.raises(Rejected, match="does not belong"):
            await ours.submit(job("true"), "theirs")
        assert [status.handle.id for status in await ours.jobs(labels={"Run": "1"}, until="2100-01-01")] == [mine.id]
        assert (len(await anyone.jobs()), server.jobs[other.id].state) == (3, JOB.QUEUED)
        server.quirks.page_cap, before = 1, server.count()["ListJobs"]
        assert (len(await theirs.jobs()), server.count()["ListJobs"] - before) == (1, 1)


@pytest.mark.parametrize("replay", ["original", "exists"])
async def test_one_job_per_key_although_listings_lag_and_replies_are_lost(server, connect, replay):
    server.quirks.list_delay, server.quirks.replay = 3600, replay
    server.fail("CreateJob", Code.DEADLINE_EXCEEDED, after=True)
    async with connect() as one, connect(weight=2) as two:
        handles = await asyncio.gather(*(cluster.submit(job("true"), "key") for cluster in (one, two)))
        with pytest.raises(Rejected, match="another spec"):
            await one.submit(job("false"), "key")
        more = await one.submit(job("true"))
        statuses = await asyncio.gather(*(one.wait(handle, TIMEOUT) for handle in (*handles, more)))
    assert (handles[0], len(server.created), {status.state for status in statuses}) == (handles[1], 2, {"succeeded"})


async def test_a_wished_id_is_used_while_it_is_free(server, cluster):
    server.quirks.list_delay = 3600
    spec = job("true", {"job_id": "nightly"}, name="nightly")
    ids = [(await cluster.submit(spec, key)).id for key in ("monday", "tuesday", "monday", "tuesday")]
    assert (ids[0], ids[1][:10], ids[2:], len(server.created)) == ("nightly", "nightly-g1", ids[:2], 2)


async def test_a_job_from_elsewhere(server, cluster):
    native = batch_v1.Job(task_groups=[{"task_spec": {"runnables": [{"script": {"text": "exit 5"}}]}}])
    server.add("theirs", batch_v1.Job.pb(native))
    status = await cluster.wait(handle := await cluster.attach("theirs"), TIMEOUT)
    assert (status.name, status.exit_code) == ("theirs", 5)
    with pytest.raises(gridjobs.Unsupported, match="logs_policy"):
        await lines_of(cluster, handle)


async def test_waits_ride_out_errors_and_refused_filters(server, cluster):
    handles = [await cluster.submit(job(f"exit {code}")) for code in (0, 3)]
    for code in (Code.DEADLINE_EXCEEDED, Code.RESOURCE_EXHAUSTED, Code.UNAVAILABLE):
        server.fail("ListJobs", code)
    server.quirks.no_time_filter = True
    statuses = await asyncio.gather(*(cluster.wait(handle, TIMEOUT) for handle in handles))
    assert ([status.exit_code for status in statuses], server.faults_made) == ([0, 3], 3)


@pytest.mark.parametrize("quirk", [{"unreachable": True}, {"reads_per_minute": 0, "quota_counts_jobs": True}])
async def test_nothing_is_created_while_the_key_cannot_be_looked_up(server, connect, quirk):
    vars(server.quirks).update(quirk)
    async with connect(retry_for=0) as cluster:
        with pytest.raises(Unavailable):
            await cluster.submit(job("true"), "key")
    assert not server.created


async def test_a_refused_job_does_not_stop_the_connection_but_a_refused_sign_in_does(server, cluster):
    server.fail("CreateJob", Code.PERMISSION_DENIED)
    with pytest.raises(Rejected, match="PERMISSION_DENIED"):
        await cluster.submit(job("true"))
    handle = await cluster.submit(job("true"))
    server.fail("GetJob", Code.UNAUTHENTICATED)
    for _ in range(2):
        with pytest.raises(AuthError):
            await cluster.status(handle)
    assert server.count()["GetJob"] == 1


async def test_a_sign_in_that_cannot_be_renewed_is_made_afresh(server, connect, monkeypatch):
    """gRPC calls this an outage. Signing in again tells a refusal from one, and picks up a new key."""
    answers = [None, None, AuthError("revoked")]

    def sign_in(settings):
        if error := answers.pop(0):
            raise error

    monkeypatch.setattr(client, "sign_in", sign_in)
    server.paused, server.fault_words = True, "Getting metadata from plugin failed with error: invalid_grant"
    async with connect() as cluster:
        handle = await cluster.submit(job("true"))
        server.fail("GetJob", Code.UNAVAILABLE)
        assert ((await cluster.status(handle)).state, len(answers)) == (JobState.QUEUED, 1)
        server.fail("GetJob", Code.UNAVAILABLE)
        with pytest.raises(AuthError, match="revoked"):
            await cluster.status(handle)


async def test_google_is_unreachable_during_a_submit_and_a_wait(server, cluster, caplog):
    handle = await cluster.submit(job("true"))
    with server.down():
        both = asyncio.gather(cluster.wait(handle, TIMEOUT), finish(cluster, job("true")))
        await until(lambda: "Still waiting" in caplog.text and "trying again" in caplog.text)
    assert ([status.state for status in await both], len(server.created)) == (["succeeded"] * 2, 2)


async def test_twenty_jobs_through_faults(server, cluster):
    server.fault_rate = 0.1

    async def one(number):
        return await cluster.wait(await cluster.submit(job(f"exit {number % 3}"), f"key {number}"), TIMEOUT)

    statuses = await asyncio.gather(*map(one, range(20)))
    assert [status.exit_code for status in statuses] == [number % 3 for number in range(20)]
    assert {s.handle.id: s.native["state"] for s in statuses} == {m.id: JOB(m.state).name for m in server.created}
    assert (len(server.created), server.faults_made > 0) == (20, True)
