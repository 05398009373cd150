"""Grid Engine's part of the job's script: its variables, exit codes, output files and ranks on several nodes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from shlex import quote

from gridjobs.backends.grid_engine.decode import STAND_INS
from gridjobs.families.batch.draft import Draft
from gridjobs.families.batch.stage import Ids
from gridjobs.launch import ranks
from gridjobs.launch.script import Stage, quote_path
from gridjobs.model import JobSpec

_IDS = Ids("$JOB_ID", "$grid_task", "$$")
_STAND_IN = "".join(
    f"{signal or ''}:{code}) grid_signal={number} ;; " for number, (code, signal) in STAND_INS.items()
).join(['case "$grid_signal:$grid_code" in ', "esac"])
_IN_NAMES = {"{id}": '"$JOB_ID"', "{element}": '"$GRID_ARRAY_INDEX"', "{user}": '"$USER"'}
# qrsh would split our words anew, and garble variables of several lines, so both travel in a file.
_ON_EACH_NODE = f"""\
set -f; __gnodes=$(awk '!($1 in n) {{at[++c] = $1}} {{n[$1] += $2}}
  END {{for (i = 1; i <= c; i++) if (n[at[i]] >= '$1') print at[i] ":" int(n[at[i]] / '$1')}}' "$PE_HOSTFILE")
export GRID_NODES=$(($(echo "$__gnodes" | wc -l))); __gsum=$(echo "$__gnodes" | awk -F: '{{s += $2}} END {{print s}}')
[ $__gsum = $0 ] && [ ${{2:-$GRID_NODES}} = $GRID_NODES ] ||
  {{ echo "gridjobs: the parallel environment $PE has room for $__gsum ranks, on $GRID_NODES nodes" >&2; exit 1; }}
shift 2; __gall=; GRID_RANK=0; GRID_NODE_RANK=0
for __gnode in $__gnodes; do
  (
    unset HOSTNAME TMP TMPDIR CUDA_VISIBLE_DEVICES SGE_JOB_SPOOL_DIR; export __gcount=${{__gnode##*:}}
    export -p; printf 'cd "$PWD" && exec'
    for __gword do printf " '"; printf %s "$__gword" | sed "s/'/'\\\\\\\\''/g"; printf "'"; done
  ) >"$GRID_TMP/node$GRID_NODE_RANK" || exit
  (trap '' USR1; exec qrsh -inherit -nostdin "${{__gnode%:*}}" /bin/sh "'$GRID_TMP/node$GRID_NODE_RANK'") &
  __gall="$__gall $!"; GRID_RANK=$((GRID_RANK + ${{__gnode##*:}})); GRID_NODE_RANK=$((GRID_NODE_RANK + 1))
done
trap : USR1
{ranks.AWAIT_ALL}"""


def default_log(spec: JobSpec, name: str, letter: str, task: str) -> str:
    return f"{name}.{letter}{{id}}" + (f".{task}" if spec.array else "")


def _word(pattern: str) -> str:
    first, *rest = re.split(f"({'|'.join(_IN_NAMES)})", pattern)
    return quote_path(first) + "".join(_IN_NAMES.get(part) or quote(part) for part in rest if part)


def _redirects(spec: JobSpec, name: str, files: Mapping[str, str]) -> Iterator[str]:
    """As under qsub, a file is added to, and a folder gets a file of the usual name.

    Where elements share a file, each writes its own and adds that at its end. Its own also tells of one it cannot open.
    """
    for letter, pattern in files.items():
        own = default_log(spec, name, letter, "{element}")
        yield f"grid_file={_word(pattern)}; grid_own_{letter}=$PWD/{_word(own)}"
        yield 'case $grid_file in */*) mkdir -p "${grid_file%/*}/" ;; esac'
        yield f'if [ -d "$grid_file" ]; then grid_file=$grid_file/${{grid_own_{letter}##*/}}'
        if spec.array and "{element}" not in pattern:
            yield f"else grid_all_{letter}=$grid_file; grid_file=$grid_own_{letter}"
        yield "fi"
        complain = f'echo "gridjobs: cannot write the log $grid_file" >>"$grid_own_{letter}"'
        yield f'true >>"$grid_file" || {{ {complain}; grid_code=1; grid_note end; exit 1; }}'
        yield f'exec {"oe".index(letter) + 1}>>"$grid_file"{" 2>&1" * (letter == "o")}'


def _of_the_array(whole: Sequence[int]) -> str:
    step = whole[1] - whole[0] if len(whole) > 1 else 1
    facts = {"ID": "$GRID_ARRAY_INDEX", "FIRST": whole[0], "LAST": whole[-1], "STEPSIZE": step}
    return "export " + " ".join(f"SGE_TASK_{name}={value}" for name, value in facts.items())


def stage_for(
    draft: Draft, name: str, files: Mapping[str, str], whole: Sequence[int], *, by_position: bool, spread: bool
) -> Stage:
    """`files` are the logs that the script opens itself, by `o` and `e`. `spread`: the job may have several nodes."""
    spec, base = draft.spec, draft.stage(_IDS, by_position=by_position, notes_its_end=True)
    own = [f"export JOB_NAME={quote(spec.name or 'job')} SGE_O_WORKDIR={quote_path(draft.workdir)}"]
    before, launcher = [*base.before, *([_of_the_array(whole)] if spec.array and whole else [])], base.launcher
    if spread and launcher:
        # All the nodes have to see $GRID_TMP.
        own.append(f"export GRID_NODE_TMP=${{TMPDIR:-/tmp}} TMPDIR={quote_path(draft.workdir)}")
        before.insert(0, "TMPDIR=$GRID_NODE_TMP; unset GRID_NODE_TMP")
        launcher = f"/bin/sh -c {quote(_ON_EACH_NODE)} {spec.ranks} {spec.cpus or 1} '{spec.nodes or ''}' {launcher}"
    return replace(
        base,
        header=[f"grid_task={'$SGE_TASK_ID' if spec.array else ''}"],
        index="$((SGE_TASK_ID - 1))" if by_position else base.index,
        variables={"GRID_NODES": "${NHOSTS:-1}", "GRID_HEAD_ADDR": "$(uname -n)"},
        on_start=[*base.on_start, *own],
        on_claim=[*_redirects(spec, name, files), *base.on_claim],
        on_close=[*base.on_close, *(f'[ -z "$grid_all_{x}" ] || cat "$grid_own_{x}" >>"$grid_all_{x}"' for x in files)],
        before=before,
        launcher=launcher,
        on_exit=[*base.on_exit, _STAND_IN],
        for_element={"SGE_TASK_ID": "$GRID_ARRAY_INDEX"},
    )
