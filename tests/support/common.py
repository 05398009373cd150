"""Small things that many tests need."""

import contextlib
import os
import socket
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
GOLDEN = ROOT / "tests" / "golden"
_PORTS = range(10_000, 20_000)


def cannot_start(reason):
    """Skip a test whose server cannot run on this machine. In CI that is a failure."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def need_root(what):
    if os.geteuid() != 0:
        cannot_start(f"{what} needs root")


def apt_install(*packages):
    """Install Debian packages that are missing."""
    query = subprocess.run(["dpkg-query", "-W", "-f", "${Status}\n", *packages], capture_output=True, text=True)
    if query.stdout.count("install ok installed") == len(packages):
        return
    need_root(f"installing {', '.join(packages)}")
    apt = ["apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]
    subprocess.run([*apt, "update"], capture_output=True)
    done = subprocess.run(
        [*apt, "install", "-y", "--no-install-recommends", *packages],
        env={**os.environ, "DEBIAN_FRONTEND": "noninteractive"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        cannot_start(f"apt could not install {', '.join(packages)}: {done.stderr[-500:]}")


def free_port():
    """Return a port that stays free while a server starts, however long that takes.

    It lies below those that the kernel and the labs give out, and a count in a file gives each suite others.
    """
    with open(f"/tmp/gridjobs-test-ports-{os.getuid()}", "ab", buffering=0) as count:
        for _ in _PORTS:
            count.write(b".")
            with socket.socket() as probe, contextlib.suppress(OSError):
                probe.bind(("127.0.0.1", _PORTS[count.tell() % len(_PORTS)]))
                return probe.getsockname()[1]
    raise OSError(f"no port in {_PORTS} is free")


def eventually(check, timeout=60, every=0.1, what=None):
    """Return the first true value of `check()`. The time-out only keeps a broken test from hanging."""
    deadline = time.monotonic() + timeout
    while not (value := check()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or check}"
        time.sleep(every)
    return value


def third_party_data(name):
    """Return a folder of interface files that others publish and this project does not hold, or skip."""
    folder = Path(os.environ.get("GRIDJOBS_TEST_DATA", ROOT.parent / "shared" / "data")) / name
    if not folder.is_dir():
        pytest.skip(f"set GRIDJOBS_TEST_DATA to a folder that holds {name}/")
    return folder
