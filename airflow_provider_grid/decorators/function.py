"""A Python function as a job's task."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import DecoratedOperator, TaskDecorator, task_decorator_factory

from airflow_provider_grid.decorators.context import from_context
from airflow_provider_grid.operators.job import GridJobOperator
from gridjobs import InvalidSpec, JobSpec, Outcome
from gridjobs.engine import Shipped, check_function, check_serializer, plain, value_of

if TYPE_CHECKING:
    from airflow.providers.common.compat.sdk import Context


class GridFunctionOperator(DecoratedOperator, GridJobOperator):
    custom_operator_name = "@task.grid"
    outcome_key = "outcome"
    _shipped: Shipped | None = None
    template_fields: Sequence[str] = (*DecoratedOperator.template_fields, "python", *GridJobOperator.template_fields)
    template_fields_renderers = DecoratedOperator.template_fields_renderers | GridJobOperator.template_fields_renderers

    def __init__(
        self,
        *,
        python: str | Sequence[str] | None = None,
        as_array: bool = False,
        serializer: str = "json",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.python = python
        self.as_array = as_array
        self.serializer = serializer
        check_serializer(serializer)
        check_function(self.python_callable)
        for name in self.given(("command", "script", "script_path", "script_file", "args")):
            raise InvalidSpec(f"{name} cannot be set for a function, which is the job's program")
        if self.given(("array",)):
            raise InvalidSpec("For an array, set as_array=True and pass a list as the function's first argument")
        if not self.wait_for_completion:
            raise InvalidSpec("A function's task must wait for its value; leave wait_for_completion out")
        # Airflow infers this from the function's return type, but an array gives a list.
        self.multiple_outputs = self.multiple_outputs and not as_array

    @property
    def is_async(self) -> bool:
        """The function is awaited on the node, if at all."""
        return False

    def build_spec(self, fields: dict[str, Any], context: Context) -> JobSpec:
        args, kwargs = _plain(self.op_args), _plain(self.op_kwargs)
        names = list(inspect.signature(self.python_callable).parameters)
        kwargs = _plain(from_context(self.python_callable, len(args), kwargs.keys(), context)) | kwargs
        items = None
        if self.as_array:
            items = args.pop(0) if args else kwargs.pop(names[0], None) if names else None
            if not isinstance(items, list):
                raise InvalidSpec("With as_array=True, the function's first argument must be given a list")
        fields = {"name": self.task_id, **fields}
        self._shipped = Shipped(self.python_callable, self.serializer)
        return self._shipped.spec(args, kwargs, items=items, python=self.python, fields=fields)

    def value_reader(self) -> Callable[[str], Any] | None:
        return self._shipped.own if self._shipped and self.serializer == "pickle" else None

    def task_value(self, outcome: Outcome) -> Any:
        warn = functools.cache(lambda: self.log.warning("An XCom holds no NaN or infinity, so those become None"))
        return plain(value_of(outcome, self.value_reader()), warn, dates=True)


def _plain(value: Any) -> Any:
    """The values of a mapped task arrive as a lazy sequence, which JSON does not know."""
    if hasattr(value, "_fields") or isinstance(value, bytearray | range):
        return value
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(item) for item in value]
    return value


def grid_task(
    python_callable: Callable[..., Any] | None = None, multiple_outputs: bool | None = None, **kwargs: Any
) -> TaskDecorator:
    """Run the function as a job. This takes `python`, `as_array`, `serializer` and what `GridJobOperator` does."""
    return task_decorator_factory(
        python_callable=python_callable,
        multiple_outputs=multiple_outputs,
        decorated_operator_class=GridFunctionOperator,
        **kwargs,
    )
