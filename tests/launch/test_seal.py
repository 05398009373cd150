"""The seal's five rules, on the script itself under real shells."""

import json
import os
import random
import signal
import subprocess

import pytest
from hypothesis import given, strategies as st

from gridjobs import InvalidSpec, JobSpec
from gridjobs.backend import Submission
from gridjobs.launch import seal
from gridjobs.launch.closing import read_closing
from gridjobs.launch.result import without_result
from gridjobs.launch.script import Stage, job_script
from gridjobs.lifecycle.outputs import cksum_of
from tests.support.common import GOLDEN, ROOT, eventually

TOKEN = "g1aaaaaaaaaaaaaa"
SHARED = Stage(ledger=seal.Ledger(folder="~/seals", job_id="$ID"), has_files=True)
BACKGROUND = Stage(forward=["TERM"])


def script(stage=None, token=TOKEN, **fields):
    return job_script(Submission(spec=JobSpec(**fields), token=token, fingerprint="print"), stage)


def _as_from_a_terminal():
    """A test run that was started in the background has these ignored."""
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture(params=["sh", "bash"])
def start(request, tmp_path):
    def start(text, **env):
        path = tmp_path / f"script{random.getrandbits(40)}"
        path.write_text(text)
        env = {"PATH": os.defpath, "HOME": str(tmp_path), "TMPDIR": str(tmp_path), "ID": "1", **env}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen([request.param, path], cwd=tmp_path, env=env, preexec_fn=_as_from_a_terminal, **pipes)

    return start


@pytest.fixture
def run(start):
    def run(text, stdin=b"", **env):
        process = start(text, **env)
        return process.communicate(stdin, timeout=60)[0], process.returncode

    return run


def test_no_first_part_of_a_script_runs_or_succeeds(run, tmp_path):
    text = script(SHARED, script="#!/bin/sh\ntouch ran\nexit\n}\n", setup="touch ran", outputs=["ran"])
    guard_end = text.index("{ trap - EXIT")
    inside = random.Random(1).sample(range(guard_end, len(text) - 1), 60)
    for cut in (*range(len("#!/bin/sh\n") + 1, guard_end + 20), *inside, *range(len(text) - 30, len(text) - 1)):
        output, code = run(text[:cut])
        assert code != 0, cut
        assert cut < guard_end or (code, read_closing(output, TOKEN, 3).was_cut) == (seal.CUT_CODE, True)
    assert not (tmp_path / "ran").exists()
    assert run(text[:-1])[1] == 0
    assert [cut for cut in range(1, len(text) + 1) if not seal.is_cut(text[:cut], TOKEN)] == [len(text) - 1, len(text)]
    assert not seal.is_cut("#!/bin/sh\nunset GRID_ARRAY_INDEX\n", TOKEN)


def test_one_twin_wins_a_whole_array_and_the_others_end_in_silence(start, tmp_path):
    stage = Stage(ledger=SHARED.ledger, index="$N")
    text = script(stage, command='echo "$ID" >>runs', array=3)
    twins = {(job, n): start(text, ID=str(job), N=str(n)) for n in range(3) for job in range(10, 18)}
    ends = {key: (process.communicate(timeout=60)[0], process.returncode) for key, process in twins.items()}
    (winner,) = set(runs := (tmp_path / "runs").read_text().split())
    assert len(runs) == 3
    assert ends == {key: (b"", 0 if str(key[0]) == winner else seal.TWIN_CODE) for key in twins}
    assert seal.owner_in((tmp_path / "seals" / TOKEN / "claim").read_bytes()) == winner


def test_a_claim_can_be_read_as_soon_as_it_bars_others(run, tmp_path):
    (ln := tmp_path / "ln").write_text('#!/bin/sh\n/bin/ln "$@" && cat "$3" >"$HOME/seen"\n')
    ln.chmod(0o755)
    assert run(script(SHARED, command="echo ran"), PATH=f"{tmp_path}:{os.defpath}", ID="7") == (b"ran\n", 0)
    assert seal.owner_in((tmp_path / "seen").read_bytes()) == "7"


def test_a_requeued_winner_runs_again_and_a_stale_claim_is_passed_over(run):
    text = script(SHARED, command="echo ran")
    assert [run(text, ID=job) for job in "112"] == [(b"ran\n", 0), (b"ran\n", 0), (b"", seal.TWIN_CODE)]
    assert run(seal.passing_over_claims(text, 2**33), ID="2") == (b"ran\n", 0)
    assert run(seal.passing_over_claims(text, 1000), ID="3") == (b"", seal.TWIN_CODE)


def test_a_job_that_can_write_no_claim_runs_with_a_warning_and_prints_its_closing_line(run, tmp_path):
    (tmp_path / "seals").touch()
    output, code = run(script(SHARED, command='echo 7 >"$GRID_RESULT"'))
    assert (code, read_closing(output, TOKEN, None).result()) == (0, 7)
    assert b"nothing keeps a twin of this job from running" in output


def test_old_claims_are_pruned(run, tmp_path):
    old, recent = tmp_path / "seals" / "g1old", tmp_path / "seals" / "g1recent"
    for folder in (old, recent):
        folder.mkdir(parents=True)
    os.utime(old, (0, 0))
    run(script(SHARED, command="true"))
    eventually(lambda: not old.exists())
    assert recent.exists()


def test_a_result_is_taken_only_from_its_own_job_and_element(run):
    def output(token, index):
        return run(script(token=token, command=f'echo \'"{token}{index}"\' >"$GRID_RESULT"', array=[index]))[0]

    lines = b"".join(output(token, index) for token in ("ga", "gb") for index in (1, 2)).splitlines(keepends=True)
    mixed = b"".join([*lines[::2], *lines[1::2]])
    assert [read_closing(mixed, token, i).result() for token in ("ga", "gb") for i in (1, 2)] == [
        "ga1",
        "ga2",
        "gb1",
        "gb2",
    ]
    assert (read_closing(mixed, "gc", 1), read_closing(mixed, "ga", 3), read_closing(mixed, "ga", None)) == (None,) * 3


def test_the_first_rank_has_the_result_and_any_may_have_the_failure(run):
    text = script(Stage(variables={"GRID_RANK": "$RANK"}), command='echo $GRID_RANK >"$GRID_RESULT"; exit $CODE')
    first, second, failed = (run(text, RANK=rank, CODE=code)[0] for rank, code in ("00", "10", "13"))
    assert (read_closing(first + second, TOKEN, None).result(), read_closing(second, TOKEN, None)) == (0, None)
    assert [read_closing(lines, TOKEN, None).code for lines in (failed + first, failed + first + second)] == [3, 0]


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"command": "exit 3"}, 3),
        ({"command": "exec >&- 2>&-; trap '' EXIT"}, 0),
        ({"command": "true", "setup": "false"}, 1),
        ({"command": "true", "workdir": "/dev/null/x"}, 1),
        ({"command": "kill -9 $$"}, 137),
    ],
)
def test_every_way_out_has_a_closing_line(run, fields, code):
    assert read_closing(run(script(**fields))[0], TOKEN, None).code == code


def test_the_closing_line_goes_into_a_file_and_describes_the_outputs(run, tmp_path):
    for name in ("stale", "copied"):
        (tmp_path / name).write_text("old")
    os.utime(tmp_path / "stale", (1, 1))
    line = (
        "echo hello; head -c 70000 /dev/urandom >'a b'; mkdir -p d/e; echo 1 >d/x; echo 22 >d/e/y; cp -p stale copied"
    )
    output, _ = run(
        script(
            SHARED, command=f"{line}; chmod 600 stale; ln stale twin", outputs=["a b", "d", "stale", "copied", "absent"]
        )
    )
    closing = read_closing((tmp_path / "seals" / TOKEN / "1_.end").read_bytes(), TOKEN, None)
    assert output == b"hello\n"
    assert (closing.stamp("a b").size, closing.stamp("./a b").checksum) == (70000, cksum_of(tmp_path / "a b"))
    assert (closing.stamp("d/").size, closing.stamp("d").files) == (5, 2)
    assert [closing.stamp(name).old for name in ("a b", "stale", "copied")] == [False, True, False]
    assert (closing.lacks("absent"), closing.lacks("d"), closing.mishap) == (True, False, "")


@pytest.mark.parametrize("size", [0, 1, 255, 256, 2**20 + 3])
def test_our_checksum_is_that_of_cksum(tmp_path, size):
    (tmp_path / "file").write_bytes(random.Random(size).randbytes(size))
    assert cksum_of(tmp_path / "file") == int(subprocess.check_output(["cksum", tmp_path / "file"]).split()[0])


def test_a_deleted_folder_and_an_empty_result_are_named(run):
    def mishap(line):
        return read_closing(run(script(command=line, workdir="job"))[0], TOKEN, None).mishap

    assert "deleted" in mishap('rm -r "$PWD"')
    assert "is empty" in mishap(': >"$GRID_RESULT"')


@pytest.mark.parametrize("stage", [Stage(), BACKGROUND, SHARED], ids=["foreground", "background", "shared"])
def test_input_signals_and_open_files_are_as_without_the_script(run, stage):
    line = "cat; grep -E '^Sig(Ign|Blk)' /proc/self/status; ls /dev/fd/"
    bare, _ = run(line, stdin=b"typed\n")
    sealed, _ = run(script(stage, command=line), stdin=b"typed\n")
    assert list(filter(None, map(without_result, sealed.decode().splitlines()))) == bare.decode().splitlines()


def test_the_only_new_variables_are_those_of_the_manual(run):
    def names(text):
        return {line.partition("=")[0] for line in run(text)[0].decode().splitlines() if "=" in line[:20]}

    added = names(script(SHARED, script="#!/bin/sh\nenv", outputs=["x"])) - names("bash -c env") - {"_"}
    manual = (ROOT / "docs" / "reference" / "spec.md").read_text()
    assert added
    assert [name for name in added if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("form", ["line", "list", "script"])
def test_a_variable_arrives_as_given_or_is_refused_by_name(run, form):
    shells = subprocess.check_output(["bash", "-c", "compgen -v"], env={"PATH": os.defpath}, text=True).split()
    others = ["FUNCNAME", "OLDPWD", "PS1", "REPLY", "f", "first", "cr", "bom", "line", "grid_code", "grid_size"]
    names, refused = {*shells, *others, "GRID_TMP", "GRID_RESULT"} - {"PATH"}, set()
    for name in names:
        try:
            script(command=["true"] if form == "list" else "true", array=[{name: "x"}])
        except InvalidSpec as error:
            assert f" {name} " in str(error)  # noqa: PT017
            refused.add(name)
    env = {name: f"P-{name}\r\n'" for name in sorted(names - refused)}
    line = "printf %s " + " ".join(f'"${name}"' for name in env)
    program = {"line": {"command": line}, "script": {"script": f"#!/bin/sh\n{line}"}}.get(form)
    text = script(SHARED, env=env, **program or {"command": ["printenv", *env]})
    assert {"UID", "RANDOM", "GRID_RESULT"} <= refused
    assert "\r" not in text
    assert run(text)[0].decode() == "".join(value + "\n" * (form == "list") for value in env.values())


@given(st.binary(max_size=200), st.binary(max_size=200), st.integers(0, 200))
def test_a_closing_line_is_read_whole_or_not_at_all(before, after, cut):
    line = f"[gridjobs result 2 {TOKEN}.4.0] [1]\n[gridjobs result 2 {TOKEN}.4.0 end] code=10 result=4 .".encode()
    closing = read_closing(before + line + b"\n" + after, TOKEN, 4)
    assert (closing.code, closing.result()) == (10, [1])
    assert cut >= len(line) or read_closing(before + line[:cut], TOKEN, 4) is None
    assert read_closing(before + after, TOKEN, 4) is None


def test_the_closing_lines_of_this_version_are_read_for_ever():
    stored = json.loads((GOLDEN / "seal.json").read_text())
    closing = read_closing(stored["closing"].encode(), TOKEN, 3)
    assert (closing.code, closing.result(), closing.log_sizes) == (0, {"a": 1}, (80, 0))
    assert (closing.stamp("calls.txt").size, closing.stamp("calls.txt").checksum) == (6, 3015617425)
    assert read_closing(stored["cut"].encode(), TOKEN, None).was_cut
    assert seal.owner_in(stored["claim"].encode()) == "41"
    assert (stored["cut_code"], stored["twin_code"]) == (seal.CUT_CODE, seal.TWIN_CODE)
