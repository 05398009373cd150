"""Runs the conformance suite for several routes side by side.

It mostly waits for a scheduler, and it patches the backend's class, so each route has a process of its own.
"""

import contextlib
import json
import os
import re
import subprocess
import sys

from tests.support.common import ROOT

_PLUGINS = ["-p", "pytest_asyncio.plugin", "-p", "pytest_timeout", "-p", "no:cacheprovider"]


class Runs:
    def __init__(self, folder):
        self._folder, self.started = folder, {}

    def start(self, name, target, *, before=(), env=None):
        """`before` are words that the command starts with."""
        own = {"GRIDJOBS_TEST_TARGET": json.dumps(target), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **(env or {})}
        command = [*before, sys.executable, "-m", "pytest", "-q", "--tb=short", *_PLUGINS, "tests/support/one_route.py"]
        with (self._folder / name).open("w") as report:
            self.started[name] = subprocess.Popen(
                command, cwd=ROOT, env=os.environ | own, stdout=report, stderr=subprocess.STDOUT
            )

    def check(self, name, *, has_credentials):
        code, report = self.started[name].wait(), (self._folder / name).read_text()
        assert code == 0, report
        assert re.search(rf"\d+ passed{'' if has_credentials else ', 1 skipped'}(, \d+ warnings?)? in", report)


@contextlib.contextmanager
def conformance_runs(folder):
    runs = Runs(folder)
    try:
        yield runs
    finally:
        for process in runs.started.values():
            process.kill()
            process.wait()
