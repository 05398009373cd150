"""The closing line, on servers that keep a task's output in part, late or not at all."""

import asyncio
from dataclasses import replace

import pytest

import gridjobs
from gridjobs import Cause, JobState
from gridjobs.backends.tes import render
from gridjobs.backends.tes.output import GAP, read_output
from tests.backends.tes.helpers import document, job
from tests.support.tes_standin import FUNNEL, STRICT
from tests.support.unsealed import unsealed_script
from tests.support.waiting import finish, lines_of

pytestmark = pytest.mark.slow
ANSWER = 'echo 42 >"$GRID_RESULT"'


@pytest.fixture
async def patient(connect):
    """Its wait for a closing line would outlast the test."""
    async with connect(lost_after=3600) as cluster:
        yield cluster


async def test_a_result_outlasts_a_tail_that_is_not_utf8(connect):
    prints = [r"printf 'caf\351\n'", *(f"printf '{'█' * 4000}{'.' * n}\n'" for n in range(3))]
    async with connect(lost_after=1) as cluster:
        statuses = await asyncio.gather(*(finish(cluster, job(f"{line}; {ANSWER}")) for line in prints))
        assert [(status.result, status.reason) for status in statuses] == [(42, "")] * 4
        assert await lines_of(cluster, statuses[0].handle) == [GAP.strip()]
        assert (await finish(cluster, job(f"{prints[0]}; sleep 300", time_limit="1s"))).cause is Cause.TIME_LIMIT


async def test_late_output_is_waited_for_and_missing_output_is_named(server, connect):
    server.quirks = replace(FUNNEL, output_delay=1)
    async with connect() as cluster:
        assert (await finish(cluster, job(ANSWER))).result == 42
    server.quirks = replace(FUNNEL, output_delay=3600)
    async with connect(lost_after=0.2) as cluster:
        status = await finish(cluster, job(ANSWER))
    assert (status.state, "any result is missing" in status.warning) == (JobState.SUCCEEDED, True)


async def test_nothing_waits_for_a_document_a_kill_or_a_server_without_output(server, patient):
    native = job(None, {"task": document("true")}, time_limit="1h")
    statuses = [await finish(patient, native, "key") for _ in range(2)]
    statuses.append(await finish(patient, job("kill -9 $PPID")))
    server.quirks = replace(STRICT, keeps_output=False)
    statuses.append(await finish(patient, job(ANSWER)))
    assert [(status.exit_code, status.reason) for status in statuses] == [(0, ""), (0, ""), (137, ""), (0, "")]


@pytest.mark.parametrize(("line", "result"), [("true", None), (ANSWER, 42)])
async def test_a_task_of_an_earlier_release_is_read_as_before(patient, monkeypatch, line, result):
    with monkeypatch.context() as patch:
        patch.setattr(render, "job_script", unsealed_script)
        patch.setattr(render, "_SEALED", "job", raising=False)
        await patient.submit(job(line), "key")
    status = await finish(patient, job(line), "key")
    assert (status.handle.refs[0].sealed, status.exit_code, status.result, status.reason) == (False, 0, result, "")


@pytest.mark.parametrize("size", [9_900, 9_920, 20_000])
async def test_no_piece_of_a_result_shows_in_the_output(cluster, size):
    with pytest.raises(gridjobs.JobFailed) as failure:
        await gridjobs.arun(job(f'printf \'"%0{size}d"\' 0 >"$GRID_RESULT"; exit 3'), on=cluster)
    assert set(await lines_of(cluster, failure.value.outcome.jobs[0].handle)) <= {GAP.strip()}
    assert "00000000" not in str(failure.value)


def test_a_tail_that_ends_between_a_long_result_and_the_closing_line_is_held_back():
    assert read_output({"logs": [{"logs": [{"stdout": "0" * 9_999 + "\n"}]}]}, None, ended=False).data == b""


async def test_tasks_with_the_same_file_names_keep_apart_with_scratch(connect, tmp_path):
    def spec(name):
        (tmp_path / name).write_text(name)
        files = {"inputs": {"in": f"file://{tmp_path}/{name}"}, "outputs": {"out": f"file://{tmp_path}/{name}.out"}}
        return job("cp in out", **files)

    async with connect(scratch="/scratch") as cluster:
        assert cluster.render(spec("a"))["volumes"] == ["/gridjobs/work"]
        await asyncio.gather(*(gridjobs.arun(spec(name), on=cluster) for name in "abc"))
        with pytest.raises(gridjobs.InvalidSpec, match="checkpoints need"):
            await gridjobs.arun(job("true", time_limit="1h"), on=cluster, checkpoint=True)
    assert [(tmp_path / f"{name}.out").read_text() for name in "abc"] == list("abc")
