import pytest

import gridjobs
import gridjobs.launch.pack


@pytest.fixture
def cluster(tmp_path):
    url = f"local://{tmp_path}/state?cpus=8&memory=8G&gpus=4&kill_after=1s"
    with gridjobs.connect_blocking(url, workdir=str(tmp_path)) as cluster:
        yield cluster


@pytest.fixture
def ticking(tmp_path, monkeypatch):
    """A path: elements' time is counted only while it exists, so a stall makes no quick element late."""
    path = tmp_path / "ticking"
    before, after = gridjobs.launch.pack._WATCH.split("sleep 1;")
    watch = f"{before}sleep 1 && until [ -e {path} ]; do sleep 0.1; done;{after}"
    monkeypatch.setattr(gridjobs.launch.pack, "_WATCH", watch)
    return path


@pytest.fixture
def run(cluster):
    """Returns the outcome, also of a failure."""

    def run(command, array, pack, options=None, **fields):
        try:
            spec = gridjobs.JobSpec(command=command, array=array, **fields)
            return gridjobs.run(spec, on=cluster, pack=pack, **options or {})
        except gridjobs.JobFailed as error:
            return error.outcome

    return run
