"""gridjobs for Prefect: tasks, a task runner, blocks, and the worker type `grid`. See docs/guides/prefect.md."""

from typing import TYPE_CHECKING, Any

from prefect_grid.blocks import BLOCKS as _BLOCKS, ClusterBlock
from prefect_grid.decorators import grid_task
from prefect_grid.deferring import arun_job_deferred, run_job_deferred
from prefect_grid.hooks import cancel_flow_jobs
from prefect_grid.task_runner import GridTaskRunner
from prefect_grid.tasks import (
    acancel_job,
    arun_job,
    asubmit_job,
    await_for_job,
    cancel_job,
    run_job,
    submit_job,
    wait_for_job,
)
from prefect_grid.worker.grid_worker import GridWorker

__all__ = [
    "ClusterBlock",
    "GridTaskRunner",
    "GridWorker",
    "acancel_job",
    "arun_job",
    "arun_job_deferred",
    "asubmit_job",
    "await_for_job",
    "cancel_flow_jobs",
    "cancel_job",
    "grid_task",
    "run_job",
    "run_job_deferred",
    "submit_job",
    "wait_for_job",
]

# One for each installed backend, such as SlurmCluster.
globals().update(_BLOCKS)
__all__ += sorted(_BLOCKS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
