"""Whatever happens to a task under a real Airflow, real Slurm sees the right number of jobs."""

import json
import signal

import pytest

from tests.airflow.scenarios import LATER, kill_worker, scenario
from tests.support.airflow import NEWEST, PATIENCE, RELEASE
from tests.support.common import eventually
from tests.support.proxy import FaultProxy

pytestmark = pytest.mark.long_on_airflow
MODES = (("deferred",), ("blocking",))


def is_submit(request):
    return request.path.endswith("/job/submit")


def waiting(scene, dag_id, **conf):
    """Return a task whose job runs, and whose output has begun to arrive."""
    task = scene.start(dag_id, **conf).wait("running" if dag_id.startswith("blocking") else "deferred")
    return task.wait_for_line("begun")


@pytest.mark.every_airflow
@scenario()
def test_a_job_runs_deferred_with_its_output_link_and_outcome(scene):
    task = waiting(scene, "deferred", command=f'echo begun; {scene.at_gate}; echo ended; echo [1] >"$GRID_RESULT"')
    (job_id,) = scene.jobs()
    assert task.row["state"] == "deferred"
    assert task.xcom("handle").startswith(f"grid1:slurm:{job_id},")
    links = task.links()
    assert links == {"Job": f"https://portal.example.org/jobs/{job_id}"}
    scene.open_gate()
    outcome = task.wait("success").xcom()
    assert (outcome["state"], outcome["exit_code"], outcome["result"]) == ("succeeded", 0, [1])
    assert [line for line in task.lines() if line in ("begun", "ended")] == ["begun", "ended"]
    assert task.links() == links
    assert scene.states() == ["COMPLETED"]


@scenario(*MODES)
def test_exit_3_fails_with_the_code_the_last_lines_and_the_outcome(scene, mode):
    task = scene.start(mode, "echo no such sample; exit 3").wait("failed")
    error = next(line for line in task.lines() if line.startswith("JobFailed"))
    assert "exit code 3" in error
    assert error.endswith("Last lines of output:\n  no such sample")
    assert (task.xcom()["state"], task.xcom()["exit_code"]) == ("failed", 3)
    assert scene.states() == ["FAILED"]


@pytest.mark.every_airflow
@scenario(*[(mode, act) for (mode,) in MODES for act in ("failed", "success", "run_failed")])
def test_a_mark_cancels_the_job(scene, mode, act):
    task = waiting(scene, mode)
    task.run.mark("failed") if act == "run_failed" else task.mark(act)
    scene.wait_for_jobs("CANCELLED")


@pytest.mark.every_airflow
# Airflow 3.0 does not start a task again that was cleared on its worker.
@scenario(*MODES[: 1 if RELEASE == "3.0" else 2])
def test_a_clear_cancels_the_job_and_starts_one_more(scene, mode):
    task = waiting(scene, mode)
    task.clear()
    scene.wait_for_jobs("CANCELLED", "RUNNING")
    scene.open_gate()
    task.wait("success", try_number=2)
    assert scene.states() == ["CANCELLED", "COMPLETED"]


@scenario()
def test_a_clear_cancels_the_job_even_if_the_next_try_finds_no_slot(scene):
    scene.airflow.add_pool("one_slot", 1)
    task = waiting(scene, "pooled")
    scene.airflow.call(
        "PATCH",
        "pools/one_slot",
        {"name" if scene.airflow.is_2 else "pool": "one_slot", "slots": 0, "include_deferred": False},
    )
    task.clear()
    scene.wait_for_jobs("CANCELLED")


@scenario()
def test_a_clear_after_success_runs_the_job_again(scene):
    task = scene.start("deferred", "true").wait("success")
    task.clear()
    task.wait("success", try_number=2)
    assert scene.states() == ["COMPLETED", "COMPLETED"]


@scenario(turn=LATER)
def test_a_clear_with_no_triggerer_up_cancels_the_job_and_starts_one_more(scene):
    scene.without_the_triggerer()
    task = scene.start("unwatched").wait("deferred")
    task.clear()
    task.wait("deferred", try_number=2)
    scene.wait_for_jobs("CANCELLED", "RUNNING")


@scenario(*MODES)
def test_execution_timeout_cancels_the_job(scene, mode):
    task = scene.start(f"{mode}_timeout").wait("failed")
    assert "the task's time-out of 2m passed, so it was cancelled" in task.log()
    assert task.xcom()["cause"] == "time_limit"
    scene.wait_for_jobs("CANCELLED")


@scenario()
def test_queue_timeout_cancels_the_job(scene):
    task = scene.start("deferred", partition="closed", queue_timeout="30s").wait("failed")
    assert "still queued at its queue_timeout of 30s, so it was cancelled" in task.log()
    assert scene.states() == ["CANCELLED"]


@scenario()
def test_a_queue_reason_is_logged_once_and_a_cancel_from_outside_fails_the_task(scene):
    proxy = scene.through(poll_interval=1)
    task = scene.start("deferred", conn_id=scene.name, partition="closed").wait_for_line("the partition is down")
    polls = len(proxy.requests)
    eventually(lambda: len(proxy.requests) > polls + 4, PATIENCE)
    assert task.log().count("the partition is down") == 1
    scene.slurm.run("scancel", *scene.jobs())
    assert "was cancelled" in task.wait("failed").log()
    assert task.xcom()["state"] == "cancelled"


class KillsTheWorker(FaultProxy):
    """Kills the worker at its first submit: before Slurm has the request, or before the reply is back."""

    def __init__(self, upstream, delivers):
        super().__init__(upstream)
        self.delivers, self.task, self.killed = delivers, None, False

    def handle(self, request):
        if self.killed or not is_submit(request):
            return super().handle(request)
        self.killed = True
        if self.delivers:
            super().handle(request)
        kill_worker(eventually(lambda: self.task), signal.SIGKILL)
        return None


@pytest.mark.skipif(RELEASE == "3.0", reason="Airflow 3.0 does not retry a task that was killed")
@pytest.mark.every_airflow
@scenario(("before",), ("during",), ("after",))
def test_a_worker_killed_around_the_submit_gives_one_job_and_defers_again(scene, moment):
    if moment == "after":
        task = scene.start("dies_after_submit")
    else:
        proxy = scene.through(KillsTheWorker(scene.slurm.rest_url, delivers=moment == "during"))
        task = proxy.task = scene.start("deferred_retry", conn_id=scene.name)
    task.wait("deferred", try_number=2).wait_for_line("begun", 2)
    scene.open_gate()
    task.wait("success", try_number=2)
    assert scene.states() == ["COMPLETED"]


@scenario()
def test_an_evicted_worker_leaves_its_job_and_a_success_meanwhile_is_the_result(scene):
    task = waiting(scene, "blocking_retry", command=f'echo begun; {scene.at_gate}; echo 7 >"$GRID_RESULT"')
    kill_worker(task, signal.SIGTERM)
    task.wait_for_line("left for the next try")
    scene.open_gate()
    assert task.wait("success", try_number=2).xcom()["result"] == 7
    assert scene.states() == ["COMPLETED"]


@scenario()
def test_an_eviction_with_no_retry_left_leaves_no_orphan(scene):
    task = waiting(scene, "blocking")
    kill_worker(task, signal.SIGTERM)
    task.wait("failed")
    scene.wait_for_jobs("CANCELLED")


@scenario()
def test_a_trigger_that_fails_leaves_the_job_to_the_retry_and_the_last_try_cancels_it(scene):
    task = scene.start("broken_trigger").wait("failed", try_number=2)
    assert "Found job" in task.log(2)
    scene.wait_for_jobs("CANCELLED")


@pytest.mark.every_airflow
@scenario()
def test_a_retry_of_a_failed_job_is_one_new_job(scene):
    scene.start("deferred_retry", 'test "$GRID_ATTEMPT" = 2').wait("success", try_number=2)
    assert scene.states() == ["FAILED", "COMPLETED"]


@scenario()
def test_a_lost_reply_and_failing_status_calls_give_one_job(scene):
    proxy = scene.through()
    proxy.fail("drop_reply", when=is_submit)
    task = waiting(scene, "deferred", conn_id=scene.name)
    for fault in (429, 503, "drop_reply"):
        proxy.fail(fault)
    eventually(lambda: len(proxy.made) == 4, PATIENCE)
    scene.open_gate()
    task.wait("success")
    assert scene.states() == ["COMPLETED"]


@scenario(("memory", "lots"), ("partition", "nowhere"))
def test_a_wrong_spec_submits_nothing_and_uses_no_retry(scene, field, value):
    task = scene.start("deferred_retry", **{field: value}).wait("failed", try_number=1)
    error = next(line for line in task.lines() if line.startswith("AirflowFailException"))
    assert field in error.lower()
    assert not scene.jobs()


@scenario()
def test_a_bad_token_submits_nothing_and_is_not_shown(scene):
    token = scene.slurm.token[:-6] + "abcdef"
    log = scene.start("deferred", conn_id=scene.connect(token=token)).wait("failed").log()
    assert "AuthError" in log
    assert token not in log
    assert not scene.jobs()


@scenario()
def test_secrets_reach_the_job_and_nothing_that_airflow_keeps(scene):
    values = {"variable": "hunter-variable-value", "connection": "hunter-connection-value"}
    scene.airflow.call("POST", "variables", {"key": "plain_name", "value": values["variable"]})
    scene.airflow.add_connection("store", conn_type="generic", password=values["connection"])
    command = f'echo "$FROM_VARIABLE $FROM_CONNECTION" | tee {scene.folder}/seen; echo begun; {scene.at_gate}; exit 1'
    task = waiting(scene, "secret", command=command)
    assert (scene.folder / "seen").read_text().split() == list(values.values())
    scene.open_gate()
    assert "*** ***" in task.wait("failed").lines()
    tables = ["xcom", "rendered_task_instance_fields", "task_instance"]
    tables += ["task_state_store"] * (scene.airflow.release == NEWEST)
    kept = json.dumps(
        [task.run.rows(table) for table in tables], default=lambda v: str(bytes(v) if isinstance(v, memoryview) else v)
    )
    kept += "".join(path.read_text() for path in scene.airflow.home.glob(f"logs/*/run_id={task.run.run_id}/*/*"))
    assert "grid1:slurm" in kept
    for secret in (*values.values(), scene.slurm.token):
        assert secret not in kept
