"""The empty files that a job leaves as it starts and ends, all in one folder.

They only say when a status call is worth making: the verdict is always the scheduler's. Jobs prune the folder, so a
waiter only ever reads it. Running jobs outlive releases, so the names may not change.
"""

from __future__ import annotations

import posixpath
import re
from typing import NamedTuple

from gridjobs.launch.script import quote_path

FOLDER = "marks1"
KEPT_MINUTES = 5
_NAME = re.compile(r"([^_]+)_(\d*)\.\d+\.(start|end)", re.ASCII)

# The watchdog waits on a pipe that only the script holds open, so it leaves the mark even after a SIGKILL.
_ON_START = """\
grid_pipe="${TMPDIR:-/tmp}/grid.${grid_mark##*/}.$$"
{ [ -d "$grid_marks" ] || mkdir -p "$grid_marks"; true >"$grid_mark.start"; } 2>/dev/null
if mkfifo -m 600 "$grid_pipe" 2>/dev/null; then
  grid_watch='trap "" HUP INT QUIT TERM USR1 USR2; read line; true >"$0.end"'
  ($(command -v setsid) /bin/sh -c "$grid_watch" "$grid_mark" <"$grid_pipe" &) >/dev/null 2>&1
  exec 9>"$grid_pipe"; rm -f "$grid_pipe"
fi
(cd "$grid_marks" && [ -z "$(find .pruned -mmin -1)" ] && touch .pruned &&
  find . -name '*_*.*' -type f -mmin +$grid_kept -delete &) >/dev/null 2>&1 9>&-"""
BEFORE_PROGRAM = "exec 9>&-"
ON_EXIT = ('{ true >"$grid_mark.end"; } 2>/dev/null',)


class Mark(NamedTuple):
    job_id: str
    task: int | None
    is_end: bool


def folder_under(base: str) -> str:
    return posixpath.join(base, ".gridjobs", FOLDER)


def on_start(folder: str, job_id: str, index: str, run: str) -> list[str]:
    mark = f'grid_mark="$grid_marks/{job_id}"_"{index}.{run}"'
    return [f"grid_marks={quote_path(folder)}; grid_kept={KEPT_MINUTES}", mark, _ON_START]


def parse(name: str) -> Mark | None:
    match = _NAME.fullmatch(name)
    return Mark(match[1], int(match[2]) if match[2] else None, match[3] == "end") if match else None
