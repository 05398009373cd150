import json
import os
import pty
import shlex
import signal

import psutil
import pytest

from gridjobs import JobSpec
from gridjobs.client.targets import opened
from gridjobs.concurrency import block_on
from gridjobs.lifecycle.policy import RunOptions
from gridjobs.lifecycle.record import MemoryStore, Turn
from gridjobs.lifecycle.run import Run
from gridjobs.lifecycle.standalone import drive
from tests.support.common import eventually
from tests.support.docs import blocks

NIGHT = "scheduled__2026-01-01T00:00:00+00:00"
JOBS = {
    "sweep-1": {"prefect": "aaa", "run": "brave-otter"},
    "sweep-2": {"prefect": "aaa+bbb", "run": "brave-otter"},
    "sweep[3]": None,
    "align": {"airflow": "here", "dag": "genomes", "run": NIGHT, "task": "t", "index": "-1"},
    "report": {"airflow": "here", "dag": "sales", "run": NIGHT, "task": "t", "index": "-1"},
}


def submit(name, origin, on="local://"):
    async def detach():
        async with opened(on) as clusters:
            spec = JobSpec(command="sleep 600", name=name)
            await drive(Run(spec, clusters, RunOptions(), MemoryStore(), Turn(origin=origin), detach=True))

    block_on(detach())


@pytest.fixture
def jobs(fake_cluster):
    for name, origin in JOBS.items():
        fake_cluster.play("queued" if name == "sweep-2" else "running")
        submit(name, origin)
    return lambda: sorted(job.spec.name for job in fake_cluster.jobs if job.status.state == "cancelled")


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("--name sweep*", ["sweep-1", "sweep-2", "sweep[3]"]),
        ("--name sweep", []),
        ("--name sweep[3]", ["sweep[3]"]),
        ("--name *[3]", ["sweep[3]"]),
        ("--name sweep-? --state queued", ["sweep-2"]),
        ("--run aaa", ["sweep-1", "sweep-2"]),
        ("--run bbb", ["sweep-2"]),
        ("--run brave-otter --state running", ["sweep-1"]),
        (f"--run genomes/{NIGHT}", ["align"]),
    ],
)
def test_cancel_ends_what_list_shows(cli, jobs, words, names):
    assert sorted(job["name"] for job in cli("list", "--json", *words.split()).json) == names
    refused = cli("cancel", *words.split())
    assert (refused.code, jobs()) == (1 if names else 0, [])
    assert all(name in refused.err for name in names)
    assert (cli("cancel", "--yes", *words.split()).code, jobs()) == (0, names)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "Name the jobs"),
        (["1", "--state", "queued"], "not both"),
        (["--name", ""], "is empty"),
        (["--name", "sweep*", "--run", ""], "is empty"),
        (["--state", "runing"], "state"),
        (["--run", NIGHT], f"write genomes/{NIGHT} or sales/{NIGHT}"),
    ],
)
def test_a_cancel_that_may_mean_more_than_was_wanted_is_refused(cli, jobs, words, cause):
    ran = cli("cancel", "--yes", *words)
    assert (ran.code, cause in ran.err, jobs()) == (125, True, [])


def test_a_pattern_is_applied_before_the_page_is_cut(cli, jobs):
    ran = cli("list", "--name", "sweep*", "--limit", "2")
    assert [line.split()[1] for line in ran.out.splitlines()[1:]] == ["sweep[3]", "sweep-2"]
    assert "There are 3 in all" in ran.err


def test_the_guide_runs(cli, jobs):
    for line in "".join(blocks("docs/guides/many-jobs.md", "sh")).splitlines():
        if "--watch" not in line:
            words = shlex.split(line, comments=True)[1:]
            assert cli(*words).code == (words[0] == "cancel" and "--yes" not in words), line
    assert jobs() == ["align", "sweep-1", "sweep-2"]


def until(screen, text):
    shown = b""
    while text not in shown:
        shown += os.read(screen, 4096)
    return shown


@pytest.mark.slow
def test_on_a_terminal_cancel_asks_and_the_watched_table_follows(cli, start):
    submit("sweep-1", JOBS["sweep-1"], os.environ["GRIDJOBS_ON"])
    submit("other", None, os.environ["GRIDJOBS_ON"])
    table, side = pty.openpty()
    quick = ("--set", "poll_interval=0.2")
    watcher = start("list", "--watch", *quick, stdout=side, env={**os.environ, "TERM": "xterm"})
    piped = start("list", "--watch", "--json", "--run", "aaa", *quick)
    until(table, b"2 running")
    assert [job["name"] for job in json.loads(piped.stdout.readline())] == ["sweep-1"]
    for answer, code in ((b"n\n", 1), (None, 130), (b"y\n", 0)):
        assert cli("status", "1", "--json").json["state"] == "running"
        screen, keys = pty.openpty()
        asking = start("cancel", "--run", "brave-otter", stdin=keys, stdout=keys, stderr=keys)
        assert b"sweep-1" in until(screen, b"Cancel 1 job on local://?")
        # Python misses a signal that comes between the question and the read.
        eventually(lambda pid=asking.pid: psutil.Process(pid).status() == psutil.STATUS_SLEEPING)
        os.write(screen, answer) if answer else asking.send_signal(signal.SIGINT)
        assert asking.wait(60) == code
    until(table, b"1 running, 1 cancelled")
    while json.loads(piped.stdout.readline())[0]["state"] != "cancelled":
        pass
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait(60) == 130
    assert cli("cancel", "2").code == 0
