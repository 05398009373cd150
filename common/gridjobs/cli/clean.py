"""`gridjobs clean`: shows what our jobs have left on a cluster, and removes it."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Annotated

from gridjobs.cleaning import sweep
from gridjobs.cleaning.places import Item, Kind
from gridjobs.cli.clusters import Where
from gridjobs.cli.flags import Json, flag
from gridjobs.cli.terminal import Terminal, new_table
from gridjobs.client.targets import client_of
from gridjobs.model import Size, parse_duration
from gridjobs.model.errors import InvalidSpec

# These come by the thousand, and their names tell a reader nothing.
_COUNTED = (Kind.ENTRY, Kind.OUTPUT, Kind.RECORD)


async def clean(
    terminal: Terminal,
    where: Where,
    older_than: Annotated[
        str, flag("--older-than", "DURATION", "What has been unused for this long; by default 14d.")
    ] = "14d",
    yes: Annotated[bool, flag("--yes", None, "Remove it without asking.")] = False,
    dry_run: Annotated[bool, flag("--dry-run", None, "Only show it.")] = False,
    as_json: Json = False,
) -> int:
    """Remove our own folders and logs, and the unused parts of the store."""
    try:
        age = parse_duration(older_than)
    except ValueError as error:
        raise InvalidSpec(f"--older-than: {error}") from None
    async with where.one() as cluster:
        plan = await sweep.plan(client_of(cluster).session, age)
        _show(terminal, plan, older_than, as_json=as_json)
        sizes, is_open = plan.sizes, bool(plan.sizes) and not dry_run
        agreed = is_open and (yes or terminal.agrees("Remove them?"))
        if agreed:
            sizes = {item: plan.sizes[item] for item in await sweep.carry_out(plan)}
            spared = len(plan.sizes) - len(sizes)
            terminal.say(f"Removed {_sum(sizes)}" + f"; {spared:,} came into use meanwhile, or had gone" * bool(spared))
        elif is_open:
            terminal.say("Nothing was removed" + "; give --yes to remove them" * (not sys.stdin.isatty()))
    if as_json:
        items = [{"kind": item.kind, "path": item.path, "bytes": size} for item, size in sizes.items()]
        terminal.json({"removed": agreed, "bytes": sum(sizes.values()), "items": items})
    return 1 if is_open and not agreed else 0


def _sum(sizes: Mapping[Item, int]) -> str:
    return f"{len(sizes):,} item{'s' * (len(sizes) != 1)}, {Size(sum(sizes.values())).rounded}"


def _rows(sizes: Mapping[Item, int]) -> Iterator[tuple[str, str, str]]:
    yield from ((item.kind, Size(size).rounded, item.path) for item, size in sizes.items() if item.kind not in _COUNTED)
    for kind in _COUNTED:
        if some := [size for item, size in sizes.items() if item.kind is kind]:
            yield kind, Size(sum(some)).rounded, f"({len(some):,} of them)"


def _show(terminal: Terminal, plan: sweep.Plan, age: str, *, as_json: bool) -> None:
    if plan.sizes:
        table = new_table(("KIND", "SIZE", "PATH"), _rows(plan.sizes), wrapped=("PATH",))
        if not as_json:
            terminal.table(table)
        elif sys.stdin.isatty():
            terminal.err.print(table)
        terminal.say(f"Unused for {age}: {_sum(plan.sizes)}")
    else:
        terminal.say(f"Nothing of ours under {plan.places.base} has been unused for {age}")
    if plan.elsewhere:
        terminal.say(
            f"The files of {plan.elsewhere:,} more jobs stay, as they were sent with another URL or scratch and may "
            "be live there; clean them with that connection"
        )
    for folder in plan.linked:
        terminal.say(f"{folder} was passed over, as it is reached through a symbolic link")
