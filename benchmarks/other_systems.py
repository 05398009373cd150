"""What waiting costs on a real Kubernetes, Grid Engine and HTCondor."""

from __future__ import annotations

import asyncio
import json
import statistics
import subprocess
import threading
import time
from collections.abc import Iterator
from typing import Any

import gridjobs
from benchmarks.site import Row, compared
from tests.support.labs import kubernetes_lab, scheduler_lab

WINDOW = 60
WAITS = 200
ENDING = 15


def _note_ends(lab: Any, ends: dict[str, float]) -> subprocess.Popen[str]:
    """The truth is when the administrator's own watch hears that a Job is complete."""
    shown = 'jsonpath={.metadata.name} {.status.conditions[*].type}{"\\n"}'
    words = [lab.folder / "bin/kubectl", f"--kubeconfig={lab.folder}/run/kubeconfig", "-n", "jobs", "get", "jobs"]
    process = subprocess.Popen([*words, "--watch", "-o", shown], stdout=subprocess.PIPE, text=True)

    def read() -> None:
        for name, *conditions in map(str.split, process.stdout or ()):
            if "Complete" in conditions:
                ends.setdefault(name, time.monotonic())

    threading.Thread(target=read, daemon=True).start()
    return process


async def _on_kubernetes(lab: Any, ends: dict[str, float]) -> tuple[int, list[float]]:
    # A node has room for 110 pods, so the jobs wait as suspended ones, and some are let go.
    spec = gridjobs.JobSpec(command="sleep 1", partition="waiting")
    async with gridjobs.connect(lab.url, **lab.settings) as cluster:
        handles = await asyncio.gather(*(cluster.submit(spec) for _ in range(WAITS)))

        async def wait(handle: gridjobs.JobHandle) -> float:
            await cluster.wait(handle)
            return time.monotonic()

        before = await asyncio.to_thread(lab.requests)
        waits, began = [asyncio.create_task(wait(handle)) for handle in handles], time.monotonic()
        for handle in handles[:ENDING]:
            await asyncio.sleep(3)
            resume = json.dumps({"spec": {"suspend": False}})
            await asyncio.to_thread(lab.kubectl, "patch", "job", handle.id, "-p", resume)
        returns = await asyncio.gather(*waits[:ENDING])
        await asyncio.sleep(began + WINDOW - time.monotonic())
        calls = (await asyncio.to_thread(lab.requests) - before) * WINDOW / (time.monotonic() - began)
        for task in waits:
            task.cancel()
    return round(calls), [at - ends[handle.id] for handle, at in zip(handles, returns, strict=False)]


def kubernetes() -> Iterator[Row]:
    ends: dict[str, float] = {}
    with kubernetes_lab() as lab, _note_ends(lab, ends) as watch:
        try:
            calls, delays = asyncio.run(_on_kubernetes(lab, ends))
        finally:
            watch.kill()
    yield compared(
        f"calls for {WAITS} waits on Kubernetes", calls, "polling each every 10 s", WAITS * 6, 1 / 20, "a minute"
    )
    ours = f"median {statistics.median(delays):.2f} s, most {max(delays):.2f} s"
    yield Row("a Job's end to return, among them", ours, "", "1 s", max(delays) <= 1)


async def _commands(lab: Any, count: int) -> int:
    held = {"gridengine": {"h": True}, "htcondor": {"hold": True}}
    async with gridjobs.connect(lab.url, scratch=str(lab.new_folder()), **lab.ssh.settings) as cluster:
        spec = gridjobs.JobSpec(command="true", options=held)
        handles = await asyncio.gather(*(cluster.submit(spec) for _ in range(count)))
        waits = [asyncio.create_task(cluster.wait(handle)) for handle in handles]
        await asyncio.sleep(15)
        before = lab.ssh.sessions
        await asyncio.sleep(WINDOW)
        made = lab.ssh.sessions - before
        for task in waits:
            task.cancel()
    return int(made)


def schedulers() -> Iterator[Row]:
    async def measure(labs: list[Any]) -> list[list[int]]:
        return [await asyncio.gather(*(_commands(lab, count) for lab in labs)) for count in (2, WAITS)]

    with scheduler_lab("gridengine") as one, scheduler_lab("htcondor") as other:
        few, many = asyncio.run(measure([one, other]))
    for title, less, more in zip(("Grid Engine", "HTCondor"), few, many, strict=True):
        yield Row(
            f"commands for {WAITS} waits on {title}", f"{more} a minute", f"2 waits: {less}", "no more", more <= less
        )
