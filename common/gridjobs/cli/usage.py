"""The command `usage`: what the jobs of each name have asked for, and what they have needed."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

from rich.table import Table
from rich.text import Text

from gridjobs.cli.clusters import Where
from gridjobs.cli.flags import Json, flag
from gridjobs.cli.terminal import Terminal, new_table
from gridjobs.client.session import Session
from gridjobs.client.targets import client_of
from gridjobs.history import needs, sizes
from gridjobs.history.needs import Sample
from gridjobs.history.place import store_of
from gridjobs.lifecycle.policy import RightSize
from gridjobs.lifecycle.sizing import shown
from gridjobs.model import JobFilter
from gridjobs.model.errors import Unsupported

_MOST_JOBS = 500
_BAR = 40
_STAGES = ("asked", "used", "would_do")
_FIELDS = {"memory": "memory", "seconds": "time_limit"}


async def _samples(session: Session, name: str | None, since: str) -> dict[str, list[Sample]]:
    found: dict[str, list[Sample]] = defaultdict(list)
    filters: dict[str, Any] = {"state": "succeeded", "since": since, "name": name}
    for job in await sizes.accounted_jobs(session, JobFilter(**filters), _MOST_JOBS):
        found[job.name] += filter(None, [sizes.sample_of(job)])
    with contextlib.suppress(Unsupported):
        store = await session.call(lambda: store_of(session, "usage"))
        for each in [name] if name else await sizes.names(store):
            found[each] = sizes.merged(await sizes.stored(store, each), found[each])
    return {each: sorted(samples) for each, samples in sorted(found.items()) if samples}


def _row(name: str, samples: list[Sample]) -> dict[str, Any]:
    policy, inputs = RightSize(), max(sample.inputs for sample in samples)
    memory, seconds = (advise(samples, inputs, 1, policy.margin) for advise in (needs.memory_for, needs.seconds_for))
    # The history has the request as right_size lowered it. Only our own samples, with their time, have the user's.
    asked = next((sample for sample in samples[::-1] if sample.asked_seconds), samples[-1])
    amounts = {
        "memory": (asked.asked_memory, max(sample.peak for sample in samples), memory and memory[0]),
        "seconds": (asked.asked_seconds, max(sample.seconds for sample in samples), seconds and seconds[0]),
    }
    stages = {what: dict(zip(_STAGES, (n or None for n in three), strict=True)) for what, three in amounts.items()}
    return {"name": name, "runs": len(samples), **stages}


def _cell(what: str, amount: int | None) -> str:
    return shown(_FIELDS[what], amount) if amount else "-"


def _table(rows: list[dict[str, Any]]) -> Table:
    headers = ("NAME", "RUNS", "MEMORY ASKED", "USED", "WOULD DO", "TIME ASKED", "USED", "WOULD DO")
    cells = ((row["name"], str(row["runs"]), *(_cell(w, row[w][s]) for w in _FIELDS for s in _STAGES)) for row in rows)
    return new_table(headers, cells, wrapped=("NAME",))


def _bars(rows: list[dict[str, Any]]) -> Iterator[tuple[str | Text, ...]]:
    for row, what in ((row, what) for row in rows for what in _FIELDS if row[what]["used"] and row[what]["asked"]):
        asked, used, enough = (row[what][stage] or 0 for stage in _STAGES)
        full, half, whole = (round(_BAR * amount / max(asked, used, enough)) for amount in (used, enough, asked))
        full = max(full, 1)
        bar = Text.assemble(("█" * full, "green"), ("▒" * (half - full), "yellow"), "·" * (whole - max(half, full)))
        yield row["name"], "time" if what == "seconds" else what, bar, f"{_cell(what, used)} of {_cell(what, asked)}"


async def usage(
    terminal: Terminal,
    where: Where,
    name: Annotated[str | None, flag("--name", "NAME", "Only jobs of this name.")] = None,
    since: Annotated[str, flag("--since", "WHEN", "How far back the history is read; by default 7d.")] = "7d",
    plot: Annotated[bool, flag("--plot", None, "Draw a chart instead of the table.")] = False,
    as_json: Json = False,
) -> int:
    """Show what each name's jobs asked for, what they used, and what would do."""
    async with where.one() as cluster:
        rows = [_row(*pair) for pair in (await _samples(client_of(cluster).session, name, since)).items()]
    if as_json:
        terminal.json(rows)
    elif not rows:
        terminal.say("No job has succeeded here in that time")
    elif plot:
        terminal.table(new_table(("name", "what", "bar", "figures"), _bars(rows)))
        terminal.lines(["█ used  ▒ would do  · asked"])
    else:
        terminal.table(_table(rows))
    return 0
