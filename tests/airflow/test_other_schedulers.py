import json

import pytest

from airflow_provider_grid.operators import GridEngineJobOperator, HTCondorJobOperator, KubernetesJobOperator


@pytest.mark.slow
def test_an_operator_runs_on_grid_engine_over_an_ssh_connection(gridengine, monkeypatch):
    extra = {**gridengine.settings, "scheduler": "gridengine", "scratch": str(gridengine.new_folder())}
    connection = {"conn_type": "ssh", "host": "127.0.0.1", "port": gridengine.ssh.port, "login": "labuser"}
    monkeypatch.setenv("AIRFLOW_CONN_SGE", json.dumps(connection | {"extra": extra}))
    operator = GridEngineJobOperator(task_id="job", conn_id="sge", command='echo $NSLOTS >"$GRID_RESULT"', cpus=2)
    assert operator.execute({})["result"] == 2


@pytest.mark.parametrize("kind", [GridEngineJobOperator, HTCondorJobOperator, KubernetesJobOperator])
def test_an_operator_refuses_a_connection_to_another_system(kind, add_connection):
    with pytest.raises(Exception, match=f"is for {kind.backend}"):
        kind(task_id="job", conn_id=add_connection("other", "local://"), command="true").execute({})
