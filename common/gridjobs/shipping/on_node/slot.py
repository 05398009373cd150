"""Lets one interpreter make many calls: it takes the place of a pack's slot, and speaks as that does.

The slot's shell has begun the first element. If the interpreter dies, the shell reports that, and starts another.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import Any, Callable


def _word(queue: int) -> bytes:
    word = b""
    while (byte := os.read(queue, 1)) not in (b" ", b""):
        word += byte
    return word


def _take(queue: int) -> tuple[str, str] | None:
    """Return the next index and item. Other slots read from the same pipe, so no byte more may be taken."""
    index, size, item = _word(queue), int(_word(queue) or 0) + 1, b""
    while len(item) < size and (piece := os.read(queue, size - len(item))):
        item += piece
    return (index.decode(), item.decode()) if index and len(item) == size else None


def _say(pipe: int, text: str) -> None:
    data = text.encode()
    while data:
        data = data[os.write(pipe, data) :]


def serve(result_of: Callable[[str], dict[str, Any]], item: str) -> None:
    sign, *index_names = os.environ.pop("GRID_PACK").split()
    folder, start, pipe = os.environ["GRID_TMP"], os.getcwd(), os.dup(1)
    lock = os.open(f"{folder}/.lock", os.O_RDWR)
    queue = os.open(f"{folder}/.queue", os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(queue, True)
    me = os.getpid()
    while True:
        result = result_of(item)
        for number, name in ((1, "stdout"), (2, "stderr")):
            with contextlib.suppress(Exception):
                if getattr(sys, name).closed:
                    setattr(sys, name, open(number, "w", buffering=1, closefd=False))  # noqa: SIM115
                getattr(sys, name).flush()
        # A child that the function has forked may come by here too.
        if os.getpid() != me or os.path.exists(f"{folder}/.late"):
            return
        body, code = json.dumps(result), int("traceback" in result)
        _say(pipe, f"\n{sign}r{len(body)}\n{body}\n{sign}e{code}\n")
        os.chdir(start)
        os.read(lock, 1)
        try:
            if (taken := _take(queue)) is None:
                return
            index, item = taken
            _say(pipe, f"\n{sign}b{index}\n")
        finally:
            os.write(lock, b"\n")
        for name in index_names:
            os.environ[name] = index
