"""The faults of `make soak` against every other backend."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.soak.sites import SITES
from tests.soak.torment import KILLS, soak
from tests.support.proxy import FAULTS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2000)]
_GRPC_CODES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "INTERNAL")
_OWN_FAULTS = {"local": {"dispatcher killed"}, "google_batch": {f"line: {code}" for code in _GRPC_CODES}}


@pytest.fixture(scope="module")
def soaks(request, tmp_path_factory):
    """Starts the soaks of all selected tests side by side, as each mostly waits."""
    cases = [item.callspec.params for item in request.session.items if "soaks" in item.fixturenames]
    with ThreadPoolExecutor(len(cases)) as pool:
        yield {
            (name, look_up): pool.submit(soak, SITES[name], tmp_path_factory.mktemp(name), look_up=look_up)
            for name, look_up in ((case["backend"], case.get("look_up", True)) for case in cases)
        }


@pytest.mark.parametrize("backend", SITES)
def test_the_promises_hold_under_faults(soaks, backend):
    found = soaks[backend, True].result()
    assert (found.duplicates, found.orphans, found.wrong_verdicts) == ([], [], [])
    assert KILLS | _OWN_FAULTS.get(backend, {f"line: {fault}" for fault in FAULTS}) <= (+found.faults).keys()


@pytest.mark.parametrize(("backend", "look_up"), [("modelarts", False)])
def test_the_check_fails_without_the_look_up_by_key(soaks, backend, look_up):
    found = soaks[backend, look_up].result()
    assert found.duplicates
    assert found.orphans
