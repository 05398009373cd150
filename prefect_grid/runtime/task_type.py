"""Prefect's task, with what a job needs to be done in the flow's own thread."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar
from uuid import uuid4

from prefect import Task
from prefect.cache_policies import NO_CACHE

from prefect_grid.runtime.caller import Caller
from prefect_grid.runtime.ctrl_c import watch_for_ctrl_c

P = ParamSpec("P")
R = TypeVar("R")


class JobTask(Task[P, R]):
    # Set on the copy that one `.map` runs. Its task runs see it in their context, in any process.
    map_id = ""

    def with_options(self, **options: Any) -> Any:
        changed = super().with_options(**options)
        changed.__class__ = JobTask
        return changed

    def submit(self, *args: Any, **kwargs: Any) -> Any:
        # The flow may be at its end before the task's thread has begun.
        watch_for_ctrl_c(Caller.current())
        return super().submit(*args, **kwargs)

    def map(self, *args: Any, **kwargs: Any) -> Any:
        watch_for_ctrl_c(Caller.current())
        mapped = copy.copy(self)
        mapped.map_id = uuid4().hex
        return super(JobTask, mapped).map(*args, **kwargs)


def task(function: Callable[P, R]) -> Task[P, R]:
    # Prefect's default cache would make one job of two that are alike, wherever results are persisted.
    return JobTask(function, cache_policy=NO_CACHE)
