"""`gridjobs doctor --full`, on this machine and on a stand-in that breaks a promise."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.support.tes_standin import STRICT, TesStandIn

pytestmark = pytest.mark.slow
_WITHOUT_PYTEST = "import sys; sys.modules['pytest'] = None; from gridjobs.cli import main; sys.exit(main())"


def doctor(*words, **options):
    command = [sys.executable, "-c", _WITHOUT_PYTEST, "doctor", "--full", "--json", *words]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
    return done, {check["name"]: check for check in json.loads(done.stdout)["checks"]}


def test_it_says_the_cost_first_tries_the_promises_and_cleans_up(tmp_path):
    where = ["--on", f"local://{tmp_path}/state", "--set", f"scratch={tmp_path}/scratch", "--set", "cpus=4"]
    asked, checks = doctor(*where)
    assert (asked.returncode, "This starts 9 jobs" in asked.stderr, "success" in checks) == (1, True, False)
    done, checks = doctor(*where, "--yes")
    assert done.returncode == 0, done.stdout
    assert checks.keys() >= {"success", "failure", "cancel", "key", "array", "secret", "files", "clean-up"}
    assert not list(tmp_path.glob("scratch/gridjobs-doctor*"))


def test_a_broken_promise_is_reported_without_the_connections_secret(monkeypatch):
    monkeypatch.setenv("GRIDJOBS_TOKEN", secret := "a-token-that-must-not-show")
    with TesStandIn() as server:
        server.quirks = replace(STRICT, keeps_output=False)
        done, checks = doctor(
            "--on", server.url, "--set", 'defaults={"image": "debian"}', "--set", "poll_interval=0.2", "--yes"
        )
    assert (done.returncode, checks["success"]["ok"], checks["cancel"]["ok"]) == (1, False, True)
    assert "the result should be 42" in checks["success"]["detail"]
    assert secret not in done.stdout + done.stderr
