"""The cache, with real processes."""

import importlib
import json
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gridjobs
from gridjobs import Cache, InvalidSpec, JobSpec, Unsupported
from gridjobs.cli import main
from gridjobs.client.chores import Readiness
from gridjobs.client.targets import client_of
from gridjobs.concurrency import block_on
from gridjobs.history import cache, sizes
from gridjobs.history.needs import Sample
from gridjobs.history.work import work_of
from gridjobs.lifecycle.record import Turn
from gridjobs.shipping.store import Store
from gridjobs.transport.hosts import LocalHost
from tests.support.common import GOLDEN

pytestmark = pytest.mark.slow
STORED = json.loads((GOLDEN / "past-runs.json").read_text())


@pytest.fixture
def noted(tmp_path):
    """Shell that notes each run of a program. Calling it gives the notes since the last call."""

    def noted():
        words = sorted(path.read_text().split()) if path.exists() else []
        path.unlink(missing_ok=True)
        return words

    path = tmp_path / "ran"
    noted.line = f'echo "${{s:-${{GRID_ARRAY_INDEX:-job}}}}" >>{path}'
    return noted


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def test_a_hit_submits_nothing_and_names_the_job_whatever_the_name_resources_and_secrets(run, cluster, log):
    spec = JobSpec(name="a", command='echo $$ >"$GRID_RESULT"', secrets={"TOKEN": "first one"})
    first = run(spec, cache=True)
    assert (first.cached, "cached" in first.to_dict(), "there has been no run of 'a' yet" in log) == (
        False,
        False,
        True,
    )
    again = run(spec.replace(name="b", memory="1G", cpus=2, time_limit="1h", secrets={"TOKEN": "other"}), cache=True)
    assert (again.cached, again.result, again.handle, again.state) == (True, first.result, first.handle, "succeeded")
    assert gridjobs.Outcome.from_dict(again.to_dict()).cached is again.to_dict()["cached"] is True
    assert (f"succeeded before, in job {first.handle.id}" in log, len(cluster.history())) == (True, 1)


def test_each_thing_that_decides_the_result_is_a_miss_that_names_it(run, log, tmp_path):
    for name in ("in/a", "code/m.py", "ref/genome", "there.sh"):
        write(name, "true")
    spec = JobSpec(name="n", script_path=f"{tmp_path}/there.sh", env={"MODE": "1"}, inputs={"in": "in"}, code="code")
    policy = {"files": [f"{tmp_path}/ref"]}
    run(spec, cache=policy)
    changes = {
        "the arguments": {"args": ["x"]},
        "the variable MODE": {"env": {"MODE": "2"}},
        "setup": {"setup": "true"},
        "the number of ranks": {"tasks": 2},
        "the input in": "in/b",
        "the code": "code/m.py",
        f"the file {tmp_path}/ref": "ref/genome",
        f"the file {tmp_path}/there.sh": "there.sh",
    }
    for words, change in changes.items():
        spec = spec.replace(**change) if isinstance(change, dict) else write(change, ": 12") or spec
        assert (run(spec, cache=policy).cached, log.lines[0].partition("has changed: ")[2]) == (False, words)
    assert run(spec, cache=policy).cached
    assert not run(spec, cache=policy | {"version": 2}).cached
    with pytest.raises(InvalidSpec, match=r"cannot read /no/such"):
        run(spec, cache={"files": "/no/such"})


def test_the_same_command_in_another_folder_is_other_work(tmp_path, monkeypatch):
    for name in "12":
        write(tmp_path / name / "value", name)
        monkeypatch.chdir(tmp_path / name)
        outcome = gridjobs.run(JobSpec(command='cp value "$GRID_RESULT"'), on=f"local://{tmp_path}/state", cache=True)
        assert outcome.result == int(name)


@pytest.mark.parametrize("pack", [None, 2])
def test_only_the_failed_the_new_and_the_changed_elements_run(run, noted, log, tmp_path, pack):
    for name in "abcd":
        write(f"in/{name}", name)
    line = f'echo "$s" >>{tmp_path}/ran; tr a-z A-Z <$s >$s.out; echo "\\"$s\\"" >"$GRID_RESULT"; [ $(cat $s) != b ]'

    def sheet(names):
        spec = JobSpec(command=line, array=[{"s": s} for s in names], inputs=["in/{s}"], outputs=["out/{s}.out"])
        return run(spec, cache=True, pack=pack)

    assert (sheet("abc").failed_indices, noted()) == ((1,), ["a", "b", "c"])
    assert (sheet("abc").failed_indices, noted()) == ((1,), ["b"])
    write("in/b", "mended")
    shutil.rmtree("out")
    outcome = sheet("dcba")
    assert (outcome.state, outcome.result, outcome.cached, noted()) == ("succeeded", list("dcba"), False, ["b", "d"])
    assert "2 of 4 elements have succeeded before" in log
    assert [Path(f"out/{name}.out").read_text() for name in "abcd"] == ["A", "MENDED", "C", "D"]
    assert (sheet("abcd").cached, noted()) == (True, [])


def test_an_element_without_a_row_is_known_by_its_index(run, noted):
    spec = JobSpec(command=f'{noted.line}; echo "$GRID_ARRAY_INDEX" >"$GRID_RESULT"', array=[0, 2])
    run(spec, cache=True, pack=2), noted()
    assert (run(spec.replace(array=4), cache=True).result, noted()) == ([0, 1, 2, 3], ["1", "3"])


def test_equal_rows_are_replicates(run):
    spec = JobSpec(command='echo $$ >"$GRID_RESULT"', array=[{"rate": "1"}] * 3)
    first, again = run(spec, cache=True), run(spec, cache=True)
    assert (len(set(first.result)), again.result, again.cached) == (3, first.result, True)


@pytest.mark.parametrize("where", ["command", "code", "inputs", "script_path"])
def test_the_index_counts_beside_the_row_if_the_program_reads_it(run, tmp_path, where):
    write("code/job.sh", line := 'echo "$GRID_ARRAY_INDEX" >"$GRID_RESULT"')
    fields = {
        "command": {"command": line},
        "code": {"command": "sh job.sh", "code": "code"},
        "inputs": {"command": "sh job.sh", "inputs": ["code/job.sh"]},
        "script_path": {"script_path": f"{tmp_path}/code/job.sh"},
    }[where]
    for names in ("ab", "cab"):
        assert run(JobSpec(**fields, array=[{"s": s} for s in names]), cache=True).result == list(range(len(names)))


def test_a_hit_leaves_no_other_jobs_output_in_a_shared_folder(run, tmp_path):
    for value, cached in (("1", False), ("1", True), ("2", False), ("1", False)):
        spec = JobSpec(command=f"echo {value} >'mid way'", outputs=["home/mid way"], workdir=f"{tmp_path}/shared")
        assert (run(spec, cache=True).cached, Path("shared/mid way").read_text()) == (cached, f"{value}\n")


def test_an_array_with_an_output_of_its_own_is_cached_whole_also_over_a_retry(run, noted, store, tmp_path):
    line = f'{noted.line}; [ "$GRID_ARRAY_INDEX$GRID_ATTEMPT" != 11 ] && mkdir -p all && touch "all/$GRID_ARRAY_INDEX"'
    spec = JobSpec(command=line, array=2, outputs=["all/"])
    assert [run(spec, store, Turn(try_id=n), cache=True).state for n in "12"] == ["failed", "succeeded"]
    shutil.rmtree("all"), noted()
    assert (run(spec, cache=True).cached, sorted(os.listdir("all"))) == (True, ["0", "1"])
    run(spec.replace(array=[0, 2]), cache=True)
    assert noted() == ["0", "2"]


def test_outputs_are_checked_and_restored_or_made_again(run, noted, log):
    line = f"""{noted.line}; echo f >file; mkdir -p dir/empty dir/sub
        echo x >dir/sub/tool; chmod +x dir/sub/tool; : >dir/none"""
    spec = JobSpec(command=line, outputs={"file": "out/file", "dir": "out/dir"})
    write("out/dir/mine", "not the job's")
    run(spec, cache=True), noted()
    write("out/file", "g\n"), shutil.rmtree("out/dir")
    assert (run(spec, cache=True).cached, "restored out/file, out/dir" in log) == (True, True)
    assert sorted(str(path.relative_to("out/dir")) for path in Path("out/dir").rglob("*")) == [
        "empty",
        "none",
        "sub",
        "sub/tool",
    ]
    assert (Path("out/file").read_text(), os.access("out/dir/sub/tool", os.X_OK)) == ("f\n", True)
    os.chmod("out/dir/sub/tool", 0o644)
    assert (run(spec, cache=True).cached, os.access("out/dir/sub/tool", os.X_OK)) == (True, True)
    assert run(spec.replace(outputs={"file": "elsewhere", "dir": "out/dir"}), cache=True).cached
    for path in Path("store/v1/files").glob("*/*"):
        path.write_text("y\n")
    assert run(spec, cache=True).cached
    os.remove("out/file")
    assert (run(spec, cache=True).cached, "cannot be restored" in log, noted()) == (False, True, ["job"])
    os.remove("out/file")
    assert (run(spec, cache=True).cached, Path("out/file").read_text()) == (True, "f\n")


def test_an_output_above_the_limit_is_a_hit_only_while_it_is_there(run):
    spec, policy = JobSpec(command="head -c 3000 /dev/zero >big", outputs=["big"]), Cache(max_size="1K")
    assert [run(spec, cache=policy).cached for _ in range(2)] == [False, True]
    os.remove("big")
    assert (run(spec, cache=policy).cached, Path("store/v1/files").exists()) == (False, False)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"[7]", b"[8]")]
)
def test_a_damaged_entry_is_a_miss(run, damage):
    spec = JobSpec(command='echo 7 >"$GRID_RESULT"')
    run(spec, cache=True)
    for path in (*Path("store/v1/cache").glob("*/*"), *Path("store/v1/last-runs").iterdir()):
        path.write_bytes(damage(path.read_bytes()))
    assert [(outcome.cached, outcome.result) for outcome in (run(spec, cache=True) for _ in range(2))] == [
        (False, 7),
        (True, 7),
    ]


def test_refresh_and_max_age(run, log):
    spec = JobSpec(command='echo $$ >"$GRID_RESULT"')
    old, new = run(spec, cache=True), run(spec, cache={"refresh": "True"})
    assert old.result != new.result == run(spec, cache={"max_age": "1h"}).result
    time.sleep(1.1)
    assert (run(spec, cache={"max_age": "1s"}).cached, "older than max_age" in log) == (False, True)


def test_a_job_whose_input_changed_as_it_ran_or_whose_output_is_old_is_not_kept(run, log, tmp_path):
    write("in", "1")
    spec = JobSpec(command=f'cp in "$GRID_RESULT"; echo 2 >{tmp_path}/in', inputs=["in"])
    assert (run(spec, cache=True).result, "so it is not cached" in log) == (1, True)
    assert run(spec, cache=True).result == 2
    write("shared/old", "of another job")
    stale = JobSpec(command="true", workdir=f"{tmp_path}/shared", outputs=["old"])
    assert [run(stale, cache=True).cached for _ in range(2)] == [False, False]


def test_a_call_is_the_same_work_alone_and_in_a_pack_and_a_large_value_comes_back(cluster):
    def noise(size):
        return os.urandom(size)

    with gridjobs.Executor(cluster, cache=True) as pool:
        small, large = pool.map(noise, [8, 200_000], chunksize=2)
        assert [pool.submit(noise, size).result() for size in (8, 200_000)] == [small, large]
        assert len(cluster.history()) == 1
        shutil.rmtree("scratch")
        first, second = pool.map(noise, [8, 200_000], chunksize=2)
        assert (first, len(second), second == large) == (small, 200_000, False)


@pytest.mark.parametrize("edited", ["own_first", "own_kit/rate", "own_late"])
def test_own_modules_count_where_the_job_imports_them_without_code(cluster, tmp_path, monkeypatch, caplog, edited):
    write("own_first.py", "from own_kit.rate import RATE\ndef scale(x): return x * RATE\n")
    write("own_kit/rate.py", "RATE = 2\n")
    write("own_late.py", "RATE = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    first = importlib.import_module("own_first")

    def work(x):
        import own_late

        return first.scale(x) * own_late.RATE

    with caplog.at_level("INFO"), gridjobs.Executor(cluster, cache=True, workdir=str(tmp_path)) as pool:
        assert [pool.submit(work, 10).result() for _ in range(2)] == [20, 20]
        write("unrelated.py", "")
        assert (pool.submit(work, 10).result(), len(cluster.history())) == (20, 1)
        write(f"{edited}.py", Path(f"{edited}.py").read_text() + "RATE *= 3\n")
        assert pool.submit(work, 10).result() == 60
    assert f"this has changed: the module {edited.partition('/')[0]}" in caplog.text
    for name in ("own_first", "own_kit", "own_kit.rate"):
        del sys.modules[name]


@pytest.mark.parametrize("chunksize", [1, 2])
def test_a_function_that_left_without_a_value_is_not_kept(cluster, tmp_path, chunksize):
    def work(flag):
        return 42 if os.path.exists(flag) else os._exit(0)

    flags = [f"{tmp_path}/flag"]
    with gridjobs.Executor(cluster, cache=True) as pool:
        with pytest.raises(gridjobs.JobFailed):
            list(pool.map(work, flags, chunksize=chunksize))
        write("flag", "")
        assert list(pool.map(work, flags, chunksize=chunksize)) == [42]


def test_writers_of_one_entry_do_not_disturb_each_other(cluster):
    def run(number):
        spec = JobSpec(command='echo $$ | tee out >"$GRID_RESULT"', outputs={"out": f"out{number}"})
        return gridjobs.run(spec, on=cluster, cache=True)

    with ThreadPoolExecutor(6) as pool:
        outcomes = [*pool.map(run, range(6)), run(6)]
    assert [outcome.result for outcome in outcomes] == [int(Path(f"out{number}").read_text()) for number in range(7)]
    assert outcomes[-1].cached


def test_what_cannot_be_cached_is_refused(fake):
    for options in ({"key": "k"}, {"replicas": 2}):
        with pytest.raises(InvalidSpec, match="neither a key nor replicas"):
            gridjobs.run(JobSpec(command="true"), cache=True, **options)
    with pytest.raises(Unsupported, match="give a folder of this machine as the setting store"):
        gridjobs.run(JobSpec(command="true"), on="ray+http://127.0.0.1:1", cache=True)
    assert not gridjobs.run(JobSpec(command="x"), on=fake.connect(), cache=True, right_size=True).cached


def test_the_command_line(cluster, tmp_path, capsys):
    def cached(*flags):
        assert main(["run", "--on", f"local://{tmp_path}/state", "--json", *flags, "--", "true"]) == 0
        return json.loads(capsys.readouterr().out).get("cached", False)

    assert [cached("--cache"), cached("--cache"), cached("--cache-with", "refresh=true")] == [False, True, False]


def test_the_stored_forms(cluster, tmp_path):
    async def read():
        session = client_of(cluster).session
        work = await work_of(session, JobSpec(**STORED["spec"]), Readiness(), "", ())
        store = Store(LocalHost(), str(tmp_path / "old"))
        return [await cache.read(store, unit.key) for unit in work.units], await sizes.stored(store, "a b/c")

    for name, text in STORED["files"].items():
        write(f"old/{name}", text)
    (entry,), samples = block_on(read())
    assert (entry.job.id, entry.results, entry.outputs["out"][""].size) == ("41", [{"a": 1}], 2)
    assert samples == [Sample(1767323045, "abcdefgh", 100, 20, 3, 4000, 500)]


async def test_many_entries_are_read_at_once_without_the_damaged_and_the_missing(tmp_path):
    store, keys = Store(LocalHost(), str(tmp_path)), [f"{number:064x}" for number in range(40)]
    for number, key in enumerate(keys[1:], 1):
        job, results = gridjobs.JobHandle("local"), [f"line\n{number} é"]
        await cache.write(store, cache.Entry(key=key, job=job, kept_at=0, results=results, outputs={}))
    damaged = next(tmp_path.rglob(keys[1]))
    damaged.write_bytes(damaged.read_bytes().replace(b"line", b"lime"))
    found = await cache.read_many(store, keys)
    assert [found[key].results for key in sorted(found)] == [[f"line\n{number} é"] for number in range(2, 40)]
