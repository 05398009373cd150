"""Jobs that a test can hold and release, and tests that run side by side."""

import contextlib
import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from gridjobs.backends.local.settings import LocalSettings
from gridjobs.client.blocking import BlockingCluster
from gridjobs.client.cluster import Cluster
from gridjobs.model.identity import split_job_name
from tests.support.common import eventually
from tests.support.prefect import PATIENCE, QUIET

BOTH = ("local", "slurm")
SLURM = ("slurm",)


def side_by_side(scenario=None, *, on=("local",), idle=False):
    """Make a test of `scenario(site, here)` for each backend. All start together, when the server is first needed.

    They overlap tests that redirect this process to a fake cluster, so they run their flows in other processes.
    An `idle` one mostly waits for a clock, so it starts first and takes nobody's turn.
    """
    if scenario is None:
        return functools.partial(side_by_side, on=on, idle=idle)

    @pytest.mark.slow
    @pytest.mark.parametrize("backend", on)
    def test(scenarios, backend):
        scenarios[scenario, backend].result()

    test.scenario, test.idle = scenario, idle
    test.__name__ = scenario.__name__
    return test


def variables(here, **more):
    """Return job variables that run a flow on `here`, with this environment and with Prefect's reporting off."""
    env = {**QUIET, "PREFECT_HOME": str(here.folder / "home")}
    return {"cluster": here.url, "setup": [f". {sys.prefix}/bin/activate"], "env": env, **more}


def without_runner(here, **more):
    """Like `variables`, where Prefect's runner plays no part. Starting it is most of a short run's work."""
    return variables(here, command="exec python -m prefect.engine", workdir=str(here.folder), **more)


class Place:
    """Where one test's jobs run, at `url`. Its folder is one that jobs in a Slurm lab can see too."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="gridjobs-prefect-", dir="/tmp"))
        self.gate = self.folder / "gate"
        # A job that runs until `release`, and no longer than its test.
        self.held = f"echo held; while [ -d {self.folder} ] && [ ! -e {self.gate} ]; do sleep 1; done; echo released"
        self._stack = contextlib.ExitStack()
        self._stack.callback(shutil.rmtree, self.folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def beside(self, other):
        """Return another place, which is cleared away with this one."""
        return self._stack.enter_context(other)

    def release(self):
        self.gate.touch()

    def names(self):
        return [job.name for job in self.jobs()]

    def states(self, name=None):
        return [job.state for job in self.jobs(name)]

    def until(self, *states, name=None):
        """Wait until the jobs, oldest first, are in these states."""
        try:
            eventually(lambda: self.states(name) == list(states), PATIENCE, 0.5)
        except AssertionError:
            assert self.states(name) == list(states)


class Here(Place):
    """A local cluster of the test's own."""

    def __init__(self):
        super().__init__()
        self.address = f"local://{self.folder}/state"
        self.url = f"{self.address}?cpus=64&poll_interval=0.3&kill_after=20"
        self.cluster = BlockingCluster(Cluster(LocalSettings(url=self.address, cpus=64)))
        self._stack.callback(self.cluster.close)

    def jobs(self, name=None):
        return self.cluster.history(limit=None, name=name)[::-1]


class SlurmJob(NamedTuple):
    id: str
    name: str
    state: str


class OnSlurm(Place):
    """A work directory of the test's own in the lab. Its jobs are as squeue lists them, in our words for states."""

    WORDS = (("PENDING", "queued"), ("COMPLETED", "succeeded"))

    def __init__(self, lab):
        super().__init__()
        self.lab = lab
        (self.folder / "token").write_text(lab.token)
        self.url = f"{lab.url}?token_file={self.folder}/token&files=local&workdir={self.folder}&poll_interval=2"

    def jobs(self, name=None):
        squeue = [self.lab.folder / "bin" / "squeue", "-h", "-t", "all", "-S", "i", "-o", "%Z|%i|%j|%T"]
        rows = (row.split("|") for row in subprocess.check_output(squeue, text=True).splitlines())
        jobs = [
            SlurmJob(job_id, split_job_name(full_name)[0], dict(self.WORDS).get(state, state.lower()))
            for folder, job_id, full_name, state in rows
            if folder == str(self.folder)
        ]
        return [job for job in jobs if name in (None, job.name)]
