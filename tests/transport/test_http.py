import asyncio
import gc
import ssl
import subprocess
import threading
import weakref
from typing import ClassVar

import pytest

from gridjobs import AuthError, InvalidSettings, JobNotFound, Rejected, Unavailable
from gridjobs.transport.http import connections as http_connections
from gridjobs.transport.http.client import HttpClient, HttpSettings, segment
from tests.support.common import eventually, free_port
from tests.support.standin import LoopbackServer, Reply


class DemoSettings(HttpSettings):
    schemes: ClassVar = ("demo+http", "demo+https")


class Server(LoopbackServer):
    reply = staticmethod(lambda request: Reply({"path": request.path}))

    def handle(self, request):
        return self.reply(request)


async def call(url, path="/x", sign_in=None, **settings):
    client = HttpClient(DemoSettings(url=f"demo+{url}", **settings), sign_in=sign_in)
    try:
        return await client.call("POST", path)
    finally:
        await client.aclose()


@pytest.mark.parametrize(
    ("reply", "kind", "maybe_done"),
    [
        (Reply("no", 400), Rejected, False),
        (Reply("no", 401), AuthError, False),
        (Reply("no", 404), JobNotFound, False),
        (Reply("no", 429, {"Retry-After": "7"}), Unavailable, False),
        (Reply("no", 502), Unavailable, True),
        (Reply("<html>a portal</html>"), Unavailable, True),
        (Reply("", 302, {"Location": "/login"}), InvalidSettings, False),
        (None, Unavailable, True),
    ],
)
async def test_failures_become_our_errors_and_nothing_is_resent(reply, kind, maybe_done):
    with Server() as server:
        server.reply = lambda request: reply
        with pytest.raises(kind) as error:
            await call(server.url)
    assert (error.value.maybe_done, len(server.requests)) == (maybe_done, 1)
    assert error.value.retry_after == (7 if reply and reply.status == 429 else None)


async def test_a_reply_is_freed_without_the_garbage_collector():
    with Server() as server:
        client = HttpClient(DemoSettings(url=f"demo+{server.url}"))
        gc.disable()
        try:
            reply = weakref.ref(await client.send("GET", "/x"))
            assert reply() is None
        finally:
            gc.enable()
            await client.aclose()


async def test_a_crowd_shares_a_few_connections_and_their_cookies_and_gives_them_back(monkeypatch):
    together, connections = threading.Barrier(http_connections.CONNECTIONS), set()

    def in_step(request):
        connections.add(threading.current_thread())
        together.wait(60)
        return Reply({"cookie": request.headers["Cookie"]})

    def still_open():
        return sum(thread.is_alive() for thread in connections)

    monkeypatch.setattr(http_connections, "_IDLE_SECONDS", 600)
    with Server() as server:
        client = HttpClient(DemoSettings(url=f"demo+{server.url}"))
        server.reply = lambda request: Reply({}, headers={"Set-Cookie": "route=b"})
        await client.call("GET", "/x")
        server.reply = in_step
        replies = await asyncio.gather(*(client.call("GET", "/x") for _ in range(3 * http_connections.CONNECTIONS)))
        assert replies == [{"cookie": "route=b"}] * 3 * http_connections.CONNECTIONS
        await asyncio.to_thread(eventually, lambda: still_open() == http_connections.CONNECTIONS)

        monkeypatch.setattr(http_connections, "_IDLE_SECONDS", 0)
        del server.reply
        await client.call("GET", "/x")
        await asyncio.to_thread(eventually, lambda: still_open() <= 1)
        await client.aclose()
        await asyncio.to_thread(eventually, lambda: not still_open())


async def test_a_refused_connection_surely_did_nothing():
    with pytest.raises(Unavailable, match="Cannot reach") as error:
        await call(f"http://127.0.0.1:{free_port()}")
    assert not error.value.maybe_done


async def test_an_expired_sign_in_is_renewed_and_a_wrong_one_is_not_repeated():
    tokens, valid = ["old", "new", "new"], ["old"]

    async def sign_in():
        return {"Token": tokens.pop(0)}

    with Server() as server:
        server.reply = lambda request: Reply({}, 200 if request.headers["Token"] in valid else 401)
        client = HttpClient(DemoSettings(url=f"demo+{server.url}"), sign_in=sign_in)
        await client.call("GET", "/")
        valid[:] = ["new"]
        await client.call("GET", "/")
        valid.clear()
        with pytest.raises(AuthError):
            await client.call("GET", "/")
        await client.aclose()
    assert [request.headers["Token"] for request in server.requests] == ["old", "old", "new", "new"]


async def test_text_stays_text_in_paths_and_headers():
    async def sign_in():
        return {"Token": "hunter22\r\nX: y"}

    with Server() as server:
        assert await call(server.url, f"/a/{segment('../b?c')}/{segment('..')}") == {"path": "/a/..%2Fb%3Fc/%2E%2E"}
        with pytest.raises(InvalidSettings) as error:
            await call(server.url, sign_in=sign_in)
    assert "hunter22" not in str(error.value)


async def test_tls_is_verified_unless_switched_off_by_name(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with Server(tls=tls) as server:
        with pytest.raises(InvalidSettings, match="not trusted.*ca_file"):
            await call(server.url)
        assert await call(server.url, ca_file=str(certificate)) == await call(server.url, verify_tls=False)
