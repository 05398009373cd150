"""HTCondor's calls, through condor_submit, condor_q, condor_history, condor_rm and their kin."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from gridjobs.backend import Submission
from gridjobs.backends.htcondor import decode
from gridjobs.backends.htcondor.decode import Ad, Record
from gridjobs.backends.htcondor.request import Request, translate
from gridjobs.backends.htcondor.settings import HTCondorSettings
from gridjobs.families.batch.command_scheduler import CommandBackend, CommandScheduler
from gridjobs.families.batch.commands import Suite, batches, failure
from gridjobs.families.batch.records import FROM_ZERO
from gridjobs.families.batch.request import Site
from gridjobs.families.batch.scheduler import NoAccounting, Search
from gridjobs.model import Capacity, JobSpec
from gridjobs.model.array import MAX_ELEMENTS
from gridjobs.model.errors import GridError, InvalidSpec, NoRoom, Rejected, Unavailable
from gridjobs.transport.hosts import Host

# The history is in the order of leaving the queue, which comes a while after a job's last change of state.
_HISTORY_SLACK = 3600
_GONE = "Couldn't find|not found|already marked|already completed"


def error_from(words: str, doing: str) -> GridError:
    message = f"HTCondor would not {doing}: {words}"
    if re.search(r"MAX_JOBS_(PER_OWNER|SUBMITTED)", words):
        return NoRoom(message)
    if re.search(r"Failed to connect|Can't find address|Couldn't contact", words, re.IGNORECASE):
        return Unavailable(message)
    if re.search(r"Failed to fetch|communication error|timed? ?out|errno ?= ?110|into the queue\.?$", words):
        return Unavailable(message, maybe_done=True)
    return Rejected(message + ("; HTCondor takes no jobs from root" if "allocate a cluster id" in words else ""))


def _among(attribute: str, values: Sequence[str]) -> str:
    return f"member({attribute}, {{{','.join(values)}}})"


def _owned_by(user: str | None) -> str:
    """`==` would ignore case."""
    return 'Owner =?= "{}"'.format(re.sub(r'["\\]', "", user)) if user else "true"


class HTCondor(CommandScheduler[HTCondorSettings, Record, Request]):
    suite = Suite(
        title="HTCondor",
        scheme="htcondor",
        probe=("condor_version",),
        release=r"CondorVersion: (\S+)",
        complaint=re.compile(r"^(?:ERROR|Error|--(?= Failed))[: ]+(.+)(\n\t.+)?", re.MULTILINE),
        error=error_from,
    )
    actions = frozenset({"hold", "release", "history", "capacity"})
    filters = ("user", "account")
    fate = staticmethod(decode.fate)

    def __init__(self, settings: HTCondorSettings, host: Host) -> None:
        super().__init__(settings, host)
        self._known_lines: set[str] = set()

    def request(self, job: Submission, site: Site, script: str | None = None) -> Request:
        return translate(job, self.settings, site)

    def render(self, request: Request) -> dict[str, Any]:
        return {"description": request.description, "script": request.script}

    def numbering(self, spec: JobSpec, site: Site) -> str:
        return FROM_ZERO * bool(spec.array)

    async def _check_lines(self, request: Request) -> None:
        """condor_submit only warns of a command that it does not know, and queues the job without."""
        done = await self.runner.run(["condor_submit", "-dry-run", "/dev/null", "-"], stdin=request.description)
        for name in re.findall(r"the line '(\S+) =.* was unused", done.out + done.err):
            if name in request.native:
                raise InvalidSpec(f"Invalid options for htcondor: it has no submit command {name!r}")
        self._known_lines |= request.native if done.code == 0 else frozenset()

    async def submit(self, request: Request) -> tuple[str, str]:
        if not request.native <= self._known_lines:
            await self._check_lines(request)
        out = await self.ask(["condor_submit", "-terse", "-"], "take the job", stdin=request.description)
        if not (found := re.search(r"^(\d+)\.0 - \1\.\d+$", out, re.MULTILINE)):
            raise Unavailable(f"condor_submit named no job: {' '.join(out.split())[-300:]}", maybe_done=True)
        return found[1], ""

    async def _ads(self, argv: Sequence[str], doing: str, attributes: str = decode.JOB_ATTRIBUTES) -> list[Ad]:
        done = await self.runner.run([*argv, "-json", "-attributes", attributes], timeout=300)
        if argv[0] == "condor_history" and (done.code == 127 or "No history file is defined" in done.out + done.err):
            raise NoAccounting
        if done.code or re.search(r"^(-- Failed|Error)", done.err, re.MULTILINE):
            raise failure(self.suite, done, doing)
        return await asyncio.to_thread(decode.ads, done.out)

    async def live(self, user: str | None, cluster: str) -> list[Record]:
        argv = ["condor_q", "-allusers", "-constraint", _owned_by(user)]
        # In this order, an element that enters the queue meanwhile is seen twice rather than never.
        factories = await self._ads([*argv, "-factory"], "report on arrays")
        jobs = [decode.record(ad, is_past=False) for ad in await self._ads(argv, "report on jobs")]
        return [*(record for factory in factories for record in decode.unmade(factory)), *jobs]

    async def _past(self, constraint: str, *more: str) -> list[Record]:
        ads = await self._ads(["condor_history", "-constraint", constraint, *more], "read its history")
        return [decode.record(ad, is_past=True) for ad in reversed(ads)]

    async def ended(self, ids: Collection[str], cluster: str) -> list[Record]:
        return [record for batch in batches(ids) for record in await self._past(_among("ClusterId", batch))]

    async def history(self, search: Search) -> list[Record]:
        since = ("-since", f"EnteredCurrentStatus < {max(int(await self.now() - search.age - _HISTORY_SLACK), 1)}")
        named = [_among("JobBatchName", batch) for batch in batches([f'"{name}"' for name in search.names])]
        found = [await self._past(f"{_owned_by(search.user)} && {names}", *since) for names in named or ["true"]]
        return [record for records in found for record in records]

    async def comments(self) -> Mapping[str, str]:
        ads = await self._ads(["condor_q"], "report on jobs", "ClusterId,GridOrigin")
        return {str(ad["ClusterId"]): ad.get("GridOrigin", "") for ad in ads}

    async def cancel(self, ids: Sequence[str], cluster: str) -> Mapping[str, GridError]:
        for batch in batches([job_id.replace("_", ".") for job_id in ids]):
            await self.ask(["condor_rm", *batch], "cancel jobs", harmless=_GONE)
        return {}

    async def control(self, action: str, job_id: str, cluster: str) -> None:
        """A hold would kill what is running, so it is only for what waits."""
        cluster_id, _, task = job_id.partition("_")
        status = decode.IDLE if action == "hold" else decode.HELD
        which = f"ClusterId == {cluster_id} && JobStatus == {status}" + (f" && ProcId == {task}" if task else "")
        if not task:
            marking = ["condor_qedit", cluster_id, "GridHeld", str(action == "hold").lower()]
            await self.ask(marking, f"{action} job {job_id}", harmless=_GONE)
        await self.ask([f"condor_{action}", "-constraint", which], f"{action} job {job_id}", harmless=_GONE)

    async def capacity(self) -> Capacity:
        return decode.capacity_of(await self._ads(["condor_status"], "list its machines", decode.SLOT_ATTRIBUTES))

    async def max_array_size(self) -> int:
        return MAX_ELEMENTS


class HTCondorBackend(CommandBackend[HTCondorSettings]):
    scheduler_type = HTCondor
    fields = frozenset({"gpus", "gpu_type", "disk", "account"})
    why_not: ClassVar[dict[str, str]] = {
        "partition": "HTCondor has none; pick machines with the option requirements",
        "nodes": "a job's ranks share one machine, as the parallel universe is not used",
    }
    personal_options = frozenset({"hold", "input", "log", "notification", "notify-user", "deferral-time"})

    def deciding_options(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        return {name: value for name, value in options.items() if name.lower() in ("environment", "input")}
