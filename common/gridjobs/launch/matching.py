"""The shell that finds what a job has written of the files that match a pattern. The job and its reader both run it.

Before the program starts, the job leaves a note for each pattern. It is empty if nothing matched then. Otherwise it
lists those files, and only ones that have changed since the note's time count, by the disk's own clock. The list shows
which of these have only got another mode or owner. Running jobs outlive releases, so the place and the meaning of a
note may not change.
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
grid_note_start() {
  grid_start_note=$1; grid_guard=$1.$2; shift 2
  [ ! -d "$grid_guard" ] && mkdir -p "${grid_start_note%/*}" || return 0
  if [ ! -e "$1" ] && [ ! -L "$1" ]; then mkdir "$grid_guard" && true >"$grid_start_note"; return 0; fi
  [ -n "$grid_now" ] || { grid_now=$(mktemp "$grid_start_note.XXXXXX") && sleep 1; }
  grid_listed=$(mktemp "$grid_start_note.XXXXXX") && { echo old; grid_list '' "$@"; } >"$grid_listed"
  touch -r "$grid_now" "$grid_listed" && mkdir "$grid_guard" && mv "$grid_listed" "$grid_start_note"
  rm -f "$grid_listed"
} 2>/dev/null"""

# `grid_find TESTS PATH...` runs find on the matches, and `grid_list` ls, with GNU's or BSD's option for the whole time.
# `grid_sum_up NOTE PATH...` prints SIZE:COUNT of those that have changed.
FINDING = """\
grid_find() (
  set -f; grid_tests=$1; shift
  for grid_path do
    case $grid_path/ in */./* | */../* | */.gridjobs/* | */.gridjobs-* | */.grid.*) continue ;; esac
    if [ -e "$grid_path" ] || [ -L "$grid_path" ]; then printf '%s\\0' "$grid_path"; fi
  done | xargs -0 /bin/sh -fc '[ $# = 0 ] || exec find "$@" ! -type d $0' "$grid_tests"
)
grid_list() (
  export LC_ALL=C TZ=UTC0; unset QUOTING_STYLE; grid_only=$1; shift
  grid_time=--full-time; ls -d $grid_time / >/dev/null 2>&1 || grid_time=-T
  grid_find "$grid_only -exec ls -lnidq $grid_time {} +" "$@"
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
    line = f"grid_note_start {note} {job.attempt}-{use} {glob_of(pattern)}"
    builds_on = job.warn_after is not None or (job.spec.array is not None and pattern not in job.owners)
    return f"[ -e {note} ] || {line}" if builds_on and job.attempt > 1 else line
