"""`@grid_task`: a Python function that runs as a job."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, overload

from prefect import Task
from prefect.cache_policies import NO_CACHE

from gridjobs import InvalidSpec, JobSpec
from gridjobs.engine import DEFAULT_URL, check_function, function_spec, suggest, value_of
from gridjobs.engine.running import RunOptions
from prefect_grid.runtime import jobs
from prefect_grid.runtime.calls import awaiting, blocking
from prefect_grid.runtime.clusters import ClustersOrBlocks, by_name
from prefect_grid.runtime.task_type import JobTask

P = ParamSpec("P")
R = TypeVar("R")
_TASK_OPTIONS = inspect.signature(Task.__init__).parameters.keys() - {"self", "fn"}


def _items_and_rest(function: Callable[..., Any], args: Sequence[Any]) -> tuple[list[Any], Sequence[Any]]:
    """Prefect passes every argument that it can by position, however the task was called."""
    if not args or isinstance(args[0], str | bytes | Mapping) or not isinstance(args[0], Iterable):
        raise InvalidSpec(f"With as_array, the first argument of {function.__name__}() is a list of its inputs")
    return list(args[0]), args[1:]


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
    on: ClustersOrBlocks = DEFAULT_URL,
    python: str | Sequence[str] | None = None,
    as_array: bool = False,
    **keywords: Any,
) -> Any:
    """Make a task that runs the function as a job and returns its value. Arguments and value are plain JSON.

    `python` is the interpreter on the node. With `as_array` the first argument is a list, and one array job calls
    the function for each item. `keywords` are fields of the spec, options of `gridjobs.run`, and those of `@task`.
    """
    known = {*JobSpec.model_fields, *RunOptions.model_fields, *_TASK_OPTIONS}
    for name in sorted(keywords.keys() - known):
        raise InvalidSpec(f"@grid_task has no keyword {name!r}; {suggest(name, known)}")
    fields, chosen, for_prefect = (
        {name: value for name, value in keywords.items() if name in names}
        for names in (JobSpec.model_fields, RunOptions.model_fields, _TASK_OPTIONS)
    )
    if not for_prefect.keys() & {"cache_key_fn", "result_storage_key"}:
        # Prefect's default would silently make one job of two identical calls.
        for_prefect.setdefault("cache_policy", NO_CACHE)
    JobSpec(**fields)
    options = RunOptions(**chosen)
    by_name(on)

    def decorate(function: Callable[..., Any]) -> Task[..., Any]:
        check_function(function)

        def spec_for(args: Sequence[Any], kwargs: Mapping[str, Any]) -> JobSpec:
            items, args = _items_and_rest(function, args) if as_array else (None, args)
            return function_spec(function, args, kwargs, items=items, python=python, fields=fields)

        def call_it(*args: Any, **kwargs: Any) -> Any:
            return value_of(blocking(lambda call: jobs.run(call, spec_for(args, kwargs), on, options)))

        async def await_it(*args: Any, **kwargs: Any) -> Any:
            return value_of(await awaiting(lambda call: jobs.run(call, spec_for(args, kwargs), on, options)))

        stand_in: Callable[..., Any] = await_it if inspect.iscoroutinefunction(function) else call_it
        return JobTask(functools.wraps(function)(stand_in), **for_prefect)

    return decorate if function is None else decorate(function)
