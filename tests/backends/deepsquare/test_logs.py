"""Output, from the stand-in for grid-logger alone."""

import asyncio
import contextlib
import functools
import subprocess

import grpc
import pytest

from gridjobs import Rejected, Unavailable
from gridjobs.backend.registry import create_backend
from gridjobs.backends.deepsquare import logs
from gridjobs.client.targets import settings_for
from gridjobs.model.handle import JobRef
from tests.backends.deepsquare.helpers import NOWHERE, URL
from tests.support.common import free_port
from tests.support.deepsquare_standin.services import Logger

pytestmark = pytest.mark.slow
JOB = JobRef(f"0x{7:064x}")


def reader(url, **settings):
    return contextlib.aclosing(create_backend(settings_for(URL, **NOWHERE, logger=url, **settings)))


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a busy machine, the stand-in's slowness must not pass for the end of a log."""
    monkeypatch.setattr(logs, "_LONG_SILENCE", 60)


@pytest.fixture
async def served():
    with Logger() as logger:
        async with reader(logger.url) as backend:
            yield logger, backend, lambda *lines: logger.write(backend._wallet.address, JOB.id, *lines)


async def read_up_to(backend, cursor, last):
    data = b""
    async with asyncio.timeout(60):
        while not data.endswith(last):
            chunk = await backend.read(JOB, None, cursor, ended=False)
            data, cursor = data + chunk.data, chunk.cursor
    return data, cursor


async def test_output_resumes_without_repeats_on_one_stream_after_a_drop_and_after_a_restart(served):
    logger, backend, write = served
    write(b"one", b"", b"one")
    data, cursor = await read_up_to(backend, None, b"\n\none\n")
    assert data == b"one\n\none\n"
    write(b"two")
    data, cursor = await read_up_to(backend, cursor, b"two\n")
    assert (data, logger.opened) == (b"two\n", [JOB.id])
    logger.drop_streams()
    write(b"three")
    with pytest.raises(Unavailable, match="dropped"):
        await read_up_to(backend, cursor, b"three\n")
    data, cursor = await read_up_to(backend, cursor, b"three\n")
    assert data == b"three\n"
    write(b"four", b"---")
    async with reader(logger.url) as restarted:
        chunk = await restarted.read(JOB, None, cursor, ended=True)
    assert (chunk.data, chunk.more) == (b"four\n---\n", False)


async def test_an_ended_job_is_read_past_a_pause_and_in_bounded_pieces(served):
    _, backend, write = served
    write(*[b"x" * 9999] * 150)
    first = await backend.read(JOB, None, None, ended=True)
    asyncio.get_running_loop().call_later(0.5, write, b"late", b"---")
    second = await backend.read(JOB, None, first.cursor, ended=True)
    assert (first.more, second.more) == (True, False)
    assert len(first.data) < 1.1 * 2**20
    assert first.data + second.data == (b"x" * 9999 + b"\n") * 150 + b"late\n---\n"


async def test_a_read_ends_for_a_job_without_output_and_for_one_that_never_stops_printing(served, monkeypatch):
    _, backend, write = served
    with monkeypatch.context() as patch:
        patch.setattr(logs, "_LONG_SILENCE", 0.1)
        assert (await backend.read(JOB, None, None, ended=True)).data == b""
    read = asyncio.create_task(backend.read(JOB, None, None, ended=False))
    while not (await asyncio.wait([read], timeout=0.02))[0]:
        write(b"more")
    assert read.result().data.startswith(b"more\n")


async def test_a_pause_before_lines_that_were_seen_earlier_is_no_end(monkeypatch):
    lines = [b"one", b"---", b"two", b"---"]
    with Logger() as logger:
        async with reader(logger.url) as backend, reader(logger.url, request_timeout=0.2) as restarted:
            write = functools.partial(logger.write, backend._wallet.address, JOB.id)
            write(*lines)
            _, cursor = await read_up_to(backend, None, b"two\n---\n")
            logger._logs.clear()
            monkeypatch.setattr(logs, "_LONG_SILENCE", 0.1)
            write(*lines[:2])
            asyncio.get_running_loop().call_later(1, write, *lines[2:])
            assert (await backend.read(JOB, None, None, ended=True)).data.splitlines() == lines
            logger._logs.clear()
            monkeypatch.setattr(restarted._logs, "connect", backend._logs.connect)
            with pytest.raises(Unavailable, match="silent after 0 of at least 4 lines"):
                await restarted.read(JOB, None, cursor, ended=True)


async def test_a_refusal_or_an_unreachable_logger_is_no_empty_output(served):
    _, backend, _ = served
    backend._wallet.address = "0x" + "2" * 40
    with pytest.raises(Rejected, match="UNAUTHENTICATED"):
        await read_up_to(backend, None, b"\n")
    async with reader(f"http://127.0.0.1:{free_port()}") as lost:
        with pytest.raises(Unavailable, match="Cannot reach grid-logger"):
            await lost.read(JOB, None, None, ended=True)


async def test_tls_is_verified(tmp_path):
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=logs"
    command = ["openssl", *make.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    pair = ((tmp_path / "key").read_bytes(), (tmp_path / "cert").read_bytes())
    with Logger(grpc.ssl_server_credentials([pair])) as logger:
        async with reader(logger.url) as wary, reader(logger.url, ca_file=str(tmp_path / "cert")) as trusting:
            logger.write(wary._wallet.address, JOB.id, b"hello")
            with pytest.raises(Unavailable, match="certificate"):
                await wary.read(JOB, None, None, ended=True)
            assert (await read_up_to(trusting, None, b"\n"))[0] == b"hello\n"
