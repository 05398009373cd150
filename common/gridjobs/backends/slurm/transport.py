"""The calls that Slurm answers, whether by REST or by its commands. A transport holds no policy."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import re
from abc import abstractmethod

from gridjobs.backend import Submission
from gridjobs.backends.slurm import sbatch, states
from gridjobs.backends.slurm.capacity import capacity_of
from gridjobs.backends.slurm.output_files import output_files
from gridjobs.backends.slurm.records import Association, Node, Partition, Record
from gridjobs.backends.slurm.request import Request, full_name, translate
from gridjobs.backends.slurm.settings import SlurmSettings
from gridjobs.families.batch.request import Site
from gridjobs.families.batch.scheduler import Scheduler
from gridjobs.model import Capacity, JobSpec
from gridjobs.model.errors import GridError, JobNotFound, NoRoom, Rejected, Unavailable, Unsupported

log = logging.getLogger(__name__)
_NOT_SENT = re.compile(r"unable to contact slurm controller \(connect|connection refused|in standby mode", re.I)
# Whatever else sbatch said on the way, the job may have been queued.
_NO_ANSWER = re.compile(r"socket timed out|zero bytes were|unexpected message received", re.IGNORECASE)
_OUTAGE = re.compile(
    r"unable to contact|communication \w+ failure|message (send|receive) failure"
    r"|connection (reset|timed out|closed)|temporarily (unavailable|disabled|unable)|try again later|rate limit|backoff"
    r"|unable to connect|problem talking to the database|persistent connection|transport endpoint|broken pipe"
    r"|munge (en|de)code failed|unable to establish control",
    re.IGNORECASE,
)
_FULL = re.compile(r"Submit\w*Limit|MaxSubmit|unable to create job record|job queue full", re.IGNORECASE)
_DEFAULT_LOG = re.compile(r"slurm-([1-9]\d{0,7})(?:_\d+)?\.out", re.ASCII)
_HINTS = {
    "invalid partition": "capacity() lists the partitions",
    "invalid job array": "if the site's MaxArraySize is lower than it seemed, set max_array_size",
    "node configuration is not available": "no node of the partition has what the job asks for",
}


def error_from(words: str, doing: str) -> GridError:
    """Return the error that Slurm's own words stand for; they are the same over every transport."""
    message = f"Slurm could not {doing}: {words}"
    if _NO_ANSWER.search(words):
        return Unavailable(message, maybe_done=True)
    if _FULL.search(words):
        return NoRoom(message)
    if _NOT_SENT.search(words) or _OUTAGE.search(words):
        return Unavailable(message, maybe_done=not _NOT_SENT.search(words))
    if "invalid job id" in words.lower():
        return JobNotFound(message)
    hint = next((f"; {hint}" for cause, hint in _HINTS.items() if cause in words.lower()), "")
    return Rejected(f"Slurm refused to {doing}: {words}{hint}")


class Transport(Scheduler[SlurmSettings, Record, Request]):
    """What is the same over REST and by commands. A cluster's name is as for `sbatch -M`."""

    id_pattern = re.compile(r"\d+", re.ASCII)
    filters = ("user", "group", "account", "partition", "qos", "reservation", "wckey", "constraints", "cluster")

    told_by_history = (*Scheduler.told_by_history, "cancelled_by", "failed_step", "unlaunched")
    _notice = ""

    fate = staticmethod(states.fate)
    job_name = staticmethod(full_name)
    output_files = staticmethod(output_files)

    def request(self, job: Submission, site: Site, script: str | None = None) -> Request:
        return translate(job, self.settings, site, script)

    def read_header(self, spec: JobSpec, script: str | None = None) -> JobSpec:
        return sbatch.lift(spec, self.settings.defaults, script)

    def job_of_log(self, file_name: str) -> str:
        return found[1] if (found := _DEFAULT_LOG.fullmatch(file_name)) else ""

    def clusters_of(self, job: Submission) -> str:
        return str(sbatch.job_options(job.spec, job.options, self.settings.defaults)[0].get("clusters", ""))

    @abstractmethod
    async def machines(self) -> tuple[list[Partition], list[Node]]: ...

    @abstractmethod
    async def submit_limits(self) -> list[Association]: ...

    async def completed(self, request: Request) -> Request:
        """Add what the site gives every job that leaves it open."""
        return request

    def pass_on(self, notice: str) -> None:
        """Log what the site said as it took a job, unless it said the same of the one before."""
        if notice and notice != self._notice:
            log.warning("Slurm says: %s", notice)
        self._notice = notice or self._notice

    async def shown_machines(self) -> tuple[list[Partition], list[Node]]:
        try:
            return await self.machines()
        except Rejected as error:
            raise Unsupported(f"This site does not show its nodes, so its capacity is unknown: {error}") from None

    async def capacity(self) -> Capacity:
        return await asyncio.to_thread(capacity_of, *await self.shown_machines())

    async def sign_in(self) -> str:
        with contextlib.suppress(Unsupported):
            return f"partitions: {', '.join(partition.name for partition in (await self.shown_machines())[0])}"
        return await super().sign_in()
