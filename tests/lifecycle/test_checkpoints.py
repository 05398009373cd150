"""Checkpoints: what counts as finished, what goes on, and whose saved work a name leads to."""

import asyncio
import json
import os
import shlex
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest

import gridjobs
from gridjobs import Checkpoint, InvalidSpec, JobFailed, JobSpec, Rejected
from gridjobs.cli import main
from gridjobs.client.targets import client_of
from gridjobs.history.checkpoints import Claim, Claims
from gridjobs.lifecycle import resuming
from gridjobs.lifecycle.policy import RunOptions
from gridjobs.lifecycle.record import MemoryStore, Record, Turn
from gridjobs.lifecycle.run import Run
from gridjobs.lifecycle.standalone import drive
from gridjobs.lifecycle.waiting import watch
from gridjobs.shipping.functions import function_spec
from gridjobs.shipping.values import value_of
from gridjobs.transport.hosts import LocalHost
from tests.support.common import GOLDEN
from tests.support.docs import blocks, run_examples

PAGE = "docs/guides/checkpoints.md"
# Adds its word to what is saved, and gives all of that as its result once the file `finish` is there.
COUNTS = """printf %s "${WORD:-x}$GRID_ARRAY_INDEX$GRID_REPLICA" >>"$GRID_CHECKPOINT_DIR/runs"
[ -e ../../finish ] || exit 75; echo "\\"$(cat "$GRID_CHECKPOINT_DIR/runs")\\"" >"$GRID_RESULT\""""
NAMED = {"name": "count", "max_runs": 1}


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRIDJOBS_LOCAL_STATE", str(tmp_path / "state"))
    return f"local://{tmp_path}/state?cpus=8&kill_after=0.3&scratch={tmp_path}/scratch"


@pytest.fixture
def run(url):
    def run(finish, checkpoint=(), options=(), **fields):
        """Return the result, or None for work that was left unfinished."""
        spec = JobSpec(**{"command": COUNTS, "time_limit": "1h", **fields})
        Path("finish").touch() if finish else Path("finish").unlink(missing_ok=True)
        options = {"on": url, "checkpoint": NAMED | dict(checkpoint), **dict(options)}
        if finish:
            return gridjobs.run(spec, **options).result
        with pytest.raises(JobFailed, match="Run it again to go on from the checkpoint"):
            gridjobs.run(spec, **options)
        return None

    return run


def warned(first):
    while os.environ["GRID_ATTEMPT"] == "1" or first == "returns":
        if os.path.exists(os.environ["GRID_STOP_FILE"]):
            time.sleep(0.1)
            return "finished" if first == "returns" else sys.exit(75)
        time.sleep(0.02)
    return "finished later"


def as_released():
    while os.environ["GRID_ATTEMPT"] == "1":
        if os.path.exists(os.environ["GRID_STOP_FILE"]):
            return "a part"
        time.sleep(0.02)
    Path(os.environ["GRID_DONE_FILE"]).touch()
    return "finished later"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "args", "value", "codes"),
    [
        (warned, ["returns"], "finished", [0]),
        (warned, ["exits"], "finished later", [75, 0]),
        (as_released, [], "finished later", [75, 0]),
    ],
)
def test_a_function_that_was_warned(url, tmp_path, monkeypatch, function, args, value, codes):
    # The timer's 55 minutes pass as soon as the function's module is written, and so the interpreter is ready.
    Path("sleep").write_text(
        '#!/bin/sh\n[ "$1" = 3300 ] || exec /bin/sleep "$@"\n'
        'until [ -e "$GRID_TMP/gridjobs_function.py" ] || [ ! -d "$GRID_TMP" ]; do /bin/sleep 0.05; done\n'
    )
    Path("sleep").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    spec = function_spec(function, args, python=sys.executable, fields={"time_limit": "1h"})
    outcome = gridjobs.run(spec, on=url, checkpoint={"max_runs": 2})
    assert (value_of(outcome), [job.exit_code for job in outcome.jobs]) == (value, codes)


@pytest.mark.slow
@pytest.mark.parametrize(("trap", "limit", "cause"), [("trap '' USR1", 3, "time_limit"), (":", 61, "exit_code")])
def test_a_job_that_is_killed_at_its_limit_or_by_the_warning_goes_on(url, trap, limit, cause):
    line = (
        f'{trap}; cd "$GRID_CHECKPOINT_DIR"; [ -e saved ] || {{ touch saved; exec sleep 300; }}; : >"$GRID_DONE_FILE"'
    )
    spec = JobSpec(command=line, time_limit=f"{limit}s")
    outcome = gridjobs.run(spec, on=url, checkpoint={"warn_before": f"{limit - 2}s"})
    assert cause in [job.cause for job in outcome.jobs[:-1]]


def test_the_runs_are_used_up_before_the_time_is_raised_and_the_advice_fits(fake_cluster):
    fake_cluster.play(cause="time_limit", times=9)
    with pytest.raises(JobFailed, match="`max_runs` of 2") as error:
        gridjobs.run(JobSpec(command="x", time_limit="1h"), checkpoint={"max_runs": 2}, resubmit={"attempts": 2})
    assert [spec.time_limit / timedelta(hours=1) for spec in fake_cluster.specs] == [1, 1, 2]
    assert "use `checkpoint`" not in str(error.value)


@pytest.mark.slow
def test_a_later_run_goes_on_until_the_work_has_succeeded(run):
    run(False)
    assert run(True, time_limit="2h", memory="500M") == "xx"
    assert run(True) == "x"
    assert sorted(path.read_text() for path in Path().glob("scratch/.gridjobs/*/checkpoints/count/*/*/runs")) == [
        "x",
        "xx",
    ]


@pytest.mark.slow
def test_other_data_or_another_name_starts_from_nothing_and_spoils_nothing(run):
    data = Path("data")
    data.write_text("one")
    run(False, inputs=["data"])
    assert run(True, inputs=["data"], env={"WORD": "y"}) == "y"
    assert run(True, {"name": "other"}, inputs=["data"]) == "x"
    data.write_text("two")
    assert run(True, inputs=["data"]) == "x"
    data.write_text("one")
    assert run(True, inputs=["data"]) == "xx"


@pytest.mark.slow
def test_elements_and_replicas_each_have_their_own(run):
    run(False, array=2)
    assert run(True, array=2) == ["x0x0", "x1x1"]
    replicas = {"replicas": 2, "on_replica_failure": "keep"}
    run(False, options=replicas)
    assert run(True, options=replicas) == ["x0x0", "x1x1"]


@pytest.mark.slow
@pytest.mark.parametrize(("on_change", "result"), [("resume", "xx"), ("restart", "x")])
def test_a_changed_program_must_say_what_it_wants_unless_nothing_was_saved(run, tmp_path, on_change, result):
    own = {"dir": str(tmp_path / "share")} if on_change == "restart" else {}
    run(False, own, command="exit 75")
    run(False, own)
    with pytest.raises(Rejected, match="have changed since.*on_change=resume"):
        run(True, own, command=f": mended; {COUNTS}")
    assert run(True, {"on_change": on_change, **own}, command=f": mended; {COUNTS}") == result


def task(cluster, command, store=None, turn=None, **fields):
    spec, options = JobSpec(command=command, time_limit="1h", **fields), RunOptions(checkpoint=NAMED)
    return Run(spec, {"here": client_of(cluster)}, options, store, turn)


@pytest.mark.slow
async def test_of_live_tasks_with_one_name_and_the_same_data_one_runs(url):
    async with gridjobs.connect(url) as cluster:
        tasks = [task(cluster, "sleep 300") for _ in range(4)]
        steps = await asyncio.gather(*(each.advance() for each in tasks), return_exceptions=True)
        try:
            refusals = [str(step) for step in steps if isinstance(step, Rejected)]
            assert ["is in use" in refusal for refusal in refusals] == [True] * 3
            with pytest.raises(Rejected, match="its job 1 is (queued|running)"):
                await task(cluster, "sleep 300").advance()
        finally:
            for each in tasks:
                await each.cancel()
        await cluster.wait(next(step for step in steps if not isinstance(step, Rejected)).jobs[0].handle)
        assert (await drive(task(cluster, "true"))).outcome.state == "succeeded"


@pytest.mark.slow
async def test_a_task_between_two_jobs_keeps_its_checkpoint_until_it_is_silent_for_long(url, monkeypatch):
    async with gridjobs.connect(url) as cluster:
        killed = task(cluster, COUNTS)
        await watch(await killed.advance(), killed.clusters, killed.reporter)
        Path("finish").touch()
        with pytest.raises(Rejected, match="may be about to submit"):
            await task(cluster, COUNTS).advance()
        later = resuming.now() + timedelta(minutes=2)
        monkeypatch.setattr(resuming, "now", lambda: later)
        assert (await drive(task(cluster, COUNTS))).outcome.result == "xx"


@pytest.mark.slow
async def test_an_engines_retry_and_clear_go_on_but_not_on_other_inputs(url):
    async def go(command, try_id, generation):
        turn = Turn(try_id=try_id, generation=generation)
        return (await drive(task(cluster, command, store, turn, inputs=["data"]))).outcome.result

    store, mended = MemoryStore(), f": mended; {COUNTS}"
    async with gridjobs.connect(url) as cluster:
        Path("data").write_text("one")
        await go(COUNTS, "1", "a")
        Path("data").write_text("two")
        await go(COUNTS, "2", "a")
        await go(mended, "3", "a")
        Path("finish").touch()
        assert await go(mended, "4", "b") == "xxx"


@pytest.mark.slow
async def test_a_job_whose_checkpoint_was_taken_during_its_submit_is_stopped(url, monkeypatch):
    submit = resuming.submitter.submit

    async def overtaken(session, order, patience):
        claims = Claims(LocalHost(), os.path.dirname(order.variables["GRID_CHECKPOINT_DIR"]))
        number, claim = await claims.latest()
        await claims.replace(number, claim.model_copy(update={"owner": "another"}))
        return await submit(session, order, patience)

    monkeypatch.setattr(resuming.submitter, "submit", overtaken)
    monkeypatch.setattr(resuming, "_ON_ITS_WAY", timedelta(0))
    async with gridjobs.connect(url) as cluster:
        assert (await drive(task(cluster, "sleep 300"))).outcome.state == "cancelled"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        *(({"name": name}, "name") for name in ("", "..", "a/b", "-rf", "x" * 101, "{{ ds }}", "a\n")),
        ({"name": "a", "dir": "saved"}, "absolute path"),
        ({"on_change": "resume"}, "needs a name"),
    ],
)
def test_a_bad_checkpoint_is_refused(fields, words):
    with pytest.raises(InvalidSpec, match=words):
        Checkpoint(**fields)


async def test_stored_claims_and_records_open_and_a_damaged_claim_is_named(tmp_path):
    stored, claims = json.loads((GOLDEN / "checkpoint.json").read_text()), Claims(LocalHost(), str(tmp_path))
    assert Record.from_dict(stored["record"]).to_dict() == stored["record"]
    (tmp_path / "claim.9").write_text("")
    (tmp_path / "claim.10").write_text(json.dumps(stored["claim"]))
    number, claim = await claims.latest()
    assert (number, claim.model_dump(mode="json")) == (10, stored["claim"])
    assert not await claims.replace(9, Claim(**stored["claim"] | {"owner": "late"}))
    (tmp_path / "claim.11").write_text("{")
    with pytest.raises(Rejected, match="claim.11 is damaged"):
        await claims.latest()


@pytest.mark.slow
def test_work_is_known_by_the_digests_that_it_was_saved_under(url):
    stored = json.loads((GOLDEN / "checkpoint.json").read_text())
    gridjobs.run(JobSpec(**stored["spec"]), on=url, checkpoint={"name": "count"})
    (path,) = Path("scratch").glob(".gridjobs/*/checkpoints/count/*/claim.1")
    assert (path.parent.name, json.loads(path.read_text())["program"]) == (stored["work"], stored["claim"]["program"])


def test_a_cluster_whose_files_are_out_of_reach_needs_a_dir(tmp_path):
    cluster = gridjobs.connect("kubernetes://", kubeconfig=str(tmp_path / "none"))
    with pytest.raises(InvalidSpec, match="a named checkpoint needs a dir"):
        gridjobs.run(JobSpec(command="true", time_limit="1h"), on=cluster, checkpoint={"name": "count"})


@pytest.mark.slow
def test_the_manuals_examples(url, monkeypatch):
    monkeypatch.setenv("GRIDJOBS_ON", url)
    Path("job.sh").write_text(run_examples(PAGE)["script"])
    (line,) = blocks(PAGE, "sh")
    assert main(shlex.split(line)[1:]) == 0
    assert [path.read_text() for path in Path("scratch").glob(".gridjobs/*/checkpoints/count/*/*/step")] == ["5\n"]
