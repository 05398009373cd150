"""Many submits, and much output."""

from __future__ import annotations

import asyncio
import json
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Coroutine, Iterator

import gridjobs
from benchmarks.site import Row, Site, compared, site
from tests.support.common import eventually

_READER = """
import json, sys, time, psutil, gridjobs
url, settings, handle = json.loads(sys.argv[1])
with gridjobs.connect_blocking(url, **settings) as cluster:
    began, peak, me = time.perf_counter(), 0, psutil.Process()
    for count, line in enumerate(cluster.logs(handle), 1):
        if count % 10_000 == 0:
            peak = max(peak, me.memory_info().rss)
print(json.dumps([time.perf_counter() - began, peak / 1e6, count]))
"""


async def _keyed(
    place: Site, new_key: Callable[[], str | None] = lambda: str(uuid.uuid4()), route: str = "REST alone"
) -> list[str]:
    url, settings = place.routes[route]
    specs = [gridjobs.JobSpec(command=f"echo {n}", partition="closed") for n in range(1000)]
    async with gridjobs.connect(url, **settings) as cluster:
        return [h.id for h in await asyncio.gather(*(cluster.submit(spec, new_key()) for spec in specs))]


async def _known_new(place: Site) -> list[str]:
    """The key is drawn at random by gridjobs, as it is for an engine's task, and so needs no look-up."""
    return await _keyed(place, lambda: None)


async def _with_files(place: Site) -> list[str]:
    return await _keyed(place, route="REST, same disk")


async def _over_ssh(place: Site) -> list[str]:
    return await _keyed(place, route="SSH")


async def _bare(place: Site) -> list[str]:
    return [str(job_id) for job_id in await place.post_jobs([f"echo {n}" for n in range(1000)])]


def _timed(place: Site, way: Callable[[Site], Coroutine[None, None, list[str]]]) -> float:
    """Each way begins with exactly 1,000 jobs in the controller, and with nothing left to tell the database."""
    eventually(lambda: place.lab.run("squeue", "-h", "-t", "all").count("\n") == 1000, timeout=180, every=1)
    eventually(lambda: "DBD Agent queue size: 0" in place.lab.run("sdiag"), timeout=180, every=1)
    began = time.perf_counter()
    ids = asyncio.run(way(place))
    took = time.perf_counter() - began
    assert len(set(ids)) == 1000
    place.lab.run("scancel", *ids)
    return took


def submit() -> Iterator[Row]:
    rounds = []
    for _ in range(3):
        # A cluster for each round, as a look-up reads the history too. Cancelled jobs leave its controller at once.
        with site(SLURM_LAB_MIN_JOB_AGE="2") as place:
            asyncio.run(_bare(place))
            rounds.append([_timed(place, way) for way in (_keyed, _bare, _known_new, _keyed)])
    keyed, bare, new, later = map(statistics.median, zip(*rounds, strict=True))
    yield compared("1,000 keyed submits over REST, 1,000 jobs queued", keyed, "bare httpx", bare, 1.5, "s")
    yield compared("1,000 submits with keys known to be new", new, "bare httpx", bare, 1.5, "s")
    yield compared("the same with look-ups, after 3,000 more jobs that day", later, "before", keyed, 1, "s")


def submit_with_files() -> Iterator[Row]:
    rounds = []
    for _ in range(3):
        with site(SLURM_LAB_MIN_JOB_AGE="2") as place:
            asyncio.run(_bare(place))
            rounds.append([_timed(place, way) for way in (_with_files, _bare, _bare, _with_files)])
    keyed, bare, _, later = map(statistics.median, zip(*rounds, strict=True))
    yield compared("1,000 keyed submits over REST where files can be seen", keyed, "bare httpx", bare, 1.5, "s")
    yield compared("the same after 3,000 more jobs that day", later, "before", keyed, 1, "s")
    with site(SLURM_LAB_MIN_JOB_AGE="2") as place:
        asyncio.run(_bare(place))
        first, _, _, later = (_timed(place, way) for way in (_over_ssh, _bare, _bare, _over_ssh))
    yield compared("1,000 keyed submits over SSH after 3,000 more jobs that day", later, "before", first, 1, "s")


def output() -> Iterator[Row]:
    figures = []
    with site() as place:
        url, settings = place.routes["REST, same disk"]
        for lines in (10**6, 10**7):
            with gridjobs.connect_blocking(url, **settings) as cluster:
                handle = cluster.submit(gridjobs.JobSpec(command=f"yes {'x' * 99} | head -n {lines}"))
                cluster.wait(handle)
            order = json.dumps([url, settings, str(handle)])
            figures.append(json.loads(subprocess.check_output([sys.executable, "-c", _READER, order])))
            assert figures[-1][2] == lines
    (short, small, _), (long, large, _) = figures
    met = long <= 10 * short and large <= 10 * small
    yield Row(
        "reading 1 GB of output",
        f"{long:.1f} s, {large:.0f} MB",
        f"100 MB: {short:.2f} s, {small:.0f} MB",
        "at most tenfold",
        met,
    )
