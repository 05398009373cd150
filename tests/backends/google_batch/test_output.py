"""Output from Cloud Logging."""

import asyncio

import pytest
from grpc import StatusCode as Code

import gridjobs
from gridjobs import JobState
from gridjobs.backends.google_batch import logs
from tests.backends.google_batch.helpers import job
from tests.support.google_batch_standin.job import JOB
from tests.support.google_batch_standin.server import PROJECT, PROJECT_NUMBER
from tests.support.waiting import TIMEOUT, finish, lines_of

pytestmark = pytest.mark.slow


async def running(server, cluster, **fields):
    """Return a job whose output and end the test makes itself."""
    server.paused = True
    handle = await cluster.submit(job("true", **fields))
    server.jobs[handle.id].move(JOB.RUNNING)
    return handle, server.jobs[handle.id]


@pytest.mark.parametrize("array", [None, 2])
async def test_lines_that_arrive_late_and_out_of_order_come_once_and_in_order(server, connect, array):
    vars(server.quirks).update(log_delay=0.2, log_page_cap=7, log_severity="ERROR")
    async with connect(log_delay=0.3) as cluster:
        line = 'for n in $(seq 30); do echo $n; sleep 0.02; done; echo 7 >"$GRID_RESULT"'
        handle = await cluster.submit(job(line, array=array))
        lines, status = await asyncio.gather(
            lines_of(cluster, handle, follow=True, element=array and 1), cluster.wait(handle, TIMEOUT)
        )
    assert (lines, status.result) == ([str(n) for n in range(1, 31)], [7, 7] if array else 7)


async def test_another_process_goes_on_from_a_cursor(server, connect):
    server.quirks.same_log_time, server.quirks.log_page_cap = True, 2
    async with connect() as cluster:
        handle, made = await running(server, cluster)
    made.print("abcde")
    data, cursor, more = b"", None, True
    while more:
        async with connect() as cluster:
            chunk = await cluster._client.session.backend.read(handle.refs[0], None, cursor, ended=True)
        data, cursor, more = data + chunk.data, chunk.cursor, chunk.more
    assert data == b"a\nb\nc\nd\ne\n"
    assert logs._parse("1:1767225600000000000:id:1") == (1767225600000000000, "id:1")


async def test_a_chatty_job_does_not_starve_a_quiet_one(server, cluster):
    server.quirks.log_page_cap = 10
    (loud, made), (quiet, other) = [await running(server, cluster) for _ in range(2)]
    made.print(map(str, range(200)))
    other.print(["hello"])
    backend = cluster._client.session.backend
    cursor = (await backend.read(quiet.refs[0], None, None, ended=True)).cursor
    other.print(["again"])
    await asyncio.sleep(backend.output_interval)
    flood = asyncio.create_task(lines_of(cluster, loud))
    while not server.count()["GetJob"]:
        await asyncio.sleep(0.001)
    chunk = await backend.read(quiet.refs[0], None, cursor, ended=False)
    assert (chunk.data, server.count()["ListLogEntries"] < 10) == (b"again\n", True)
    assert await flood == [str(n) for n in range(200)]


@pytest.mark.parametrize("cache", [2**20, 1000])
async def test_the_elements_of_an_array_share_their_reads(server, cluster, monkeypatch, cache):
    monkeypatch.setattr(logs, "_CACHE_BYTES", cache)
    handle, made = await running(server, cluster, array="1-60:3")
    for task in range(20):
        made.print([f"task {task}"], task)
        made.end_task(task, 0, element=1 + 3 * task)
    made.conclude()
    assert await lines_of(cluster, handle) == [f"[{1 + 3 * task}] task {task}" for task in range(20)]
    # As many for the closing lines as for the output.
    assert server.count()["ListLogEntries"] == 2 * (1 if cache > 1000 else 20)


async def test_a_failure_shows_the_end_of_a_long_output_without_reading_it_all(server, cluster):
    server.quirks.log_page_cap = 150
    with pytest.raises(gridjobs.JobFailed, match=r"2999\n\s*3000"):
        await gridjobs.arun(job("seq 3000; exit 1"), on=cluster, log_limit=0)
    assert server.count()["ListLogEntries"] <= 5


@pytest.mark.parametrize("code", [Code.PERMISSION_DENIED, Code.RESOURCE_EXHAUSTED, Code.UNAUTHENTICATED])
async def test_trouble_with_logs_never_fails_a_job(server, connect, code):
    server.fail("ListLogEntries", code, times=1000)
    async with connect(retry_for=0) as cluster:
        outcome = await asyncio.wait_for(gridjobs.arun(job("echo hello"), on=cluster), TIMEOUT)
        assert (outcome.state, "could not be read" in outcome.jobs[0].reason) == (JobState.SUCCEEDED, True)
        assert (await finish(cluster, job("exit 2"))).exit_code == 2
        assert [check.ok async for check in cluster._client.session.backend.diagnose()] == [True, None]


async def test_an_outage_of_the_logs_delays_a_result_and_does_not_lose_it(server, connect):
    server.fail("ListLogEntries", Code.RESOURCE_EXHAUSTED, times=2)
    async with connect() as cluster:
        outcome = await gridjobs.arun(job('echo 7 >"$GRID_RESULT"'), on=cluster, log_limit=0)
    assert (outcome.result, server.faults_made) == (7, 2)


async def test_a_project_that_is_named_by_its_number(server):
    async with gridjobs.connect(server.url.replace(PROJECT, PROJECT_NUMBER), **server.settings) as cluster:
        assert (await finish(cluster, job('echo 7 >"$GRID_RESULT"'))).result == 7
