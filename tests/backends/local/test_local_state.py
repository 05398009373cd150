"""The state folder, keys, and what a job gets of its submitter."""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

import gridjobs
from gridjobs import InvalidSettings, InvalidSpec, JobNotFound, JobSpec, Rejected
from gridjobs.backends.local.records import Definition, Verdict
from gridjobs.backends.local.store import Layout
from tests.backends.local.helpers import background, finish, gated, lines_in, until
from tests.support.common import GOLDEN, eventually


def stored():
    contents = []
    for path in Path("state").rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            contents += [path.read_bytes()] if path.is_file() else []
    return b"".join(contents)


@pytest.mark.slow
def test_processes_that_race_on_a_new_folder_start_each_key_once(local):
    program = """
import gridjobs, sys
cluster = gridjobs.connect_blocking()
print(flush=True); sys.stdin.read()
print([cluster.submit(gridjobs.JobSpec(command=f"echo {n} >>ran"), f"key {n}").id for n in range(20)])
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        racers = [stack.enter_context(subprocess.Popen([sys.executable, "-c", program], **pipes)) for _ in range(3)]
        for racer in racers:
            racer.stdout.readline()
        for racer in racers:
            racer.stdin.close()
        assert len({racer.stdout.read() for racer in racers}) == 1
    assert [local.wait(status.handle, 60).state for status in local.history()] == ["succeeded"] * 20
    assert sorted(map(int, lines_in("ran"))) == list(range(20))


def test_secrets_are_private_while_queued_and_gone_once_started_or_cancelled(local):
    used, unused = uuid.uuid4().hex, uuid.uuid4().hex
    local.submit(gated("go", cpus=4))
    handle = local.submit(JobSpec(command=f'echo "$S" >>seen; {until("end")}', secrets={"S": used}, array=2))
    local.cancel(local.submit(JobSpec(command="true", secrets={"S": unused})))
    assert used.encode() in stored()
    for path in [*Path("state").glob("*"), *Path("state").glob("*/*"), *Path("state").glob("*/jobs/*/*")]:
        with contextlib.suppress(FileNotFoundError):
            assert not path.stat().st_mode & 0o077, path
    Path("go").touch()
    assert lines_in("seen", 2) == [used, used]
    assert used.encode() not in stored()
    assert unused.encode() not in stored()
    Path("end").touch()
    assert local.wait(handle, 60).state == "succeeded"


def test_a_job_gets_its_submitters_path_and_none_of_its_credentials(local, monkeypatch, tmp_path):
    token = uuid.uuid4().hex
    for name in ("AIRFLOW__CORE__FERNET_KEY", "PREFECT_API_KEY", "SLURM_JWT", "AWS_SECRET_ACCESS_KEY", "ANYTHING"):
        monkeypatch.setenv(name, token)
    monkeypatch.setenv("https_proxy", f"http://me:{token}@127.0.0.1:9")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    handle = local.submit(JobSpec(command=f"env; echo >up; {until('go')}"))
    lines_in("up")
    assert token not in str([process.environ() for process in background()])
    Path("go").touch()
    local.wait(handle, 60)
    seen = dict(line.partition("=")[::2] for line in local.logs(handle))
    assert seen["PATH"].startswith(f"{tmp_path}/bin:")
    assert (seen["HOME"], seen["PWD"], seen["TMPDIR"]) == (os.environ["HOME"], str(tmp_path), str(tmp_path))
    assert seen["USER"]
    assert token.encode() not in stored()


def test_output_survives_reopening_and_bulk(local):
    status = finish(local, "echo one; echo two >/dev/stderr; seq 300000")
    lines = list(local.logs(status.handle))
    assert (lines[:3], len(lines), lines[-1]) == (["one", "two", "1"], 300002, "300000")


def test_the_work_directory_is_made_or_refused(local, tmp_path):
    assert finish(local, "touch here", workdir="a b/c").state == "succeeded"
    assert (tmp_path / "a b/c/here").exists()
    with pytest.raises(InvalidSpec, match="work directory"):
        local.submit(JobSpec(command="true", workdir="a b/c/here/below"))
    with pytest.raises(InvalidSpec, match="'nice'"):
        local.submit(JobSpec(command="true", options={"local": {"nice": 1}}))


def test_listing_and_delete(local):
    first = finish(local, "exit 2", name="first", labels={"team": "a"})
    second = local.submit(gated("go", name="second", array=[3, 4]), "key")
    assert [status.handle for status in local.jobs()] == [second, first.handle]
    assert [status.name for status in local.history(labels={"team": "a"}, exit_code=2)] == ["first"]
    with pytest.raises(Rejected, match="cancel it first"):
        local.delete(second)
    Path("go").touch()
    folder = Path(local.wait(second, 60).native["folder"])
    local.delete(second)
    assert not folder.exists()
    with pytest.raises(JobNotFound):
        local.status(second)
    assert local.submit(JobSpec(command="true"), "key").id != second.id


@pytest.mark.slow
def test_old_jobs_are_pruned(connect):
    local = connect()
    # Only an idle dispatcher prunes, so the first job keeps the second on record until its end has been seen.
    kept, old = local.submit(gated("go")), finish(connect(keep_for=0), "true")
    Path("go").touch()
    eventually(lambda: not Path(old.native["folder"]).exists())
    assert [(status.handle, status.state) for status in local.history()] == [(kept, "succeeded")]


def test_where_the_state_lives(monkeypatch, tmp_path):
    def folder(url):
        return gridjobs.connect(url)._client.settings.state_folder

    monkeypatch.delenv("GRIDJOBS_LOCAL_STATE", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    assert folder("local://").is_relative_to(tmp_path)
    monkeypatch.setenv("GRIDJOBS_LOCAL_STATE", "~/chosen")
    assert folder("local://") == tmp_path / "chosen"
    assert folder("local:///a%20b?cpus=1") == Path("/a b")
    with pytest.raises(InvalidSettings, match="three slashes"):
        folder("local://relative/path")
    assert not list(tmp_path.iterdir())


def test_unusable_state_is_explained(local):
    Path("state").touch()
    with pytest.raises(InvalidSettings, match="GRIDJOBS_LOCAL_STATE"):
        local.jobs()
    Path("state").unlink()
    local.jobs()
    with contextlib.closing(sqlite3.connect(Layout(Path("state")).database, isolation_level=None)) as db:
        db.execute("PRAGMA user_version = 2")
        with pytest.raises(InvalidSettings, match="newer gridjobs"):
            local.jobs()
        db.execute("PRAGMA user_version = 1")


def test_a_state_folder_of_version_1_is_written_alike_and_still_works(local, tmp_path):
    golden = json.loads((GOLDEN / "local_state.json").read_text().replace("$FOLDER", str(tmp_path)))
    fresh = Layout(tmp_path / "fresh")
    fresh.prepare()
    with contextlib.closing(sqlite3.connect(fresh.database)) as db:
        schema = [
            " ".join(row[0].split())
            for row in db.execute("SELECT sql FROM sqlite_schema WHERE name NOT LIKE 'sqlite%'")
        ]
    assert schema == golden["schema"]
    assert json.loads(Definition.loads(json.dumps(golden["definition"])).dumps()) == golden["definition"]
    assert list(Verdict._fields) == list(json.loads(golden["files"]["runs/abc/verdict.json"]))

    root = tmp_path / "state" / "gridjobs-v1"
    for name, text in golden["files"].items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    os.mkfifo(root / "dispatcher.fifo")
    with contextlib.closing(sqlite3.connect(root / "state.db")) as db, db:
        db.executescript(";".join([*golden["schema"], *golden["rows"], "PRAGMA user_version = 1"]))
        db.execute("UPDATE jobs SET definition = ?", [json.dumps(golden["definition"])])
    status = local.wait(local.attach(7), 60)
    assert (status.name, status.failed_indices, status.elements[1].exit_code) == ("old", [1], 3)
    assert list(local.logs(status.handle)) == ["[1] from before", "[2] element 2 has s3cret"]
