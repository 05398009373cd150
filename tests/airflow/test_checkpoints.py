"""A named checkpoint, through an operator."""

import json

import pytest

from airflow_provider_grid.operators import GridJobOperator
from gridjobs import JobFailed


@pytest.mark.slow
def test_another_run_goes_on_from_a_named_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_HERE", json.dumps({"conn_type": "grid", "extra": {"url": f"local://{tmp_path}"}}))
    line = 'cd "$GRID_CHECKPOINT_DIR"; [ -e saved ] || { echo 42 >saved; exit 75; }; cat saved >"$GRID_RESULT"'
    job = {"conn_id": "here", "command": line, "time_limit": "1h", "checkpoint": {"name": "count", "max_runs": 1}}
    with pytest.raises(JobFailed, match="Run it again"):
        GridJobOperator(task_id="job", deferrable=False, **job).execute({})
    assert GridJobOperator(task_id="job", deferrable=False, **job).execute({})["result"] == 42
