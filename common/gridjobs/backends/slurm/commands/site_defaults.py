"""The options that a site sets for sbatch by variables, such as `SBATCH_ACCOUNT`."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import replace

from gridjobs.backends.slurm.request import Request
from gridjobs.backends.slurm.sbatch.options import Options, apply_mapping, overlay
from gridjobs.model.errors import InvalidSpec
from gridjobs.transport.hosts import Host, LocalHost, notes

log = logging.getLogger(__name__)
# Of the rest, some would undo our own options, as those for arrays, output files and waiting.
OPTIONS = {
    "SBATCH_ACCOUNT": "account",
    "SLURM_CLUSTERS": "clusters",
    "SBATCH_CLUSTERS": "clusters",
    "SBATCH_CONSTRAINT": "constraint",
    "SBATCH_GRES": "gres",
    "SBATCH_GRES_FLAGS": "gres-flags",
    "SBATCH_MEM_PER_CPU": "mem-per-cpu",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_PARTITION": "partition",
    "SBATCH_QOS": "qos",
    "SBATCH_RESERVATION": "reservation",
    "SBATCH_TIMELIMIT": "time",
    "SBATCH_WCKEY": "wckey",
}


async def variables_on(host: Host) -> dict[str, str]:
    """Return ours on this host, unless they are an enclosing job's, and elsewhere those of a login."""
    if isinstance(host, LocalHost):
        return {} if "SLURM_JOB_ID" in os.environ else {name: os.environ[name] for name in OPTIONS.keys() & os.environ}
    subject = f"{host.identity} sbatch's variables"
    if (known := notes.recall(subject)) is None:
        printed = (await host.run(["env"], login=True)).out
        known = dict(re.findall(rf"^({'|'.join(OPTIONS)})=(.+)$", printed, re.MULTILINE))
        notes.note(subject, known)
    return dict(known)


class SiteDefaults:
    def __init__(self, variables: Mapping[str, str]) -> None:
        self._options: Options = {}
        self._unsaid: dict[str, str] = {}
        for variable in (name for name in OPTIONS if variables.get(name)):
            with contextlib.suppress(InvalidSpec):
                self._options = apply_mapping(self._options, {OPTIONS[variable]: variables[variable]})
                self._unsaid[OPTIONS[variable]] = f"{variable}={variables[variable]}"

    def under(self, request: Request) -> Request:
        """Fill in what the request leaves open, and say so once."""
        components = [overlay(self._options, own) for own in request.components]
        for name in components[0].keys() - request.options.keys():
            if said := self._unsaid.pop(name, ""):
                log.warning("Jobs that do not set --%s get the site's %s; see the setting site_defaults", name, said)
        return replace(request, components=components)
