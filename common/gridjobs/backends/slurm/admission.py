"""Sends a request, after fitting it to what is on the cluster now."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Sequence

from gridjobs.backends.slurm.capacity import is_usable
from gridjobs.backends.slurm.records import Association
from gridjobs.backends.slurm.request import Request
from gridjobs.backends.slurm.sbatch.values import split_array
from gridjobs.backends.slurm.transport import Transport
from gridjobs.concurrency import Batcher
from gridjobs.families.batch.tracker import Tracker
from gridjobs.model import JobRef, JobState
from gridjobs.model.errors import GridError, NoRoom, Rejected, Unsupported

_ON_OUTCOME = re.compile(r"(afterok|afternotok|afterany)((?::\d+)+)", re.ASCII)
# Many jobs may wait for room, and the queue is not listed for each of them.
_BUSY_SECONDS = 30.0


class Admission:
    def __init__(self, transport: Transport, tracker: Tracker) -> None:
        self._transport = transport
        self._tracker = tracker
        self._busy_until = 0.0
        self._limits: tuple[float, list[Association]] = 0.0, []
        self._any_live: Batcher[None, bool] = Batcher(self._has_live_jobs)

    async def submit(self, request: Request, avoid: Sequence[str]) -> tuple[str, str]:
        request = await self._transport.completed(request)
        if "dependency" in request.options:
            request = await self._without_purged_dependencies(request)
        if avoid and (excluded := await self._avoidable(request, avoid)):
            # Avoiding a node is a wish: a job that cannot do without it goes there all the same.
            with contextlib.suppress(Rejected):
                return await self._send(request.with_option("exclude", excluded))
        return await self._send(request)

    async def _send(self, request: Request) -> tuple[str, str]:
        """A limit that is reached while none of the user's jobs is queued will never let this one in."""
        try:
            return await self._transport.submit(request)
        except NoRoom as error:
            if (limit := await self._limit_for(request)) == 0:
                raise Rejected(f"The site lets this account submit no jobs: {error}") from None
            if limit is not None and limit < len(split_array(str(request.options.get("array", "0-0")))[0]):
                raise Rejected(f"The job alone is above the site's limit of {limit} submitted jobs: {error}") from None
            if not re.search("MaxSubmit|accounting/QOS", str(error)) or "Grp" in str(error):
                raise
            if await self._any_live.ask([]):
                raise
        try:
            return await self._transport.submit(request)
        except NoRoom as error:
            if await self._any_live.ask([]):
                raise
            raise Rejected(f"The job alone is above the site's limit on submitted jobs: {error}") from None

    async def _limit_for(self, request: Request) -> int | None:
        """Return the lowest limit on submitted jobs of the job's account and those above it, if that can be seen."""
        if time.monotonic() >= self._limits[0]:
            self._limits = time.monotonic() + _BUSY_SECONDS, []
            with contextlib.suppress(GridError):
                self._limits = self._limits[0], await self._transport.submit_limits()
        user, named, rows = await self._transport.user(), request.options.get("account"), self._limits[1]
        chain = [row for row in rows if row.user == user and (row.account == named if named else row.is_default)][:1]
        accounts = {row.account: row for row in rows if not row.user}
        while chain and (above := accounts.pop(chain[-1].account if chain[-1].user else chain[-1].parent, None)):
            chain.append(above)
        return min((row.limit for row in chain if row.limit is not None), default=None)

    async def _has_live_jobs(self, _: list[None]) -> bool:
        if time.monotonic() >= self._busy_until:
            records = await self._transport.live(await self._transport.user() or None, "")
            if all(record.is_over for record in records):
                return False
            self._busy_until = time.monotonic() + _BUSY_SECONDS
        return True

    async def _avoidable(self, request: Request, avoid: Sequence[str]) -> str:
        options = request.options
        if "nodelist" in options or "clusters" in options:
            return ""
        try:
            partitions, nodes = await self._transport.shown_machines()
        except Unsupported:
            return ",".join(filter(None, (str(options.get("exclude", "")), *avoid)))
        named = str(options.get("partition", "")).split(",")
        chosen = {p.name for p in partitions if (p.name in named if any(named) else p.default is not False)}
        usable = {node.name for node in nodes if is_usable(node) and chosen.intersection(node.partitions)}
        least = re.match(r"\d+", str(options.get("nodes", "1")))
        if len(usable - set(avoid)) < int(least[0] if least else 1):
            return ""
        known = {node.name for node in nodes}
        return ",".join(filter(None, (str(options.get("exclude", "")), *(name for name in avoid if name in known))))

    async def _without_purged_dependencies(self, request: Request) -> Request:
        """Settle dependencies on jobs that have left the controller: by release, it refuses them or calls them met."""
        wanted, cluster = str(request.options["dependency"]), str(request.options.get("clusters", ""))
        if "?" in wanted or "," in cluster:
            return request
        kept = []
        for item in wanted.split(","):
            if match := _ON_OUTCOME.fullmatch(item):
                ids = await self._still_known(match[1], match[2].split(":")[1:], cluster)
                item = ":".join([match[1], *ids]) if ids else ""
            kept.append(item)
        return request.with_option("dependency", ",".join(filter(None, kept)))

    async def _still_known(self, kind: str, ids: list[str], cluster: str) -> list[str]:
        present = await self._transport.current(ids, cluster)
        gone = [JobRef(job_id).having(cluster=cluster) for job_id in ids if job_id not in present]
        answers = await self._tracker.status(gone) if gone and kind != "afterany" else {}
        for ref in gone if kind != "afterany" else ():
            answer = answers.get(ref)
            if isinstance(answer, GridError):
                raise answer
            if answer is None:
                raise Rejected(f"The job depends on job {ref.id} ({kind}), which Slurm does not know")
            if (answer.state is JobState.SUCCEEDED) != (kind == "afterok"):
                raise Rejected(f"The job could never start: it depends on job {ref.id} ({kind}), which {answer.state}")
        return [job_id for job_id in ids if job_id in present]
