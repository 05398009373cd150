"""Packs of commands, with real processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections import Counter
from datetime import timedelta

import psutil
import pytest

import gridjobs
from gridjobs import Cause, InvalidSpec, JobFailed, JobSpec, Pack, Rejected, Unsupported
from gridjobs.client.packs import layout
from gridjobs.client.targets import client_of
from gridjobs.concurrency import block_on
from gridjobs.launch.script import job_script
from gridjobs.lifecycle.policy import RunOptions
from gridjobs.lifecycle.record import Turn
from gridjobs.lifecycle.run import Run
from gridjobs.lifecycle.standalone import drive
from gridjobs.testing.conformance import HOSTILE
from tests.support.common import eventually

pytestmark = pytest.mark.slow
NOTE = 'echo "$GRID_ARRAY_INDEX" >>ran'
KILL_THE_JOB = "kill -s KILL -- -$(($(ps -o pgid= $PPID))); sleep 60"


def ran(folder):
    return Counter(map(int, (folder / "ran").read_text().split()))


def say(words):
    """Return shell that prints the words, and waits until the pack's log has them and so all that came before."""
    return f'echo {words}; until grep -rqs "^.$GRID_ARRAY_INDEX. {words}" state; do sleep 0.1; done'


def causes(status):
    return {index: item.cause for index, item in status.elements.items()}


def test_each_element_keeps_its_index_row_output_and_result(run, cluster):
    texts = [HOSTILE, "two\nlines\r", "é雪" * 3000, "", " padded ", "[3] not mine", "x" * 2000, "y" * 1999 + "雪"]
    rows = {10 * place: {"TEXT": text} for place, text in enumerate(texts)}
    answer = "import json, os; print(json.dumps([os.environ['GRID_ARRAY_INDEX'], os.environ['TEXT']], ensure_ascii=0))"
    line = f'printf "%s\\n\\n" "$TEXT"; printf open >/dev/stderr; {sys.executable} -c "{answer}" >"$GRID_RESULT"'
    outcome = run(line, rows, Pack(size=5, slots=3))
    assert outcome.result == [[str(index), row["TEXT"]] for index, row in rows.items()]
    assert len(cluster.jobs()[0].elements) == 2
    everything = list(cluster.logs(outcome.handle))
    for index, row in rows.items():
        lines = [*row["TEXT"].removesuffix("\r").split("\n"), "", "open"]
        assert list(cluster.logs(str(outcome.handle), element=index)) == lines
        assert [line for line in everything if line.startswith(f"[{index}] ")] == [
            f"[{index}] {text}" for text in lines
        ]
    assert cluster.status(str(outcome.handle)).result == outcome.result


def test_busy_slots_do_not_mix_their_lines(run, cluster):
    outcome = run(
        'for n in $(seq 40); do printf "$GRID_ARRAY_INDEX%.0s" $(seq 3000); echo; done', 8, Pack(size=8, slots=4)
    )
    assert Counter(cluster.logs(outcome.handle)) == {f"[{index}] {str(index) * 3000}": 40 for index in range(8)}


def test_each_element_has_its_own_end(run, ticking):
    other_slot_is_done = '[ -s "$GRID_TMP/../tally" ]'
    line = f"""case $GRID_ARRAY_INDEX in
        0) exit 3 ;; 1) kill -SEGV $$ ;; 2) exit 139 ;;
        3) trap 'exit 0' TERM; until {other_slot_is_done}; do sleep 0.1; done; touch {ticking}; sleep 60 & wait ;;
        4) echo '{{' >"$GRID_RESULT" ;; 5) head -c 70000 /dev/zero >"$GRID_RESULT" ;; 6) true >"$GRID_RESULT" ;;
    esac"""
    items = run(line, 8, Pack(size=8, slots=2), time_limit="3s").jobs[0].elements
    assert [(item.cause, item.exit_code) for item in items.values()] == [
        *((Cause.EXIT_CODE, 3), (Cause.SIGNAL, 139), (Cause.EXIT_CODE, 139), (Cause.TIME_LIMIT, None)),
        *((Cause.STAGING, 0), (Cause.STAGING, 0), (None, 0), (None, 0)),
    ]
    assert "holds 70,000 bytes" in items[5].reason
    assert ("is empty" in items[6].warning, items[7].warning) == (True, "")
    assert 3 <= items[3].run_seconds < 60


def test_no_element_inherits_from_the_one_before(run, tmp_path):
    line = """[ ! -e "$GRID_TMP/mine" ] && [ ! -e "$GRID_RESULT" ] || exit 9; touch "$GRID_TMP/mine"
        echo "[\\"$A\\", \\"$B\\", \\"$TWICE\\", \\"$PWD\\"]" >"$GRID_RESULT"
        cd /; [ "$A" ] || rm -rf "$GRID_TMP"/.[lq]*"""
    rows = [{"A": "a"}, {"B": "b"}, {"A": "c"}]
    outcome = run(line, rows, 3, setup="export TWICE=$A$A", env={"B": "-"})
    assert outcome.result == [
        [*values, str(tmp_path)] for values in (("a", "-", "aa"), ("", "b", ""), ("c", "-", "cc"))
    ]


def test_a_script_gets_its_arguments_and_a_list_its_words(cluster):
    script = JobSpec(script='#!/bin/sh\necho "\\"$1 $GRID_ARRAY_INDEX\\"" >"$GRID_RESULT"', args=["a b"], array="2-4:2")
    assert gridjobs.run(script, on=cluster, pack=2).result == ["a b 2", "a b 4"]
    words = JobSpec(command=["sh", "-c", 'echo "\\"$0\\"" >"$GRID_RESULT"', "$no"], array=2)
    assert gridjobs.run(words, on=cluster, pack=2).result == ["$no", "$no"]


def test_slots_multiply_the_request_and_each_has_its_own_gpus(run, cluster):
    meet = 'touch "at$GRID_ARRAY_INDEX"; until [ -e at0 ] && [ -e at1 ]; do sleep 0.1; done'
    outcome = run(f'{meet}; echo "[$CUDA_VISIBLE_DEVICES]" >"$GRID_RESULT"', 2, Pack(size=2, slots=2), gpus=2)
    assert sorted(outcome.result) == [[0, 1], [2, 3]]
    for asked in ({"cpus": 5}, {"memory": "5G"}, {"gpus": 3}):
        with pytest.raises(Rejected, match="can never start"):
            run("true", 2, Pack(size=2, slots=2), **asked)


def test_max_parallel_counts_elements(run, tmp_path):
    line = "mkdir lock || exit; sleep 0.1; rmdir lock"
    assert run(line, 8, Pack(size=2, slots=2), max_parallel=1).state == "succeeded"


def test_progress_shows_while_the_pack_runs_and_a_cancel_keeps_what_is_done(cluster):
    spec = JobSpec(command='[ "$GRID_ARRAY_INDEX" = 0 ] || sleep 300; echo 7 >"$GRID_RESULT"', array=3)
    task = Run(spec, {"here": client_of(cluster)}, RunOptions(pack=3), detach=True)
    handle = block_on(task.advance()).outcome.handle
    eventually(lambda: cluster.status(handle).reason == "1 queued, 1 running, 1 succeeded")
    cluster.cancel(handle)
    status = cluster.wait(handle)
    assert [item.state for item in status.elements.values()] == ["succeeded", "cancelled", "cancelled"]
    assert (status.state, status.result) == ("cancelled", [7, None, None])


def test_a_pack_that_dies_fails_those_in_flight_and_never_starts_the_rest(cluster):
    spec = JobSpec(command=f'[ "$GRID_ARRAY_INDEX" != 1 ] || {{ {say("last words")}; {KILL_THE_JOB}; }}', array=6)
    with pytest.raises(JobFailed, match=r"(?s)Element 1 was killed by a signal.*last words") as failure:
        gridjobs.run(spec, on=cluster, pack=4)
    unreached = dict.fromkeys((2, 3), Cause.NEVER_STARTED)
    assert causes(failure.value.outcome.jobs[0]) == {0: None, 1: Cause.SIGNAL, **unreached, 4: None, 5: None}
    assert failure.value.outcome.cause is Cause.SIGNAL


def test_under_resubmit_only_the_unfinished_run_again_each_with_its_remedy(run, tmp_path):
    hold = 'import sys, time; data = b"x" * 150_000_000; time.sleep(120 if sys.argv[1] == "1" else 1)'
    hog = f"{say('hungry')}; {sys.executable} -c '{hold}' $GRID_ATTEMPT"
    line = f'[ "$GRID_ARRAY_INDEX" != 1 ] || {{ {hog}; }}; {NOTE}; echo "$GRID_ARRAY_INDEX" >"$GRID_RESULT"'
    outcome = run(line, 4, 4, {"resubmit": {"attempts": 2, "memory_factor": 4}}, memory="100M")
    assert (outcome.result, ran(tmp_path)) == ([0, 1, 2, 3], dict.fromkeys(range(4), 1))
    assert [causes(job) for job in outcome.jobs] == [
        {0: None, 1: Cause.OUT_OF_MEMORY, 2: Cause.NEVER_STARTED, 3: Cause.NEVER_STARTED},
        {1: None},
        {2: None, 3: None},
    ]


def test_a_retry_of_the_task_runs_only_what_has_failed_whatever_pack_is_now(cluster, store, tmp_path):
    spec = JobSpec(command=f'{NOTE}; [ "$GRID_ARRAY_INDEX$GRID_ATTEMPT" != 31 ]', array=6)
    for try_id, pack, state in (("1", 4, "failed"), ("2", None, "succeeded")):
        task = Run(spec, {"here": client_of(cluster)}, RunOptions(pack=pack), store, Turn(try_id=try_id))
        assert block_on(drive(task)).outcome.state == state
    assert ran(tmp_path) == {**dict.fromkeys(range(6), 1), 3: 2}


@pytest.mark.usefixtures("ticking")
def test_a_pack_that_is_ended_at_its_time_limit_hands_on_the_rest(run, tmp_path, monkeypatch):
    async def partitions_limit(*_):
        return timedelta(seconds=8)

    monkeypatch.setattr(layout, "longest_time", partitions_limit)
    line = f"case $GRID_ARRAY_INDEX$GRID_ATTEMPT in 11) sleep 60 ;; esac; {NOTE}"
    outcome = run(line, 4, 4, time_limit="8s")
    assert (outcome.state, ran(tmp_path)) == ("succeeded", dict.fromkeys(range(4), 1))
    assert len(outcome.jobs) > 1


def test_the_same_key_finds_the_same_packs_and_refuses_others(run, tmp_path):
    first, second = (run(NOTE, 4, 2, {"key": "once"}) for _ in range(2))
    assert (first.handle, second.state, ran(tmp_path)) == (second.handle, "succeeded", dict.fromkeys(range(4), 1))
    for other in (3, None):
        with pytest.raises(Rejected, match="another spec"):
            run(NOTE, 4, other, {"key": "once"})


def test_each_row_has_its_own_files_and_a_failed_ones_are_not_owed(run, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    for name in "abc":
        (home / f"{name}.in").write_text(name)
    files = {"inputs": [f"{home}/{{s}}.in"], "outputs": [f"{home}/{{s}}.out"]}
    rows = [{"s": name} for name in "abc"]
    assert (
        run('[ "$s" != b ] && tr a-z A-Z <$s.in >$s.out', rows, 2, {"allow_failures": 1}, **files).state == "succeeded"
    )
    assert {path.stem: path.read_text() for path in home.glob("*.out")} == {"a": "A", "c": "C"}
    for pack in (None, 2):
        (home / "a.out").unlink()
        outcome = run('rm -f $s.out; [ "$s" = b ] || touch $s.out', rows, pack, **files)
        assert (outcome.cause, outcome.failed_indices, (home / "a.out").exists()) == (Cause.STAGING, (1,), True)


def test_an_element_that_kills_its_process_group_harms_no_other(run):
    line = """[ $GRID_ARRAY_INDEX = 1 ] && { sleep 60 & trap 'trap "" TERM; kill 0' EXIT; }
        [ $GRID_ARRAY_INDEX = 2 ] && kill -9 0; sleep 0.5; echo 1 >"$GRID_RESULT" """
    outcome = run(line, 4, Pack(size=4, slots=2))
    assert (outcome.result, outcome.failed_indices, outcome.cause) == ([1, 1, None, 1], (2,), Cause.SIGNAL)


def test_no_element_outlives_a_kill_of_the_jobs_process_group(tmp_path):
    client = client_of(gridjobs.connect(f"local://{tmp_path}"))
    (job,) = client.drafts(JobSpec(command="echo $$ >pid; exec sleep 600", array=1), layout.Layout(1))
    with subprocess.Popen(
        ["sh", "-c", job_script(job)], cwd=tmp_path, env={"TMPDIR": tmp_path}, start_new_session=True
    ) as script:
        pid = int(eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
        element = psutil.Process(pid)
        for note in ("at0", "pid0"):
            eventually(lambda note=note: any(path.read_text() for path in tmp_path.glob(f"grid.*/{note}")))
        os.killpg(script.pid, signal.SIGKILL)
    with contextlib.suppress(psutil.NoSuchProcess):
        eventually(lambda: element.status() == psutil.STATUS_ZOMBIE)


def test_a_suspended_element_has_not_ended(cluster, tmp_path):
    spec = JobSpec(command="touch begun; until [ -e go ]; do sleep 0.1; done", array=2)
    handle = block_on(Run(spec, {"": client_of(cluster)}, RunOptions(pack=2), detach=True).advance()).outcome.handle
    eventually((tmp_path / "begun").exists)
    cluster.suspend(handle)
    cluster.wait(handle, until="suspended")
    cluster.resume(handle)
    (tmp_path / "go").touch()
    assert cluster.wait(handle).reason == "2 succeeded"


def test_a_signal_to_the_job_reaches_the_element_and_harms_no_slot(cluster, tmp_path):
    line = "trap 'exit 0' USR1; [ $GRID_ARRAY_INDEX = 0 ] || exit 0; echo $$ >pid; while :; do sleep 0.1; done"
    task = Run(
        JobSpec(command=line, array=3, time_limit="5m"), {"": client_of(cluster)}, RunOptions(pack=3), detach=True
    )
    handle = block_on(task.advance()).outcome.handle
    eventually((tmp_path / "pid").exists)
    # What writes the log has set its traps too.
    eventually(lambda: cluster.status(handle).reason == "2 queued, 1 running")
    cluster.signal(handle, "USR1")
    assert cluster.wait(handle).reason == "3 succeeded"


@pytest.mark.parametrize(
    ("fields", "options", "words"),
    [
        ({}, {"pack": 2}, "pack needs an array"),
        ({"array": 2, "tasks": 2}, {"pack": 2}, "one task on one node"),
        ({"array": 2}, {"pack": 0}, "size"),
        ({"array": 2}, {"pack": True}, "number of elements"),
        ({"array": 2}, {"pack": {"size": 2, "slot": 2}}, "did you mean 'slots'"),
        ({"array": 2, "time_limit": "1h"}, {"pack": 2, "checkpoint": True}, "only one of them"),
        ({"array": [{"UID": "1"}]}, {"pack": 2}, "sets the variable UID"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_sent(cluster, fields, options, words):
    with pytest.raises(InvalidSpec, match=words):
        gridjobs.run(JobSpec(command="true", **fields), on=cluster, **options)
    assert not cluster.jobs()


def test_a_connection_without_output_refuses():
    with pytest.raises(Unsupported, match="set files"):
        gridjobs.run(
            JobSpec(command="true", array=2), on=gridjobs.connect("slurm+http://a@127.0.0.1:1", token="x"), pack=2
        )


def test_an_empty_array_and_the_fake_cluster(run, fake):
    assert run("false", [], 5).state == "succeeded"
    fake.play(elements={1: {"exit_code": 2}})
    assert gridjobs.run(JobSpec(command="x", array=3), on=fake.connect(), pack=2, allow_failures=1).failed_indices == (
        1,
    )


def test_the_command_line(tmp_path):
    def gridjobs_(*words):
        command = [os.path.join(os.path.dirname(sys.executable), "gridjobs"), words[0], "--on", f"local://{tmp_path}"]
        return subprocess.run([*command, *words[1:]], capture_output=True, text=True, cwd=tmp_path)

    job = (
        "--array",
        "0-4",
        "--pack",
        "3",
        "--slots",
        "2",
        "--",
        'echo "e$GRID_ARRAY_INDEX"; exit $((GRID_ARRAY_INDEX / 4))',
    )
    done = gridjobs_("run", *job)
    assert (done.returncode, sorted(done.stdout.splitlines())) == (1, [f"[{n}] e{n}" for n in range(5)])
    handle = gridjobs_("submit", *job).stdout.strip()
    assert json.loads(gridjobs_("wait", "--json", handle).stdout)["failed_indices"] == [4]
    assert gridjobs_("logs", "--element", "3", handle).stdout == "e3\n"
    assert "--slots needs --pack" in gridjobs_("run", "--slots", "2", "--", "true").stderr
