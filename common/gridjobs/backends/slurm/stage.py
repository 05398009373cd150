"""Slurm's part of the job's script: the environment, the marks, the ranks and the container."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from shlex import quote

from gridjobs.backends.slurm import marks
from gridjobs.backends.slurm.sbatch import Options
from gridjobs.backends.slurm.seals import ledger_beside
from gridjobs.launch.script import Stage, quote_path
from gridjobs.launch.seal import Ledger
from gridjobs.model.spec import JobSpec

# Of the submitter's environment, sbatch passes on only the variables that start with SLURM_.
SECRET_PREFIX = "SLURM_GRID_SECRET_"

_JOB_ID = "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}"
_KEEP_PRIVATE = "for grid_fd in /dev/fd/1 /dev/fd/2; do [ ! -f $grid_fd ] || chmod go-rwx $grid_fd; done"

_ACCOUNT = """\
USER=$(id -un 2>/dev/null) || USER=$SLURM_JOB_USER; LOGNAME=$USER; grid_entry=$(getent passwd "$USER")
if [ -n "$grid_entry" ]; then SHELL=${grid_entry##*:}; HOME=${grid_entry%:*}; HOME=${HOME##*:}; fi
SLURM_EXPORT_ENV=ALL; export USER LOGNAME HOME SHELL PATH SLURM_EXPORT_ENV; unset SLURM_JWT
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


def stage_for(
    spec: JobSpec,
    options: Options,
    *,
    runtime: str,
    marks_folder: str,
    by_position: bool,
    redirects: Sequence[str],
    header: Sequence[str],
) -> Stage:
    """`spec.workdir` is absolute or starts with `~`. `redirects` open the output, once the job has won its key."""
    workdir = quote_path(spec.workdir or ".")
    ranked = spec.command is not None and (spec.ranks > 1 or any(name.startswith("ntasks-per") for name in options))
    pyxis = bool(spec.image) and runtime == "pyxis"
    on_start = [_ACCOUNT, f"export SLURM_JOB_NAME={quote(spec.name or 'job')} SLURM_SUBMIT_DIR={workdir}"]
    on_start += marks.on_start(marks_folder)
    before = [marks.BEFORE_PROGRAM, _LOGIN, *_secret_lines(spec)]
    if by_position:
        before.append('export SLURM_ARRAY_TASK_ID="$GRID_ARRAY_INDEX"')
    if spec.image and ranked:
        # Every rank's container mounts $GRID_TMP, so it has to be where all the nodes see it.
        on_start.append(f"export GRID_NODE_TMP=${{TMPDIR:-/tmp}} TMPDIR={workdir}")
        before.insert(0, "TMPDIR=$GRID_NODE_TMP; unset GRID_NODE_TMP")
    signal = re.match(r"R?BR?:(?:SIG)?(\w+)", str(options.get("signal", "")).upper())
    return Stage(
        directives=header,
        on_start=on_start,
        before=before,
        variables={"GRID_NODES": "${SLURM_JOB_NUM_NODES:-1}", "GRID_HEAD_ADDR": "$(uname -n)"},
        index="$SLURM_ARRAY_TASK_ID" if spec.array else None,
        index_is_position=by_position,
        launcher=" ".join(_srun(spec, options, ranked=ranked, pyxis=pyxis)) if ranked or pyxis else "",
        rank_variables={"GRID_RANK": "$SLURM_PROCID", "GRID_NODE_RANK": "$SLURM_NODEID"} if ranked else {},
        container=_apptainer(spec, runtime) if spec.image and not pyxis else "",
        forward=[signal[1]] if signal else (),
        on_exit=marks.ON_EXIT,
        ledger=Ledger(folder=quote_path(ledger_beside(marks_folder)), job_id=_JOB_ID),
        on_claim=[*redirects, *([_KEEP_PRIVATE] if spec.secrets else [])],
        has_files=True,
    )


def _secret_lines(spec: JobSpec) -> Iterator[str]:
    for name in spec.secrets:
        carrier = SECRET_PREFIX + name
        missing = f"echo 'gridjobs: the secret {name} did not reach the job' >&2; exit 1"
        yield f'[ -n "${{{carrier}+set}}" ] || {{ {missing}; }}; export {name}="${carrier}"; unset {carrier}'


def _srun(spec: JobSpec, options: Options, *, ranked: bool, pyxis: bool) -> Iterator[str]:
    yield "srun --kill-on-bad-exit=1" if ranked else "srun --nodes=1 --ntasks=1"
    if cpus := options.get("cpus-per-task"):
        # Some releases do not hand this down from the job.
        yield quote(f"--cpus-per-task={cpus}")
    if pyxis:
        yield quote(f"--container-image={str(spec.image).removeprefix('docker://')}")
        yield '--container-mounts="$PWD:$PWD,$GRID_TMP:$GRID_TMP" --container-workdir="$PWD"'


def _apptainer(spec: JobSpec, runtime: str) -> str:
    image = str(spec.image)
    is_file = image.startswith(("/", ".", "~")) or image.endswith((".sif", ".simg", ".sqsh"))
    source = quote_path(image) if is_file or "://" in image else quote(f"docker://{image}")
    return f'{runtime} exec{" --nv" if spec.gpus else ""} --bind "$PWD" --bind "$GRID_TMP" --pwd "$PWD" {source}'
