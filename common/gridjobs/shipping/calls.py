"""The call that a function's spec carries in its script, and what of it identifies the job."""

from __future__ import annotations

import io
import json
import shlex
import tokenize
from collections.abc import Mapping
from typing import Any

from gridjobs.launch.script import quote_path
from gridjobs.model import JobSpec
from gridjobs.shipping import first_release
from gridjobs.shipping.on_node import call as on_node, text_of

_HEAD = "#!/bin/sh\n#gridjobs-call "


def interpreter_of(call: Mapping[str, Any] | None) -> str:
    """Return the shell words that start the node's own Python."""
    first, *rest = call["python"] if call else ["python3"]
    return " ".join([quote_path(first), *map(shlex.quote, rest)])


def script_of(call: Mapping[str, Any]) -> str:
    first, *rest = call["python"]
    modules = ["call", "slot"] if call.get("each") else ["call"]
    writes = (f'printf %s {shlex.quote(text_of(name))} >"$GRID_TMP/gridjobs_{name}.py" || exit\n' for name in modules)
    return (
        f"{_HEAD}{json.dumps(call)}\n{''.join(writes)}"
        f'python={quote_path(first)}; exec "${{GRID_PYTHON:-$python}}" {shlex.join([*rest, "-u"])} '
        '"$GRID_TMP/gridjobs_call.py"\n'
    )


def call_in(spec: JobSpec) -> dict[str, Any] | None:
    """Return the function and the arguments that a spec carries, or None if its program is something else."""
    if not (spec.script and spec.script.startswith(_HEAD)):
        return None
    call: dict[str, Any] = json.loads(spec.script[len(_HEAD) :].partition("\n")[0])
    return call


def value_files(spec: JobSpec) -> dict[str, str]:
    """Return those of the inputs that hold large arguments."""
    return {inside: outside for inside, outside in spec.inputs.items() if inside.startswith(f"{on_node.FOLDER}/")}


def steady(spec: JobSpec) -> JobSpec:
    """Return what identifies a job. A function's leaves out our own program, lines of comment, and places in files."""
    if (call := call_in(spec)) is None:
        return spec

    def bare(piece: dict[str, Any]) -> dict[str, Any]:
        return piece | {"line": 1, "source": _without_comments(piece["source"])} if "line" in piece else piece

    call = bare(call) | {"helpers": [bare(piece) | {"file": ""} for piece in call.get("helpers", ())], "modules": []}
    inputs = spec.inputs | dict.fromkeys(value_files(spec), "-")
    return spec.model_copy(update={"script": f"{_HEAD}{json.dumps(call, sort_keys=True)}\n", "inputs": inputs})


def as_first_released(spec: JobSpec) -> JobSpec | None:
    """Return a function's spec as the first release would have made it, if that could."""
    if (call := call_in(spec)) is None or call.keys() & {"helpers", "serializer", "whole_calls"}:
        return None
    rows = (spec.array.rows or {}).values() if spec.array else ()
    entries = [call["arguments"], *(json.loads(row[on_node.ITEM]) for row in rows)]
    if any(entry.keys() != {"value"} for entry in entries):
        return None
    arguments, *items = (entry["value"] for entry in entries)
    script = first_release.script_of(call, arguments, items if spec.array else None, interpreter_of(call))
    array = spec.array and type(spec.array)(spec.array.indices)
    return spec.model_copy(update={"script": script, "array": array})


def _without_comments(source: str) -> str:
    lines = io.StringIO(source).readlines()
    ends = [token for token in tokenize.generate_tokens(iter(lines).__next__) if token.type == tokenize.NL]
    idle = {token.start[0] for token in ends if token.line.strip()[:1] in ("", "#") and token.line.count("\n") <= 1}
    return "".join(line for number, line in enumerate(lines, 1) if number not in idle)
