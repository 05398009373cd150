"""Outputs that are patterns, with real processes on local://."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

import gridjobs
from gridjobs import Cause, InvalidSpec, JobFailed, JobSpec, Rejected, Unsupported
from gridjobs.client.sharing.board import entry_name
from gridjobs.client.sharing.declared import declared
from gridjobs.client.shipper import take_snapshot
from gridjobs.launch.closing import read_closing
from gridjobs.launch.matching import glob_of, note_of
from gridjobs.model import patterns
from gridjobs.model.file_names import check_patterns, output_places
from gridjobs.transport.hosts import LocalHost
from tests.support.common import GOLDEN


@pytest.fixture
def connect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = f"local://{tmp_path}/state?cpus=8&kill_after=1s"
    return lambda where: gridjobs.connect(url, **{where: f"{tmp_path}/work", "store": f"{tmp_path}/store"})


def files(folder="back"):
    return {str(path.relative_to(folder)): path.read_text() for path in Path(folder).rglob("*") if path.is_file()}


def fill(texts):
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def job(*names, more="true", **fields):
    lines = [f'mkdir -p "$(dirname "{name}")"; printf new >"{name}"' for name in names]
    return JobSpec(command="; ".join([*lines, more]), **fields)


async def test_matches_come_home_a_literal_name_wins_and_no_match_is_missing(connect):
    fill({"ref.bam": "input"})
    outputs = {
        "*.bam": "back/*.bam",
        "qc/*/R[12].txt": "back/qc",
        "plots_?": "back",
        "x[1].txt": "back/literal",
        "*.none": "back",
        "qc/s/R3.txt": "back/twice/d.txt",
        "plots_1/*": "back/twice",
    }
    names = ("a.bam", "it's b.bam", ".c.bam", "qc/s/R1.txt", "qc/s/R3.txt", "plots_1/d.txt", "x[1].txt", "x1.txt")
    async with connect("scratch") as cluster:
        with pytest.raises(JobFailed) as failed:
            await gridjobs.arun(job(*names, more="ln -s a.bam l.bam", inputs=["ref.bam"], outputs=outputs), on=cluster)
    wanted = ("a.bam", "it's b.bam", "l.bam", "qc/s/R1.txt", "plots_1/d.txt", "literal", "twice/d.txt")
    assert files() == dict.fromkeys(wanted, "new")
    assert failed.value.outcome.cause is Cause.STAGING
    assert "no file matches it" in str(failed.value)
    assert "would both be copied to" in str(failed.value)


async def test_in_a_shared_folder_only_what_the_job_has_written_is_taken(connect, caplog):
    fill({"work/stale.bam": "old", "work/again.bam": "old"})
    async with connect("workdir") as cluster:
        spec = job("again.bam", "a.bam", more="touch -t 200001010000 again.bam", outputs=["back/*.bam"])
        await gridjobs.arun(spec, on=cluster)
        assert files() == {"again.bam": "new", "a.bam": "new"}
        assert "older than the job: 1, such as stale.bam" in caplog.text
        with pytest.raises(JobFailed, match="written none of the files that match: 3"):
            await gridjobs.arun(job(outputs=["other/*.bam"]), on=cluster)


async def test_a_new_mode_or_link_does_not_make_an_old_file_the_jobs(connect, caplog):
    fill(dict.fromkeys(("work/a.bam", "work/b  é.bam", "work/d.bam/x", "work/c.bam", "work/moved"), "old"))
    async with connect("workdir") as cluster:
        more = "mv moved c.bam; ln a.bam twin; chmod -R g+w ./*"
        await gridjobs.arun(job("z.bam", more=more, outputs=["back/*.bam"]), on=cluster)
        assert files() == {"z.bam": "new", "c.bam": "old"}
        assert "older than the job: 3" in caplog.text
        rows = [{"s": "a"}, {"s": "z"}]
        spec = JobSpec(command="[ $s = a ] || echo >z.bam; chmod g+w $s.bam", array=rows, outputs=["rows/{s}.*"])
        assert (await gridjobs.arun(spec, on=cluster, allow_failures=1)).failed_indices == (0,)
    assert files("rows") == {"z.bam": "\n"}


async def test_elements_are_restored_together_into_a_folder_that_has_gone(connect):
    spec = job("$s.bam", "$s.d/x", array=[{"s": f"s{n}"} for n in range(6)], outputs=["back/{s}.*"])
    async with connect("scratch") as cluster:
        await gridjobs.arun(spec, on=cluster, cache=True, pack=6)
        before = files()
        shutil.rmtree("back")
        assert (await gridjobs.arun(spec, on=cluster, cache=True, pack=6)).cached
    assert (files(), len(before), len(os.listdir("back")), list(Path().glob(".gridjobs-*"))) == (before, 12, 12, [])


async def test_a_live_task_keeps_others_from_what_its_pattern_could_take(connect):
    fill({"ref.bam": "input"})
    async with connect("workdir") as cluster:
        first = await cluster.submit(
            JobSpec(command="sleep 600", outputs={"*.bam": "one", "qc/": "qc", "a/n.txt": "n"})
        )
        try:
            refused = [["b.bam"], ["b*"], {"qc/*.png": "x"}, {"*/n.txt": "x"}, {"d.bam/": "x"}]
            for fields in ({"inputs": ["ref.bam"]}, *({"outputs": each} for each in refused)):
                with pytest.raises(Rejected, match="is in use"):
                    await cluster.submit(job(**fields))
            await gridjobs.arun(job("b.bai", "qc/x", outputs={"*.bai": "back", "qc/": "back/qc"}), on=cluster)
        finally:
            await cluster.cancel(first)
    assert files() == {"b.bai": "new", "qc/x": "new"}


@pytest.mark.parametrize("pack", [None, 2])
async def test_each_row_owes_its_own_matches_and_its_values_are_no_wildcards(connect, pack):
    rows = [{"s": "a1", "f": "a1"}, {"s": "b[1]", "f": "b[1]"}, {"s": "a[1]", "f": "other"}]
    spec = job("$f/x.bam", "$f.log", array=rows, outputs={"{s}/*.bam": "back/{s}/*.bam", "{s}.log": "back/{s}.log"})
    async with connect("scratch") as cluster:
        outcome = await gridjobs.arun(spec, on=cluster, pack=pack, allow_failures=1)
    assert outcome.failed_indices == (2,)
    assert sorted(files()) == ["a1.log", "a1/x.bam", "b[1].log", "b[1]/x.bam"]


async def test_an_array_keeps_the_matches_of_its_earlier_attempt_and_a_plain_job_does_not(connect):
    again = gridjobs.Resubmit(exit_codes=[1], attempts=2, delay=0)
    async with connect("workdir") as cluster:
        more = '[ "$GRID_ARRAY_INDEX$GRID_ATTEMPT" != 11 ]'
        spec = job("$GRID_ARRAY_INDEX.bam", more=more, array=2, outputs=["back/*.bam"])
        await gridjobs.arun(spec, on=cluster, resubmit=again)
        spec = job("$GRID_ATTEMPT.txt", more="[ $GRID_ATTEMPT = 2 ]", outputs=["back/*.txt"])
        await gridjobs.arun(spec, on=cluster, resubmit=again)
    assert sorted(files()) == ["0.bam", "1.bam", "2.txt"]
    assert not os.listdir("work/.gridjobs/starts1")


@pytest.mark.parametrize("where", ["scratch", "workdir"])
async def test_the_cache_restores_the_matches_and_nothing_else(connect, where):
    fill({"back/mine.bam": "mine"})
    spec = job("out/a.bam", "out/b.bam", outputs={"out/*.bam": "back"})
    async with connect(where) as cluster:
        await gridjobs.arun(spec, on=cluster, cache=True)
        os.remove("back/a.bam"), os.remove("back/mine.bam")
        assert (await gridjobs.arun(spec, on=cluster, cache=True)).cached
    assert files() == {"a.bam": "new", "b.bam": "new"}


def test_matches_stay_out_of_the_snapshot_and_lineage_names_their_folder(connect):
    fill(dict.fromkeys(("main.py", "a.csv", "data/kept.csv", "src/s1.bam", "src/lib.py"), ""))
    spec = JobSpec(code=".", array=[{"s": "s1"}], outputs={"*.csv": "*.csv", "{s}*.bam": "src", "{s}.txt": "{s}.txt"})
    assert sorted(map(os.path.relpath, take_snapshot(spec).sources)) == ["data/kept.csv", "main.py", "src/lib.py"]
    assert output_places(spec) == [".", "src", "s1.txt"]


@pytest.mark.parametrize(
    ("outputs", "words"),
    [
        ({"**/*.bam": "back"}, "any depth"),
        ({"*.bam": "back/*.cram"}, "keeps its name"),
        (["back/{s}*.bam"], "could match both 's1\\*.bam' of row 0 and 's10\\*.bam' of row 2"),
    ],
)
def test_a_pattern_that_would_mislead_is_refused(outputs, words):
    rows = [{"s": "s1"}, {"s": "s2"}, {"s": "s10"}]
    check_patterns(JobSpec(array=rows, outputs=["{s}.*", "*_{s}.txt"]))
    with pytest.raises(InvalidSpec, match=words):
        check_patterns(JobSpec(array=rows, outputs=outputs))


def test_a_cluster_that_copies_by_itself_refuses_a_pattern():
    with pytest.raises(Unsupported, match="cannot take the pattern"):
        gridjobs.connect("tes+http://127.0.0.1:1").render(job(image="alpine", outputs=["s3://bucket/*.bam"]))


async def test_what_a_running_job_has_stored_keeps_its_form(tmp_path):
    stored = json.loads((GOLDEN / "patterns.json").read_text())
    assert note_of("g1family", "qc/*.png") == stored["note"]
    stamp = read_closing(stored["closing"].encode(), "g1token", None).matched("qc/*.png")
    assert (stamp.size, stamp.files) == (1200, 3)
    entries = await declared(LocalHost(), str(tmp_path), JobSpec(outputs={"qc/*.png": "qc", "plots/": "plots"}))
    assert {entry_name("hold", e, is_output=bool(e.kind)).text: e.files for e in entries} == stored["holds"]


signs = st.lists(st.sampled_from(["a", "b", ".x", "*", "?", "[ab]", "[!a]", "[", "$ '"]), min_size=1, max_size=4)


def test_the_shell_and_the_holds_agree_on_what_a_pattern_takes(tmp_path):
    names = ["a", "b", "ab", "ba", "a.x", ".x", "[", "[a", "$ '", "abab"]
    fill({tmp_path / name: "" for name in names})

    @given(signs.map("".join), signs.map("".join))
    def check(one, other):
        script = f'for p in {glob_of(one)}; do [ ! -f "$p" ] || echo "${{p#./}}"; done'
        taken = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, text=True).splitlines()
        assert set(taken) == {name for name in names if patterns.takes(one, name)}
        assert patterns.overlap(one, other) or not any(patterns.takes(other, name) for name in taken)

    check()
