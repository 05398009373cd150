"""The promises on Grid Engine and HTCondor, as an ordinary user on this host and over SSH."""

import os

import pytest

from tests.support.conformance import conformance_runs
from tests.support.labs import AS_LABUSER
from tests.support.sshd import make_key

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def runs(gridengine, htcondor, tmp_path_factory):
    folder = tmp_path_factory.mktemp("conformance")
    stranger = {"key_file": str(make_key(folder / "stranger"))}
    with conformance_runs(folder) as runs:
        for lab in (gridengine, htcondor):
            settings = {**lab.settings, "scratch": str(lab.new_folder())}
            runs.start(f"{lab.name}+ssh", {"url": lab.url, "settings": settings, "bad_credentials": stranger})
            home = str(lab.new_folder())
            env = {"PATH": f"{lab.folder}/bin:{os.environ['PATH']}", "USER": "labuser", "LOGNAME": "labuser"}
            env |= dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME", "HYPOTHESIS_STORAGE_DIRECTORY"), home)
            target = {"url": f"{lab.name}://", "settings": {"scratch": home, "poll_interval": 1}}
            runs.start(lab.name, target, before=AS_LABUSER, env=env)
        yield runs


@pytest.mark.parametrize("scheme", ["gridengine", "gridengine+ssh", "htcondor", "htcondor+ssh"])
def test_the_conformance_suite_passes(runs, scheme):
    runs.check(scheme, has_credentials="ssh" in scheme)
