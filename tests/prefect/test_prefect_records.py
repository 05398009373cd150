"""What is kept on the Prefect server: its form, and what happens when the server has trouble."""

import json

import pytest
from prefect import flow
from prefect.runtime import flow_run
from prefect.settings import PREFECT_API_URL, PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from gridjobs import GridError, JobSpec
from gridjobs.lifecycle.policy import RunOptions
from gridjobs.lifecycle.record import Record
from prefect_grid import run_job
from prefect_grid.runtime.matching import slot_for
from prefect_grid.server import states
from prefect_grid.server.records import TASK, WORKER, Contents, Document
from tests.support.common import GOLDEN
from tests.support.proxy import FaultProxy

STORED = json.loads((GOLDEN / "prefect.json").read_text())
SPEC = JobSpec(command="train", cpus=2, secrets={"KEY": "hunter22"})


def plant(server, data):
    """Leave a record under the current flow run, as an earlier release would have."""
    server.call("POST", "/artifacts/", {"type": TASK, "flow_run_id": flow_run.id, "data": data})


def test_stored_names_and_forms_do_not_change():
    assert STORED["names"] == [TASK, WORKER, states.DEFERRED]
    assert [
        slot_for(SPEC, ["hpc"], RunOptions(), False),
        slot_for(SPEC, ["hpc"], RunOptions(), True),
        slot_for(SPEC, ["hpc", "cloud"], RunOptions(replicas=2, per_cluster={"cloud": {"cpus": 4}}), False),
        slot_for(SPEC, ["hpc"], RunOptions(key="train-1"), False),
    ] == STORED["slots"]
    contents = Contents.model_validate(STORED["document"])
    assert contents.model_dump(mode="json", exclude_defaults=True) == STORED["document"]
    assert Record.from_dict(contents.record).open[0].handle.id == "1"


@pytest.mark.slow
def test_a_stored_record_leads_to_its_job(server, fake_cluster):
    fake_cluster.play(result="from before")
    fake_cluster.connect_blocking().submit(SPEC)

    @flow
    def upgraded():
        plant(server, STORED["document"])
        return run_job(SPEC, on="grid-slurm/hpc").result

    assert upgraded() == "from before"
    assert len(fake_cluster.jobs) == 1


@pytest.mark.slow
def test_a_record_of_a_newer_release_is_refused(server, fake_cluster):
    @flow
    def downgraded():
        plant(server, {**STORED["document"], "version": 99})
        run_job(SPEC, on="grid-slurm/hpc")

    with pytest.raises(GridError, match="newer gridjobs"):
        downgraded()
    assert fake_cluster.jobs == []


@pytest.mark.slow
def test_a_flow_that_fails_between_creating_a_job_and_saving_its_id_has_one_job(server, fake_cluster, monkeypatch):
    save = Document.save

    async def dying(self, data):
        if flow_run.run_count == 1 and any("handle" in job for job in data["jobs"]):
            raise RuntimeError("cut off")
        await save(self, data)

    monkeypatch.setattr(Document, "save", dying)
    assert flow(lambda: run_job(SPEC), retries=1)().state == "succeeded"
    assert len(fake_cluster.jobs) == 1


@pytest.mark.slow
def test_lost_replies_and_errors_from_the_prefect_server_start_no_second_job(server, fake_cluster):
    @flow(retries=1)
    def troubled():
        with temporary_settings({PREFECT_API_URL: f"{proxy.url}/api", PREFECT_CLIENT_MAX_RETRIES: 0}):
            ids.append([run_job.fn(SPEC).handle.id for _ in range(2)])
        assert len(ids) == 2

    ids = []
    with FaultProxy(server.api.removesuffix("/api"), rate=0.3, seed=1) as proxy:
        troubled()
    assert ids == [["1", "2"]] * 2
    assert len(fake_cluster.jobs) == 2
