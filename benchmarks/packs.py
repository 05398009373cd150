"""Many small tasks: packs beside xargs, dask-jobqueue and Parsl, and beside a tenth of themselves."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.site import Row, Site, compared, site
from tests.support.common import ROOT, eventually

_COUNT = 10_000
_ROUNDS = 3
_PEERS = ("dask-jobqueue", "Parsl")


def _measured(place: Site, *words: object) -> dict[str, float]:
    eventually(lambda: not place.lab.run("squeue", "-h"), timeout=120, every=0.5)
    folder, calls = tempfile.mkdtemp(dir=place.lab.workdir), place.calls()
    # A process starts with its parent's peak of memory, so a small shell stands in between.
    command = ["sh", "-c", '"$@"; exit', "sh", sys.executable, ROOT / "benchmarks" / "small_tasks.py", *words]
    env = {**os.environ, **place.lab.env, "HOME": folder, "PYTHONSAFEPATH": "1"}
    printed = subprocess.run(list(map(str, command)), cwd=folder, env=env, stdout=subprocess.PIPE, check=True).stdout
    figures: dict[str, float] = json.loads(printed.splitlines()[-1])
    return figures | {
        "calls": place.calls() - calls,
        "files": sum(not path.is_dir() for path in Path(folder).rglob("*")),
    }


def _medians(place: Site, ways: dict[str, tuple[object, ...]]) -> dict[str, float]:
    """The ways take turns, so that a slow minute of the machine's is nobody's alone."""
    rounds = [{name: _measured(place, *words)["seconds"] for name, words in ways.items()} for _ in range(_ROUNDS)]
    return {name: statistics.median(seconds[name] for seconds in rounds) for name in ways}


def packed_commands() -> Iterator[Row]:
    ways: dict[str, tuple[object, ...]] = {"ours": ("gridjobs", "commands", _COUNT, _COUNT)}
    ways |= {shell: ("xargs", shell, _COUNT) for shell in ("bash", "dash")}
    with site() as place:
        took = _medians(place, ways | {peer: (peer, "commands", _COUNT) for peer in _PEERS})
    measure, ours = "10,000 empty commands", took["ours"]
    yield compared(measure, ours, "xargs with bash, as ours", took["bash"], 1.5, "s")
    yield Row(measure, f"{ours:.3g} s ({ours / took['dash']:.2f})", f"xargs with dash: {took['dash']:.2f} s")
    yield from (compared(measure, ours, peer, took[peer], 1, "s") for peer in _PEERS)


def packed_calls() -> Iterator[Row]:
    ways: dict[str, tuple[object, ...]] = {"ours": ("gridjobs", "calls", _COUNT, _COUNT)}
    with site() as place:
        took = _medians(place, ways | {peer: (peer, "calls", _COUNT) for peer in _PEERS})
    yield from (compared("10,000 trivial Python calls", took["ours"], peer, took[peer], 0.5, "s") for peer in _PEERS)


def packed_many() -> Iterator[Row]:
    with site() as place:
        few, many = (_measured(place, "gridjobs", "commands", count, _COUNT // 2) for count in (_COUNT, 10 * _COUNT))
    for what, name, unit in (("time", "seconds", "s"), ("CPU at home", "cpu", "s"), ("memory at home", "memory", "MB")):
        yield compared(f"100,000 elements in 20 packs: {what}", many[name], "10,000 in 2", few[name], 10, unit)
    for what, name in (("calls to Slurm", "calls"), ("files on the cluster", "files")):
        yield compared(f"100,000 elements in 20 packs: {what}", many[name], "10,000 in 2", few[name], 10, "")
