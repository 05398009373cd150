"""Refuses the variables that a job could not be given as they are."""

from __future__ import annotations

import re

from gridjobs.model import JobSpec
from gridjobs.model.errors import InvalidSpec

# bash passes these on with values of its own, or not at all.
_LOST = re.compile(
    r"_|E?UID|PPID|GROUPS|S?RANDOM|SECONDS|EPOCH(SECONDS|REALTIME)|LINENO|HISTCMD|FUNCNAME|DIRSTACK|PIPESTATUS|OPTIND"
    r"|SHLVL|SHELLOPTS|BASH(OPTS|PID|_(ALIASES|ARG[CV]|CMDS|COMMAND|LINENO|MONOSECONDS|SOURCE|SUBSHELL|VERSINFO))"
)
# These reach a program that is given as a list, but a shell sets them as it starts.
_RESET = re.compile(r"IFS|OPTERR|PS[124]|(OLD)?PWD|COMP_WORDBREAKS|BASH(_VERSION|_EXECUTION_STRING)?")
_OURS = re.compile(r"GRID_(TMP|RESULT|PACK|ARRAY_INDEX)")


def check_variables(spec: JobSpec) -> None:
    rows = spec.array.rows if spec.array and spec.array.rows else {}
    for name in sorted(set(spec.env).union(spec.secrets, *rows.values())):
        if _LOST.fullmatch(name) or (_RESET.fullmatch(name) and not isinstance(spec.command, tuple)):
            owner = "the job's shell"
        elif _OURS.fullmatch(name) and (name != "GRID_ARRAY_INDEX" or spec.array):
            owner = "gridjobs"
        else:
            continue
        raise InvalidSpec(
            f"Invalid job spec: {owner} sets the variable {name} itself, so the job would not see your value; "
            f"give it another name, such as MY_{name}"
        )
