"""`gridjobs clean`, with real jobs on local:// whose files and records are then made to look old."""

import contextlib
import json
import os
import random
import shlex
import shutil
import sqlite3
from pathlib import Path

import pytest

import gridjobs
from gridjobs import JobSpec, Unavailable
from gridjobs.backends.local.backend import LocalBackend
from gridjobs.cleaning import sweep
from gridjobs.cleaning.disk import Disk
from gridjobs.client import use_notes
from gridjobs.client.targets import settings_for
from gridjobs.families.batch import logs
from gridjobs.model import token_of
from gridjobs.shipping import store
from tests.support.ageing import age, tree
from tests.support.common import GOLDEN
from tests.support.docs import blocks
from tests.support.projects import Index, wheel, write


class Site:
    def __init__(self, folder, cli):
        self.folder, self.cli, self.scratch = folder, cli, folder / "my scratch"
        self.url = f"local://{folder}/state?cpus=8&kill_after=0.3&keep_for=1000d"
        self.on = ("--on", self.url, "--set", f"scratch={self.scratch}")
        self.code = str(write(folder / "project", {"main.py": "print(1)"}))

    def connect(self):
        return gridjobs.connect(self.url, scratch=str(self.scratch))

    def run(self, key, command="echo hello", cache=False, **fields):
        gridjobs.run(JobSpec(command=command, **fields), on=self.connect(), key=key, cache=cache)
        return key and self.scratch / token_of(key)

    def stored(self, pattern):
        return sorted(self.scratch.glob(f".gridjobs/store-*/v1/{pattern}"))

    def sql(self, *statements):
        with contextlib.closing(sqlite3.connect(next(self.folder.glob("state/*/state.db")), timeout=30)) as db, db:
            for statement in statements:
                db.execute(statement)

    def grow_old(self):
        age(self.scratch)
        self.sql(*(f"UPDATE {table} SET ended = ended - 40 * 86400" for table in ("jobs", "elements")))

    def clean(self, *flags):
        ran = self.cli("clean", *self.on, "--yes", "--json", *flags)
        assert ran.code == 0, ran.err
        return sorted(item["kind"] for item in ran.json["items"] if item["kind"] != "record")


@pytest.fixture
def site(tmp_path, cli):
    return Site(tmp_path, cli)


def test_it_shows_first_and_removes_only_when_told(site, cli, monkeypatch):
    old = site.run("old", "head -c 300000 /dev/urandom >data; mkdir -p a/b; touch a/b/c; chmod 500 a/b; echo hello")
    assert (old / "local-1.out").read_text().startswith("hello\n")
    site.grow_old()
    new, before = site.run("new"), tree(site.scratch)
    shown = cli("clean", *site.on, "--older-than", "14d")
    assert (shown.code, str(old) in shown.out, str(new) in shown.out, "--yes" in shown.err) == (1, True, False, True)
    preview = cli("clean", *site.on, "--dry-run", "--yes", "--json")
    assert (preview.code, preview.json["removed"], preview.json["bytes"] > 300000) == (0, False, True)
    assert site.clean("--older-than", "41d") == []
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    answers = [True, False]
    monkeypatch.setattr("typer.confirm", lambda *_, **__: answers.pop())
    assert (cli("clean", *site.on).code, tree(site.scratch)) == (1, before)
    assert cli("clean", *site.on).code == 0
    assert set(site.scratch.iterdir()) == {new, site.scratch / ".gridjobs"}
    assert len(list(site.scratch.glob(".gridjobs/uses1/*"))) == 1


def test_a_user_without_a_name_can_clean(site, tmp_path, monkeypatch):
    # As `id` answers in a container.
    (write(tmp_path / "bin", {"id": '#!/bin/sh\n/usr/bin/id -u; [ "$1" = -u ]\n'}) / "id").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    old = site.run("old", code=site.code)
    site.grow_old()
    assert site.stored("code/*")
    site.clean()
    assert (old.exists(), site.stored("code/*")) == (False, [])


def test_what_we_did_not_make_stays_and_no_link_is_followed(site, cli, tmp_path):
    theirs = write(tmp_path / "theirs", {"data": "x", f"{'a' * 26}.tar": "x"})
    ours, swapped = site.run("a", f"ln -s {theirs} link", code=site.code), site.run("b")
    shutil.rmtree(swapped)
    swapped.symlink_to(theirs)
    (top,) = site.scratch.glob(".gridjobs/store-*")
    (top / "v1/environments").symlink_to(theirs)
    write(site.scratch, {"g1experimentdata/x": "x", "slurm-1.out": "x", f"a\n{ours.name}/x": "x"})
    write(top, {"checkpoints/model/state": "x", "v1/code/notes.txt": "x", "v2/code/x": "x", "v1/sizes/job/1": ""})
    site.grow_old()
    age(theirs)
    before = tree(site.scratch)
    ran = cli("clean", *site.on, "--yes")
    assert "environments was passed over" in ran.err
    gone = {path for path in before - tree(site.scratch) if not path.startswith(ours.name) and ".use" not in path}
    assert ([Path(path).suffix for path in gone], ours.exists(), len(tree(theirs))) == ([".gz"], False, 2)


def test_nothing_goes_if_the_notes_are_behind_a_link(site, cli, tmp_path):
    site.run("a", code=site.code)
    (notes,) = site.stored("uses")
    notes.symlink_to(notes.rename(tmp_path / "notes"))
    site.grow_old()
    ran = cli("clean", *site.on, "--yes")
    assert (ran.code, "symbolic link" in ran.err, len(site.stored("code/*"))) == (125, True, 1)


def test_one_new_file_deep_inside_keeps_the_folder_and_its_snapshot(site):
    folder = site.run("a", "mkdir -p a/b; touch a/b/c", code=site.code)
    site.grow_old()
    os.utime(folder / "a/b/c")
    assert site.clean() == []
    site.grow_old()
    assert site.clean() == ["snapshot", "task folder"]


def test_a_silent_job_that_has_just_ended_keeps_its_folder(site):
    site.run("a", code=site.code)
    age(site.scratch)
    assert site.clean() == []


@pytest.mark.slow
def test_a_live_later_attempt_keeps_its_folder_snapshot_and_environment(site, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv-cache"))
    wheel(tmp_path / "wheels", "base", "1.0")
    with Index(tmp_path / "wheels") as index:
        monkeypatch.setenv("UV_DEFAULT_INDEX", index.address)
        spec = JobSpec(command='[ "$GRID_ATTEMPT" = 2 ] || exit 9', code=site.code, requirements=["base"], name="work")
        gridjobs.run(spec, on=site.connect(), resubmit=gridjobs.Resubmit(exit_codes=[9], delay=0))
    assert [path.name for path in site.stored("chores/*/*")] == ["local-2.out", "local-1.out"]
    site.grow_old()
    # Its second job is back in the queue.
    site.sql(
        "UPDATE jobs SET ended = NULL, held = 1 WHERE id = 4",
        "UPDATE elements SET state = 'queued', ended = NULL WHERE job = 4",
    )
    assert site.clean() == ["package", "task folder", "task folder"]
    assert (len(list(site.scratch.glob("g1*"))), site.stored("chores/*")) == (1, [])
    assert cli("cancel", *site.on, "4").code == 0
    site.grow_old()
    assert site.clean() == ["environment", "environment", "snapshot", "task folder"]
    assert [path.name for path in site.stored("*/*") if path.parent.name != "platforms"] == []


def test_a_job_on_its_way_keeps_its_folder_however_short_the_age(site):
    folder = site.run("a")
    site.sql("DELETE FROM elements", "DELETE FROM jobs")
    age(site.scratch, days=0.01)
    assert site.clean("--older-than", "1s") == []
    age(site.scratch, days=0.1)
    assert (site.clean("--older-than", "1s"), folder.exists()) == (["task folder"], False)


@pytest.mark.parametrize("moment", ["while the user reads", "as the files are set aside"])
def test_a_job_that_is_submitted_meanwhile_keeps_what_it_needs(site, monkeypatch, moment):
    old = site.run("old", code=site.code)
    site.grow_old()
    owner, name = (sweep, "carry_out") if moment == "while the user reads" else (Disk, "move")
    real, sent = getattr(owner, name), []

    async def submit_first(*arguments):
        if not sent:
            async with site.connect() as cluster:
                sent.append(await cluster.submit(JobSpec(command="cat main.py", code=site.code)))
                assert (await cluster.wait(sent[0])).state == "succeeded"
        return await real(*arguments)

    monkeypatch.setattr(owner, name, submit_first)
    assert site.clean() == ["task folder"]
    assert (old.exists(), len(site.stored("code/*")), list(site.scratch.rglob("*.part"))) == (False, 1, [])


def test_a_hit_keeps_a_cache_entry_with_its_outputs(site, tmp_path):
    def run(word):
        site.run(None, f"echo {word} >out", cache=True, outputs={"out": str(tmp_path / word)})

    run("used"), run("unused")
    site.grow_old()
    run("used")
    assert site.clean() == ["cache entry", "kept output", "task folder", "task folder"]
    (tmp_path / "used").unlink()
    run("used")
    assert ((tmp_path / "used").read_text(), list(site.scratch.glob("g1*"))) == ("used\n", [])


def test_a_cache_entry_keeps_the_folder_with_its_large_value(site):
    folder = site.run("a")
    site.grow_old()
    value = json.dumps({"file": f"{folder}/.gridjobs/values1/{'0' * 64}"})
    site.run(None, f"echo {shlex.quote(value)} >$GRID_RESULT", cache=True)
    assert site.clean() == []


def test_the_jobs_of_another_cluster_on_the_same_disk_keep_their_files(site, cli, tmp_path):
    folder = site.run("a", code=site.code)
    site.grow_old()
    ran = cli("clean", "--on", f"local://{tmp_path}/other", *site.on[2:], "--yes")
    assert ("1 more jobs stay" in ran.err, folder.exists(), len(site.stored("code/*"))) == (True, True, 1)


def test_nothing_goes_if_the_live_jobs_cannot_be_listed(site, cli, monkeypatch):
    site.run("a")
    site.grow_old()
    before = tree(site.scratch)

    def listing(*_, **__):
        raise Unavailable("The controller is down")

    monkeypatch.setattr(LocalBackend, "listing", listing)
    ran = cli("clean", *site.on, "--set", "retry_for=0", "--yes")
    assert (ran.code, "Nothing was removed" in ran.err, tree(site.scratch)) == (125, True, before)


def test_the_clusters_clock_counts(site, monkeypatch, tmp_path):
    site.run("a")
    site.grow_old()
    date = write(tmp_path / "bin", {"date": f"#!/bin/sh\necho $(($({shutil.which('date')} +%s) - 30 * 86400))\n"})
    (date / "date").chmod(0o755)
    monkeypatch.setenv("PATH", f"{date}:{os.environ['PATH']}")
    assert site.clean() == []
    assert site.clean("--older-than", "9d") == ["task folder"]


def test_many_folders_cost_no_more_commands_than_one(site, monkeypatch):
    site.run("a")
    (use,) = [use_notes.parse(path.name) for path in site.scratch.glob(".gridjobs/uses1/*")]
    real, counts = Disk._run, []

    def counted(*arguments, **options):
        counts[-1] += 1
        return real(*arguments, **options)

    monkeypatch.setattr(Disk, "_run", counted)
    for many in (1, 100):
        for token in map(token_of, map(str, range(many))):
            note = use._replace(token=token, folder=token).file_name
            write(site.scratch, {f"{token}/x": "", f".gridjobs/uses1/{note}": ""})
        site.grow_old()
        counts.append(0)
        assert len(site.clean()) >= many
    assert counts[0] == counts[1] < 25


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--older-than 14", "--older-than: '14' is not a clear duration"),
        ("--older-than 0d", "above zero"),
        ("--on tes+http://127.0.0.1:1", "out of reach"),
    ],
)
def test_refusals(cli, flags, words):
    ran = cli("clean", *flags.split())
    assert (ran.code, words in ran.err) == (125, True), ran.err


def test_the_manuals_example(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(write(tmp_path / "project", {"main.py": ""}))
    (block,) = blocks("docs/guides/cleaning.md", "sh")
    ran = [cli(*shlex.split(line)[1:]) for line in block.splitlines()]
    assert ([each.code for each in ran], ran[0].out) == ([0, 0, 0], "hello\n")
    assert "Nothing of ours" in ran[2].err
    assert len(list(Path("scratch").glob("g1*/local-1.out"))) == 1


def test_what_version_1_has_noted_still_reads():
    golden = json.loads((GOLDEN / "cleaning.json").read_text())
    for name, fields in golden["uses"].items():
        assert (list(use_notes.parse(name)), use_notes.Use(*fields).file_name) == (fields, name)
    assert {line: list(logs.parse(line)) for line in golden["logs"]} == golden["logs"]
    assert logs.LIST_NAME.fullmatch(golden["log_list"])[1] == "qqqqqqqq"
    assert golden["folders"] == [use_notes.IN_BASE, use_notes.IN_STORE, store.CHORES, logs.FOLDER]
    assert {url: settings_for(url).queue_mark() for url in golden["queue_marks"]} == golden["queue_marks"]
    assert {base: use_notes.base_mark(f"{base}/") for base in golden["base_marks"]} == golden["base_marks"]


def test_any_text_is_a_note_as_it_was_written_or_none():
    chance, parsed = random.Random(1), 0
    for _ in range(3000):
        text = (
            "".join(chance.choices(["a", ".", ".", ".", "-", " ", "7", "/", "\n"], k=chance.randrange(6, 11))) + "use"
        )
        if use := use_notes.parse(text):
            assert use.file_name == text
            parsed += 1
        assert (log := logs.parse(text)) is None or (text.endswith(log.path) and log.path.startswith("/"))
    assert parsed
