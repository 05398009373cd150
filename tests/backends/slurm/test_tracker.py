"""An array is judged by all its elements, whatever part of them Slurm shows."""

from types import SimpleNamespace

import pytest

import gridjobs
from gridjobs.backends.slurm.records import Record
from gridjobs.families.batch.tracker import Tracker
from gridjobs.model.handle import JobRef
from tests.backends.slurm.routes import SLURM

RAN = {"started": 1, "ended": 2, "nodes": "n1"}


@pytest.mark.parametrize("ref", [JobRef("3"), JobRef("3", indices=(1, 2))])
async def test_a_task_that_the_database_takes_for_a_plain_job_does_not_speak_for_its_array(ref):
    async def current(ids, cluster):
        return {
            "3": [
                Record(id="4", state=("FAILED",), array_id="3", tasks=(1,), exit_code=1, **RAN),
                Record(id="3", state=("COMPLETED",), array_id="3", tasks=(2,), **RAN),
            ]
        }

    async def records(ids, cluster):
        return [Record(id="3", state=("COMPLETED",), name="allocation", accounted=True, **RAN)]

    tracker = Tracker(
        SimpleNamespace(current=current, fate=SLURM.fate, settings=SLURM.settings, filters=(), told_by_history=()),
        SimpleNamespace(records=records, exists=True),
        lost_after=60,
    )
    status = (await tracker.status([ref]))[ref]
    assert (status.state, status.failed_indices) == ("failed", [1])


@pytest.mark.slow
def test_the_header_of_a_script_on_the_cluster_gives_the_handle_its_elements(slurm):
    script = slurm.workdir / "header-array.sh"
    script.write_text("#!/bin/sh\n#SBATCH -J from-header\n#SBATCH --array=1-2\necho $GRID_ARRAY_INDEX\n")
    spec = gridjobs.JobSpec(script_path=str(script))
    with gridjobs.connect_blocking(slurm.url, **slurm.settings) as cluster:
        handle = cluster.submit(spec, key=str(script))
        assert (handle.refs[0].indices, cluster.wait(handle, 300).state) == ((1, 2), "succeeded")
        assert list(cluster.logs(handle)) == ["[1] 1", "[2] 2"]
        assert cluster.submit(spec, key=str(script)) == handle
