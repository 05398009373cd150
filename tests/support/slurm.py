"""Real Slurm clusters for tests, started by `slurm-lab`."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from tests.support.common import cannot_start, need_root

LAB = Path(__file__).with_name("slurm-lab")


class SlurmLab:
    """`url` and `settings` reach it over REST as root; `env` has what Slurm's commands need."""

    def __init__(self, folder):
        self.folder = folder
        exports = subprocess.run([LAB, "env", folder], capture_output=True, text=True, check=True).stdout
        self.env = dict(line.removeprefix("export ").split("=", 1) for line in exports.splitlines())
        self.env["PATH"] = f"{folder}/bin:{os.environ['PATH']}"
        self.rest_url = self.env["SLURMRESTD_URL"]
        self.token = self.env.pop("SLURM_JWT")
        self.url = self.rest_url.replace("http://", "slurm+http://root@")
        self.workdir = folder / "work"
        self.workdir.mkdir(exist_ok=True)
        self.settings = {"token": self.token, "files": "local", "workdir": str(self.workdir), "poll_interval": 0.3}

    def run(self, *command, **options):
        """Run a command inside the lab and return what it prints."""
        return subprocess.run(
            [LAB, "exec", self.folder, *command], **{"capture_output": True, "text": True, "check": True, **options}
        ).stdout

    def stop(self, daemon):
        """Stop slurmctld, slurmdbd or slurmrestd. Not for the shared labs."""
        subprocess.run([LAB, "stop", self.folder, daemon], capture_output=True, check=True)

    def start(self, daemon):
        subprocess.run([LAB, "start", self.folder, daemon], capture_output=True, check=True)

    def show(self, job_id):
        """Return the fields of `scontrol show job`."""
        return dict(re.findall(r"(\S+?)=(\S*)", self.run("scontrol", "show", "job", job_id)))

    def controller_calls(self):
        """Return how many calls of each kind clients have made, leaving out the nodes' and those of sdiag."""
        counts = re.findall(r"(REQUEST_\w+) .*?count:(\d+)", self.run("sdiag"))
        return Counter({kind: int(n) for kind, n in counts if not re.search("STATS|COMPLETE|PERSIST", kind)})

    def jobs_named(self, prefix):
        """Return {id: state} of the jobs that the controller has seen under a name."""
        rows = (row.split("|", 2) for row in self.run("squeue", "-h", "-t", "all", "-o", "%i|%T|%j").splitlines())
        return {job_id: state for job_id, state, name in rows if name == prefix or name.startswith(f"{prefix}-")}


@contextlib.contextmanager
def slurm_lab(release="trixie", **settings):
    """Start a lab. `settings` are the `SLURM_LAB_*` variables of the script."""
    need_root("a Slurm lab")
    folder = Path(tempfile.mkdtemp(prefix="slurm-lab-", dir="/tmp"))
    folder.chmod(0o755)
    env = {**os.environ, "SLURM_LAB_MIN_JOB_AGE": "3600", **settings}
    try:
        started = subprocess.run([LAB, "up", "--release", release, folder], env=env, capture_output=True, text=True)
        if started.returncode:
            cannot_start(f"Slurm did not start: {started.stderr[-1000:]}")
        yield SlurmLab(folder)
    finally:
        subprocess.run([LAB, "down", folder], capture_output=True)
        shutil.rmtree(folder, ignore_errors=True)


def memory_lab():
    """A lab that enforces memory, and looks at what a job uses every second."""
    if ":memory:" not in Path("/proc/self/cgroup").read_text():
        pytest.skip("a Slurm lab enforces memory only with cgroup v1")
    return slurm_lab(SLURM_LAB_MEMORY="1", SLURM_LAB_CONF="JobAcctGatherFrequency=task=1")


def using(megabytes, seconds=4):
    """Return a command that holds so much memory for a while."""
    return f"python3 -c 'import time; data = b\"x\" * ({megabytes} << 20); time.sleep({seconds})'"


@pytest.fixture(scope="session")
def slurm():
    """Slurm 24.11, shared by all tests."""
    with slurm_lab() as lab:
        yield lab


@pytest.fixture(scope="session")
def old_slurm():
    """Slurm 22.05, shared by all tests."""
    with slurm_lab("bookworm") as lab:
        yield lab
