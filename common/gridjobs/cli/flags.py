"""The flags that several commands share, beside those of the job and the cluster."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import typer

from gridjobs.cli.pairs import nested, pairs
from gridjobs.lifecycle.policy import Cache, Checkpoint, Pack, Resubmit, RightSize
from gridjobs.model.errors import InvalidSpec

Words = list[str] | None
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show neither progress nor the job's output.")]


def flag(
    names: str, metavar: str | None, text: str, panel: str | None = None, complete: Callable[..., Any] | None = None
) -> Any:
    return typer.Option(
        *names.split(), metavar=metavar, help=text, show_default=False, rich_help_panel=panel, autocompletion=complete
    )


_placing = partial(flag, panel="Placement")
_packing = partial(flag, panel="Packs")
_past = partial(flag, panel="Past runs")
_owning = partial(flag, panel="Time-outs and recovery")


@dataclass(frozen=True)
class Placing:
    key: Annotated[str | None, flag("--key", "TEXT", "The same key gives the same job, never a second.")] = None
    strategy: Annotated[str | None, _placing("--strategy", "NAME", "Such as cheapest; by default in_order.")] = None
    replicas: Annotated[int | None, _placing("--replicas", "N", "Copies of the job.")] = None
    per_cluster: Annotated[Words, _placing("--per-cluster", "NAME.FIELD=VALUE", "A field for one cluster.")] = None
    probe_timeout: Annotated[str | None, _placing("--probe-timeout", "DURATION", "For clusters to answer.")] = None

    def options(self, clusters: Iterable[str]) -> dict[str, Any]:
        per_cluster = nested("--per-cluster", self.per_cluster, list(clusters))
        if not all(isinstance(changes, dict) for changes in per_cluster.values()):
            raise InvalidSpec("--per-cluster starts with the cluster's name, as in --per-cluster a.cpus=4")
        per_cluster = {name: _as_fields(changes) for name, changes in per_cluster.items()}
        return {**vars(self), "per_cluster": per_cluster}


@dataclass(frozen=True)
class Packing:
    pack: Annotated[int | None, _packing("--pack", "N", "Run this many elements of an array in each job.")] = None
    slots: Annotated[int | None, _packing("--slots", "N", "How many of a pack's elements run at once.")] = None

    def options(self) -> dict[str, Any]:
        if self.pack is None and self.slots is not None:
            raise InvalidSpec("--slots needs --pack, the number of elements in each job")
        return (
            {} if self.pack is None else {"pack": Pack(size=self.pack, slots=1 if self.slots is None else self.slots)}
        )


@dataclass(frozen=True)
class Owning:
    """What needs a command that stays with the job."""

    timeout: Annotated[str | None, _owning("--timeout", "DURATION", "Cancel after this long in all.")] = None
    queue_timeout: Annotated[str | None, _owning("--queue-timeout", "DURATION", "Cancel if still queued.")] = None
    allow_failures: Annotated[str | None, _owning("--allow-failures", "N|SHARE", "Elements that may fail.")] = None
    outputs_on_failure: Annotated[bool, _owning("--outputs-on-failure", None, "Copy outputs after a failure too.")] = (
        False
    )
    resubmit: Annotated[bool, _owning("--resubmit", None, "Run a failed job again, changed to suit the cause.")] = False
    resubmit_with: Annotated[Words, _owning("--resubmit-with", "NAME=VALUE", "Such as max_memory=64G.")] = None
    checkpoint: Annotated[bool, _owning("--checkpoint", None, "Let the job save its work and go on.")] = False
    checkpoint_with: Annotated[Words, _owning("--checkpoint-with", "NAME=VALUE", "Such as warn_before=2m.")] = None
    cache: Annotated[bool, _past("--cache", None, "Do not run what has succeeded before.")] = False
    cache_with: Annotated[Words, _past("--cache-with", "NAME=VALUE", "Such as refresh=true or files=a,b.")] = None
    right_size: Annotated[bool, _past("--right-size", None, "Ask for what jobs of this name have needed.")] = False
    right_size_with: Annotated[Words, _past("--right-size-with", "NAME=VALUE", "Such as margin=0.5.")] = None
    succeed_when: Annotated[str | None, _placing("--succeed-when", "all|first", "Replicas that must succeed.")] = None
    on_replica_failure: Annotated[str | None, _placing("--on-replica-failure", "cancel|keep", "The others.")] = None
    webhook: Annotated[str | None, _placing("--webhook", "URL", "Gets each replica's outcome.")] = None

    def options(self) -> dict[str, Any]:
        options = dict(vars(self))
        resubmit: dict[str, Any] = _as_fields(pairs("--resubmit-with", options.pop("resubmit_with")))
        checkpoint = _as_fields(pairs("--checkpoint-with", options.pop("checkpoint_with")))
        cache = _as_fields(pairs("--cache-with", options.pop("cache_with")))
        right_size = _as_fields(pairs("--right-size-with", options.pop("right_size_with")))
        if "files" in cache:
            cache["files"] = cache["files"].split(",")
        if "exit_codes" in resubmit:
            resubmit["exit_codes"] = resubmit["exit_codes"].split(",")
        if self.allow_failures and self.allow_failures.replace(".", "", 1).isdecimal() and "." in self.allow_failures:
            options["allow_failures"] = float(self.allow_failures)
        return options | {
            "resubmit": Resubmit(**resubmit) if self.resubmit or resubmit else None,
            "checkpoint": Checkpoint(**checkpoint) if self.checkpoint or checkpoint else None,
            "cache": Cache(**cache) if self.cache or cache else None,
            "right_size": RightSize(**right_size) if self.right_size or right_size else None,
        }


def _as_fields(values: dict[str, Any]) -> dict[str, Any]:
    """Take `max-memory`, as flags are spelt, for `max_memory`."""
    return {name.replace("-", "_"): value for name, value in values.items()}
