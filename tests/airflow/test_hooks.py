import json

import asyncssh
import pytest
from airflow.sdk import Connection
from airflow.sdk.log import mask_logs

from airflow_provider_grid.connections.forms import conn_types_of, extra_names
from airflow_provider_grid.connections.secrets import read_secret
from airflow_provider_grid.hooks import GridHook
from airflow_provider_grid.provider_info import get_provider_info
from gridjobs import InvalidSettings, JobSpec
from gridjobs.backend import registry

SSH, REST = "slurm+ssh://me@127.0.0.1", "slurm+http://me@127.0.0.1:1"


@pytest.fixture
def settings_of(monkeypatch):
    def read(connection):
        monkeypatch.setenv("AIRFLOW_CONN_SITE", connection if isinstance(connection, str) else json.dumps(connection))
        return GridHook("site").get_conn()._cluster._client.settings

    return read


@pytest.mark.parametrize(
    ("extra", "field"),
    [
        ({"url": SSH}, "password"),
        ({"url": REST}, "token"),
        ({"url": "tes+http://127.0.0.1:1"}, "token"),
        ({"url": "tes+http://127.0.0.1:1", "user": "me"}, "password"),
    ],
)
def test_the_password_is_the_backends_secret(settings_of, extra, field):
    settings = settings_of({"conn_type": "grid", "password": "open sesame", "extra": extra})
    assert getattr(settings, field).get_secret_value() == "open sesame"


def test_a_connection_may_be_a_uri(settings_of):
    settings = settings_of("grid-slurm://:tok3n@?url=slurm%2Bhttp%3A%2F%2Fme%40127.0.0.1%3A1&poll_interval=7")
    assert (settings.url, settings.poll_interval, settings.token.get_secret_value()) == (REST, 7, "tok3n")


def test_a_form_as_the_browser_stores_it_is_read_and_its_secrets_are_masked(settings_of):
    (form,) = (kind for kind in get_provider_info()["connection-types"] if kind["connection-type"] == "grid_slurm")
    untouched = {name: field["schema"].get("default") for name, field in form["conn-fields"].items()}
    typed = {"url": SSH, "key_secret": "the text of a key", "max_sessions": "3", "defaults": '{"cpus": 2}', "jump": ""}
    settings = settings_of({"conn_type": "grid_slurm", "extra": untouched | typed})
    assert (settings.max_sessions, settings.defaults, settings.jump) == (3, {"cpus": 2}, None)
    assert settings.key.get_secret_value() == "the text of a key"
    assert mask_logs(None, "info", {"event": "it is the text of a key"}) == {"event": "it is ***"}


@pytest.mark.parametrize("line_break", ["", " "])
def test_a_key_that_was_pasted_into_a_one_line_box_still_opens(settings_of, line_break):
    key = asyncssh.generate_private_key("ssh-ed25519")
    pasted = key.export_private_key().decode().replace("\n", line_break)
    settings = settings_of({"conn_type": "grid_slurm", "extra": {"url": SSH, "key_secret": pasted}})
    assert asyncssh.import_private_key(settings.key.get_secret_value()).public_data == key.public_data


@pytest.mark.parametrize("scheduler", ["gridengine", "htcondor"])
def test_an_ssh_connection_leads_to_any_batch_scheduler(settings_of, scheduler):
    extra = {"scheduler": scheduler, "bin_dir": "/opt/bin"}
    settings = settings_of({"conn_type": "ssh", "host": "127.0.0.1", "login": "me", "extra": extra})
    assert (settings.url, settings.bin_dir) == (f"{scheduler}+ssh://me@127.0.0.1", "/opt/bin")


@pytest.mark.parametrize(("model", "kind"), [(m, kind) for m in registry.installed() for kind in conn_types_of(m)])
def test_each_backend_has_a_hook_and_a_form_whose_secrets_airflow_hides(model, kind):
    from airflow.sdk._shared.secrets_masker import DEFAULT_SENSITIVE_FIELDS

    assert isinstance(Connection(conn_id="site", conn_type=kind).get_hook(), GridHook)
    (form,) = (form for form in get_provider_info()["connection-types"] if form["connection-type"] == kind)
    names = extra_names(model)
    assert {names[name] for name in names if name not in model.secret_fields()} <= form["conn-fields"].keys()
    for name in model.secret_fields():
        assert any(word in names[name] for word in DEFAULT_SENSITIVE_FIELDS)


@pytest.mark.parametrize(
    ("connection", "words"),
    [
        ({"conn_type": "grid"}, 'needs the extra "url"'),
        ({"conn_type": "grid", "extra": "[1]"}, "not a JSON object"),
        ({"conn_type": "postgres", "extra": {"url": SSH}}, "Its type is 'postgres'"),
        ({"conn_type": "grid_tes", "extra": {"url": SSH}}, "its URL is for 'gridslurm'"),
        ({"conn_type": "grid", "login": "you", "extra": {"url": SSH}}, "login would not be used"),
        ({"conn_type": "grid", "extra": {"url": SSH, "key_flie": "x"}}, "did you mean 'key_file'"),
        ({"conn_type": "grid", "password": "secret", "extra": {"url": "local://"}}, "takes none"),
        ({"conn_type": "grid", "password": "secret", "extra": {"url": REST, "token": "other"}}, "twice"),
        ({"conn_type": "grid", "extra": {"url": REST, "token_command": "true"}}, "GRIDJOBS_ALLOW_COMMANDS"),
        ({"conn_type": "ssh", "host": "127.0.0.1", "extra": {"host_proxy_cmd": "true"}}, "host_proxy_cmd"),
    ],
)
def test_a_wrong_connection_is_named_with_its_fault(settings_of, connection, words):
    with pytest.raises(InvalidSettings, match=f"'site' cannot be used.*{words}"):
        settings_of(connection)
    assert GridHook("site").test_connection()[0] is False


@pytest.mark.parametrize(("extra", "verified"), [({}, True), ({"no_host_key_check": "true"}, False)])
def test_an_ssh_connection_checks_the_host_key_unless_it_says_not_to(settings_of, extra, verified):
    extra = {**extra, "key_file": "/keys/id", "compress": "false", "workdir": "/scratch"}
    settings = settings_of({"conn_type": "ssh", "host": "127.0.0.1", "port": 2222, "login": "me", "extra": extra})
    assert (settings.url, settings.key_file, settings.workdir) == (f"{SSH}:2222", "/keys/id", "/scratch")
    assert settings.verify_host_key is verified


async def test_the_hook_gives_the_same_cluster_blocking_and_async(fake_cluster):
    hook = GridHook("undefined")
    async with await hook.aget_conn() as cluster:
        handle = await cluster.submit(JobSpec(command="true"))
    with hook.get_conn() as cluster:
        assert cluster.wait(handle).state == "succeeded"
    assert hook.test_connection() == (True, "reach: 1 fake jobs")


def test_secrets_come_from_variables_and_connections(monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_HUB", "from-variable")
    monkeypatch.setenv("AIRFLOW_CONN_DB", "postgres://reader:from-password@db/x?region=from-extra")
    sources = ("hub", "var:hub", "conn:db", "conn:db:login", "conn:db:region")
    values = ["from-variable", "from-variable", "from-password", "reader", "from-extra"]
    assert [read_secret(source, "It") for source in sources] == values
    for source in ("pasted-by-mistake", "conn:pasted-by-mistake", "conn:db:pasted-by-mistake"):
        with pytest.raises(InvalidSettings, match="The secret A names .* not defined") as caught:
            read_secret(source, "The secret A")
        assert "pasted" not in str(caught.value)
