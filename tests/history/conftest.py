import pytest

import gridjobs
from gridjobs.client.targets import client_of
from gridjobs.concurrency import block_on
from gridjobs.lifecycle.policy import RunOptions
from gridjobs.lifecycle.run import Run
from gridjobs.lifecycle.standalone import drive


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = f"local://{tmp_path}/state?cpus=8&memory=16G&kill_after=1s"
    with gridjobs.connect_blocking(url, scratch=f"{tmp_path}/scratch", store=f"{tmp_path}/store") as cluster:
        yield cluster


@pytest.fixture
def run(cluster, log):
    """Returns the outcome, also of a failure. `log` has only this run's lines."""

    def run(spec, store=None, turn=None, **options):
        log.lines.clear()
        return block_on(drive(Run(spec, {"here": client_of(cluster)}, RunOptions(**options), store, turn, log))).outcome

    return run
