import pytest

import gridjobs


@pytest.fixture
def connect(tmp_path, monkeypatch):
    """Gives connections to one new state folder, and cancels what a test leaves running."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRIDJOBS_LOCAL_STATE", str(tmp_path / "state"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    clusters = []

    def connect(**settings):
        clusters.append(gridjobs.connect_blocking("local://", **{"cpus": 4, "kill_after": 0.3, **settings}))
        return clusters[-1]

    yield connect
    for status in clusters[0].jobs(state="queued,running,suspended", limit=None) if clusters else ():
        clusters[0].cancel(status.handle)
    for cluster in clusters:
        cluster.close()


@pytest.fixture
def local(connect):
    return connect()
