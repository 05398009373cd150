"""A function's job as the first release wrote it. It is never run: a key finds that release's job by it."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from typing import Any

_HEAD = "#!/bin/sh\nprintf '%s' "
_MIDDLE = ' >"$GRID_TMP/function.py" || exit\nexec '


_BOOTSTRAP = """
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
        return {"traceback": "".join(lines)[-8000:]}, 1
    try:
        size = len(json.dumps({"value": value}, allow_nan=False))
    except (TypeError, ValueError) as error:
        sys.exit("gridjobs: %s() must return plain JSON: %s" % (job["name"], error))
    if size > 65536:
        sys.exit("gridjobs: %s() returned %d bytes of JSON, and the limit is 65536" % (job["name"], size))
    return {"value": value}, 0

if __name__ == "__main__":
    sys.path[0] = os.getcwd()
    result, code = main()
    if os.environ.get("GRID_RANK", "0") == "0":
        with open(os.environ["GRID_RESULT"], "w") as file:
            json.dump(result, file)
    sys.exit(code)
"""


def script_of(call: Mapping[str, Any], arguments: list[Any], items: list[Any] | None, interpreter: str) -> str:
    job = {name: call[name] for name in ("name", "file", "source", "line", "imports")}
    job |= {"args": arguments[0], "kwargs": arguments[1], "items": items}
    program = shlex.quote(f"JOB = {json.dumps(job)!r}\n{_BOOTSTRAP}")
    return f'{_HEAD}{program}{_MIDDLE}{interpreter} -u "$GRID_TMP/function.py"\n'
