"""How to reach an Octopus site."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field, SecretStr

from gridjobs.transport.http.client import HttpSettings


class OctopusSettings(HttpSettings):
    """The URL is that of the site, without the API's prefix."""

    backend_name: ClassVar[str] = "octopus"
    title: ClassVar[str] = "OpenI Octopus"
    schemes: ClassVar[tuple[str, ...]] = ("octopus+https", "octopus+http")
    example_url: ClassVar[str] = "octopus+https://octopus.example.org"
    implementation: ClassVar[str] = "gridjobs.backends.octopus.backend:OctopusBackend"
    password_field: ClassVar[str | None] = "password"

    user: str = Field(min_length=1, description="The e-mail address of the account.")
    password: SecretStr = Field(description="The account's password.")
    workspace: str | None = Field(None, description="The id of a workspace other than the default one.")
    api_prefix: str = Field("/openaiserver/v1", pattern="^/", description="Where the site serves its API.")
