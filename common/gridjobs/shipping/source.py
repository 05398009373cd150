"""What a function needs of its own file: definitions as source, constants by value, and imports."""

from __future__ import annotations

import ast
import base64
import builtins
import enum
import inspect
import itertools
import re
import sys
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from gridjobs.model.errors import InvalidSpec
from gridjobs.shipping import uses
from gridjobs.shipping.definitions import Definition, assignment_of, definition_of, imports_in
from gridjobs.shipping.literals import SCALARS, NoLiteral, literal
from gridjobs.shipping.on_node import call as on_node
from gridjobs.shipping.state import CannotTravel, State
from gridjobs.shipping.syntax import parse

MAX_CONSTANT_BYTES = 2**20
_STAY_HOME = ("airflow", "airflow_provider_grid", "prefect", "prefect_grid")


class Expression(str):
    """Python that makes a value on the node."""

    __slots__ = ()


class Collector:
    """Gathers the pieces that define names of one namespace on the node; `on_node.define` says how they are run.

    A function is made there from its code alone, and then given its defaults, closure and attributes. Only a class,
    and a function that a library has wrapped, is made by running its source.
    """

    def __init__(
        self, home: dict[str, Any], title: str, *, may_pickle: bool, stand_in: Callable[[Any], Any] | None = None
    ) -> None:
        self._stand_in = stand_in or (lambda value: value)
        self.title = title
        self.imports: list[str] = []
        self.submodules: list[str] = []
        self.modules: set[str] = set()
        self._bound: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._home = home
        self._main = vars(sys.modules["__main__"])
        self._may_pickle = may_pickle
        self._task: Any = None
        self._ready: list[dict[str, Any]] = []
        self._ordered: list[dict[str, Any]] = []
        self._cells: dict[int, int] = {}
        self._chains: set[tuple[str, ...]] = set()
        self._asks_for_subclasses = False

    def pieces(self) -> list[dict[str, Any]]:
        classes = [value for value in self._bound.values() if isinstance(value, type) and self._asks_for_subclasses]
        for cls in filter(self.is_own, classes):
            classes += type.__subclasses__(cls)
            self.name_of(cls)
        for first, *rest in sorted(self._chains):
            if isinstance(module := self._bound.get(first), ModuleType):
                paths = (".".join([module.__name__, *rest[:depth]]) for depth in range(len(rest), 0, -1))
                found = next((path for path in paths if getattr(sys.modules.get(path), "__name__", "") == path), None)
                if found and (line := f"__import__({found!r})") not in self.submodules:
                    self.submodules.append(line)
        return [*self._ready, *self._ordered]

    def _is_at_home(self, value: Any) -> bool:
        return isinstance(value, FunctionType) and (value.__globals__ is self._home or value.__globals__ is self._main)

    def is_own(self, value: Any) -> bool:
        """Say whether this is defined in the user's own file, or in a script that nothing can import."""
        if isinstance(value, type):
            return value.__module__ in (self._home.get("__name__"), "__main__")
        return self._is_at_home(value) or (callable(value) and self._is_at_home(inspect.unwrap(value)))

    def name_of(self, value: Any) -> str | None:
        """Have a class or function of the user's own travel, and return its name on the node."""
        if not self.is_own(value):
            self.modules.add(value.__module__ or "builtins")
            return None
        first, dot, rest = on_node.name_in_file(value).partition(".")
        return self.held(first, self.lookup(first)) + dot + rest if dot else self.held(first, value)

    def lookup(self, name: str) -> Any:
        return ChainMap(self._bound, self._home, self._main)[name]

    def held(self, label: str, value: Any) -> str:
        """Return an expression for the value. What has an identity gets a name, made of `label`, and only one."""
        if type(value) in SCALARS and sys.getsizeof(value) < 1000:
            return literal(value, repr)
        if known := self._names.get(id(self._task if self._is_the_task(value) else value)):
            return known
        taken = ChainMap(self._bound, self._home, self._main, vars(builtins))
        label = re.sub(r"\W", "_", value.__name__ if isinstance(value, type) and self.is_own(value) else label)
        names = itertools.chain([label], (f"{label}_{number}" for number in itertools.count(2)))
        self.take(name := next(name for name in names if taken.get(name, value) is value), value, label)
        return name

    def take_used(self, source: str, scope: Mapping[str, Any], *, called: bool = True) -> None:
        """Take the outside names of source: those that running it needs, and with `called` those of its functions."""
        at_once, later = self._read(source)
        self._take_all(at_once | later if called else at_once, scope)

    def _read(self, source: str) -> tuple[set[str], set[str]]:
        self._chains.update(tuple(parts) for node in ast.walk(parse(source)) if (parts := uses.dotted(node)))
        self._asks_for_subclasses |= "__subclasses__" in source
        return uses.outside_names(source)

    def _take_all(self, names: Iterable[str], scope: Mapping[str, Any]) -> None:
        for name in sorted(names):
            if name == "__file__":
                raise InvalidSpec(f"{self.title} uses __file__, which is no path on the node; see $GRID_CODE")
            if name in scope and name != "__name__" and scope[name] is not getattr(builtins, name, ...):
                self.take(name, scope[name])

    def take(self, name: str, value: Any, label: str = "") -> None:
        """Make `name` stand for the value on the node. `label` is what the user calls it."""
        value, label = self._task if self._is_the_task(value) else value, label or name
        if isinstance(value := self._stand_in(value), Expression):
            self._ready += [piece] if (piece := {"source": f"{name} = {value}\n"}) not in self._ready else []
            return
        if name in self._bound:
            if self._bound[name] is not value:
                raise InvalidSpec(f"{self.title} uses two different things that are both called {name!r}")
            return
        self._bound[name] = value
        if isinstance(value, ModuleType):
            self._check_module(label, value.__name__)
            self.imports = sorted([*self.imports, f"import {value.__name__} as {name}"], key=lambda s: s.split()[-1])
        elif type(value).__module__.partition(".")[0] in _STAY_HOME:
            raise InvalidSpec(f"{self.title} uses {label!r}, which is a workflow's and cannot run on the node")
        elif type(value) not in SCALARS and (first := self._names.setdefault(id(value), name)) != name:
            self._ordered.append({"source": f"{name} = {first}\n"})
        else:
            try:
                (self._define if self.is_own(value) else self._constant)(name, value, label)
            except CannotTravel:
                del self._bound[name]
                self._names.pop(id(value), None)
                raise

    def _refusal(self, value: Any, text: str) -> CannotTravel:
        error = CannotTravel(f"{self.title} uses {text}")
        error.value = value
        return error

    def _is_the_task(self, value: Any) -> bool:
        """A task that calls itself means its function."""
        if self._task is None or not callable(value) or isinstance(value, type):
            return False
        inner = getattr(value, "fn", None) or getattr(value, "function", value)
        return callable(inner) and inspect.unwrap(inner) is self._task

    def _check_module(self, name: str, module: str) -> None:
        if module == "__main__" or module == self._home.get("__name__"):
            raise InvalidSpec(f"{self.title} uses {name!r}, which is its own file as a module")
        self.modules.add(module)

    def task(self, function: FunctionType) -> dict[str, Any]:
        """Take what an engine's task uses, and return the piece of its own function."""
        definition = definition_of(function, decorated=False)
        self._task = self._bound[definition.name] = function
        self._names[id(function)] = definition.name
        piece = {"name": definition.name, **definition.piece()}
        self._function(piece, function, definition)
        return piece

    def _define(self, name: str, value: Any, label: str) -> None:
        is_bare = self._is_at_home(value)
        inner = value if is_bare or isinstance(value, type) else inspect.unwrap(value)
        try:
            definition = definition_of(inner, decorated=not is_bare, near=self._home.get("__file__", ""))
        except InvalidSpec as error:
            if (made := assignment_of(inner, self._home)) is None:
                raise self._refusal(value, f"{label!r}, which cannot travel: {error}") from None
            definition = made
        if is_bare:
            self._ready.append(piece := {"name": name, **definition.piece()})
            self._function(piece, value, definition)
        elif value is not inner and not definition.node().decorator_list:
            raise self._refusal(value, f"{label!r}, which is wrapped by a call; use a decorator for that")
        else:
            self._run(name, value, definition)

    def _function(self, piece: dict[str, Any], function: FunctionType, definition: Definition) -> None:
        name, node, is_task, cells = piece["name"], definition.node(), function is self._task, self._cells_of(function)
        scope = ChainMap({free: cell.cell_contents for free, cell in cells.items()}, function.__globals__)
        state, lines, on_the_node = State(self, definition, scope), [], []
        if is_task:
            # As in the first release, a task imports its modules by name, and takes from them defaults on the node.
            modules = {free for free in cells if inspect.ismodule(scope[free]) or self._is_the_task(scope[free])}
            cells = {free: cell for free, cell in cells.items() if free not in modules}
            for parameter, default in uses.defaults_of(node).items():
                used = [scope.get(each, vars(builtins).get(each)) for each in uses.names_in([default])]
                is_builtin = [each is vars(builtins).get(getattr(each, "__name__", ""), ...) for each in used]
                if used and all(inspect.ismodule(each) or known for each, known in zip(used, is_builtin, strict=True)):
                    on_the_node.append(parameter)
        for free, cell in cells.items():
            if id(cell) not in self._cells:
                number = self._cells[id(cell)] = len(self._cells)
                lines.append(f"{on_node.CELLS}[{number}].cell_contents = {self.held(free, cell.cell_contents)}")
        defaults = state.defaults(function, node, on_the_node)
        if not is_task or any(f".{attribute}" in definition.source for attribute in vars(function)):
            lines += state.attributes(name, function)
        if not is_task or cells or any(defaults.values()):
            lines += state.all_defaults(name, defaults, node)
            piece["cells"] = {free: self._cells[id(cell)] for free, cell in cells.items()}
        else:
            self.take_used(definition.source, scope, called=False)
        self._restore(lines)
        self._take_all(self._read(definition.source)[1] - cells.keys(), scope)

    def _cells_of(self, function: FunctionType) -> dict[str, Any]:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name, cell in cells.items():
            try:
                cell.cell_contents  # noqa: B018
            except ValueError:
                raise InvalidSpec(f"{self.title} uses {name!r} before that has a value") from None
        return cells

    def _restore(self, lines: Iterable[str]) -> None:
        self._ordered += [{"source": f"{line}\n", "again": True} for line in list(lines)]

    def _run(self, name: str, value: Any, definition: Definition) -> None:
        """Its source binds the name that it has in its file."""
        if self._bound.setdefault(definition.name, value) is not value:
            raise InvalidSpec(f"{self.title} uses two different things that are both called {definition.name!r}")
        self._names[id(value)] = definition.name
        scope, node = self._scope_of(value), definition.node()
        at_once, later = self._read(definition.source)
        self._take_all(at_once - {definition.name} - uses.bound_first(node), scope)
        self._ordered.append(definition.piece())
        if name != definition.name:
            self._ordered.append({"source": f"{name} = {definition.name}\n"})
        state = State(self, definition, scope)
        if isinstance(node, ast.ClassDef):
            self._restore(state.of_class(definition.name, value, node))
        elif isinstance(node, ast.Assign):
            state.check_unchanged([node.value])
        else:
            self._restore(state.of_decorated(definition.name, value, node))
        self._take_all(later - {definition.name}, scope)

    def _scope_of(self, value: Any) -> Mapping[str, Any]:
        members = [getattr(item, "__func__", getattr(item, "fget", item)) for item in vars(value).values()]
        inner = [inspect.unwrap(item) for item in (members if isinstance(value, type) else [value]) if callable(item)]
        cells = {
            name: cell.cell_contents
            for function in filter(self._is_at_home, inner)
            for name, cell in self._cells_of(function).items()
        }
        if isinstance(value, type):
            cells |= {base.__name__: base for base in value.__bases__ if "<locals>" in base.__qualname__}
        return ChainMap(
            cells, self._main if value.__module__ == "__main__" != self._home.get("__name__") else self._home
        )

    def _constant(self, name: str, value: Any, label: str) -> None:
        is_filled, piece = type(value) in (dict, list, set), dict[str, Any]()
        try:
            text = "__import__('builtins').object()" if type(value) is object else self._literal(value, label)
            refill = f"{name}.clear(); {name}.{'extend' if type(value) is list else 'update'}({text})\n"
            piece = {"source": refill if is_filled else f"{name} = {text}\n"}
        except (NoLiteral, RecursionError):
            if line := self._import_of(label, value):
                self._ready.insert(0, {"source": f"{name} = {line}\n"})
                return
            piece, is_filled = self._pickled(name, value, label), False
        if (size := sum(map(len, piece.values()))) > MAX_CONSTANT_BYTES:
            limit = f"the limit for a constant is {MAX_CONSTANT_BYTES:,}; pass it as an argument"
            raise self._refusal(value, f"{label!r}, which takes {size:,} bytes, and {limit}")
        if is_filled:
            # It is there before the classes that enter themselves in it, and ends as it is here.
            self._ready.append({"source": f"{name} = __import__('builtins').{type(value).__name__}()\n"})
            piece["again"] = True
        (self._ready if type(value) in (*SCALARS, object) else self._ordered).append(piece)

    def _pickled(self, name: str, value: Any, label: str) -> dict[str, Any]:
        problem = "only serializer='pickle' carries that"
        if self._may_pickle:
            try:
                return {"name": name, "pickle": base64.b64encode(on_node.pickled(value, self.name_of)).decode()}
            except InvalidSpec:
                raise
            except Exception as error:
                problem = f"it cannot be pickled ({error})"
        kind = type(value).__name__
        if label == on_node.CALLED:
            raise InvalidSpec(f"{self.title} is called through a {kind}, and {problem}")
        raise self._refusal(
            value, f"{label!r} from outside itself, a {kind}, and {problem}; make it inside the function"
        )

    def _import_of(self, name: str, value: Any) -> str | None:
        """Return an expression for the import that gave the name this value, or else for one that would."""
        places = [*imports_in(self._home).get(name, ())]
        own_name = getattr(value, "__name__", None)
        if isinstance(own_name, str) and isinstance(module := getattr(value, "__module__", "numpy"), str):
            places.append((module, own_name))
        for module, attribute in places:
            is_elsewhere = module not in ("__main__", self._home.get("__name__"))
            if is_elsewhere and getattr(sys.modules.get(module), attribute, ...) is value:
                if module.partition(".")[0] in _STAY_HOME:
                    raise InvalidSpec(f"{self.title} uses {name!r} from {module}, which cannot run on the node")
                self.modules.add(module)
                return f"__import__('importlib').import_module({module!r}).{attribute}"
        return None

    def _literal(self, value: Any, label: str) -> str:
        def other(item: Any) -> str:
            if isinstance(item, enum.Enum) and self.is_own(type(item)) and item.name in type(item).__members__:
                return f"{self.name_of(type(item))}[{item.name!r}]"
            if item is not value and type(item) is object:
                return self.held(f"{label}_item", item)
            if item is not value and callable(item):
                text = self.name_of(item) if self.is_own(item) else self._import_of("", item)
                if text:
                    return text
            raise NoLiteral

        return literal(value, other)
