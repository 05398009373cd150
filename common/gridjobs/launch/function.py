"""A Python function as a job. Its source and JSON arguments travel in the script, so the node needs only a Python."""

from __future__ import annotations

import ast
import builtins
import dis
import inspect
import io
import json
import shlex
import tokenize
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, ModuleType
from typing import Any

from gridjobs.launch.result import MAX_RESULT_BYTES
from gridjobs.launch.script import quote_path
from gridjobs.model import PROGRAM_FIELDS, JobSpec, Outcome, suggest
from gridjobs.model.errors import InvalidSpec, JobFailed

MAX_ARGUMENT_BYTES = 2**20
MAX_MODULE_BYTES = 2**20

_HEAD = "#!/bin/sh\nprintf '%s' "
_MIDDLE = ' >"$GRID_TMP/function.py" || exit\nexec '

# Runs on the node, under any Python 3.8 or later. The value is wrapped, so that None differs from no result.
_BOOTSTRAP = f"""
import __future__, asyncio, inspect, json, linecache, os, sys, traceback, types

def main():
    job = json.loads(JOB)
    name, source = job["file"], "\\n" * (job["line"] - 1) + job["source"]
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    module = sys.modules["gridjobs_function"] = types.ModuleType("gridjobs_function")
    args = job["args"]
    if job["items"] is not None:
        args = [job["items"][int(os.environ["GRID_ARRAY_INDEX"])]] + args
    try:
        for line in job["imports"]:
            exec(line, vars(module))
        exec(compile(source, name, "exec", __future__.annotations.compiler_flag), vars(module))
        value = getattr(module, job["name"])(*args, **job["kwargs"])
        if inspect.iscoroutine(value):
            value = asyncio.run(value)
    except Exception as error:
        sys.stdout.flush()
        lines = traceback.format_exception(type(error), error, error.__traceback__.tb_next)
        sys.stderr.write("".join(lines))
        return {{"traceback": "".join(lines)[-8000:]}}, 1
    try:
        size = len(json.dumps({{"value": value}}, allow_nan=False))
    except (TypeError, ValueError) as error:
        sys.exit("gridjobs: %s() must return plain JSON: %s" % (job["name"], error))
    if size > {MAX_RESULT_BYTES}:
        sys.exit("gridjobs: %s() returned %d bytes of JSON, and the limit is {MAX_RESULT_BYTES}" % (job["name"], size))
    return {{"value": value}}, 0

if __name__ == "__main__":
    sys.path[0] = os.getcwd()
    result, code = main()
    if os.environ.get("GRID_RANK", "0") == "0":
        with open(os.environ["GRID_RESULT"], "w") as file:
            json.dump(result, file)
    sys.exit(code)
"""


def _definition(function: Callable[..., Any]) -> tuple[str, int]:
    """Return a function's source without its decorators, and the line at which that starts."""
    try:
        lines, first = inspect.getsourcelines(function)
    except (OSError, TypeError):
        raise InvalidSpec(f"The source of {function!r} cannot be read; define it with `def` in a file") from None
    # Dedenting would change the text of multi-line strings, so an indented definition gets a block to stand in.
    indented = lines[0][:1].isspace()
    try:
        node = ast.parse(("if 1:\n" if indented else "") + "".join(lines)).body[0]
    except SyntaxError:
        node = ast.Pass()
    node = node.body[0] if isinstance(node, ast.If) else node
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) or node.name != function.__name__:
        raise InvalidSpec("Only a function that is defined with `def` can run as a job")
    skipped = node.lineno - 1 - indented
    return ("if 1:\n" if indented else "") + "".join(lines[skipped:]), max(first + skipped - indented, 1)


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _imports(function: Callable[..., Any], source: str) -> list[str]:
    """Return the imports that the function relies on. Anything else from outside it would be missing on the node."""
    outside = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    values = {name: cell.cell_contents for name, cell in outside.items()}
    defined = next(n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef))
    defaults = [default for default in (*defined.args.defaults, *defined.args.kw_defaults) if default]
    names = {node.id for default in defaults for node in ast.walk(default) if isinstance(node, ast.Name)}
    names |= set(_global_names(function.__code__))
    values |= {name: function.__globals__[name] for name in names if name in function.__globals__}
    imports = []
    for name, value in sorted(values.items()):
        if isinstance(value, ModuleType):
            imports.append(f"import {value.__name__} as {name}")
        elif name not in (function.__name__, "__name__") and value is not getattr(builtins, name, ...):
            raise InvalidSpec(
                f"{function.__name__}() uses {name!r} from outside itself, but only its own source goes to the node; "
                "import or define that inside the function, or pass it as an argument"
            )
    return imports


def check_function(function: Callable[..., Any]) -> None:
    """Refuse a function that cannot be sent, so that an engine can say so when it is decorated."""
    _definition(inspect.unwrap(function))


def function_spec(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    items: Sequence[Any] | None = None,
    python: str | Sequence[str] | None = None,
    fields: Mapping[str, Any] | None = None,
) -> JobSpec:
    """Return the job that calls `function`, or with `items` an array that passes each as its first argument.

    `python` is the interpreter on the node or in the image, and `fields` are the other fields of the spec.
    """
    function = inspect.unwrap(function)
    source, line = _definition(function)
    call = _call(function.__name__, inspect.signature(function), args, kwargs, items)
    code = {"source": source, "line": line, "imports": _imports(function, source)}
    return _spec(function.__name__, function.__code__.co_filename, code | call, python, fields)


def module_spec(
    source: str,
    file: str,
    name: str,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    items: Sequence[Any] | None = None,
    python: str | None = None,
    fields: Mapping[str, Any] | None = None,
) -> JobSpec:
    """Like `function_spec`, for a function in a file's text. The whole file travels, and none of it runs here."""
    call = _call(name, _signature_in(source, file, name), args, kwargs, items)
    return _spec(name, file, {"source": source, "line": 1, "imports": [], **call}, python, fields)


def _signature_in(source: str, file: str, name: str) -> inspect.Signature:
    try:
        body = ast.parse(source, file).body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise InvalidSpec(f"{file} is not valid Python: {error}") from None
    defined = {node.name: node for node in body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    if name not in defined:
        hint = f"; {suggest(name, defined)}" if defined else ""
        raise InvalidSpec(f"{file} defines no function {name!r} at its top level{hint}")
    if defined[name].decorator_list:
        # A decorator may change what the function takes.
        return inspect.signature(lambda *args, **kwargs: None)
    given, kinds = defined[name].args, inspect.Parameter
    positional = [
        *((arg, kinds.POSITIONAL_ONLY) for arg in given.posonlyargs),
        *((arg, kinds.POSITIONAL_OR_KEYWORD) for arg in given.args),
    ]
    defaults = [*[None] * (len(positional) - len(given.defaults)), *given.defaults]
    parts = [
        *((arg, kind, default) for (arg, kind), default in zip(positional, defaults, strict=True)),
        (given.vararg, kinds.VAR_POSITIONAL, None),
        *((arg, kinds.KEYWORD_ONLY, default) for arg, default in zip(given.kwonlyargs, given.kw_defaults, strict=True)),
        (given.kwarg, kinds.VAR_KEYWORD, None),
    ]
    return inspect.Signature([kinds(arg.arg, kind, default=has or kinds.empty) for arg, kind, has in parts if arg])


def _call(
    name: str,
    signature: inspect.Signature,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    items: Sequence[Any] | None,
) -> dict[str, Any]:
    call = {"args": list(args), "kwargs": dict(kwargs or {}), "items": None if items is None else list(items)}
    try:
        signature.bind(*([] if items is None else [None]), *args, **(kwargs or {}))
        size = len(json.dumps(call, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InvalidSpec(f"The arguments of {name}() must fit it and be plain JSON: {error}") from None
    if size > MAX_ARGUMENT_BYTES:
        raise InvalidSpec(f"The arguments are {size:,} bytes of JSON, and the limit is {MAX_ARGUMENT_BYTES:,}")
    return call


def _spec(
    name: str, file: str, job: dict[str, Any], python: str | Sequence[str] | None, fields: Mapping[str, Any] | None
) -> JobSpec:
    fields = {field: value for field, value in (fields or {}).items() if value is not None}
    for field in fields.keys() & {*PROGRAM_FIELDS, "args", "array"}:
        raise InvalidSpec(f"{field} cannot be set for a function, which is the job's program")
    job = {"name": name, "file": file.rpartition("/")[2], **job}
    words = [python] if isinstance(python, str) else list(python or ["python3"])
    interpreter = " ".join([quote_path(words[0]), *map(shlex.quote, words[1:])])
    script = f'{_HEAD}{_quoted_program(job)}{_MIDDLE}{interpreter} -u "$GRID_TMP/function.py"\n'
    return JobSpec(**{"name": name, **fields}, script=script, array=None if job["items"] is None else len(job["items"]))


def _quoted_program(job: Mapping[str, Any]) -> str:
    return shlex.quote(f"JOB = {json.dumps(job)!r}\n{_BOOTSTRAP}")


def call_in(spec: JobSpec) -> dict[str, Any] | None:
    """Return the function and the arguments that a spec carries, or None if its program is something else."""
    if not (spec.script and spec.script.startswith(f"{_HEAD}'JOB = ")):
        return None
    line = spec.script[len(f"{_HEAD}'JOB = ") :].partition("\n")[0].replace("'\"'\"'", "'")
    try:
        call: dict[str, Any] = json.loads(ast.literal_eval(line))
    except (SyntaxError, TypeError, ValueError):
        return None
    return call


def steady(spec: JobSpec) -> JobSpec:
    """Return what identifies a job: for a function's, the spec without its place in its file and lines of comment."""
    if (call := call_in(spec)) is None or spec.script is None:
        return spec
    call |= {"line": 1, "source": _without_comments(call["source"])}
    rest = spec.script.rpartition(_MIDDLE)[2]
    return spec.model_copy(update={"script": f"{_HEAD}{_quoted_program(call)}{_MIDDLE}{rest}"})


def _without_comments(source: str) -> str:
    lines = io.StringIO(source).readlines()
    ends = [token for token in tokenize.generate_tokens(iter(lines).__next__) if token.type == tokenize.NL]
    idle = {token.start[0] for token in ends if token.line.strip()[:1] in ("", "#") and token.line.count("\n") <= 1}
    return "".join(line for number, line in enumerate(lines, 1) if number not in idle)


def traceback_in(result: Any) -> str | None:
    """Return the traceback that a function's job left as its result."""
    wrapped = isinstance(result, dict) and result.keys() == {"traceback"} and isinstance(result["traceback"], str)
    return result["traceback"] if wrapped else None


def value_of(outcome: Outcome) -> Any:
    """Return what the function of a succeeded job returned: a list for `items`, with None for allowed failures."""

    def unwrap(result: Any, index: int | None = None) -> Any:
        if isinstance(result, list):
            return [unwrap(item, position) for position, item in enumerate(result)]
        if isinstance(result, dict) and "value" in result:
            return result["value"]
        if result is not None or index in outcome.failed_indices:
            return None
        raise JobFailed(
            f"Job {outcome.handle.id} succeeded, but the function's value did not come back: "
            f"{outcome.reason or 'it left by sys.exit, or the connection cannot read output'}",
            outcome,
        )

    return unwrap(outcome.result)
