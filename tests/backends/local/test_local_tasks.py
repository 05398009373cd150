"""Whole tasks on this machine: files, second attempts and checkpoints."""

import asyncio
import os
import sys
from pathlib import Path

import pytest

import gridjobs
from gridjobs import Checkpoint, InvalidSpec, JobFailed, JobSpec
from gridjobs.backends.local.store import Layout, Store
from tests.backends.local.helpers import finish, until
from tests.support.docs import run_examples


def test_tasks_that_name_their_files_alike_keep_them_apart(local):
    def task(word):
        Path(f"{word}.txt").write_text(word)
        both_here = f"touch {Path.cwd()}/{word}; {until(Path.cwd() / 'one')}; {until(Path.cwd() / 'two')}"
        files = {"inputs": {"in": f"{word}.txt"}, "outputs": {"out": f"results/{word}"}}
        return gridjobs.arun(JobSpec(command=f"{both_here}; tr a-z A-Z <in >out", **files), on=local)

    async def both():
        await asyncio.gather(task("one"), task("two"))

    asyncio.run(both())
    assert [Path("results", word).read_text() for word in ("one", "two")] == ["ONE", "TWO"]
    assert not Path("in").exists()


def test_missing_files_are_errors(local):
    with pytest.raises(InvalidSpec, match="nowhere"):
        local.submit(JobSpec(command="true", inputs=["nowhere"]))
    assert not local.history()
    with pytest.raises(JobFailed, match="unwritten") as failure:
        gridjobs.run(JobSpec(command="true", outputs=["unwritten"]), on=local)
    assert failure.value.outcome.cause == "staging"


def test_a_job_killed_for_memory_succeeds_on_its_second_attempt_in_the_same_folder(local):
    program = """
import os, time
open('attempts', 'a').write(attempt := os.environ['GRID_ATTEMPT'])
data = b'x' * 300 * 2**20
time.sleep(600 if attempt == '1' else 0)
"""
    spec = JobSpec(command=[sys.executable, "-Sc", program], memory="200M", outputs=["attempts"])
    outcome = gridjobs.run(spec, on=local, resubmit=True)
    assert [job.cause for job in outcome.jobs] == ["out_of_memory", None]
    assert Path("attempts").read_text() == "12"


@pytest.mark.slow
def test_every_rank_is_warned_and_the_work_goes_on(local, tmp_path, monkeypatch):
    # The timer's 50 minutes pass as soon as both ranks listen, however long they take to start.
    Path("sleep").write_text(
        '#!/bin/sh\n[ "$1" = 3000 ] || exec /bin/sleep "$@"\n'
        f"{until('up-$GRID_ATTEMPT-0')}; {until('up-$GRID_ATTEMPT-1')}\n"
    )
    Path("sleep").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    saved = '"$GRID_CHECKPOINT_DIR/$GRID_RANK"'
    work = f"touch up-$GRID_ATTEMPT-$GRID_RANK; {until('never')}"
    command = f"""trap 'echo >{saved}; exit 75' USR1; [ -e {saved} ] || {{ {work}; }}; touch "$GRID_DONE_FILE" """
    spec = JobSpec(command=command, tasks=2, time_limit="1h")
    outcome = gridjobs.run(spec, on=local, checkpoint=Checkpoint(warn_before="10m"), timeout=120)
    assert (outcome.jobs[0].exit_code, outcome.jobs[-1].exit_code) == (75, 0)


def test_a_work_folder_is_pruned_after_its_last_job(local):
    Path("data").touch()
    kept, gone = (finish(local, "true", inputs=["data"]) for _ in range(2))
    folders = [Path(status.native["workdir"]) for status in (kept, gone)]
    local.delete(gone.handle)
    for folder in folders:
        os.utime(folder, (0, 0))
    store = Store(Layout(Path("state").absolute()))
    store.prune()
    store.close()
    assert [folder.exists() for folder in folders] == [True, False]


def test_the_manuals_examples(local):
    assert run_examples("docs/clusters/local.md")["outcome"].result == [0, 1, 4, 9]
