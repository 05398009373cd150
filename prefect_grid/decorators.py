"""`@grid_task`: a Python function that runs as a job."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, overload

from prefect import Task
from prefect.cache_policies import NO_CACHE

from gridjobs import InvalidSpec, JobSpec
from gridjobs.engine import DEFAULT_PROFILE, check_function, suggest
from gridjobs.engine.running import RunOptions
from prefect_grid.runtime.cache_policy import let_cache_see_the_code
from prefect_grid.runtime.clusters import ClustersOrBlocks
from prefect_grid.runtime.function_job import FunctionJob
from prefect_grid.runtime.task_type import JobTask

P = ParamSpec("P")
R = TypeVar("R")
_TASK_OPTIONS = inspect.signature(Task.__init__).parameters.keys() - {"self", "fn"}


@overload
def grid_task(function: Callable[P, R], /) -> Task[P, R]: ...


@overload
def grid_task(
    *, on: ClustersOrBlocks = ..., python: str | Sequence[str] | None = ..., as_array: bool = ..., **keywords: Any
) -> Callable[[Callable[..., Any]], Task[..., Any]]: ...


def grid_task(
    function: Callable[..., Any] | None = None,
    /,
    *,
    on: ClustersOrBlocks = DEFAULT_PROFILE,
    python: str | Sequence[str] | None = None,
    as_array: bool = False,
    serializer: str = "json",
    **keywords: Any,
) -> Any:
    """Make a task that runs the function as a job and returns its value. Both travel as `serializer` says.

    `python` is the interpreter on the node. With `as_array` the first argument is a list, and one array job calls
    the function for each item. Otherwise, with `pack`, calls that come together share jobs, as under `.map`.
    `keywords` are fields of the spec, options of `gridjobs.run`, and those of `@task`.
    """
    own = {"on": on, "python": python, "as_array": as_array, "serializer": serializer}
    for_job, for_prefect = _split({**own, **keywords})
    if not for_prefect.keys() & {"cache_key_fn", "result_storage_key"}:
        # Prefect's default would silently make one job of two identical calls.
        for_prefect.setdefault("cache_policy", NO_CACHE)
    FunctionJob(**for_job)

    def decorate(function: Callable[..., Any]) -> Task[..., Any]:
        check_function(function)
        task: FunctionTask[..., Any] = FunctionTask(FunctionJob(**for_job).stand_in_for(function), **for_prefect)
        task.job_keywords = for_job
        let_cache_see_the_code(task)
        return task

    return decorate if function is None else decorate(function)


def _split(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the job's keywords and Prefect's. `name` is both's."""
    ours = {"on", "python", "as_array", "serializer", *JobSpec.model_fields, *RunOptions.model_fields}
    for name in sorted(keywords.keys() - ours - _TASK_OPTIONS):
        raise InvalidSpec(f"@grid_task has no keyword {name!r}; {suggest(name, ours | _TASK_OPTIONS)}")
    return {n: v for n, v in keywords.items() if n in ours}, {n: v for n, v in keywords.items() if n in _TASK_OPTIONS}


class FunctionTask(JobTask[P, R]):
    job_keywords: Mapping[str, Any]

    def with_options(self, **options: Any) -> Any:
        """This takes the keywords of `@grid_task` too. A new `name` is only the task's."""
        for_job, for_prefect = _split(options)
        for_job.pop("name", None)
        changed = super().with_options(**for_prefect)
        changed.__class__, changed.job_keywords = FunctionTask, {**self.job_keywords, **for_job}
        if for_job:
            changed.fn = FunctionJob(**changed.job_keywords).stand_in_for(self.fn.__wrapped__)  # type: ignore[attr-defined]
        let_cache_see_the_code(changed)
        return changed
