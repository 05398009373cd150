"""One process of a soak: it runs the tasks that appear in its inbox, and may be killed at any moment.

Its folder is the current one. There it keeps each task's record, outputs and verdict, and all that the task was told.
"""

from __future__ import annotations

import asyncio
import json
import logging
import os
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gridjobs
from benchmarks.soak.switches import SWITCHES
from gridjobs.client.targets import client_of
from gridjobs.lifecycle.policy import RunOptions
from gridjobs.lifecycle.report import Reporter
from gridjobs.lifecycle.run import Run
from gridjobs.lifecycle.standalone import drive

FOLDERS = ("inbox", "records", "outputs", "told", "verdicts")
_TRIES = 8


class FileStore:
    def __init__(self, path: Path) -> None:
        self._path = path

    async def load(self) -> dict[str, Any] | None:
        return json.loads(self._path.read_text()) if self._path.exists() else None

    async def save(self, data: dict[str, Any]) -> None:
        self._path.with_suffix(".new").write_text(json.dumps(data))
        self._path.with_suffix(".new").replace(self._path)


class _Diary(Reporter):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._path = Path("told", name)

    def note(self, kind: str, text: str) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps([time.time(), kind, text]) + "\n")

    def info(self, message: str) -> None:
        self.note("info", message)

    def warning(self, message: str) -> None:
        self.note("warning", message)

    def output(self, lines: Sequence[str]) -> None:
        self.note("output", "\n".join(lines))


async def _verdict(cluster: gridjobs.Cluster, task: dict[str, Any]) -> dict[str, Any]:
    name, diary = task["name"], _Diary(task["name"])
    # With a record it is an engine's task; with only a key it is gridjobs.run.
    record = Path("records", name)
    store = FileStore(record) if task["record"] else None
    options = RunOptions(key=None if store else name, timeout=task["timeout"])
    for tries_left in reversed(range(_TRIES)):
        try:
            done = await drive(
                Run(gridjobs.JobSpec(**task["spec"]), {"site": client_of(cluster)}, options, store, None, diary)
            )
        except gridjobs.GridError as error:
            if not (tries_left and task["kind"] == "same names" and isinstance(error, gridjobs.Rejected)):
                return {"state": type(error).__name__, "reason": str(error)}
            diary.note("refusal", str(error))
            await asyncio.to_thread(record.unlink, missing_ok=True)
            await asyncio.sleep(2)
        except Exception:
            return {"state": "crashed", "reason": traceback.format_exc()}
        else:
            outcome = done.outcome
            fields = ("state", "exit_code", "cause", "reason", "result")
            return {"id": outcome.handle.id, **{field: getattr(outcome, field) for field in fields}}
    raise AssertionError


async def _run(cluster: gridjobs.Cluster, name: str) -> None:
    letter, verdict = Path("inbox", name), FileStore(Path("verdicts", name))
    if await verdict.load() is None:
        task = await FileStore(letter).load()
        await verdict.save({**await _verdict(cluster, task), "time": time.time()})
    os.unlink(letter)


async def work(order: dict[str, Any]) -> None:
    begun, parent = set(), os.getppid()
    async with gridjobs.connect(order["url"], **order["settings"]) as cluster, asyncio.TaskGroup() as tasks:
        while os.getppid() == parent:
            for name in sorted(set(os.listdir("inbox")) - begun):
                begun.add(name)
                tasks.create_task(_run(cluster, name))
            await asyncio.sleep(0.05)
        os._exit(1)


def main() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s")
    order = json.loads(Path("order.json").read_text())
    if order["without"]:
        SWITCHES[order["without"]]()
    asyncio.run(work(order))


if __name__ == "__main__":
    main()
