"""A state folder on a small disk of its own, which fills."""

import contextlib
import shutil
import sqlite3
import subprocess
from pathlib import Path

import pytest

import gridjobs
from gridjobs import GridError, JobSpec, Unavailable
from gridjobs.backends.local.records import PLAIN
from gridjobs.backends.local.store import Layout
from gridjobs.client import submitter
from gridjobs.concurrency.loop import block_on
from tests.backends.local.helpers import background, finish, gated, kill_dispatcher, lines_in, queued_for, until
from tests.support.common import cannot_start, eventually, need_root

pytestmark = pytest.mark.slow


class Disk:
    def __init__(self, path):
        self.path = path
        self.state = path / "state"
        self.is_full = f"the disk of {self.state} is full"

    def fill(self, *, reserve_too=False):
        if reserve_too:
            (Layout(self.state).root / "reserve").unlink(missing_ok=True)
        with contextlib.suppress(OSError), open(self.path / "filler", "ab", buffering=0) as file:
            while True:
                file.write(bytes(2**16))

    def use_up_files(self):
        with contextlib.suppress(OSError):
            for number in range(1000):
                (self.path / f"empty-{number}").touch()

    def clear(self):
        (self.path / "filler").unlink()


@pytest.fixture
def mounted(tmp_path):
    need_root("a tmpfs")
    (path := tmp_path / "disk").mkdir()
    done = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m,nr_inodes=200", "tmpfs", path], capture_output=True)
    if done.returncode:
        cannot_start(f"no tmpfs can be mounted: {done.stderr}")
    yield Disk(path)
    subprocess.run(["umount", "--lazy", path], check=True)


@pytest.fixture
def disk(mounted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield mounted
    shutil.rmtree(mounted.state, ignore_errors=True)  # That stops its jobs.
    eventually(lambda: not background(mounted.state))


@pytest.fixture
def small(disk):
    with gridjobs.connect_blocking(f"local://{disk.state}", cpus=1, kill_after=0.3, retry_for=0) as cluster:
        yield cluster


def started(cluster, command):
    handle = cluster.submit(JobSpec(command=f"echo >began; {until('gate')}; {command}"))
    lines_in("began")
    return handle


def starve(disk):
    """Fill the disk so that no room comes back, as beside a program that takes all there is."""
    with contextlib.closing(sqlite3.connect(Layout(disk.state).database)) as db:
        eventually(lambda: not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])
    disk.fill(reserve_too=True)


@pytest.mark.parametrize("lack", ["bytes", "files"])
@pytest.mark.parametrize("state", ["new", "idle", "busy"])
def test_a_submit_names_the_disk_and_leaves_no_doubt_about_a_job(disk, small, caplog, state, lack):
    if state == "idle":
        finish(small, "true")
        eventually(lambda: not background(disk.state))
    elif state == "busy":
        started(small, "true")
    disk.fill(reserve_too=True) if lack == "bytes" else disk.use_up_files()
    with pytest.raises(Unavailable, match=disk.is_full) as caught:
        small.submit(JobSpec(command="true"), "key")
    assert not caught.value.maybe_done
    with pytest.raises(GridError, match=disk.is_full):
        gridjobs.run(JobSpec(command="true"), on=small._cluster, timeout=60)
    assert "may still be running" not in caplog.text


@pytest.mark.parametrize("used", [False, True])
def test_a_submit_that_was_interrupted_is_known_to_have_made_nothing(disk, small, used):
    if used:
        finish(small, "true")
        eventually(lambda: not background(disk.state))
    disk.fill(reserve_too=True)

    async def find():
        return await submitter.find(small._cluster._client.session, submitter.Order(spec=JobSpec(), key="key"))

    assert not block_on(find()).refs
    disk.clear()
    assert finish(small, "true").state == "succeeded"


@pytest.mark.parametrize("starved", [False, True])
@pytest.mark.parametrize(
    ("command", "state", "cause"),
    [("yes", "failed", "unknown"), ("exit 3", "failed", "exit_code"), ("true", "succeeded", None)],
)
def test_a_job_under_which_the_disk_fills_gets_its_verdict(disk, small, starved, command, state, cause):
    handle = started(small, command)
    starve(disk) if starved else disk.fill()
    Path("gate").touch()
    status = small.wait(handle, 120)
    assert (status.state, status.cause, disk.is_full in status.reason) == (state, cause, state == "failed")
    # The dispatcher may have made room for the closing line in time.
    closed = Layout(disk.state).output(int(handle.id), PLAIN).stat().st_size > 0
    assert ("its disk may be full" in status.warning) == (state == "succeeded" and not closed)
    disk.clear()
    assert finish(small, "true").state == "succeeded"
    assert small.status(handle) == status


def test_a_job_that_fills_the_disk_can_be_deleted_to_make_room(disk, small):
    status = finish(small, "yes")
    assert (status.state, disk.is_full in status.reason) == ("failed", True)
    eventually(lambda: small.jobs(state="failed"))
    small.delete(status.handle)
    assert finish(small, "true").state == "succeeded"


def test_a_failure_names_the_full_disk_of_its_workdir(disk, connect):
    status = finish(connect(), "cat /dev/zero >big 2>/dev/null", workdir=str(disk.path))
    assert (status.exit_code, status.reason.partition(";")[0]) == (1, f"the disk of {disk.path} is full")


def test_jobs_can_be_cancelled_on_a_full_disk(disk, small):
    handles = [started(small, "true"), small.submit(gated("gate"))][::-1]
    disk.fill()
    for handle in handles:
        small.cancel(handle)
    assert [small.wait(handle, 120).state for handle in handles] == ["cancelled"] * 2


@pytest.mark.parametrize("dispatcher", ["lives", "is killed"])
def test_with_no_room_at_all_a_running_job_is_cancelled_and_a_queued_one_waits(disk, small, dispatcher):
    running, queued = started(small, "true"), small.submit(JobSpec(command="true"))
    queued_for(small, queued, "CPU")
    if dispatcher == "is killed":
        eventually(lambda: kill_dispatcher(disk.state))
    starve(disk)
    small.cancel(running)
    assert small.wait(running, 120).state == "cancelled"
    queued_for(small, queued, disk.is_full)
    with pytest.raises(Unavailable, match=disk.is_full):
        small.cancel(queued)
    disk.clear()
    assert small.wait(queued, 120).state == "succeeded"
