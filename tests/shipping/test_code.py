"""`code`: what a snapshot holds, and that a job runs the code of its submit."""

import io
import os
import subprocess
import tarfile

import pytest
from hypothesis import given, settings, strategies as st

import gridjobs
from gridjobs import InvalidSettings, InvalidSpec, JobFailed, JobSpec, Rejected
from gridjobs.client.shipper import take_snapshot
from gridjobs.client.targets import client_of
from gridjobs.lifecycle.record import Turn
from gridjobs.lifecycle.run import Run
from gridjobs.lifecycle.standalone import drive
from gridjobs.shipping import snapshot
from tests.support.projects import write

SAY = "python3 -c 'import json, lab; print(json.dumps(lab.WORD))' >$GRID_RESULT"


def names(code, **fields):
    with tarfile.open(fileobj=io.BytesIO(take_snapshot(JobSpec(code=code, **fields)).archive)) as tar:
        return [name for name in tar.getnames() if not name.startswith(".gridjobs/")]


def test_what_a_snapshot_leaves_out(tmp_path):
    left_out = [".git/HEAD", ".env", "a/.env.local", "env/pyvenv.cfg", "env/x.py", "a/__pycache__/x.pyc", "big.bam"]
    left_out += [".gridjobs/x", "slurm-41.out", "data/x", "a/local.txt", "out/model", "liver.calls"]
    kept = [".gitignore", "a/.gitignore", "a/data", "keep.bam", "local.txt", "main.py"]
    write(tmp_path, dict.fromkeys(left_out + kept, ""))
    (tmp_path / ".gitignore").write_bytes(b"\xef\xbb\xbf*.bam\r\n!keep.bam\r\ndata/\r\n!\r\n")
    (tmp_path / "a/.gitignore").write_text("/local.txt\n")
    outputs = {"out": f"{tmp_path}/out", "{s}.calls": f"{tmp_path}/{{s}}.calls"}
    assert names(str(tmp_path), outputs=outputs) == kept


_PARTS = st.sampled_from(["a", "b", "*", "**", "a*", "?", "*.x"])
_RULES = st.builds(
    lambda sign, parts, end: f"{sign}{'/'.join(parts)}{end}",
    st.sampled_from(["", "/", "!"]),
    st.lists(_PARTS, min_size=1, max_size=2),
    st.sampled_from(["", "/"]),
)


@settings(max_examples=60)
@given(st.lists(_RULES, max_size=3))
def test_ignoring_agrees_with_git(tmp_path_factory, rules):
    folder = tmp_path_factory.mktemp("project")
    write(folder, dict.fromkeys(["a/a", "a/b/a.x", "a/b/c", "b", "c/a/b", "c/b.x"], ""))
    write(folder, {".gitignore": "\n".join([*rules, "!/.gitignore"])})
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    listing = ["git", "-c", "core.excludesFile=", "ls-files", "--others", "--exclude-standard"]
    assert names(str(folder)) == subprocess.check_output(listing, cwd=folder, text=True).split()


def test_packages_and_listed_folders_keep_their_names(tmp_path, monkeypatch):
    write(tmp_path, {"lab/__init__.py": "", "src/x.py": "", "run.py": "", ".git/HEAD": "", ".gitignore": "*.log"})
    write(tmp_path, {"src/x.log": ""})
    monkeypatch.chdir(tmp_path)
    assert (names("lab"), names("src"), names("lab/.")) == (["lab/__init__.py"], ["x.py"], ["__init__.py"])
    assert names(["src", "run.py"]) == ["run.py", "src/x.py"]
    with pytest.raises(InvalidSpec, match="cannot read .*absent"):
        names("absent")


def test_the_refusal_of_a_large_project_names_its_largest_files(tmp_path):
    write(tmp_path, {"small.py": "", "reads.fq": ""})
    os.truncate(tmp_path / "reads.fq", 2**40)
    with pytest.raises(InvalidSpec, match=r"the limit is 200M. The largest files are reads.fq \(1T\)"):
        snapshot.take([str(tmp_path)])


async def test_an_edit_never_reaches_a_queued_job_and_the_same_code_is_sent_once(connect, tmp_path):
    project = write(tmp_path / "project", {"src/lab.py": "WORD = 'old'"})
    spec = JobSpec(command=SAY, code=project)
    async with connect() as cluster:
        blocker = await cluster.submit(JobSpec(command="sleep 600", cpus=8))
        first, twin = await cluster.submit(spec, key="first"), await cluster.submit(spec)
        assert len(list(tmp_path.glob("scratch/.gridjobs/store-*/v1/code/*"))) == 1
        write(project, {"src/lab.py": "WORD = 'new'"})
        second = await cluster.submit(spec)
        with pytest.raises(Rejected, match="another spec"):
            await cluster.submit(spec, key="first")
        await cluster.cancel(blocker)
        assert [(await cluster.wait(job)).result for job in (first, twin, second)] == ["old", "old", "new"]


async def test_inputs_lie_on_top_and_a_workdir_keeps_its_meaning(connect, tmp_path):
    project = write(tmp_path / "project", {"lab.py": "WORD = 'code'"})
    given = write(tmp_path / "given", {"lab.py": "WORD = 'input'"})
    spec = JobSpec(command=SAY, code=project, inputs=[given / "lab.py"])
    assert (await gridjobs.arun(spec, on=connect())).result == "input"
    line = 'echo "[\\"$PWD\\", $(ls "$GRID_CODE" | wc -l)]" >$GRID_RESULT'
    spec = JobSpec(command=line, code=project, workdir=str(tmp_path / "shared"))
    assert (await gridjobs.arun(spec, on=connect())).result == [str(tmp_path / "shared"), 1]


async def test_a_retry_takes_the_mended_code_and_keeps_nothing_of_the_old(connect, tmp_path, store):
    project = write(tmp_path / "project", {"lab/__init__.py": "raise OSError"})

    async def attempt(number):
        spec = JobSpec(command=f"test ! -e lab/__init__.py && {SAY}", code=project)
        async with client_of(connect()) as cluster:
            return (await drive(Run(spec, {"site": cluster}, None, store, Turn(try_id=number)))).checked()

    with pytest.raises(JobFailed):
        await attempt("1")
    (project / "lab/__init__.py").unlink()
    write(project, {"lab.py": "WORD = 'mended'"})
    assert (await attempt("2")).result == "mended"


@pytest.mark.parametrize(
    ("mode", "owner", "words"), [(0o777, None, "writable by others"), (0o700, 65534, "another user")]
)
async def test_a_store_that_others_control_is_refused(connect, tmp_path, mode, owner, words):
    if owner and os.getuid():
        pytest.skip("only root can give a folder away")
    (store := tmp_path / "store").mkdir()
    store.chmod(mode)
    os.chown(store, owner or -1, -1)
    async with connect(store=str(store)) as cluster:
        with pytest.raises(InvalidSettings, match=words):
            await gridjobs.arun(JobSpec(command="true", code=write(tmp_path / "p", {"a": ""})), on=cluster)
        assert await cluster.jobs() == []


async def test_scripts_that_were_saved_on_windows_run_and_data_stays_as_it_is(connect, tmp_path):
    project = write(tmp_path / "project", {"run": "", "more.sh": "", "data.csv": ""})
    (project / "run").write_bytes(b"\xef\xbb\xbf#!/bin/sh\r\n. ./more.sh\r\n")
    (project / "run").chmod(0o755)
    (project / "more.sh").write_bytes(b'wc -c <data.csv >"$GRID_RESULT"\r\n')
    (project / "data.csv").write_bytes(b"a\r\n")
    assert (await gridjobs.arun(JobSpec(command="./run", code=project), on=connect())).result == 3
