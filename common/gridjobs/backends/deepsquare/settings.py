"""A connection to a DeepSquare metascheduler. No endpoint or address has a default."""

from __future__ import annotations

import re
from typing import ClassVar
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator

from gridjobs.backends.deepsquare.credits import Credits
from gridjobs.model import SecondsField
from gridjobs.transport.http.client import HttpSettings

_CURVE_ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141


def check_address(text: str) -> str:
    """Return an address on the chain, in lower case."""
    if not re.fullmatch(r"0x[0-9a-f]{40}", address := text.strip().lower()):
        # Not echoed: it may be a private key in the wrong box.
        raise ValueError("is not an address: 0x and 40 hex digits")
    return address


class DeepSquareSettings(HttpSettings):
    """The URL is the chain's JSON-RPC endpoint."""

    backend_name: ClassVar[str] = "deepsquare"
    title: ClassVar[str] = "DeepSquare"
    schemes: ClassVar[tuple[str, ...]] = ("deepsquare+https", "deepsquare+http")
    example_url: ClassVar[str] = "deepsquare+https://rpc.example.org/rpc"
    implementation: ClassVar[str] = "gridjobs.backends.deepsquare.backend:DeepSquareBackend"
    password_field: ClassVar[str | None] = "private_key"

    contract: str = Field(description="The address of the MetaScheduler contract.")
    sbatch_url: str = Field(description="The sbatch service, such as https://sbatch.example.org/graphql.")
    private_key: SecretStr = Field(description="The key of the account that pays, as 64 hex digits.")
    logger: str | None = Field(None, description="grid-logger, such as https://logs.example.org; needed for output.")
    max_credits: Credits | None = Field(None, description="The most credits that one job may lock, with its top-ups.")
    chain_id: int | None = Field(None, ge=1, description="Sign nothing unless the node is on this chain.")
    mining_timeout: SecondsField = Field(60, description="Seconds to wait for a block before asking again.")

    @property
    def extra(self) -> str:
        return "deepsquare"

    @field_validator("contract")
    @classmethod
    def _check_contract(cls, contract: str) -> str:
        return check_address(contract)

    @field_validator("mining_timeout")
    @classmethod
    def _check_timeout(cls, seconds: float) -> float:
        if not seconds:
            raise ValueError("must be above zero")
        return seconds

    @field_validator("private_key")
    @classmethod
    def _check_key(cls, key: SecretStr) -> SecretStr:
        digits = key.get_secret_value().removeprefix("\ufeff").strip().lower().removeprefix("0x")
        if not re.fullmatch(r"[0-9a-f]{64}", digits) or not 0 < int(digits, 16) < _CURVE_ORDER:
            raise ValueError("is not a private key: 64 hex digits, with or without 0x")
        return SecretStr(digits)

    @field_validator("sbatch_url", "logger")
    @classmethod
    def _check_service(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url.strip())
        if parts.scheme not in ("https", "http") or not parts.hostname or parts.port == 0:
            raise ValueError("is not a URL that starts with https:// or http://")
        if parts.password is not None:
            raise ValueError("holds a password, which would end up in logs")
        return parts.geturl()
