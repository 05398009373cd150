"""Real Slurm 24.11 and 22.05, each behind all three transports."""

import pytest

from gridjobs.backends.slurm.backend import SlurmBackend
from tests.backends.slurm.routes import Routes


@pytest.fixture(autouse=True)
def _settle_quickly(monkeypatch):
    """The faults that these tests make leave no request on its way."""
    monkeypatch.setattr(SlurmBackend, "settle_time", 0.2)


@pytest.fixture(scope="session")
def routes(request):
    with Routes(lambda release: request.getfixturevalue({"24": "slurm", "22": "old_slurm"}[release])) as routes:
        yield routes
