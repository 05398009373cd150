"""How to reach ModelArts."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field, SecretStr

from gridjobs.transport.http.client import HttpSettings


class ModelArtsSettings(HttpSettings):
    """The URL is that of the region's ModelArts endpoint."""

    backend_name: ClassVar[str] = "modelarts"
    title: ClassVar[str] = "Huawei ModelArts"
    schemes: ClassVar[tuple[str, ...]] = ("modelarts+https", "modelarts+http")
    example_url: ClassVar[str] = "modelarts+https://modelarts.cn-north-4.myhuaweicloud.com"
    implementation: ClassVar[str] = "gridjobs.backends.modelarts.backend:ModelArtsBackend"
    password_field: ClassVar[str | None] = "secret_key"

    project_id: str = Field(min_length=1, description="The id of the project in that region.")
    access_key: str = Field(min_length=1, description="The access key's id (AK).")
    secret_key: SecretStr = Field(description="The secret access key (SK).")
    security_token: SecretStr | None = Field(None, description="The token that goes with temporary keys.")
    workspace: str | None = Field(None, description="The id of a workspace other than the default one.")
