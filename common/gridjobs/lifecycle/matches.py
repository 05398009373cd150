"""Asks a cluster which files match an output's pattern, and which of them are the job's."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Collection
from dataclasses import dataclass

from gridjobs.launch import matching
from gridjobs.launch.closing import Stamp
from gridjobs.model import patterns
from gridjobs.model.errors import Rejected
from gridjobs.transport.hosts import Host
from gridjobs.transport.hosts.base import Entry

_SECONDS = 600
_NO_NOTE = 3
_OLD = "k"
_LISTED = re.compile(rb"^ *(\d+)(?: +\S+){4} +(.*?) (\./.*)$", re.MULTILINE)
_UNPRINTABLE = re.compile(rb"[^ -~]")
_PRIVATE = "! -perm -040 ! -perm -004"
# The first test that fits a file gives it its mark.
_TESTS = {
    "l": "-type l",
    "o": "! -type f",
    "X": f"-perm -100 {_PRIVATE}",
    "x": "-perm -100",
    "F": _PRIVATE,
    "f": "",
}


@dataclass(frozen=True)
class Matches:
    """`own` are the job's files, and `old` the paths of the others, from the folder where the pattern begins.

    `size` and `count` are of all that have changed in any way, as the closing line has them.
    """

    size: int
    count: int
    own: list[Entry]
    old: list[str]

    def fit(self, stamp: Stamp, *, exactly: bool) -> bool:
        """Say whether they are all there. `exactly`: and no others have come since the job ended."""
        extra = self.count - (stamp.files or 0)
        return self.size >= stamp.size and (extra == 0 if exactly else extra >= 0)


def _script(pattern: str, note: str) -> str:
    def marks(tests: dict[str, str]) -> str:
        return " -o ".join(f"{test} -exec printf {mark}%s\\\\0 {{}} +" for mark, test in tests.items())

    return f"""\
cd "$1" && [ -e {note} ] || exit {_NO_NOTE}
{matching.FINDING}
set -- {matching.glob_of(pattern)}
grid_sum_up {note} "$@" && printf '\\0' || exit
grid_old=; [ -z "$grid_new" ] || grid_old="{marks({_OLD: "! $grid_new"})} -o"
grid_find "( $grid_old {marks(_TESTS)} )" "$@" || exit
[ -z "$grid_new" ] || grid_list "$grid_new ! -newer {note}" "$@"
printf '\\0'; cat {note}"""


def _files_listed(listing: bytes) -> set[tuple[bytes, ...]]:
    """Return the inode, the size with the time, and the path of each."""
    return {(inode, b" ".join(facts.split()), path) for inode, facts, path in _LISTED.findall(listing)}


async def look(host: Host, folder: str, pattern: str, family: str) -> Matches | None:
    """Return None if the job's note of its start is not there."""
    script, where = _script(pattern, matching.note_of(family, pattern)), posixpath.join(folder, pattern)
    done = await host.run(["/bin/sh", "-c", script, "sh", await host.absolute(folder)], timeout=_SECONDS)
    if done.code == _NO_NOTE:
        return None
    if done.code:
        raise host.refusal("list", where, done.err.strip()[-500:])
    *head, now, before = done.stdout.split(b"\0")
    total, *changed = map(os.fsdecode, head)
    unwritten = {path for _, _, path in _files_listed(now) & _files_listed(before)}
    rows = [_OLD + row[1:] if _UNPRINTABLE.sub(b"?", os.fsencode(row[1:])) in unwritten else row for row in changed]
    start = len(posixpath.join(".", patterns.split(pattern)[0], ""))
    own = [
        Entry(path, "link" if mark == "l" else "other" if mark == "o" else "file", mark in "xX", mark.isupper())
        for mark, path in ((row[0], row[1 + start :]) for row in rows)
        if mark != _OLD
    ]
    count = sum(row[0] != _OLD for row in changed)
    return Matches(int(total.partition(":")[0]), count, own, [row[1 + start :] for row in rows if row[0] == _OLD])


def is_among(path: str, inputs: Collection[str]) -> bool:
    """Say whether a path is an input, or in one."""
    return bool(path) and (path in inputs or is_among(posixpath.dirname(path), inputs))


def nothing_found(host: Host, where: str, found: Matches | None) -> Rejected:
    if found is None:
        reason = "the job has left no note of its start, so its files cannot be told from older ones"
    elif found.old or found.own:
        reason = f"the job has written none of the files that match: {len(found.old) + len(found.own):,}"
    else:
        reason = "no file matches it"
    return host.refusal("find", where, reason)
