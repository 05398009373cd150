"""A task gets its own files, job and value, or an error."""

import json
import re
import runpy

import pytest
from prefect import flow, task
from prefect.runtime import flow_run
from prefect.task_runners import ThreadPoolTaskRunner

from gridjobs import JobSpec, Rejected
from prefect_grid import LocalCluster, grid_task, run_job, submit_job
from prefect_grid.server.records import TASK
from tests.prefect.helpers import SLURM, side_by_side
from tests.support.common import GOLDEN, eventually
from tests.support.prefect import PATIENCE, FlowRun
from tests.support.sshd import sshd

pytestmark = pytest.mark.slow
TRUE = JobSpec(command="true")
DOUBLE = "\ndef double(x):\n    # Twice.\n    return 2 * x\n"
# What the first release called the job of `double(21)` on "hpc", with that text as steps.py.
RELEASED_SLOT = "eiyvn2wdpzhdvhvlr3pk-0"


def start_calls(site, here, login, setting, count, **more):
    settings = {**login.settings, "poll_interval": 1, setting: str(login.home("labuser") / "work")}
    parameters = {"url": login.url("labuser"), "settings": settings, "folder": str(here.folder), "count": count}
    return site.server.script("samples.py:calls", **parameters, **more)


@side_by_side(on=SLURM)
def test_50_mapped_tasks_with_the_same_file_names_each_get_their_own_under_scratch(site, here):
    with sshd(site.slurm) as login:
        told = site.server.value_of(start_calls(site, here, login, "scratch", 50))
        assert len(list((login.home("labuser") / "work").glob("*/reads.txt"))) == 50
    assert told == [{"value": f"sample {number}"} for number in range(50)]
    assert [(here.folder / f"{n}.calls").read_text() for n in range(50)] == [f"SAMPLE {n}" for n in range(50)]


@side_by_side(on=SLURM)
def test_in_a_shared_workdir_one_of_them_runs_and_the_rest_are_refused(site, here):
    here.folder.chmod(0o755)
    with sshd(site.slurm) as login:
        process = start_calls(site, here, login, "workdir", 50, first=here.held)
        eventually(lambda: process.log.read_text().count("Finished in state Failed") >= 49, PATIENCE, 1)
        here.release()
        told = site.server.value_of(process)
    (winner,) = (number for number, each in enumerate(told) if "value" in each)
    assert told.pop(winner) == {"value": f"sample {winner}"}
    assert all("`scratch`" in each["error"] for each in told), told
    assert {file.name: file.read_text() for file in here.folder.glob("*.calls")} == {
        f"{winner}.calls": f"SAMPLE {winner}"
    }


def writer(here, **options):
    @grid_task(on=LocalCluster(url=here.url, scratch=str(here.folder / "scratch")), **options)
    def write(text):
        import os

        with open("out.txt", "w") as file:
            file.write(text)
        assert text != "flaky" or os.environ["GRID_ATTEMPT"] == "2"

    return write


@pytest.mark.parametrize("at_once", [1, 2])
def test_mapped_tasks_that_name_one_local_file_get_an_error_that_names_both(server, here, at_once):
    target = here.folder / "result.txt"
    write = writer(here, outputs={"out.txt": str(target)}).with_options(task_run_name="same")

    @flow(task_runner=ThreadPoolTaskRunner(max_workers=at_once))
    def mapped():
        futures = dict(zip("ab", write.map(["a", "b"]), strict=True))
        errors = {text: future.result(raise_on_failure=False) for text, future in futures.items()}
        (winner,) = (text for text, error in errors.items() if error is None)
        (error,) = filter(None, errors.values())
        assert isinstance(error, Rejected)
        assert all(f"/same ({future.task_run_id})" in str(error) for future in futures.values())
        return winner

    assert mapped() == target.read_text()
    assert len(here.jobs()) == 1


@side_by_side
def test_mapped_tasks_in_another_process_get_that_error_too(site, here):
    target = here.folder / "result.txt"
    url = f"{here.url}&scratch={here.folder}/scratch"
    told = site.server.value_of(
        site.server.script("samples.py:one_file_from_another_process", url=url, target=str(target))
    )
    assert told[0] == {"value": None}
    assert re.search(r"/write-.* and .*/write-.* both have", told[1]["error"])
    assert target.read_text() == "a"


def test_calls_in_sequence_and_retries_may_write_one_local_file(server, here):
    target, seen = here.folder / "result.txt", []
    write = writer(here, outputs={"out.txt": str(target)}, retries=1)

    @flow(retries=1)
    def in_sequence():
        for call in (lambda: write.map(["flaky"]), lambda: write.map(["b"]), lambda: write.submit("c")):
            call().result()
            seen.append(target.read_text())
        write("d")
        assert flow_run.run_count == 2

    in_sequence()
    assert (seen[:3], target.read_text(), len(here.jobs())) == (["flaky", "b", "c"], "d", 5)


def values_over_tries(fake_cluster, folder, texts, first=lambda: None):
    """Call `double(21)` in one try after another, each time from another text of its file."""
    fake_cluster.play(result={"value": "first job"})
    fake_cluster.play(result={"value": "second job"})
    values = []

    @flow(retries=len(texts) - 1)
    def changing():
        if not values:
            first()
        file = folder / str(len(values)) / "steps.py"
        file.parent.mkdir()
        file.write_text(texts[len(values)])
        values.append(grid_task(on="grid-slurm/hpc")(runpy.run_path(str(file))["double"])(21))
        assert len(values) == len(texts)

    changing()
    return values


def test_a_moved_function_finds_its_job_and_a_changed_one_does_not(server, fake_cluster, tmp_path):
    texts = [DOUBLE, f"# Above.\n{DOUBLE}", DOUBLE.replace("Twice", "Two times"), DOUBLE.replace("2 * x", "3 * x")]
    assert values_over_tries(fake_cluster, tmp_path, texts) == ["first job"] * 3 + ["second job"]


def test_a_function_finds_the_stored_record_of_the_first_release_and_keeps_it_when_moved(
    server, fake_cluster, tmp_path
):
    def as_the_release_left_it():
        fake_cluster.connect_blocking().submit(TRUE)
        data = {**json.loads((GOLDEN / "prefect.json").read_text())["document"], "slot": RELEASED_SLOT}
        server.call("POST", "/artifacts/", {"type": TASK, "flow_run_id": flow_run.id, "data": data})

    texts = [DOUBLE, f"# Above.\n{DOUBLE}"]
    assert values_over_tries(fake_cluster, tmp_path, texts, as_the_release_left_it) == ["first job"] * 2


CALLS = {
    "secrets": lambda here, word: run_job(SAYS.replace(secrets={"WORD": word}), on=here.url),
    "settings": lambda here, word: run_job(SAYS, on=LocalCluster(url=here.url, defaults={"env": {"WORD": word}})),
}
SAYS = JobSpec(command='echo "${#WORD}" >"$GRID_RESULT"')


@pytest.mark.parametrize("differ_in", CALLS)
def test_calls_that_differ_outside_the_specs_text_keep_their_jobs_in_any_order(server, here, differ_in):
    @flow(retries=1)
    def reordered():
        words = ["short", "much longer"][:: 1 if flow_run.run_count == 1 else -1]
        lengths = {word: CALLS[differ_in](here, word).result for word in words}
        assert flow_run.run_count == 2
        return lengths

    state = reordered(return_state=True)
    assert state.result() == {"short": 5, "much longer": 11}
    assert len(here.jobs()) == 2
    assert "much longer" not in json.dumps(FlowRun(server, state.state_details.flow_run_id).artifacts(TASK))


@pytest.mark.parametrize("changed", CALLS)
def test_a_secret_or_setting_that_changes_between_tries_starts_no_second_job(server, here, changed):
    @flow(retries=2)
    def renewed():
        for _ in range(2):
            CALLS[changed](here, f"word {flow_run.run_count}")
        assert flow_run.run_count == 3

    renewed()
    assert len(here.jobs()) == 2


@pytest.mark.parametrize("way", ["called", "mapped"])
def test_a_call_that_is_refused_a_key_does_not_get_its_job_on_a_retry(server, fake_cluster, way):
    first, second, tries = TRUE.replace(args=["a"], command=["echo"]), TRUE.replace(args=["b"], command=["echo"]), []

    def call(spec):
        future = run_job.map([spec], key="one")[0] if way == "mapped" else run_job.submit(spec, key="one")
        return type(future.result(raise_on_failure=False)).__name__

    @flow(retries=1)
    def keyed():
        # Of a map, the second task may not have begun before the flow failed.
        specs = [second, first] if tries else [first] if way == "mapped" else [first, second]
        tries.append(list(map(call, specs)))
        assert len(tries) == 2

    keyed()
    assert tries[1] == ["Rejected", "Outcome"]


@pytest.mark.parametrize("start", [lambda: run_job(TRUE).handle.id, lambda: submit_job(TRUE).id], ids=["run", "submit"])
@pytest.mark.parametrize("around", ["task", "subflow"])
def test_the_job_of_a_step_that_prefect_skips_on_a_retry_goes_to_no_other(server, fake_cluster, around, start):
    tries = []

    def draw(name):
        job = start()
        assert name != "b" or len(tries) == 2
        return job

    step = (task if around == "task" else flow)(draw, persist_result=True)

    @flow(retries=1)
    def draws():
        tries.append(None)
        return [step("a"), step("b"), step("c")]

    assert draws() == ["1", "2", "3"]


def test_a_subflow_whose_code_has_changed_finds_its_jobs(server, fake_cluster):
    def broken():
        raise ValueError(run_job(TRUE).handle.id)

    def mended():
        return run_job(TRUE).handle.id

    assert flow(lambda: flow(broken if flow_run.run_count == 1 else mended, name="step")(), retries=1)() == "1"
