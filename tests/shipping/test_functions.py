"""What travels with a function, and what comes back. The node's Python sees no package of this one's."""

import ast
import collections
import dataclasses
import datetime
import enum
import functools
import gc
import json
import math
import re
import sys
import threading
import time
import xml.dom.minidom
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

import pytest
from hypothesis import given, strategies as st

import gridjobs
from gridjobs import InvalidSpec, JobFailed, JobSpec
from gridjobs.client.targets import client_of
from gridjobs.lifecycle.policy import RunOptions
from gridjobs.lifecycle.run import Run
from gridjobs.lifecycle.standalone import drive
from gridjobs.shipping import calls
from gridjobs.shipping.functions import Shipped, function_spec
from gridjobs.shipping.on_node import call as on_node
from gridjobs.shipping.values import value_of
from tests.support.common import GOLDEN
from tests.support.projects import write

BARE = [sys.executable, "-I", "-S"]
RATE = 1
RATE += 1
WORDS = {"pattern": re.compile("a+"), "day": datetime.date(2026, 1, 2), "names": frozenset("ab")}
LOCK = threading.Lock()
Pair = collections.namedtuple("Pair", "left right")


class Mode(enum.Enum):
    FAST = "fast"


@dataclasses.dataclass
class Config:
    depth: int = RATE
    mode: Mode = Mode.FAST

    def deeper(self):
        return Deeper(self.depth + 1)


class Deeper(Config):
    pass


class TooDeep(Exception):
    pass


@functools.cache
def even(number):
    return number == 0 or odd(number - 1)


def odd(number):
    return number != 0 and even(number - 1)


@pytest.fixture
def call(connect):
    async def call(function, *args, serializer="json", python=BARE, read_as=None, options=None, **more):
        shipped = Shipped(function, serializer)
        own = shipped.own if (read_as or serializer) == "pickle" else None
        async with client_of(connect()) as cluster:
            done = await drive(Run(shipped.spec(args, python=python, **more), {"site": cluster}, options))
        return value_of(done.with_values(own), own)

    return call


async def test_helpers_classes_constants_and_imports_travel_and_the_rest_of_the_file_does_not(call):
    offset = 10

    def work(LOCK):
        assert "pytest" not in sys.modules
        text = xml.dom.minidom.parseString("<a/>").documentElement.tagName
        found = WORDS["pattern"].findall("baa")
        return [even(4), Config().deeper().depth + offset + LOCK, text, found, mean([1, 3]), Pair(1, 2).right]

    assert await call(work, 100) == [True, 113, "a", ["aa"], 2, 2]


def test_what_cannot_travel_is_refused():
    short = lambda: 1  # noqa: E731

    def locked():
        return LOCK

    def where():
        return __file__

    def uses_lambda():
        return short()

    for function, words in ((locked, "'LOCK'.*lock"), (where, "__file__"), (uses_lambda, "'short'.*cannot travel")):
        for serializer in ("json", "pickle"):
            with pytest.raises(InvalidSpec, match=words):
                function_spec(function, serializer=serializer)


async def test_a_module_that_the_code_lacks_is_refused(call, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path / "elsewhere", {"left_behind.py": "N = 1"}))
    import left_behind

    def work():
        return left_behind.N

    with pytest.raises(InvalidSpec, match="uses the module left_behind, but `code` does not hold"):
        await call(work, fields={"code": write(tmp_path / "project", {"a.py": ""})})
    assert await call(work, python="python3", fields={"code": tmp_path / "elsewhere"}) == 1


async def test_pickle_carries_classes_frames_and_the_functions_own_exception(call):
    import pandas as pd

    def work(config, frame):
        if config.depth > 5:
            raise TooDeep(config)
        return config.deeper(), frame * 2, frame.to_numpy().sum(axis=0)

    frame = pd.DataFrame({"x": range(200_000)})
    deeper, doubled, sums = await call(work, Config(3), frame, serializer="pickle", python=sys.executable)
    assert (deeper, doubled.equals(frame * 2), sums.tolist()) == (Deeper(4), True, [frame.x.sum()])
    with pytest.raises(TooDeep) as error:
        await call(work, Config(6), None, serializer="pickle")
    assert error.value.args == (Config(6),)
    assert "in work\n    raise TooDeep(config)" in str(error.value.__cause__)


async def test_nothing_is_unpickled_unless_that_was_chosen(call):
    def work():
        return {1}

    with pytest.raises(JobFailed, match="serializer='pickle' was not chosen"):
        await call(work, serializer="pickle", read_as="json")


async def test_json_carries_numpy_numbers_paths_dates_and_nan(call):
    def work(path, day):
        import numpy as np

        more = {np.int64(1): np.arange(2), "when": np.datetime64("2026-01-02T03:04:05.000000000")}
        return {"loss": np.float32("nan"), "n": np.int64(3), "path": path / "b", "year": day.year, "day": day, **more}

    value = await call(work, Path("/a"), WORDS["day"], python=sys.executable)
    assert math.isnan(value.pop("loss"))
    assert value.pop("when") == datetime.datetime.fromisoformat("2026-01-02T03:04:05")
    assert value == {"n": 3, "path": Path("/a/b"), "year": 2026, "day": WORDS["day"], "1": [0, 1]}


_LEAVES = st.none() | st.integers() | st.floats(allow_nan=False) | st.text() | st.dates() | st.timedeltas()
_KEYS = st.sampled_from(["a", "value", "tagged", "__gridjobs__"])


@given(st.recursive(_LEAVES, lambda inner: st.lists(inner) | st.dictionaries(_KEYS, inner), max_leaves=8))
def test_any_json_value_comes_back_as_it_was(value):
    entry = json.loads(json.dumps(on_node.pack(value, None, 2**20, None), allow_nan=False))
    assert on_node.unpack(entry, None) == value


def test_stored_values_still_open():
    for entry, shown in json.loads((GOLDEN / "values.json").read_text()):
        assert repr(on_node.unpack(entry, {"Config": Config, "Mode": Mode}.__getitem__)) == shown


async def test_large_values_go_through_files_and_an_element_gets_only_its_item(call):
    def work(item, tail):
        script = Path(__import__("os").environ["GRID_TMP"], "script").read_text()
        return [item + tail, "item-" + "two" in script]

    items, tail = ["a" * 200_000, "item-two"], "z" * 2**21
    assert await call(work, tail, items=items, fields={"setup": "cd /"}) == [[item + tail, False] for item in items]


async def test_a_value_whose_file_was_changed_is_an_error(connect, tmp_path, store):
    def work():
        return "x" * 100_000

    async def run():
        async with client_of(connect()) as cluster:
            return value_of((await drive(Run(function_spec(work), {"site": cluster}, None, store))).with_values())

    assert await run() == work()
    (file,) = tmp_path.glob("scratch/*/.gridjobs/values1/*")
    file.write_text(file.read_text().replace("x", "y"))
    with pytest.raises(JobFailed, match="is not what the job left"):
        await run()


async def test_workers_of_multiprocessing_find_the_helpers(call):
    def work():
        import multiprocessing

        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.map(odd, [1, 2])

    assert await call(work, python=sys.executable) == [True, False]


async def test_files_are_named_after_arguments_and_items(call, tmp_path):
    def shout(sample, kind="reads"):
        if sample == "skin":
            raise ValueError(sample)
        Path(f"{sample}.out").write_text(Path(f"{sample}.{kind}").read_text().upper() + Path("{kind}").read_text())

    write(tmp_path, {f"{name}.reads": name for name in ("liver", "lung", "skin")} | {"{kind}": "!"})
    files = {
        "inputs": [f"{tmp_path}/{{sample}}.{{kind}}", f"{tmp_path}/{{kind}}"],
        "outputs": [f"{tmp_path}/{{sample}}.out"],
    }
    await call(shout, "liver", fields=files)
    with pytest.raises(JobFailed):
        await call(shout, items=["skin", "lung"], fields=files)
    assert {path.name: path.read_text() for path in tmp_path.glob("*.out")} == {
        "liver.out": "LIVER!",
        "lung.out": "LUNG!",
    }


async def test_files_are_named_after_a_rows_columns(connect, tmp_path):
    rows = [{"S": name} for name in "abc"]
    line = 'cat $S.in >$S.out; echo x >"{other}"; [ $S$GRID_ATTEMPT != b1 ] && [ $S != c ]'
    write(tmp_path, {f"{name}.in": name for name in "abc"})
    outputs = [f"{tmp_path}/{{S}}.out", f"{tmp_path}/{{other}}"]
    spec = JobSpec(command=line, array=rows, inputs=[f"{tmp_path}/{{S}}.in"], outputs=outputs)
    await gridjobs.arun(spec, on=connect(), allow_failures=1, resubmit={"exit_codes": [1], "attempts": 2, "delay": 0})
    assert {path.name: path.read_text() for path in tmp_path.glob("*.out")} == {"a.out": "a", "b.out": "b"}
    assert (tmp_path / "{other}").exists()
    with pytest.raises(InvalidSpec, match="the elements share a folder"):
        await gridjobs.arun(spec.replace(inputs={"in": f"{tmp_path}/{{S}}.in"}), on=connect())


@pytest.mark.parametrize("wanted", [False, True])
async def test_outputs_after_a_failure(call, tmp_path, wanted):
    def work():
        Path("log").write_text("so far")
        raise OSError

    files = {"outputs": [f"{tmp_path}/log", f"{tmp_path}/model"]}
    with pytest.raises(JobFailed, match="OSError"):
        await call(work, fields=files, options=RunOptions(outputs_on_failure=wanted))
    assert (tmp_path / "log").exists() is wanted


def test_a_constants_value_is_part_of_the_job():
    def spec(rate):
        def work():
            return rate

        return calls.steady(function_spec(work))

    assert spec(1) == spec(1) != spec(2)


async def test_a_task_has_the_defaults_that_it_was_defined_with_but_for_those_of_modules(call):
    import os

    tasks = []
    for name in ("liver", "lung"):

        def work(sample=name, pid=os.getpid()):  # noqa: B008
            return [sample, pid == os.getpid()]

        tasks.append(work)
    assert [await call(work) for work in tasks] == [["liver", True], ["lung", True]]


class BadSample(ValueError):
    def __init__(self, sample, why):
        super().__init__(f"{sample}: {why}")
        self.sample = sample


async def test_an_exception_that_takes_other_arguments_than_it_passes_on(call):
    def work():
        raise BadSample("liver", "empty")

    with pytest.raises(BadSample) as error:
        await call(work, serializer="pickle")
    assert (error.value.sample, str(error.value)) == ("liver", "liver: empty")


async def test_keys_that_json_would_merge_are_an_error(call):
    def work(more):
        return {1: "number", "1": "text"}

    with pytest.raises(InvalidSpec, match="two keys of a dict are both '1'"):
        await call(work, work(None))
    with pytest.raises(JobFailed, match="two keys of a dict are both '1'"):
        await call(work, None)


def test_a_name_in_braces_that_is_nearly_an_arguments_gives_a_warning(caplog):
    def work(sample):
        pass

    function_spec(work, ["liver"], fields={"outputs": ["{sampel}.txt", "{other}.txt", "{sample}.txt"]})
    assert caplog.messages == ["outputs: {sampel} names nothing, so it stays as it is; did you mean {sample}?"]


@pytest.mark.parametrize("named_by", ["argument", "column"])
def test_a_file_whose_name_has_the_braces_never_stands_in_silently_for_each_samples_own(tmp_path, caplog, named_by):
    def work(sample):
        pass

    def sent():
        inputs = {"in.txt": str(literal)}
        if named_by == "argument":
            spec = function_spec(work, ["liver"], fields={"inputs": inputs})
        else:
            spec = JobSpec(command="true", array=[{"sample": "liver"}], inputs=inputs)
        gridjobs.run(spec, on=f"local://{tmp_path}/state?scratch={tmp_path}/scratch")
        return [path.read_text() for path in tmp_path.glob("scratch/*/in.txt")]

    (tmp_path / "run[1]").mkdir()
    (literal := tmp_path / "run[1]/{sample}.txt").write_text("literal")
    assert sent() == ["literal"]
    assert caplog.text.count("so {sample} is not filled in") == 1
    (tmp_path / "run[1]/liver.txt").touch()
    with pytest.raises(InvalidSpec, match=r"that very name, or '.*/liver.txt'"):
        sent()


def test_many_threads_can_send_functions_at_once():
    def work(sample):
        return [mean([len(sample), number]) for number in range(3)]

    def at_depth(depth):
        return at_depth(depth - 1) if depth else function_spec(work, ["liver"])

    def give_way(*_):
        if sys._getframe(1).f_code is ast.parse.__code__:
            time.sleep(0.002)

    # As a finalizer may, in the middle of a parse.
    thresholds = gc.get_threshold()
    gc.callbacks.append(give_way)
    gc.set_threshold(30, 10**6, 10**6)
    try:
        with ThreadPoolExecutor(8) as pool:
            specs = list(pool.map(at_depth, range(32)))
    finally:
        gc.callbacks.remove(give_way)
        gc.set_threshold(*thresholds)
    assert specs == [at_depth(0)] * 32


def test_a_function_that_came_through_cloudpickle_still_has_its_source():
    import cloudpickle

    from gridjobs.shipping.functions import function_spec

    def local(number):
        return number + 1

    assert function_spec(cloudpickle.loads(cloudpickle.dumps(local)), [1]) == function_spec(local, [1])
