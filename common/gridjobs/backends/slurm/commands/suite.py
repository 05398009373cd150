"""How Slurm's commands are found and run, and how they complain."""

from __future__ import annotations

import functools
import os
import re

from gridjobs.backends.slurm.commands import site_defaults
from gridjobs.backends.slurm.transport import error_from
from gridjobs.families.batch import commands

# What a user's start-up files may set that would hide jobs, or break sign-in once it has expired.
_UNSET = (
    *("SLURM_JWT", "SQUEUE_ACCOUNT", "SQUEUE_NAMES", "SQUEUE_PARTITION", "SQUEUE_QOS", "SQUEUE_USERS"),
    *("SQUEUE_LICENSES", "SQUEUE_FORMAT", "SINFO_PARTITION", "SINFO_FORMAT", "SCANCEL_INTERACTIVE", "SBATCH_WAIT"),
    *("SCANCEL_ACCOUNT", "SCANCEL_NAME", "SCANCEL_PARTITION", "SCANCEL_QOS", "SCANCEL_STATE", "SCANCEL_USER"),
    *("SCANCEL_WCKEY", "SCANCEL_BATCH", "SCANCEL_FULL"),
    # These are given as options, where a job leaves them open.
    *site_defaults.OPTIONS,
)
_ENV = ("env", *(word for name in _UNSET for word in ("-u", name)), "SLURM_TIME_FORMAT=%s", "SLURM_BITSTR_LEN=0")
_OURS = re.compile(r"(SLURM|SBATCH|SRUN|SALLOC|SQUEUE|SACCT|SINFO|SCANCEL|SCONTROL)_(?!CONF(_SERVER)?$)|SLURMRESTD_")
_COMPLAINT = re.compile(
    r"\b(?:s[a-z]+: (?:error|fatal)|slurm_\w+ error|sbatch): *(?:Batch job submission failed: )?(.+)|(.+ for job \d.*)"
)
SUITE = commands.Suite(
    title="Slurm",
    scheme="slurm",
    probe=("squeue", "--version"),
    release=r"slurm\S* (\d+\.\d+\S*)",
    complaint=_COMPLAINT,
    error=error_from,
    prefix=_ENV,
)
failure = functools.partial(commands.failure, SUITE)


def local_environment() -> dict[str, str]:
    """Return this process's variables but for Slurm's own: we may be inside a job ourselves."""
    return {name: value for name, value in os.environ.items() if not _OURS.match(name)}
