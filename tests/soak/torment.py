"""The short soak of one site. Its strikes follow the work and not the clock, so a slow machine misses none."""

import itertools
import json
import random
import signal
import time
import uuid
from collections import defaultdict
from datetime import UTC, datetime

import psutil

from tests.soak.check import Findings, check, new_folder, new_task
from tests.soak.lives import Fate, Worker
from tests.soak.sites import NAME
from tests.support.common import eventually

KILLS = {"worker killed", "worker killed in submit", "worker killed in cancel", "outage"}
_PATIENCE = 600
# How a job ends, and whether its task has a record. The two workers take turns.
_KINDS = [("exit 3", False), ("exit 0", False), ("exit 0", True), ("exit 3", True), ("exit 0", False), ("exit 0", True)]


def _tasks(site, folder, dice):
    """The first never ends; its length is unique, so that its process can be told from all others."""
    length = 3600 + uuid.uuid4().int % 10**9 / 10**9
    tasks = [new_task(folder, f"{NAME}0", "sleep", length, record=True, timeout=3000, program=site.program)]
    for number, (ending, record) in zip(range(1, site.size), itertools.cycle(_KINDS), strict=False):
        seconds = round(dice.uniform(0, 0.6), 1)
        tasks.append(new_task(folder, f"{NAME}{number}", ending, seconds, record=record, program=site.program))
    return tasks


class _Torment:
    """Two workers. The first holds the endless task, so it is there to be struck until that has timed out."""

    def __init__(self, site, folder, tasks, dice, look_up):
        self.findings = Findings()
        self._site, self._folder, self._dice, self._endless = site, folder, dice, tasks[0]
        self._deadline = time.monotonic() + _PATIENCE
        self._is_down = False
        self._workers = []
        for number in range(2):
            order = {"url": site.url, "settings": {**site.settings, "poll_interval": 0.2}, "tasks": tasks[number::2]}
            order |= {"folder": str(folder), "look_up": look_up, "at_once": 2}
            fates = [Fate("submit"), Fate("submit", within=dice.uniform(0, site.submit_time))]
            self._workers.append(Worker(order, fates, folder / f"worker{number}.log"))

    def run(self):
        site, dice, first = self._site, self._dice, self._workers[0]
        try:
            for worker in self._workers:
                worker.start()
            made = dice.randint(2, site.size // 2)
            self._until(lambda: len(site.jobs()) >= made)
            self._outage()
            for worker in (*self._workers, first):
                self._pass(dice.uniform(0.1, 0.8))
                self._strike(worker)
            self._until(lambda: len(list(self._folder.glob("verdicts/*[0-9]"))) == site.size - 1)
            self._until((self._folder / "runs" / self._endless["name"]).exists)
            self._outage(self._time_out)
            self._until(lambda: all(worker.exit_code == 0 for worker in self._workers))
        finally:
            for worker in self._workers:
                worker.kill()

    def _until(self, done):
        """Wait, and meanwhile replace the workers that have met their fate."""
        while not done():
            assert time.monotonic() < self._deadline, f"the workers did not finish; see {self._folder}"
            for worker in self._workers:
                if worker.exit_code:
                    assert worker.exit_code == -signal.SIGKILL, worker.log.read_text()[-3000:]
                    self.findings.faults[f"worker killed in {worker.fates.pop(0).method}"] += 1
                    self._restart(worker)
            time.sleep(0.1)

    def _pass(self, seconds):
        end = time.monotonic() + seconds
        self._until(lambda: time.monotonic() > end)

    def _strike(self, worker):
        if worker.kill():
            self.findings.faults["worker killed"] += 1
            self._restart(worker)

    def _restart(self, worker):
        if self._site.takes_twins and not self._is_down:
            # A fork is quicker than any real restart, and must not overtake the dead worker's last request.
            with self._site.down():
                pass
        elif self._site.kill_dispatcher:
            self._kill_dispatcher()
        worker.start()

    def _kill_dispatcher(self):
        killed = self._site.kill_dispatcher()
        self.findings.faults["dispatcher killed"] += killed
        return killed

    def _outage(self, meanwhile=lambda: None):
        """Take the server away until the workers have run into that."""
        if self._site.down is None:
            self._until(self._kill_dispatcher)
            meanwhile()
        else:
            with self._site.down():
                self._is_down = True
                meanwhile()
                enough = self._failed_calls() + 3
                self._pass(self._dice.uniform(0.3, 1))
                self._until(lambda: self._failed_calls() >= enough)
                self._is_down = False
        self.findings.faults["outage"] += 1

    def _failed_calls(self):
        return sum(worker.failed_calls for worker in self._workers)

    def _time_out(self):
        """Bring the endless task's deadline forward while nobody waits. A short one could pass before its job ran."""
        worker, path = self._workers[0], self._folder / "records" / self._endless["name"]
        self.findings.faults["worker killed"] += worker.kill()
        path.write_text(json.dumps(json.loads(path.read_text()) | {"deadline": datetime.now(UTC).isoformat()}))
        worker.fates = [Fate("cancel")]
        self._restart(worker)


def _runs(task):
    return any(process.info["cmdline"] == task["line"].split() for process in psutil.process_iter(["cmdline"]))


def soak(open_site, parent, seed=1, *, look_up=True):
    with open_site(seed) as site:
        dice, folder = random.Random(seed), new_folder(site.folder or parent)
        if site.folder:
            folder.chmod(0o755)
            (folder / "runs").chmod(0o777)
        tasks = _tasks(site, folder, dice)
        torment = _Torment(site, folder, tasks, dice, look_up)
        torment.run()
        site.settle()
        findings, recorded = torment.findings, defaultdict(dict)
        for name, job_id, state in site.jobs():
            recorded[name][job_id] = state
        check(folder, tasks, recorded, findings, exit_codes=site.exit_codes)
        if look_up:
            try:
                eventually(lambda: not _runs(tasks[0]), every=0.5)
            except AssertionError:
                findings.orphans.append(f"{tasks[0]['name']}: its process runs on")
        if site.payments and site.payments() != len(tasks):
            findings.duplicates.append(f"{site.payments()} payments for {len(tasks)} tasks")
        findings.faults.update(f"line: {fault}" for fault in site.faults())
    return findings
