"""SSH through asyncssh: one connection for all callers, opened again whenever it is needed and gone."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import cast

from gridjobs.concurrency import spawn
from gridjobs.model.errors import Unavailable
from gridjobs.transport.hosts import notes
from gridjobs.transport.hosts.dial import asyncssh, dial
from gridjobs.transport.hosts.framing import Sink
from gridjobs.transport.hosts.process import exchange
from gridjobs.transport.hosts.remote import CONNECT_TIMEOUT, Attempt, Login, Sessions
from gridjobs.transport.hosts.settings import SshAddress, SshSettings
from gridjobs.transport.hosts.sftp import SftpHost

_REFUSALS_IN_A_ROW = 6
_SFTP_START_TIMEOUT = 20


class _NotStarted(Exception):
    """The server was never asked to run the command."""


class _Link:
    """One connection. Once retired it takes no new callers, and closes after the last that it has."""

    def __init__(self, chain: list[asyncssh.SSHClientConnection], limit: int) -> None:
        self.chain = chain
        self.connection = chain[-1]
        self.sessions = Sessions(limit)
        self.sftp: asyncio.Task[asyncssh.SFTPClient | None] | None = None
        self.retired = False
        self.users = 0

    def close(self) -> None:
        for connection in reversed(self.chain):
            connection.close()


class SshHost(SftpHost):
    def __init__(self, target: SshAddress, settings: SshSettings) -> None:
        super().__init__(target, settings)
        self._link: _Link | None = None
        self._dialling = Attempt(self._dial)
        # With one session allowed, SFTP would hold it for good.
        self._may_use_sftp = settings.max_sessions > 1
        self._sftp_stalled = False

    async def _dial(self) -> _Link:
        if self._link and not self._link.users:
            self._link.close()
        self._link = _Link(await dial(self._target, self._settings), max(self._settings.max_sessions - 1, 1))
        return self._link

    @contextlib.asynccontextmanager
    async def _linked(self) -> AsyncIterator[_Link]:
        link = self._link
        if link is None or link.retired or link.connection.is_closed():
            link = await self._dialling.join()
        link.users += 1
        try:
            yield link
        except TimeoutError:
            # It may be dead without our knowing, and the server holds the session for as long as the command hangs.
            link.retired = True
            raise
        finally:
            link.users -= 1
            if not link.users and (link.retired or link is not self._link):
                link.close()

    async def _send(
        self, line: str, source: bytes | Path, sink: Sink, timeout: float, bulk: bool
    ) -> tuple[int | None, bytes]:
        refusals = losses = 0
        while refusals < _REFUSALS_IN_A_ROW and losses < 2:
            async with self._linked() as link, link.sessions.one():
                try:
                    return await self._session(link, line, source, sink, timeout, bulk)
                except _NotStarted:
                    link.retired = True
                    losses += 1
                    continue
                except asyncssh.ChannelOpenError:
                    if link.sessions.shrink():
                        continue
                    if refusals >= 2 and link.sftp:
                        self._may_use_sftp, link.retired = False, True
            # sshd frees a session a moment after it has told us of its end.
            await asyncio.sleep(0.05 * 2**refusals)
            refusals += 1
        if self._link:
            self._link.retired = True
        raise Unavailable(f"{self.name} opens no session")

    async def _session(
        self, link: _Link, line: str, source: bytes | Path, sink: Sink, timeout: float, bulk: bool
    ) -> tuple[int | None, bytes]:
        made: list[asyncssh.SSHClientProcess[bytes]] = []

        def factory() -> asyncssh.SSHClientProcess[bytes]:
            # asyncssh calls this once the channel is open, and only then sends the command.
            made.append(asyncssh.SSHClientProcess())
            return made[0]

        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                # As bytes, which asyncssh takes too, a file's name need not be UTF-8.
                command = cast(str, os.fsencode(line))
                await link.connection.create_session(
                    factory, command, encoding=None, request_pty=False, x11_forwarding=False
                )
        except (asyncssh.Error, OSError) as error:
            if not made and isinstance(error, asyncssh.ChannelOpenError) and not link.connection.is_closed():
                raise
            if not made:
                raise _NotStarted from error
            if isinstance(error, TimeoutError):
                raise
            return None, str(error).encode()
        (process,) = made
        try:
            errors = await exchange(process.stdin, process.stdout, process.stderr, source, sink, timeout, bulk=bulk)
            await asyncio.wait_for(process.wait_closed(), timeout)
        except (asyncssh.Error, ConnectionError) as error:
            return None, str(error).encode()
        except BaseException:
            with contextlib.suppress(OSError):
                process.kill()
            raise
        finally:
            process.close()
        code = process.returncode
        return (128 - code if code is not None and code < 0 else code), errors

    async def saves_by_joining(self) -> bool:
        """SFTP would be one more session, for that folder alone."""
        return notes.is_short_lived() and not (self._link and self._link.sftp) and bool((await self._look()).home)

    async def _start_sftp(self, link: _Link, login: Login) -> asyncssh.SFTPClient | None:
        try:
            async with asyncio.timeout(_SFTP_START_TIMEOUT):
                client = await link.connection.start_sftp_client()
                # Some sites confine SFTP to another root than the one that jobs see.
                if login.home is None or await client.isdir(os.fsencode(login.home)):
                    self._sftp_stalled = False
                    return client
                client.exit()
        except (asyncssh.Error, OSError) as error:
            if isinstance(error, TimeoutError):
                # Once, this may be a dead connection. Twice in a row, it is the site.
                link.retired, self._may_use_sftp, self._sftp_stalled = True, not self._sftp_stalled, True
            if link.connection.is_closed():
                raise Unavailable(f"The connection to {self.name} broke: {error}") from None
        return None

    @contextlib.asynccontextmanager
    async def _sftp(self, action: str, path: str) -> AsyncIterator[asyncssh.SFTPClient | None]:
        login = await self._look()
        # sshd starts most SFTP servers through the user's shell, whose text then passes for the protocol.
        if login.noisy or not self._may_use_sftp:
            yield None
            return
        try:
            async with self._linked() as link:
                link.sftp = link.sftp or spawn(self._start_sftp(link, login), shared=True)
                client = await asyncio.shield(link.sftp)
                try:
                    yield client
                except (asyncssh.SFTPConnectionLost, asyncssh.SFTPNoConnection, asyncssh.SFTPBadMessage):
                    link.retired = True
                    raise ConnectionError("SFTP has ended") from None
        except asyncssh.SFTPError as error:
            # Version 3 of the protocol has one word for all else that can go wrong.
            vague = "it failed; look for a full disk, a quota or a name that is taken"
            raise self.refusal(action, path, vague if error.reason == "Failure" else error.reason) from None
        except (asyncssh.Error, OSError) as error:
            reason = str(error) or "no answer"
            raise Unavailable(f"Cannot {action} {path} on {self.name}: {reason}", maybe_done=True) from None

    async def aclose(self) -> None:
        await self._probing.stop()
        await self._dialling.stop()
        link, self._link = self._link, None
        if link:
            link.close()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*(hop.wait_closed() for hop in link.chain)), 5)
