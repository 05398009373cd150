"""A visit to a worker that ends with no trigger and no retry to follow must not leave its job."""

import pytest

import gridjobs
from tests.airflow.visits import context


@pytest.fixture
def visit(add_connection, tmp_path):
    from airflow_provider_grid.operators import GridJobOperator

    url = f"local://{tmp_path}/state?kill_after=0.3"
    yield lambda **more: GridJobOperator(
        task_id="job", conn_id=add_connection("here", url), command="sleep 300", **more
    )
    with gridjobs.connect_blocking(url) as cluster:
        assert [cluster.wait(job.handle, 120).state for job in cluster.history()] == ["cancelled"]


def test_a_mark_while_submitting_cancels_the_job(visit, monkeypatch):
    from airflow.sdk.exceptions import AirflowFailException

    monkeypatch.setattr("airflow_provider_grid.runtime.task.TaskView.state", lambda self: "failed")
    with pytest.raises(AirflowFailException, match="marked while"):
        visit().execute(context())


def test_a_retry_policy_that_forbids_the_retry_cancels_the_job(visit, monkeypatch):
    from airflow.sdk import ExceptionRetryPolicy, RetryAction, RetryRule
    from airflow.sdk.exceptions import TaskDeferralError, TaskDeferred

    monkeypatch.setattr("airflow_provider_grid.runtime.task.TaskView.state", lambda self: "running")
    policy = ExceptionRetryPolicy(rules=[RetryRule(exception=TaskDeferralError, action=RetryAction.FAIL)])
    operator, values = visit(retries=3, retry_policy=policy), context()
    values["ti"].max_tries = 3
    with pytest.raises(TaskDeferred):
        operator.execute(values)
    with pytest.raises(TaskDeferralError):
        operator.resume_execution("__fail__", {"error": "the trigger broke"}, values)
