"""Writes the POSIX shell script that runs a spec's program on any cluster.

The script stays alive as the program's parent, so that the result and the closing line are written whatever the
program does with `exec` or traps. It then ends as the program did, by the same exit code or the same signal.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from shlex import join, quote

from gridjobs.backend import Submission
from gridjobs.launch import closing, pack, project, seal
from gridjobs.launch.variables import check_variables
from gridjobs.model import JobSpec
from gridjobs.model.errors import InvalidSpec

# sysexits' EX_TEMPFAIL: the job has saved its work and wants to be run again.
CONTINUE_CODE = 75
TIME_LIMIT_CODE = 124
# A container that could not be started, and one that was killed.
CONTAINER_CODES = (125, 137)
TIME_LIMIT_MARK = "gridjobs: the job ran past its time limit"
_TAKEN_CODE = 143
_SIGNALS = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2")
_NO_ROOM = '"cannot write in $GRID_TMP; is its disk full?"'
_SHELL = '"$(command -v bash || echo /bin/sh)"'


@dataclass(frozen=True, kw_only=True)
class Stage:
    """How one cluster starts the script. All of this is shell written by the backend: quote users' text first.

    `directives`: comments right after `#!`, for the scheduler. `header`: the first lines that run.
    `before`: lines that run ahead of the spec's variables and `setup`, in the same shell (bash where there is one).
    `variables`: expressions, as inside double quotes, for `GRID_RANK` and the like; the default is a lone rank.
    `index`: such an expression for the native array index. Leave it out for a job that runs one element.
    `index_is_position`: the native index counts from 0 through `spec.array.indices`, instead of being one of them.
    `launcher`: words that start one copy of the rest for each rank; `rank_variables` are set in each copy.
    `container`: words that run the rest in the image, which must see the folder `$GRID_TMP`.
    `forward`: signals that reach only the script and are passed on. Any other is taken to reach the program too.
    `ends_by`: one of those by which the cluster takes a job away. All its processes get it, and it cannot succeed.
    `kill_after`: for a cluster without time limits, seconds (or an expression) after which the script ends the
    program, prints `TIME_LIMIT_MARK` and exits with `TIME_LIMIT_CODE`.
    `on_start`, `on_exit`: lines for the script's start and end; the latter see the exit code as `$grid_code`.
    `ledger`: where nodes share a disk, the place for the key's claim and the closing line; else that is printed.
    `on_claim`: lines that only the job which has won its key runs.
    `on_close`: lines right after the closing line, in which `grid_say` prints it and the result once more.
    `has_files`: the submitter copies the job's outputs, so the closing line describes them.
    `unpack`: without files, a line that fills `$GRID_CODE` from what the backend has sent; else the script holds it.
    `code_here`: the job's folder is its alone, and gets the code.
    `closes`: false for a part of a native job, whose output is the user's alone.
    `for_element`: in a pack, the cluster's own variables as they would be in the element's own job.
    `ends_at`: an expression for the second at which the cluster will end the job; it may be empty.
    """

    directives: Sequence[str] = ()
    header: Sequence[str] = ()
    before: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    index: str | None = None
    index_is_position: bool = False
    launcher: str = ""
    rank_variables: Mapping[str, str] = field(default_factory=dict)
    container: str = ""
    forward: Sequence[str] = ()
    ends_by: str = ""
    kill_after: int | str | None = None
    on_start: Sequence[str] = ()
    on_exit: Sequence[str] = ()
    ledger: seal.Ledger | None = None
    on_claim: Sequence[str] = ()
    on_close: Sequence[str] = ()
    has_files: bool = False
    unpack: str = ""
    code_here: bool = False
    closes: bool = True
    for_element: Mapping[str, str] = field(default_factory=dict)
    ends_at: str = ""


def quote_path(path: str) -> str:
    """Quote a path for the shell, leaving a leading `~/` to mean the home folder."""
    if path == "~" or path.startswith("~/"):
        return '"$HOME"' + (quote(path[1:]) if path[1:] else "")
    return quote(f"./{path}" if path.startswith("-") else path)


def job_script(job: Submission, stage: Stage | None = None) -> str:
    """Return the script, for `sh FILE` or `sh -c TEXT`. It holds no secret: the backend passes those as variables."""
    stage = stage or Stage()
    spec = job.spec
    if not spec.has_program:
        raise InvalidSpec("The job has nothing to run; give command, script or script_path")
    check_variables(spec)
    program = [*_user_lines(job), *project.path_lines(job), _exec_line(job, stage)]
    start = "\n".join([*stage.before, *(_pack_lines(job, stage, program) if job.pack else program)])
    lines = [
        *stage.header,
        *_index_lines(spec, stage),
        *_variable_lines(job, stage),
        *stage.on_start,
        *(seal.claim_lines(job.token, stage.ledger, stage.on_exit, stage.on_claim) if stage.ledger else stage.on_claim),
        *_ending_lines(job, stage),
        *_folder_lines(job),
        *project.code_lines(job, stage.unpack, here=stage.code_here),
        *(['printf %s "$PWD" >"$GRID_TMP/workdir"'] if spec.script else []),
        *(_write(job.shipment.helper, "helper") if job.shipment.helper else []),
        *_write(start, "start"),
        *_queue_lines(job),
        *(_write(spec.script, "script") if spec.script else []),
        *(closing.before_program(job) if stage.has_files else ()),
        *_run_lines(job, stage),
        '[ "$grid_code" -gt 128 ] && [ -s "$GRID_TMP/note" ] && grid_signal=$((grid_code - 128))',
        'grid_end "$grid_code"',
    ]
    return seal.whole(job.token, stage.directives, [f": {job.origin}", *lines] if job.origin else lines)


def _ending_lines(job: Submission, stage: Stage) -> Iterator[str]:
    """Define `grid_end CODE [COMPLAINT]`, the script's one way out."""
    if stage.closes:
        yield from closing.definitions(job, in_file=bool(stage.ledger), has_files=stage.has_files)
    yield 'grid_signal=; grid_own=; grid_end() { grid_code=$1; [ -z "$2" ] || echo "gridjobs: $2" >&2'
    if stage.closes:
        yield from ("grid_close", *stage.on_close)
    yield '[ -z "$grid_own" ] || rm -rf "$grid_own"'
    yield from stage.on_exit
    yield 'if [ -n "$grid_signal" ]; then ulimit -c 0; trap - "$grid_signal" 2>/dev/null; kill "-$grid_signal" $$; fi'
    yield 'exit "$grid_code"; }'


def _write(text: str, name: str) -> Iterator[str]:
    word = quote(text)
    if "\r" in word:
        # sbatch refuses a script with a DOS line end, even inside a value.
        yield "grid_cr=$(printf '\\r')"
        word = word.replace("\r", "'$grid_cr'")
    # printf is built in, so the kernel's limit on arguments does not apply.
    yield f"printf '%s\\n' {word} >\"$GRID_TMP/{name}\" || grid_end 1 {_NO_ROOM}"


def _queue_lines(job: Submission) -> Iterator[str]:
    """Write the elements of this pack into `$GRID_TMP/rows`."""
    if (packed := job.pack) is None or job.spec.array is None:
        return
    yield from (pack.COUNT, "case $GRID_ARRAY_INDEX in")
    for place, number in enumerate(job.spec.array.indices):
        indices = packed.elements.indices[place * packed.size : (place + 1) * packed.size]
        counted = f'{{ {"; ".join(pack.count_lines(indices))}; }} >"$GRID_TMP/rows" || grid_end 1 {_NO_ROOM}'
        lines = _write(pack.queue_of(packed, indices), "rows") if packed.elements.rows else [counted]
        yield from (f"{number})", *lines, ";;")
    yield "esac"


def _pack_lines(job: Submission, stage: Stage, program: Sequence[str]) -> Iterator[str]:
    assert job.pack is not None
    limit = job.spec.time_limit
    own_end = f"$(($(date +%s) + {limit.total_seconds():.0f}))" if limit else ""
    yield from (f"grid_shell={_SHELL}", f'grid_until="{stage.ends_at}"', _TREE)
    variables = {"GRID_HEAD_PORT": _port(job), **stage.for_element}
    yield from pack.runner_lines(job.token, job.pack, program, variables, f"${{grid_until:-{own_end}}}")


def row_bytes(row: Mapping[str, str]) -> int:
    """Return how much one row of an array adds to the script, at the most."""
    line = quote(f"99999) {'; '.join(_exports(row))} ;;")
    return len(line.encode()) + line.count("\r") * len("'$grid_cr'")


def _exports(values: Mapping[str, str]) -> list[str]:
    return [f"export {name}={quote(value)}" for name, value in values.items()]


def _expansions(values: Mapping[str, str]) -> list[str]:
    return [f'{name}="{value}"; export {name}' for name, value in values.items()]


def _index_lines(spec: JobSpec, stage: Stage) -> Iterator[str]:
    if spec.array is None:
        yield "unset GRID_ARRAY_INDEX"
        return
    indices = spec.array.indices
    if stage.index is None:
        (value,) = map(str, indices)
    elif not stage.index_is_position:
        value = stage.index
    elif indices[-1] - indices[0] == len(indices) - 1:
        value = f"$(({stage.index} + {indices[0]}))"
    else:
        value = f"$(set -- {' '.join(map(str, indices))}; shift {stage.index}; echo $1)"
    yield from _expansions({"GRID_ARRAY_INDEX": value})


def _port(job: Submission) -> str:
    return f"$((20000 + ({zlib.crc32(job.token.encode()) % 10_000} + ${{GRID_ARRAY_INDEX:-0}}) % 10000))"


def _variable_lines(job: Submission, stage: Stage) -> list[str]:
    lone_rank = {
        "GRID_ATTEMPT": str(job.attempt),
        "GRID_RANK": "0",
        "GRID_NODE_RANK": "0",
        "GRID_NODES": "1",
        "GRID_HEAD_ADDR": "127.0.0.1",
        "GRID_HEAD_PORT": _port(job),
    }
    return [*_expansions({**lone_rank, **stage.variables}), *_exports(job.variables)]


def _folder_lines(job: Submission) -> Iterator[str]:
    if job.spec.workdir:
        path = quote_path(job.spec.workdir)
        yield f"{{ [ -d {path} ] || mkdir -p {path}; }} && cd {path} || grid_end 1 'cannot use the work directory'"
    yield 'GRID_TMP=$({ mktemp -d "${TMPDIR:-/tmp}/grid.XXXXXX" || mktemp -d "$PWD/.grid.XXXXXX"; } 2>/dev/null ||'
    yield "  mktemp -d /dev/shm/grid.XXXXXX) || grid_end 1 'cannot make a temporary folder'"
    yield 'grid_own=$GRID_TMP; GRID_RESULT="$GRID_TMP/result.json"; export GRID_TMP GRID_RESULT'
    if "GRID_CHECKPOINT_DIR" in job.variables:
        yield 'GRID_CHECKPOINT_DIR="$GRID_CHECKPOINT_DIR${GRID_ARRAY_INDEX:+/$GRID_ARRAY_INDEX}"'
        yield 'mkdir -p -- "$GRID_CHECKPOINT_DIR" && GRID_CHECKPOINT_DIR=$(cd -- "$GRID_CHECKPOINT_DIR" && pwd) ||'
        yield "  grid_end 1 'cannot use the folder for checkpoints'"
        yield 'GRID_STOP_FILE="$GRID_CHECKPOINT_DIR/.stop"; GRID_DONE_FILE="$GRID_CHECKPOINT_DIR/.done"'
        yield 'export GRID_STOP_FILE GRID_DONE_FILE; rm -f "$GRID_STOP_FILE" "$GRID_DONE_FILE"'


def _user_lines(job: Submission) -> Iterator[str]:
    spec = job.spec
    yield from _exports(spec.env)
    if job.pack:
        yield from pack.row_lines(job.pack)
    elif spec.array and spec.array.rows:
        yield "case $GRID_ARRAY_INDEX in"
        yield from (f"{index}) {'; '.join(_exports(row))} ;;" for index, row in spec.array.rows.items())
        yield "esac"
    for number, line in enumerate(spec.setup, 1):
        complain = f"echo 'gridjobs: setup step {number} failed' >&2"
        yield f"eval {quote(line)} || {{ grid_code=$?; {complain}; exit $grid_code; }}"


def _exec_line(job: Submission, stage: Stage) -> str:
    spec = job.spec
    if job.pack and isinstance(spec.command, str) and not (stage.launcher or stage.container):
        return f'exec {job.shipment.wrapper} "$grid_shell" -c {quote(spec.command)}'
    ranks = "; ".join([*_expansions(stage.rank_variables), 'exec "$@"'])
    words = ("exec", stage.launcher, f"/bin/sh -c {quote(ranks)} sh" if stage.rank_variables else "", stage.container)
    return " ".join(word for word in (*words, job.shipment.wrapper, _program(spec), join(spec.args)) if word)


def _program(spec: JobSpec) -> str:
    # The shell is looked up by a shell of its own, as it may run in a container or on another node.
    if isinstance(spec.command, str):
        return join(["/bin/sh", "-c", f'exec {_SHELL} -c "$0"', spec.command])
    if spec.command:
        return join(spec.command)
    path = quote_path(spec.script_path) if spec.script_path else '"$GRID_TMP/script"'
    return f"/bin/sh -c {quote(_INTERPRET)} {path}"


# Starts the file "$0" through its "#!" line, so it needs no execute bit and its folder may be mounted noexec.
# A file that was saved with CRLF or a BOM runs from a clean copy. The job's variables are set by now, so ours have
# names that are nobody else's.
_INTERPRET = f"""\
__gf=$0; [ -r "$0" ] || {{ echo "gridjobs: cannot read the script $0" >&2; exit 127; }}
__gcr=$(printf '\\r'); __gbom=$(printf '\\357\\273\\277'); IFS= read -r __gline <"$0"
case $__gline in "$__gbom"* | *"$__gcr")
  LC_ALL=C sed "1s/^$__gbom//; s/$__gcr\\$//" <"$0" >"$GRID_TMP/clean" && __gf=$GRID_TMP/clean
  IFS= read -r __gline <"$__gf" ;;
esac
case $__gline in '#!'*) set -f; exec ${{__gline#??}} "$__gf" "$@" ;; esac
exec {_SHELL} "$__gf" "$@\""""


def _run_lines(job: Submission, stage: Stage) -> Iterator[str]:
    """Run the program. A shell tells a death by signal from `exit 137` only by its message, kept here as `note`."""
    program = f'{_SHELL} "$GRID_TMP/start"'
    yield f"trap grid_woken=1 {' '.join(_SIGNALS)}"
    if not stage.forward and job.warn_after is None and stage.kill_after is None:
        yield f'{{ (exec {program} 2>&3 3>&-); grid_code=$?; }} 3>&2 2>"$GRID_TMP/note"'
        return
    # A signal that comes before the program's pid is known is noted, and raised again once it can be passed on.
    passed_on = dict.fromkeys(filter(None, (*stage.forward, stage.ends_by)))
    yield from ["grid_early="] if passed_on else ()
    yield from (f"trap 'grid_early=\"$grid_early {name}\"' {name}" for name in passed_on)
    # A shell gives a background program no input, and makes it deaf to two signals. `trap` undoes that only in bash.
    yield "grid_env='env --default-signal=INT,QUIT'; $grid_env true 2>/dev/null || grid_env="
    yield f"{{ (trap - INT QUIT; exec $grid_env {program} <&3 3<&-) & }} 3<&0; grid_pid=$!"
    yield from (f"trap 'grid_woken=1; kill -s {name} $grid_pid 2>/dev/null' {name}" for name in stage.forward)
    if name := stage.ends_by:
        to_all = f"{{ kill -s {name} $(grid_tree $grid_pid); }} 2>/dev/null"
        yield from (_TREE, f"grid_taken=; trap 'grid_woken=1; grid_taken=1; {to_all}' {name}")
    if passed_on:
        # Just after the fork, the child still has our traps, and would swallow it.
        yield 'for grid_name in $grid_early; do sleep 1; kill -s "$grid_name" $$; done'
    if job.warn_after is not None:
        yield _timer("grid_warner", job.warn_after, ': >"$GRID_STOP_FILE"; kill -s USR1 $grid_pid')
    if stage.kill_after is not None:
        yield _TREE
        ending = "grid_all=$(grid_tree $grid_pid); kill $grid_all; sleep 10 & wait $!; kill -9 $grid_all"
        yield _timer("grid_killer", stage.kill_after, f': >"$GRID_TMP/late"; {ending}')
    yield 'while grid_woken=; wait $grid_pid 2>"$GRID_TMP/note"; grid_code=$?; [ -n "$grid_woken" ]; do'
    yield '  [ "$grid_code" -gt 128 ] || break'
    yield "done"
    if stage.ends_by:
        yield f'[ -z "$grid_taken" ] || [ "$grid_code" != 0 ] || grid_code={_TAKEN_CODE}'
    if job.warn_after is not None:
        yield "kill $grid_warner 2>/dev/null"
        yield 'if [ "$grid_code" = 0 ] && [ -e "$GRID_STOP_FILE" ] && [ ! -e "$GRID_DONE_FILE" ]; then'
        yield "  echo 'gridjobs: the job was told to stop and left no $GRID_DONE_FILE, so it is not finished' >&2"
        yield f"  grid_code={CONTINUE_CODE}"
        yield 'elif [ "$grid_code" -gt 128 ] && [ -e "$GRID_STOP_FILE" ] &&'
        yield '  [ "$(kill -l "$grid_code" 2>/dev/null)" = USR1 ]; then'
        yield "  echo 'gridjobs: the warning, SIGUSR1, has ended the program, so it is not finished' >&2"
        yield f"  grid_code={CONTINUE_CODE}"
        yield "fi"
    if stage.kill_after is not None:
        yield "kill $grid_killer 2>/dev/null"
        yield 'if [ -e "$GRID_TMP/late" ]; then'
        yield f"  echo '{TIME_LIMIT_MARK}' >&2; grid_code={TIME_LIMIT_CODE}; grid_late=' late'"
        yield "fi"


def _timer(name: str, seconds: int | str, action: str) -> str:
    return f"(trap 'kill $!; exit' TERM; sleep \"{seconds}\" & wait $! && {{ {action}; }}) >/dev/null 2>&1 & {name}=$!"


# A process and its descendants. Without pgrep it is the process alone, and the cluster ends the rest with the job.
_TREE = 'grid_tree() { echo "$1"; for grid_child in $(pgrep -P "$1"); do grid_tree "$grid_child"; done; }'
