"""Templates, the context, assets and watchers, under a real Airflow."""

import pytest

from tests.airflow.scenarios import scenario
from tests.support.airflow import PATIENCE, RELEASE
from tests.support.common import eventually

pytestmark = pytest.mark.every_airflow


@scenario()
def test_templates_the_context_and_an_outlet(scene):
    run = scene.start("habits", logical_date="2026-03-04T00:00:00Z").run.wait()
    assert run.task("job").xcom()["result"] == [0, 1, 2]
    assert run.task("dated").xcom() == [2026, run.run_id, ["a", "b", "c"]]
    table = "dataset_event" if scene.airflow.is_2 else "asset_event"
    ((event,),) = (
        row.values() for row in scene.airflow.sql(f"select extra from {table} where source_run_id = ?", run.run_id)
    )
    assert (event["state"], event["result"], event["handle"]) == (
        "succeeded",
        [0, 1, 2],
        run.task("job").xcom("handle"),
    )


@scenario()
def test_the_rendered_view_shows_the_script_that_ran(scene):
    script = scene.folder / "job.sh"
    script.write_text(f"#!/bin/sh\necho {{{{ run_id }}}}\n{scene.at_gate}\n")
    task = scene.start("scripted", file=str(script)).wait("deferred")
    script.write_text("#!/bin/sh\necho edited\n")
    scene.open_gate()
    (view,) = task.wait("success").run.rows("rendered_task_instance_fields")
    assert view["rendered_fields"]["script"].splitlines() == ["#!/bin/sh", f"echo {task.run.run_id}", scene.at_gate]


@pytest.mark.skipif(RELEASE.startswith("2."), reason="Airflow 2 has no watchers")
@scenario()
def test_a_watcher_starts_a_dag_once_for_each_matching_job_that_succeeds(scene):
    airflow = scene.airflow
    # Airflow starts a watcher when it parses the DAG again, once the asset is active.
    eventually(lambda: airflow.sql("select 1 from asset_active where name = 'sequenced'"), PATIENCE, 1)
    airflow.cli("dags", "reserialize")
    if airflow.has_queues:
        airflow.start("triggerer.watchers", queue="")
    eventually(lambda: airflow.sql("select 1 from variable where key like 'gridjobs_watch_%'"), PATIENCE, 1)

    def submit(name, line):
        return scene.slurm.run("sbatch", "--parsable", "-J", name, "-D", scene.folder, "--wrap", line).strip()

    def told():
        rows = airflow.sql(
            "select value from xcom where dag_id = 'watching' and key = 'return_value' order by timestamp"
        )
        return [(event["job_id"], event["name"]) for row in rows for event in row["value"]]

    submit("sequencer-bad", "false"), submit("other", "true")
    first, second = submit("sequencer-1", "true"), submit("sequencer-2", scene.at_gate)
    assert eventually(told, PATIENCE, 1) == [(first, "sequencer-1")]
    scene.open_gate()
    eventually(lambda: len(told()) > 1, PATIENCE, 1)
    assert told() == [(first, "sequencer-1"), (second, "sequencer-2")]
