import json

import pytest
from prefect import flow
from prefect.runtime import flow_run

from gridjobs import InvalidSettings, JobSpec
from gridjobs.cli import main
from prefect_grid import run_job, submit_job, wait_for_job
from prefect_grid.runtime.clusters import place_of, reach


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("GRIDJOBS_CONFIG", str(tmp_path / "clusters.toml"))
    return tmp_path / "clusters.toml"


@pytest.mark.slow
def test_a_flow_uses_profiles_and_its_jobs_are_found_by_its_run(server, config, tmp_path, capsys):
    entry = '[clusters.{0}]\nurl = "local://{1}/{0}"\nscratch = "{1}"\ndefaults.env.WHERE = "{0}"\n'
    config.write_text('default = "b"\n' + "".join(entry.format(name, tmp_path) for name in "ab"))
    spec = JobSpec(command='echo "\\"$WHERE\\"" > $GRID_RESULT')

    @flow
    def both():
        handle = submit_job(spec, on="a")
        return wait_for_job(handle, on="a").result, run_job(spec).result, flow_run.id, flow_run.name

    a, b, *names = both()
    assert (a, b) == ("a", "b")
    for word, count in ((names[0], 1), (names[1], 1), ("another-run", 0)):
        capsys.readouterr()
        assert main(["list", "--on", "a", "--run", word, "--json"]) == 0
        assert len(json.loads(capsys.readouterr().out)) == count


async def test_a_record_names_a_profile_that_has_a_secret_and_holds_it_to_its_url(config, monkeypatch):
    monkeypatch.setenv("JWT", "hunter2")
    config.write_text('[clusters.hpc]\nurl = "slurm+http://me@127.0.0.1:1"\ntoken.env = "JWT"\n')
    address = (await place_of("hpc", None)).address
    assert address == {"profile": "hpc", "url": "slurm+http://me@127.0.0.1:1"}
    assert (await reach("hpc", address, None)).settings.token.get_secret_value() == "hunter2"
    config.write_text(config.read_text().replace(":1", ":2"))
    with pytest.raises(InvalidSettings, match="leads to .*:2 here"):
        await reach("hpc", address, None)
