"""A named checkpoint, through a task."""

import pytest
from prefect import flow

from gridjobs import JobFailed, JobSpec
from prefect_grid import run_job


@pytest.mark.slow
def test_another_flow_run_goes_on_from_a_named_checkpoint(server, here):
    line = 'cd "$GRID_CHECKPOINT_DIR"; [ -e saved ] || { echo 42 >saved; exit 75; }; cat saved >"$GRID_RESULT"'

    @flow
    def counts():
        return run_job(JobSpec(command=line, time_limit="1h"), on=here.url, checkpoint={"name": "count", "max_runs": 1})

    with pytest.raises(JobFailed, match="Run it again"):
        counts()
    assert counts().result == 42
