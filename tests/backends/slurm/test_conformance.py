"""The promises, on both releases and over every transport."""

import pytest

from tests.backends.slurm.routes import EVERYWHERE
from tests.support.conformance import conformance_runs
from tests.support.sshd import make_key

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def runs(routes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("conformance")
    stranger = str(make_key(folder / "stranger"))
    with conformance_runs(folder) as runs:
        for name, route in {name: routes(name) for name in EVERYWHERE}.items():
            target = {"url": route.url, "settings": route.settings}
            if route.is_rest:
                target["bad_credentials"] = {"token": route.settings["token"][:-6] + "forged"}
            elif "ssh" in route.url:
                target["bad_credentials"] = {"key_file": stranger}
            runs.start(name, target)
        yield runs


@pytest.mark.parametrize("name", EVERYWHERE)
def test_the_conformance_suite_passes(runs, name):
    runs.check(name, has_credentials="commands" not in name)
