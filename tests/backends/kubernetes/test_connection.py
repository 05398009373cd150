"""Signing in to a real Kubernetes, and watching it."""

import asyncio
import json
import os
import subprocess
import sys

import pytest

import gridjobs
from gridjobs import JobSpec
from gridjobs.backends.kubernetes.doctor import NEEDS
from gridjobs.backends.kubernetes.views import Views
from tests.support.common import eventually
from tests.support.projects import write
from tests.support.same_everywhere import until

pytestmark = pytest.mark.slow
WAITING = JobSpec(command="true", partition="nobody-serves-this")
_IN_A_POD = """
mount -t tmpfs tmpfs /var/run/ && mkdir -p /var/run/secrets/kubernetes.io &&
cp -r "$0" /var/run/secrets/kubernetes.io/serviceaccount && exec "$1" -c 'from gridjobs.cli import main; main()' \
  doctor --on kubernetes://"""


async def test_an_exec_plugin_is_run_again_when_its_token_is_refused(lab, connect, tmp_path):
    def issue(account):
        lab.kubectl("create", "serviceaccount", account)
        lab.kubectl("create", "rolebinding", account, "--role=gridjobs", f"--serviceaccount=jobs:{account}")
        status = {"token": lab.kubectl("create", "token", account).strip()}
        (tmp_path / "answer").write_text(
            json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status})
        )

    version = "client.authentication.k8s.io/v1"
    command = {"apiVersion": version, "command": "sh", "args": ["-c", f"echo >>{tmp_path}/runs; cat {tmp_path}/answer"]}
    issue("first")
    async with connect(kubeconfig=lab.kubeconfig({"exec": command})) as cluster:

        async def has_signed_in_again():
            await cluster.jobs(name="none")
            return len((tmp_path / "runs").read_text()) == 2

        assert not await has_signed_in_again()
        issue("second")
        lab.kubectl("delete", "serviceaccount", "first")
        assert await until(has_signed_in_again)


def test_a_pod_uses_its_own_account(lab, tmp_path):
    account = write(tmp_path / "account", {"token": lab.token, "namespace": "jobs"})
    (account / "ca.crt").write_bytes((lab.folder / "run/tls.crt").read_bytes())
    env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(lab.port), "HOME": str(tmp_path)}
    command = ["unshare", "--mount", "sh", "-c", _IN_A_POD, account, sys.executable]
    done = subprocess.run(command, env={"PATH": os.defpath + ":/usr/sbin", **env}, capture_output=True, text=True)
    assert (done.returncode, "can run jobs in the namespace jobs" in done.stdout) == (0, True), done.stderr


async def test_the_manuals_role_is_the_least_and_doctor_names_what_is_lacking(lab, connect):
    rules = lab.get("role", "gridjobs")["rules"]
    assert {resource: tuple(rule["verbs"]) for rule in rules for resource in rule["resources"]} == NEEDS
    async with connect(kubeconfig=lab.kubeconfig({"token": lab.kubectl("create", "token", "default").strip()})) as bare:
        failed = [check async for check in bare._client.session.backend.diagnose() if check.ok is False]
        assert "cannot create jobs" in failed[0].detail
        with pytest.raises(gridjobs.Rejected, match="gridjobs doctor"):
            await bare.submit(JobSpec(command="true"))


async def test_capacity_needs_a_wider_role_and_placement_does_without(lab, cluster, connect, tmp_path):
    async with connect(kubeconfig=str(lab.folder / "run/kubeconfig")) as administrator:
        (pool,) = (await administrator.capacity()).pools
    assert (pool.nodes, pool.cpus, pool.gpus, pool.free_memory > 0) == (1, os.cpu_count(), 0, True)
    async with gridjobs.connect(f"local://{tmp_path}", memory="1M") as small:
        outcome = await gridjobs.arun(JobSpec(command="true", memory="50M"), on=[small, cluster])
    assert outcome.handle.backend == "kubernetes"


async def test_waits_make_no_calls_and_outlive_an_expired_watch_and_a_restart(lab, connect, monkeypatch):
    follow, expired = Views._follow, []

    async def from_long_ago(self, path, version):
        expired.append(path)
        await follow(self, path, "1" if len(expired) <= 2 else version)

    monkeypatch.setattr(Views, "_follow", from_long_ago)
    async with connect(poll_interval=0.2) as cluster, connect(weight=2) as other:
        handles = [await other.submit(WAITING) for _ in range(10)]
        # A server that starts refuses everyone for a moment, which ends a wait only if its connection has never worked.
        await cluster.status(handles[0])
        waits = asyncio.gather(*(cluster.wait(handle, 500) for handle in handles))
        views = cluster._client.session.backend._views

        async def is_watching():
            return len(expired) > 2 and all(views._views.get(h.id) and views._views[h.id].is_watched for h in handles)

        lab.daemon("kube-apiserver").kill()
        await asyncio.to_thread(eventually, lambda: _answers(lab), 400, 1)
        await until(is_watching)
        before = lab.requests()
        await asyncio.sleep(3)
        assert lab.requests() - before <= 2
        await asyncio.gather(*map(other.cancel, handles))
        assert {status.state for status in await waits} == {"cancelled"}


def _answers(lab):
    try:
        return lab.kubectl("get", "--raw", "/readyz")
    except subprocess.CalledProcessError:
        return False
