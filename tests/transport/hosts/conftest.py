import contextlib

import pytest

from gridjobs.transport.hosts import LocalHost, SshSettings, ssh_host
from tests.support.sshd import sshd

# Text on both streams, before and after each command, some of it without a line end.
NOISE = """
echo 'Welcome! Submitted batch job 1'; printf 'quota: 99%%' >&2; printf 'no line end'
trap 'echo goodbye; echo goodbye >&2' EXIT
cd /
"""


@pytest.fixture(scope="session")
def server():
    with sshd() as started:
        yield started


@pytest.fixture(scope="session")
def noisy_server(tmp_path_factory):
    banner = tmp_path_factory.mktemp("banner") / "text"
    banner.write_text("Authorised users only. Permission denied (to others).\n")
    with sshd(config=[f"Banner {banner}"]) as started:
        (started.home() / ".bashrc").write_text(NOISE)
        yield started


@pytest.fixture(scope="session")
def server_without_sftp():
    with sshd(sftp=False) as started:
        yield started


@pytest.fixture
async def reach():
    """Give a function that makes a host for a server, with some of its settings changed."""
    async with contextlib.AsyncExitStack() as stack:

        def make(server, user="root", url=None, **settings):
            host = ssh_host(url or server.url(user), SshSettings(**{**server.settings, **settings}))
            stack.push_async_callback(host.aclose)
            return host

        yield make


@pytest.fixture(params=[pytest.param(False, id="asyncssh"), pytest.param(True, id="openssh")])
def openssh(request):
    return request.param


_SITES = {
    "sftp": ("server", False),
    "no-sftp": ("server_without_sftp", False),
    "noisy": ("noisy_server", False),
    "noisy-openssh": ("noisy_server", True),
}


@pytest.fixture(params=["local", *(pytest.param(name, marks=pytest.mark.slow) for name in _SITES)])
def host(request, reach):
    """Each kind of host. All of them see this machine's files."""
    if request.param == "local":
        return LocalHost()
    name, openssh = _SITES[request.param]
    return reach(request.getfixturevalue(name), openssh=openssh)
