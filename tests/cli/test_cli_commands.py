"""Each command, on real local jobs."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import gridjobs
from tests.backends.local.helpers import until
from tests.support.common import GOLDEN, eventually
from tests.support.docs import blocks


def test_run_gives_the_jobs_output_and_exit_code(cli):
    good = cli("run", "--", "printf", "%s\\n", "[bold]a b", "--json", "--", "$HOME")
    assert (good.code, good.out) == (0, "[bold]a b\n--json\n--\n$HOME\n")
    assert "succeeded (queued" in good.err
    bad = cli("run", "-c", "echo last words; exit 3")
    assert (bad.code, bad.out) == (3, "last words\n")
    assert "exit code 3" in bad.err
    assert cli("run", "-q", "--", "echo one | wc -l") == (0, "", "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_run_takes_a_script_as_windows_saves_it(cli, encoding):
    Path("job.sh").write_text('#!/bin/sh\necho "é $1 $2 $A"\n', encoding=encoding, newline="\r\n")
    assert cli("run", "job.sh", "one", "-e", "A=b=c", "--", "--two").out == "é one --two b=c\n"
    assert cli("list", "--json").json[0]["name"] == "job.sh"


def test_json_leaves_standard_output_to_the_outcome(cli):
    ran = cli("run", "--json", "-c", """echo chatter; echo '{"a": 1}' >"$GRID_RESULT" """)
    assert gridjobs.Outcome.from_dict(ran.json).result == {"a": 1}
    assert "chatter" in ran.err
    assert 'result     {"a": 1}' in cli("status", ran.json["handle"]).out


def test_submit_status_logs_wait_list_and_cancel(cli):
    first = cli("submit", "--key", "k", "--name", "first", "-c", f"echo begun; {until('go')}; exit 4").out.strip()
    assert (
        cli("submit", "--key", "k", "--name", "first", "-c", f"echo begun; {until('go')}; exit 4").out.strip() == first
    )
    (second,) = cli("submit", "--json", "--label", "team=a", "--", "sleep", "600").json
    eventually(lambda: cli("logs", first).out == "begun\n")
    assert cli("logs", "1", "--json").json == "begun"
    assert cli("wait", first, "--timeout", "0.1s").code == 124
    assert cli("status", "1", "--json").json["state"] == "running"
    assert [line.split()[:2] for line in cli("list").out.splitlines()] == [
        ["ID", "NAME"],
        ["2", "sleep"],
        ["1", "first"],
    ]
    assert [item["handle"] for item in cli("list", "--label", "team=a", "--json").json] == [second["handle"]]

    cancelled = cli("cancel", "99", second["id"])
    assert cancelled.code == 125
    assert "no job 99" in cancelled.err
    Path("go").touch()
    waited = cli("wait", first, second["handle"], "--json")
    assert waited.code == 4
    assert [json.loads(line)["state"] for line in waited.out.splitlines()] == ["failed", "cancelled"]
    assert cli("wait", "2").code == 1
    assert cli("wait", "-f", "1")[:2] == (4, "begun\n")
    assert "ended already" in cli("cancel", first).err
    assert len(cli("list", "--history", "--state", "failed", "--filter", "exit-code=4", "--json").json) == 1
    assert len(cli("status", "1", "2").out.splitlines()) == 3


def test_a_sheet_is_an_array_and_its_failed_rows_can_be_run_again(cli):
    Path("samples.csv").write_text("Sample ID,code\na,0\nb b,9\nc,0\n")
    job = ("--sheet", "samples.csv", "-c", 'echo "$Sample_ID"; exit $code')
    ran = cli("run", *job, "--max-parallel", "2")
    assert (ran.code, sorted(ran.out.splitlines())) == (9, ["[0] a", "[1] b b", "[2] c"])
    assert "$Sample_ID, $code" in ran.err
    assert "1 failed with exit code 9" in cli("status", "1").out
    assert cli("logs", "1", "--element", "2").out == "c\n"
    assert cli("run", *job, "--array", "1-1").out == "[1] b b\n"
    allowed = cli("run", *job, "--allow-failures", "0.5", "-q")
    assert allowed.code == 0
    assert "allowed: 1" in allowed.err


def test_logs_says_so_where_there_is_nothing_to_show(cli):
    assert cli("run", "-c", "true").code == 0
    shown = cli("logs", "1")
    assert (shown.code, shown.out, "There is no output" in shown.err) == (0, "", True)


def test_resubmit_files_and_result(cli):
    Path("in.txt").write_text("data")
    ran = cli(
        *("run", "--resubmit-with", "exit-codes=7,8", "--resubmit-with", "delay=0", "--input", "in.txt"),
        *("--output", "copy=back/out.txt", "-c"),
        '[ $GRID_ATTEMPT = 2 ] || exit 7; cp in.txt copy; echo 42 >"$GRID_RESULT"',
    )
    assert (ran.code, Path("back/out.txt").read_text()) == (0, "data")
    assert "Result: 42" in ran.err


@pytest.mark.parametrize(("key", "state"), [((), "cancelled"), (("--key", "k"), "succeeded")])
def test_an_error_leaves_a_job_running_only_if_a_key_finds_it_again(cli, monkeypatch, key, state):
    async def broken_wait(*_):
        raise RuntimeError("a fault")

    with monkeypatch.context() as patch:
        patch.setattr("gridjobs.lifecycle.standalone.watch", broken_wait)
        ran = cli("run", *key, "-c", f"echo begun; {until('go' if key else 'never')}")
    assert (ran.code, "a fault" in ran.err, "finds it again" in ran.err) == (125, True, bool(key))
    Path("go").touch()
    assert cli("wait", "1", "--json", "--timeout", "60s").json["state"] == state


def test_checkpoint(cli):
    job = ("--time-limit", "1h", "-c", 'cd "$GRID_CHECKPOINT_DIR"; [ -e saved ] || { touch saved; exit 75; }')
    assert [job["exit_code"] for job in cli("run", "--json", "--checkpoint", *job).json["jobs"]] == [75, 0]
    assert cli("run", "--checkpoint-with", "max_runs=1", *job).code == 75


def test_secrets_come_from_the_environment_or_a_file_and_are_not_shown(cli, monkeypatch):
    monkeypatch.setenv("ONE", "first-secret")
    Path("two").write_bytes(b"second-secret\r\n")
    job = ("--secret", "ONE", "--secret", "TWO=@two", "-c", 'echo "$ONE $TWO ${#TWO}"')
    assert cli("run", *job).out == "*** *** 13\n"
    assert "-secret" not in cli("render", *job).out


def test_render_and_place_submit_nothing(cli):
    assert cli("render", "--json", "--cpus", "2", "--tasks", "3", "--", "true").json["cpus"] == 6
    assert "--- script ---\n#!/bin/sh\n" in cli("render", "--", "true").out
    clusters = (
        *("--on", "small=local://?cpus=1", "--on", "dear=local://?cpus=8&price_per_cpu_hour=3"),
        *("--on", "cheap=local://?cpus=8", "--set", "cheap.price_per_cpu_hour=1"),
        *("--strategy", "cheapest", "--cpus", "2"),
    )
    plan = cli("place", *clusters, "--json", "--", "true").json
    assert (plan["assignments"], list(plan["rejected"])) == ({"cheap": 1}, ["small"])
    assert "the job needs 2" in cli("place", *clusters, "--", "true").out
    assert cli("list", "--json").json == []


def test_replicas_across_clusters(cli, tmp_path):
    ran = cli(
        *("run", "--on", f"a=local://{tmp_path}/a", "--on", f"b=local://{tmp_path}/b", "--strategy", "replicate"),
        *("--per-cluster", "b.env.WHERE=there", "-e", "WHERE=here", "-c", "echo $WHERE"),
    )
    assert (ran.code, sorted(ran.out.splitlines())) == (0, ["[replica 0] here", "[replica 1] there"])


def test_doctor(cli):
    report = cli("doctor", "--job", "--json").json
    assert report["ok"]
    assert [check["name"] for check in report["checks"]][-2:] == ["job", "job output"]
    Path("file").touch()
    broken = cli("doctor", "--on", f"local://{Path('file').absolute()}")
    assert broken.code == 1
    assert "FAIL" in broken.out
    assert "GRIDJOBS_LOCAL_STATE" in broken.out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run", "Nothing to run"),
        ("rnu", "No such command"),
        ("run --cpu 1 -- true", "--cpus"),
        ("run --cpus many -- true", "--cpus"),
        ("run --memory lots -- true", "'lots' is not a size"),
        ("run --cpus 999 -- true", "can never start"),
        ("run python train.py", "two dashes"),
        ("run /bin/ls", "two dashes: -- /bin/ls"),
        ("run -c 4 train.py", "--cpus 4"),
        ("run train.py", "#! line"),
        ("run .", "Is a directory"),
        ("run --array 5 -- true", "0-4"),
        ("run --secret A=hunter2 -- true", "argument list"),
        ("run --secret UNSET_HERE -- true", "not set"),
        ("run --label a -- true", "NAME=VALUE"),
        ("run --option qos=high -- true", "backend's name"),
        ("run --resubmit-with atempts=2 -- true", "did you mean 'attempts'"),
        ("run --input a/x --input b/x -- true", "both called 'x'"),
        ("run --on slrum:// -- true", "did you mean 'slurm'"),
        ("run --on slurm+ssh://me:hunter2@localhost -- true", "password in a URL"),
        ("run --on tes+http://localhost --set token=hunter2 -- true", "$GRIDJOBS_TOKEN"),
        ("run --on tes+http://localhost --set-from token=hunter2 -- true", "does not exist"),
        ("run --on a=local:// --on b=local:// --set cpus=1 -- true", "say which cluster"),
        ("submit --output x -- true", "waits for the job"),
        ("status 77", "no job 77"),
        ("status grid1:slurm:5", "--on"),
        ("status 1 --on a=local:// --on b=local://", "one cluster"),
        ("wait 1 --timeout soon", "--timeout"),
        ("list --state asleep", "state"),
    ],
)
def test_a_mistake_is_one_clear_line(cli, arguments, words):
    Path("train.py").write_text("print(1)\n")
    code, out, err = cli(*arguments.split())
    assert (code, out, err.count("\n")) == (125, "", 1)
    assert words in err
    assert "hunter2" not in err
    assert not list(Path().glob("state/*/jobs/*"))


def test_no_released_flag_is_lost(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    for command, flags in json.loads((GOLDEN / "cli_flags.json").read_text()).items():
        shown = cli(command, "--help")
        assert shown.code == 0
        assert set(flags.split()) <= set(shown.out.split()), command


@pytest.mark.slow
def test_ctrl_c_cancels_what_run_started_and_shows_progress_on_a_terminal(cli, start):
    screen, side = pty.openpty()
    process = start("run", "-c", "echo begun; sleep 600", stderr=side, env={**os.environ, "TERM": "xterm"})
    os.close(side)
    assert process.stdout.readline() == "begun\n"
    shown = b""
    while b"\x1b[36mrunning" not in shown:
        shown += os.read(screen, 4096)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    os.close(screen)
    assert cli("wait", "1", "--json").json["state"] == "cancelled"


@pytest.mark.slow
def test_sigterm_leaves_a_keyed_job_for_the_next_run(cli, start):
    arguments = ("run", "--key", "nightly", "-c", f"echo begun; echo >>ran; {until('go')}")
    process = start(*arguments)
    assert process.stdout.readline() == "begun\n"
    process.terminate()
    assert process.wait(60) == 143
    Path("go").touch()
    assert cli(*arguments).code == 0
    assert Path("ran").read_text() == "\n"


@pytest.mark.slow
def test_run_outlasts_a_reader_that_leaves(start):
    process = start("run", "-c", f"echo begun; {until('go')}; seq 50000; exit 6")
    process.stdout.readline()
    process.stdout.close()
    Path("go").touch()
    assert "Traceback" not in process.stderr.read()
    assert process.wait(60) == 6


@pytest.mark.slow
@pytest.mark.parametrize(("number", "lines"), [(0, ["hello", "later"]), (1, ["2.25", "[1, 8, 27]"])])
def test_the_manuals_examples(number, lines):
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    script = blocks("docs/reference/cli.md", "sh")[number]
    ran = subprocess.run(["sh", "-ec", script], env={**os.environ, "PATH": path}, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout.splitlines()) == (0, lines), ran.stderr
