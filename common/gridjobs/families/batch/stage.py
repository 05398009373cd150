"""A batch system's part of the job's script: the login environment, the marks, the claim and the secrets."""

from __future__ import annotations

from collections.abc import Iterator
from shlex import quote
from typing import NamedTuple

from gridjobs.families.batch import marks
from gridjobs.families.batch.seals import ledger_beside
from gridjobs.launch.script import Stage, quote_path
from gridjobs.launch.seal import Ledger
from gridjobs.model import JobSpec

_KEEP_PRIVATE = "for grid_fd in /dev/fd/1 /dev/fd/2; do [ ! -f $grid_fd ] || chmod go-rwx $grid_fd; done"

_ACCOUNT = """\
USER=$(id -un 2>/dev/null || echo "$USER"); LOGNAME=$USER; grid_entry=$(getent passwd "$USER")
if [ -n "$grid_entry" ]; then SHELL=${grid_entry##*:}; HOME=${grid_entry%:*}; HOME=${HOME##*:}; fi
export USER LOGNAME HOME SHELL PATH
case $(umask) in *[0145]) umask o-w ;; esac"""

# The user's own shell is asked, as a login would run it: with the start-up files that only an interactive one reads.
# If one of those exits or starts another shell, the profile alone is read, in a subshell.
# Functions do not pass through every /bin/sh, so `module` reaches the program by BASH_ENV, which all nodes must see.
_LOGIN = """\
grid_here=$PWD; [ ! -r /etc/profile ] || . /etc/profile >/dev/null 2>&1 </dev/null
grid_login=$(
  export grid_ask='echo; echo gridjobs-from; unset grid_ask; export -p; declare -f module ml _module_raw'
  grid_ask="$grid_ask; echo gridjobs-to"
  case ${BASH:+${SHELL##*/}} in
    bash) [ ! -e "$HOME/.bashrc" ] || "$SHELL" -lic 'eval "$grid_ask"' ;;
    zsh | ksh | fish) "$SHELL" -l -i -c 'exec bash -c "$grid_ask"' ;;
    csh | tcsh) echo 'exec bash -c "$grid_ask"' | "$SHELL" -l ;;
  esac 2>/dev/null </dev/null | sed -n '/^gridjobs-from$/,/^gridjobs-to$/{/^gridjobs-/!p;}'
)
for grid_file in "$HOME/.bash_profile" "$HOME/.bash_login" "$HOME/.profile"; do
  [ -z "$grid_login" ] && [ -r "$grid_file" ] || continue
  grid_login=$(. "$grid_file" >/dev/null 2>&1 </dev/null; export -p; declare -f module ml _module_raw 2>/dev/null)
  break
done
eval "$grid_login" 2>/dev/null; cd "$grid_here" || exit
if [ -z "$BASH_ENV" ] && declare -F module >/dev/null 2>&1; then
  grid_file=$GRID_TMP/modules; [ "$GRID_NODES" = 1 ] || [ ! -w "$grid_shared" ] || grid_file=$grid_shared/modules.$$
  declare -f module ml _module_raw >"$grid_file"; export BASH_ENV="$grid_file"
fi
unset grid_shared"""


class Ids(NamedTuple):
    """Shell expressions for the id that the submit gave, the native index (empty outside arrays), and the restarts."""

    job_id: str
    task: str
    run: str = "0"


def stage_for(spec: JobSpec, ids: Ids, marks_folder: str, *, secret_prefix: str, by_position: bool) -> Stage:
    """Each secret reaches the script as a variable whose name has `secret_prefix` before it."""
    return Stage(
        on_start=[_ACCOUNT, *marks.on_start(marks_folder, *ids)],
        before=[marks.BEFORE_PROGRAM, _LOGIN, *_secret_lines(spec, secret_prefix)],
        index=ids.task if spec.array else None,
        index_is_position=by_position,
        on_exit=marks.ON_EXIT,
        ledger=Ledger(folder=quote_path(ledger_beside(marks_folder)), job_id=ids.job_id),
        on_claim=["export grid_shared=$grid_seal", *[_KEEP_PRIVATE] * bool(spec.secrets)],
        has_files=True,
    )


def _secret_lines(spec: JobSpec, prefix: str) -> Iterator[str]:
    for name in spec.secrets:
        carrier = prefix + name
        missing = f"echo 'gridjobs: the secret {name} did not reach the job' >&2; exit 1"
        yield f'[ -n "${{{carrier}+set}}" ] || {{ {missing}; }}; export {name}="${carrier}"; unset {carrier}'


def shipped_folders(spec: JobSpec) -> list[str]:
    """Name what else a container must see. Each is unset if the job brings that itself."""
    return ["GRID_CODE"] * bool(spec.code) + ["GRID_STORE"] * bool(spec.requirements or "GRID_STORE" in spec.env)


def apptainer(spec: JobSpec, runtime: str) -> str:
    image = str(spec.image)
    is_file = image.startswith(("/", ".", "~")) or image.endswith((".sif", ".simg", ".sqsh"))
    source = quote_path(image) if is_file or "://" in image else quote(f"docker://{image}")
    binds = "".join(f' --bind "${{{name}:-$PWD}}"' for name in shipped_folders(spec))
    binds += ' ${GRID_CHECKPOINT_DIR:+--bind "$GRID_CHECKPOINT_DIR"}'
    return f'{runtime} exec{" --nv" if spec.gpus else ""} --bind "$PWD" --bind "$GRID_TMP"{binds} --pwd "$PWD" {source}'
