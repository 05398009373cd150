"""Stitches a task's output together from the tail that the server keeps, which comes with no offset."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from gridjobs.backend import Chunk
from gridjobs.backends.tes.api import Task
from gridjobs.backends.tes.status import executor_logs
from gridjobs.launch.result import MARK, MAX_RESULT_BYTES
from gridjobs.model.errors import InvalidSpec

GAP = "[gridjobs: some output is missing here, as the server keeps only the last of it]\n"
_CURSOR_VERSION = 1
# Funnel keeps this many bytes. A character that it cuts in two comes back as a few more.
_FUNNEL_TAIL = range(10_000, 10_010)
_ANCHOR = 512
_LEAST_OVERLAP = 32
_CLOSING = re.compile(re.escape(MARK) + r" 2 \S+ end\] code=\d+(?: late)?(?: result=(\d+))?")


class Seen(NamedTuple):
    """What the last read of a stream showed: its length, its checksum and how it ended."""

    length: int
    checksum: int
    anchor: str

    @classmethod
    def of(cls, text: str) -> Seen:
        return cls(len(text), zlib.crc32(text.encode(errors="replace")), text[-_ANCHOR:])


def _resume_at(text: str, seen: Seen) -> int | None:
    """Return where the new part of `text` begins, or None if it shares nothing with what was seen."""
    if Seen.of(text[: seen.length]) == seen:
        return seen.length
    # The tail has moved on, so what ended the last one now lies nearer to the start.
    if (found := text.rfind(seen.anchor, 0, seen.length)) >= 0:
        return found + len(seen.anchor)
    sizes = range(len(seen.anchor) - 1, _LEAST_OVERLAP - 1, -1)
    return next((size for size in sizes if text.startswith(seen.anchor[-size:])), None)


def _without_piece(text: str) -> str:
    """Drop the first line if it is what the tail has kept of a result or, where streams are merged, a closing line."""
    first, _, rest = text.partition("\n")
    closing = _CLOSING.match(rest)
    is_result = closing and 0 < int(closing[1] or 0) <= MAX_RESULT_BYTES
    is_closing = rest.startswith(MARK) and rest.endswith(f"{first}\n") and first.endswith(".")
    return rest if (is_result or is_closing) and MARK not in first else text


def stitch(kept: str, seen: Seen | None, *, ended: bool) -> tuple[str, Seen | None]:
    """Return what is new in a stream, in whole lines, and what to remember of it."""
    full = len(kept.encode(errors="replace")) in _FUNNEL_TAIL
    text = kept.lstrip("\ufffd") if full else kept
    text = _without_piece(text if ended else text[: text.rfind("\n") + 1])
    # A line that fills the tail may be a result, which only the next line shows.
    if not text or (full and not ended and text.count("\n") == 1 and MARK not in text):
        return "", seen
    start = _resume_at(text, seen) if seen else None if full else 0
    new = GAP + text if start is None else text[start:]
    return new + "\n" * (new[-1:] not in "\n"), Seen.of(text)


def _streams(task: Task) -> Iterator[tuple[str, str, bool]]:
    """Yield each stream's name and text, and whether a later executor has begun."""
    logs = executor_logs(task)
    for number, log in enumerate(logs):
        for name, text in (("stdout", log.get("stdout") or ""), ("stderr", _without_piece(log.get("stderr") or ""))):
            yield f"{len(task['logs'])}.{number}.{name}", text, number + 1 < len(logs)


def _has_lost_its_end(task: Task) -> bool:
    logs = executor_logs(task)
    return any(_CLOSING.search(log.get("stderr") or "") and MARK not in (log.get("stdout") or "") for log in logs)


def kept_output(task: Task) -> bytes | None:
    """Return all that the server keeps of a task's output, or None if it shows no such fields."""
    logs = executor_logs(task)
    texts = [str(log[name]) for log in logs for name in ("stdout", "stderr") if log.get(name) is not None]
    return "\n".join(texts).encode(errors="replace") if texts else None


def read_output(task: Task, cursor: str | None, *, ended: bool) -> Chunk:
    version, known = json.loads(cursor or f"[{_CURSOR_VERSION}, {{}}]")
    if version != _CURSOR_VERSION:
        raise InvalidSpec("This place in the output was saved by a newer gridjobs")
    parts = []
    for name, text, over in _streams(task):
        new, seen = stitch(text, Seen(*known[name]) if name in known else None, ended=ended or over)
        parts.append(new)
        if seen:
            known[name] = seen
    if ended and _has_lost_its_end(task):
        parts.append(GAP)
    return Chunk("".join(parts).encode(errors="replace"), json.dumps([version, known]))
