"""Slurm's part of the job's script: its variables, the ranks and the container."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from shlex import quote

from gridjobs.backend import Packed
from gridjobs.backends.slurm.sbatch import Options
from gridjobs.families.batch import stage
from gridjobs.launch.script import Stage, quote_path
from gridjobs.model import JobSpec
from gridjobs.model.errors import Unsupported

# Of the submitter's environment, sbatch passes on only the variables that start with SLURM_.
SECRET_PREFIX = "SLURM_GRID_SECRET_"

_IDS = stage.Ids("${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}", "$SLURM_ARRAY_TASK_ID", "${SLURM_RESTART_COUNT:-0}")
_ENVIRONMENT = "USER=$SLURM_JOB_USER; unset SLURM_JWT"
# After the login, whose profile may say otherwise.
_TO_ALL_RANKS = "export SLURM_EXPORT_ENV=ALL; unset SRUN_EXPORT_ENV"


def stage_for(
    spec: JobSpec,
    options: Options,
    *,
    runtime: str,
    marks_folder: str,
    by_position: bool,
    redirects: Sequence[str],
    header: Sequence[str],
    pack: Packed | None,
    whole: Sequence[int],
) -> Stage:
    """`spec.workdir` is absolute or starts with `~`. `redirects` open the output, once the job has won its key."""
    workdir = quote_path(spec.workdir or ".")
    ranked = spec.command is not None and (spec.ranks > 1 or any(name.startswith("ntasks-per") for name in options))
    pyxis = bool(spec.image) and runtime == "pyxis"
    if pack and pack.slots > 1 and pyxis:
        raise Unsupported("Pyxis starts each element as a step that takes the whole job, so a pack has one slot")
    base = stage.stage_for(spec, _IDS, marks_folder, secret_prefix=SECRET_PREFIX, by_position=by_position)
    names = f"export SLURM_JOB_NAME={quote(spec.name or 'job')} SLURM_SUBMIT_DIR={workdir}"
    on_start, before = [_ENVIRONMENT, *base.on_start, names], [*base.before, _TO_ALL_RANKS]
    if by_position:
        before.append('export SLURM_ARRAY_TASK_ID="$GRID_ARRAY_INDEX"')
    if whole and spec.array and (pack or by_position or len(whole) != len(spec.array.indices)):
        before.append(_of_the_whole(whole))
    if spec.image and ranked:
        # Every rank's container mounts $GRID_TMP, so it has to be where all the nodes see it.
        on_start.append(f"export GRID_NODE_TMP=${{TMPDIR:-/tmp}} TMPDIR={workdir}")
        before.insert(0, "TMPDIR=$GRID_NODE_TMP; unset GRID_NODE_TMP")
    signal = re.match(r"R?BR?:(?:SIG)?(\w+)", str(options.get("signal", "")).upper())
    return replace(
        base,
        directives=header,
        on_start=on_start,
        before=before,
        variables={"GRID_NODES": "${SLURM_JOB_NUM_NODES:-1}", "GRID_HEAD_ADDR": "$(uname -n)"},
        launcher=" ".join(_srun(spec, options, ranked=ranked, pyxis=pyxis)) if ranked or pyxis else "",
        rank_variables={"GRID_RANK": "$SLURM_PROCID", "GRID_NODE_RANK": "$SLURM_NODEID"} if ranked else {},
        container=stage.apptainer(spec, runtime) if spec.image and not pyxis else "",
        forward=[signal[1]] if signal else (),
        on_claim=[*redirects, *base.on_claim],
        for_element=_for_element(pack) if pack else {},
        ends_at="$SLURM_JOB_END_TIME",
    )


def _of_the_whole(indices: Sequence[int]) -> str:
    """A script that divides its work by these must find the same in a job that runs only some elements."""
    step = math.gcd(*(index - indices[0] for index in indices)) or 1
    facts = {"COUNT": len(indices), "MIN": indices[0], "MAX": indices[-1], "STEP": step}
    return "export " + " ".join(f"SLURM_ARRAY_TASK_{name}={value}" for name, value in facts.items())


def _for_element(pack: Packed) -> dict[str, str]:
    own = {"SLURM_ARRAY_TASK_ID": "$GRID_ARRAY_INDEX"}
    if pack.slots == 1:
        return own
    # With these, an element's `srun` starts one task, in its slot's share of the job.
    cpus = ("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE")
    own |= dict.fromkeys(cpus, str(pack.cpus or 1)) | dict.fromkeys(
        ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_EXACT"), "1"
    )
    own |= dict.fromkeys(("SLURM_TRES_PER_TASK", "SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK"), "")
    own["SLURM_MEM_PER_NODE"] = f"${{SLURM_MEM_PER_NODE:+$((SLURM_MEM_PER_NODE / {pack.slots}))}}"
    return own | ({"SLURM_GRES": f"gpu:{pack.gpus}"} if pack.gpus else {})


def _srun(spec: JobSpec, options: Options, *, ranked: bool, pyxis: bool) -> Iterator[str]:
    yield "srun --kill-on-bad-exit=1" if ranked else "srun --nodes=1 --ntasks=1"
    if cpus := options.get("cpus-per-task"):
        # Some releases do not hand this down from the job.
        yield quote(f"--cpus-per-task={cpus}")
    if pyxis:
        yield quote(f"--container-image={str(spec.image).removeprefix('docker://')}")
        more = "".join(f"${{{name}:+,${name}:${name}}}" for name in stage.shipped_folders(spec))
        more += "${GRID_CHECKPOINT_DIR:+,$GRID_CHECKPOINT_DIR:$GRID_CHECKPOINT_DIR}"
        yield f'--container-mounts="$PWD:$PWD,$GRID_TMP:$GRID_TMP{more}" --container-workdir="$PWD"'
