"""SSH through the system's `ssh`, which can share the user's own ControlMaster connection."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import shutil
import signal
import tempfile
import time
import weakref
from pathlib import Path

from gridjobs.model.errors import AuthError, GridError, InvalidSettings, Unavailable, UnusableKey
from gridjobs.transport.hosts.framing import Sink
from gridjobs.transport.hosts.host_keys import untrusted
from gridjobs.transport.hosts.process import run_process
from gridjobs.transport.hosts.remote import CONNECT_TIMEOUT, Attempt, RemoteHost, Sessions
from gridjobs.transport.hosts.settings import SshAddress, SshSettings, parse_host_keys, parse_jumps

_ALWAYS = (
    "BatchMode yes",
    f"ConnectTimeout {CONNECT_TIMEOUT}",
    "LogLevel ERROR",
    "RequestTTY no",
    "RemoteCommand none",
    "PermitLocalCommand no",
    "ForwardAgent no",
    "ForwardX11 no",
    "UpdateHostKeys no",
    "ServerAliveInterval 0",
    "ControlMaster no",
    "ControlPersist no",
)
# Ends the connection when its standard input closes, which it does however this process ends.
_TIED_TO_US = 'exec 3<&0; (read -r line <&3; kill 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
_NOT_STARTED = re.compile(rb"kex_exchange_identification|Connection closed by UNKNOWN|banner exchange")
_REFUSALS_IN_A_ROW = 6
_CHECK_TIMEOUT = 20


def _quoted(path: str | Path) -> str:
    if re.search(r'["\\\n%]|\$\{', text := os.path.abspath(os.path.expanduser(path))):
        raise InvalidSettings(f"Invalid settings: ssh cannot be given the path {text!r}")
    return f'"{text}"'


def _remove_own(folder: Path, owner: int) -> None:
    # A forked child runs its parent's finalizers too.
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


class OpenSshHost(RemoteHost):
    """Every command goes through a master connection: the user's where one answers, or else one of our own."""

    # Only a frame tells ssh's own exit code 255 from a command's, and sbatch uses that code.
    frames_everything = True
    look_seconds = 0.5

    def __init__(self, target: SshAddress, settings: SshSettings) -> None:
        super().__init__(target, settings)
        self._sessions = Sessions(settings.max_sessions)
        self._folder: Path | None = None
        self._options: list[str] = []
        self._socket: str | None = None
        self._master: asyncio.subprocess.Process | None = None
        self._opening = Attempt(self._open)
        self._answered = 0.0
        # The sockets on which a command has hung. Each must answer before it gets another.
        self._doubted: set[str] = set()

    def _prepare(self) -> None:
        """Write our options as a file, as that is all that ssh hands on to the ssh of a jump host."""
        settings = self._settings
        if not shutil.which("ssh"):
            raise InvalidSettings("openssh=true needs the ssh command, which is not on this machine's PATH")
        settings.check_files()
        # A socket's path holds about 100 bytes, which the usual folder on macOS nearly uses up.
        folder = Path(tempfile.mkdtemp(prefix="gridjobs-", dir="/tmp" if len(tempfile.gettempdir()) > 40 else None))
        weakref.finalize(self, _remove_own, folder, os.getpid())
        lines = [*_ALWAYS, f"StrictHostKeyChecking {'yes' if settings.verify_host_key else 'no'}"]
        options = ["-F", str(folder / "config"), "-o", "ClearAllForwardings yes"]
        known = [_quoted(settings.known_hosts)] if settings.known_hosts else []
        if settings.host_key:
            (folder / "pinned").write_text("".join(f"* {key}\n" for key in parse_host_keys(settings.host_key)))
            known = [_quoted(folder / "pinned"), *(known or ["~/.ssh/known_hosts"])]
            options += ["-o", f"UserKnownHostsFile {known[0]}", "-o", "GlobalKnownHostsFile /dev/null"]
        if known or not settings.verify_host_key:
            lines.append(f"UserKnownHostsFile {' '.join(known) or '/dev/null'}")
        if settings.key_file:
            lines.append(f"IdentityFile {_quoted(settings.key_file)}")
            options += ["-o", "IdentitiesOnly yes"]
        configs = [settings.ssh_config] if settings.ssh_config else ["~/.ssh/config", "/etc/ssh/ssh_config"]
        lines += [f"Include {_quoted(config)}" for config in configs]
        (folder / "config").write_text("\n".join(lines) + "\n")
        if settings.jump:
            options += ["-J", ",".join(map(str, parse_jumps(settings.jump))) or "none"]
        options += ["-l", self._target.user] if self._target.user else []
        options += ["-p", str(self._target.port)] if self._target.port else []
        self._folder, self._options = folder, options

    def _ssh(self, *more: str) -> list[str]:
        return ["ssh", *more, *self._options, "--", self._target.host]

    def _through(self, socket: str, line: str) -> list[str]:
        # Without a working master ssh would sign in anew, and a site may ban for that.
        argv = ["ssh", "-S", socket, "-o", "ProxyCommand false", "-o", "ClearAllForwardings yes"]
        return [*argv, "-F", self._options[1], "--", self._target.host, line]

    async def _ask(self, *options: str) -> tuple[int, str]:
        output = bytearray()
        code, errors = await run_process(self._ssh(*options), b"", output.extend, CONNECT_TIMEOUT)
        return code, (errors if code else output).decode(errors="replace")

    async def _connection(self) -> str:
        """Return the socket of a master connection."""
        if (socket := self._open_socket) and socket not in self._doubted:
            return socket
        return await self._opening.join()

    @property
    def _open_socket(self) -> str | None:
        return self._socket if self._master is None or self._master.returncode is None else None

    async def _answers(self, socket: str) -> bool:
        """Say whether the far end is still there, which `ssh -O check` cannot tell. A refusal is an answer too."""
        if socket in self._doubted:
            try:
                await run_process(self._through(socket, "true"), b"", lambda _: None, _CHECK_TIMEOUT)
            except TimeoutError:
                return False
            self._doubted.discard(socket)
        return True

    async def _is_usable(self, theirs: str) -> bool:
        try:
            return await self._answers(theirs) and not (await self._ask("-O", "check"))[0]
        except TimeoutError:
            self._doubted.add(theirs)
            return False

    async def _open(self) -> str:
        if self._master and (own := self._open_socket) and await self._answers(own) and self._open_socket:
            return own
        await self._stop_master()
        if self._folder is None:
            await asyncio.to_thread(self._prepare)
        try:
            code, config = await self._ask("-G")
            if code:
                raise InvalidSettings(f"ssh cannot read its configuration: {config.strip()[-300:]}")
            theirs = re.search(r"^controlpath (?!none$)(.+)$", config, re.MULTILINE)
            if theirs and await self._is_usable(theirs[1]):
                self._socket = theirs[1]
            else:
                async with asyncio.timeout(3 * CONNECT_TIMEOUT):
                    self._socket = await self._start_master()
        except BaseException as error:
            await self._stop_master()
            if isinstance(error, TimeoutError):
                raise Unavailable(f"Cannot reach {self.name}: ssh gave no answer") from None
            raise
        return self._socket

    async def _start_master(self) -> str:
        assert self._folder
        socket, log = self._folder / f"m{time.monotonic_ns() % 10**9}", self._folder / "log"
        with log.open("wb") as errors:
            self._master = master = await asyncio.create_subprocess_exec(
                *("/bin/sh", "-c", _TIED_TO_US, "sh", *self._ssh("-M", "-N", "-S", str(socket))),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.DEVNULL,
                stderr=errors,
                env={**os.environ, "SSH_ASKPASS_REQUIRE": "never"},
                start_new_session=True,
            )
        while not socket.exists():
            if master.returncode is not None:
                raise self._explain(log.read_text(errors="replace"))
            await asyncio.sleep(0.02)
        return str(socket)

    def _explain(self, log: str) -> GridError:
        said = " ".join(line for line in log.splitlines() if not line.startswith("@"))[-400:].strip()
        if "Host key verification failed" in log:
            return untrusted(self.name, f"ssh said: {said}", has_changed="IDENTIFICATION HAS CHANGED" in log)
        if re.search(r"Permission denied \(|Too many authentication failures", log):
            if unusable := re.search(r'^Load key "(.*)": (.*?)\r?$', log, re.MULTILINE):
                return UnusableKey(
                    f"{self.name} refused the sign-in, and ssh could not use the key file {unusable[1]}: "
                    f"{unusable[2]}. It must be a private key that only its owner can read (chmod 600)"
                )
            host = self._target.host
            dead = f" The one that is open gives no answer; end it with: ssh -O exit {host}." if self._doubted else ""
            return AuthError(
                f"{self.name} refused the sign-in. A key with a passphrase must be in an agent (ssh-add). "
                "Where a site asks for a second factor, open a ControlMaster "
                f"connection first, with: ssh -fN {host}.{dead} ssh said: {said}"
            )
        return Unavailable(f"Cannot reach {self.name}: {said or 'the connection was closed'}")

    async def _stop_master(self) -> None:
        if self._master and self._socket:
            self._doubted.discard(self._socket)
        master, self._master, self._socket = self._master, None, None
        if master and master.stdin:
            if master.returncode is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(master.pid, signal.SIGKILL)
            master.stdin.close()
            await master.wait()

    async def _send(
        self, line: str, source: bytes | Path, sink: Sink, timeout: float, bulk: bool
    ) -> tuple[int | None, bytes]:
        refusals = 0
        while refusals < _REFUSALS_IN_A_ROW:
            async with self._sessions.one():
                socket, began = await self._connection(), time.monotonic()
                try:
                    code, errors = await run_process(self._through(socket, line), source, sink, timeout, bulk=bulk)
                except TimeoutError:
                    if self._socket == socket:
                        self._doubted.add(socket)
                        if self._master and self._answered < began:
                            await self._stop_master()
                    raise
                if code == 255 and b"Session open refused" in errors:
                    if self._sessions.shrink():
                        continue
                elif code == 255 and _NOT_STARTED.search(errors) and not re.search(rb"mux_client|gridjobs-", errors):
                    if self._socket == socket:
                        self._socket = None
                else:
                    self._answered = time.monotonic()
                    return None if code == 255 else code, errors
            await asyncio.sleep(0.05 * 2**refusals)
            refusals += 1
        raise Unavailable(f"{self.name} opens no further session on this connection")

    def _was_turned_down(self, errors: bytes) -> bool:
        return bool(errors.strip()) and not re.search(
            rb"mux_client|client_loop|[Cc]onnection|Broken pipe|gridjobs-", errors
        )

    async def aclose(self) -> None:
        await self._probing.stop()
        await self._opening.stop()
        await self._stop_master()
        if folder := self._folder:
            self._folder = None
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
