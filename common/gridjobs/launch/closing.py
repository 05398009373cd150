"""The seal's rules for a job's end: the closing line, and the result before it, say whose they are.

    [gridjobs result 2 TOKEN.ELEMENT.RANK] {"the": "result"}
    [gridjobs result 2 TOKEN.ELEMENT.RANK end] code=0 result=17 oabcdefgh=f:SIZE:CKSUM log=80,80 .

Running jobs outlive releases, so facts may be added to the line but none may change.
"""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from shlex import quote
from typing import Any

from gridjobs.backend import Submission
from gridjobs.launch import matching
from gridjobs.launch.result import MARK, MAX_RESULT_BYTES, decode_result
from gridjobs.model import digest
from gridjobs.model.patterns import is_pattern

# Reading a larger output once more would take a noticeable part of the job's time.
MAX_CHECKSUM_BYTES = 256 * 2**20
# So that the line fits into what is read of a log's end. Further outputs are copied unchecked.
MAX_STAMPS = 500
# Of an array, only the elements that end last count a folder, as the cost would grow with the square of their number.
_LAST_ELEMENTS = 32
_PREFIX = f"{MARK} 2 "
_LINE = re.compile(re.escape(_PREFIX.encode()) + rb"(\w*)\.(\d*)\.(\d{0,9}) end\] ([ -~]*?) \.\r?$", re.MULTILINE)
_STAMP = re.compile(r"([fdg]):(\d+):(\d*)(:old)?")


@dataclass(frozen=True)
class Stamp:
    """A declared output as the job left it. `files` is set for a folder, and `checksum` is that of `cksum`.

    `grows`: it is the job's own log, to which more may be added. `old`: the job has not touched it.
    `kept`: how many of a folder's files it has not touched.
    """

    size: int
    files: int | None = None
    checksum: int | None = None
    grows: bool = False
    old: bool = False
    kept: int = 0


@dataclass(frozen=True)
class Closing:
    facts: Mapping[str, str]
    body: bytes | None = None

    @property
    def code(self) -> int | None:
        return self._number("code")

    @property
    def was_cut(self) -> bool:
        """The script arrived in part, and none of the user's text began."""
        return "cut" in self.facts

    @property
    def ran_out_of_time(self) -> bool:
        return "late" in self.facts

    @property
    def log_sizes(self) -> tuple[int, ...]:
        """The bytes in the job's files of standard output and error, where the line does not travel in those."""
        return tuple(map(int, re.findall(r"\d+", self.facts.get("log", ""))))

    @property
    def mishap(self) -> str:
        """What happened to the job's files that may have cost it data."""
        if "gone" in self.facts:
            return "its folder was deleted while it ran"
        if "full" in self.facts:
            return "its disk was full when it ended, so its output and files may be cut short"
        if self._number("result") == 0:
            return "$GRID_RESULT is empty; was the disk for temporary files full?"
        return ""

    def _number(self, name: str) -> int | None:
        text = self.facts.get(name, "")
        return int(text) if text.isdecimal() else None

    @property
    def misses_its_result(self) -> bool:
        """The job has printed a result before this line, and that has not come."""
        return self.body is None and 0 < (self._number("result") or 0) <= MAX_RESULT_BYTES

    def result(self) -> Any:
        """Return what the job wrote to `$GRID_RESULT`, or None. Raise ValueError if it cannot be used."""
        size = self._number("result")
        return decode_result(size, self.body) if size else None

    def lacks(self, output: str) -> bool:
        return self.facts.get(_fact_of(output)) == "none"

    def stamp(self, output: str) -> Stamp | None:
        if not (found := _STAMP.fullmatch(self.facts.get(_fact_of(output), ""))):
            return None
        kind, size, more, old = found[1], int(found[2]), int(found[3]) if found[3] else None, bool(found[4])
        if kind == "d":
            return Stamp(size, files=more, old=old, kept=self._number(f"k{_fact_of(output)}") or 0)
        return Stamp(size, None, more, kind == "g", old)

    def matched(self, pattern: str) -> Stamp | None:
        """Return the size and the number of the matching files that the job has written."""
        found = re.fullmatch(r"(\d+):(\d+)", self.facts.get(f"m{_fact_of(pattern)}", ""))
        return Stamp(int(found[1]), files=int(found[2])) if found else None


def read_closing(text: bytes, token: str, element: int | None) -> Closing | None:
    """Return the last closing line of this job and element. An empty `token`, of an attached job, fits any."""
    index = b"" if element is None else b"%d" % element
    by_rank: dict[int, tuple[re.Match[bytes], dict[str, str]]] = {}
    for line in _LINE.finditer(text):
        facts = dict(fact.partition("=")[::2] for fact in line[4].decode().split())
        if not token or (line[1] == token.encode() and (line[2] == index or "cut" in facts)):
            by_rank[int(line[3] or 0)] = line, facts
    # Where each rank runs the script, the first has the result, and any may have the failure.
    failed = (pair for _, pair in sorted(by_rank.items()) if pair[1].get("code") != "0")
    if (chosen := next(failed, by_rank.get(0))) is None:
        return None
    line, facts = chosen
    mark = re.escape(b"%s%s.%s.%s] " % (_PREFIX.encode(), line[1], line[2], line[3]))
    bodies = re.findall(mark + rb"([^\n]*)", text[: line.start()])
    return Closing(facts, bodies[-1] if bodies else None)


def cut_line(token: str) -> str:
    return f"{_PREFIX}{token}.. end] cut ."


def opening_line(token: str) -> str:
    """Return a line that a script may print first, where nothing else tells later that its job has the seal."""
    return f"{_PREFIX}{token}.begun] ."


def file_name(job_id: str, element: int | None) -> str:
    """Return the name of a closing line's file in the folder of its key."""
    return f"{job_id}_{'' if element is None else element}.end"


def _fact_of(output: str) -> str:
    return "o" + digest(posixpath.normpath(output), 8)


# Whether a file was written is told by comparing its inode, size and time, as the node's clock need not be the disk's.
# Its mode, links, owner and time of change say nothing: a `chmod` of the whole folder alters them.
_STAMPING = f"""\
grid_look() {{
  {{ find -H "$1" -type f -exec ls -lniqH --full-time {{}} + || find -H "$1" -type f -exec ls -lniqHT {{}} +
  }} 2>/dev/null | tr -s ' ' | sed 's/^ //' | cut -d' ' -f1,6- | sort -u
}}
grid_stamp() {{
  if [ -d "$2" ]; then
    [ -n "$grid_folders" ] || return 0
    grid_fact=d:$(find -H "$2" -type f -exec ls -lnq {{}} + | awk '{{s += $5}} END {{printf "%.0f:%d", s, NR}}')
    [ -z "$3" ] ||
      grid_facts="$grid_facts k$1=$(($({{ printf '%s\\n' "$3"; grid_look "$2"; }} | sort | uniq -d | wc -l)))"
  elif [ -f "$2" ]; then
    grid_size=$(($(wc -c <"$2"))); grid_fact=f:$grid_size:
    if [ "$2" -ef /dev/fd/1 ] || [ "$2" -ef /dev/fd/4 ]; then grid_fact=g:$grid_size:
    elif [ -z "$GRID_ARRAY_INDEX" ] && [ "$grid_size" -le {MAX_CHECKSUM_BYTES} ]; then
      grid_sum=$(cksum <"$2"); grid_fact=$grid_fact${{grid_sum%% *}}
    fi
  else grid_fact=none; fi
  [ -z "$3" ] || [ "$3" != "$(grid_look "$2")" ] || grid_fact=$grid_fact:old
  grid_facts="$grid_facts $1=$grid_fact"
}} 4>&2 2>/dev/null"""
_SAY = f"""\
grid_say() {{
  if [ "${{grid_result:-0}}" -gt 0 ] && [ "$grid_result" -le {MAX_RESULT_BYTES} ]; then
    printf '%s] %s\\n' "$grid_id" "$(tr '\\r\\n' '  ' <"$GRID_RESULT")" || return
  fi
  printf '%s end] %s .\\n' "$grid_id" "$grid_facts"
}}"""
_FACTS = """\
grid_facts="code=$grid_code$grid_late"; grid_result=
if [ -f "$GRID_RESULT" ]; then grid_result=$(($(wc -c <"$GRID_RESULT"))); grid_facts="$grid_facts result=$grid_result"
fi
if [ -n "$GRID_RESULT" ] && { [ ! -d "$GRID_TMP" ] || [ ! -d "$PWD" ]; }; then grid_facts="$grid_facts gone"; fi"""
_FULL = """\
set -- $(df -Pk . 2>/dev/null); [ "${11}" != 0 ] || [ "$9" = 0 ] || [ ! -w . ] || grid_facts="$grid_facts full\""""
# The result goes into the log too, which outlives the file. A log that was deleted has no links, and is not awaited.
_TO_FILE = """\
[ -z "$grid_result" ] || grid_say
grid_facts="$grid_facts log="
for grid_fd in 4 5; do
  set -- $(ls -lLn /dev/fd/$grid_fd 2>/dev/null)
  case $1:$2 in -*:[1-9]*) grid_facts=$grid_facts$5, ;; *) grid_facts=${grid_facts}0, ;; esac
done 4>&1 5>&2
{ { [ -d "$grid_seal" ] || mkdir -p "$grid_seal"; } && grid_say >"$grid_closing"; } 2>/dev/null ||
  { grid_facts=${grid_facts% log=*}; grid_say; }"""


def _word(path: str) -> str:
    return quote(f"./{posixpath.normpath(path)}")


def _for_outputs(
    job: Submission, paths: Iterable[str], line: Callable[[str], str], most: float = MAX_STAMPS
) -> list[str]:
    """Return a line for each of these outputs. One that is an element's own is only its to run."""
    lines: dict[int | None, list[str]] = {}
    for path in paths:
        own = lines.setdefault(job.owners.get(path), [])
        own += [line(path)] * (len(own) < most)
    shared, cases = (
        lines.pop(None, []),
        [f"{index}) {'; '.join(own)} ;;" for index, own in lines.items() if index is not None],
    )
    return [*shared, *(["case $GRID_ARRAY_INDEX in", *cases, "esac"] if cases else [])]


def before_program(job: Submission) -> list[str]:
    """Return lines that note how the declared outputs look before the program has run."""
    kind = "-f" if job.spec.array else "-e"

    def look(path: str) -> str:
        return f"[ ! {kind} {_word(path)} ] || grid_{_fact_of(path)}=$(grid_look {_word(path)})"

    notes = _for_outputs(job, filter(is_pattern, job.spec.outputs), partial(matching.note_line, job), math.inf)
    return [*_for_outputs(job, job.spec.outputs, look), *([matching.NOTING, *notes] if notes else [])]


def _stamp_line(job: Submission, path: str) -> str:
    fact = _fact_of(path)
    line = f'[ "$grid_code" != 0 ] || grid_stamp {fact} {_word(path)} "$grid_{fact}"'
    if not is_pattern(path):
        return line
    count = f"grid_sum_up {matching.note_of(job.family, path)} {matching.glob_of(path)} 2>/dev/null"
    skip = "" if path in job.owners else '[ -z "$grid_folders" ] || '
    return f'{line}; [ "$grid_code" != 0 ] || {skip}grid_facts="$grid_facts m{fact}=$({count})"'


def definitions(job: Submission, *, in_file: bool, has_files: bool) -> Iterator[str]:
    """Return lines that define `grid_close`, which writes the closing line for `$grid_code`.

    `in_file`: into the folder `$grid_seal`, rather than the output. `has_files`: the submitter copies the outputs.
    """
    token, spec = job.token, job.spec
    stamped = _for_outputs(job, spec.outputs, partial(_stamp_line, job)) if has_files else []
    yield f'grid_id="{_PREFIX}{token}.$GRID_ARRAY_INDEX.$GRID_RANK"; grid_late=; unset GRID_RESULT GRID_TMP'
    if in_file:
        yield "grid_closing=$grid_seal/${grid_job}_$GRID_ARRAY_INDEX.end"
        yield '[ ! -e "$grid_closing" ] || rm -f "$grid_closing"'
    yield _SAY
    if stamped:
        yield _STAMPING
    if stamped and any(map(is_pattern, spec.outputs)):
        yield matching.FINDING
    yield "grid_close() {"
    yield _FACTS
    if has_files:
        yield _FULL
    if stamped and spec.array is None:
        yield "grid_folders=1"
    elif stamped and in_file:
        earlier = len(spec.array.indices if spec.array else ()) - _LAST_ELEMENTS
        yield f'set -- "$grid_seal/$grid_job"_*.end; [ $# -lt {earlier} ] || grid_folders=1'
    yield from stamped
    yield _TO_FILE if in_file else "grid_say"
    yield "}"
