"""What a worker can tell about the task that it runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from airflow.providers.common.compat.sdk import conf

from airflow_provider_grid.compat.operators import is_resumed
from airflow_provider_grid.compat.version import AIRFLOW, HAS_TASK_SDK

HAS_STATE_STORE = AIRFLOW >= (3, 3)


def running_task(context: Mapping[str, Any]) -> Any:
    """Return the task instance that Airflow runs, or None under a unit test or `airflow tasks test`."""
    if HAS_STATE_STORE:
        return context["ti"] if "task_state_store" in context else None
    ti = context.get("ti")
    if HAS_TASK_SDK:
        return None if is_made_by_hand(ti) else ti
    return ti if getattr(ti, "state", None) == "running" and getattr(ti, "test_mode", None) is False else None


def is_made_by_hand(ti: Any) -> bool:
    """A unit test may bring a task instance and a state store of its own, with no Airflow behind them."""
    return HAS_TASK_SDK and type(ti).__name__ != "RuntimeTaskInstance"


def is_first_visit(ti: Any) -> bool:
    """Say whether it is sure that no worker has run this task before. Only where asking would cost an API call."""
    server = getattr(ti, "_ti_context_from_server", None)
    if server is None or is_resumed(ti):
        return False
    # A resumed task whose DAG is missing for a while is rescheduled, and then begins anew in the same try.
    return ti.try_number == 1 and not server.task_reschedule_count and not server.xcom_keys_to_clear


def is_in_dag_test(ti: Any) -> bool:
    """`dag.test()` runs a trigger in the task's own process."""
    if not HAS_TASK_SDK:
        return ti is not None and ti.job_id is None
    from airflow.sdk.execution_time import task_runner

    return "InProcess" in type(getattr(task_runner, "SUPERVISOR_COMMS", None)).__name__


def policy_forbids_retry(operator: Any, error: BaseException, ti: Any, context: Any) -> bool:
    policy = getattr(operator, "retry_policy", None)
    if not (policy and isinstance(error, Exception)):
        return False
    from airflow.sdk import RetryAction

    decision = policy.evaluate(exception=error, context=context, try_number=ti.try_number, max_tries=ti.max_tries)
    return decision.action is RetryAction.FAIL


def call_at_the_end(operator: Any, callback: Callable[[bool], None]) -> None:
    """Have the running copy of an operator call back once no retry can follow, after the user's own callbacks.

    The argument says whether Airflow may store the task's end only afterwards.
    """
    for end in ("success", "failure", "skipped"):
        own = getattr(operator, f"on_{end}_callback") or []

        def ours(context: Any, is_early: bool = end != "success" or not HAS_TASK_SDK) -> None:
            callback(is_early)

        setattr(operator, f"on_{end}_callback", [*(own if isinstance(own, list | tuple) else [own]), ours])


def base_url() -> str:
    return conf.get("api" if HAS_TASK_SDK else "webserver", "base_url", fallback=None) or ""
