"""How to reach a host over SSH. Nothing here imports an SSH library."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import ClassVar, Self
from urllib.parse import unquote, urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator

from gridjobs.model import Checked
from gridjobs.model.errors import GridError, InvalidSettings

# Both go into ssh's arguments and, as %h and %r, into the shell line of a ProxyCommand.
_HOST = re.compile(r"[\w:][\w.:%-]*", re.ASCII)
_USER = re.compile(r"\w[\w.@+-]*")
_PEM = re.compile(r"(-----BEGIN [A-Z0-9 ]+-----)([A-Za-z0-9+/=\s]+)(-----END [A-Z0-9 ]+-----)")
_FINGERPRINT = re.compile(r"SHA256:[A-Za-z0-9+/]{43}")
_PUBLIC_KEY = re.compile(r"(?:^|\s)((?:ssh|ecdsa|sk)-[\w@.-]+)\s+(AAAA[A-Za-z0-9+/]+=*)(?:\s|$)")


@dataclass(frozen=True)
class SshAddress:
    """A host, which may be an alias of the user's SSH configuration. What is None is left to that."""

    host: str
    user: str | None = None
    port: int | None = None

    @classmethod
    def of_url(cls, url: str) -> SshAddress:
        try:
            return cls.parse(urlsplit(url).netloc)
        except ValueError as error:
            raise InvalidSettings(f"Invalid settings: the SSH address {error}") from None

    @classmethod
    def parse(cls, text: str) -> SshAddress:
        """Read `user@host:port`. The host keeps its case, which matters to an alias."""
        user, _, place = text.strip().removeprefix("ssh://").rpartition("@")
        found = re.fullmatch(r"(?:\[(.+)\]|([^:]+))(?::(\d{1,5}))?", place, re.ASCII)
        user = unquote(user)
        if not found or not _HOST.fullmatch(found[1] or found[2]) or (user and not _USER.fullmatch(user)):
            raise ValueError("must have the form user@host or user@host:port, with no password")
        if found[3] and not 0 < int(found[3]) < 2**16:
            raise ValueError("has a port outside 1 to 65535")
        return cls(found[1] or found[2], user or None, int(found[3]) if found[3] else None)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return (f"{self.user}@" if self.user else "") + host + (f":{self.port}" if self.port else "")


def parse_jumps(text: str) -> list[SshAddress]:
    return [] if text.lower() == "none" else [SshAddress.parse(hop) for hop in text.split(",")]


def mended_key(text: str) -> str:
    """Mend what forms and variables do to a key: line ends that are lost, written as \\n, or CRLF."""
    text = text.removeprefix("\ufeff").replace("\\n", "\n").replace("\r", "")
    found = _PEM.search(text)
    return "\n".join([found[1], *found[2].split(), found[3], ""]) if found else text


def parse_host_keys(text: str) -> list[str]:
    """Return each line's `SHA256:` fingerprint or `TYPE KEY`, also from a .pub file, known_hosts or ssh-keyscan."""
    keys = []
    for line in text.removeprefix("\ufeff").splitlines():
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        if line.lstrip().startswith("@"):
            raise ValueError("cannot hold @cert-authority or @revoked lines; put them in a known_hosts file")
        if found := _PUBLIC_KEY.search(line):
            keys.append(f"{found[1]} {found[2]}")
        elif found := _FINGERPRINT.search(line):
            keys.append(found[0])
        else:
            raise ValueError("expected a public key such as 'ssh-ed25519 AAAA...' or a fingerprint 'SHA256:...'")
    if not keys:
        raise ValueError("is empty")
    return keys


class SshSettings(Checked):
    """A mixin for the settings of a backend that can use SSH."""

    error_type: ClassVar[type[GridError]] = InvalidSettings
    error_title: ClassVar[str] = "Invalid settings"

    key_file: str | None = Field(None, description="SSH: the path of a private key. The default is what ssh would use.")
    key: SecretStr | None = Field(None, description="SSH: the text of a private key.")
    passphrase: SecretStr | None = Field(None, description="SSH: the passphrase of the private key.")
    password: SecretStr | None = Field(None, description="SSH: the account's password.")
    host_key: str | None = Field(None, description="SSH: the host's public key or SHA256 fingerprint, one on a line.")
    known_hosts: str | None = Field(None, description="SSH: the path of a file to use in place of ~/.ssh/known_hosts.")
    verify_host_key: bool = Field(True, description="SSH: false accepts any host, and so any impostor.")
    jump: str | None = Field(None, description="SSH: jump hosts, each as user@host:port, with commas between.")
    ssh_config: str | None = Field(None, description="SSH: the path of a file to use in place of ~/.ssh/config.")
    openssh: bool = Field(False, description="SSH: use the system's ssh, and with it an open ControlMaster connection.")
    max_sessions: int = Field(8, ge=1, le=1000, description="SSH: the most commands that run at one time.")

    @field_validator("jump")
    @classmethod
    def _check_jump(cls, jump: str | None) -> str | None:
        if jump is not None:
            parse_jumps(jump)
        return jump

    @field_validator("host_key")
    @classmethod
    def _check_host_key(cls, text: str | None) -> str | None:
        if text is not None:
            parse_host_keys(text)
        return text

    @field_validator("key")
    @classmethod
    def _mend_key(cls, key: SecretStr | None) -> SecretStr | None:
        return key and SecretStr(mended_key(key.get_secret_value()))

    @field_validator("key_file")
    @classmethod
    def _check_key_file(cls, path: str | None) -> str | None:
        if path and "PRIVATE KEY" in path:
            raise ValueError("is a path; give a key's text as the setting 'key'")
        return path

    @model_validator(mode="after")
    def _check_ssh(self) -> Self:
        if self.key and self.key_file:
            raise ValueError("give only one of key and key_file")
        if not self.verify_host_key and (self.host_key or self.known_hosts):
            raise ValueError("verify_host_key=false leaves host_key and known_hosts unused; give one or the other")
        if self.openssh:
            for name in ("key", "passphrase", "password"):
                if getattr(self, name):
                    raise ValueError(f"openssh=true cannot use {name}; use key_file, an agent or a ControlMaster")
            if self.host_key and any(key.startswith("SHA256:") for key in parse_host_keys(self.host_key)):
                raise ValueError("openssh=true needs the whole public key as host_key, not its fingerprint")
        return self

    def check_files(self) -> None:
        """Refuse a named file that is absent, which ssh would pass over. Settings may be built on another machine."""
        for name in ("key_file", "known_hosts", "ssh_config"):
            if (path := getattr(self, name)) and not os.access(os.path.expanduser(path), os.R_OK):
                raise InvalidSettings(f"Invalid settings: {name}: {path} does not exist, or cannot be read")

    def ssh_given(self) -> list[str]:
        """Return the names of the SSH settings that are not at their default."""
        return [name for name, field in SshSettings.model_fields.items() if getattr(self, name) != field.default]
