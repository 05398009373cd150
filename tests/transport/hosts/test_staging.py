import asyncio
import os
import stat
from pathlib import Path
from urllib.parse import urlencode

import pytest

from gridjobs.model.errors import InvalidSpec, Rejected, Unavailable
from gridjobs.model.spec import JobSpec
from gridjobs.transport.hosts import LocalHost, staging
from gridjobs.transport.hosts.staging import check, fetch_output, not_copied, stage_in
from tests.support.docs import run_examples
from tests.support.sshd import sshd

TREE = {"a.txt": b"a", "empty": b"", "sub/it's $a\nname": b"b", "sub/deep/big": bytes(range(256)) * 9000}


async def stage_out(host, spec, workdir):
    """Copy the outputs unchecked. Those that can be copied are, before the rest are named in one error."""
    check(spec)
    problems = []
    for inside, outside in spec.outputs.items():
        try:
            await fetch_output(host, workdir, inside, outside)
        except Rejected as error:
            problems.append(not_copied(inside, error))
    if problems:
        raise Rejected("\n".join(problems))


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def work(tmp_path):
    return tmp_path / "work dir"


async def test_files_and_folders_go_in_and_come_back(host, tmp_path, work):
    source = fill(tmp_path / "source", TREE)
    (source / "hollow").mkdir()
    (source / "a.txt").chmod(0o777)
    (source / "link").symlink_to(fill(tmp_path / "elsewhere", {"linked": b"l"}))
    spec = JobSpec(
        inputs={"data": source, "in/one.txt": (source / "a.txt").as_uri()},
        outputs={"data": tmp_path / "back/data", "in/one.txt": tmp_path / "back/one"},
    )
    await stage_in(host, spec, str(work))
    await stage_out(host, spec, str(work))
    for copy in (work / "data", tmp_path / "back/data"):
        assert contents(copy) == TREE | {"link/linked": b"l"}
        assert (copy / "hollow").is_dir()
        assert [bool((copy / name).stat().st_mode & stat.S_IXUSR) for name in ("a.txt", "empty")] == [True, False]
    assert (tmp_path / "back/one").read_bytes() == b"a"
    assert not list(tmp_path.rglob("*.part"))


async def test_a_folder_that_exists_is_added_to_and_no_link_in_it_is_followed(host, tmp_path, work):
    outside = fill(tmp_path / "outside", {"file": b"untouched"})
    fill(work, {"data/kept": b"kept", "data/sub/old": b"old"})
    (work / "data/file").symlink_to(outside / "file")
    (work / "away").symlink_to(outside)
    source = fill(tmp_path / "source", {"file": b"new", "sub/old": b"newer", "more/x": b"x"})
    await stage_in(host, JobSpec(inputs={"data": source}), str(work))
    assert contents(work / "data") == contents(source) | {"kept": b"kept"}
    for inputs in ({"away/new/file": source / "file"}, {"away": source}):
        with pytest.raises(Rejected, match="link"):
            await stage_in(host, JobSpec(inputs=inputs), str(work))
    assert os.listdir(outside) == ["file"]
    assert (outside / "file").read_bytes() == b"untouched"


async def test_each_missing_output_is_named_and_the_others_arrive(host, tmp_path, work):
    fill(work, {"made": b"1", "broken/good": b"2", "looping/good": b"3", "linked/real": b"4"})
    (work / "broken/bad").symlink_to("nowhere")
    (work / "looping/up").symlink_to("..")
    (work / "linked/alias").symlink_to("real")
    os.mkfifo(work / "pipe")
    names = ["absent", "*.csv", "made", "broken", "looping", "pipe", "linked"]
    with pytest.raises(Rejected) as caught:
        await stage_out(host, JobSpec(outputs={name: tmp_path / "back" / name for name in names}), str(work))
    problems = str(caught.value).splitlines()
    assert [line.split("'")[1] for line in problems] == ["absent", "*.csv", "broken", "looping", "pipe"]
    assert f"{work}/absent" in problems[0]
    assert "it does not exist" in problems[1]
    assert contents(tmp_path / "back") == {"made": b"1", "linked/real": b"4", "linked/alias": b"4"}
    assert not (tmp_path / "back/linked/alias").is_symlink()


async def test_nothing_is_writable_by_everyone_whatever_the_umask(tmp_path, work):
    source = fill(tmp_path / "source", TREE)
    before = os.umask(0)
    try:
        await stage_in(LocalHost(), JobSpec(inputs={"a/b/data": source}), str(work))
    finally:
        os.umask(before)
    assert not [path for path in (work, *work.rglob("*")) if path.stat().st_mode & stat.S_IWOTH]


async def test_an_input_that_only_its_owner_can_read_stays_so(host, tmp_path, work):
    source = fill(tmp_path / "source", {"token": b"t", "patients/list": b"p"})
    (source / "token").chmod(0o600)
    (source / "patients").chmod(0o700)
    (source / "link").symlink_to("token")
    await stage_in(host, JobSpec(inputs={"data": source}), str(work))
    assert [(work / "data" / name).stat().st_mode & 0o077 for name in ("token", "patients", "link")] == [0, 0, 0]


async def test_nothing_is_copied_when_an_input_is_missing_or_endless(tmp_path, work):
    source = fill(tmp_path / "source", TREE)
    with pytest.raises(InvalidSpec, match=f"input 'typo'.*{tmp_path}/typo.*does not exist"):
        await stage_in(LocalHost(), JobSpec(inputs=[source, tmp_path / "typo"]), str(work))
    (source / "sub/up").symlink_to(source)
    with pytest.raises(InvalidSpec, match="leads back"):
        await stage_in(LocalHost(), JobSpec(inputs=[source]), str(work))
    assert not work.exists()


async def test_too_many_files_are_refused(tmp_path, work, monkeypatch):
    monkeypatch.setattr(staging, "MAX_ENTRIES", 3)
    with pytest.raises(InvalidSpec, match="more than 3 files"):
        await stage_in(LocalHost(), JobSpec(inputs=[fill(tmp_path / "source", TREE)]), str(work))


async def test_a_file_that_is_already_in_place_is_left_alone(work):
    path = fill(work, {"data": b"1"}) / "data"
    before = path.stat().st_ino
    spec = JobSpec(inputs=[path], outputs=[path])
    await stage_in(LocalHost(), spec, str(work))
    await stage_out(LocalHost(), spec, str(work))
    assert path.stat().st_ino == before


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"inputs": {"../up": "a"}}, "inside the work directory"),
        ({"inputs": {"a/../../up": "a"}}, "inside the work directory"),
        ({"inputs": {"/etc/file": "a"}}, "inside the work directory"),
        ({"outputs": {"~/file": "a"}}, "inside the work directory"),
        ({"outputs": {".": "a"}}, "inside the work directory"),
        ({"inputs": ["gs://bucket/file"]}, "not gs:// URLs"),
        ({"inputs": {"a": "x", "./a": "y"}}, "both be copied to 'a'"),
        ({"outputs": {"a": "x", "b": "x"}}, "both be copied to 'x'"),
    ],
)
def test_refusals(files, words):
    with pytest.raises(InvalidSpec, match=words):
        check(JobSpec(**files))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["in", "out"])
async def test_a_copy_that_is_cut_off_never_looks_whole(server, reach, openssh, tmp_path, work, way):
    host = reach(server, openssh=openssh)
    source, target = (tmp_path / "here", work) if way == "in" else (work, tmp_path / "here")
    fill(target, {"big": b"the old one"})
    with (fill(source, {"big": b""}) / "big").open("wb") as file:
        file.truncate(50 * 2**30)
    stage = stage_in if way == "in" else stage_out
    files = {"big": tmp_path / "here/big"}
    copy = asyncio.create_task(stage(host, JobSpec(inputs=files, outputs=files), str(work)))
    while not any(path.stat().st_size for path in Path(target).glob(".*.part")):
        assert not copy.done(), copy.exception()
        await asyncio.sleep(0.005)
    server.drop_connections()
    with pytest.raises(Unavailable):
        await copy
    assert contents(target) == {"big": b"the old one"}


@pytest.mark.slow
def test_the_manual_on_slurm_over_sftp(slurm, tmp_path, monkeypatch):
    reads = {"data/liver.reads": b"gattaca", "data/lung.reads": b"cattag"}
    monkeypatch.chdir(fill(tmp_path, {"samples.csv": b"b\na\n", "reference/genome.fa": b">1\n", **reads}))
    with sshd(slurm) as server:
        url = f"{server.url('labuser')}?{urlencode(server.settings | {'poll_interval': 0.2})}"
        run_examples("docs/guides/files.md", replace={"slurm+ssh://me@login.example.org": url, "/scratch/me": "runs"})
        assert contents(*server.home("labuser").glob("runs/*/reference")) == {"genome.fa": b">1\n"}
        assert server.count("subsystem 'sftp'")
    assert contents(tmp_path / "results") == {
        "sorted.csv": b"a\nb\n",
        "liver.calls": b"GATTACA",
        "lung.calls": b"CATTAG",
    }
