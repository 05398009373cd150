"""Results, functions, checkpoints and resubmits, with real processes."""

import functools
import json as json_module
import sys
import threading

import pytest

import gridjobs
from gridjobs import InvalidSpec, JobFailed, JobSpec
from gridjobs.shipping.functions import function_spec
from gridjobs.shipping.values import value_of

pytestmark = pytest.mark.slow
RATE = 3


@pytest.fixture
def run(tmp_path):
    with gridjobs.connect_blocking(f"local://{tmp_path}/state?cpus=8", workdir=str(tmp_path)) as cluster:
        yield lambda spec, **options: gridjobs.run(spec, on=cluster, **options)


@pytest.fixture
def call(run):
    # -I -S: the node's Python sees neither gridjobs nor any other package.
    return lambda *args, **more: value_of(run(function_spec(*args, python=[sys.executable, "-I", "-S"], **more)))


def test_a_function_runs_from_its_source_alone(call):
    @functools.cache
    def describe(word: "NotImported", times: int = 2) -> pytest.Item:  # noqa: F821
        import importlib.util

        text = """a
  b"""
        return [json_module.dumps(word * times), text, importlib.util.find_spec("gridjobs"), sum(n for n in range(3))]

    assert call(describe, ["'$x\\"], {"times": 1}) == [json_module.dumps("'$x\\"), "a\n  b", None, 3]


def test_a_function_over_a_list_is_one_array(call):
    async def scale(value, by):
        return value and value * by

    assert call(scale, [10], items=[1, None, 3]) == [10, None, 30]
    assert call(scale, [10], items=[]) == []


def test_a_remote_exception_shows_its_traceback(call):
    def divide(by):
        return 1 / by

    with pytest.raises(JobFailed) as error:
        call(divide, [0])
    line = divide.__code__.co_firstlineno + 1
    assert f'File "test_on_local.py", line {line}, in divide\n    return 1 / by' in str(error.value)
    assert str(error.value).endswith("ZeroDivisionError: division by zero")


def test_a_function_that_returns_no_json_fails(call):
    def odd(how):
        import sys

        return {1} if how == "set" else sys.exit(0)

    for how, message in (("set", "set has no JSON form"), ("exit", "did not come back")):
        with pytest.raises(JobFailed, match=message):
            call(odd, [how])


def test_a_function_that_cannot_travel_is_refused():
    def uses_global(x=None):
        return lock

    def takes_one(value):
        return value

    lock = threading.Lock()
    with pytest.raises(InvalidSpec, match="uses 'lock' from outside"):
        function_spec(uses_global)
    with pytest.raises(InvalidSpec, match="plain JSON"):
        function_spec(takes_one, [object()])
    with pytest.raises(InvalidSpec, match="defined with `def`"):
        function_spec(lambda: 1)


def test_a_bad_result_fails_the_job_by_name(run):
    with pytest.raises(JobFailed, match="does not hold valid JSON") as error:
        run(JobSpec(command='echo "{oops" >"$GRID_RESULT"'))
    assert error.value.outcome.cause == "staging"


def test_work_longer_than_the_time_limit_goes_on_from_its_checkpoint(run, patient_timers, monkeypatch):
    monkeypatch.setenv("PATH", patient_timers, prepend=":")
    script = """#!/bin/sh
    trap : USR1
    echo "$GRID_ATTEMPT" >>"$GRID_CHECKPOINT_DIR/runs"
    if [ "$GRID_ATTEMPT" = 3 ]; then
        echo "[$(paste -sd, "$GRID_CHECKPOINT_DIR/runs")]" >"$GRID_RESULT"; touch "$GRID_DONE_FILE"; exit
    fi
    : >"$GRID_TMP/ready"
    until [ -e "$GRID_STOP_FILE" ]; do sleep 0.1; done
    [ "$GRID_ATTEMPT" = 1 ] && exit 75
    exit 0
    """
    outcome = run(JobSpec(script=script, time_limit="61s"), checkpoint={"warn_before": "1m"})
    assert (outcome.result, [job.exit_code for job in outcome.jobs]) == ([1, 2, 3], [75, 75, 0])


def test_a_real_kill_for_memory_is_mended(run):
    hog = "import os, time; data = b'x' * 300 * 2**20; time.sleep(300 if os.environ['GRID_ATTEMPT'] == '1' else 1)"
    outcome = run(JobSpec(command=[sys.executable, "-c", hog], memory="200M"), resubmit=True)
    assert [job.cause for job in outcome.jobs] == ["out_of_memory", None]


def test_a_job_that_a_key_finds_is_said_to_have_the_earlier_inputs(run, tmp_path, caplog):
    (tmp_path / "reads").write_text("one")
    spec = JobSpec(command="true", inputs=[str(tmp_path / "reads")], workdir=str(tmp_path / "work"))
    first = run(spec, key="same")
    assert "is not new" not in caplog.text
    assert run(spec, key="same").handle.id == first.handle.id
    assert "is not new: it was started earlier under the key 'same', with the inputs as they were" in caplog.text


def test_a_folder_that_also_holds_a_failed_attempts_files_gives_a_warning(run, tmp_path, caplog):
    spec = JobSpec(
        command='mkdir -p d; echo >d/$GRID_ATTEMPT; [ "$GRID_ATTEMPT" = 2 ]', outputs={"d": str(tmp_path / "d")}
    )
    run(spec, resubmit={"exit_codes": [1], "delay": 0})
    assert "also holds files that are older than the job: 1 of 2" in caplog.text
