"""The soak's workers, and the strikes at them and at the site. Strikes follow the work and not the clock."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from benchmarks.soak.site import Site
from benchmarks.soak.tasks import Task
from benchmarks.soak.worker import FOLDERS
from tests.support.common import ROOT

_DAEMONS = ("slurmctld", "slurmdbd", "sshd")
_FULL_SECONDS = 2


class Workers:
    """A process for each route, each with a folder of its own."""

    def __init__(self, site: Site, folder: Path, without: str | None) -> None:
        self._folder = folder
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self.names = list(site.routes)
        for name, (url, settings) in site.routes.items():
            for part in FOLDERS:
                (folder / name / part).mkdir(parents=True)
            (folder / name / "order.json").write_text(
                json.dumps({"url": url, "settings": settings, "without": without})
            )

    def start(self, name: str) -> None:
        self.kill(name)
        with (self._folder / name / "log").open("a") as log:
            self._processes[name] = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.soak.worker"],
                cwd=self._folder / name,
                env={**os.environ, "PYTHONPATH": str(ROOT)},
                stdout=log,
                stderr=log,
            )

    def kill(self, name: str) -> None:
        if process := self._processes.pop(name, None):
            process.kill()
            process.wait()

    def give(self, task: Task) -> None:
        for name in task.workers:
            (draft := self._folder / name / "letter").write_text(json.dumps(task.letter()))
            draft.replace(self._folder / name / "inbox" / task.name)

    def unfinished(self) -> set[str]:
        for name, process in self._processes.items():
            assert process.poll() is None, (self._folder / name / "log").read_text()[-3000:]
        return {task for name in self.names for task in os.listdir(self._folder / name / "inbox")}


@contextlib.contextmanager
def workers(site: Site, folder: Path, without: str | None) -> Iterator[Workers]:
    crew = Workers(site, folder, without)
    try:
        for name in crew.names:
            crew.start(name)
        yield crew
    finally:
        for name in crew.names:
            crew.kill(name)


class Strikes:
    """Each strike is due when so many tasks have ended. Those at the site take a while, and so take turns."""

    def __init__(self, site: Site, crew: Workers, jobs: int, kills: int, dice: random.Random) -> None:
        self.made: Counter[str] = Counter()
        self._site, self._crew = site, crew
        self._pool = ThreadPoolExecutor(1)
        self._running: list[Future[None]] = []
        plan = [(self._kill, dice.choice(crew.names)) for _ in range(kills)]
        if kills:
            plan += [(self._restart, name, dice.uniform(0, 3)) for name in _DAEMONS * max(jobs // 1500, 1)]
            plan += [(self._fill, number % 2 == 1) for number in range(max(jobs // 500, 2))]
        dice.shuffle(plan)
        moments = (jobs * (0.05 + 0.75 * number / len(plan)) for number in itertools.count())
        self._plan = list(zip(plan, moments, strict=False))

    def advance(self, done: int) -> None:
        while self._plan and self._plan[0][1] <= done:
            (strike, *arguments), _ = self._plan.pop(0)
            if strike == self._kill:
                strike(*arguments)
            else:
                self._running.append(self._pool.submit(strike, *arguments))

    def finish(self) -> None:
        self._pool.shutdown()
        for strike in self._running:
            strike.result()

    def _kill(self, name: str) -> None:
        self._crew.start(name)
        self.made["worker killed"] += 1

    def _restart(self, daemon: str, seconds: float) -> None:
        lab, ssh = self._site.lab, self._site.ssh
        ssh.stop() if daemon == "sshd" else lab.stop(daemon)
        time.sleep(seconds)
        ssh.start() if daemon == "sshd" else lab.start(daemon)
        self.made[f"{daemon} restarted"] += 1

    def _fill(self, inodes: bool) -> None:
        with self._site.disk.full(inodes=inodes):
            time.sleep(_FULL_SECONDS)
        self.made["disk out of inodes" if inodes else "disk full"] += 1
