"""How to reach OpenI."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field, SecretStr, field_validator

from gridjobs.transport.http.client import HttpSettings


class OpenISettings(HttpSettings):
    """The URL is that of the site, without `/api/v1`."""

    backend_name: ClassVar[str] = "openi"
    title: ClassVar[str] = "OpenI (experimental)"
    schemes: ClassVar[tuple[str, ...]] = ("openi+https", "openi+http")
    example_url: ClassVar[str] = "openi+https://openi.pcl.ac.cn"
    implementation: ClassVar[str] = "gridjobs.backends.openi.backend:OpenIBackend"
    password_field: ClassVar[str | None] = "token"

    repository: str = Field(description="The repository on the platform that holds the code, as owner/name.")
    token: SecretStr = Field(description="An access token of the account.")

    @field_validator("repository")
    @classmethod
    def _check_repository(cls, repository: str) -> str:
        if len(parts := repository.split("/")) != 2 or not all(parts):
            raise ValueError("write it as owner/name")
        return repository
