"""Finds the variables in a job's shell text that were probably meant to be columns of its rows."""

from __future__ import annotations

import difflib
import re

from gridjobs.model.file_names import doubtful_names
from gridjobs.model.spec import JobSpec

_USED = re.compile(r"(?<![\\$])\$\{?([A-Za-z_]\w*)(:?[-=?+](?=[^{]*\}))?", re.ASCII)
_SET = re.compile(r"\b(\w+)\+?=|\b(?:for|read|local|declare|getopts)((?: +[-\w]+)+)", re.ASCII)
_OF_THE_SYSTEM = re.compile(
    r"(GRID|SLURM|SGE|BATCH|BASH|CUDA|OMP|LC|JOB|_CONDOR)_\w+"
    r"|PATH|HOME|USER|PWD|SHELL|HOST(NAME)?|LANG|TERM|TMP(DIR)?|SCRATCH|QUEUE|NSLOTS|RANDOM|SECONDS|LINENO|E?UID"
)
_NOT_SHELL = re.compile(r"#!(?!.*\b(ba|da|k|z)?sh\b)")


def _plain(name: str) -> str:
    return name.lower().replace("_", "")


def _is_near(name: str, column: str) -> bool:
    one, other = _plain(name), _plain(column)
    is_swap = len(one) > 3 and sorted(one) == sorted(other)
    return is_swap or difflib.SequenceMatcher(None, one, other).ratio() >= 0.8


def _advice(name: str, columns: list[str]) -> str | None:
    near = [f"${column}" for column in columns if _plain(column) == _plain(name)]
    joined = [f"${{{column}}}{name[len(column) :]}" for column in columns if name.startswith(f"{column}_")]
    similar = [f"${column}" for column in columns if _is_near(name, column)]
    longer = [f"${column}" for column in columns if len(name) > 2 and column.lower().startswith(f"{name.lower()}_")]
    return next(iter(near or joined or similar or longer), None)


def near_misses(spec: JobSpec) -> list[str]:
    """Return a warning for each variable that nothing sets, and whose name is nearly a column's; also in paths."""
    if not (rows := spec.array.rows if spec.array else None):
        return []
    columns = sorted(set[str]().union(*rows.values()))
    words = [spec.command] if isinstance(spec.command, str) else spec.command or ()
    script = "" if _NOT_SHELL.match(spec.script or "") else spec.script or ""
    text = re.sub(r"(?m)^[ \t]*#.*", "", "\n".join([*spec.setup, *words, script]))
    known = {*columns, *spec.env, *spec.secrets, *" ".join(map(" ".join, _SET.findall(text))).split()}
    used = dict.fromkeys(name for name, default in _USED.findall(text) if not default and name not in known)
    return [
        f"${name} is no column of the array's rows, so it may be empty in the job; did you mean {advice}?"
        for name in used
        if not _OF_THE_SYSTEM.fullmatch(name) and (advice := _advice(name, columns))
    ] + list(doubtful_names(spec, list(rows.values())))
