"""What one worker does: it runs its share of the tasks to their end, and may be killed at any moment."""

from pathlib import Path

import gridjobs
from benchmarks.soak.switches import find_nothing
from benchmarks.soak.worker import FileStore
from gridjobs.client.targets import client_of
from gridjobs.concurrency.tasks import each
from gridjobs.lifecycle.policy import RunOptions
from gridjobs.lifecycle.run import Run
from gridjobs.lifecycle.standalone import drive


async def work(order):
    folder = Path(order["folder"])

    async def run(task):
        name = task["name"]
        verdict = FileStore(folder / "verdicts" / name)
        if await verdict.load() is None:
            spec = gridjobs.JobSpec(**task["spec"])
            # With a record it is an engine's task; with only a key it is gridjobs.run.
            store = FileStore(folder / "records" / name) if task["record"] else None
            options = RunOptions(key=None if store else f"{folder}/{name}", timeout=task["timeout"])
            outcome = (await drive(Run(spec, {"site": client_of(cluster)}, options, store))).outcome
            await verdict.save({"id": outcome.handle.id, "state": outcome.state, "exit_code": outcome.exit_code})

    async with gridjobs.connect(order["url"], **order["settings"]) as cluster:
        if not order["look_up"]:
            type(cluster._client.backend).find = find_nothing
        await each(run, order["tasks"], limit=order["at_once"])
