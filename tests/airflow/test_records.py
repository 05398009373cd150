"""The Variables in which an Airflow before 3.3 keeps records. They outlive upgrades, so their form is fixed."""

import json
from types import SimpleNamespace

import pytest

from airflow_provider_grid.compat import database
from airflow_provider_grid.compat.database import TaskKey
from airflow_provider_grid.runtime import records
from airflow_provider_grid.triggers import GridJobEndTrigger
from tests.airflow.visits import context
from tests.support.common import GOLDEN

STORED = json.loads((GOLDEN / "airflow-variables.json").read_text())
TASK = TaskKey("dag", "run", "job", -1)


@pytest.fixture
def variables(monkeypatch):
    """A month cannot pass in a test, nor can a run be deleted between two statements of a worker."""
    stored = {}
    monkeypatch.setattr(records, "HAS_STATE_STORE", False)
    monkeypatch.setattr(records, "is_made_by_hand", lambda ti: False)
    monkeypatch.setattr(database, "state_of", lambda task: "running" if task.run_id == "cleared" else "success")
    monkeypatch.setattr(database, "read_variable", stored.get)
    monkeypatch.setattr(database, "write_variable", lambda key, value, _: stored.update({key: value}))
    monkeypatch.setattr(database, "delete_variable", lambda key: stored.pop(key, None))
    return stored


def record_of(began="2026-01-02 03:04:05+00:00", carried=None):
    operator = SimpleNamespace(on_success_callback=None, on_failure_callback=None, on_skipped_callback=None)
    return records.TaskRecord(operator, context()["ti"], {"dag_run": SimpleNamespace(start_date=began)}, carried)


async def test_the_stored_forms(variables, monkeypatch):
    monkeypatch.setattr(records.time, "time", lambda: 1767323045)
    record = record_of()
    await record.save(STORED["record"])
    record.tidy()
    assert {key: json.loads(text) for key, text in variables.items()} == STORED["variables"]
    assert await record_of().load() == STORED["record"]
    assert json.loads(json.dumps(GridJobEndTrigger("hpc", "run-*").serialize())) == STORED["watcher"]


async def test_the_record_of_a_deleted_run_starts_the_task_over(variables):
    await record_of().save(STORED["record"])
    assert (await record_of(began="later").load())["generation"] != STORED["record"]["generation"]


@pytest.mark.parametrize(("try_id", "nonce"), [("1", "carried"), ("0", "0123")])
async def test_only_the_try_that_deferred_trusts_the_record_in_its_event(variables, try_id, nonce):
    await record_of().save(STORED["record"])
    carried = json.dumps([STORED["record"] | {"nonce": "carried", "try_id": try_id}, True])
    assert (await record_of(carried=carried).load())["nonce"] == nonce


def test_a_kept_record_goes_after_30_days_unless_its_task_runs_again(variables, monkeypatch):
    tasks = [TASK._replace(run_id=run_id) for run_id in ("old", "cleared", "recent", "new")]
    for task, day in zip(tasks, (0, 0, 20, 31), strict=True):
        monkeypatch.setattr(records.time, "time", lambda day=day: day * 86400)
        variables[records.variable_of(task)] = "{}"
        records._forget_later(task)
    assert [task.run_id for task in tasks if records.variable_of(task) in variables] == ["cleared", "recent", "new"]


async def test_pages_go_with_their_record_and_move_to_the_state_store_with_it(variables, monkeypatch):
    record, paged = record_of(), STORED["record"] | {"pages": {"one": 0, "two": 0}}
    for name in paged["pages"]:
        await record.save_page(name, {"jobs": [name]})
    await record.save(paged)
    await record.save(paged := paged | {"pages": {"two": 0}})
    assert await record_of().load_pages(["one", "two"]) == [None, {"jobs": ["two"]}]
    before, visit = dict(variables), context()
    records.forget_if_ended(TASK)
    assert not variables

    variables.update(before)
    monkeypatch.setattr(records, "HAS_STATE_STORE", True)
    upgraded = records.TaskRecord(SimpleNamespace(), visit["ti"], visit, None)
    await upgraded.save(await upgraded.load() | {"jobs_made": 9})
    assert (await upgraded.load_pages(["two"]), variables) == ([{"jobs": ["two"]}], {})
