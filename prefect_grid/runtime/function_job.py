"""A function that runs as a job whenever its task does."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from gridjobs import InvalidSpec, JobSpec
from gridjobs.engine import Shipped, check_serializer, discard, value_of
from gridjobs.engine.running import Done, RunOptions, client_of, options_for_calls, project_digest
from prefect_grid.runtime import jobs, packs
from prefect_grid.runtime.calls import Call, awaiting, blocking
from prefect_grid.runtime.clusters import ClustersOrBlocks, by_name, is_block_name

Work = Callable[[Call], Awaitable[Done]]


def _items_and_rest(function: Callable[..., Any], args: Sequence[Any]) -> tuple[list[Any], Sequence[Any]]:
    """Prefect passes every argument that it can by position, however the task was called."""
    if not args or isinstance(args[0], str | bytes | Mapping) or not isinstance(args[0], Iterable):
        raise InvalidSpec(f"With as_array, the first argument of {function.__name__}() is a list of its inputs")
    return list(args[0]), args[1:]


class FunctionJob:
    """With `stand_in`, which is `Shipped`'s, the function is a plain task's, and its decorators are the user's."""

    def __init__(
        self,
        on: ClustersOrBlocks,
        python: str | Sequence[str] | None,
        as_array: bool,
        serializer: str,
        stand_in: Callable[[Any], Any] | None = None,
        **rest: Any,
    ) -> None:
        self._on, self._python, self._as_array, self._serializer = on, python, as_array, serializer
        self._stand_in = stand_in
        self._fields = {name: value for name, value in rest.items() if name in JobSpec.model_fields}
        self._options = RunOptions(**{name: value for name, value in rest.items() if name not in self._fields})
        if self._options.pack and not as_array:
            self._options = options_for_calls(self._options, self._options.pack)
        JobSpec(**self._fields)
        check_serializer(serializer)
        by_name(on)

    def _shipped(self, function: Callable[..., Any]) -> Shipped:
        as_task = not (self._stand_in and hasattr(function, "__wrapped__"))
        return Shipped(function, self._serializer, as_task=as_task, stand_in=self._stand_in)

    def _shipped_code(self, function: Callable[..., Any]) -> list[Any]:
        """Return what stands for all that travels with the function. A block that is only named is not loaded."""
        targets = (target for target in by_name(self._on).values() if not is_block_name(target))
        project = project_digest(JobSpec(**self._fields), *(client_of(target).settings for target in targets))
        return [*self._shipped(function).helpers(), *project]

    @contextlib.contextmanager
    def _prepared(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Iterator[tuple[Work, Callable[[Done], Any]]]:
        items, args = _items_and_rest(function, args) if self._as_array else (None, args)
        shipped = self._shipped(function)
        mark = shipped.mark() if self._options.pack else ""
        spec_of = functools.partial(shipped.spec, python=self._python, fields=self._fields)
        spec, own = spec_of(args, kwargs, items=items), shipped.own if self._serializer == "pickle" else None
        work: Work = functools.partial(jobs.see_through, spec=spec, on=self._on, options=self._options)
        if self._options.pack and items is None:
            job = packs.Packable(
                spec=spec,
                arguments=(args, kwargs),
                spec_for=lambda calls: spec_of(calls=calls),
                kind=(self, mark),
                on=self._on,
                options=self._options,
            )
            work = functools.partial(packs.see_through, job=job)
        try:
            yield work, lambda done: value_of(done.with_values(own), own)
        finally:
            discard(spec)

    def stand_in_for(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_it(*args: Any, **kwargs: Any) -> Any:
            with self._prepared(function, args, kwargs) as (work, read):
                return read(blocking(work))

        async def await_it(*args: Any, **kwargs: Any) -> Any:
            with self._prepared(function, args, kwargs) as (work, read):
                return read(await awaiting(work))

        stand_in: Callable[..., Any] = await_it if inspect.iscoroutinefunction(function) else call_it
        functools.update_wrapper(stand_in, function)
        vars(stand_in)["shipped_code"] = lambda: self._shipped_code(function)
        return stand_in
