"""The base of a scheduler that is reached by its commands alone, and of its backend."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from gridjobs.backend import Submission
from gridjobs.families.batch.backend import BatchBackend
from gridjobs.families.batch.command_settings import CommandSettings
from gridjobs.families.batch.commands import Runner, Suite, failure, plain
from gridjobs.families.batch.draft import plain_name, plain_stem
from gridjobs.families.batch.records import R
from gridjobs.families.batch.scheduler import Q, Scheduler
from gridjobs.launch.directives import check_directives
from gridjobs.model import JobRef, JobSpec
from gridjobs.model.errors import JobNotFound
from gridjobs.transport.hosts import Host, LocalHost, ssh_host

C = TypeVar("C", bound=CommandSettings)


class CommandScheduler(Scheduler[C, R, Q]):
    """Its `request` starts from a `draft.Draft`."""

    suite: ClassVar[Suite]
    id_pattern = re.compile(r"\d{1,10}", re.ASCII)
    keeps_notes = True
    directive = ""
    """How the lines start that `read_header` reads."""

    def __init__(self, settings: C, host: Host) -> None:
        super().__init__(settings)
        self.runner = Runner(self.suite, host, settings.bin_dir)

    def job_name(self, job: Submission) -> str:
        return plain_name(job)

    def kept_name(self, name: str) -> str:
        return plain_stem(name)

    def read_header(self, spec: JobSpec, script: str | None = None) -> JobSpec:
        check_directives(spec, script, self.suite.title, self.directive)
        return spec

    async def release(self) -> str:
        return f"{self.suite.title} {await self.runner.release() or 'of an unknown release'}"

    async def user(self) -> str:
        return await self.runner.user(self.settings.address.username)

    async def clock(self) -> float | None:
        return await self.runner.clock()

    async def ask(self, argv: Sequence[str], doing: str, *, stdin: str = "", harmless: str = "") -> str:
        """Run a command and return what it printed. A failure that matches `harmless` is none."""
        done = await self.runner.run(argv, stdin=stdin)
        if done.code and not (harmless and re.search(harmless, done.out + done.err)):
            raise failure(self.suite, done, doing)
        return plain(done.out)


class CommandBackend(BatchBackend[C]):
    """A subclass names its scheduler, and says as in `Capabilities` what its jobs can ask for beyond the usual."""

    scheduler_type: ClassVar[type[CommandScheduler[Any, Any, Any]]]
    fields: ClassVar[frozenset[str]] = frozenset()
    why_not: ClassVar[dict[str, str]] = {}
    personal_options: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, settings: C) -> None:
        host = ssh_host(settings.url, settings) if settings.is_ssh else LocalHost()
        super().__init__(host, self.scheduler_type(settings, host), accounting=settings.accounting)
        fields = self.capabilities.fields | {"image", "secrets", "cpus", "memory", "tasks", "time_limit"} | self.fields
        self.capabilities = replace(
            self.capabilities, fields=fields, why_not=self.why_not, personal_options=self.personal_options
        )

    async def attach(self, native_id: str) -> JobRef:
        """Such schedulers write an element as `41.3`. A whole job of ours gets its own indices back."""
        job_id, dot, task = native_id.rpartition(".")
        is_element = bool(dot) and task.isdecimal() and self._lookup.is_id(job_id)
        if not (is_element or self._lookup.is_id(native_id)):
            raise JobNotFound(f"{native_id!r} is not the id of a job of {self.settings.title}, such as 41 or 41.3")
        if is_element:
            return JobRef(f"{job_id}_{int(task)}")
        await self._tracker.status([ref := JobRef(native_id)])
        return (await self._as_sent(ref, next(iter(self._tracker.jobs[ref].records), None)))[0]
