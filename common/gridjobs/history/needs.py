"""What to ask for, judging by earlier runs. Pure decisions."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

RUNS = 100
_LEAST_MEMORY = 128 * 2**20
_MEMORY_STEP = 16 * 2**20
_LEAST_SECONDS = 300
# Times vary far more than memory does, with the node and with the load on its disks.
_TIME_FACTOR = 2
_CLOSE_FIT = 0.9
_FAR_LARGER = 1.5
# The first retry should be the last, as each waits in the queue again.
_AFTER_SHORTFALL = 4


class Sample(NamedTuple):
    """One job, or the neediest of an array's elements. Sizes are bytes for each task, and 0 is unknown."""

    ended: int
    job: str
    peak: int
    seconds: int
    inputs: int = 0
    asked_memory: int = 0
    asked_seconds: int = 0


class Need(NamedTuple):
    amount: int
    runs: int
    by_inputs: bool = False


def _need(pairs: Sequence[tuple[int, int]], inputs: int, least_runs: int) -> Need | None:
    """`pairs` have the size of each run's inputs, and what it needed."""
    pairs = [pair for pair in pairs if pair[1]][-RUNS:]
    if len(pairs) < least_runs:
        return None
    sizes, amounts = zip(*pairs, strict=True)
    is_varied = all(sizes) and len(set(sizes)) >= 3 and len(set(amounts)) > 1
    if inputs and is_varied and statistics.correlation(sizes, amounts) >= _CLOSE_FIT:
        slope = statistics.linear_regression(sizes, amounts).slope
        # The line is raised until no run lies above it.
        base = max(amount - slope * size for size, amount in pairs)
        return Need(max(math.ceil(base + slope * inputs), min(amounts)), len(pairs), by_inputs=True)
    return None if any(sizes) and inputs > _FAR_LARGER * max(sizes) else Need(max(amounts), len(pairs))


def memory_for(samples: Sequence[Sample], inputs: int, least_runs: int, margin: float) -> tuple[int, Need] | None:
    """Return the bytes to ask for and their grounds, or None if too little is known. Samples come oldest first."""
    if (need := _need([(sample.inputs, sample.peak) for sample in samples], inputs, least_runs)) is None:
        return None
    return max(math.ceil(need.amount * (1 + margin) / _MEMORY_STEP) * _MEMORY_STEP, _LEAST_MEMORY), need


def seconds_for(samples: Sequence[Sample], inputs: int, least_runs: int, margin: float) -> tuple[int, Need] | None:
    if (need := _need([(sample.inputs, sample.seconds) for sample in samples], inputs, least_runs)) is None:
        return None
    return max(math.ceil(need.amount * (_TIME_FACTOR + margin) / 60) * 60, _LEAST_SECONDS), need


def after_shortfall(had: int, own: int) -> int:
    return min(had * _AFTER_SHORTFALL, own)
