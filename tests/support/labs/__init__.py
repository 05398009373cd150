"""Real Grid Engine, HTCondor and Kubernetes for tests, started by the script `lab`. Their user is labuser."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.common import cannot_start, eventually, need_root
from tests.support.docs import blocks
from tests.support.sshd import USERS, sshd

SCRIPT = Path(__file__).with_name("lab")
UID = USERS["labuser"]
IMAGE = "lab.invalid/python:1"
# Runs the rest as labuser, who may enter a lab and read this checkout.
_POWERS = "+sys_admin,+sys_chroot,+sys_ptrace,+setuid,+setgid,+dac_read_search"
AS_LABUSER = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
AS_LABUSER += [f"--inh-caps={_POWERS}", f"--ambient-caps={_POWERS}"]


class Lab:
    has_own_network = True

    def __init__(self, name, folder):
        self.name, self.folder = name, folder

    @property
    def pid(self):
        return int((self.folder / "init.pid").read_text())

    def new_folder(self):
        """Return an empty folder of labuser's that jobs see."""
        folder = Path(tempfile.mkdtemp(prefix="work-", dir=self.folder))
        os.chown(folder, UID, UID)
        folder.chmod(0o755)
        return folder

    def run(self, *command, uid=UID, **options):
        """Run a command inside the lab and return what it prints."""
        options = {"capture_output": True, "text": True, "check": True, "cwd": "/tmp", **options}
        env = {**os.environ, "LAB_UID": str(uid)}
        return subprocess.run([self.folder / "bin/enter", *map(str, command)], env=env, **options).stdout

    def daemon(self, name):
        return next(child for child in psutil.Process(self.pid).children(recursive=True) if child.name() == name)


class SchedulerLab(Lab):
    """`url` and `settings` reach it over SSH, through `ssh`."""

    def reached_by(self, server):
        self.ssh, self.url = server, server.url("labuser", f"{self.name}+ssh")
        self.settings = {**server.settings, "poll_interval": 1}


class KubernetesLab(Lab):
    """`url` and `settings` lead to the namespace `jobs`, under the role that the manual gives and no other."""

    url = "kubernetes://"

    def kubectl(self, *words, **options):
        command = [self.folder / "bin/kubectl", f"--kubeconfig={self.folder}/run/kubeconfig", "-n", "jobs", *words]
        return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout

    def get(self, kind, *words):
        found = json.loads(self.kubectl("get", kind, *words, "-o", "json"))
        return found.get("items", found)

    def prepare(self):
        self.port = int((self.folder / "run/port").read_text())
        self.kubectl("create", "namespace", "jobs")
        self.kubectl("apply", "-f", "-", input=blocks("docs/clusters/kubernetes.md", "yaml")[0])
        self.token = self.kubectl("create", "token", "gridjobs", "--duration=24h").strip()
        eventually(lambda: len(self.get("serviceaccounts")) == 2, every=0.5)
        self.settings = {"kubeconfig": self.kubeconfig(), "defaults": {"image": IMAGE}}

    def kubeconfig(self, user=None, port=None):
        """Write one for this user, by default the manual's account, and return its path."""
        cluster = {"server": f"https://127.0.0.1:{port or self.port}"}
        cluster["certificate-authority"] = f"{self.folder}/run/tls.crt"
        config = {
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "me", "user": user or {"token": self.token}}],
            "contexts": [{"name": "a:b/c", "context": {"cluster": "lab", "user": "me", "namespace": "jobs"}}],
            "current-context": "a:b/c",
        }
        (path := self.new_folder() / "kubeconfig").write_text(json.dumps(config))
        return str(path)

    def volume(self, folder):
        return {str(folder): {"hostPath": {"path": str(folder)}}}

    def requests(self):
        """Return how many requests about Jobs and pods the server has answered to those who are not its own."""
        rows = self.kubectl("get", "--raw", "/metrics").splitlines()
        counted = (row for row in rows if row.startswith("apiserver_flowcontrol_dispatched_requests_total"))
        return sum(int(float(row.split()[-1])) for row in counted if 'flow_schema="service-accounts"' in row)


@contextlib.contextmanager
def _started(kind, name):
    need_root(f"a lab of {name}")
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-lab-", dir="/tmp"))
    folder.chmod(0o755)
    try:
        done = subprocess.run([SCRIPT, name, "up", folder], capture_output=True, text=True)
        if done.returncode:
            cannot_start(f"{name} did not start: {done.stderr[-1000:]}")
        yield kind(name, folder)
    finally:
        subprocess.run([SCRIPT, name, "down", folder], capture_output=True)
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def scheduler_lab(name):
    with _started(SchedulerLab, name) as lab, sshd(lab) as server:
        lab.reached_by(server)
        yield lab


@contextlib.contextmanager
def kubernetes_lab():
    if not shutil.which("micromamba"):
        pytest.skip("the Kubernetes lab is installed with micromamba")
    if ":memory:" not in Path("/proc/self/cgroup").read_text():
        pytest.skip("the Kubernetes lab needs cgroup v1")
    with _started(KubernetesLab, "kubernetes") as lab:
        lab.prepare()
        yield lab


@pytest.fixture(scope="session")
def gridengine():
    with scheduler_lab("gridengine") as lab:
        yield lab


@pytest.fixture(scope="session")
def htcondor():
    with scheduler_lab("htcondor") as lab:
        yield lab


@pytest.fixture(scope="package")
def kubernetes():
    with kubernetes_lab() as lab:
        yield lab
