"""`$GRID_RESULT` as it comes home in marked lines, which need no shared disk.

Running jobs outlive releases, so the marks may not change. Those of version 1, from jobs without a seal, are read
here; `closing` has those of version 2.
"""

from __future__ import annotations

import json
import re
from typing import Any

MAX_RESULT_BYTES = 64 * 1024
# Enough for the largest result and for what the cluster prints after it.
TAIL_BYTES = MAX_RESULT_BYTES + 48 * 1024
_DEEPEST = 100
MARK = "[gridjobs result"
_ANY_MARK = re.compile(re.escape(MARK) + r" (?:1|2 \S+)(?: end)?\] ")
_BODY = f"{MARK} 1] "
_END = f"{MARK} 1 end] "


def without_result(line: str) -> str | None:
    """Return a line of output as the job wrote it, or None if it is all ours."""
    found = _ANY_MARK.search(line)
    return line[: found.start()] or None if found else line


def _check_depth(value: Any, levels: int) -> None:
    if isinstance(value, dict | list):
        if not levels:
            raise ValueError(f"it is nested more than {_DEEPEST} deep")
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, levels - 1)


def decode_result(size: int, body: bytes | None) -> Any:
    """Return the value of a result of `size` bytes, of which `body` arrived. Raise ValueError if it cannot be used."""
    if size > MAX_RESULT_BYTES:
        raise ValueError(
            f"$GRID_RESULT holds {size:,} bytes, and the limit is {MAX_RESULT_BYTES:,}; "
            "write large data to a file and return its path"
        )
    if body is None:
        raise ValueError(f"$GRID_RESULT holds {size:,} bytes, which is more of the output than this cluster keeps")
    try:
        result = json.loads(body.decode("utf-8-sig"))
        # What Python reads but JSON cannot hold: NaN, a number beyond a float, half a surrogate pair.
        json.dumps(result, allow_nan=False, ensure_ascii=False).encode()
        _check_depth(result, _DEEPEST)
        return result
    except (ValueError, RecursionError) as error:
        raise ValueError(f"$GRID_RESULT does not hold valid JSON: {error}") from None


def read_result(tail: bytes) -> Any:
    """Return the result in the end of an unsealed job's output, or None. Raise ValueError if it cannot be used."""
    ends = list(re.finditer(re.escape(_END.encode()) + rb"(\d+)", tail))
    if not ends:
        return None
    bodies = re.findall(re.escape(_BODY.encode()) + rb"([^\n]*)", tail[: ends[-1].start()])
    return decode_result(int(ends[-1][1]), bodies[-1] if bodies else None)
