"""Slurm as a batch system, over either transport."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gridjobs.backend import Submission
from gridjobs.backends.slurm.admission import Admission
from gridjobs.backends.slurm.commands.suite import local_environment
from gridjobs.backends.slurm.commands.transport import CommandTransport
from gridjobs.backends.slurm.request import MAX_SCRIPT_BYTES, Request
from gridjobs.backends.slurm.rest.transport import RestTransport
from gridjobs.backends.slurm.sbatch.options import apply_mapping
from gridjobs.backends.slurm.settings import SlurmSettings
from gridjobs.families.batch.backend import BatchBackend
from gridjobs.model import JobRef
from gridjobs.model.errors import JobNotFound
from gridjobs.transport.hosts import Host, LocalHost, ssh_host

_FIELDS = {"image", "secrets", "cpus", "memory", "gpus", "gpu_type", "disk", "tasks", "nodes"}
_FIELDS |= {"time_limit", "partition", "account"}
_SET_FILES = "slurmrestd cannot show files; set files to 'local' or to an ssh:// URL of a login node"
_WHY_NOT = {
    **dict.fromkeys(("inputs", "outputs", "output", "outputs_on_failure"), _SET_FILES),
    **dict.fromkeys(("suspend", "resume", "requeue"), "slurmrestd has no such call; use slurm+ssh://"),
    "script_path": f"its #SBATCH lines have to be read, and {_SET_FILES}, or run it as a command",
    "labels": "Slurm has none; a comment or a wckey can be given in options",
    "spot": "name the site's preemptible partition or QOS instead",
}
_PERSONAL = frozenset(
    {"array", "begin", "chdir", "deadline", "dependency", "error", "exclusive", "hold", "input", "job-name", "output"}
    | {"mail-type", "mail-user", "nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "signal"}
)
_DECIDING = frozenset({"export", "input", "container", "ntasks-per-node", "ntasks-per-gpu", "ntasks-per-core"})
_JOB_ID = re.compile(r"(\d{1,10}(?:_\d{1,10})?)(?:;([\w.-]+))?", re.ASCII)


class SlurmBackend(BatchBackend[SlurmSettings]):
    max_script_bytes = MAX_SCRIPT_BYTES

    def __init__(self, settings: SlurmSettings) -> None:
        host = _host_for(settings)
        transport = RestTransport(settings) if settings.is_rest or host is None else CommandTransport(settings, host)
        super().__init__(host, transport, accounting=settings.accounting)
        self._admission = Admission(transport, self._tracker)
        self.capabilities = replace(
            self.capabilities, fields=self.capabilities.fields | _FIELDS, why_not=_WHY_NOT, personal_options=_PERSONAL
        )

    def deciding_options(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        return {name: value for name, value in apply_mapping({}, options).items() if name in _DECIDING}

    async def send(self, request: Request, job: Submission) -> tuple[str, str]:
        return await self._admission.submit(request, job.avoid_nodes)

    async def attach(self, native_id: str) -> JobRef:
        if not (match := _JOB_ID.fullmatch(native_id)):
            raise JobNotFound(f"{native_id!r} is not a Slurm job id, such as 41, 41_3 or 41;cluster")
        return JobRef("_".join(str(int(part)) for part in match[1].split("_"))).having(cluster=match[2] or "")


def _host_for(settings: SlurmSettings) -> Host | None:
    if settings.ssh_url:
        return ssh_host(settings.ssh_url, settings)
    return LocalHost(local_environment()) if settings.files or not settings.is_rest else None
