"""Keys are made up here and name a token server on loopback. Google's default credentials are never looked for."""

import functools
import json
import subprocess

import google.auth.credentials
import grpc
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

import gridjobs
from gridjobs import AuthError, InvalidSettings, Unavailable
from gridjobs.backends.google_batch import credentials
from gridjobs.client.targets import settings_for
from tests.backends.google_batch.helpers import job
from tests.support.common import free_port
from tests.support.google_batch_standin import BatchStandIn
from tests.support.standin import LoopbackServer, Reply
from tests.support.waiting import finish

URL = "gcpbatch://p/us-central1"


class RefusingTokenServer(LoopbackServer):
    def handle(self, request):
        return Reply({"error": "invalid_grant", "error_description": "the account is disabled"}, 400)


@pytest.fixture(scope="module")
def key():
    pem = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "client_email": "me@example.org", "private_key": pem.decode()}
    return lambda token_uri="http://127.0.0.1:1": json.dumps({**account, "token_uri": token_uri}, indent=1)


def test_a_key_file_as_windows_saves_it_and_a_chain(key, tmp_path):
    (tmp_path / "key.json").write_bytes(("\ufeff" + key().replace("\n", "\r\n")).encode())
    settings = {"credentials_file": str(tmp_path / "key.json")}
    assert credentials.load(settings_for(URL, **settings)).service_account_email == "me@example.org"
    chained = credentials.load(settings_for(URL, impersonation_chain=["a@example.org", "b@example.org"], **settings))
    assert (chained.service_account_email, chained._delegates) == ("b@example.org", ["a@example.org"])


@pytest.mark.parametrize("text", ["hunter2", '["hunter2"]', '{"type": "external_account", "x": "hunter2"}'])
def test_other_text_is_refused_and_not_shown(text):
    with pytest.raises(InvalidSettings, match="not the JSON key") as error:
        credentials.load(settings_for(URL, credentials=text))
    assert "hunter2" not in str(error.value)


def test_a_missing_key_file(tmp_path):
    with pytest.raises(InvalidSettings, match="No such file"):
        credentials.load(settings_for(URL, credentials_file=str(tmp_path / "absent")))


async def test_a_refused_key_is_tried_once_and_an_unreachable_token_server_is_an_outage(key, server):
    settings = {"endpoint": server.endpoint, "logging_endpoint": server.endpoint, "retry_for": 0}
    with RefusingTokenServer() as tokens:
        async with gridjobs.connect(URL, credentials=key(tokens.url), **settings) as cluster:
            for _ in range(2):
                with pytest.raises(AuthError, match="account is disabled"):
                    await cluster.submit(job("true"))
    assert (len(tokens.requests), server.calls) == (1, [])
    async with gridjobs.connect(URL, credentials=key(f"http://127.0.0.1:{free_port()}"), **settings) as cluster:
        with pytest.raises(Unavailable, match="Cannot sign in"):
            await cluster.submit(job("true"))


class MadeUpToken(google.auth.credentials.Credentials):
    def refresh(self, request):
        self.token = "made-up"


@pytest.mark.slow
async def test_calls_are_signed_and_go_only_to_a_trusted_server(tmp_path, monkeypatch):
    words = "req -x509 -newkey rsa:2048 -nodes -keyout k -out c -subj /CN=batch -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *words.split()], cwd=tmp_path, check=True, capture_output=True)
    private, certificate = ((tmp_path / name).read_bytes() for name in "kc")
    monkeypatch.setattr(credentials, "load", lambda settings: MadeUpToken())
    with BatchStandIn(tls=grpc.ssl_server_credentials([(private, certificate)])) as server:
        settings = {"endpoint": server.endpoint, "logging_endpoint": server.endpoint, "log_delay": 0, "retry_for": 0}
        async with gridjobs.connect(server.url, **settings) as cluster:
            with pytest.raises(InvalidSettings, match="not trusted"):
                await cluster.jobs()
        monkeypatch.setattr(
            grpc, "ssl_channel_credentials", functools.partial(grpc.ssl_channel_credentials, certificate)
        )
        async with gridjobs.connect(server.url, poll_interval=0.05, **settings) as cluster:
            assert (await finish(cluster, job('echo 1 >"$GRID_RESULT"'))).result == 1
    assert server.authorizations == {"Bearer made-up"}
