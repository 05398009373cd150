"""Opens a connection with asyncssh: jump hosts, host keys and signing in."""

from __future__ import annotations

import asyncio
import logging
import os
import re
import warnings
from typing import Any

from gridjobs.model.errors import AuthError, GridError, InvalidSettings, Unavailable
from gridjobs.transport.hosts.host_keys import untrusted
from gridjobs.transport.hosts.remote import CONNECT_TIMEOUT
from gridjobs.transport.hosts.settings import SshAddress, SshSettings, mended_key, parse_host_keys, parse_jumps

with warnings.catch_warnings():
    # It names ciphers that the cryptography package has deprecated.
    warnings.simplefilter("ignore")
    import asyncssh

__all__ = ["asyncssh", "dial"]

_MAX_HOPS = 8
_KNOWN_HOST = re.compile(r"\s*(@(cert-authority|revoked)\s+)?[^@\s]\S*\s+\S+\s+AAAA")

# At INFO it would put several lines into a task's log for each command.
if not logging.getLogger("asyncssh").level:
    logging.getLogger("asyncssh").setLevel(logging.WARNING)


class _Client(asyncssh.SSHClient):
    """Accepts a pinned host key, and remembers one that is not accepted."""

    def __init__(self, pinned: list[str], known: Any) -> None:
        self._pinned = pinned
        self._known = known
        self.expected_another = False
        self.stranger: str | None = None

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        self.stranger = f"{key.get_algorithm()} {key.get_fingerprint()}"
        self.expected_another = bool(self._pinned or self._known.match(host, addr, None if port == 22 else port)[0])
        return key.get_fingerprint() in self._pinned


def _config(settings: SshSettings) -> list[str]:
    path = os.path.expanduser(settings.ssh_config or "~/.ssh/config")
    return [path] if os.path.exists(path) else []


def _lookup(target: SshAddress, settings: SshSettings) -> Any:
    """Return what the user's SSH configuration says about a host."""
    return asyncssh.SSHClientConnectionOptions(
        config=_config(settings), client_keys=None, known_hosts=None, gss_host=None, **_address(target)
    ).config


def _address(target: SshAddress) -> dict[str, Any]:
    return {"host": target.host, "port": target.port or (), "username": target.user or ()}


def _route(target: SshAddress, settings: SshSettings) -> list[SshAddress]:
    """Return the jump hosts and then the target. As in OpenSSH, the first jump host may have its own."""
    route = [target]
    jumps = settings.jump or _lookup(target, settings).get("ProxyJump")
    while jumps and (hops := parse_jumps(jumps)):
        route = [*hops, *route]
        if len(route) > _MAX_HOPS:
            raise ValueError("the jump hosts lead in a circle")
        jumps = _lookup(route[0], settings).get("ProxyJump")
    return route


def _own_keys(settings: SshSettings) -> list[Any]:
    passphrase = settings.passphrase.get_secret_value() if settings.passphrase else None
    try:
        if settings.key:
            return [asyncssh.import_private_key(settings.key.get_secret_value(), passphrase)]
        if settings.key_file:
            path = os.path.expanduser(settings.key_file)
            with open(path, encoding="utf-8", errors="replace") as file:
                key = asyncssh.import_private_key(mended_key(file.read(2**16)), passphrase)
            return [(key, f"{path}-cert.pub")] if os.path.exists(f"{path}-cert.pub") else [key]
    except (asyncssh.KeyImportError, asyncssh.KeyEncryptionError) as error:
        what = "key" if settings.key else f"key_file {settings.key_file}"
        raise InvalidSettings(
            f"Invalid settings: {what} cannot be used: {error}. "
            "It must be a private key, with its passphrase if it has one"
        ) from None
    return []


def _trust(settings: SshSettings, config: Any, last: bool) -> Any:
    """Return the known hosts for one hop. Only our own setting switches the check off."""
    if not settings.verify_host_key:
        return None
    pinned = [f"* {key}" for key in parse_host_keys(settings.host_key) if " " in key] if settings.host_key else []
    paths = (
        [settings.known_hosts] if settings.known_hosts else config.get("UserKnownHostsFile") or ["~/.ssh/known_hosts"]
    )
    paths = [*paths, *(config.get("GlobalKnownHostsFile") or ["/etc/ssh/ssh_known_hosts"])]
    known = asyncssh.import_known_hosts("\n".join(pinned))
    for path in map(os.path.expanduser, [] if last and settings.host_key else paths):
        if os.path.exists(path):
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                # ssh passes over a damaged line, while asyncssh would give up on the file.
                known.load("".join(line for line in file if _KNOWN_HOST.match(line)))
    return known


def _plan(target: SshAddress, settings: SshSettings) -> list[tuple[SshAddress, dict[str, Any]]]:
    """Read all the files that are needed, and return asyncssh's options for each hop."""
    settings.check_files()
    keys, route, plan = _own_keys(settings), _route(target, settings), []
    for number, hop in enumerate(route, 1):
        config, last = _lookup(hop, settings), number == len(route)
        options: dict[str, Any] = {
            **_address(hop),
            "config": _config(settings),
            "known_hosts": _trust(settings, config, last),
            "passphrase": settings.passphrase.get_secret_value() if settings.passphrase else None,
            "ignore_encrypted": True,
            "agent_forwarding": False,
            "keepalive_interval": 0,
            "connect_timeout": 2 * CONNECT_TIMEOUT,
            "login_timeout": 2 * CONNECT_TIMEOUT,
        }
        if keys and last:
            # An agent's keys would come first, and could use up the attempts that the server allows.
            options |= {"client_keys": keys, "agent_path": None}
        elif keys or config.get("IdentityFile"):
            # As in ssh, a file that is named but absent is no error.
            files = map(os.path.expanduser, config.get("IdentityFile", []))
            options["client_keys"] = [*filter(os.path.exists, files), *keys]
        if settings.password:
            options["password"] = settings.password.get_secret_value()
            if last and not keys:
                options["preferred_auth"] = "password,keyboard-interactive,publickey"
        plan.append((hop, options))
    return plan


async def dial(target: SshAddress, settings: SshSettings) -> list[asyncssh.SSHClientConnection]:
    """Return the connection to each jump host, and last the one to the target."""
    try:
        plan = await asyncio.to_thread(_plan, target, settings)
    except (OSError, ValueError) as error:
        raise InvalidSettings(f"The SSH configuration for {target} cannot be used: {error}") from None
    chain: list[asyncssh.SSHClientConnection] = []
    try:
        for hop, options in plan:
            chain.append(await _connect(hop, options, chain[-1] if chain else None, settings))
    except BaseException:
        for connection in chain:
            connection.abort()
        raise
    return chain


async def _connect(
    hop: SshAddress, options: dict[str, Any], tunnel: asyncssh.SSHClientConnection | None, settings: SshSettings
) -> asyncssh.SSHClientConnection:
    client = _Client(parse_host_keys(settings.host_key) if settings.host_key else [], options["known_hosts"])
    try:
        return await asyncssh.connect(tunnel=tunnel, client_factory=lambda: client, **options)
    except (asyncssh.Error, OSError, ValueError) as error:
        raise _explain(hop, error, client) from None


def _explain(hop: SshAddress, error: Exception, client: _Client) -> GridError:
    if isinstance(error, asyncssh.HostKeyNotVerifiable) or "host key" in str(error):
        return untrusted(hop, client.stranger or str(error), has_changed=client.expected_another)
    if isinstance(error, asyncssh.PermissionDenied) or "authentication failures" in str(error):
        return AuthError(
            f"{hop} refused the sign-in. Check the user name and the key or password; where a site asks for a second "
            "factor, use openssh=true with a ControlMaster connection"
        )
    if isinstance(error, ValueError):
        return InvalidSettings(f"The SSH configuration for {hop} cannot be used: {error}")
    return Unavailable(f"Cannot reach {hop}: {str(error) or 'no answer'}")
