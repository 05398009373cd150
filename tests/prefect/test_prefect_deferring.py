"""Single passes through a deferred flow. They are made in this process, in a worker's place."""

import asyncio
import logging
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from prefect import flow, get_client
from prefect.exceptions import Pause
from prefect.flow_engine import run_flow

from gridjobs import InvalidSpec, JobFailed, JobSpec
from gridjobs.lifecycle import run as lifecycle_run, waiting
from prefect_grid import cancel_flow_jobs, run_job_deferred
from prefect_grid.server.api import Server
from prefect_grid.worker.run_and_job import RunAndJob
from tests.support.docs import blocks, run_examples
from tests.support.prefect import PATIENCE

pytestmark = pytest.mark.slow


@pytest.fixture
def run(server):
    """A deployment's run that no worker takes."""
    return server.launch("nowhere.py:nothing", None)


def as_prefects(run):
    with get_client(sync_client=True) as client:
        return client.read_flow_run(run.id)


def make_pass(run, body):
    run.set_state("PENDING")
    return run_flow(flow(body), flow_run=as_prefects(run))


def test_a_run_wakes_at_check_every_and_a_spec_that_keeps_changing_is_refused(run, here):
    def changes():
        run_job_deferred(JobSpec(command=f"{here.held} # {uuid.uuid4()}"), on=here.url, check_every="2h")

    with pytest.raises(Pause):
        make_pass(run, changes)
    state = as_prefects(run).state
    assert (state.name, state.message) == ("AwaitingJob", f"Waiting for job 1 on {here.address}")
    assert round((state.state_details.scheduled_time - state.timestamp).total_seconds() / 3600) == 2
    run.set_state("SCHEDULED")
    with pytest.raises(InvalidSpec, match="asks for another job in its place"):
        make_pass(run, changes)
    assert here.states() == ["running"]


def test_at_the_time_out_the_grid_worker_cancels_the_job_and_wakes_the_run(run, here, monkeypatch):
    def too_long():
        run_job_deferred(JobSpec(command=here.held), on=here.url, timeout="1h", check_every="2h")

    async def keep():
        async with Server() as server:
            keeping = RunAndJob(server, uuid.UUID(run.id), logging.getLogger()).keep_while_deferred()
            await asyncio.wait_for(keeping, PATIENCE)

    with pytest.raises(Pause):
        make_pass(run, too_long)
    for module in (waiting, lifecycle_run):
        monkeypatch.setattr(module, "now", lambda: datetime.now(UTC) + timedelta(hours=1))
    asyncio.run(keep())
    assert run.read()["state"]["message"] == "The job has news."
    here.until("cancelled")
    with pytest.raises(JobFailed, match="time-out of 1h passed, so it was cancelled"):
        make_pass(run, too_long)
    assert len(here.jobs()) == 1


def test_the_manuals_way_to_cancel_the_job_of_a_run_that_has_no_grid_worker(run, here):
    with pytest.raises(Pause):
        make_pass(run, lambda: run_job_deferred(JobSpec(command=here.held), on=here.url))
    run.cancel()
    assert here.states() == ["running"]
    position = ["def clean_up" in text for text in blocks("docs/guides/prefect.md")].index(True)
    run_examples("docs/guides/prefect.md", only=[position], cancel_flow_jobs=cancel_flow_jobs)["clean_up"](run.id)
    here.until("cancelled")
