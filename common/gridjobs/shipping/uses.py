"""What a definition's source says about the names that it uses."""

from __future__ import annotations

import ast
import re
import symtable
from collections.abc import Iterable, Iterator

from gridjobs.shipping.definitions import Definition, parsed, texts_from
from gridjobs.shipping.syntax import parse

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def outside_names(source: str) -> tuple[set[str], set[str]]:
    """Return the outside names that source uses as it is run, and those that its functions use when they are called."""
    at_once: set[str] = set()
    later: set[str] = set()

    def visit(table: symtable.SymbolTable, is_called: bool) -> None:
        in_class = table.get_type() == "class"
        used = (symbol for symbol in table.get_symbols() if symbol.is_referenced())
        # In a class, `rate = rate` reads the outer one.
        outside = (symbol for symbol in used if in_class or (symbol.is_global() and not symbol.is_assigned()))
        (later if is_called else at_once).update(symbol.get_name() for symbol in outside)
        for child in table.get_children():
            is_body = child.get_type() == "function" and not child.get_name().endswith(("comp", "genexpr"))
            visit(child, is_called or is_body)

    source = re.sub(r"(?m)^(\s*)nonlocal ", r"\1global ", source)
    visit(symtable.symtable(f"from __future__ import annotations\n{source}", "", "exec"), False)
    for node in ast.walk(parse(source)):
        if isinstance(node, ast.Global):
            later.update(node.names)
        elif isinstance(node, ast.ClassDef):
            # Dataclasses and the like read a class's annotations.
            at_once.update(names_in(each.annotation for each in node.body if isinstance(each, ast.AnnAssign)))
    return at_once, later


def names_in(nodes: Iterable[ast.AST]) -> set[str]:
    inner = (each for node in nodes for each in ast.walk(node))
    return {each.id for each in inner if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)}


def dotted(node: ast.AST) -> list[str]:
    """Return the parts of `a.b.c`, and none of any other expression."""
    if isinstance(node, ast.Attribute):
        return [*parts, node.attr] if (parts := dotted(node.value)) else []
    return [node.id] if isinstance(node, ast.Name) else []


def defaults_of(function: ast.FunctionDef | ast.AsyncFunctionDef) -> dict[str, ast.expr]:
    given = function.args
    positional = zip([*given.posonlyargs, *given.args][::-1], given.defaults[::-1], strict=False)
    pairs = [*list(positional)[::-1], *zip(given.kwonlyargs, given.kw_defaults, strict=True)]
    return {parameter.arg: default for parameter, default in pairs if default}


def assigned_in(cls: ast.ClassDef) -> dict[str, ast.expr]:
    found: dict[str, ast.expr] = {}
    for node in cls.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                found |= {each.id: node.value for each in ast.walk(target) if isinstance(each, ast.Name)}
    return found


def _stores(tree: ast.AST, line: int) -> Iterator[tuple[ast.expr, int]]:
    """Yield what is assigned in the scopes round a line, with the last line of the loop in which that happens."""
    stack = [(tree, 0)]
    while stack:
        node, end = stack.pop()
        if isinstance(node, ast.For | ast.While):
            end = end or node.end_lineno or 0
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            yield node, end or node.lineno
        is_apart = isinstance(node, _SCOPES) and not node.lineno < line <= (node.end_lineno or 0)
        if not (is_apart or isinstance(node, _COMPREHENSIONS)):
            stack += [(child, end) for child in ast.iter_child_nodes(node)]


def changed_after(definition: Definition) -> set[str]:
    """Return the names that its file, or a later cell of its notebook, assigns to or into after a definition."""
    found, line = set(), definition.line + definition.source.startswith("if 1:\n")
    for text in texts_from(definition.file):
        for node, last in _stores(parsed(text), line):
            while isinstance(node, ast.Attribute | ast.Subscript):
                node = node.value
            if last > line and isinstance(node, ast.Name):
                found.add(node.id)
        line = 0
    return found


def attributes_set_in(text: str) -> Iterator[list[str]]:
    """Yield each `a.b` that a file assigns to outside its functions."""
    for node, _ in _stores(parsed(text), 0):
        if (parts := dotted(node.value if isinstance(node, ast.Subscript) else node))[1:]:
            yield parts


def bound_first(node: ast.AST) -> set[str]:
    """Return the names that a class's body has bound before it reads them."""
    own, outer = set[str](), set[str]()
    for statement in node.body if isinstance(node, ast.ClassDef) else ():
        is_definition = isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        outer |= outside_names(ast.unparse(statement))[0] - own if is_definition else names_in([statement]) - own
        stored = (
            each for each in ast.walk(statement) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
        )
        own |= {statement.name} if is_definition else {each.id for each in stored}  # type: ignore[attr-defined]
    return own - outer
