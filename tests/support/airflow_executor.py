"""The executor of the tests' Airflow, copied into its home."""

import asyncio
import os
from collections import Counter

from airflow.executors import local_executor
from airflow.sdk.execution_time import supervisor, task_runner  # noqa: F401

import gridjobs
from gridjobs.lifecycle.steps import News, Wait
from gridjobs.testing import FakeCluster


def warm_up():
    """Tasks are forked from the scheduler, so this spares each of hundreds of them a second of imports."""
    for url in ("local://", "slurm+http://nobody@127.0.0.1:1"):
        gridjobs.connect(url)
    spec = gridjobs.JobSpec(command="true")
    outcome = asyncio.run(gridjobs.arun(spec, on=FakeCluster().connect()))
    News.from_dict(News(statuses=dict(enumerate(outcome.jobs))).to_dict())
    outcome.to_dict(), Wait().to_dict()


class LocalExecutor(local_executor.LocalExecutor):
    """Airflow's own, which also remembers the tasks that it has been given.

    Without that, the scheduler takes the late report of a deferral for the end of the task's next visit, and fails the
    task. `[grid] shortest_deferral` prevents this only while the scheduler keeps up, which tests cannot rely on.
    """

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._visits = Counter()

    def start(self):
        warm_up()
        # The scheduler shares its part of the CPU with all the tasks.
        os.register_at_fork(after_in_child=lambda: os.nice(3))
        super().start()

    def _process_workloads(self, workload_list):
        self._visits.update(workload.key for workload in workload_list)
        super()._process_workloads(workload_list)

    def change_state(self, key, state, *args, **kwargs):
        self._visits[key] -= state != "running"
        super().change_state(key, state, *args, **kwargs)

    def has_task(self, task_instance):
        return super().has_task(task_instance) or self._visits[task_instance.key] > 0
