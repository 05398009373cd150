"""What Slurm knows of jobs and nodes, in one form for every transport and release."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from gridjobs.families.batch import records
from gridjobs.model import parse_indices, parse_size

_END_STATES = frozenset(
    {"COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY"}
)
REQUEUE_FLAGS = frozenset({"REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT", "RESV_DEL_HOLD", "EXPEDITING"})
_LIVE_FLAGS = REQUEUE_FLAGS | {"COMPLETING", "STAGE_OUT", "REVOKED"}
_BLANKS = frozenset({"(null)", "N/A", "None", "NONE", "Unknown", "None assigned"})
_MOST_NODES = 100_000


class Details(NamedTuple):
    """What only a status shows. `time_limit` is in minutes."""

    priority: int | None = None
    time_limit: int | None = None
    task_count: int | None = None
    node_count: int | None = None
    batch_host: str = ""
    command: str = ""


_NO_DETAILS = Details()
# The reason of a job that Slurm has put back and holds, as after a failed prolog. It stays when the job is cancelled.
LAUNCH_FAILED = "launch failed requeued held"


class Association(NamedTuple):
    """A user's place in an account or, without a `user`, the account's own. `limit` is on submitted jobs."""

    account: str
    user: str
    parent: str
    is_default: bool
    limit: int | None


def failed_step(steps: Iterable[tuple[str, str, str]]) -> str:
    """Name the first of a script's own steps, each an id, a name and a state, that did not complete."""
    numbered = (step for step in steps if step[0].isdecimal() and step[2] != "COMPLETED")
    return next((f"its step {number} ({name}) ended as {state}" for number, name, state in numbered), "")


@dataclass(frozen=True, slots=True, kw_only=True)
class Record(records.Record):
    """`state` is the base state and then its flags, and `nodes` a host list."""

    qos: str = ""
    reservation: str = ""
    wckey: str = ""
    constraints: str = ""
    cancelled_by: str = ""
    # One that did not complete, in words.
    failed_step: str = ""
    # It was given a node, where its script was never started.
    unlaunched: bool = False
    details: Details = _NO_DETAILS

    def native(self) -> dict[str, Any]:
        known = self.details._asdict() | {"stdout": self.stdout, "stderr": self.stderr}
        return {name: value for name, value in known.items() if value not in (None, "")}

    @property
    def is_worth_accounting(self) -> bool:
        return self.state[0] == "CANCELLED"

    @property
    def is_over(self) -> bool:
        return is_over(self.state)

    @property
    def hosts(self) -> tuple[str, ...]:
        return expand_hosts(self.nodes)


@dataclass(frozen=True, slots=True, kw_only=True)
class Node:
    """One machine. Memory is in MiB; `gres` and `gres_used` are as Slurm writes them."""

    name: str
    partitions: tuple[str, ...]
    state: str
    cpus: int
    used_cpus: int
    memory: int
    used_memory: int
    gres: str
    gres_used: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Partition:
    """`default` is None where Slurm does not tell."""

    name: str
    up: bool
    default: bool | None
    max_seconds: int | None


def is_short_of_memory(step_states: Collection[str], peak: int, memory: int | None) -> bool:
    """A cgroup's kill shows in a step's state. Where Slurm itself watches and kills, the step only says cancelled."""
    return "OUT_OF_MEMORY" in step_states or ("CANCELLED" in step_states and peak > (memory or peak))


def is_over(state: tuple[str, ...]) -> bool:
    return bool(state) and state[0] in _END_STATES and _LIVE_FLAGS.isdisjoint(state)


def blank(text: str) -> str:
    """Return Slurm's several words for nothing as empty text."""
    return "" if text in _BLANKS else text


def split_wait_status(status: int) -> tuple[int, int]:
    """Return the exit code and the signal in what wait(2) gave."""
    return (status >> 8) & 0xFF, status & 0x7F


def parse_tasks(text: str) -> tuple[int, ...] | None:
    """Read `3-9%2`, `[1,4-6]` or a mask such as `0x3F8`; None if Slurm cut it short."""
    text = text.strip("[]").partition("%")[0]
    with contextlib.suppress(ValueError):
        if text.startswith("0x"):
            return tuple(index for index, bit in enumerate(f"{int(text, 16):b}"[::-1]) if bit == "1")
        return parse_indices(text)
    return None


@functools.lru_cache(maxsize=256)
def parse_tres(text: str) -> tuple[int | None, int | None]:
    """Return the CPUs and the bytes of memory in `cpu=4,mem=100M,node=1`."""
    amounts = {name: value for name, _, value in (item.partition("=") for item in text.split(","))}
    cpus = amounts.get("cpu", "")
    return int(cpus) if cpus.isdecimal() else None, parse_bytes(amounts.get("mem", ""))


def parse_bytes(text: str) -> int | None:
    try:
        return int(parse_size(f"{text}B" if text[-1:].isdigit() else text))
    except ValueError:
        return None


def expand_hosts(text: str) -> tuple[str, ...]:
    """Read a host list such as `gpu[01-03,7],rack[1-2]n[1-4]`."""
    names = (name for item in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text) for name in _hosts_in(item))
    return tuple(itertools.islice(names, _MOST_NODES))


def _hosts_in(item: str) -> Iterator[str]:
    match = re.search(r"\[([0-9,-]+)\]", item)
    if not match:
        yield item
        return
    for part in match[1].split(","):
        first, _, last = part.partition("-")
        if first.isdigit() and (last or first).isdigit():
            for number in range(int(first), int(last or first) + 1):
                for rest in _hosts_in(item[match.end() :]):
                    yield f"{item[: match.start()]}{number:0{len(first)}}{rest}"
