"""A real `prefect worker start --type grid`, on the local backend and on real Slurm."""

import json
import re
import sys
import uuid

import pytest
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import InfrastructureNotAvailable
from prefect.settings import PREFECT_API_KEY, PREFECT_WORKER_QUERY_SECONDS, temporary_settings

import gridjobs
from gridjobs import JobHandle, JobSpec, Unsupported
from gridjobs.client.targets import client_of
from prefect_grid import GridWorker, SlurmCluster
from prefect_grid.worker.job_variables import GridJobConfiguration, GridVariables
from tests.prefect.helpers import SLURM, Here, side_by_side, variables, without_runner
from tests.support.common import GOLDEN, eventually
from tests.support.prefect import PATIENCE, stop


def prepared(**job_variables):
    configuration = GridJobConfiguration(**job_variables)
    configuration.prepare_for_flow_run(FlowRun(flow_id=uuid.uuid4(), name="brave-otter"))
    return configuration


def test_the_specs_fields_are_job_variables():
    program = {"script", "script_path", "args", "array", "max_parallel"}
    assert JobSpec.model_fields.keys() - GridVariables.model_fields.keys() == program
    template = GridWorker.get_default_base_job_template()
    released = json.loads((GOLDEN / "prefect.json").read_text())["job_configuration"]
    assert template["job_configuration"] == released | {name: f"{{{{ {name} }}}}" for name in ("code", "requirements")}
    spec = prepared(cpus=4, memory="8G", partition="", setup="module load python", labels={"team": "a"}).spec_for(
        client_of(gridjobs.connect("local://"))
    )
    assert (spec.name, spec.cpus, str(spec.memory), spec.partition) == ("brave-otter", 4, "8G", None)
    assert (spec.setup, spec.labels) == (("module load python",), {"team": "a"})


def test_the_api_key_is_a_secret_and_the_workers_own_settings_stay_behind():
    cluster = gridjobs.connect("slurm://")
    with temporary_settings({PREFECT_API_KEY: "hunter22", PREFECT_WORKER_QUERY_SECONDS: 1}):
        spec = prepared(env={"PREFECT_API_AUTH_STRING": "me:hunter22"}, secrets={"DB": "hunter22"}).spec_for(
            client_of(cluster)
        )
    assert spec.secrets.keys() == {"PREFECT_API_KEY", "PREFECT_API_AUTH_STRING", "DB"}
    assert not {"PREFECT_HOME", "PREFECT_WORKER_QUERY_SECONDS"} & spec.env.keys()
    assert "hunter22" not in repr(cluster.render(spec))


def test_a_backend_that_would_show_the_api_key_is_refused():
    cluster = gridjobs.connect("tes+https://funnel.example.org")
    with pytest.raises(Unsupported, match="cannot keep PREFECT_API_KEY secret"):
        prepared(env={"PREFECT_API_KEY": "hunter22"}).spec_for(client_of(cluster))


@pytest.mark.slow
async def test_kill_infrastructure_cancels_by_handle_and_may_be_repeated(server, here):
    handle = here.cluster.submit(JobSpec(command=here.held))
    async with GridWorker("for-killing") as worker:
        for _ in range(2):
            await worker.kill_infrastructure(str(handle), prepared(cluster=here.url))
        with pytest.raises(InfrastructureNotAvailable, match="runs on slurm"):
            await worker.kill_infrastructure("grid1:slurm:41", prepared(cluster=here.url))
    here.until("cancelled")


@side_by_side(on=SLURM, idle=True)
def test_a_run_that_hits_its_time_limit_crashes_with_that_cause(site, here):
    run = site.server.launch("deployed.py:sleeps", site.pool, **without_runner(here, time_limit="1m"))
    run.until_told("Crashed", "ran out of time")


@side_by_side(on=SLURM)
def test_a_run_whose_node_is_lost_crashes_with_that_cause(site, here):
    job = without_runner(here, partition="short", options={"slurm": {"nodelist": "lab2"}})
    run = site.server.launch("deployed.py:sleeps", site.pool, **job)
    run.until("Running")
    # With its daemon gone, the node passes no signal to the flow, which so reports nothing itself.
    here.lab.stop("slurmd2")
    here.lab.run("scontrol", "update", "node=lab2", "state=down", "reason=test")
    run.until_told("Crashed", "lost its node")
    assert here.states() == ["node_fail"]


@side_by_side(on=SLURM)
def test_a_flow_runs_on_slurm_from_a_block_and_its_key_is_in_no_script(site, here):
    lab, server, key = site.slurm, site.server, f"key-{uuid.uuid4().hex}"
    block = server.save(SlurmCluster(url=lab.url, scratch=str(here.folder), **lab.settings), "lab")
    job = variables(here, cluster={"$ref": {"block_document_id": block}}, cpus=2, memory="2G", name="reporting")
    job["setup"].append("export FROM_SETUP=yes")
    job["env"]["PREFECT_API_KEY"] = key
    run = server.launch("deployed.py:reports", site.pool, options={"slurm": {"hold": True}}, **job)
    run.until("InfrastructurePending", "JobHeld")
    job_id = JobHandle.parse(eventually(lambda: run.read()["infrastructure_pid"], PATIENCE, 1)).id
    shown = lab.run("scontrol", "show", "job", job_id) + lab.run("scontrol", "write", "batch_script", job_id, "-")
    assert "CPUs/Task=2" in shown
    assert re.search(rf"WorkDir={here.folder}/\w+", shown)
    assert "flow-run execute" in shown
    lab.run("scontrol", "release", job_id)
    run.until("Completed")
    log = run.until_logged(f"Job {job_id} succeeded")
    assert f"setup=yes slurm={job_id} key={len(key)}" in log
    assert "key in an argument list: False" in log
    assert key not in shown + log + json.dumps(run.artifacts("gridjobs-worker"))
    assert "| State | succeeded |" in eventually(
        lambda: next((a["data"] for a in run.artifacts("markdown") if "Ended" in a["data"]), None), PATIENCE, 1
    )


@side_by_side(on=SLURM)
def test_a_queued_job_shows_why_and_is_cancelled_with_its_run(site, here):
    run = site.server.launch("deployed.py:sleeps", site.pool, **variables(here, partition="closed"))
    run.until("InfrastructurePending", "Partition")
    run.cancel()
    run.until("Cancelled")
    assert here.states() == ["cancelled"]


@side_by_side
def test_a_run_whose_job_dies_crashes_with_the_cause(site, here):
    def launch(name, **more):
        return site.server.launch("deployed.py:sleeps", site.pool, **variables(here, name=name, **more))

    hog = launch("hog", memory="50M", command=f"{sys.executable} -c 'import time; x = b\"x\" * 2**27; time.sleep(600)'")
    unready = launch("unready", setup="echo no such module; exit 4")
    silent = launch("silent", command="true")
    refused = launch("refused", memory="lots")
    killed = launch("killed", command=here.held)
    here.until("running", name="killed")
    here.cluster.cancel(here.jobs(name="killed")[0].handle)
    killed.until_told("Crashed", "was cancelled")
    assert re.search(r"(?s)exit code 4.*no such module", unready.until("Crashed")["message"])
    silent.until_told("Crashed", "did not finish")
    refused.until_told("Crashed", "'lots' is not a size")
    hog.until_told("Crashed", "ran out of memory")


@side_by_side(on=SLURM)
def test_a_restarted_worker_picks_up_its_jobs_there_and_locally(site, here):
    server, places = site.server, [here, here.beside(Here())]

    def launch(name):
        jobs = (variables(place, name=name, command=f"{here.held}; exit 5") for place in places)
        return [server.launch("deployed.py:sleeps", "restarted", **job) for job in jobs]

    first = server.worker("restarted")
    dying, cancelled = launch("dies"), launch("cancelled")
    eventually(lambda: all(run.read()["infrastructure_pid"] for run in dying + cancelled), PATIENCE, 1)
    for place in places:
        place.until("running", "running")
    first.terminate()
    first.wait(PATIENCE)
    assert [place.states() for place in places] == [["running", "running"]] * 2
    for run in cancelled:
        run.cancel()
    second = server.worker("restarted")
    for run, place in zip(cancelled, places, strict=True):
        run.until("Cancelled")
        place.until("cancelled", name="cancelled")
    here.release()
    for run in dying:
        run.until_told("Crashed", "exit code 5")
    assert [len(place.jobs()) for place in places] == [2, 2]
    stop(second)
