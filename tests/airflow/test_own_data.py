"""Each task gets its own data, also when its DAG is changed under it."""

import os
import sys

import pytest

from tests.airflow.scenarios import scenario
from tests.airflow.visits import context
from tests.support.sshd import USERS, sshd


@scenario()
def test_fifty_mapped_tasks_with_the_same_file_names_each_get_their_own_output(scene):
    server = scene.enter(sshd(scene.slurm))
    for name in ("in", "scratch"):
        (scene.folder / name).mkdir()
    os.chown(scene.folder / "scratch", USERS["labuser"], USERS["labuser"])
    for number in range(50):
        (scene.folder / "in" / f"{number}.txt").write_text(f"{number}\n")
    scene.airflow.add_pool("samples", 4)
    settings = {**server.settings, "scratch": str(scene.folder / "scratch")}
    scene.airflow.add_connection(scene.name, server.url("labuser"), **settings)
    line = 'sleep 2; sed "s/^/calls of /" reads.txt >calls.txt; cp reads.txt "$GRID_RESULT"'
    run = scene.start("samples", line, conn_id=scene.name, folder=str(scene.folder)).run.wait()
    for number in range(50):
        assert (scene.folder / "out" / f"{number}.txt").read_text() == f"calls of {number}\n"
        assert (run.task("job", number).xcom()["result"], run.task("job", number).xcom()["reason"]) == (number, "")
    assert scene.states() == ["COMPLETED"] * 50


@pytest.mark.every_airflow
@scenario()
def test_packed_calls_get_their_own_values_and_a_retry_runs_only_the_failed_one(scene):
    task = scene.start("packed").wait("success", try_number=2)
    assert task.xcom() == [[number**2, 1 + (number == 7)] for number in range(40)]
    assert "[31] number 31" in task.log(1)
    assert scene.states() == ["COMPLETED"] * 3


@pytest.fixture
def deployed(add_connection, tmp_path, monkeypatch):
    """Submits with one operator, and finishes the task with another, as after a deploy."""
    from airflow.sdk.exceptions import TaskDeferred

    add_connection("here", f"local://{tmp_path}/state", scratch=str(tmp_path / "scratch"))
    monkeypatch.setattr("airflow_provider_grid.runtime.task.TaskView.state", lambda self: "running")

    def deployed(before, after):
        import gridjobs
        from airflow_provider_grid.runtime.execution import Execution
        from gridjobs.lifecycle.steps import News

        values = context()
        with pytest.raises(TaskDeferred):
            before.execute(values)
        with gridjobs.connect_blocking(f"local://{tmp_path}/state") as cluster:
            news = News(statuses={0: cluster.wait(values["ti"].xcoms["handle"], 120)})
        monkeypatch.setattr(sys.modules[Execution.__module__], "news_of", lambda event: news)
        return after.execute_complete(values, {})

    return deployed


@pytest.mark.slow
def test_outputs_go_where_the_dag_said_when_the_job_was_submitted(deployed, tmp_path):
    from airflow_provider_grid.operators import GridJobOperator

    def call(sample):
        outputs = {"calls.txt": str(tmp_path / f"{sample}.txt")}
        return GridJobOperator(task_id="job", conn_id="here", command=f"echo {sample} >calls.txt", outputs=outputs)

    deployed(call("lung"), call("liver"))
    assert {path.name: path.read_text() for path in tmp_path.glob("*.txt")} == {"lung.txt": "lung\n"}


def double(number):
    return 2 * number


@pytest.mark.slow
def test_a_value_is_read_as_the_job_was_submitted(deployed):
    from airflow_provider_grid.decorators.function import GridFunctionOperator
    from airflow_provider_grid.operators import GridJobOperator

    def function(argument, **more):
        return GridFunctionOperator(task_id="job", conn_id="here", python_callable=double, op_args=[argument], **more)

    def command():
        return GridJobOperator(task_id="job", conn_id="here", command='echo 5 >"$GRID_RESULT"')

    assert deployed(function(21), command()) == 42
    assert deployed(command(), function(21))["result"] == 5
    assert deployed(function([1, 2], as_array=True), function([0, 1, 2], as_array=True)) == [2, 4]
