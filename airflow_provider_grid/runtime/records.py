"""Where a task's record lives: in the task state store or, before Airflow 3.3, in a Variable until the task ends."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_provider_grid.compat import database
from airflow_provider_grid.compat.calls import off_loop
from airflow_provider_grid.compat.database import TaskKey
from airflow_provider_grid.compat.workers import (
    HAS_STATE_STORE,
    call_at_the_end,
    is_first_visit,
    is_made_by_hand,
)
from airflow_provider_grid.runtime.task import ENDED
from gridjobs.engine import digest
from gridjobs.engine.running import Record, check_version

RECORD_KEY = "gridjobs"
_VERSION = 1
_MOST_CARRIED = 64 * 1024
# As long as the state store keeps a record by default.
_KEPT_SECONDS = 30 * 86400
_MOST_EXPIRED_AT_ONCE = 20


def variable_of(task: TaskKey) -> str:
    return f"gridjobs_record_{digest(json.dumps(task), 26)}"


def forget_if_ended(task: TaskKey) -> None:
    """Delete the Variable of a task that no try follows."""
    if not HAS_STATE_STORE and database.state_of(task) in ENDED:
        _delete(task, json.loads(database.read_variable(variable_of(task)) or "{}").get("record"))


def _pages_of(data: Mapping[str, Any] | None) -> set[str]:
    return set((data or {}).get("pages", ()))


def _delete(task: TaskKey, data: Mapping[str, Any] | None) -> None:
    for page in _pages_of(data):
        database.delete_variable(f"{variable_of(task)}_{page}")
    database.delete_variable(variable_of(task))


def _forget_later(task: TaskKey) -> None:
    """Keep a record whose job lives on, for a clear to find. No Variables can be listed, so one lists these."""
    name = f"gridjobs_kept_{digest(json.dumps([task.dag_id, task.task_id]), 26)}"
    listed = json.loads(database.read_variable(name) or "{}").get("tasks", [])
    kept = {TaskKey(*key): moment for key, moment in listed} | {task: int(time.time())}
    expired = [key for key, moment in kept.items() if moment < time.time() - _KEPT_SECONDS]
    for key in expired[:_MOST_EXPIRED_AT_ONCE]:
        forget_if_ended(key)
        del kept[key]
    text = json.dumps({"version": _VERSION, "tasks": list(kept.items())})
    database.write_variable(name, text, f"gridjobs: the runs of {task.dag_id}.{task.task_id} whose records are kept")


class TaskRecord:
    """The life cycle's `RecordStore`. `carried` is what `to_carry` gave before the task deferred, and spares a read."""

    def __init__(self, operator: Any, ti: Any, context: Mapping[str, Any], carried: str | None) -> None:
        self.read_only = False
        self._task = TaskKey.of(ti)
        self._state_store = context["task_state_store"] if HAS_STATE_STORE else None
        self._run_began = str(getattr(context.get("dag_run"), "start_date", ""))
        self._data: dict[str, Any] | None = None
        self._in_variable = False
        self._has_variables = not is_made_by_hand(ti)
        is_first_use = not vars(operator).get("_has_record")
        vars(operator)["_has_record"] = True
        self._is_known = is_first_use and is_first_visit(ti)
        data, in_variable = json.loads(carried or "[null, false]")
        # A scheduler that resets a lost task gives its next try the same event, although the record has moved on.
        if is_first_use and data and data["try_id"] == str(ti.try_number):
            self._data, self._in_variable, self._is_known = data, in_variable, True
        if is_first_use and not HAS_STATE_STORE:
            call_at_the_end(operator, self.tidy)

    def to_carry(self) -> str | None:
        text = json.dumps([self._data, self._in_variable])
        return text if len(text) <= _MOST_CARRIED else None

    async def load(self) -> dict[str, Any] | None:
        if not self._is_known:
            self._data, self._is_known = await off_loop(self._read), True
        return self._data

    async def save(self, data: dict[str, Any]) -> None:
        if not self.read_only and data != self._data:
            await off_loop(self._write, data)
        self._data = data

    async def load_pages(self, names: Sequence[str]) -> list[dict[str, Any] | None]:
        return [await off_loop(self._read_page, name) for name in names]

    async def save_page(self, name: str, data: dict[str, Any]) -> None:
        await off_loop(self._write_page, name, data)

    def _read_page(self, name: str) -> Any:
        page = None if self._state_store is None else self._state_store.get(f"{RECORD_KEY}_{name}")
        return page or json.loads(database.read_variable(f"{variable_of(self._task)}_{name}") or "null")

    def _write_page(self, name: str, data: dict[str, Any]) -> None:
        if self._state_store is None:
            about = f"gridjobs: ended jobs of the task {self._task}"
            database.write_variable(f"{variable_of(self._task)}_{name}", json.dumps(data), about)
        else:
            self._state_store.set(f"{RECORD_KEY}_{name}", data)

    def _read(self) -> dict[str, Any] | None:
        data: dict[str, Any] | None = None if self._state_store is None else self._state_store.get(RECORD_KEY)
        if data or not self._has_variables:
            return data
        # With a state store, this finds a task that was under way while Airflow was upgraded.
        if text := database.read_variable(variable_of(self._task)):
            stored = json.loads(text)
            check_version(stored, _VERSION, "record")
            data, self._in_variable = stored["record"], True
            if data and stored["run_began"] != self._run_began:
                # A Variable outlives a run that is deleted, and another run may have its id.
                data["generation"] = "of another run"
        return data

    def _write(self, data: dict[str, Any]) -> None:
        if self._state_store is None:
            text = json.dumps({"version": _VERSION, "run_began": self._run_began, "record": data})
            database.write_variable(variable_of(self._task), text, f"gridjobs: the jobs of the task {self._task}")
            self._in_variable = True
            for page in _pages_of(self._data) - _pages_of(data):
                database.delete_variable(f"{variable_of(self._task)}_{page}")
            return
        for page in _pages_of(self._data) & _pages_of(data) if self._in_variable else ():
            self._write_page(page, self._read_page(page))
        self._state_store.set(RECORD_KEY, data)
        if self._in_variable:
            _delete(self._task, self._data)
            self._in_variable = False

    def tidy(self, is_ending: bool = False) -> None:
        """Delete the Variable if the task has ended or, with `is_ending`, will: unless a person has cleared it."""
        if HAS_STATE_STORE or not self._in_variable:
            return
        if (state := database.state_of(self._task)) not in ENDED and not (is_ending and state == "running"):
            return
        if self._data and Record.from_dict(self._data).has_live_jobs:
            _forget_later(self._task)
        else:
            _delete(self._task, self._data)
        self._in_variable = False
