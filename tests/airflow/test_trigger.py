"""What Airflow stores of our triggers. Tasks stay deferred across upgrades, so the golden file only grows."""

import asyncio
import gc
import json
import pkgutil
from datetime import UTC, datetime

import pytest
from airflow.sdk.exceptions import TaskDeferred
from airflow.triggers.base import TriggerEvent

from airflow_provider_grid.compat.triggers import shorten_collections
from airflow_provider_grid.connections.address import ClusterAddress
from airflow_provider_grid.operators import GridJobOperator
from airflow_provider_grid.sensors import GridCapacitySensor
from airflow_provider_grid.triggers import GridCapacityTrigger, GridJobTrigger, progress
from airflow_provider_grid.triggers.job import news_of
from gridjobs import GridError, JobHandle, JobSpec, Pool
from gridjobs.lifecycle.steps import News, Wait, Watched
from tests.airflow.visits import context
from tests.support.common import GOLDEN

STORED = json.loads((GOLDEN / "airflow.json").read_text())


def revived(name, **changes):
    classpath, arguments = STORED[name]
    return pkgutil.resolve_name(classpath)(**arguments | changes)


async def fired(trigger):
    (event,) = [event async for event in trigger.run()]
    assert json.loads(json.dumps(event.payload)) == event.payload
    return event.payload


def test_the_stored_forms_are_as_released(fake_cluster):
    job = Watched(cluster="site", handle=JobHandle.parse("grid1:fake:1"))
    wait = Wait(jobs=(job,), deadline=datetime(2999, 1, 2, tzinfo=UTC))
    targets = {"site": ClusterAddress("site", {"poll_interval": 3}), "unused": ClusterAddress("unused")}
    assert list(GridJobTrigger.of(wait, targets, owned=True, secrets=["var:hub"]).serialize()) == STORED["job"]
    sensor = GridCapacitySensor(task_id="room", conn_id="site", gpus=2, jobs=2, poke_interval=30)
    assert list(sensor.trigger(fake_cluster.connect_blocking()).serialize()) == STORED["capacity"]


async def test_released_triggers_still_run(fake_cluster):
    fake_cluster.pools = [Pool(gpus=8, free_gpus=4)]
    async with fake_cluster.connect() as cluster:
        await cluster.submit(JobSpec(command="true"))
    assert news_of(await fired(revived("job"))).statuses[0].state == "succeeded"
    assert await fired(revived("capacity")) == {"room": 2}
    assert news_of(STORED["event"]).statuses[0].exit_code == 3


async def test_a_wait_with_no_job_yet_needs_no_connection_and_ends_on_time():
    trigger = GridJobTrigger.of(Wait(until=datetime.now(UTC)), {"full": ClusterAddress("undefined")}, owned=True)
    assert news_of(await fired(trigger)) == News()


async def test_a_newer_trigger_fails_its_task_and_not_the_triggerer():
    trigger = revived("job", version=2, novelty=True)
    with pytest.raises(GridError, match="newer gridjobs"):
        await fired(trigger)


@pytest.mark.parametrize("version", [1, 99])
async def test_a_task_stays_deferred_for_the_shortest_deferral_also_if_its_trigger_fails(monkeypatch, version):
    pauses = []
    monkeypatch.setenv("AIRFLOW__GRID__SHORTEST_DEFERRAL", "3600")
    monkeypatch.setattr(asyncio, "sleep", lambda seconds, sleep=asyncio.sleep: pauses.append(seconds) or sleep(0))
    trigger = GridCapacityTrigger(version)
    trigger.task_instance = context()["ti"]
    monkeypatch.setattr(trigger, "wait", lambda: asyncio.to_thread(TriggerEvent, {"room": 1}))
    if version == 1:
        assert await fired(trigger) == {"room": 1}
    else:
        with pytest.raises(GridError, match="newer gridjobs"):
            await fired(trigger)
    assert pauses == [pytest.approx(3600, abs=600)]


def test_a_deferral_holds_plain_json_and_no_secret(monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_HUB", "the-hub-token")
    visit = context()
    with pytest.raises(TaskDeferred) as deferral:
        GridJobOperator(task_id="job", command="true", secrets={"TOKEN": "hub"}).execute(visit)
    arguments = deferral.value.trigger.serialize()[1]
    assert json.loads(json.dumps(arguments)) == arguments
    assert (deferral.value.method_name, list(visit["task_state_store"])) == (STORED["method"], [STORED["record_key"]])
    assert "the-hub-token" not in json.dumps([arguments, visit["task_state_store"], visit["ti"].xcoms])


class Notes(dict):
    """Stands for the XComs of any number of tasks, and counts the writes."""

    writes = 0
    note = dict.get

    def set_note(self, key, value):
        Notes.writes += 1
        self[key] = value


class Log(list):
    warning = None

    def info(self, template, line):
        self.append(line)


async def test_the_place_is_resumed_as_released_and_a_queue_of_saves_is_written_as_one():
    tasks, log = [Notes(STORED["xcoms"]) for _ in range(10)], Log()
    journals = [progress.Journal(task, log) for task in tasks]
    for journal in journals:
        assert not await journal.is_mine()
        await journal.claim()
        assert await journal.load() == STORED["xcoms"]["grid_progress"]["place"]
    before = Notes.writes
    for number in range(100):
        for journal in journals:
            journal.info("%s", number)
            await journal.save({"line": number})
    journals[0].info("%s", "its place is not known yet")
    await asyncio.gather(*(journal._writer for journal in journals))
    assert [task["grid_progress"]["place"] for task in tasks] == [{"line": 99}] * 10
    assert log == [str(number) for number in range(100)] * 10
    assert Notes.writes - before <= 11
    assert await journals[0].is_mine()


async def test_a_short_wait_neither_reads_nor_writes_and_a_late_trigger_goes_on_from_the_xcom():
    task, log = Notes(), Log()
    start = progress.lay_out(task, {"line": 1})
    before = Notes.writes
    journal = progress.Journal(task, log, start)
    await journal.claim()
    journal.info("%s", "two")
    await journal.save({"line": 2})
    assert await journal.is_mine()
    await journal.close()
    journal.abandon()
    assert (log, Notes.writes, await journal.load()) == (["two"], before, {"line": 2})

    task["grid_progress"] = {"writer": "another", "place": {"line": 3}}
    assert not await journal.is_mine()
    late = progress.Journal(task, log, start | {"at": start["at"] - 60})
    await late.claim()
    late.abandon()
    assert await late.load() == {"line": 3}


async def test_a_trigger_that_is_ended_has_logged_nothing_past_its_saved_place():
    task, log = Notes(), Log()
    journal = progress.Journal(task, log)
    journal.info("%s", "left to the next triggerer")
    await journal.save({"line": 1})
    journal.abandon()
    await asyncio.wait([journal._writer])
    assert (log, task) == ([], {})


async def test_a_connection_that_the_triggerer_cannot_read_is_waited_for(monkeypatch):
    trigger, attempts = revived("job"), []
    monkeypatch.setattr(asyncio, "sleep", lambda seconds, sleep=asyncio.sleep: sleep(0))

    async def connect():
        if attempts:
            monkeypatch.setenv("AIRFLOW_CONN_LATE", '{"conn_type": "grid", "extra": {"url": "local://"}}')
        attempts.append(1)
        return await ClusterAddress("late").acluster()

    assert repr(await trigger.patiently("connect", connect)) == "<Cluster local://>"
    assert len(attempts) == 2


async def test_what_a_triggerer_has_loaded_is_exempt_from_garbage_collection_and_later_objects_are_not(
    fake_cluster, monkeypatch
):
    monkeypatch.setattr(GridJobTrigger, "_task", Notes(STORED["xcoms"]))
    shorten_collections.cache_clear()
    async with fake_cluster.connect() as cluster:
        await cluster.submit(JobSpec(command="true"))
    made = []
    try:
        for _ in range(2):
            made.append(Log())
            await fired(revived("job"))
        walked = set(map(id, gc.get_objects()))
    finally:
        gc.unfreeze()
    assert [id(thing) in walked for thing in made] == [False, True]
