"""What a function or class holds now. Running its source again would take that from names that have changed since."""

from __future__ import annotations

import abc
import ast
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any, Protocol

from gridjobs.model.errors import InvalidSpec
from gridjobs.shipping import uses
from gridjobs.shipping.definitions import Definition
from gridjobs.shipping.literals import SCALARS
from gridjobs.shipping.on_node.call import SET_DEFAULTS

_PYTHONS_OWN = ("_abc_impl", "_is_protocol", "_is_runtime_protocol", "_fields", "_field_defaults")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class CannotTravel(InvalidSpec):
    value: Any = None


class Names(Protocol):
    title: str

    def held(self, label: str, value: Any) -> str: ...

    def take_used(self, source: str, scope: Mapping[str, Any]) -> None: ...


@dataclasses.dataclass
class State:
    """Writes the lines that give a definition on the node the values that it has here."""

    names: Names
    definition: Definition
    scope: Mapping[str, Any]

    def check_unchanged(self, nodes: Iterable[ast.AST]) -> None:
        """These are evaluated on the node, from names as they are now."""
        used = {name for name in uses.names_in(nodes) if not inspect.ismodule(self.scope.get(name))}
        for name in sorted(used and used & uses.changed_after(self.definition)):
            raise InvalidSpec(
                f"{self.names.title} needs {self.definition.name}, which is made from {name!r}, and that is changed "
                "afterwards, so the node would make another; give the value a name of its own"
            )

    def _value(self, label: str, value: Any, written: ast.expr | None) -> str | None:
        """Return an expression for the value, or None if the one in the source must serve."""
        parts = uses.dotted(written) if written else []
        if parts[1:] and type(value) not in SCALARS and inspect.ismodule(module := self.scope.get(parts[0])):
            with contextlib.suppress(AttributeError):
                if functools.reduce(getattr, parts[1:], module) is value:
                    return None
        if written and type(value) in (*SCALARS, tuple, list, dict):
            with contextlib.suppress(ValueError, TypeError):
                if repr(ast.literal_eval(written)) == repr(value):
                    return None
        try:
            return self.names.held(label, value)
        except CannotTravel as error:
            if written is None or error.value is not value:
                raise
        self.check_unchanged([written])
        return None

    def defaults(self, function: Any, node: _Function, on_node: Iterable[str] = ()) -> dict[str, str | None]:
        """Return an expression for each default. None says that the source's own is right, as for those `on_node`."""
        written, code = uses.defaults_of(node), function.__code__
        positional = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        return {
            name: None if name in on_node else self._value(name, value, written.get(name))
            for name, value in [*positional, *(function.__kwdefaults__ or {}).items()]
        }

    def all_defaults(self, place: str, found: Mapping[str, str | None], node: _Function) -> Iterator[str]:
        """For a function that is made without any."""
        written = {name: ast.unparse(value) for name, value in uses.defaults_of(node).items()}
        for name in (name for name, text in found.items() if text is None):
            self.names.take_used(f"({written[name]})", self.scope)
        return _set_defaults(place, {name: text or f"({written[name]})" for name, text in found.items()})

    def attributes(self, place: str, function: FunctionType) -> Iterator[str]:
        for name, value in vars(function).items():
            yield f"{place}.__dict__[{name!r}] = {self.names.held(name.strip('_'), value)}"
        if function.__name__ != self.definition.name:
            yield f"{place}.__name__, {place}.__doc__ = {function.__name__!r}, {function.__doc__!r}"

    def of_decorated(self, place: str, value: Any, node: _Function) -> Iterator[str]:
        self.check_unchanged(node.decorator_list)
        inner = inspect.unwrap(getattr(value, "__func__", value))
        if isinstance(inner, FunctionType) and inner.__code__.co_name == node.name:
            yield from _set_defaults(place, self.defaults(inner, node), decorated=True)
        else:
            self.check_unchanged(uses.defaults_of(node).values())
        # Of `functools.singledispatch`.
        for kind, function in value.registry.items() if hasattr(value, "dispatch") else ():
            if function is not inner:
                yield f"{place}.register({self.names.held(kind.__name__, kind)}, {self.names.held('case', function)})"

    def of_class(self, place: str, cls: type, node: ast.ClassDef) -> Iterator[str]:
        written, members = uses.assigned_in(node), {getattr(each, "name", None): each for each in node.body}
        self.check_unchanged(
            [*node.decorator_list, *node.keywords, *(base for base in node.bases if not uses.dotted(base))]
        )
        is_plain = type(cls) in (type, abc.ABCMeta)
        for name, value in list(vars(cls).items()):
            member = members.get(name)
            if isinstance(member, _Function) and not _is_replaced(cls, value):
                yield from self.of_decorated(f"{place}.__dict__[{name!r}]", value, member)
            elif isinstance(member, ast.ClassDef) and isinstance(value, type):
                yield from self.of_class(f"{place}.{name}", value, member)
            elif is_plain and _is_data(cls, name, value):
                if text := self._value(name, value, written.get(name)):
                    yield f"{place}.{name} = {text}"
                written.pop(name, None)
        yield from self._of_fields(place, cls, node, written)
        self.check_unchanged(written.values())

    def _of_fields(self, place: str, cls: type, node: ast.ClassDef, written: dict[str, ast.expr]) -> Iterator[str]:
        """A dataclass has copied its defaults into its fields and its `__init__`."""
        code, own = getattr(vars(cls).get("__init__"), "__code__", None), uses.assigned_in(node)
        fields = vars(cls).get("__dataclass_fields__", {}) if code and code.co_filename == "<string>" else {}
        for field in fields.values():
            if field.default is not dataclasses.MISSING and code and field.name in code.co_varnames:
                # An inherited default that cannot travel has been checked with its own class.
                if text := self._value(field.name, field.default, own.get(field.name, ast.Constant(...))):
                    yield f"{place}.__dataclass_fields__[{field.name!r}].default = {text}"
                    yield from _set_defaults(f"{place}.__init__", {field.name: text})
                written.pop(field.name, None)


def _set_defaults(place: str, found: Mapping[str, str | None], *, decorated: bool = False) -> Iterator[str]:
    if items := [f"{name!r}: {text}" for name, text in found.items() if text]:
        yield f"{SET_DEFAULTS}({place}, {{{', '.join(items)}}}, {decorated})"


def _is_replaced(cls: type, value: Any) -> bool:
    """A function of the class's file that was defined at its top level, and put into the class."""
    return isinstance(value, FunctionType) and value.__module__ == cls.__module__ and "." not in value.__qualname__


def _is_data(cls: type, name: str, value: Any) -> bool:
    is_pythons = (name.startswith("__") and name.endswith("__")) or name in _PYTHONS_OWN
    return _is_replaced(cls, value) or not (is_pythons or hasattr(type(value), "__get__"))
