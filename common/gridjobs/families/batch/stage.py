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

# The user's profile runs in a subshell, as it may exit or exec another shell. Functions do not pass through
# every /bin/sh, so `module` reaches the program by BASH_ENV.
_LOGIN = """\
grid_here=$PWD; [ ! -r /etc/profile ] || . /etc/profile >/dev/null 2>&1 </dev/null
for grid_file in "$HOME/.bash_profile" "$HOME/.bash_login" "$HOME/.profile"; do
  [ -r "$grid_file" ] || continue
  eval "$(. "$grid_file" >/dev/null 2>&1 </dev/null; export -p)" 2>/dev/null; break
done
cd "$grid_here" || exit
if [ -z "$BASH_ENV" ] && declare -F module >/dev/null 2>&1; then
  declare -f module ml _module_raw >"$GRID_TMP/modules"; export BASH_ENV="$GRID_TMP/modules"
fi"""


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
        on_claim=[_KEEP_PRIVATE] if spec.secrets else [],
        has_files=True,
    )


def _secret_lines(spec: JobSpec, prefix: str) -> Iterator[str]:
    for name in spec.secrets:
        carrier = prefix + name
        missing = f"echo 'gridjobs: the secret {name} did not reach the job' >&2; exit 1"
        yield f'[ -n "${{{carrier}+set}}" ] || {{ {missing}; }}; export {name}="${carrier}"; unset {carrier}'


def shipped_folders(spec: JobSpec) -> list[str]:
    """Name what else a container must see. Each is unset if the job brings that itself."""
    return ["GRID_CODE"] * bool(spec.code) + ["GRID_STORE"] * bool(spec.requirements)


def apptainer(spec: JobSpec, runtime: str) -> str:
    image = str(spec.image)
    is_file = image.startswith(("/", ".", "~")) or image.endswith((".sif", ".simg", ".sqsh"))
    source = quote_path(image) if is_file or "://" in image else quote(f"docker://{image}")
    binds = "".join(f' --bind "${{{name}:-$PWD}}"' for name in shipped_folders(spec))
    return f'{runtime} exec{" --nv" if spec.gpus else ""} --bind "$PWD" --bind "$GRID_TMP"{binds} --pwd "$PWD" {source}'
