"""The closing line in Cloud Logging, and each task's own folder."""

import asyncio

import pytest

import gridjobs
from gridjobs import InvalidSpec, JobState
from gridjobs.backends.google_batch import render
from tests.backends.google_batch.helpers import job
from tests.support.unsealed import unsealed_script
from tests.support.waiting import TIMEOUT, finish, lines_of, until

pytestmark = pytest.mark.slow
ANSWER = 'echo 42 >"$GRID_RESULT"'
MOUNTS = {"mounts": {"/mnt/disks/work": "gs://work"}}


@pytest.fixture
async def patient(connect):
    """Its wait for a closing line would outlast the test."""
    async with connect(lost_after=3600) as cluster:
        yield cluster


async def test_a_log_that_is_later_than_log_delay_is_waited_for_or_named(server, connect):
    server.quirks.log_delay = 1
    async with connect() as cluster:
        status = await finish(cluster, job(f"echo hello; {ANSWER}", array=2))
    # Lines show out of order, so a closing line does not vouch for those before it; only log_delay does.
    async with connect(log_delay=1) as cluster:
        assert (status.result, await lines_of(cluster, status.handle)) == ([42, 42], ["[0] hello", "[1] hello"])
    server.quirks.log_delay = 3600
    async with connect(lost_after=0.2) as cluster:
        status = await finish(cluster, job(ANSWER))
    assert (status.state, "any result is missing" in status.warning) == (JobState.SUCCEEDED, True)


@pytest.mark.parametrize(("late", "fields"), [("] 42", {}), ("] 42", {"array": 2}), (".0 end] ", {"tasks": 2})])
async def test_a_line_that_shows_after_a_later_one_is_waited_for(server, patient, late, fields):
    server.quirks.withheld_lines = late
    handle = await patient.submit(job(ANSWER, **fields))
    ending = asyncio.create_task(patient.wait(handle, TIMEOUT))
    await until(lambda: server.reads_with_lines_withheld > 2 or ending.done())
    server.quirks.withheld_lines = ""
    status = await ending
    assert (status.state, status.result) == (JobState.SUCCEEDED, [42, 42] if "array" in fields else 42)
    assert not status.warning


async def test_nothing_waits_without_a_log_or_for_a_failure_that_is_not_the_scripts(patient, caplog):
    native = {"task_groups": [{"task_spec": {"runnables": [{"script": {"text": "true"}}]}}]}
    specs = [
        job(None, {"job": native}),
        job(ANSWER, {"job": {"logs_policy": {"destination": "PATH", "logs_path": "/tmp/log"}}}),
        job("true", {"prologue": "exit 3"}),
        job("true", {"epilogue": "exit 4"}),
        job("kill -9 $PPID"),
        job("[ $GRID_RANK = 0 ] || exit 5; sleep 0.3", tasks=2, nodes=1),
    ]
    statuses = await asyncio.gather(*(finish(patient, spec) for spec in specs))
    assert [status.exit_code for status in statuses] == [0, 0, 3, 4, 137, 5]
    assert (statuses[0].reason, statuses[1].reason, caplog.text) == ("", "", "")


@pytest.mark.parametrize(("line", "result"), [("true", None), (ANSWER, 42)])
async def test_a_job_of_an_earlier_release_is_read_as_before(patient, monkeypatch, line, result):
    with monkeypatch.context() as patch:
        patch.setattr(render, "job_script", unsealed_script)
        await patient.submit(job(line), "key")
    status = await finish(patient, job(line), "key")
    assert (status.handle.refs[0].sealed, status.exit_code, status.result, status.reason) == (False, 0, result, "")


@pytest.mark.parametrize("fields", [{}, {"image": "i"}, {"image": "i", "env": {"A": "a" * 70_000, "B": "b" * 70_000}}])
async def test_a_job_that_is_found_by_its_key_is_known_to_be_sealed(server, cluster, fields):
    server.paused = True
    assert [(await cluster.submit(job("true", **fields), "key")).refs[0].sealed for _ in range(2)] == [True, True]


@pytest.mark.parametrize(("scratch", "folders"), [(None, 0), ("/no/mount", 0), ("/mnt/disks/work/all", 2)])
async def test_tasks_and_elements_with_the_same_file_names_keep_apart(server, connect, scratch, folders):
    def spec(name):
        (server.bucket("b") / name).write_text(name)
        line = "echo $GRID_ARRAY_INDEX >>in; sleep 0.3; mkdir out; cp in out/$GRID_ARRAY_INDEX"
        return job(line, MOUNTS, array=2, inputs={"in": f"gs://b/{name}"}, outputs={"out": f"gs://b/out/{name}/"})

    work = server.bucket("work")
    async with connect(scratch=scratch) as cluster:
        await asyncio.gather(*(gridjobs.arun(spec(name), on=cluster) for name in "ab"))
    made = {path.parent.name + path.name: path.read_text() for path in server.bucket("b").glob("out/*/*")}
    assert (made, len(list(work.glob("all/*")))) == ({name: f"{name}\n" for name in ("a0", "a1", "b0", "b1")}, folders)


def test_files_are_not_copied_through_a_mounted_folder_that_all_tasks_share(connect):
    cluster, staged = connect(workdir="/mnt/disks/work"), job("true", MOUNTS, inputs=["gs://b/in"])
    with pytest.raises(InvalidSpec, match="scratch"):
        cluster.render(staged)
    for spec in (job("true", MOUNTS), staged.replace(workdir="/mnt/disks/work/mine")):
        cluster.render(spec)
