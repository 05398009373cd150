import pytest

import gridjobs


@pytest.fixture
def cluster(tmp_path):
    url = f"local://{tmp_path}/state?cpus=8&memory=8G&gpus=4&kill_after=1s"
    with gridjobs.connect_blocking(url, workdir=str(tmp_path)) as cluster:
        yield cluster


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
