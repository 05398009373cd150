import pytest
from uv import find_uv_bin

import gridjobs
from tests.backends.google_batch.helpers import job
from tests.support.projects import Index, wheel, write

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("store", [None, "gs://data/store"])
async def test_code_travels_in_the_script_or_a_bucket_and_each_row_has_its_files(server, connect, tmp_path, store):
    bucket = write(server.bucket("data"), {"a.in": "A", "b.in": "B"})
    files = {"inputs": ["gs://data/{S}.in"], "outputs": ["gs://data/{S}.out"]}
    project = write(tmp_path, {"run.sh": "cat ?.in >$S.out"})
    await gridjobs.arun(
        job("sh run.sh", code=project, array=[{"S": "a"}, {"S": "b"}], **files), on=connect(store=store)
    )
    assert [(bucket / f"{name}.out").read_text() for name in "ab"] == ["A", "B"]
    assert len(list(bucket.glob("store/v1/code/*"))) == bool(store)


async def test_the_job_installs_the_pins_itself(connect, tmp_path, monkeypatch):
    wheel(tmp_path / "here", "tool", "1.0")
    for version in ("1.0", "2.0"):
        wheel(tmp_path / "there", "tool", version)
    with Index(tmp_path / "here") as here, Index(tmp_path / "there") as there:
        monkeypatch.setenv("UV_DEFAULT_INDEX", here.address)
        setup = f"export PATH={find_uv_bin()[:-3]}:$PATH UV_DEFAULT_INDEX={there.address} UV_NO_CACHE=1"
        spec = job("tool-version >$GRID_RESULT", requirements=["tool"], setup=setup)
        assert (await gridjobs.arun(spec, on=connect())).result == 1.0
