"""The settings of a Slurm connection."""

from __future__ import annotations

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, SecretStr, model_validator

from gridjobs.transport.hosts.settings import SshAddress, SshSettings
from gridjobs.transport.http.client import TlsSettings

API_VERSIONS = range(45, 37, -1)
_TOKEN_SOURCES = ("token", "token_file", "token_command")
_REST_ONLY = (*_TOKEN_SOURCES, "files", "api_version", "verify_tls", "ca_file")


def _api_number(value: object) -> object:
    return re.sub(r"^v?0\.0\.", "", value) if isinstance(value, str) else value


class SlurmSettings(SshSettings, TlsSettings):
    """How to reach one Slurm cluster."""

    backend_name: ClassVar[str] = "slurm"
    title: ClassVar[str] = "Slurm"
    schemes: ClassVar[tuple[str, ...]] = ("slurm", "slurm+ssh", "slurm+https", "slurm+http")
    example_url: ClassVar[str] = "slurm+ssh://me@login.example.org"
    implementation: ClassVar[str] = "gridjobs.backends.slurm.backend:SlurmBackend"
    password_field: ClassVar[str | None] = "token"
    command_fields: ClassVar[tuple[str, ...]] = ("token_command",)

    token: SecretStr | None = Field(None, description="REST: a JWT. The default is the variable SLURM_JWT.")
    token_file: str | None = Field(None, description="REST: a file that holds the JWT; read again as it expires.")
    token_command: str | None = Field(None, description="REST: a shell line that prints a JWT; run as it expires.")
    files: str | None = Field(None, description="REST: where jobs' files can be seen: 'local' or an ssh:// URL.")
    api_version: Annotated[int | None, BeforeValidator(_api_number)] = Field(
        None, ge=API_VERSIONS[-1], le=API_VERSIONS[0], description="REST: the N of v0.0.N. The default is the newest."
    )
    bin_dir: str | None = Field(None, description="The folder of Slurm's commands, if they are not on the PATH.")
    accounting: bool = Field(True, description="False never asks the accounting database, for sites that forbid it.")
    site_defaults: bool = Field(True, description="False passes over variables such as SBATCH_ACCOUNT.")
    max_array_size: int | None = Field(None, ge=1, description="The site's MaxArraySize. The default is to find out.")
    container_runtime: Literal["apptainer", "singularity", "pyxis"] = Field(
        "apptainer", description="What runs a job's image."
    )

    @model_validator(mode="after")
    def _check_transport(self) -> Self:
        address = self.address
        if address.scheme == "slurm" and (address.netloc or address.path.strip("/")):
            raise ValueError("slurm:// means this host; for another, write slurm+ssh://HOST or slurm+https://HOST")
        if address.scheme != "slurm" and not address.hostname:
            raise ValueError(f"the URL names no host; write it like {address.scheme}://me@cluster.example.org")
        if address.scheme == "slurm+ssh" and address.path.strip("/"):
            raise ValueError("an SSH URL has no path; give the folder for jobs as scratch")
        if self.files not in (None, "local") and not str(self.files).startswith("ssh://"):
            raise ValueError("files must be 'local' or a URL such as ssh://me@login.example.org")
        if sum(getattr(self, name) is not None for name in _TOKEN_SOURCES) > 1:
            raise ValueError("give only one of token, token_file and token_command")
        fields = type(self).model_fields
        for name in ("bin_dir", "site_defaults") if self.is_rest else _REST_ONLY:
            if getattr(self, name) != fields[name].default:
                raise ValueError(f"{name} does not apply to {address.scheme}://")
        if self.ssh_url:
            SshAddress.of_url(self.ssh_url)
        elif given := self.ssh_given():
            raise ValueError(f"{given[0]} is for SSH, which needs slurm+ssh:// or files=ssh://...")
        return self

    @property
    def is_rest(self) -> bool:
        return self.address.scheme.startswith("slurm+http")

    @property
    def ssh_url(self) -> str | None:
        if self.address.scheme == "slurm+ssh":
            return self.url
        return self.files if self.files != "local" else None

    @property
    def extra(self) -> str | None:
        return "ssh" if self.ssh_url and not self.openssh else None

    @classmethod
    def password_field_for(cls, url: str) -> str | None:
        scheme = url.strip().lower().partition("://")[0]
        return {"slurm": None, "slurm+ssh": "password"}.get(scheme, "token")
