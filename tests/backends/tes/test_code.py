import os

import pytest

import gridjobs
from tests.backends.tes.helpers import job
from tests.support.projects import write


@pytest.mark.slow
async def test_code_travels_as_inline_inputs_with_each_rows_files_on_top(cluster, tmp_path):
    project = write(
        tmp_path / "project", {"noise": os.urandom(200_000).hex(), "a.in": "old", "run.sh": "cp $S.in $S.out"}
    )
    write(tmp_path, {"a.in": "A", "b.in": "B"})
    files = {"inputs": [f"file://{tmp_path}/{{S}}.in"], "outputs": [f"file://{tmp_path}/{{S}}.out"]}
    spec = job("sh run.sh; wc -c <noise >$GRID_RESULT", code=project, array=[{"S": "a"}, {"S": "b"}], **files)
    assert (await gridjobs.arun(spec, on=cluster)).result == [400_000] * 2
    assert [(tmp_path / f"{name}.out").read_text() for name in "ab"] == ["A", "B"]
