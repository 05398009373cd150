"""How to reach a Ray cluster."""

from __future__ import annotations

from typing import ClassVar, Self

from pydantic import Field, SecretStr, model_validator

from gridjobs.transport.http.client import HttpSettings


class RaySettings(HttpSettings):
    """The URL is that of the head's dashboard."""

    backend_name: ClassVar[str] = "ray"
    title: ClassVar[str] = "Ray"
    schemes: ClassVar[tuple[str, ...]] = ("ray+https", "ray+http")
    example_url: ClassVar[str] = "ray+http://head.example.org:8265"
    implementation: ClassVar[str] = "gridjobs.backends.ray.backend:RayBackend"
    password_field: ClassVar[str | None] = "token"

    token: SecretStr | None = Field(None, description="The cluster's token. Leave it out where authentication is off.")
    token_file: str | None = Field(None, description="A file that holds the token, such as ~/.ray/auth_token.")
    autoscaling: bool = Field(False, description="The cluster adds nodes on demand, so send jobs that fit none yet.")

    @model_validator(mode="after")
    def _check_token(self) -> Self:
        if self.token and self.token_file:
            raise ValueError("give only one of token and token_file")
        return self
