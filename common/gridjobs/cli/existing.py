"""The commands on jobs that exist: status, wait and logs. None changes a job."""

from __future__ import annotations

import asyncio
import contextlib
import json
from typing import Annotated

import typer

from gridjobs.cli import exits
from gridjobs.cli.clusters import Where
from gridjobs.cli.finding import finding
from gridjobs.cli.flags import Json, Quiet, flag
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
from gridjobs.model import JobHandle, parse_seconds
from gridjobs.model.errors import InvalidSpec

_JOB_HELP = "A handle, or the cluster's own id."
Jobs = Annotated[list[str], typer.Argument(metavar="JOB...", help=_JOB_HELP, show_default=False)]
# Enough at once that the status calls of all the jobs that anyone would name are made together.
_AT_ONCE = 10_000


async def status(terminal: Terminal, jobs: Jobs, where: Where, as_json: Json = False) -> int:
    """Show where jobs stand, with their usage and results."""
    async with finding(where) as finder:
        statuses = await each(lambda job: job[0].status(job[1]), await each(finder.find, jobs, _AT_ONCE), _AT_ONCE)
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

    async def watch(job: tuple[Cluster, JobHandle]) -> Done:
        cluster, handle = job
        done = await (observe if follow else _silently)(client_of(cluster), handle, progress)
        ended = done.outcome.jobs[0]
        usage = usage_summary(ended)
        progress.info(f"Job {handle.id} {happened(ended)}" + (f" ({usage})" if usage else ""))
        return done

    async with finding(where) as finder:
        try:
            async with asyncio.timeout(seconds):
                found = await each(finder.find, jobs, _AT_ONCE)
                with progress.shown():
                    ends = await each(watch, found, _AT_ONCE)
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
    count = 0
    async with finding(where) as finder:
        cluster, handle = await finder.find(job)
        async with contextlib.aclosing(client_of(cluster).batches(handle, follow, element)) as batches:
            async for lines in batches:
                count += len(lines)
                terminal.lines(map(json.dumps, lines) if as_json else lines)
                if terminal.reader_left:
                    break
    if not count:
        terminal.say("There is no output: nothing has been printed, or the log has been deleted.")
    return 0
