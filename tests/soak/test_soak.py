"""Short runs of `make soak`."""

import pytest

from benchmarks.soak.run import soak
from benchmarks.soak.site import soak_lab

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2000)]
_FAULTS = {
    *("worker killed", "slurmctld restarted", "slurmdbd restarted", "sshd restarted", "proxy: drop_reply"),
    *("link cut", "link frozen", "second job under a key", "disk full", "disk out of inodes", "id came round"),
    *("file showed late", "several processes on one key"),
}


@pytest.fixture(scope="module")
def lab():
    # Not the shared lab, as its daemons are restarted.
    with soak_lab(ids=120) as lab:
        yield lab


def test_the_promises_hold_under_faults(lab):
    found = soak(lab, jobs=150, kills=4, at_once=35)
    assert found.broken == []
    assert found.clean, found.told
    assert (+found.faults).keys() >= _FAULTS


@pytest.mark.parametrize(
    ("safeguard", "harm", "victim"),
    [
        ("look-up", "double_runs", "(no files"),
        ("whole", "wrong_verdicts", "(large"),
        ("claim", "double_runs", ""),
        ("identity", "wrong_data", "(same log"),
        ("closing", "broken", "(plain"),
    ],
)
def test_the_check_fails_without_a_safeguard(lab, safeguard, harm, victim):
    # The harm takes a race, which so short a run does not always bring about.
    for _ in range(5):
        found = soak(lab, jobs=35 if safeguard == "closing" else 13, kills=0, without=safeguard)
        if victims := [line for line in getattr(found, harm) if victim in line]:
            break
    assert victims, found
    assert not found.clean
