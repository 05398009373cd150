"""The shell that finds what a job has written of the files that match a pattern. The job and its reader both run it.

Before the program starts, the job leaves a note for each pattern. It is empty if nothing matched then. Otherwise only
files that have changed since the note's time count, by the disk's own clock. Running jobs outlive releases, so the
place and the meaning of a note may not change.
"""

from __future__ import annotations

import posixpath
from shlex import quote

from gridjobs.backend import Submission
from gridjobs.model import digest
from gridjobs.model.patterns import WILDCARD

_NOTES = ".gridjobs/starts1"

# Of elements that race, the first to make the guard writes the note. Some disks count time in whole seconds.
NOTING = """\
grid_now=
grid_note() {
  grid_mark=$1; grid_guard=$1.$2; shift 2
  [ ! -d "$grid_guard" ] && mkdir -p "${grid_mark%/*}" || return 0
  if [ ! -e "$1" ] && [ ! -L "$1" ]; then mkdir "$grid_guard" && true >"$grid_mark"; return 0; fi
  [ -n "$grid_now" ] || { grid_now=$(mktemp "$grid_mark.XXXXXX") && echo old >"$grid_now" && sleep 1; }
  mkdir "$grid_guard" && cp -p "$grid_now" "$grid_mark"
} 2>/dev/null"""

# `grid_find TESTS PATH...` runs find on the matches. `grid_sum_up NOTE PATH...` prints SIZE:COUNT of the job's own.
FINDING = """\
grid_find() (
  set -f; grid_tests=$1; shift
  for grid_path do
    case $grid_path/ in */./* | */../* | */.gridjobs/* | */.gridjobs-* | */.grid.*) continue ;; esac
    if [ -e "$grid_path" ] || [ -L "$grid_path" ]; then printf '%s\\0' "$grid_path"; fi
  done | xargs -0 /bin/sh -fc '[ $# = 0 ] || exec find "$@" ! -type d $0' "$grid_tests"
)
grid_sum_up() {
  grid_new=; [ ! -s "$1" ] || grid_new="-cnewer $1"
  find "$1" $grid_new >/dev/null && shift || return
  grid_find "$grid_new -exec ls -lnqd {} +" "$@" | awk '/^-/ {s += $5} END {printf "%.0f:%d", s, NR}'
}"""


def notes_of(family: str) -> str:
    return f"{_NOTES}/{family}"


def note_of(family: str, pattern: str) -> str:
    return f"./{notes_of(family)}/{digest(posixpath.normpath(pattern), 12)}"


def glob_of(pattern: str) -> str:
    """Return the word that a shell expands to the matches."""
    pieces = WILDCARD.split(f"./{posixpath.normpath(pattern)}")
    return "".join(piece if place % 2 or not piece else quote(piece) for place, piece in enumerate(pieces))


def note_line(job: Submission, pattern: str) -> str:
    """A later attempt keeps the note of the first if it builds on its files, and any job that of its own first run."""
    note = note_of(job.family, pattern)
    # A user's key may be used again, once the cluster has forgotten its job.
    use = f"{job.looked_at.timestamp():.0f}" if job.looked_at and not job.since else ""
    line = f"grid_note {note} {job.attempt}-{use} {glob_of(pattern)}"
    builds_on = job.warn_after is not None or (job.spec.array is not None and pattern not in job.owners)
    return f"[ -e {note} ] || {line}" if builds_on and job.attempt > 1 else line
