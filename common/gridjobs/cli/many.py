"""The commands on many jobs at once: list and cancel."""

from __future__ import annotations

import asyncio
import fnmatch
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import typer
from rich.console import Group
from rich.live import Live

from gridjobs.cli import exits
from gridjobs.cli.clusters import Where
from gridjobs.cli.finding import finding
from gridjobs.cli.flags import Json, Words, flag
from gridjobs.cli.pairs import pairs
from gridjobs.cli.tables import job_list, tally
from gridjobs.cli.terminal import Terminal, plain
from gridjobs.client import surveys
from gridjobs.client.cluster import Cluster
from gridjobs.client.targets import client_of
from gridjobs.concurrency import each
from gridjobs.lifecycle.wording import happened
from gridjobs.model import JobHandle, JobState, JobStatus
from gridjobs.model.errors import GridError, InvalidSpec, Unavailable
from gridjobs.model.filters import Page

_AT_ONCE = 64
# A table that is watched must not load the scheduler more than a wait does, nor look dead.
_SLOWEST_REFRESH = 15
_which = partial(flag, panel="Which jobs")


@dataclass(frozen=True)
class Selection:
    name: Annotated[str | None, _which("--name", "PATTERN", "A name, or a pattern such as 'sweep*'.")] = None
    state: Annotated[str | None, _which("--state", "STATE,...", f"Among {', '.join(JobState)}.")] = None
    run: Annotated[str | None, _which("--run", "RUN", "A flow run's id or name, or a DAG run as [DAG/]RUN_ID.")] = None
    since: Annotated[str | None, _which("--since", "WHEN", "Submitted since a time, or such as 2h ago.")] = None
    labels: Annotated[Words, _which("--label", "NAME=VALUE", "Only jobs with this label.")] = None
    filters: Annotated[Words, _which("--filter", "NAME=VALUE", "Any other filter, such as user=me.")] = None

    def __bool__(self) -> bool:
        return any(value is not None and value != [] for value in vars(self).values())

    @property
    def _is_pattern(self) -> bool:
        return any(mark in (self.name or "") for mark in "*?")

    def _for_the_cluster(self) -> dict[str, Any]:
        wanted: dict[str, Any] = {k.replace("-", "_"): value for k, value in pairs("--filter", self.filters).items()}
        if wanted.keys() & {"limit", "offset", "total"}:
            raise InvalidSpec("limit and offset are no filters; write --limit and --offset")
        for word in set(self.state.lower().split(",") if self.state else ()) - set(JobState):
            raise InvalidSpec(f"--state {word}: choose from {', '.join(JobState)}")
        name = None if self._is_pattern else self.name
        named = {"state": self.state and self.state.lower(), "name": name, "since": self.since}
        return wanted | {
            key: value for key, value in {**named, "labels": pairs("--label", self.labels)}.items() if value
        }

    async def jobs(
        self,
        cluster: Cluster,
        *,
        history: bool = False,
        limit: int | None = None,
        offset: int = 0,
        one_run: bool = False,
    ) -> Page:
        ask = cluster.history if history else cluster.jobs
        if not (self._is_pattern or self.run):
            return await ask(limit=limit, offset=offset, **self._for_the_cluster())
        if offset < 0 or (limit is not None and limit < 1):
            raise InvalidSpec("limit must be at least 1, and offset at least 0")
        if history and self.run:
            raise InvalidSpec("--run does not go with --history, as a cluster's history does not keep whose a job was")
        found: list[JobStatus] = await ask(limit=None, **self._for_the_cluster())
        if self.name and self._is_pattern:
            found = [job for job in found if fnmatch.fnmatchcase(job.name, self.name.replace("[", "[[]"))]
        if self.run:
            origins = await surveys.origins_of(client_of(cluster).session, found)
            ours = [(job, origin) for job, origin in zip(found, origins, strict=True) if self.run in _names_of(origin)]
            if one_run:
                _check_one_run(self.run, [origin for job, origin in ours if not job.state.ended])
            found = [job for job, _ in ours]
        page = Page(found[offset : None if limit is None else offset + limit])
        page.total = len(found)
        return page


def _names_of(origin: Mapping[str, str]) -> list[str]:
    """Return what a job's run may be called, with the most exact name first."""
    if "dag" in origin:
        run = f"{origin['dag']}/{origin.get('run')}"
        return [f"{origin.get('airflow')}/{run}", run, origin.get("run", "")]
    return [*origin.get("prefect", "").split("+"), origin.get("run", "")]


def _check_one_run(word: str, origins: list[dict[str, str]]) -> None:
    """The scheduled runs of all DAGs have the same id, and two flow runs may have the same name."""
    if len(exact := {_names_of(origin)[0] for origin in origins}) > 1:
        short = {_names_of(origin)[1] for origin in origins if "dag" in origin}
        choices = sorted(short if len(short) == len(exact) else exact)
        raise InvalidSpec(f"--run {word} fits several runs, so nothing was cancelled; write {' or '.join(choices)}")


async def listing(
    terminal: Terminal,
    where: Where,
    which: Selection,
    history: Annotated[bool, flag("--history", None, "Also jobs that ended long ago.")] = False,
    limit: Annotated[int, flag("--limit", "N", "The most jobs to show; by default 100, and 0 for all.")] = 100,
    offset: Annotated[int, flag("--offset", "N", "Jobs to skip.")] = 0,
    watch: Annotated[bool, flag("--watch -w", None, "Keep the table up to date until Ctrl-C.")] = False,
    as_json: Json = False,
) -> int:
    """List jobs, newest first."""
    async with where.one() as cluster:
        look = partial(which.jobs, cluster, history=history, limit=limit or None, offset=offset)
        statuses = await look()
        if watch:
            client = client_of(cluster)
            every = client.settings.poll_interval or min(client.session.backend.poll_interval, _SLOWEST_REFRESH)
            return await _watch(terminal, statuses, look, every, as_json=as_json)
    if as_json:
        terminal.json([item.to_dict() for item in statuses])
    elif not statuses:
        terminal.say("No jobs" if history else "No jobs; --history also shows those that ended long ago")
    else:
        terminal.table(job_list(statuses))
        if len(statuses) == limit and statuses.total != offset + limit:
            more = "There may be more" if statuses.total is None else f"There are {statuses.total:,} in all"
            terminal.say(f"{more}: --offset {offset + limit} goes on, and --limit 0 shows all")
    return 0


async def _watch(
    terminal: Terminal, jobs: Page, look: Callable[[], Awaitable[Page]], every: float, *, as_json: bool
) -> int:
    """Redraw the table on a terminal. Elsewhere, print it again whenever a job has changed."""
    is_live, shown, trouble = terminal.out.is_terminal and not as_json, None, ""
    live = Live(console=terminal.out, auto_refresh=False)
    try:
        while not terminal.reader_left:
            states = [(str(job.handle), job.state, job.reason) for job in jobs]
            if is_live:
                live.start()
                live.update(Group(plain(trouble or tally(jobs), "bold"), job_list(jobs)), refresh=True)
            elif states != shown and as_json:
                terminal.json([job.to_dict() for job in jobs])
            elif states != shown:
                terminal.lines([""] * (shown is not None) + [tally(jobs)])
                terminal.table(job_list(jobs))
            shown = states
            await asyncio.sleep(every)
            try:
                jobs, trouble = await look(), ""
            except Unavailable as error:
                if not (is_live or trouble):
                    terminal.say(f"Not up to date: {error}", "yellow")
                trouble = f"Not up to date: {error}"
    finally:
        live.stop()
    return 0


async def cancel(
    terminal: Terminal,
    where: Where,
    which: Selection,
    jobs: Annotated[Words, typer.Argument(metavar="[JOB]...", help="Handles or ids.", show_default=False)] = None,
    yes: Annotated[bool, flag("--yes -y", None, "Cancel the jobs that the filters find without asking.")] = False,
    as_json: Json = False,
) -> int:
    """Ask for jobs to end: those named, or those that the filters find. One that cannot be found spares no other."""
    if bool(jobs) == bool(which):
        raise InvalidSpec(
            "Name the jobs to cancel, or find them with filters such as --name 'sweep*'" + ", but not both" * bool(jobs)
        )
    if "" in vars(which).values():
        raise InvalidSpec("A filter is empty, which would cancel every job; for that, write --name '*'")

    async def cancel_one(found: Awaitable[tuple[Cluster, JobHandle]]) -> bool:
        try:
            cluster, handle = await found
            before = await client_of(cluster).status(handle)
            if not before.state.ended:
                await cluster.cancel(handle)
        except GridError as error:
            terminal.error(str(error))
            return False
        if as_json:
            terminal.json({"id": handle.id, "handle": str(handle), "was": before.state})
        elif before.state.ended:
            terminal.say(f"Job {handle.id} has ended already: it {happened(before)}", "")
        else:
            terminal.say(f"Asked for job {handle.id} to be cancelled", "")
        return True

    if jobs:
        async with finding(where) as finder:
            asked = await each(lambda word: cancel_one(finder.find(word)), jobs, _AT_ONCE)
        return 0 if all(asked) else exits.OUR_ERROR

    async def as_listed(job: JobStatus) -> tuple[Cluster, JobHandle]:
        return cluster, job.handle

    async with where.one() as cluster:
        live = [job for job in await which.jobs(cluster, one_run=True) if not job.state.ended]
        if not live:
            terminal.say("No queued or running job fits", "")
            return 0
        terminal.table(job_list(live), aside=True)
        count = f"{len(live):,} job{'s' * (len(live) > 1)} on {next(iter(where.chosen()))}"
        if not (yes or terminal.agrees(f"Cancel {count}?")):
            terminal.error("Nothing was cancelled" + ("" if sys.stdin.isatty() else f"; --yes cancels {count}"))
            return 1
        # Only those that were shown: a job that has come since is not covered by the answer.
        asked = await each(lambda job: cancel_one(as_listed(job)), live, _AT_ONCE)
    return 0 if all(asked) else exits.OUR_ERROR
