"""A machine on which to run commands and use files: this one, or one behind SSH."""

from __future__ import annotations

from gridjobs.transport.hosts.base import Completed, Host
from gridjobs.transport.hosts.local import LocalHost
from gridjobs.transport.hosts.settings import SshAddress, SshSettings

__all__ = ["Completed", "Host", "LocalHost", "SshSettings", "ssh_host"]


def ssh_host(url: str, settings: SshSettings) -> Host:
    """Return the host that `SCHEME://user@host:port` names. This touches no network."""
    target = SshAddress.of_url(url)
    if settings.openssh:
        from gridjobs.transport.hosts.openssh import OpenSshHost

        return OpenSshHost(target, settings)
    from gridjobs.transport.hosts.ssh import SshHost

    return SshHost(target, settings)
