"""What every backend's settings have in common."""

from __future__ import annotations

import json
import re
from typing import Annotated, Any, ClassVar, Self, get_args
from urllib.parse import SplitResult, urlsplit

from pydantic import BeforeValidator, Field, SecretStr, field_validator, model_validator

from gridjobs.model import Checked, JobSpec, SecondsField, as_word, digest
from gridjobs.model.errors import GridError, InvalidSettings, InvalidSpec

# A mapping, which URLs and forms can only give as JSON text.
JsonObject = Annotated[dict[str, Any], BeforeValidator(lambda v: json.loads(v) if isinstance(v, str) else v)]
PLATFORM = re.compile(r"3\.\d+-\w+-(glibc2\.\d+|musl|macos)", re.ASCII)


class Settings(Checked):
    """One connection. URL options, Airflow's form and Prefect's block all come from a subclass of this.

    A subclass's module must import no SDK. Its `SecretStr` fields are refused in URLs and masked by the engines.
    """

    error_type: ClassVar[type[GridError]] = InvalidSettings
    error_title: ClassVar[str] = "Invalid settings"

    backend_name: ClassVar[str]
    """The name in handles and in a spec's `options`."""
    title: ClassVar[str]
    schemes: ClassVar[tuple[str, ...]]
    example_url: ClassVar[str]
    implementation: ClassVar[str]
    """`module:Class` of the backend, imported on first use."""
    password_field: ClassVar[str | None] = None
    """The secret that an engine's one password box stands for; see also `password_field_for`."""
    command_fields: ClassVar[tuple[str, ...]] = ()
    """Settings that run a program on this host: refused in URLs, and in engines without the administrator's opt-in."""

    url: str = Field(description="Where the cluster is.")
    scratch: str | None = Field(None, description="A folder on the cluster, under which each task gets a new one.")
    workdir: str | None = Field(
        None, description="One folder that all tasks share. Prefer scratch, which wins over it."
    )
    store: str | None = Field(
        None, description="Holds code, environments and past runs. The default is .gridjobs/store-USER under scratch."
    )
    platform: str | None = Field(
        None, description="The nodes' Python, such as 3.13-x86_64-glibc2.28. The default is to ask one, by a job."
    )
    install_on_nodes: bool = Field(False, description="Take requirements from an index that the nodes reach.")
    defaults: JsonObject = Field({}, description="Spec fields for this site, under each job's own.")
    poll_interval: SecondsField | None = Field(None, description="Seconds between status calls.")
    retry_for: SecondsField = Field(120, description="Seconds for which a single call is retried. Waits never give up.")
    lost_after: SecondsField = Field(60, description="Seconds for which a job may be unknown before it counts as lost.")
    job_url: str | None = Field(None, description="The site's page for a job, with {id} for the job's id.")
    weight: float = Field(1, ge=0, allow_inf_nan=False, description="This cluster's share under `weighted` placement.")
    price_per_cpu_hour: float | None = Field(None, ge=0, description="For `cheapest` placement.")
    price_per_gpu_hour: float | None = Field(None, ge=0, description="For `cheapest` placement.")

    @field_validator("defaults")
    @classmethod
    def _check_defaults(cls, defaults: dict[str, Any]) -> dict[str, Any]:
        if "secrets" in defaults:
            raise ValueError("cannot hold secrets, as settings are shown in the clear; give them with each job")
        try:
            return JobSpec(**defaults).to_dict()
        except InvalidSpec as error:
            raise ValueError(str(error)) from None

    @field_validator("scratch", "store")
    @classmethod
    def _check_scratch(cls, scratch: str | None) -> str | None:
        return as_word(scratch) if scratch else None

    @field_validator("platform")
    @classmethod
    def _check_platform(cls, platform: str | None) -> str | None:
        if platform and not PLATFORM.fullmatch(platform):
            raise ValueError("write it like 3.13-x86_64-glibc2.28, 3.12-aarch64-musl or 3.12-aarch64-macos")
        return platform or None

    @model_validator(mode="after")
    def _check_common(self) -> Self:
        if self.address.scheme not in self.schemes:
            raise ValueError(f"the URL must start with {' or '.join(f'{scheme}://' for scheme in self.schemes)}")
        self.address.port  # noqa: B018 (raises for a port that is not a number)
        if self.poll_interval == 0:
            raise ValueError("poll_interval must be above zero")
        return self

    @property
    def address(self) -> SplitResult:
        return urlsplit(self.url)

    @property
    def extra(self) -> str | None:
        """The extra of the gridjobs distribution that this connection needs."""
        return None

    def own_folders(self) -> list[str]:
        """Return the folders that jobs fill, which a snapshot leaves out if they are on this machine."""
        return [folder for folder in (self.scratch, self.store) if folder]

    def queue_mark(self) -> str:
        """Return a mark that differs between connections which may see different jobs. It is stored on the cluster."""
        return digest(f"{self.backend_name} {self.address.hostname or ''} {self.address.path.strip('/')}", 8)

    def is_for(self, backend_name: str) -> bool:
        return backend_name == self.backend_name

    @classmethod
    def password_field_for(cls, url: str) -> str | None:
        """Override this where the secret depends on the URL, as between SSH and REST."""
        return cls.password_field

    @classmethod
    def secret_fields(cls) -> tuple[str, ...]:
        fields = cls.model_fields.items()
        return tuple(name for name, field in fields if SecretStr in (field.annotation, *get_args(field.annotation)))

    def identity(self) -> str:
        """Return a digest that is equal for connections that may share one client and one poll."""
        values = {name: value.get_secret_value() if isinstance(value, SecretStr) else value for name, value in self}
        return digest(json.dumps(values, sort_keys=True, default=repr), 32)
