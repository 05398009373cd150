import json
import os
import signal
import subprocess
import sys
from typing import NamedTuple

import pytest

from gridjobs.cli import main

LOCAL = "local://?cpus=8&kill_after=0.3"


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def surroundings(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GRIDJOBS_") or name == "FORCE_COLOR"]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRIDJOBS_LOCAL_STATE", str(tmp_path / "state"))
    monkeypatch.setenv("GRIDJOBS_ON", LOCAL)
    monkeypatch.setenv("GRIDJOBS_CONFIG", str(tmp_path / "clusters.toml"))


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, which saves a second for each call."""

    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        return Ran(code, *capsys.readouterr())

    return run


@pytest.fixture
def start():
    """Starts the installed command as a process of its own."""
    started = []

    def start(*arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        command = [os.path.join(os.path.dirname(sys.executable), "gridjobs"), *arguments]
        # Started in the background, pytest ignores SIGINT, and only a handled signal is reset for a child.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        started.append(subprocess.Popen(command, **options))
        signal.signal(signal.SIGINT, before)
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.__exit__(None, None, None)
