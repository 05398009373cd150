"""A pack's log, which holds its elements' output and tells how each has fared.

    [gridjobs result 2 TOKEN/] start
    [gridjobs result 2 TOKEN/17] begin TIME
    [17] a line of output
    [17]+a piece of a long line|
    [gridjobs result 2 TOKEN/17] part A PIECE OF THE RESULT|
    [gridjobs result 2 TOKEN/17] end BYTES CODE TIME
    [gridjobs result 2 TOKEN/] done BEGUN RESULTS 17:CODE .

BYTES is the result's size, or `-`. CODE is an exit code, minus a signal's number, or `late`.
The last line is for clusters that keep only the end of a log. It says `short` if the job's time was running out.
Running jobs outlive releases, so lines may be added but none may change.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gridjobs.launch.result import MARK

_OUTPUT = re.compile(r"\[(\d*)\](?:\+(.*)\|| (.*)|)", re.ASCII | re.DOTALL)
_END = re.compile(rb"(\d{1,15}|-) (-?\d{1,3}|late)(?: (\d{1,11}(?:[.,]\d+)?)?)?")
_SUMMARY = re.compile(rb"(\d{1,9}) (\d{1,9})((?: \d{1,15}:(?:-?\d{1,3}|late))*) \.")
# As Slurm adds it at the job's end.
_MEMORY_KILLS = re.compile(rb"^(?!\[\d*\][ +])[^\n]*?Detected (\d{1,9}) oom.kill event", re.MULTILINE)
_TIME = re.compile(rb"\d{1,11}(?:[.,]\d+)?")
# No line of ours is as long.
_LONGEST_EVENT = 256 * 1024


def event_prefix(token: str) -> str:
    return f"{MARK} 2 {token}/"


class End(NamedTuple):
    """`size` is that of the result, if there is one, and `body` is None unless just so much has arrived."""

    code: str
    time: float | None = None
    size: int | None = None
    body: bytes | None = None


class Summary(NamedTuple):
    """The first `begun` elements have ended, all but the `failed` with success."""

    is_short_of_time: bool
    begun: int
    results: int
    failed: dict[int, str]


def _seconds(text: bytes | None) -> float | None:
    return float(text.replace(b",", b".")) if text and _TIME.fullmatch(text) else None


@dataclass
class PackLog:
    """What has been read of one pack's log."""

    token: str
    begun: dict[int, float | None] = field(default_factory=dict)
    ended: dict[int, End] = field(default_factory=dict)
    summary: Summary | None = None
    starts: int = 0
    memory_kills: int = 0
    _results: dict[int, list[bytes]] = field(default_factory=dict)
    _open_line: bytes = b""

    def feed(self, data: bytes) -> None:
        """Read on. The data may be cut anywhere."""
        text, _, rest = (self._open_line + data).rpartition(b"\n")
        self._open_line = rest[-_LONGEST_EVENT:]
        self.memory_kills += sum(map(int, _MEMORY_KILLS.findall(text))) if b"oom" in text else 0
        # What an element has printed is never taken for ours, whatever it is.
        pattern = rb"^(?!\[\d*\][ +])[^\n]*?%s(\d{0,15})\] (\w+) ?([^\n]*?)\r?$"
        for index, kind, facts in re.findall(pattern % re.escape(event_prefix(self.token).encode()), text, re.M):
            if index:
                self._of_element(int(index), kind, facts)
            else:
                self._of_pack(kind, facts)

    def _of_element(self, index: int, kind: bytes, facts: bytes) -> None:
        if kind == b"begin":
            self.begun[index] = _seconds(facts)
        elif kind == b"part":
            self._results.setdefault(index, []).append(facts[:-1])
        elif kind == b"end" and index in self.begun and (found := _END.fullmatch(facts)):
            size, body = int(found[1]) if found[1].isdigit() else None, b"".join(self._results.pop(index, ()))
            self.ended[index] = End(found[2].decode(), _seconds(found[3]), size, body if len(body) == size else None)

    def _of_pack(self, kind: bytes, facts: bytes) -> None:
        if kind == b"start":
            # The cluster, or a person, has run the job again.
            self.begun, self.ended, self._results, self.summary = {}, {}, {}, None
            self.starts += 1
        elif kind in (b"done", b"short") and (found := _SUMMARY.fullmatch(facts)):
            pairs = (pair.partition(":") for pair in found[3].decode().split())
            failed = {int(index): code for index, _, code in pairs}
            self.summary = Summary(kind == b"short", int(found[1]), int(found[2]), failed)


def by_element(lines: Iterable[str], pieces: dict[int, str], longest: int) -> Iterator[tuple[int | None, str]]:
    """Yield each line of output with its element, or with None if it is the job's own.

    `pieces` holds the unfinished lines between calls. One that grows beyond `longest` is passed on as it is.
    """
    for line in lines:
        if not (found := _OUTPUT.fullmatch(line)):
            yield from [(None, line)] if line else ()
            continue
        index, text = int(found[1] or -1), found[2] or found[3] or ""
        text = pieces.pop(index, "") + text
        if found[2] is not None and len(text) < longest:
            pieces[index] = text
        else:
            yield (index if found[1] else None), text
