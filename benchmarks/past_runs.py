"""What the cache and right-sizing save."""

from __future__ import annotations

import csv
import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import gridjobs
from benchmarks.site import Row, compared, site
from gridjobs.history import needs
from gridjobs.history.needs import Sample
from tests.support.common import ROOT

Task = dict[str, str]
# From earlier runs and the user's request to ours; and from a request that fell short to the next.
Predictor = tuple[Callable[[list[Sample], int], int], Callable[[int, int], int]]


def _ours(samples: list[Sample], own: int) -> int:
    policy = gridjobs.RightSize()
    advice = needs.memory_for(samples[-needs.RUNS :], 0, policy.min_runs, policy.margin)
    return min(advice[0], own) if advice else own


def _plain(samples: list[Sample], own: int) -> int:
    if len(samples) < 3:
        return own
    return min(max(math.ceil(1.2 * max(sample.peak for sample in samples)), 256 * 2**20), own)


def _replay(tasks: list[Task], predictor: Predictor) -> tuple[float, float]:
    """Return the share of the fourth run's reserved memory that is wasted, and that of its tasks which run twice."""
    steps: dict[tuple[str, str], list[Task]] = defaultdict(list)
    for task in sorted(tasks, key=lambda task: (task["run"], int(task["end_ms"]))):
        steps[task["workflow"], task["step"]].append(task)
    reserved = used = twice = count = 0
    for step in steps.values():
        # As in the trace's own baseline, the fourth run learns from the three before it.
        known = [Sample(0, "", int(task["peak_bytes"]), 0) for task in step if task["run"] < "4"]
        for task in (task for task in step if task["run"] == "4"):
            peak, own, weight = (int(task[name]) for name in ("peak_bytes", "requested_bytes", "run_ms"))
            asked = [predictor[0](known, own)]
            while asked[-1] < min(peak, own):
                asked.append(predictor[1](asked[-1], own))
            reserved, used = reserved + sum(asked) * weight, used + min(peak, asked[-1]) * weight
            twice, count = twice + (len(asked) > 1), count + 1
    return 1 - used / reserved, twice / count


def trace() -> Iterator[Row]:
    path = Path(os.environ.get("GRIDJOBS_TEST_DATA", ROOT.parent / "shared" / "data"), "trace", "tasks.csv")
    if not path.exists():
        yield Row("right-sizing on a public trace", "skipped: GRIDJOBS_TEST_DATA names no folder with trace/tasks.csv")
        return
    with path.open(newline="") as file:
        tasks = list(csv.DictReader(file))
    waste, twice = _replay(tasks, (_ours, needs.after_shortfall))
    plain, _ = _replay(tasks, (_plain, lambda had, own: min(2 * had, own)))
    as_asked, _ = _replay(tasks, (lambda _, own: own, max))
    against = f"the plain baseline {plain:.1%}; the users' requests {as_asked:.0%}"
    yield Row("reserved memory that is wasted, on a public trace", f"{waste:.1%}", against, "less", waste < plain)
    yield Row("its tasks that run twice", f"{twice:.2%}", "", "under 1%", twice < 0.01)


def cache() -> Iterator[Row]:
    array = gridjobs.JobSpec(name="cached", command='echo "$GRID_ARRAY_INDEX" >"$GRID_RESULT"', array=1000)
    with site() as place:
        for route in ("REST, same disk", "SSH"):
            url, settings = place.routes[route]

            def timed(
                spec: gridjobs.JobSpec, url: str = url, settings: dict[str, str] = settings, **options: object
            ) -> float:
                began = time.perf_counter()
                outcome = gridjobs.run(spec, on=gridjobs.connect(url, **settings), **options)
                assert outcome.result == (list(range(1000)) if spec.array else None)
                return time.perf_counter() - began

            timed(array, cache=True, pack=500)
            empty = statistics.median(timed(gridjobs.JobSpec(command=":")) for _ in range(7))
            jobs = place.lab.jobs_named("cached")
            again = statistics.median(timed(array, cache=True) for _ in range(7))
            assert place.lab.jobs_named("cached") == jobs
            yield compared(f"1,000 cached elements again, with no job: {route}", again, "one empty job", empty, 2, "s")
