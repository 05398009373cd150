"""No job is left running in silence when a flow's process ends early: by Ctrl-C, or with the job that it runs in."""

import os
import signal

from tests.prefect.helpers import SLURM, Here, OnSlurm, side_by_side, variables, without_runner
from tests.support.common import eventually
from tests.support.prefect import PATIENCE, stop


def press_once_in_each(site, here, *ways):
    """Run the flows in one process, press Ctrl-C when each has two jobs, and return what each has printed."""
    process = site.server.script("interrupted.py:main", ways=ways, url=here.url, command=here.held)
    printed, start = {}, 0

    def until(text, times=1):
        eventually(lambda: process.log.read_text()[start:].count(text) >= times, PATIENCE, 0.3, f"{text} in {way}")

    for way in ways:
        until(" - held", times=2)
        if ending := {"never_waited_for": "Completed", "after_failing": "Failed"}.get(way):
            site.server.run_in(process, after=start).until(ending)
        os.killpg(process.pid, signal.SIGINT)
        until(f"{way} is over")
        site.server.run_in(process, after=start).until(ending or "Crashed")
        printed[way] = process.log.read_text()[start:].partition(f"{way} is over")[0]
        start += len(printed[way])
    site.server.value_of(process)
    return printed


def cancels_at_the_first_press(site, here, *ways):
    for way, printed in press_once_in_each(site, here, *ways).items():
        assert printed.count("Ctrl-C: cancelling the jobs") == 1, printed
        here.until("cancelled", "cancelled", name=way)


@side_by_side
def test_ctrl_c_cancels_the_jobs_of_tasks_in_threads(site, here):
    cancels_at_the_first_press(
        site, here, "mapped", "submitted_and_called", "inside_own_tasks", "in_subflows", "in_packs"
    )


@side_by_side
def test_ctrl_c_cancels_the_jobs_that_an_ended_flow_still_waits_for(site, here):
    cancels_at_the_first_press(site, here, "never_waited_for", "after_failing")


@side_by_side
def test_ctrl_c_cancels_the_jobs_of_async_flows(site, here):
    cancels_at_the_first_press(site, here, "mapped_in_async", "called_in_async", "awaited_and_in_a_thread")


@side_by_side(on=SLURM)
def test_ctrl_c_cancels_mapped_jobs_on_slurm(site, here):
    cancels_at_the_first_press(site, here, "mapped")


@side_by_side
def test_ctrl_c_cancels_the_jobs_of_tasks_in_other_processes(site, here):
    assert "Ctrl-C: cancelling the jobs" in press_once_in_each(site, here, "in_processes")["in_processes"]
    here.until("cancelled", "cancelled")


@side_by_side
def test_ctrl_c_spares_a_clean_up_and_names_the_jobs_of_submit_job(site, here):
    printed = press_once_in_each(site, here, "cleaning_up", "in_two_steps")
    here.until("cancelled", "cancelled", "succeeded", "running", "running")
    named = printed["in_two_steps"].partition("does not cancel what submit_job has started: ")[2].splitlines()[0]
    assert all(job.handle.id in named for job in here.jobs(name="in_two_steps"))


def launch(site, here, job, pool=None, url=None, **parameters):
    parameters = {"url": url or here.url, "command": here.held, **parameters}
    run = site.server.launch("deployed.py:leaves", pool or site.pool, parameters, **job)
    run.until_logged("its handle is", times=3)
    return run


def line_with(run, text):
    return next(line for line in run.until_logged(text).splitlines() if text in line)


@side_by_side(on=SLURM, idle=True)
def test_the_time_limit_of_a_runs_job_takes_its_tasks_jobs_along(site, here):
    own = here.beside(OnSlurm(here.lab))
    run = launch(site, here, without_runner(own, time_limit="1h"))
    here.lab.run("scontrol", "update", f"job={own.jobs()[0].id}", "TimeLimit=1")
    run.until_told("Crashed", "ran out of time")
    here.until("cancelled", "cancelled", "cancelled")
    assert all(job.id in line_with(run, "will not be tried again") for job in here.jobs())


@side_by_side(on=SLURM)
def test_scancel_of_a_runs_job_takes_along_jobs_that_it_submitted_by_slurms_commands(site, here):
    # The worker has no such commands, and reaches the cluster over REST.
    own = here.beside(OnSlurm(here.lab))
    run = launch(site, here, variables(own), url=f"slurm://?workdir={here.folder}")
    here.lab.run("scancel", own.jobs()[0].id)
    run.until_told("Crashed", "was cancelled")
    here.until("cancelled", "cancelled", "cancelled")


@side_by_side
def test_a_failed_run_that_is_killed_loses_the_jobs_that_it_waited_for_and_keeps_the_others(site, here):
    own = here.beside(Here())
    job = variables(own, command=f"echo $$ >{own.folder}/pid; exec python -m prefect.engine", workdir=str(own.folder))
    run = launch(site, here, job, fails=True)
    run.until("Failed")
    os.kill(int((own.folder / "pid").read_text()), signal.SIGKILL)
    here.until("running", "cancelled", "cancelled")


@side_by_side
def test_a_rescheduled_runs_jobs_are_named_and_then_cancelled_if_its_next_job_is_refused(site, here):
    own = here.beside(Here())
    run = launch(site, here, without_runner(own))
    later = {"scheduled_time": "2999-01-01T00:00:00Z"}
    run.set_state("SCHEDULED", name="AwaitingRetry", state_details=later)
    assert all(job.handle.id in line_with(run, "will be tried again") for job in here.jobs())
    assert here.states() == ["running"] * 3
    site.server.call("PATCH", f"/flow_runs/{run.id}", {"job_variables": {"memory": "lots"}})
    run.set_state("SCHEDULED", state_details={"scheduled_time": "2000-01-01T00:00:00Z"})
    run.until("Crashed")
    here.until("cancelled", "cancelled", "cancelled")


@side_by_side
def test_a_worker_that_starts_cancels_the_jobs_of_a_run_that_crashed_unwatched(site, here):
    own, first = here.beside(Here()), site.server.worker("unwatched")
    run = launch(site, here, without_runner(own), pool="unwatched")
    first.terminate()
    first.wait(PATIENCE)
    own.cluster.cancel(own.jobs()[0].handle)
    own.until("cancelled")
    # As the flow's own process reports, when it is given the time.
    run.set_state("CRASHED")
    assert here.states() == ["running"] * 3
    second = site.server.worker("unwatched")
    here.until("cancelled", "cancelled", "cancelled")
    stop(second)
