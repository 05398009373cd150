"""Triggerers that stop, die and stall, and many tasks in one."""

import signal
import threading
import time

import pytest

from tests.airflow.scenarios import LATER, scenario
from tests.support.airflow import PATIENCE
from tests.support.common import eventually


class Feed:
    """Lines that a job prints as we write them."""

    def __init__(self, path):
        self.path, self.lines = path, []
        path.touch()

    def add(self):
        self.lines.append(f"tick {len(self.lines)}")
        with self.path.open("a") as file:
            print(self.lines[-1], file=file)
        return self.lines[-1]

    def settle(self, task):
        """Wait until the place after a new line is saved: SIGKILL between a line and that save repeats the line."""
        task.wait_for_line(self.add())

        def saved():
            positions = (task.xcom("grid_progress")["place"] or {"positions": {}})["positions"].values()
            return sum(position["size"] for position in positions) >= self.path.stat().st_size

        eventually(saved, PATIENCE, 0.5)


@pytest.mark.long_on_airflow
@scenario(turn=2 * LATER)
def test_a_job_and_its_output_outlive_triggerers_that_stop_die_and_stall(scene):
    scene.without_the_triggerer()
    airflow, feed = scene.airflow, Feed(scene.folder / "feed")
    airflow.start("triggerer.1", "fragile")
    task = scene.start("fragile", f"tail -n +1 -f {feed.path} | sed -u '/^end/q'")
    task.wait_for_line(feed.add())
    timed = scene.start("fragile_timeout", name=f"timed{scene.name}").wait("deferred")

    stopping = threading.Thread(target=airflow.stop, args=("triggerer.1", True))
    stopping.start()
    # Not for longer: after ten seconds Airflow kills what is left of it, and may drop the last lines that it logged.
    for _ in range(5):
        feed.add()
        stopping.join(1)
    stopping.join()
    airflow.start("triggerer.2", "fragile")
    feed.settle(task)
    assert "time-out of 2m passed, so it was cancelled" in timed.wait("failed").log()
    assert list(scene.slurm.jobs_named(f"timed{scene.name}").values()) == ["CANCELLED"]

    airflow.stop("triggerer.2")
    feed.add()
    airflow.start("triggerer.3", "fragile")
    feed.settle(task)

    airflow.signal("triggerer.3", signal.SIGSTOP)
    feed.add()
    airflow.start("triggerer.4", "fragile")
    feed.settle(task)
    airflow.signal("triggerer.3", signal.SIGCONT)
    left = "left to the triggerer or try that has taken over"
    eventually(lambda: left in task.log() + airflow.output("triggerer.3"), PATIENCE, 0.5)
    feed.settle(task)
    assert scene.states() == ["RUNNING"]
    airflow.stop("triggerer.3")

    with feed.path.open("a") as file:
        print("end", file=file)
    lines = task.wait("success").lines()
    airflow.stop("triggerer.4")
    assert [line for line in lines if line.startswith("tick")] == feed.lines
    assert sum(line.startswith("For all of job") for line in lines) == 1, "a worker was woken"
    assert scene.states() == ["COMPLETED"]


@scenario()
def test_a_hundred_mapped_tasks_share_one_poll_and_keep_their_output_apart(scene):
    scene.airflow.add_pool("bulk", 4)
    # Held until all are deferred, so that they take no CPUs from the other scenarios.
    proxy = scene.through(poll_interval=2, defaults={"options": {"slurm": {"hold": True}}})
    run = scene.start("hundred", 'echo "output of $N"', conn_id=scene.name).run
    eventually(
        lambda: len(run.rows("xcom", "key = 'grid_progress' and value::text like '%queued%'")) == 100, PATIENCE, 2
    )
    assert len(run.rows("task_instance", "state = 'deferred'")) == 100

    before, began = len(proxy.requests), time.monotonic()
    eventually(lambda: len(proxy.requests) >= before + 6, PATIENCE)
    # A poll is at most two calls. A slow machine only makes this bound looser.
    assert len(proxy.requests) - before <= 2 * ((time.monotonic() - began) / 2 + 2)

    scene.slurm.run("scontrol", "release", ",".join(scene.jobs()))
    run.wait()
    for number in range(100):
        assert [line for line in run.task("job", number).lines() if line.startswith("output of")] == [
            f"output of {number}"
        ]
    assert scene.states() == ["COMPLETED"] * 100


@scenario()
def test_a_pool_that_counts_deferred_tasks_limits_the_jobs(scene):
    scene.airflow.add_pool("two_jobs", 2, include_deferred=True)
    run = scene.start("throttled").run
    eventually(
        lambda: len(run.rows("xcom", "key = 'grid_progress' and value::text like '%positions%'")) == 2, PATIENCE, 1
    )
    assert sorted(row["state"] for row in run.rows("task_instance")) == ["deferred"] * 2 + ["scheduled"] * 2
    assert len(scene.jobs()) == 2
    scene.open_gate()
    run.wait()
    assert scene.states() == ["COMPLETED"] * 4
