"""Packs of calls, with real processes."""

import os
import signal
import subprocess
import time

import pytest

import gridjobs
from gridjobs import Cause, JobFailed, Pack
from gridjobs.shipping.functions import function_spec

pytestmark = pytest.mark.slow


def test_a_slot_has_one_interpreter_and_each_call_its_own_arguments_index_and_folder(cluster, tmp_path):
    def call(item, shared):
        shared.append(item)
        seen = [os.getpid(), shared, os.environ["GRID_ARRAY_INDEX"], os.getcwd()]
        os.chdir("/")
        print(f"I am {item}", end="")
        subprocess.run(["echo", " too"], check=True)
        return seen

    outcome = gridjobs.run(function_spec(call, [[]], items=range(40)), on=cluster, pack=Pack(size=40, slots=2))
    values = [result["value"] for result in outcome.result]
    assert [value[1:] for value in values] == [[[n], str(n), str(tmp_path)] for n in range(40)]
    assert len({value[0] for value in values}) <= 2
    assert sorted(cluster.logs(outcome.handle)) == sorted(f"[{n}] I am {n} too" for n in range(40))


def test_a_call_that_takes_the_interpreter_with_it_fails_alone(cluster, ticking):
    clock = str(ticking)

    def call(how):
        if how == "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        if how == "late":
            signal.signal(signal.SIGTERM, lambda *_: os.remove(clock))
            open(clock, "w").close()
            while os.path.exists(clock):
                time.sleep(0.1)
        if how == "exit":
            os._exit(4)
        return 1 / len(how) if how != "set" else {1}

    items = ["a", "segfault", "bb", "exit", "", "late", "set", "cccc"]
    spec = function_spec(call, items=items, fields={"time_limit": "3s"})
    outcome = gridjobs.run(spec, on=cluster, pack=8, allow_failures=7)
    assert [(item.cause, item.exit_code) for item in outcome.jobs[0].elements.values()] == [
        *((None, 0), (Cause.SIGNAL, 139), (None, 0), (Cause.EXIT_CODE, 4), (Cause.EXIT_CODE, 1)),
        *((Cause.TIME_LIMIT, None), (Cause.EXIT_CODE, 1), (None, 0)),
    ]
    assert [outcome.result[index]["value"] for index in (0, 2, 7)] == [1, 0.5, 0.25]
    assert "ZeroDivisionError" in outcome.result[4]["traceback"]


def test_an_interpreter_that_cannot_start_fails_every_call_and_ends(cluster):
    def call(item):
        return item

    with pytest.raises(JobFailed, match=r"(?s)3 failed.*no-such-python"):
        gridjobs.run(function_spec(call, items=range(3), python="no-such-python"), on=cluster, pack=3)


def test_map_gives_the_values_before_a_calls_own_exception(cluster):
    def divide(one, other):
        return one / other

    with gridjobs.Executor(cluster) as pool:
        values = pool.map(divide, [1, 2, 3, 4], [1, 1, 0, 1], chunksize=4)
        assert [next(values), next(values)] == [1, 2]
        with pytest.raises(ZeroDivisionError):
            next(values)


def test_values_and_arguments_of_any_size_and_the_executors_own_pack(cluster):
    def mirror(data):
        return data[::-1]

    items = [os.urandom(size) for size in (0, 1, 1400, 1500, 3000, 40_000, 70_000, 300_000, 5)]
    with gridjobs.Executor(cluster, pack=Pack(size=5, slots=2)) as pool:
        assert list(pool.map(mirror, items)) == [item[::-1] for item in items]
        assert pool.submit(mirror, "ab").result() == "ba"
    assert len(cluster.jobs()) == 3


def test_a_call_whose_output_is_missing_fails_alone(cluster, tmp_path):
    def write(name):
        if name != "b":
            open(f"{name}.out", "w").close()
        return name

    with gridjobs.Executor(cluster, outputs=[f"{tmp_path}/home/{{name}}.out"]) as pool:
        values = pool.map(write, "abc", chunksize=3)
        assert next(values) == "a"
        with pytest.raises(JobFailed, match=r"Element 1 .*b\.out"):
            next(values)


def test_a_call_that_closes_its_output_leaves_the_next_able_to_print(cluster):
    def call(item):
        import sys

        print(item)
        sys.stdout.close()

    outcome = gridjobs.run(function_spec(call, items=range(2)), on=cluster, pack=2)
    assert list(cluster.logs(outcome.handle)) == ["[0] 0", "[1] 1"]
