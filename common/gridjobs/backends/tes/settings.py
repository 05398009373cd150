"""The settings of a TES connection."""

from __future__ import annotations

from typing import ClassVar, Self
from urllib.parse import parse_qs, unquote, urlsplit

from pydantic import Field, SecretStr, model_validator

from gridjobs.transport.http.client import HttpSettings


class TesSettings(HttpSettings):
    """A GA4GH TES server. It takes a bearer `token`, or a user and a `password`, or no sign-in."""

    backend_name: ClassVar[str] = "tes"
    title: ClassVar[str] = "TES"
    schemes: ClassVar[tuple[str, ...]] = ("tes+https", "tes+http")
    example_url: ClassVar[str] = "tes+https://funnel.example.org"
    implementation: ClassVar[str] = "gridjobs.backends.tes.backend:TesBackend"
    password_field: ClassVar[str | None] = "token"

    token: SecretStr | None = Field(None, description="A bearer token.")
    user: str | None = Field(None, description="The user for basic sign-in, unless the URL names one.")
    password: SecretStr | None = Field(None, description="That user's password.")
    owner: str = Field(
        "gridjobs", min_length=1, description="A tag for our tasks. Polls list by it, so a team's own keeps them short."
    )

    @model_validator(mode="after")
    def _check_sign_in(self) -> Self:
        if self.token and self.password:
            raise ValueError("give only one of token and password")
        if self.password and not self.login:
            raise ValueError("a password needs a user, as in tes+https://me@host")
        if self.login and not self.password:
            raise ValueError("a user needs a password; a token goes without a user")
        return self

    @property
    def login(self) -> str:
        return self.user or unquote(self.address.username or "")

    @classmethod
    def password_field_for(cls, url: str) -> str:
        address = urlsplit(url)
        return "password" if address.username or "user" in parse_qs(address.query) else "token"
