"""How to reach SCNet."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field, SecretStr

from gridjobs.model import SecondsField
from gridjobs.transport.http.client import HttpSettings


class SCNetSettings(HttpSettings):
    """The URL is that of the sign-in service, which names each region's own address."""

    backend_name: ClassVar[str] = "scnet"
    title: ClassVar[str] = "Sugon SCNet (experimental)"
    schemes: ClassVar[tuple[str, ...]] = ("scnet+https", "scnet+http")
    example_url: ClassVar[str] = "scnet+https://api.scnet.cn"
    implementation: ClassVar[str] = "gridjobs.backends.scnet.backend:SCNetBackend"
    password_field: ClassVar[str | None] = "secret_key"

    user: str = Field(min_length=1, description="The account's user name.")
    access_key: str = Field(min_length=1, description="The access key (AK).")
    secret_key: SecretStr = Field(description="The secret key (SK).")
    region: str | None = Field(None, description="The id or name of the region, where the account has several.")
    scheduler: str | None = Field(None, description="The id or name of the scheduler, where the region has several.")
    # An ended job leaves the live list after five minutes, and the history may not have it yet.
    lost_after: SecondsField = Field(600, description="Seconds for which a job may be unknown before it is lost.")
