"""The manual and example_flows/, run as they are written."""

import asyncio
import runpy
import shlex
import shutil
import sys
import tempfile

import pytest
from prefect import flow

from gridjobs.testing.fake import FakeCluster
from prefect_grid import SlurmCluster, grid_task
from tests.prefect.helpers import SLURM, side_by_side, variables
from tests.support import tutorial
from tests.support.common import ROOT
from tests.support.docs import blocks, run_examples
from tests.support.prefect import PATIENCE, FlowRun
from tests.support.projects import OFFLINE, as_flags
from tests.support.sshd import sshd

EXAMPLES = ROOT / "example_flows"


@pytest.mark.slow
def test_the_manuals_examples(server, site, here, monkeypatch):
    monkeypatch.setenv("GRIDJOBS_LOCAL_STATE", str(here.folder / "state"))
    replace = {'url="slurm+ssh://me@login.example.org", scratch="/scratch/me"': "url=lab.url, **lab.settings"}
    names = run_examples("docs/guides/prefect.md", replace=replace, lab=site.slurm)
    assert names["overnight"]().state == "succeeded"
    with FakeCluster().everywhere() as fake:
        fake.play(result=7)
        assert names["count"](on="grid-slurm/hpc") == 7


@pytest.mark.slow
def test_the_tutorial_on_nodes_that_have_neither_its_packages_nor_a_network(server, site):
    """Its steps on this machine and under Airflow are among the tests of packaging."""
    # No lab can see /var/tmp.
    with sshd(site.slurm) as login, tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        settings = {**login.settings, "scratch": f"{site.slurm.workdir}/scratch", "defaults": OFFLINE}
        replace = dict.fromkeys(["python main.py local://", "python3 -m venv", ". .venv-prefect", "pip install"], "# ")
        replace[tutorial.CLUSTER] = shlex.join([login.url(), *as_flags(settings)])
        printed = tutorial.follow([3, 4, 6], folder, server.env, replace)
    assert tutorial.ANSWER in printed[4]
    assert tutorial.ANSWER in printed[6]


@pytest.mark.slow
def test_each_call_has_its_own_resources(server, fake_cluster):
    @grid_task(memory="1G", outputs=["{sample}.out"])
    def train(sample):
        pass

    fake_cluster.play(result={"value": None}, times=2)
    flow(lambda: [train.with_options(gpus=2, retries=1).with_options(cpus=3)("a"), train("b")], name="sizes")()
    asked = [(spec.gpus, spec.cpus, str(spec.memory), *spec.outputs) for spec in fake_cluster.specs]
    assert asked == [(2, 3, "1G", "a.out"), (None, None, "1G", "b.out")]


@pytest.mark.slow
def test_the_example_flows(server, here):
    def example(name):
        return runpy.run_path(str(EXAMPLES / f"{name}.py"))[name]

    assert example("hello")(here.url).startswith("Hello from ")
    assert asyncio.run(example("sweep")(here.url)) == [0.1, 0.01]
    assert example("long_job")(here.url, seconds=0) == "succeeded"
    assert here.states() == ["succeeded"] * 5


@pytest.mark.slow
def test_the_example_with_files(server, here):
    samples = runpy.run_path(str(EXAMPLES / "samples.py"))["samples"]
    assert samples(here.url, scratch=str(here.folder / "scratch")) == {"liver": "GATTACA", "lung": "CATTAG"}


@side_by_side(on=SLURM)
def test_the_manuals_deployment_runs_on_slurm(site, here):
    server, lab = site.server, site.slurm
    server.save(SlurmCluster(url=lab.url, **lab.settings), "manual")
    (text,) = blocks("docs/guides/prefect-worker.md", "yaml")
    for old, new in {
        "/home/me/flows/venv": sys.prefix,
        "/home/me/flows": str(here.folder),
        "name: slurm": f"name: {site.pool}",
        "grid-slurm/hpc": f"grid-slurm/manual\n        env: {variables(here)['env']}",
        "hello.py:hello": f"hello.py:hello\n    parameters: {{'on': 'local://{here.folder}/state'}}",
    }.items():
        assert old in text
        text = text.replace(old, new)
    (here.folder / "prefect.yaml").write_text(text)
    shutil.copy(EXAMPLES / "hello.py", here.folder)
    deploying = server.start("prefect", "--no-prompt", "deploy", "--all", cwd=here.folder)
    assert deploying.wait(PATIENCE) == 0, deploying.log.read_text()
    deployment = server.call("GET", "/deployments/name/hello/on-slurm")["id"]
    run = FlowRun(server, server.call("POST", f"/deployments/{deployment}/create_flow_run", {})["id"])
    run.until("Completed")
    run.until_logged("Hello from ")
