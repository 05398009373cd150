"""Real Slurm 24.11 and 22.05, each behind all three transports."""

import pytest

from gridjobs.backends.slurm.backend import SlurmBackend
from tests.backends.slurm.routes import Routes


@pytest.fixture(autouse=True)
def _settle_quickly(monkeypatch):
    """The faults that these tests make leave no request on its way."""
    monkeypatch.setattr(SlurmBackend, "settle_time", 0.2)


@pytest.fixture
def patient_with_accounting(monkeypatch):
    """For causes that only the database knows. A status waits two seconds for it, and a busy one takes longer."""
    monkeypatch.setattr("gridjobs.families.batch.tracker._USAGE_PAUSES", (0.2, 0.5, *[1.0] * 60))
    monkeypatch.setattr("gridjobs.families.batch.tracker._USAGE_TIMEOUT", 120)


@pytest.fixture(scope="session")
def routes(request):
    with Routes(lambda release: request.getfixturevalue({"24": "slurm", "22": "old_slurm"}[release])) as routes:
        yield routes
