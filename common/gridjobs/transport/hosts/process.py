"""Runs a program on this machine, streaming its input and output."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from gridjobs.concurrency import spawn
from gridjobs.transport.hosts.base import CHUNK
from gridjobs.transport.hosts.framing import Sink

_MAX_STDERR = 2**20


class Reader(Protocol):
    async def read(self, n: int, /) -> bytes: ...


class Writer(Protocol):
    def write(self, data: bytes, /) -> None: ...
    def write_eof(self) -> None: ...
    async def drain(self) -> None: ...


async def pieces(source: bytes | Path) -> AsyncIterator[bytes]:
    if isinstance(source, bytes):
        if source:
            yield source
        return
    with await asyncio.to_thread(source.open, "rb") as file:
        while piece := await asyncio.to_thread(file.read, CHUNK):
            yield piece


async def exchange(
    stdin: Writer, stdout: Reader, stderr: Reader, source: bytes | Path, sink: Sink, timeout: float, *, bulk: bool
) -> bytes:
    """Serve a program's three streams to their end, and return what it wrote to the last.

    For a `bulk` copy, the time-out counts from the last data that moved, and `sink` may block.
    """
    errors = bytearray()

    def moved() -> None:
        if bulk and not limit.expired():
            limit.reschedule(asyncio.get_running_loop().time() + timeout)

    async def send() -> None:
        # A program may end without reading its input; its exit code tells the rest.
        with contextlib.suppress(ConnectionError):
            async for piece in pieces(source):
                stdin.write(piece)
                await stdin.drain()
                moved()
            stdin.write_eof()

    async def receive() -> None:
        while piece := await stdout.read(CHUNK):
            await asyncio.to_thread(sink, piece) if bulk else sink(piece)
            moved()

    async def listen() -> None:
        while piece := await stderr.read(CHUNK):
            errors.extend(piece[: _MAX_STDERR - len(errors)])

    async with asyncio.timeout(timeout) as limit:
        tasks = [spawn(send()), spawn(receive()), spawn(listen())]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
    return bytes(errors)


async def run_process(
    argv: Sequence[str],
    source: bytes | Path,
    sink: Sink,
    timeout: float,
    *,
    bulk: bool = False,
    env: Mapping[str, str] | None = None,
) -> tuple[int, bytes]:
    """Return the exit code and stderr. After `TimeoutError` or cancellation, the program and its children are gone."""
    try:
        process = await _start(argv, env)
    except (FileNotFoundError, NotADirectoryError):
        return 127, f"{argv[0]}: command not found\n".encode()
    except PermissionError:
        return 126, f"{argv[0]}: Permission denied\n".encode()
    assert process.stdin
    assert process.stdout
    assert process.stderr
    try:
        errors = await exchange(process.stdin, process.stdout, process.stderr, source, sink, timeout, bulk=bulk)
        code = await asyncio.wait_for(process.wait(), timeout)
    except BaseException:
        await _kill(process)
        raise
    return code if code >= 0 else 128 - code, errors


async def _start(argv: Sequence[str], env: Mapping[str, str] | None) -> asyncio.subprocess.Process:
    pipe = asyncio.subprocess.PIPE
    # A session of its own keeps it from the terminal, and so from prompts and from Ctrl-C.
    starting = spawn(
        asyncio.create_subprocess_exec(
            *argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True, limit=CHUNK
        )
    )
    try:
        # If this were cancelled, asyncio would kill the program alone, and wait for its children.
        return await asyncio.shield(starting)
    except asyncio.CancelledError:
        with contextlib.suppress(OSError):
            await _kill(await starting)
        raise


async def _kill(process: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    # Reading to the end closes the pipes, unless a child that has left the group holds them.
    with contextlib.suppress(TimeoutError, RuntimeError):
        await asyncio.sleep(0)
        await asyncio.wait_for(process.communicate(), 0.5)
