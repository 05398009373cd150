"""The settings of a scheduler that is reached by its commands alone, on this host or over SSH."""

from __future__ import annotations

from typing import Literal, Self

from pydantic import Field, model_validator

from gridjobs.backend import Settings
from gridjobs.transport.hosts.settings import SshAddress, SshSettings


class CommandSettings(SshSettings, Settings):
    """A subclass has the schemes `NAME` and `NAME+ssh`, in that order."""

    bin_dir: str | None = Field(None, description="The folder of the commands, if they are not on the PATH.")
    accounting: bool = Field(True, description="False never reads the history, for sites where that is slow or barred.")
    container_runtime: Literal["apptainer", "singularity"] = Field("apptainer", description="What runs a job's image.")

    @model_validator(mode="after")
    def _check_route(self) -> Self:
        address, (here, by_ssh) = self.address, self.schemes
        if not self.is_ssh and (address.netloc or address.path.strip("/")):
            raise ValueError(f"{here}:// means this host; for another, write {by_ssh}://HOST")
        if not self.is_ssh and (given := self.ssh_given()):
            raise ValueError(f"{given[0]} is for SSH, which needs {by_ssh}://")
        if self.is_ssh and not address.hostname:
            raise ValueError(f"the URL names no host; write it like {self.example_url}")
        if address.path.strip("/"):
            raise ValueError("an SSH URL has no path; give the folder for jobs as scratch")
        if self.is_ssh:
            SshAddress.of_url(self.url)
        return self

    @property
    def is_ssh(self) -> bool:
        return self.address.scheme.endswith("+ssh")

    @property
    def extra(self) -> str | None:
        return "ssh" if self.is_ssh and not self.openssh else None

    @classmethod
    def password_field_for(cls, url: str) -> str | None:
        return "password" if url.strip().lower().partition("://")[0].endswith("+ssh") else None
