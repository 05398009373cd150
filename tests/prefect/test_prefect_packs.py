"""Mapped tasks in packs, and the task runner."""

import dataclasses
import functools
import os
import time
from collections import Counter
from pathlib import Path

import pytest
from prefect import flow, get_run_logger, runtime, task, unmapped
from prefect.cache_policies import INPUTS
from prefect.futures import as_completed

from gridjobs import InvalidSpec, JobFailed, Pack
from prefect_grid import GridTaskRunner, grid_task
from prefect_grid.server.api import Server
from prefect_grid.server.records import TASK, Document
from tests.prefect.helpers import Here, side_by_side, without_runner
from tests.support.common import eventually
from tests.support.docs import run_examples
from tests.support.prefect import PATIENCE

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("server")]


@pytest.fixture
def patient_packs(monkeypatch):
    """For tests that count jobs: on a busy machine, the calls of one map may come seconds apart."""
    monkeypatch.setattr("prefect_grid.runtime.packs._QUIET_SECONDS", 15)


@dataclasses.dataclass
class Model:
    depth: int


def ran(here):
    return Counter((here.folder / "ran").read_text().split())


def log_of(server, task_run_id):
    return [entry["message"] for entry in server.listed("logs", logs={"task_run_id": {"any_": [str(task_run_id)]}})]


def work(item, folder, bad=(), gated=()):
    with open(f"{folder}/ran", "a") as file:
        print(item, file=file)
    print(f"working on {item}")
    while item in gated and not os.path.exists(f"{folder}/gate"):
        time.sleep(0.1)
    if item in bad and not os.path.exists(mark := f"{folder}/failed-{item}"):
        Path(mark).touch()
        raise ValueError(item)
    return item * 2


def test_a_map_gives_a_future_for_each_item_from_few_jobs(here, server, patient_packs):
    packed = grid_task(on=here.url, pack=Pack(size=20, slots=2))(work)

    @flow
    def sweep():
        futures = packed.map(range(40), str(here.folder), bad=unmapped([7]), gated=unmapped([3]))
        # The others' values are there while one element still runs.
        assert [futures[item].result() for item in (0, 1, 2, 4, 5)] == [0, 2, 4, 8, 10]
        here.gate.touch()
        with pytest.raises(JobFailed, match="ValueError: 7"):
            futures[7].result()
        return [future.result() for item, future in enumerate(futures) if item != 7], futures[11].task_run_id

    values, eleventh = sweep()
    assert values == [2 * item for item in range(40) if item != 7]
    assert len(here.jobs()) <= 4
    said = eventually(lambda: [line for line in log_of(server, eleventh) if "working on" in line])
    assert said == ["working on 11"]


@pytest.mark.parametrize("whose", ["task", "flow"])
def test_a_retry_runs_only_the_failed_item_again_and_equal_items_stay_two(here, patient_packs, whose):
    packed = grid_task(on=here.url, pack=5, retries=int(whose == "task"))(work)

    @flow(retries=int(whose == "flow"))
    def sweep():
        return packed.map([1, 2, 3, 3, 4], str(here.folder), bad=unmapped([2])).result()

    assert sweep() == [2, 4, 6, 6, 8]
    assert ran(here) == {"1": 1, "2": 2, "3": 2, "4": 1}
    assert len(here.jobs()) == 2


@side_by_side
def test_a_flow_that_is_tried_again_finds_its_pack_again_whoever_comes_in_which_order(site, here):
    parameters = {"url": here.url, "folder": str(here.folder)}
    run = site.server.launch("packed.py:sweep", site.pool, parameters, **without_runner(here.beside(Here())))
    eventually(lambda: (here.folder / "ran").exists() and "3" in ran(here), PATIENCE)
    run.set_state("SCHEDULED", name="AwaitingRetry", state_details={"scheduled_time": "2000-01-01T00:00:00Z"})
    eventually(lambda: "9" in ran(here), PATIENCE)
    here.release()
    run.until("Completed")
    assert ran(here) == dict.fromkeys("123459", 1)
    assert here.states() == ["succeeded"] * 2


def test_each_item_of_a_pack_gets_its_own_file(here):
    @grid_task(on=here.url, pack=10, workdir=str(here.folder), outputs=[f"{here.folder}/home/{{name}}.txt"])
    def write(name):
        Path(f"{name}.txt").write_text(name.upper())

    @flow
    def names():
        return [
            future.result() or (here.folder / f"home/{name}.txt").read_text()
            for name, future in zip("abc", write.map(list("abc")), strict=True)
        ]

    assert names() == ["A", "B", "C"]


def test_without_pack_a_mapped_task_ends_when_its_own_job_does(here):
    alone = grid_task(on=here.url)(work)

    @flow
    def sweep():
        futures = alone.map(range(4), str(here.folder), gated=unmapped([0, 1, 3]))
        first = next(as_completed(futures)).result()
        here.gate.touch()
        return first, futures.result()

    assert sweep() == (4, [0, 2, 4, 6])


@pytest.mark.parametrize("keywords", [{"key": "k"}, {"replicas": 2}])
def test_packed_calls_have_no_key_or_replicas(keywords):
    with pytest.raises(InvalidSpec, match="share their jobs"):
        grid_task(pack=5, **keywords)


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args):
        return 2 * function(*args)

    return wrapper


@task
def depth_of(model):
    return model.depth


@task
@doubled
def score(model):
    return model.depth


@task(retries=1)
def fit(depth, folder):
    import importlib.util

    get_run_logger().info("fitting %s", depth)
    if depth == 2 and not os.path.exists(mark := f"{folder}/once"):
        Path(mark).touch()
        raise KeyError(depth)
    assert importlib.util.find_spec("prefect") is None
    return Model(depth_of(Model(depth)) + 10)


@pytest.mark.parametrize("pack", [None, 10])
def test_the_runner_runs_plain_tasks_where_there_is_no_prefect(here, server, pack):
    import sys

    @task
    async def fail():
        raise ZeroDivisionError("mine")

    @flow(task_runner=GridTaskRunner(on=here.url, python=[sys.executable, "-I", "-S"], pack=pack))
    def sweep():
        models = fit.map([1, 2, 3], str(here.folder))
        failure = fail.submit()
        with pytest.raises(ZeroDivisionError, match="mine"):
            failure.result()
        return models.result(), score.map(models).result(), failure.state.name, models[0].task_run_id

    *values, first = sweep()
    assert values == [[Model(11), Model(12), Model(13)], [22, 24, 26], "Failed"]
    eventually(lambda: "INFO fitting 1" in log_of(server, first))


def test_prefects_cache_spares_the_job(here, tmp_path):
    cached = task(cache_policy=INPUTS, persist_result=True)(work)

    @flow(task_runner=GridTaskRunner(on=here.url, pack=10))
    def sweep(items):
        return cached.map(items, str(here.folder)).result()

    assert (sweep([1, 2]), sweep([1, 2, 3])) == ([2, 4], [2, 4, 6])
    assert ran(here) == dict.fromkeys("123", 1)


def test_the_manuals_examples(here):
    assert run_examples("docs/guides/packs.md", {'"local://"': repr(here.url)}, only=[1, 2])["fit"].retries == 1


def test_the_runner_refuses_what_it_cannot_do():
    with pytest.raises(InvalidSpec, match="did you mean 'memory'"):
        GridTaskRunner(memroy="1G")

    @task
    def stream():
        yield 1

    with pytest.raises(InvalidSpec, match="yields its values"):
        flow(lambda: stream.submit(), task_runner=GridTaskRunner())()


async def test_a_records_pages_are_read_by_another_process(server):
    run_id = flow(lambda: runtime.flow_run.id)()
    async with Server() as api:
        await Document.new(api, run_id, TASK, "a-0").save_page("one", {"jobs": [1]})
        assert await Document.new(api, run_id, TASK, "a-0").load_pages(["one", "two"]) == [{"jobs": [1]}, None]
