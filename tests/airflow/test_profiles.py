import json

import pytest
from airflow.sdk.exceptions import TaskDeferred

from airflow_provider_grid.hooks import GridHook
from airflow_provider_grid.operators import GridJobControlOperator, GridJobOperator, SlurmJobOperator
from airflow_provider_grid.sensors import GridCapacitySensor, GridJobSensor
from airflow_provider_grid.triggers import GridJobEndTrigger, GridJobTrigger
from airflow_provider_grid.triggers.job import news_of
from gridjobs import InvalidSettings, InvalidSpec, JobSpec
from gridjobs.concurrency import block_on


@pytest.fixture(autouse=True)
def profiles(tmp_path, monkeypatch):
    entry = f'url = "local://{tmp_path}/box"\nscratch = "{tmp_path}"\ndefaults.env.WHERE = "box"\n'
    (tmp_path / "clusters.toml").write_text(f'default = "box"\n[clusters.box]\n{entry}')
    monkeypatch.setenv("GRIDJOBS_CONFIG", str(tmp_path / "clusters.toml"))
    monkeypatch.chdir(tmp_path)


WHERE = 'echo "\\"$WHERE\\"" > $GRID_RESULT'


@pytest.mark.slow
@pytest.mark.parametrize(("on", "where"), [("box", "box"), ("default", "box"), (None, "")])
def test_a_task_runs_on_the_profile_that_it_names_and_on_no_other(on, where):
    assert GridJobOperator(task_id="job", on=on, command=WHERE).execute({})["result"] == where


@pytest.mark.slow
def test_sensors_triggers_and_the_hook_find_the_profile():
    with GridHook(on="box").get_conn() as cluster:
        handle = cluster.submit(JobSpec(command="sleep 600"))
    with pytest.raises(TaskDeferred) as deferred:
        GridJobSensor(task_id="sense", on="box", handle=str(handle)).execute({})
    stored = json.loads(json.dumps(deferred.value.trigger.serialize()[1]))
    assert stored["targets"] == {"box": {"on": "box"}}
    GridJobControlOperator(task_id="end", on="box", action="cancel", handle=str(handle)).execute({})

    async def fired():
        return await anext(GridJobTrigger(**stored).run())

    assert news_of(block_on(fired()).payload).statuses[0].state == "cancelled"
    assert GridCapacitySensor(task_id="room", on="box", cpus=1).poke({})
    assert GridJobEndTrigger(**GridJobEndTrigger(on="box").serialize()[1]).arguments["on"] == "box"


def test_a_task_takes_a_connection_or_a_profile():
    with pytest.raises(InvalidSpec, match="either conn_id or on"):
        GridJobOperator(task_id="job", conn_id="a", on="box", command="true")
    with pytest.raises(InvalidSettings, match="is for slurm, but box is local"):
        SlurmJobOperator(task_id="job", on="box", command="true").execute({})
