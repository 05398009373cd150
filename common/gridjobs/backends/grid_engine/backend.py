"""Grid Engine's calls, through qsub, qstat, qacct, qdel, qhold, qrls and qconf."""

from __future__ import annotations

import asyncio
import contextlib
import posixpath
import re
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from gridjobs.backend import Submission
from gridjobs.backends.grid_engine import decode, options
from gridjobs.backends.grid_engine.capacity import capacity_of
from gridjobs.backends.grid_engine.decode import Record
from gridjobs.backends.grid_engine.request import Request, numbering, translate
from gridjobs.backends.grid_engine.settings import GridEngineSettings
from gridjobs.concurrency import each
from gridjobs.families.batch.command_scheduler import CommandBackend, CommandScheduler
from gridjobs.families.batch.commands import Suite, batches, failure, plain
from gridjobs.families.batch.request import Site, path_in
from gridjobs.families.batch.scheduler import NoAccounting, RecordOf, Search
from gridjobs.model import Capacity, JobRef, JobSpec
from gridjobs.model.errors import GridError, NoRoom, Rejected, Unavailable
from gridjobs.transport.hosts import Host

_HINTS = {
    "no suitable queues": "no queue could ever run it; if one could, give the option w as 'n'",
    "parallel environment": "the script's -pe, or else the setting parallel_environment, must be one of `qconf -spl`",
    "unknown resource": "each -l, and the settings memory_resource and gpu_resource, must be among `qconf -sc`",
}
_MOST_TASKS = 75_000


def error_from(words: str, doing: str) -> GridError:
    message = f"Grid Engine would not {doing}: {words}"
    if re.search(r"failed receiving gdi|failed to receive|timeout|reading answer list", words):
        return Unavailable(message, maybe_done=True)
    if re.search(r"unable to (contact|send message to) qmaster|commlib error", words):
        return Unavailable(message, maybe_done="Connection refused" not in words and "can't connect" not in words)
    if re.search(r"only \d+ jobs are allowed", words, re.IGNORECASE):
        return NoRoom(message)
    return Rejected("; ".join([message, *(hint for sign, hint in _HINTS.items() if sign in words)]))


class GridEngine(CommandScheduler[GridEngineSettings, Record, Request]):
    suite = Suite(
        title="Grid Engine",
        scheme="gridengine",
        probe=("qstat", "-help"),
        release=r"(?m)^[A-Z/]*GE\S* (\d\S*)",
        complaint=re.compile(r"^(?:Unable to run job|(?:critical )?error|denied|qsub): *(.+)", re.MULTILINE),
        error=error_from,
        prefix=("env", "TZ=UTC", "LC_ALL=C"),
    )
    actions = frozenset({"hold", "release", "history", "capacity"})
    directive = "#$"
    filters = ("user", "partition")
    # The file appears only with the first job that ends, also after it has been rotated.
    no_history_seconds = 5.0
    fate = staticmethod(decode.fate)
    _per_job: frozenset[str] | None = None

    def request(self, job: Submission, site: Site, script: str | None = None) -> Request:
        return translate(job, self.settings, site, script)

    def render(self, request: Request) -> dict[str, Any]:
        return {"command": request.command(), "script": request.script}

    def numbering(self, spec: JobSpec, site: Site) -> str:
        return numbering(spec)

    def read_header(self, spec: JobSpec, script: str | None = None) -> JobSpec:
        super().read_header(spec, script)
        written = options.of_script(script or spec.script or "")
        written |= options.of_mapping(spec.options.get(self.settings.backend_name, {}))
        said, given = options.fields_of(written, self.settings, spec.ranks), spec.given()
        lifted = {name: value for name, value in said.items() if name not in given}
        return spec.replace(**lifted) if lifted else spec

    async def _configuration(self, switch: str) -> str:
        """Some sites keep qconf from their users."""
        try:
            return await self.ask(["qconf", switch], "show its configuration", harmless="not found|No such file")
        except Rejected:
            return ""

    async def submit(self, request: Request) -> tuple[str, str]:
        if self._per_job is None and request.totals and request.slots > 1:
            rows = map(str.split, (await self._configuration("-sc")).splitlines())
            self._per_job = frozenset(name for row in rows if row[5:6] in (["JOB"], ["HOST"]) for name in row[:2])
        command = request.command(self._per_job or frozenset())
        out = await self.ask(command, "take the job", stdin=request.script)
        # A number of a site's banner could pass for the id, which the look-up by key then finds.
        if len(ids := re.findall(r"^(\d+)(?:\.\d+-\d+:\d+)?$", out, re.MULTILINE)) != 1:
            raise Unavailable(f"qsub named no job: {' '.join(out.split())[-300:]}", maybe_done=True)
        return ids[0], ""

    async def live(self, user: str | None, cluster: str) -> list[Record]:
        text = await self.ask(["qstat", "-xml", "-r", "-s", "prs", "-u", user or "*"], "report on jobs")
        return await asyncio.to_thread(lambda: list(decode.queue(text)))

    async def current(self, ids: Collection[str], cluster: str) -> Mapping[str, Sequence[Record]]:
        found = dict(await super().current(ids, cluster))
        for job_id in [job_id for job_id, records in found.items() if any(record.parked for record in records)]:
            reasons = re.findall(
                r"^error reason +\d+: +(?:.*?\]: )?(?:error: )?(.+)", await self._details(job_id), re.M
            )
            reason = f"Grid Engine has parked it (Eqw): {reasons[0] if reasons else 'no reason is given'}"
            found[job_id] = [replace(record, reason=reason) if record.parked else record for record in found[job_id]]
        return found

    async def _details(self, job_id: str) -> str:
        return await self.ask(["qstat", "-j", job_id], "report on a job", harmless="do not exist")

    async def comments(self) -> Mapping[str, str]:
        ids = {record.id for record in await self.named("") if record.token}
        text = "".join([await self._details(",".join(batch)) for batch in batches(ids)])
        jobs = (
            re.search(r"^job_number: +(\d+).*^context: +([^\n]*)", job, re.S | re.M) for job in text.split("=====\n")
        )
        return {found[1]: found[2].replace(";", ",") for found in jobs if found}

    async def _accounted(self, selection: Sequence[str]) -> list[Record]:
        done = await self.runner.run(["qacct", *selection], timeout=300)
        if done.code == 127 or re.search("accounting: (No such file|Permission denied)", done.out + done.err):
            raise NoAccounting
        if done.code and not re.search(r"not found|no jobs running since", done.out + done.err):
            raise failure(self.suite, done, "read its accounting")
        return await asyncio.to_thread(lambda: list(decode.past(plain(done.out), self.settings.memory_resource)))

    async def ended(self, ids: Collection[str], cluster: str) -> list[Record]:
        """qacct takes one id, and reads its whole file each time."""
        user = await self.user()
        several = ["-j", *(["-o", user] if user else [])]
        records = await self._accounted(["-j", *ids] if len(ids) == 1 else several)
        return [record for record in records if record.id in ids]

    async def history(self, search: Search) -> list[Record]:
        since = time.strftime("%Y%m%d%H%M", time.gmtime(max(await self.now() - search.age, 0)))
        pattern = search.names if len(search.names) == 1 else ["*-g1*"] * bool(search.names)
        return await self._accounted(["-b", since, *(["-o", search.user] if search.user else []), "-j", *pattern])

    async def cancel(self, ids: Sequence[str], cluster: str) -> Mapping[str, GridError]:
        refusals: dict[str, GridError] = {}
        for batch in batches([job_id.replace("_", ".") for job_id in ids]):
            said = await self.ask(["qdel", *batch], "cancel jobs", harmless="does not exist|privileges|in deletion")
            for words, job_id in re.findall(r'^(.*privileges.*?"?(\d+)"?)$', said, re.MULTILINE):
                refusals[job_id] = error_from(words, f"cancel job {job_id}")
        return refusals

    async def control(self, action: str, job_id: str, cluster: str) -> None:
        await self.ask(["qhold" if action == "hold" else "qrls", job_id.replace("_", ".")], f"{action} job {job_id}")

    async def output_files(
        self, host: Host, record_of: RecordOf, ref: JobRef, element: int | None
    ) -> tuple[list[str], bool]:
        if not ref.get("log"):
            return await super().output_files(host, record_of, ref, element)
        marks = {"{id}": ref.id, "{element}": str(element), "{user}": await self.user()}

        async def path_of(pair: tuple[str, str]) -> str:
            """As the job's script has chosen it."""
            path = path_in(ref, re.sub("|".join(marks), lambda found: marks[found[0]], pair[1]))
            usual = f"{ref.get('log')}.{pair[0]}{ref.id}" + ("" if element is None else f".{element}")
            if await host.real(path):
                path = posixpath.join(path, usual)
            elif element is not None and "{element}" not in pair[1]:
                return path_in(ref, usual)
            with contextlib.suppress(Rejected):
                return path_in(ref, usual) if await host.read(path_in(ref, usual), 0, 1) else path
            return path

        named = [pair for pair in (("o", ref.get("out")), ("e", ref.get("err"))) if pair[1] not in ("", "/dev/null")]
        return list(dict.fromkeys(await each(path_of, named))), False

    async def capacity(self) -> Capacity:
        names = ["h_rt", "mem_total", "mem_free", self.settings.gpu_resource]
        text = await self.ask(["qstat", "-xml", "-f", "-u", "nobody", "-F", ",".join(names)], "list its queues")
        return capacity_of(decode.document(text), self.settings.gpu_resource)

    async def max_array_size(self) -> int:
        found = re.search(r"^max_aj_tasks +(\d+)", await self._configuration("-sconf"), re.MULTILINE)
        return (int(found[1]) if found else 0) or _MOST_TASKS


class GridEngineBackend(CommandBackend[GridEngineSettings]):
    scheduler_type = GridEngine
    usage_lags = True
    fields = frozenset({"gpus", "gpu_type", "nodes", "partition", "account"})
    why_not: ClassVar[dict[str, str]] = {"disk": "give the site's own resource among the options, under l"}
    personal_options = frozenset({"N", "o", "e", "j", "t", "tc", "pe", "wd", "a", "h", "hold-jid", "m", "M", "i", "S"})

    def deciding_options(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        return {name: value for name, value in options.items() if name.removeprefix("-") in ("v", "i", "S")}
