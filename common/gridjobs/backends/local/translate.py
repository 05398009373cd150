"""From a spec to what the store holds: a script, and a definition of how to run it."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from pathlib import Path

from gridjobs.backend import Submission
from gridjobs.backends.local.machine import Machine, job_environment, umask
from gridjobs.backends.local.records import Definition, Share
from gridjobs.backends.local.settings import LocalSettings
from gridjobs.backends.local.store import Layout
from gridjobs.launch.script import Stage, job_script
from gridjobs.model import JobSpec, Size
from gridjobs.model.errors import InvalidSpec, Rejected

# What only a cluster can honour, and `lenient` passes over.
CLUSTER_FIELDS = ("image", "disk", "nodes", "partition", "account", "spot")
_NO_MODULES = 'command -v module >/dev/null || module() { echo "gridjobs: passing over module $*" >&2; }'
# The log stays beside the script too, as the closing line is in it and a program may empty its folder.
_LINK_LOG = """\
(from=${0%/*}; log=$from/output${GRID_ARRAY_INDEX:+-$GRID_ARRAY_INDEX}.log
  to=local-${from##*/}${GRID_ARRAY_INDEX:+_$GRID_ARRAY_INDEX}.out; ln "$log" "$to" || ln -s "$log" "$to") 2>/dev/null"""


def script_of(job: Submission, settings: LocalSettings) -> str:
    if job.options:
        raise InvalidSpec(f"local:// has no options, so it cannot honour {', '.join(map(repr, job.options))}")
    ranks = job.spec.ranks
    stage = Stage(
        index="$GRID_LOCAL_INDEX",
        # The script's own files go where they are cleared away even after a kill. The program gets TMPDIR back.
        on_start=["GRID_LOCAL_TMPDIR=${TMPDIR-}; TMPDIR=$GRID_LOCAL_FOLDER; export GRID_LOCAL_TMPDIR"],
        on_claim=[_LINK_LOG] * job.own_folder,
        before=[
            'if [ -n "$GRID_LOCAL_TMPDIR" ]; then TMPDIR=$GRID_LOCAL_TMPDIR; fi',
            "unset GRID_LOCAL_TMPDIR GRID_LOCAL_FOLDER GRID_LOCAL_INDEX",
            *([_NO_MODULES] if settings.lenient else []),
        ],
        launcher=f'"$GRID_LOCAL_PYTHON" -I -S "$GRID_LOCAL_RANKS" {ranks}' if ranks > 1 else "",
        has_files=True,
    )
    # The supervisor starts the script in the work directory.
    return job_script(replace(job, spec=job.spec.model_copy(update={"workdir": None})), stage)


def need_of(spec: JobSpec) -> Share:
    return Share(*(each * spec.ranks for each in (spec.cpus or 1, int(spec.memory or 0), spec.gpus or 0)))


def workdir_of(job: Submission, layout: Layout) -> Path:
    """Return where the job runs: by default, and for a relative path, from the submitter's current folder."""
    spec = job.spec
    if spec.workdir is None and (spec.inputs or spec.outputs):
        # Tasks that give their files the same names would otherwise get each other's.
        return layout.work / job.family
    try:
        return Path(os.path.expanduser(spec.workdir or ".")).absolute()
    except FileNotFoundError:
        raise InvalidSpec("The current folder no longer exists; give the job an absolute workdir") from None


def _cut_down(spec: JobSpec, machine: Machine) -> tuple[Share, list[str]]:
    asked = need_of(spec)
    need = Share(*map(min, asked, machine.share))
    notes = [f"{name}={getattr(spec, name)}" for name in CLUSTER_FIELDS if getattr(spec, name)]
    if spec.gpu_type and _misfit(JobSpec(gpus=1, gpu_type=spec.gpu_type), machine):
        notes.append(f"gpu_type={spec.gpu_type}")
    for name, wanted, given in zip(Share._fields, asked, need, strict=True):
        if given < wanted:
            before, after = (Size(amount).rounded if name == "memory" else amount for amount in (wanted, given))
            notes.append(f"{name}={before} (it gets {after})")
    return need, notes


def _misfit(spec: JobSpec, machine: Machine) -> str | None:
    if problem := machine.pool().misfit(spec.replace(cpus=spec.cpus or 1)):
        return problem
    return "has GPUs of no known type" if spec.gpu_type and spec.gpus and not machine.gpu_type else None


def define(
    spec: JobSpec, workdir: Path, settings: LocalSettings, machine: Machine, origin: str = ""
) -> tuple[Definition, list[str]]:
    """Return the definition and what it passes over, or refuse a job that could never start."""
    need, notes = need_of(spec), list[str]()
    if settings.lenient:
        need, notes = _cut_down(spec, machine)
    elif problem := _misfit(spec, machine):
        raise Rejected(
            f"The job can never start: this machine {problem}. Ask for less, declare what there is "
            "(local://?cpus=8&memory=32G&gpus=1), or use local://?lenient=true"
        )
    if spec.script and "\n#SBATCH" in f"\n{spec.script}":
        notes.append("the script's #SBATCH lines")
    environment = job_environment()
    if spec.ranks > 1:
        environment.update(GRID_LOCAL_PYTHON=sys.executable, GRID_LOCAL_RANKS=str(Path(__file__).with_name("ranks.py")))
    definition = Definition(
        need=need,
        limit=machine.share,
        devices=machine.devices,
        max_parallel=spec.max_parallel,
        time_limit=spec.time_limit.total_seconds() if spec.time_limit else None,
        kill_after=settings.kill_after,
        workdir=str(workdir),
        umask=umask(),
        environment=environment,
        labels={**spec.labels, "gridjobs_origin": origin} if origin else spec.labels,
        has_secrets=bool(spec.secrets),
    )
    return definition, notes
