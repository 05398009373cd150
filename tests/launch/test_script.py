import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from gridjobs import JobSpec
from gridjobs.backend import Submission
from gridjobs.launch.closing import read_closing
from gridjobs.launch.result import MAX_RESULT_BYTES
from gridjobs.launch.script import Stage, job_script
from gridjobs.testing.conformance import HOSTILE
from tests.support.common import ROOT, eventually

# Once it has started the program, the script sleeps nowhere but in its wait, and by then has set its traps.
UNTIL_AWAITED = "until grep -q '^State:.S' /proc/$PPID/status; do sleep 0.02; done"


def unmarked(text):
    return re.sub(r"\[gridjobs result 2 .*\n", "", text)


@pytest.fixture(params=["sh", "bash"])
def start(request, tmp_path, patient_timers):
    def start(stage=None, env=None, job=None, **fields):
        submission = Submission(spec=JobSpec(**fields), token="g1token", fingerprint="print", **(job or {}))
        (tmp_path / "job.sh").write_text(job_script(submission, stage))
        return subprocess.Popen(
            [request.param, tmp_path / "job.sh"],
            cwd=tmp_path,
            env={
                "PATH": f"{patient_timers}:{os.defpath}",
                "HOME": str(tmp_path),
                "TMPDIR": str(tmp_path),
                **(env or {}),
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return start


@pytest.fixture
def run(start):
    def run(*args, marks=False, **kwargs):
        process = start(*args, **kwargs)
        text = process.communicate(timeout=60)[0]
        return text if marks else unmarked(text), process.returncode

    return run


def test_text_stays_text_everywhere(run, tmp_path):
    assert run(command=["printf", "%s", HOSTILE]) == (HOSTILE, 0)
    assert run(command='printf %s "$X"', setup="X=1; export X") == ("1", 0)
    assert run(script='#!/bin/sh\nprintf %s "$1"', args=[HOSTILE]) == (HOSTILE, 0)
    assert run(command="pwd", workdir=f"~/{HOSTILE}") == (f"{tmp_path}/{HOSTILE}\n", 0)
    assert not list(tmp_path.glob("grid.*"))


@pytest.mark.parametrize("stage", [Stage(), Stage(forward=["TERM"])])
def test_the_script_ends_as_the_program_did(run, stage):
    assert run(stage, command="exit 137") == ("", 137)
    assert run(stage, command=f"{UNTIL_AWAITED}; kill -9 $$") == ("", -9)
    assert run(stage, command="trap 'echo mine' EXIT; exit 3") == ("mine\n", 3)


def test_a_failed_setup_step_or_work_directory_stops_the_job(run):
    assert run(command="echo ran", setup=["true", "(exit 4)"]) == ("gridjobs: setup step 2 failed\n", 4)
    text, code = run(command="echo ran", workdir="/dev/null/x")
    assert (code, text.splitlines()[-1]) == (1, "gridjobs: cannot use the work directory")


@pytest.mark.parametrize("content", [b"#!/bin/sh\necho $1\n", b"\xef\xbb\xbf#!/bin/sh\r\necho $1\r\n", b"echo $1"])
def test_a_script_runs_however_it_was_saved(run, tmp_path, content):
    (tmp_path / "my script").write_bytes(content)
    assert run(script_path="my script", args=["hi"]) == ("hi\n", 0)
    assert run(script=content.decode(), args=["hi"]) == ("hi\n", 0)


def test_array_indices_and_rows(run):
    line = 'echo "$GRID_ARRAY_INDEX $S"'
    by_position = Stage(index="$N", index_is_position=True)
    assert run(by_position, {"N": "2"}, command=line, array=[3, 9, 20000]) == ("20000 \n", 0)
    assert run(by_position, {"N": "2"}, command=line, array="10-19") == ("12 \n", 0)
    assert run(Stage(index="$N"), {"N": "1"}, command=line, array=[{"S": "a"}, {"S": "$b;"}]) == ("1 $b;\n", 0)
    assert run(command=line, array=[7]) == ("7 \n", 0)


def test_each_rank_gets_its_own_variables(run):
    twice = Stage(launcher="""sh -c 'R=0 "$@"; R=1 "$@"' sh""", rank_variables={"GRID_RANK": "$R"})
    assert run(twice, command="echo $GRID_RANK") == ("0\n1\n", 0)


def test_a_result_survives_exec_and_bad_ones_are_named(run):
    def result_of(line):
        return read_closing(run(command=line, marks=True)[0].encode(), "g1token", None).result()

    assert result_of("""printf half; exec sh -c 'printf "[1,\\r\\n2]" >"$GRID_RESULT"'""") == [1, 2]
    assert result_of("true") is None
    for text in ("NaN", "1e999", '"\\ud800"', "[" * 300 + "]" * 300):
        with pytest.raises(ValueError, match="not hold valid JSON"):
            result_of(f"printf %s '{text}' >$GRID_RESULT")
    with pytest.raises(ValueError, match="the limit is 65,536"):
        result_of(f'head -c {MAX_RESULT_BYTES + 1} /dev/zero >"$GRID_RESULT"')


def test_a_forwarded_signal_reaches_the_program(start, tmp_path):
    line = f"trap 'echo got; exit 5' USR1; {UNTIL_AWAITED}; touch ready; while :; do sleep 0.05; done"
    process = start(Stage(forward=["USR1"], on_exit=['echo "end $grid_code"']), command=line)
    eventually((tmp_path / "ready").exists)
    process.send_signal(signal.SIGUSR1)
    assert (unmarked(process.communicate(timeout=60)[0]), process.returncode) == ("got\nend 5\n", 5)


@pytest.mark.parametrize("stage", [Stage(forward=["TERM"]), Stage(forward=["TERM"], ends_by="TERM")])
def test_a_signal_that_comes_while_the_program_is_started_reaches_it(run, patient_timers, stage):
    # The script tries `env` just before it starts the program.
    (env := Path(patient_timers, "env")).write_text('#!/bin/sh\nkill -s TERM "$PPID"; exit 1\n')
    env.chmod(0o755)
    assert run(stage, command=': >"$GRID_TMP/ready"; exec sleep 300')[1] in (143, -signal.SIGTERM)


@pytest.mark.parametrize(("ending", "code"), [("true", 75), ('touch "$GRID_DONE_FILE"', 0), ("exit 2", 2)])
def test_a_job_that_was_told_to_stop_is_not_finished_by_accident(run, ending, code):
    job = {"variables": {"GRID_CHECKPOINT_DIR": "saved"}, "warn_after": 1}
    line = (
        f'trap : USR1; : >"$GRID_TMP/ready"; until [ -e "$GRID_STOP_FILE" ]; do sleep 0.05; done; sleep 0.1; {ending}'
    )
    assert run(job=job, command=line)[1] == code


def test_the_script_can_be_the_time_limit(run):
    line = '(: >"$GRID_TMP/ready"; exec sleep 300); true'
    assert run(Stage(kill_after=1), command=line) == ("gridjobs: the job ran past its time limit\n", 124)
    assert run(Stage(kill_after="$((100 + 200))"), command="exit 3") == ("", 3)


def test_no_two_parts_of_a_script_define_the_same_function():
    owners = {}
    for source in (ROOT / "common").rglob("*.py"):
        for name in re.findall(r"\b(grid_\w+)\(\) *[{(]", source.read_text()):
            assert owners.setdefault(name, source) == source, name
    assert "grid_end" in owners
