"""The soak's cluster, and the ways to it."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tests.support.disk import shared_disk
from tests.support.proxy import FaultProxy
from tests.support.relay import Relay
from tests.support.slurm import slurm_lab
from tests.support.sshd import USERS, sshd

IN_WORKDIR = ("workdir-1", "workdir-2", "workdir-rest")
IN_SCRATCH = ("scratch-1", "scratch-2")
_LAG = 6
# A retry waits 5 s for a job that may be on its way.
_THAW = 9
_LINK_FAULTS = ("cut", "frozen", None, "cut", "frozen", "stalled", None, None)
_ENDINGS = "/run/endings"


@dataclass(frozen=True)
class Ending:
    """What slurmctld wrote as a job or an element ended. `job` is the id that sbatch gave."""

    job: str
    own_id: str
    index: str
    state: str
    code: int
    submitted: float
    ended: float


@contextlib.contextmanager
def soak_lab(ids: int) -> Iterator[Any]:
    """Start a lab with only so many job ids. Jobs leave its controller soon, so finding them takes the database too."""
    lines = [f"MaxJobId={ids}", f"MaxJobCount={ids - 1}", "MaxArraySize=10"]
    lines += ["JobCompType=jobcomp/filetxt", f"JobCompLoc={_ENDINGS}"]
    with slurm_lab(SLURM_LAB_MIN_JOB_AGE="5", SLURM_LAB_CONF="\n".join(lines)) as lab:
        yield lab


@dataclass(frozen=True)
class Site:
    """`routes` has each worker's URL and settings."""

    lab: Any
    disk: Any
    login: Any
    ssh: Any
    relay: Relay
    proxies: tuple[FaultProxy, ...]
    routes: dict[str, tuple[str, dict[str, Any]]]

    def live(self) -> list[tuple[str, ...]]:
        """Return the task's name, the id and the state of each job that has not ended."""
        rows = (row.split("|") for row in self.lab.run("squeue", "-h", "-o", "%j|%i|%T").splitlines())
        return [(name.rpartition("-")[0], job, state) for name, job, state in rows]

    def endings(self) -> dict[str, list[Ending]]:
        """Return by name the ends of all jobs that the lab has had."""
        found = defaultdict(list)
        for line in Path(f"{self.lab.folder}{_ENDINGS}").read_text().splitlines():
            row = dict(re.findall(r"(\w+)=(\S*)", line))
            times = (datetime.fromisoformat(row[key]).replace(tzinfo=UTC) for key in ("SubmitTime", "EndTime"))
            ids = row.get("ArrayJobId", row["JobId"]), row["JobId"], row.get("ArrayTaskId", "-")
            code, signal = map(int, row["ExitCode"].split(":"))
            ending = Ending(*ids, row["JobState"], code or -signal, *(time.timestamp() for time in times))
            found[row["Name"].rpartition("-")[0]].append(ending)
        return found


@contextlib.contextmanager
def site(lab: Any, folder: Path, jobs: int, seed: int) -> Iterator[Site]:
    with (
        shared_disk(lab, 2**24 + jobs * 2**16, dict.fromkeys(("workdir", "scratch"), USERS["labuser"])) as disk,
        disk.login_node(_LAG, seed) as login,
        sshd(login, config=["Compression no"]) as ssh,
        Relay(ssh.port, _LINK_FAULTS, _THAW, seed) as relay,
        FaultProxy(lab.rest_url, rate=0.15, seed=seed) as proxy,
        FaultProxy(lab.rest_url, rate=0.15, seed=seed + 1) as lone_proxy,
    ):
        for each in (proxy, lone_proxy):
            # The fault that matters most is not left to chance.
            each.fail("drop_reply", 2, when=lambda request: request.path.endswith("/job/submit"))
        login_node = f"labuser@127.0.0.1:{relay.port}"
        workdir, scratch = ({name: str(disk.path / name)} for name in ("workdir", "scratch"))
        # Here no claim can be written, so the look-up by key is all that there is.
        (unclaimed := folder / "unclaimed").mkdir()
        unclaimed.chmod(0o777)
        (unclaimed / ".gridjobs").touch()
        keys = {
            "key_file": ssh.settings["key_file"],
            "ssh_config": ssh.settings["ssh_config"],
            "host_key": ssh.host_key,
        }
        token = {"token": lab.env["SLURM_LAB_LABUSER_JWT"]}
        routes = {
            **dict.fromkeys(IN_WORKDIR[:2], (f"slurm+ssh://{login_node}", keys | workdir)),
            **dict.fromkeys(IN_SCRATCH, (f"slurm+ssh://{login_node}", keys | scratch)),
            "workdir-rest": (_rest(proxy, "labuser"), token | keys | workdir | {"files": f"ssh://{login_node}"}),
            "scratch-root": (_rest(proxy, "root"), {"token": lab.token, "files": "local", "scratch": f"{folder}/root"}),
            "rest-alone": (_rest(lone_proxy, "labuser"), token | {"workdir": str(unclaimed)}),
        }
        routes = {name: (url, settings | {"lost_after": 4 * _LAG}) for name, (url, settings) in routes.items()}
        yield Site(lab, disk, login, ssh, relay, (proxy, lone_proxy), routes)


def _rest(proxy: FaultProxy, user: str) -> str:
    return proxy.url.replace("http://", f"slurm+http://{user}@")
