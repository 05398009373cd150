"""`GridTaskRunner`: a flow's plain tasks run on a cluster."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from typing import Any, Self
from uuid import uuid4

from prefect import Task
from prefect.logging import get_run_logger
from prefect.task_runners import ThreadPoolTaskRunner

from gridjobs import InvalidSpec, JobSpec
from gridjobs.engine import DEFAULT_PROFILE, Expression, suggest
from gridjobs.engine.running import RunOptions
from prefect_grid.runtime.cache_policy import let_cache_see_the_code
from prefect_grid.runtime.caller import Caller
from prefect_grid.runtime.clusters import ClustersOrBlocks
from prefect_grid.runtime.ctrl_c import watch_for_ctrl_c
from prefect_grid.runtime.function_job import FunctionJob
from prefect_grid.runtime.task_type import JobTask

# It prints, and what a job prints goes into its task run's log.
_LOGGER = """(lambda logging: lambda *args, **kwargs: (
    logging.basicConfig(format="%(levelname)s %(message)s"),
    logging.getLogger("task").setLevel("INFO"),
    logging.getLogger("task"))[-1])(__import__("logging"))"""


def _on_the_node(value: object) -> object:
    """There is no Prefect there, so a task that another one calls is just its function."""
    if value is get_run_logger:
        return Expression(_LOGGER)
    return value.fn if isinstance(value, Task) and not isinstance(value, JobTask) else value


class GridTaskRunner(ThreadPoolTaskRunner[Any]):
    """Runs each task that is submitted or mapped as a job, or with `pack` as a part of one. See docs/guides/packs.md.

    Prefect's engine stays in the flow's process, and so do states, retries and caching. `python` is the interpreter
    on the node. `keywords` are fields of the spec, and options of `gridjobs.run`.
    """

    def __init__(
        self,
        on: ClustersOrBlocks = DEFAULT_PROFILE,
        *,
        python: str | Sequence[str] | None = None,
        serializer: str = "pickle",
        max_workers: int | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(max_workers)
        known = {*JobSpec.model_fields, *RunOptions.model_fields} - {"key"}
        for name in sorted(keywords.keys() - known):
            hint = "a key names one job, and each task run is one" if name == "key" else suggest(name, known)
            raise InvalidSpec(f"GridTaskRunner has no keyword {name!r}; {hint}")
        self._keywords = {"on": on, "python": python, "serializer": serializer, **keywords}
        self._job = FunctionJob(**self._keywords, as_array=False, stand_in=_on_the_node)

    def duplicate(self) -> Self:
        return type(self)(max_workers=self._max_workers, **self._keywords)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GridTaskRunner) and super().__eq__(other) and self._keywords == other._keywords

    __hash__ = None  # type: ignore[assignment]

    def _as_job(self, task: Any, map_id: str = "") -> Any:
        """Our own tasks say themselves where they run."""
        if hasattr(task, "map_id"):
            return task
        if inspect.isgeneratorfunction(task.fn) or inspect.isasyncgenfunction(task.fn):
            raise InvalidSpec(f"The task {task.name!r} yields its values, and a job returns one; return a list")
        sent = copy.copy(task)
        sent.fn, sent.map_id = self._job.stand_in_for(task.fn), map_id
        let_cache_see_the_code(sent)
        return sent

    def submit(self, task: Any, parameters: Any, wait_for: Any = None, dependencies: Any = None) -> Any:
        if not getattr(task, "map_id", ""):
            watch_for_ctrl_c(Caller.current())
        return super().submit(self._as_job(task), parameters, wait_for, dependencies)

    def map(self, task: Any, parameters: Any, wait_for: Any = None) -> Any:
        watch_for_ctrl_c(Caller.current())
        return super().map(self._as_job(task, uuid4().hex), parameters, wait_for)
