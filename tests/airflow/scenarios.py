"""Runs the tests that need the real stack all at once: each mostly waits, for Airflow or for Slurm."""

import concurrent.futures
import contextlib
import fcntl
import functools
import os
import threading
import time
import uuid

import pytest

from tests.support.airflow import NEWEST, PATIENCE, RELEASE
from tests.support.common import eventually
from tests.support.proxy import FaultProxy
from tests.support.sshd import sshd

_registered = {}
# For scenarios that need triggerers of their own.
LATER = int(RELEASE != NEWEST)
_squeue_lock = threading.Lock()


def scenario(*cases, turn=0):
    """Make `function(scene, *case)` a test for each case, which begins as soon as the stack is up.

    One with a later `turn` has the stack to itself, after those with an earlier one.
    """

    def register(function):
        ids = ["-".join(map(str, case)) for case in cases] or ["run"]
        for name, case in zip(ids, cases or [()], strict=True):
            _registered[f"{function.__name__}[{name}]"] = turn, lambda scene, case=case: function(scene, *case)

        @pytest.mark.slow
        @pytest.mark.timeout(3 * PATIENCE)
        @pytest.mark.parametrize("case", ids)
        def test(scenarios, case):
            scenarios[f"{function.__name__}[{case}]"].result()

        return test

    return register


@functools.lru_cache(maxsize=1)
def _squeue(slurm, second):
    return [row.split("|", 2) for row in slurm.run("squeue", "-h", "-t", "all", "-o", "%i|%T|%j").splitlines()]


class Scene:
    """What one scenario has to itself: a job name, a folder, and a gate that its jobs wait at."""

    def __init__(self, airflow, slurm, stack):
        self.airflow, self.slurm, self.enter = airflow, slurm, stack.enter_context
        self._stack = stack
        self.name = f"s{uuid.uuid4().hex[:10]}"
        self.folder = slurm.workdir / self.name
        self.folder.mkdir()
        self._gate = self.enter((self.folder / "gate").open("w"))
        fcntl.flock(self._gate, fcntl.LOCK_EX)
        self.at_gate = f"flock -s {self.folder}/gate true"

    def without_the_triggerer(self):
        """Where triggerers have no queues, leave the tasks to those that the scenario starts. It needs a `turn`."""
        if not self.airflow.has_queues:
            self.airflow.stop("triggerer")
            self._stack.callback(self.airflow.start, "triggerer")

    def open_gate(self):
        fcntl.flock(self._gate, fcntl.LOCK_UN)

    def start(self, dag_id, command=None, **conf):
        """Run a DAG of one task, whose job by default waits at the gate, and return that task."""
        conf = {"conn_id": "slurm", "name": self.name, "command": command or f"echo begun; {self.at_gate}", **conf}
        return self.airflow.trigger(dag_id, **conf).task("job")

    def connect(self, url=None, **settings):
        """Add a connection to Slurm of this scene's own."""
        settings = {**self.slurm.settings, **settings}
        self.airflow.add_connection(self.name, url or self.slurm.url, password=settings.pop("token"), **settings)
        return self.name

    def over_ssh(self, conn_id):
        """Lead a connection to Slurm over SSH while the scenario lasts."""
        server = self.enter(sshd(self.slurm))
        self._stack.callback(_connect_all, self.airflow, self.slurm)
        self.airflow.add_connection(conn_id, server.url(), **server.settings)

    def through(self, proxy=None, **settings):
        """Return a proxy before Slurm, which the connection `name` goes through."""
        proxy = self.enter(proxy or FaultProxy(self.slurm.rest_url))
        self.connect(proxy.url.replace("http://", "slurm+http://root@"), **settings)
        return proxy

    def jobs(self, fresh=True):
        """Return {id: state} of the jobs that Slurm has seen under this scene's name, oldest first."""
        with _squeue_lock:
            rows = _squeue(self.slurm, time.monotonic() if fresh else int(time.monotonic()))
        mine = [(job_id, state) for job_id, state, name in rows if name.startswith(self.name)]
        return dict(sorted(mine, key=lambda job: int(job[0].partition("_")[0])))

    def states(self):
        return list(self.jobs().values())

    def wait_for_jobs(self, *states):
        try:
            eventually(lambda: tuple(self.jobs(fresh=False).values()) == states, PATIENCE, 1, f"jobs {states}")
        except AssertionError as error:
            error.add_note(f"Slurm has {self.jobs()}")
            raise

    def sbatch(self, *options):
        script = f"echo begun; {self.at_gate}; echo ended"
        words = ["--parsable", "-J", self.name, "-D", self.folder, "--wrap", script, *options]
        return self.slurm.run("sbatch", *words).strip()


def kill_worker(task, number):
    pid = eventually(lambda: task.row.get("pid"), PATIENCE)
    os.kill(pid, number)


def _connect_all(airflow, slurm):
    settings = dict(slurm.settings, poll_interval=1, job_url="https://portal.example.org/jobs/{id}")
    airflow.add_connection("slurm", slurm.url, "gridslurm", password=settings.pop("token"), **settings)


def start_all(names, airflow, slurm):
    """Start those of the named tests that are scenarios, and return their futures."""

    def play(name, future):
        concurrent.futures.wait([futures[other] for other in futures if _registered[other][0] < _registered[name][0]])
        try:
            with contextlib.ExitStack() as stack:
                _registered[name][1](Scene(airflow, slurm, stack))
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    _connect_all(airflow, slurm)
    futures = {name: concurrent.futures.Future() for name in names if name in _registered}
    for name, future in futures.items():
        threading.Thread(target=play, args=(name, future), daemon=True).start()
    return futures
