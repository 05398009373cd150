"""Tasks' states, XComs and Variables: through the supervisor, or on Airflow 2 from the database. All of it blocks."""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple

from airflow_provider_grid.compat.version import HAS_TASK_SDK


class TaskKey(NamedTuple):
    dag_id: str
    run_id: str
    task_id: str
    map_index: int

    @classmethod
    def of(cls, ti: Any) -> TaskKey:
        return cls(ti.dag_id, ti.run_id, ti.task_id, -1 if ti.map_index is None else ti.map_index)

    def __str__(self) -> str:
        return f"{self.dag_id}/{self.run_id}/{self.task_id}" + (f"[{self.map_index}]" if self.map_index >= 0 else "")


def _model(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"airflow.models.{module}"), name)


def _session() -> Any:
    from airflow.utils.session import create_session

    return create_session()


def _ask(request: str, **fields: Any) -> Any:
    """Return the supervisor's reply, or None for a Variable that does not exist.

    Airflow's own `Variable` takes an API server that is down for a missing value, and only logs a failed write.
    """
    from airflow.sdk.exceptions import AirflowRuntimeError, ErrorType
    from airflow.sdk.execution_time import comms, task_runner

    try:
        reply = task_runner.SUPERVISOR_COMMS.send(getattr(comms, request)(**fields))
        if isinstance(reply, comms.ErrorResponse):
            raise AirflowRuntimeError(reply)
    except AirflowRuntimeError as error:
        if error.error.error is not ErrorType.VARIABLE_NOT_FOUND:
            raise
        return None
    return reply


def state_of(task: TaskKey) -> str | None:
    """Return a task's state: None once it is cleared, and `gone` if it does not exist."""
    if HAS_TASK_SDK:
        which = {"map_index": task.map_index, "task_ids": [task.task_id], "run_ids": [task.run_id]}
        states = _ask("GetTaskStates", dag_id=task.dag_id, **which).task_states.get(task.run_id, {}).values()
    else:
        with _session() as session:
            table = _model("taskinstance", "TaskInstance")
            states = [row.state for row in session.query(table.state).filter_by(**task._asdict())]
    return next((state and str(state) for state in states), "gone")


# Our XComs are small and frequent, so they stay in the database whatever the XCom backend.
def read_xcom(task: TaskKey, key: str) -> Any:
    if HAS_TASK_SDK:
        return _ask("GetXCom", key=key, **task._asdict()).value
    table = _model("xcom", "BaseXCom")
    with _session() as session:
        row = session.query(table.value).filter_by(key=key, **task._asdict()).first()
        return row and table.deserialize_value(row)


def write_xcom(task: TaskKey, key: str, value: Any) -> None:
    if HAS_TASK_SDK:
        _ask("SetXCom", key=key, value=value, **task._asdict())
    else:
        _model("xcom", "BaseXCom").set(key, value, **task._asdict())


# These pass by the secrets backends, which hold none of ours and may charge for each look-up.
def read_variable(key: str) -> str | None:
    if HAS_TASK_SDK:
        reply = _ask("GetVariable", key=key)
        return None if reply is None else str(reply.value)
    with _session() as session:
        row = session.query(_model("variable", "Variable")).filter_by(key=key).first()
        return None if row is None else str(row.val)


def write_variable(key: str, value: str, description: str) -> None:
    if HAS_TASK_SDK:
        _ask("PutVariable", key=key, value=value, description=description)
        return
    table = _model("variable", "Variable")
    with _session() as session:
        session.query(table).filter_by(key=key).delete()
        session.add(table(key=key, val=value, description=description))


def delete_variable(key: str) -> None:
    """It is no error if there is none."""
    if not HAS_TASK_SDK:
        _model("variable", "Variable").delete(key)
    elif read_variable(key) is not None:
        _ask("DeleteVariable", key=key)
