"""The commands that take a job's description: run, submit, render and place."""

from __future__ import annotations

import functools
import json
import signal
from collections.abc import Awaitable, Callable
from typing import Any

from gridjobs.cli import exits
from gridjobs.cli.clusters import Where
from gridjobs.cli.flags import Json, Owning, Packing, Placing, Quiet
from gridjobs.cli.job import JobFlags
from gridjobs.cli.progress import Progress
from gridjobs.cli.terminal import Terminal, plain
from gridjobs.client.targets import client_of
from gridjobs.concurrency import finish
from gridjobs.lifecycle.policy import RunOptions
from gridjobs.lifecycle.record import Turn
from gridjobs.lifecycle.run import Run
from gridjobs.lifecycle.standalone import drive
from gridjobs.lifecycle.steps import Done
from gridjobs.lifecycle.task import Task
from gridjobs.model import JobSpec, JobState
from gridjobs.model.errors import InvalidSettings, InvalidSpec, Rejected, Unsupported
from gridjobs.placement import planner
from gridjobs.shipping import values


def _spec(job: JobFlags, progress: Progress) -> JobSpec:
    spec = job.spec()
    if job.sheet and spec.array is not None:
        names = ", ".join(f"${name}" for name in next(iter((spec.array.rows or {}).values()), {}))
        progress.info(f"Rows of {job.sheet} to run: {len(spec.array.indices)}" + (f", with {names}" if names else ""))
    return spec


async def _see_through(task: Run, key: str | None, should_cancel: Callable[[], Awaitable[bool]] | None = None) -> Done:
    try:
        return await drive(task, should_cancel=should_cancel)
    except Exception as error:
        if key is None:
            # Nothing would find the jobs again.
            await finish(task.cancel())
        elif not isinstance(error, InvalidSpec | InvalidSettings | Rejected | Unsupported):
            error.add_note("If the job was started, it runs on, and the same command finds it again.")
        raise


async def run(
    terminal: Terminal,
    where: Where,
    job: JobFlags,
    owning: Owning,
    placing: Placing,
    packing: Packing,
    as_json: Json = False,
    quiet: Quiet = False,
) -> int:
    """Run a job, show its output, and exit as it does. Ctrl-C cancels it."""
    progress = Progress(terminal, quiet=quiet, as_json=as_json or job.function is not None)
    spec = _spec(job, progress)

    async def should_cancel() -> bool:
        # SIGTERM is how a service is restarted, and the key lets the next run take the job up again.
        if placing.key is not None and exits.received[:1] == [signal.SIGTERM]:
            progress.warning("The job is left running; the same command with the same --key finds it again")
            return False
        progress.warning("Cancelling; press Ctrl-C again to leave at once")
        return True

    async with where.several(job.default_name) as clusters:
        options = RunOptions(
            **placing.options(clusters), **owning.options(), **packing.options(), log_limit=progress.log_limit
        )
        with progress.shown():
            done = await _see_through(Run(spec, clusters, options, reporter=progress), placing.key, should_cancel)
    progress.conclude(done)
    if as_json:
        terminal.json(done.outcome.to_dict())
    elif job.function is not None and done.outcome.state is JobState.SUCCEEDED:
        warn = functools.cache(lambda: progress.warning("JSON has no NaN or infinity, so those are shown as null"))
        value = values.plain(values.value_of(done.with_values()), warn, dates=False)
        terminal.lines([progress.masked(json.dumps(value, ensure_ascii=False))])
    return exits.code_of(done.outcome)


async def submit(
    terminal: Terminal,
    where: Where,
    job: JobFlags,
    placing: Placing,
    packing: Packing,
    as_json: Json = False,
    quiet: Quiet = False,
) -> int:
    """Start a job, print its handle, and leave it running."""
    progress = Progress(terminal, quiet=quiet, as_json=as_json)
    spec = _spec(job, progress)
    async with where.several(job.default_name) as clusters:
        options = RunOptions(**placing.options(clusters), **packing.options())
        done = await _see_through(Run(spec, clusters, options, reporter=progress, detach=True), placing.key)
    if as_json:
        terminal.json([{"id": handle.id, "handle": str(handle), "on": name} for name, handle in progress.submitted])
    else:
        terminal.lines(str(handle) for _, handle in progress.submitted)
    if done.outcome.state.ended:
        progress.conclude(done)
        return exits.code_of(done.outcome)
    return 0


async def render(terminal: Terminal, where: Where, job: JobFlags, packing: Packing, as_json: Json = False) -> int:
    """Show the request that would be sent, without sending anything."""
    spec = job.spec()
    async with where.one(job.default_name) as cluster:
        client = client_of(cluster)
        request = client.render(spec, Task(spec, {"": client}, RunOptions(**packing.options()), Turn()).layout(""))
    if as_json:
        terminal.json(request)
        return 0
    texts: dict[str, str] = {}
    terminal.lines([json.dumps(_set_apart(request, "", texts), indent=2, ensure_ascii=False)])
    for path, text in texts.items():
        terminal.lines(["", f"--- {path} ---", text.rstrip("\n")])
    return 0


def _set_apart(value: Any, path: str, texts: dict[str, str]) -> Any:
    """Move each text of several lines to `texts`, as nobody can read a script in JSON's quotes."""
    if isinstance(value, dict):
        return {name: _set_apart(item, f"{path}.{name}".lstrip("."), texts) for name, item in value.items()}
    if isinstance(value, list):
        return [_set_apart(item, f"{path}[{place}]", texts) for place, item in enumerate(value)]
    if isinstance(value, str) and "\n" in value.strip():
        texts[path or "request"] = value
        return "(see below)"
    return value


async def place(terminal: Terminal, where: Where, job: JobFlags, placing: Placing, as_json: Json = False) -> int:
    """Show which of several clusters would get a job, and why, without submitting it."""
    spec = job.spec()
    async with where.several(job.default_name) as clusters:
        options = RunOptions(**placing.options(clusters))
        plan = await planner.place(spec, clusters, **{name: getattr(options, name) for name in vars(placing)})
    if as_json:
        terminal.json(plan.to_dict())
    else:
        terminal.lines([plain(str(plan)).plain])
    return 0
