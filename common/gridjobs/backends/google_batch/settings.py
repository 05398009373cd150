"""The settings of a Google Batch connection."""

from __future__ import annotations

import re
from typing import ClassVar, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from gridjobs.backend import Settings
from gridjobs.model import SecondsField

_PLACE = re.compile(r"[a-z0-9][a-z0-9-]*/[a-z][a-z0-9-]*")
_ENDPOINT = re.compile(r"(?:[A-Za-z0-9.-]+|\[[0-9A-Fa-f:]+\])(?::\d{1,5})?")


class GoogleBatchSettings(Settings):
    """One region of one project. Without a key, Google's Application Default Credentials sign in."""

    backend_name: ClassVar[str] = "google_batch"
    title: ClassVar[str] = "Google Batch"
    schemes: ClassVar[tuple[str, ...]] = ("gcpbatch",)
    example_url: ClassVar[str] = "gcpbatch://my-project/us-central1"
    implementation: ClassVar[str] = "gridjobs.backends.google_batch.backend:GoogleBatchBackend"
    password_field: ClassVar[str | None] = "credentials"

    credentials: SecretStr | None = Field(None, description="The JSON text of a service account's key.")
    credentials_file: str | None = Field(None, description="The path of a service account's key.")
    impersonation_chain: str | None = Field(
        None, description="Service accounts to act as, with commas between them; the last one makes the calls."
    )
    owner: str | None = Field(None, description="A label for our jobs. With it, other owners' jobs are out of reach.")
    log_calls_per_minute: int = Field(
        30, ge=1, description="This process's share of the 60 Cloud Logging reads a minute that a project has."
    )
    log_delay: SecondsField = Field(10, description="Seconds that a line may take to reach Cloud Logging.")
    request_timeout: SecondsField = Field(60, description="Seconds to wait for one reply.")
    endpoint: str | None = Field(None, description="Another host:port for Batch, such as a private endpoint.")
    logging_endpoint: str | None = Field(None, description="Another host:port for Cloud Logging.")
    storage_endpoint: str | None = Field(None, description="Another host:port for Cloud Storage.")
    insecure: bool = Field(False, description="For a stand-in: call only `endpoint`, with no TLS and no credentials.")

    @field_validator("endpoint", "logging_endpoint", "storage_endpoint")
    @classmethod
    def _check_endpoint(cls, endpoint: str | None) -> str | None:
        if endpoint is not None and not _ENDPOINT.fullmatch(endpoint):
            raise ValueError("write it as host or host:port")
        return endpoint

    @field_validator("impersonation_chain", mode="before")
    @classmethod
    def _join_chain(cls, chain: object) -> object:
        return ",".join(map(str, chain)) if isinstance(chain, list | tuple) else chain

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not _PLACE.fullmatch(self.address.netloc + self.address.path.rstrip("/")):
            raise ValueError(f"the URL must name a project and a region, like {self.example_url}")
        if self.credentials and self.credentials_file:
            raise ValueError("give only one of credentials and credentials_file")
        if self.log_calls_per_minute > 60 and not self.insecure:
            raise ValueError("log_calls_per_minute is at most 60, which is all that a project has")
        if self.insecure and not self.endpoint:
            raise ValueError("insecure needs an endpoint")
        if self.insecure and (self.credentials or self.credentials_file or self.impersonation_chain):
            raise ValueError("insecure sends no credentials, so none can be given with it")
        return self

    @property
    def extra(self) -> str:
        return "google"

    @property
    def project(self) -> str:
        return self.address.netloc

    @property
    def region(self) -> str:
        return self.address.path.strip("/")
