"""What a function needs of its own file: definitions as source, constants by value, and imports."""

from __future__ import annotations

import ast
import base64
import builtins
import datetime
import decimal
import enum
import inspect
import linecache
import logging
import pathlib
import re
import symtable
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from gridjobs.model.errors import InvalidSpec
from gridjobs.shipping.definitions import Definition, definition_of, imports_in
from gridjobs.shipping.on_node import call as on_node

MAX_CONSTANT_BYTES = 2**20
_STAY_HOME = ("airflow", "airflow_provider_grid", "prefect", "prefect_grid")
_SCALARS = (type(None), bool, int, str, bytes, range)


class _NoLiteral(Exception):
    pass


class Collector:
    """Gathers, in an order in which they can run, the pieces that define names of one namespace on the node."""

    def __init__(self, home: dict[str, Any], title: str, *, may_pickle: bool) -> None:
        self.imports: list[str] = []
        self.submodules: list[str] = []
        self.modules: set[str] = set()
        self.bound: dict[str, Any] = {}
        self._home = home
        self._title = title
        self._may_pickle = may_pickle
        self._ready: list[dict[str, Any]] = []
        self._ordered: list[dict[str, Any]] = []
        self._later: list[tuple[str, Mapping[str, Any]]] = []
        self._chains: set[tuple[str, ...]] = set()

    def pieces(self) -> list[dict[str, Any]]:
        while self._later:
            self._name(*self._later.pop(0))
        for first, *rest in sorted(self._chains):
            if isinstance(module := self.bound.get(first), ModuleType):
                paths = (".".join([module.__name__, *rest[:depth]]) for depth in range(len(rest), 0, -1))
                found = next((path for path in paths if getattr(sys.modules.get(path), "__name__", "") == path), None)
                if found and (line := f"__import__({found!r})") not in self.submodules:
                    self.submodules.append(line)
        return [*self._ready, *self._ordered]

    def is_own(self, value: Any) -> bool:
        """Say whether this is defined in the user's own file, or in a script that nothing can import."""
        inner = inspect.unwrap(value) if callable(value) and not isinstance(value, type) else value
        if isinstance(inner, FunctionType):
            return inner.__globals__ is self._home or inner.__module__ == "__main__"
        return isinstance(inner, type) and inner.__module__ in (self._home.get("__name__"), "__main__")

    def sends(self, value: Any) -> bool:
        """For pickling: have a class or function of the user's own travel, and say whether it is one."""
        if not self.is_own(value):
            self.modules.add(value.__module__ or "builtins")
            return False
        first, dot, _ = on_node.name_in_file(value).partition(".")
        self.take(first, self.lookup(first) if dot else value)
        return True

    def lookup(self, name: str) -> Any:
        return ChainMap(self.bound, self._home, vars(sys.modules["__main__"]))[name]

    def follow(self, definition: Definition, value: Any) -> bool:
        """Take what a definition uses, and say whether it needs any of that as it is defined."""
        scope = self._scope_of(value)
        at_once, later = _names_in(definition)
        self._chains.update(_chains_in(ast.parse(definition.source)))
        for name in sorted(at_once):
            self._name(name, scope)
        self._later += [(name, scope) for name in sorted(later)]
        return any(name in self.bound for name in at_once)

    def _scope_of(self, value: Any) -> Mapping[str, Any]:
        members = [getattr(item, "__func__", getattr(item, "fget", item)) for item in vars(value).values()]
        inner = [inspect.unwrap(item) for item in (members if isinstance(value, type) else [value]) if callable(item)]
        functions = [item for item in inner if isinstance(item, FunctionType) and self.is_own(item)]
        cells = {}
        for function in functions:
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                try:
                    cells[name] = cell.cell_contents
                except ValueError:
                    raise InvalidSpec(f"{self._title} uses {name!r} before that has a value") from None
        if isinstance(value, type):
            cells |= {base.__name__: base for base in value.__bases__ if "<locals>" in base.__qualname__}
        in_main = value.__module__ == "__main__" != self._home.get("__name__")
        return ChainMap(cells, vars(sys.modules["__main__"]) if in_main else self._home)

    def _name(self, name: str, scope: Mapping[str, Any]) -> None:
        if name == "__file__":
            raise InvalidSpec(f"{self._title} uses __file__, which is no path on the node; see $GRID_CODE")
        if name in scope and name != "__name__" and scope[name] is not getattr(builtins, name, ...):
            self.take(name, scope[name])

    def take(self, name: str, value: Any) -> None:
        """Make `name` stand for the value on the node."""
        if name in self.bound:
            if self.bound[name] is not value and not self._stands_for(self.bound[name], value):
                raise InvalidSpec(f"{self._title} uses two different things that are both called {name!r}")
            return
        self.bound[name] = value
        if isinstance(value, ModuleType):
            self._check_module(name, value.__name__)
            self.imports = sorted([*self.imports, f"import {value.__name__} as {name}"], key=lambda s: s.split()[-1])
        elif type(value).__module__.partition(".")[0] in _STAY_HOME:
            raise InvalidSpec(f"{self._title} uses {name!r}, which is a workflow's and cannot run on the node")
        elif self.is_own(value):
            self._define(name, value)
        else:
            self._constant(name, value)

    @staticmethod
    def _stands_for(function: Any, other: Any) -> bool:
        """A task that calls itself means its function."""
        inner = getattr(other, "fn", None) or getattr(other, "function", other)
        return isinstance(function, FunctionType) and callable(inner) and inspect.unwrap(inner) is function

    def _check_module(self, name: str, module: str) -> None:
        if module == "__main__" or module == self._home.get("__name__"):
            raise InvalidSpec(f"{self._title} uses {name!r}, which is its own file as a module")
        self.modules.add(module)

    def _define(self, name: str, value: Any) -> None:
        inner = value if isinstance(value, type) else inspect.unwrap(value)
        try:
            definition = definition_of(inner, decorated=True, near=self._home.get("__file__", ""))
        except InvalidSpec as error:
            if (made := _assignment_of(inner, self._home)) is None:
                raise InvalidSpec(f"{self._title} uses {name!r}, which cannot travel: {error}") from None
            definition = made
        if definition.name != name:
            self.take(definition.name, value)
            self._ordered.append({"source": f"{name} = {definition.name}\n"})
            return
        if value is not inner and not re.match(r"(if 1:\n)?\s*@", definition.source):
            raise InvalidSpec(f"{self._title} uses {name!r}, which is wrapped by a call; use a decorator for that")
        (self._ordered if self.follow(definition, inner) else self._ready).append(definition.piece())

    def _constant(self, name: str, value: Any) -> None:
        before = len(self.bound)
        try:
            piece = {"source": f"{name} = {self._literal(value)}\n"}
        except (_NoLiteral, RecursionError):
            if line := self._import_of(name, value):
                self._ready.insert(0, {"source": line})
                return
            piece = self._pickled(name, value)
        if (size := sum(map(len, piece.values()))) > MAX_CONSTANT_BYTES:
            raise InvalidSpec(
                f"{self._title} uses {name!r}, which takes {size:,} bytes, and the limit for a constant is "
                f"{MAX_CONSTANT_BYTES:,}; pass it as an argument"
            )
        is_simple = before == len(self.bound) and type(value) in (*_SCALARS, float)
        is_empty = type(value) in (dict, list, set) and not value
        (self._ready if is_simple or is_empty else self._ordered).append(piece)

    def _pickled(self, name: str, value: Any) -> dict[str, str]:
        problem = "only serializer='pickle' carries that"
        if self._may_pickle:
            try:
                return {"name": name, "pickle": base64.b64encode(on_node.pickled(value, self.sends)).decode()}
            except InvalidSpec:
                raise
            except Exception as error:
                problem = f"it cannot be pickled ({error})"
        raise InvalidSpec(
            f"{self._title} uses {name!r} from outside itself, a {type(value).__name__}, and {problem}; "
            "make it inside the function"
        )

    def _import_of(self, name: str, value: Any) -> str | None:
        """Return the import that gave the name this value, or else one that would."""
        places = [*imports_in(self._home).get(name, ())]
        own_name = getattr(value, "__name__", None)
        if isinstance(own_name, str) and isinstance(module := getattr(value, "__module__", "numpy"), str):
            places.append((module, own_name))
        for module, attribute in places:
            if (
                module not in ("__main__", self._home.get("__name__"))
                and getattr(sys.modules.get(module), attribute, ...) is value
            ):
                if module.partition(".")[0] in _STAY_HOME:
                    raise InvalidSpec(f"{self._title} uses {name!r} from {module}, which cannot run on the node")
                self.modules.add(module)
                return f"from {module} import {attribute} as {name}\n"
        return None

    def _literal(self, value: Any) -> str:
        kind = type(value)
        if kind in _SCALARS:
            return repr(value)
        if kind in (float, complex):
            return f"__import__('builtins').{kind.__name__}({repr(value)!r})"
        if kind in (list, tuple, set, frozenset):
            items = [self._literal(item) for item in value]
            ordered = items if kind in (list, tuple) else sorted(items)
            return f"__import__('builtins').{kind.__name__}([{', '.join(ordered)}])"
        if kind is dict:
            return f"{{{', '.join(f'{self._literal(key)}: {self._literal(item)}' for key, item in value.items())}}}"
        if isinstance(value, pathlib.PurePath):
            return f"__import__('pathlib').Path({str(value)!r})"
        if kind is re.Pattern:
            return f"__import__('re').compile({value.pattern!r}, {value.flags})"
        if kind is decimal.Decimal:
            return f"__import__('decimal').{value!r}"
        if isinstance(value, logging.Logger):
            return f"__import__('logging').getLogger({None if value is logging.root else value.name!r})"
        if kind in (datetime.date, datetime.datetime, datetime.time):
            return f"__import__('datetime').{kind.__name__}.fromisoformat({value.isoformat()!r})"
        if kind is datetime.timedelta:
            return repr(value).replace("datetime", "__import__('datetime')", 1)
        if isinstance(value, enum.Enum) and self.is_own(kind) and value.name in kind.__members__:
            return f"{self._literal(kind)}[{value.name!r}]"
        if callable(value) and self.is_own(value) and value.__name__.isidentifier():
            self.sends(value)
            return on_node.name_in_file(value)
        if kind.__module__ == "numpy" and getattr(value, "shape", None) == () and value.dtype.kind in "biuf":
            return self._literal(value.item())
        raise _NoLiteral


def _assignment_of(value: Any, home: dict[str, Any]) -> Definition | None:
    """Return the line that makes a class by a call, as `namedtuple` does."""
    file = home.get("__file__", "")
    text = "".join(linecache.getlines(file, home)) if file and isinstance(value, type) else ""
    for node in ast.parse(text).body[::-1]:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == value.__name__:
            return Definition(value.__name__, f"{ast.get_source_segment(text, node)}\n", node.lineno, file)
    return None


def _names_in(definition: Definition) -> tuple[set[str], set[str]]:
    """Return the outside names that it uses as it is defined, and those that it uses when it is called."""
    at_once: set[str] = set()
    later: set[str] = set()

    def visit(table: symtable.SymbolTable, is_called: bool) -> None:
        outside = (symbol for symbol in table.get_symbols() if symbol.is_global() or table.get_type() == "class")
        (later if is_called else at_once).update(
            symbol.get_name() for symbol in outside if symbol.is_referenced() and not symbol.is_assigned()
        )
        for child in table.get_children():
            is_body = child.get_type() == "function" and not child.get_name().endswith(("comp", "genexpr"))
            visit(child, is_called or is_body)

    source = re.sub(r"(?m)^(\s*)nonlocal ", r"\1global ", definition.source)
    visit(symtable.symtable(f"from __future__ import annotations\n{source}", definition.file, "exec"), False)
    for node in ast.walk(tree := ast.parse(source)):
        if isinstance(node, ast.Global):
            later.update(node.names)
    # Dataclasses and the like read a class's annotations.
    for owner in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        annotations = (node.annotation for node in owner.body if isinstance(node, ast.AnnAssign))
        at_once.update(node.id for each in annotations for node in ast.walk(each) if isinstance(node, ast.Name))
    return at_once - {definition.name}, later - {definition.name}


def _chains_in(tree: ast.AST) -> Iterator[tuple[str, ...]]:
    """Yield each `a.b.c`, as that may need `import a.b.c`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", text := ast.unparse(node)):
            yield tuple(text.split("."))
