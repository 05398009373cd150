"""What a task leaves behind under a real Airflow: its log, its record, its events, and no job."""

import signal

import pytest

from airflow_provider_grid.compat.database import TaskKey
from airflow_provider_grid.runtime.records import variable_of
from gridjobs.model.origin import origin_in, origin_line
from tests.airflow.scenarios import kill_worker, scenario
from tests.support.airflow import NEWEST, PATIENCE, RELEASE
from tests.support.common import eventually

pytestmark = pytest.mark.every_airflow
needs_variables = pytest.mark.skipif(RELEASE == NEWEST, reason="the record is in the task state store")


def has_variable(task):
    key = variable_of(TaskKey(task.run.dag_id, task.run.run_id, task.task_id, task.map_index))
    return bool(task.run.airflow.sql("select 1 from variable where key = ?", key))


@scenario(("whole", 1000), ("capped", 300_000))
def test_the_workers_own_log_ends_with_the_last_200_lines_and_where_all_are(scene, dag_id, count):
    task = scene.start("deferred" if dag_id == "whole" else "capped", f"seq {count}").wait("success")
    log = "\n".join(task.lines(triggerers=False)).splitlines()
    assert [line for line in log if line.startswith("| ")] == [f"| {n}" for n in range(count - 199, count + 1)]
    assert f"gridjobs logs '{task.xcom('handle')}' --on '{scene.slurm.url}'" in "\n".join(log)


@needs_variables
# Airflow 3 kills a marked task after five seconds, which on a busy machine leaves time for the cancel alone.
@scenario(("success",), ("failure",), ("mark",), *[("blocking_mark",)] * RELEASE.startswith("2."))
def test_the_record_is_cleaned_up(scene, end):
    mode = "blocking" if end == "blocking_mark" else "deferred"
    task = scene.start(mode, f"echo begun; {scene.at_gate}; test {end} = success").wait_for_line("begun")
    assert has_variable(task)
    task.mark("failed") if "mark" in end else scene.open_gate()
    eventually(lambda: not has_variable(task), PATIENCE, 1)


@scenario()
def test_a_clear_runs_a_job_with_a_key_again(scene):
    task = scene.start("deferred", "true", key=scene.name).wait("success")
    task.clear()
    task.wait("success", try_number=2)
    assert scene.states() == ["COMPLETED", "COMPLETED"]


@scenario()
def test_a_clear_cancels_a_job_that_was_not_waited_for(scene):
    task = scene.start("detached").wait("success")
    scene.wait_for_jobs("RUNNING")
    task.clear()
    scene.wait_for_jobs("CANCELLED", "RUNNING")


@scenario()
def test_a_run_with_the_id_of_a_deleted_one_never_gets_that_ones_job(scene):
    first = scene.start("detached", "echo 1 >$GRID_RESULT", run_id=scene.name).wait("success")
    # Airflow would take the executor's word on the first task for the second's, and fail that.
    heard = f"TaskInstance Finished: dag_id=detached, task_id=job, run_id={scene.name},"
    eventually(lambda: heard in scene.airflow.output("scheduler"), PATIENCE, 1)
    first.run.delete(once="success")
    scene.start("detached", "echo 2 >$GRID_RESULT", run_id=scene.name).wait("success")
    assert len(scene.jobs()) == 2


@scenario(turn=3)
def test_the_example_finds_the_orphans_of_this_installation_and_no_other_job(scene):
    airflow, jobs = scene.airflow, {}

    def start(kind, dag_id, state, **conf):
        task = scene.start(dag_id, name=f"{kind}{scene.name}", **conf).wait(state)
        jobs[kind] = eventually(lambda: next(iter(scene.slurm.jobs_named(f"{kind}{scene.name}")), None), PATIENCE, 1)
        return task

    killed, deleted = start("killed", "blocking", "running"), start("deleted", "commented", "running")
    keyed = start("keyed", "blocking", "running", key=scene.name)
    start("waited", "deferred", "deferred"), start("detached", "detached", "success")
    origin = origin_in(scene.slurm.show(jobs["killed"])["Comment"])
    assert [origin[name] for name in ("dag", "run", "task", "index")] == ["blocking", killed.run.run_id, "job", "-1"]
    assert scene.slurm.show(jobs["deleted"])["Comment"] == "mine"
    jobs["foreign"] = scene.sbatch("--comment", origin_line(origin | {"airflow": "another"}))
    for task in (killed, deleted, keyed):
        kill_worker(task, signal.SIGKILL)
    for task in (killed, deleted, keyed):
        task.wait("failed")
    deleted.run.delete(once="failed")

    def sweep(action):
        found = airflow.trigger("orphans", action=action).wait().task("sweep").xcom()
        kinds = {job_id: kind for kind, job_id in jobs.items()}
        return {kinds[job["job_id"]]: (job["task_state"], job["cancelled"]) for job in found if job["job_id"] in kinds}

    scene.over_ssh("slurm")
    airflow.call("PATCH", "dags/orphans", {"is_paused": False})
    assert sweep("list") == {"killed": ("failed", False), "deleted": ("gone", False), "keyed": ("failed", False)}
    assert sweep("cancel") == {"killed": ("failed", True), "deleted": ("gone", True), "keyed": ("failed", False)}
    airflow.call("PATCH", "dags/orphans", {"is_paused": True})
    states = {kind: scene.slurm.show(job_id)["JobState"] for kind, job_id in jobs.items()}
    assert {kind for kind, state in states.items() if state != "RUNNING"} == {"killed", "deleted"}
    assert not has_variable(killed)


@scenario(turn=4)
def test_no_component_has_complained_of_a_missing_xcom_or_of_a_scheme(scene):
    scene.start("deferred", "true").wait("success")
    outputs = [*scene.airflow.home.glob("triggerer*.out"), *scene.airflow.home.glob("logs/**/*.trigger.*")]
    assert not [path for path in outputs if "XCom not found" in path.read_text()]
    for name in scene.airflow.processes:
        assert "(type: grid" not in scene.airflow.output(name)


@needs_variables
@scenario(turn=5)
def test_tasks_that_are_deferred_during_an_upgrade_keep_their_jobs(scene):
    line = f'{scene.at_gate}; echo 7 >"$GRID_RESULT"'
    finishing, cleared = scene.start("deferred", line), scene.start("deferred", line, name=f"cleared{scene.name}")
    finishing.wait("deferred"), cleared.wait("deferred")
    scene.airflow.upgrade()
    scene.airflow.stop("triggerer")
    eventually(lambda: scene.airflow.sql("select 1 from dag_version where dag_id = 'deferred'"), PATIENCE, 1)
    cleared.clear()
    cleared.wait("deferred", try_number=2)
    scene.airflow.start("triggerer")
    scene.open_gate()
    assert finishing.wait("success").xcom()["result"] == 7
    cleared.wait("success", try_number=2)
    assert scene.states() == ["COMPLETED"]
    assert sorted(scene.slurm.jobs_named(f"cleared{scene.name}").values()) == ["CANCELLED", "COMPLETED"]
    assert not has_variable(finishing)
    assert not has_variable(cleared)
