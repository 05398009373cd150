"""The commands on jobs that exist: status, wait, logs, cancel and list. Only `cancel` changes one."""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
from typing import Annotated, Any

import typer

from gridjobs.cli import exits
from gridjobs.cli.clusters import Where
from gridjobs.cli.flags import Json, Quiet, Words, flag
from gridjobs.cli.pairs import pairs
from gridjobs.cli.progress import Progress
from gridjobs.cli.tables import job_details, job_list
from gridjobs.cli.terminal import Terminal
from gridjobs.client.cluster import Cluster
from gridjobs.client.inner import ClusterClient
from gridjobs.client.targets import client_of
from gridjobs.concurrency import each
from gridjobs.lifecycle.report import Reporter
from gridjobs.lifecycle.standalone import account_of, observe
from gridjobs.lifecycle.steps import Done
from gridjobs.lifecycle.wording import happened, usage_summary
from gridjobs.model import JobHandle, JobState, parse_seconds
from gridjobs.model.errors import GridError, InvalidSettings, InvalidSpec

_JOB_HELP = "A handle, or the cluster's own id."
Jobs = Annotated[list[str], typer.Argument(metavar="JOB...", help=_JOB_HELP, show_default=False)]
# Enough at once that the status calls of all the jobs that anyone would name are made together.
_AT_ONCE = 10_000


async def _handle(cluster: Cluster, word: str) -> JobHandle:
    if not re.match(r"grid\d+:", word.strip()):
        return await cluster.attach(word)
    handle = JobHandle.parse(word)
    try:
        return client_of(cluster).own(handle)
    except InvalidSettings as error:
        raise InvalidSettings(f"{error}; name its cluster with --on") from None


async def _handles(cluster: Cluster, words: list[str]) -> list[JobHandle]:
    return await each(lambda word: _handle(cluster, word), words, _AT_ONCE)


async def status(terminal: Terminal, jobs: Jobs, where: Where, as_json: Json = False) -> int:
    """Show where jobs stand, with their usage and results."""
    async with where.one() as cluster:
        statuses = await each(cluster.status, await _handles(cluster, jobs), _AT_ONCE)
    if as_json:
        for item in statuses:
            terminal.json(item.to_dict())
    else:
        terminal.table(job_details(statuses[0]) if len(statuses) == 1 else job_list(statuses))
    return 0


async def wait(
    terminal: Terminal,
    jobs: Jobs,
    where: Where,
    timeout: Annotated[str | None, flag("--timeout", "DURATION", "Give up after this long, with code 124.")] = None,
    follow: Annotated[bool, flag("--follow -f", None, "Show the jobs' output too.")] = False,
    as_json: Json = False,
    quiet: Quiet = False,
) -> int:
    """Wait for jobs to end, and exit as the first that failed does. Ctrl-C leaves them running."""
    try:
        seconds = None if timeout is None else parse_seconds(timeout)
    except ValueError as error:
        raise InvalidSpec(f"--timeout: {error}") from None
    progress = Progress(terminal, quiet=quiet, as_json=as_json)

    async def watch(handle: JobHandle) -> Done:
        done = await (observe if follow else _silently)(client_of(cluster), handle, progress)
        ended = done.outcome.jobs[0]
        usage = usage_summary(ended)
        progress.info(f"Job {handle.id} {happened(ended)}" + (f" ({usage})" if usage else ""))
        return done

    async with where.one() as cluster:
        try:
            async with asyncio.timeout(seconds):
                handles = await _handles(cluster, jobs)
                with progress.shown():
                    ends = await each(watch, handles, _AT_ONCE)
        except TimeoutError:
            terminal.error(f"Gave up waiting after --timeout {timeout}; nothing was cancelled")
            return exits.GAVE_UP
    for done in ends:
        progress.conclude(done)
        if as_json:
            terminal.json(done.outcome.to_dict())
    return next(filter(None, (exits.code_of(done.outcome) for done in ends)), 0)


async def _silently(cluster: ClusterClient, handle: JobHandle, progress: Reporter) -> Done:
    async with contextlib.aclosing(cluster.statuses(handle)) as statuses:
        async for latest in statuses:
            await progress.tell(cluster.settings.url, latest)
    return await account_of(cluster, latest, progress)


async def logs(
    terminal: Terminal,
    job: Annotated[str, typer.Argument(metavar="JOB", help=_JOB_HELP, show_default=False)],
    where: Where,
    follow: Annotated[bool, flag("--follow -f", None, "Go on until the job ends.")] = False,
    element: Annotated[int | None, flag("--element", "INDEX", "Only this element of an array.")] = None,
    as_json: Annotated[bool, flag("--json", None, "Print each line as a JSON string.")] = False,
) -> int:
    """Print a job's output."""
    async with where.one() as cluster:
        handle = await _handle(cluster, job)
        async with contextlib.aclosing(client_of(cluster).batches(handle, follow, element)) as batches:
            async for lines in batches:
                terminal.lines(map(json.dumps, lines) if as_json else lines)
                if terminal.reader_left:
                    break
    return 0


async def cancel(terminal: Terminal, jobs: Jobs, where: Where, as_json: Json = False) -> int:
    """Ask for jobs to end. One that cannot be found spares no other."""

    async def cancel_one(word: str) -> bool:
        try:
            before = await client_of(cluster).status(handle := await _handle(cluster, word))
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

    async with where.one() as cluster:
        return 0 if all(await each(cancel_one, jobs, 64)) else exits.OUR_ERROR


async def listing(
    terminal: Terminal,
    where: Where,
    history: Annotated[bool, flag("--history", None, "Also jobs that ended long ago.")] = False,
    state: Annotated[str | None, flag("--state", "STATE,...", f"Among {', '.join(JobState)}.")] = None,
    name: Annotated[str | None, flag("--name", "NAME", "Only jobs of this name.")] = None,
    since: Annotated[str | None, flag("--since", "WHEN", "Submitted since a time, or such as 2h ago.")] = None,
    labels: Annotated[Words, flag("--label", "NAME=VALUE", "Only jobs with this label.")] = None,
    filters: Annotated[Words, flag("--filter", "NAME=VALUE", "Any other filter, such as user=me.")] = None,
    limit: Annotated[int, flag("--limit", "N", "The most jobs to show; by default 100, and 0 for all.")] = 100,
    offset: Annotated[int, flag("--offset", "N", "Jobs to skip.")] = 0,
    as_json: Json = False,
) -> int:
    """List jobs, newest first."""
    named = {"state": state and state.lower(), "name": name, "since": since, "labels": pairs("--label", labels)}
    wanted: dict[str, Any] = {key.replace("-", "_"): value for key, value in pairs("--filter", filters).items()}
    if wanted.keys() & {"limit", "offset"}:
        raise InvalidSpec("limit and offset are no filters; write --limit and --offset")
    wanted |= {key: value for key, value in named.items() if value}
    async with where.one() as cluster:
        ask = cluster.history if history else cluster.jobs
        statuses = await ask(limit=limit or None, offset=offset, **wanted)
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
