"""The ways to a lab, and running one scenario over many of them at once."""

import asyncio
import contextlib
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import gridjobs
from gridjobs.backends.slurm.rest.transport import RestTransport
from gridjobs.backends.slurm.settings import SlurmSettings
from tests.support.slurm import SlurmLab
from tests.support.sshd import USERS, sshd

# Each release behind each transport, and each kind of transport once as an unprivileged user.
EVERYWHERE = [
    "24-rest-root",
    "24-ssh-labuser",
    "24-commands-root",
    "22-rest-labuser",
    "22-ssh-root",
    "22-commands-root",
]
TIMEOUT = 180
# For what is pure.
SLURM = RestTransport(SlurmSettings(url="slurm+http://127.0.0.1:1"))


@dataclass
class Route:
    """One way to one lab, as one user."""

    lab: SlurmLab
    url: str
    settings: dict
    user: str

    @property
    def workdir(self):
        return Path(self.settings["workdir"])

    @property
    def is_rest(self):
        return "+http" in self.url

    async def run(self, *command):
        try:
            return await asyncio.to_thread(self.lab.run, *command)
        except subprocess.CalledProcessError as error:
            error.add_note(error.stderr)
            raise

    async def show(self, job_id):
        return await asyncio.to_thread(self.lab.show, job_id)

    def connect(self, **settings):
        return gridjobs.connect(self.url, **{**self.settings, **settings})


class Routes(contextlib.ExitStack):
    """Gives routes by names such as `24-ssh-labuser`, and starts the servers for them on first use."""

    def __init__(self, labs):
        super().__init__()
        self._labs = labs
        self._servers = {}

    def sshd(self, lab):
        if lab not in self._servers:
            self._servers[lab] = self.enter_context(sshd(lab))
        return self._servers[lab]

    async def each(self, scenario, names=EVERYWHERE, **settings):
        """Run `scenario(cluster, route)` over the routes together, and return what each returns."""

        async def run(name, route):
            try:
                async with route.connect(**settings) as cluster, asyncio.timeout(TIMEOUT):
                    return await scenario(cluster, route)
            except BaseException as error:
                error.add_note(f"over {name}")
                raise

        chosen = {name: self(name) for name in names}
        results = await asyncio.gather(*(run(*pair) for pair in chosen.items()), return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results

    def __call__(self, name):
        release, transport, user = name.split("-")
        lab = self._labs(release)
        workdir = tempfile.mkdtemp(prefix=f"{transport}-", dir=lab.workdir)
        os.chown(workdir, USERS[user], USERS[user])
        settings = {"workdir": workdir, "poll_interval": 0.5}
        if transport == "commands":
            return Route(lab, "slurm://", settings | {"bin_dir": str(lab.folder / "bin")}, user)
        if transport in ("ssh", "openssh"):
            server = self.sshd(lab)
            return Route(lab, server.url(user), settings | server.settings | {"openssh": transport == "openssh"}, user)
        if user == "root":
            return Route(lab, lab.url, lab.settings | settings, user)
        server = self.sshd(lab)
        settings |= {"token": lab.env["SLURM_LAB_LABUSER_JWT"], "files": server.url(user, "ssh"), **server.settings}
        return Route(lab, lab.url.replace("root@", f"{user}@"), settings, user)


async def finish(cluster, **fields):
    """Run a job, and return its status and its output."""
    status = await cluster.wait(await cluster.submit(gridjobs.JobSpec(**fields)))
    return status, await lines(cluster, status.handle)


async def lines(cluster, handle, **options):
    return [line async for line in cluster.logs(handle, **options)]


async def until(check, every=0.3):
    """Return the first true value of `await check()`."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := await check()):
        assert time.monotonic() < deadline, f"gave up waiting for {check}"
        await asyncio.sleep(every)
    return value
