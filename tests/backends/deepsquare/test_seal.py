"""A provider calls a job FINISHED also when its node has died, so only the closing line proves a success."""

import asyncio

import pytest

import gridjobs
from gridjobs import JobState
from gridjobs.backends.deepsquare import document, logs
from tests.backends.deepsquare.helpers import chain_id, job, until
from tests.support.unsealed import unsealed_script
from tests.support.waiting import TIMEOUT, finish, lines_of

pytestmark = pytest.mark.slow
ANSWER = 'echo 42 >"$GRID_RESULT"'


@pytest.fixture
def connect(customer):
    """By default, a wait for a closing line would outlast the test."""
    return lambda **settings: gridjobs.connect(customer.url, **customer.settings | {"lost_after": 3600} | settings)


@pytest.fixture
def short_silence(monkeypatch):
    monkeypatch.setattr(logs, "_LONG_SILENCE", 1)


@pytest.mark.parametrize("tasks", [1, 2])
@pytest.mark.usefixtures("short_silence")
async def test_a_job_that_died_with_its_node_is_no_success(network, connect, tmp_path, tasks):
    spec = job(f"[ $GRID_RANK = {tasks - 1} ] || exit 0; sleep 0.5; touch {tmp_path}/up; sleep 300", tasks=tasks)
    async with connect(lost_after=0.5) as cluster:
        handle = await cluster.submit(spec, "key")
        await until((tmp_path / "up").exists)
        network.provider.lose_node(chain_id(handle))
        status = await cluster.wait(handle, TIMEOUT)
        assert (status.state, status.exit_code, "closing line" in status.reason) == (JobState.LOST, None, True)
    async with connect(lost_after=0.4) as cluster:
        assert (await finish(cluster, spec, "key")).state is JobState.LOST
    async with connect(logger=None) as blind:
        assert (await blind.status(handle)).state is JobState.SUCCEEDED


async def test_the_first_ranks_result_outlasts_the_output_of_the_others(connect):
    line = 'echo $GRID_RANK >"$GRID_RESULT"; [ $GRID_RANK = 0 ] || { sleep 0.5; yes $(printf %0999d 0) | head -n 150; }'
    async with connect() as cluster:
        status = await finish(cluster, job(line, tasks=2))
        assert (status.state, status.result, status.reason) == (JobState.SUCCEEDED, 0, "")
        assert not [line for line in await lines_of(cluster, status.handle) if "gridjobs" in line]


@pytest.mark.usefixtures("short_silence")
async def test_nothing_waits_where_no_closing_line_can_be_read(network, connect):
    steps = {"steps": [{"run": {"command": "true"}}]}
    specs = [job(None, {"job": steps}), job(ANSWER, {"job": {"enableLogging": False}}), job("kill -9 $PPID")]
    async with connect() as cluster:
        statuses = await asyncio.gather(*(finish(cluster, spec) for spec in (*specs, job(ANSWER))))
    stranger = network.customer()
    async with gridjobs.connect(stranger.url, **stranger.settings | {"lost_after": 3600}) as cluster:
        statuses.append(await cluster.status(statuses.pop().handle))
    assert [(status.exit_code, status.warning) for status in statuses] == [(0, ""), (0, ""), (137, ""), (0, "")]


@pytest.mark.parametrize(("line", "result"), [("true", None), (ANSWER, 42)])
async def test_a_job_of_an_earlier_release_is_read_as_before(connect, monkeypatch, line, result):
    with monkeypatch.context() as patch:
        patch.setattr(document, "job_script", unsealed_script)
        async with connect(weight=2) as cluster:
            await cluster.submit(job(line), "key")
    async with connect() as cluster:
        status = await finish(cluster, job(line), "key")
    assert (status.exit_code, status.result, status.reason) == (0, result, "")


def test_scratch_leaves_a_job_in_the_folder_that_the_provider_gives_it(connect):
    assert connect(scratch="/scratch").render(job()) == connect().render(job())
