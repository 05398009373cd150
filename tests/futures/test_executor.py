"""`gridjobs.Executor` as `concurrent.futures` describes one, with real jobs on local://."""

import asyncio
import concurrent.futures
import functools
import math
import subprocess
import sys
import threading
import time
from dataclasses import dataclass

import pytest

import gridjobs
from tests.support.common import eventually
from tests.support.projects import write


@dataclass
class Scale:
    by: int

    def __call__(self, number):
        return number * self.by

    def twice(self, number):
        return 2 * self(number)


def divide(top, bottom=1):
    return top / bottom


@pytest.fixture
def cluster(tmp_path):
    with gridjobs.connect_blocking(f"local://{tmp_path}/state?cpus=4", scratch=f"{tmp_path}/scratch") as cluster:
        yield cluster


def test_any_callable_that_a_process_pool_takes(cluster):
    functions = [divide, math.sqrt, str, Scale(3), Scale(3).twice, functools.partial(divide, bottom=8), Scale]
    with gridjobs.Executor(cluster) as pool:
        futures = [pool.submit(function, 4) for function in functions]
        assert set(concurrent.futures.as_completed(futures)) == set(futures)
        assert [future.result() for future in futures] == [4, 2, "4", 12, 24, 0.5, Scale(4)]
        assert isinstance(pool.submit(divide, 1, bottom=0).exception(), ZeroDivisionError)
        with pytest.raises(gridjobs.InvalidSpec, match="defined with `def`"):
            pool.submit(lambda: 1)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(divide, 1)


@pytest.mark.parametrize(("chunksize", "jobs"), [(1, 5), (2, 3)])
def test_map_keeps_the_order(cluster, chunksize, jobs):
    with gridjobs.Executor(cluster) as pool:
        assert list(pool.map(divide, range(5), [2] * 9, chunksize=chunksize)) == [0, 0.5, 1, 1.5, 2]
    assert len(cluster.history()) == jobs


def test_cancel_ends_the_job_and_no_future_has_a_thread(cluster):
    with gridjobs.Executor(cluster, cpus=4) as pool:
        first = pool.submit(time.sleep, 600)
        eventually(first.running)
        before = threading.active_count()
        rest = [pool.submit(time.sleep, 600) for _ in range(40)]
        eventually(lambda: len(cluster.jobs()) == 41)
        assert threading.active_count() - before < 12
        pool.shutdown(wait=False, cancel_futures=True)
        assert (all(future.cancelled() for future in rest), first.running()) == (True, True)
        assert first.cancel()
        assert not concurrent.futures.wait([first, *rest], timeout=120).not_done
    eventually(lambda: {job.state for job in cluster.history()} == {"cancelled"})


def test_an_exception_in_the_block_or_a_time_out_leaves_no_job(cluster):
    with pytest.raises(TimeoutError), gridjobs.Executor(cluster) as pool:  # noqa: PT012
        pool.submit(time.sleep, 600)
        next(pool.map(time.sleep, [600], timeout=1))
    eventually(lambda: {job.state for job in cluster.history()} <= {"cancelled"})


async def test_asyncio_and_the_life_cycles_options(cluster):
    def second_time():
        import os

        return os.environ["GRID_ATTEMPT"] == "2" or sys.exit(3)

    with gridjobs.Executor(cluster, resubmit={"exit_codes": [3], "delay": 0}) as pool:
        assert await asyncio.get_running_loop().run_in_executor(pool, second_time) is True


def test_the_code_and_the_arguments_are_those_of_the_submit(cluster, tmp_path):
    def read(numbers):
        import word

        return word.WORD, numbers

    project, numbers = write(tmp_path / "project", {"word.py": "WORD = 'old'"}), [1]
    with gridjobs.Executor(cluster, code=project) as pool:
        future = pool.submit(read, numbers)
        write(project, {"word.py": "WORD = 'new'"})
        numbers.append(2)
        assert (future.result(), pool.submit(read, numbers).result()) == (("old", [1]), ("new", [1, 2]))


CELLS = [
    "import dataclasses, gridjobs\nprint('loaded')",
    "@dataclasses.dataclass\nclass Point:\n    x: int = 0",
    "@dataclasses.dataclass\nclass Point:\n    x: int = 0\n    y: int = 5",
    "def move(point):\n    return Point(point.x + point.y)",
    "future = gridjobs.Executor(URL).submit(move, Point(1))\nfuture.add_done_callback(lambda f: print(f.result()))",
]


@pytest.mark.slow
@pytest.mark.parametrize("where", ["script", "notebook"])
def test_from_a_script_and_a_notebook_and_the_process_waits_at_its_end(tmp_path, where):
    cells = [cell.replace("URL", repr(f"local://{tmp_path}/state")) for cell in CELLS]
    shell = (
        "from IPython import InteractiveShell\nfor cell in %r:\n    InteractiveShell.instance().run_cell(cell, True)"
    )
    write(tmp_path, {"main.py": "\n".join(cells[:1] + cells[2:]) if where == "script" else shell % cells})
    env = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "main.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("loaded\nPoint(x=6, y=5)\n", "")


def test_each_call_of_a_chunk_has_its_own_files(cluster, tmp_path):
    def shout(sample):
        with open(f"{sample}.in") as source, open(f"{sample}.out", "w") as target:
            target.write(source.read().upper())

    write(tmp_path, {f"{name}.in": name for name in "abc"})
    files = {"inputs": [f"{tmp_path}/{{sample}}.in"], "outputs": [f"{tmp_path}/{{sample}}.out"]}
    with gridjobs.Executor(cluster, **files) as pool:
        list(pool.map(shout, "abc", chunksize=2))
    assert {path.stem: path.read_text() for path in tmp_path.glob("*.out")} == {"a": "A", "b": "B", "c": "C"}
    pool = gridjobs.Executor(cluster, outputs={"out": f"{tmp_path}/{{sample}}.out"})
    with pool, pytest.raises(gridjobs.InvalidSpec, match="the elements share a folder"):
        list(pool.map(shout, "abc", chunksize=2))
