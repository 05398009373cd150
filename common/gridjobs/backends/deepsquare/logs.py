"""Reads a job's output from grid-logger.

Its stream replays a log from the start, one record for each line, and never ends. So a cursor counts records, a read
ends at a silence, and a live job's stream stays open between reads. A silence before a record that has been seen
earlier is an outage, and no end.
"""

from __future__ import annotations

import asyncio
import functools
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc  # type: ignore[import-untyped]
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from gridjobs.backend import Chunk
from gridjobs.backends.deepsquare.settings import DeepSquareSettings
from gridjobs.backends.deepsquare.wallet import Wallet
from gridjobs.concurrency import spawn
from gridjobs.launch.result import MARK
from gridjobs.model.errors import GridError, InvalidSettings, Rejected, Unavailable

METHOD = "/logger.v1alpha1.LoggerAPI/Read"
_CHUNK_BYTES = 2**20
# The service writes this line after a job's last. Until it has come, a silence has to be long to count.
_LAST_LINE = b"---"
_SHORT_SILENCE = 0.15
_LONG_SILENCE = 3.0
_LONGEST_LIVE_READ = 10.0
_UNUSED_FOR = 60.0
_MOST_LENGTHS = 20_000


@functools.cache
def messages() -> tuple[Any, Any]:
    """Return the classes of the request and of a record."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="logger.proto", syntax="proto3")
    layouts = {
        "ReadRequest": {
            "address": field.TYPE_STRING,
            "log_name": field.TYPE_STRING,
            "timestamp": field.TYPE_UINT64,
            "signed_hash": field.TYPE_BYTES,
        },
        "ReadResponse": {"data": field.TYPE_BYTES, "timestamp": field.TYPE_INT64},
    }
    for name, layout in layouts.items():
        message = file.message_type.add(name=name)
        for number, (label, kind) in enumerate(layout.items(), 1):
            message.field.add(name=label, number=number, type=kind, label=field.LABEL_OPTIONAL)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    request, record = (message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in layouts)
    return request, record


class _Stream:
    """An open call, and how many records it has given."""

    def __init__(self, call: Any) -> None:
        self.count = 0
        self.last = b""
        self.expiry: asyncio.TimerHandle | None = None
        self._call = call
        self._next: asyncio.Task[Any] | None = None

    async def record(self, silence: float) -> Any:
        """Return the next record, or None after a silence. Cancelling a read would end the call, so it is kept."""
        self._next = self._next or spawn(self._call.read())
        # Twice, so that a loop that was busy for the whole time gets a turn at what has arrived.
        for _ in range(2):
            if (await asyncio.wait([self._next], timeout=silence / 2))[0]:
                record, self._next = self._next.result(), None
                if record is grpc.aio.EOF:
                    raise Unavailable("grid-logger has closed the stream")
                self.count, self.last = self.count + 1, record.data
                return record
        return None

    def close(self) -> None:
        self._call.cancel()
        for waiting in (self._next, self.expiry):
            if waiting is not None:
                waiting.cancel()


class Logs:
    def __init__(self, settings: DeepSquareSettings, wallet: Wallet) -> None:
        self._settings = settings
        self._address = urlsplit(settings.logger or "")
        self._wallet = wallet
        self._channel: Any = None
        self._resting: dict[tuple[str, int], _Stream] = {}
        self._lengths: dict[str, int] = {}

    async def read(self, job_id: str, start: int, *, ended: bool) -> Chunk:
        stream = self._resting.pop((job_id, start), None) or await self._open(job_id)
        if stream.expiry:
            stream.expiry.cancel()
        keep = False
        try:
            data, more = await self._collect(stream, start, max(start, self._lengths.get(job_id, 0)), ended)
            keep = more or not ended
        except grpc.aio.AioRpcError as error:
            raise self._error(error) from None
        finally:
            if not keep:
                stream.close()
        cursor = stream.count
        self._lengths[job_id] = max(cursor, self._lengths.pop(job_id, 0))
        if len(self._lengths) > _MOST_LENGTHS:
            del self._lengths[next(iter(self._lengths))]
        if keep:
            self._forget((job_id, cursor))
            self._resting[job_id, cursor] = stream
            stream.expiry = asyncio.get_running_loop().call_later(_UNUSED_FOR, self._forget, (job_id, cursor))
        return Chunk(data, str(cursor), more)

    async def marked(self, job_id: str) -> tuple[list[bytes], bool]:
        """Return our lines from all of an ended job's log, as any rank may end first, and whether the log is whole."""
        ours: list[bytes] = []
        chunk, last = Chunk(b"", "0", more=True), b""
        while chunk.more:
            chunk = await self.read(job_id, int(chunk.cursor), ended=True)
            lines = chunk.data.split(b"\n")[:-1]
            ours += [line[start:] for line in lines if (start := line.find(MARK.encode())) >= 0]
            last = lines[-1] if lines else last
        return ours, last == _LAST_LINE

    def _forget(self, key: tuple[str, int]) -> None:
        if stream := self._resting.pop(key, None):
            stream.close()

    async def _collect(self, stream: _Stream, start: int, known: int, ended: bool) -> tuple[bytes, bool]:
        data, began, is_new = bytearray(), time.time(), stream.expiry is None
        while len(data) < _CHUNK_BYTES:
            expects_more = (is_new and not stream.count) or (ended and stream.last != _LAST_LINE)
            if stream.count < known:
                if (record := await stream.record(self._settings.request_timeout)) is None:
                    raise Unavailable(f"grid-logger has fallen silent after {stream.count} of at least {known} lines")
            elif (record := await stream.record(_LONG_SILENCE if expects_more else _SHORT_SILENCE)) is None:
                return bytes(data), False
            if stream.count > start:
                data += record.data + b"\n"
                # A job that keeps printing is never silent: stop at a line that is newer than this read.
                if not ended and time.time() - began > (1 if record.timestamp > began * 1e9 else _LONGEST_LIVE_READ):
                    return bytes(data), False
        return bytes(data), True

    async def _open(self, job_id: str) -> _Stream:
        (request, record), address, now = messages(), self._wallet.address, int(time.time())
        # The signature never expires, so it is as secret as the output.
        signature = await self._wallet.sign_text(f"read:{address}/{job_id}/{now}")
        channel = await self.connect()
        method = channel.unary_stream(METHOD, request.SerializeToString, record.FromString)
        return _Stream(method(request(address=address, log_name=job_id, timestamp=now, signed_hash=signature)))

    async def connect(self) -> Any:
        """Return a channel that is connected, as an unreachable logger is otherwise just a silent one."""
        secure, host = self._address.scheme == "https", self._address.hostname or ""
        if self._channel is None:
            roots = await asyncio.to_thread(self._authorities) if secure else None
            target = f"{f'[{host}]' if ':' in host else host}:{self._address.port or (443 if secure else 80)}"
            options = [("grpc.max_reconnect_backoff_ms", 5000), ("grpc.use_local_subchannel_pool", 1)]
            self._channel = self._channel or (
                grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(roots), options)
                if secure
                else grpc.aio.insecure_channel(target, options)
            )
        channel, states = self._channel, grpc.ChannelConnectivity
        try:
            async with asyncio.timeout(self._settings.request_timeout):
                while (state := channel.get_state(True)) not in (states.READY, states.TRANSIENT_FAILURE):
                    await channel.wait_for_state_change(state)
        except TimeoutError:
            state = states.TRANSIENT_FAILURE
        if state != states.READY:
            hint = ", or its certificate is not trusted" if secure else ""
            raise Unavailable(f"Cannot reach grid-logger at {host}{hint}")
        return channel

    def _authorities(self) -> bytes | None:
        try:
            return Path(self._settings.ca_file).read_bytes() if self._settings.ca_file else None
        except OSError as error:
            raise InvalidSettings(f"Cannot read ca_file {self._settings.ca_file}: {error}") from None

    def _error(self, error: Any) -> GridError:
        code, message = error.code(), f"grid-logger answered {error.code().name}: {error.details()!s:.300}"
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return InvalidSettings(f"{message}; check `logger`")
        # Not AuthError, which would also pause every call to the chain.
        refused = code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
        return Rejected(message) if refused else Unavailable(message)

    async def aclose(self) -> None:
        for key in list(self._resting):
            self._forget(key)
        channel, self._channel = self._channel, None
        if channel is not None:
            await channel.close()
