"""The promises, on both releases and over every transport.

The suite mostly waits for Slurm's scheduler, and it patches the backend's class, so the routes run side by side in
processes of their own.
"""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.backends.slurm.routes import EVERYWHERE
from tests.support.common import ROOT
from tests.support.sshd import make_key

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runs(routes, tmp_path_factory):
    folder, started = tmp_path_factory.mktemp("conformance"), {}
    stranger = str(make_key(folder / "stranger"))
    for name, route in {name: routes(name) for name in EVERYWHERE}.items():
        target = {"url": route.url, "settings": route.settings}
        if route.is_rest:
            target["bad_credentials"] = {"token": route.settings["token"][:-6] + "forged"}
        elif "ssh" in route.url:
            target["bad_credentials"] = {"key_file": stranger}
        plugins = ["-p", "pytest_asyncio.plugin", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
        with (folder / name).open("w") as report:
            process = subprocess.Popen(
                [sys.executable, "-m", "pytest", "-q", "--tb=short", *plugins, "tests/backends/slurm/conformance.py"],
                cwd=ROOT,
                env=os.environ | {"SLURM_TEST_TARGET": json.dumps(target), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
                stdout=report,
                stderr=subprocess.STDOUT,
            )
        started[name] = process, folder / name
    yield started
    for process, _ in started.values():
        process.kill()
        process.wait()


@pytest.mark.parametrize("name", EVERYWHERE)
def test_the_conformance_suite_passes(runs, name):
    process, report = runs[name]
    assert process.wait() == 0, report.read_text()
    # Only slurm:// may skip a test, as it has no credentials.
    assert re.search(rf"\d+ passed{', 1 skipped' * ('commands' in name)}(, \d+ warnings?)? in", report.read_text())
