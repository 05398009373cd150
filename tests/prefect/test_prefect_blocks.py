import copy
import json

import pytest
from prefect import flow
from prefect.blocks.core import Block

import prefect_grid
from gridjobs import InvalidSettings, JobSpec
from gridjobs.backend import registry
from gridjobs.client import targets
from prefect_grid import LocalCluster, SlurmCluster, run_job
from tests.support.common import GOLDEN
from tests.support.prefect import FlowRun

STORED = json.loads((GOLDEN / "prefect_blocks.json").read_text())
STORED |= json.loads((GOLDEN / "prefect_blocks-schedulers.json").read_text())


def test_every_backend_has_a_block_with_its_settings_and_secrets():
    blocks = {getattr(prefect_grid, name).settings_model: getattr(prefect_grid, name) for name in STORED}
    assert set(blocks) == set(registry.installed())
    for model, block in blocks.items():
        schema = block.model_json_schema()
        assert schema["properties"].keys() == model.model_fields.keys()
        assert all(field.get("description") for field in schema["properties"].values())
        assert sorted(schema["secret_fields"]) == sorted(model.secret_fields())
        assert "scratch" in schema["properties"]
        assert block.__name__ in prefect_grid.__all__


@pytest.mark.parametrize("name", STORED)
def test_a_stored_block_keeps_its_slug_and_its_form(name):
    block, stored = getattr(prefect_grid, name), STORED[name]
    assert block.get_block_type_slug() == stored["slug"]
    loaded = block.model_validate(stored["data"])
    saved = loaded.model_dump(mode="json", context={"include_secrets": True})
    assert {key: saved[key] for key in stored["data"]} == stored["data"]
    assert loaded.connect()._client.settings == targets.settings_for(
        stored["data"]["url"], **{key: value for key, value in stored["data"].items() if key != "url"}
    )


def test_a_blocks_defaults_do_not_override_its_urls_options():
    settings = LocalCluster(url="local://?kill_after=3&cpus=2", cpus=5).connect()._client.settings
    assert (settings.kill_after, settings.cpus) == (3, 5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"url": "slurm://", "wokdir": "/x"}, "did you mean 'workdir'"),
        ({"url": "local://"}, "takes a URL such as slurm"),
        ({"url": "slurm+https://me:hunter22@host"}, "password in a URL"),
        ({"url": "slurm+https://host", "token": ["hunter22"]}, "token"),
        ({"url": "slurm+https://host", "token": "hunter22", "token_file": "/t"}, "only one of"),
        ({"token": "hunter22"}, "url: is required"),
    ],
)
def test_wrong_settings_are_refused_without_showing_secrets(fields, message):
    with pytest.raises(InvalidSettings, match=message) as caught:
        SlurmCluster(**fields)
    assert "hunter22" not in str(caught.value)


@pytest.mark.slow
def test_every_block_survives_the_server_with_its_secrets_masked(server):
    for name, stored in STORED.items():
        block = getattr(prefect_grid, name)(**stored["data"])
        document = server.call("GET", f"/block_documents/{block.save('round-trip')}")
        loaded = Block.load(f"{stored['slug']}/round-trip")
        assert loaded.connect()._client.settings == block.connect()._client.settings
        for secret in filter(None, map(stored["data"].get, block.settings_model.secret_fields())):
            assert secret not in json.dumps(document) + repr(loaded)


@pytest.mark.slow
def test_a_block_that_was_saved_before_there_was_scratch_loads_and_can_be_given_one(server):
    stored, schema = STORED["SlurmCluster"], copy.deepcopy(SlurmCluster.model_json_schema())
    del schema["properties"]["scratch"]
    SlurmCluster.register_type_and_schema()
    kind = {"block_type_id": server.call("GET", f"/block_types/slug/{stored['slug']}")["id"]}
    schema_id = server.call("POST", "/block_schemas/", {"fields": schema, **kind})["id"]
    server.call(
        "POST", "/block_documents/", {"name": "old", "data": stored["data"], "block_schema_id": schema_id, **kind}
    )
    block = SlurmCluster.load("old")
    assert (block.workdir, block.scratch) == ("/scratch/me", None)
    block.scratch = "/scratch/tasks"
    block.save("old", overwrite=True)
    assert SlurmCluster.load("old").connect()._client.settings.scratch == "/scratch/tasks"


@pytest.mark.slow
def test_a_task_takes_a_block_or_its_name_and_records_only_the_name(server, here):
    LocalCluster(url=here.url, defaults={"env": {"SITE": "lab"}}).save("by-name")

    @flow
    def both():
        spec = JobSpec(command='echo "\\"$SITE\\"" >$GRID_RESULT')
        return [run_job(spec, on=on).result for on in (LocalCluster.load("by-name"), "grid-local/by-name")]

    state = both(return_state=True)
    assert state.result() == ["lab", "lab"]
    records = FlowRun(server, state.state_details.flow_run_id).artifacts("gridjobs-task")
    assert [record["data"]["clusters"]["by-name"]["block"] for record in records] == ["grid-local/by-name"] * 2
    for wrong, message in (("grid-local/nobody", "No block is saved"), ("grid-slrum/x", "did you mean 'grid-slurm'")):
        with pytest.raises(InvalidSettings, match=message):
            run_job.fn(JobSpec(command="true"), on=wrong)


@pytest.mark.slow
def test_a_saved_command_needs_the_administrators_consent(server, monkeypatch):
    SlurmCluster(url="slurm+http://me@127.0.0.1:1", token_command="echo token").save("with-command")
    with pytest.raises(InvalidSettings, match="GRIDJOBS_ALLOW_COMMANDS"):
        SlurmCluster.load("with-command").connect()
    with pytest.raises(InvalidSettings, match="GRIDJOBS_ALLOW_COMMANDS"):
        run_job.fn(JobSpec(command="true"), on="grid-slurm/with-command")
    monkeypatch.setenv("GRIDJOBS_ALLOW_COMMANDS", "1")
    assert SlurmCluster.load("with-command").connect()._client.settings.token_command == "echo token"
