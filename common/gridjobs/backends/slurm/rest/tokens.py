"""The JWT for slurmrestd. Its default life is shorter than most jobs, so it is fetched anew as it expires."""

from __future__ import annotations

import asyncio
import base64
import json
import os
import re
import time
from pathlib import Path
from typing import Any

from gridjobs.backends.slurm.settings import SlurmSettings
from gridjobs.model.errors import AuthError, InvalidSettings
from gridjobs.transport.hosts import LocalHost
from gridjobs.transport.http.credentials import Credentials

_JWT = re.compile(r"eyJ[\w-]+\.[\w-]+\.[\w-]*", re.ASCII)
_RENEW_AHEAD = 60.0
RETRY_SECONDS = 5.0


class Token:
    """The claims are read only to know whose it is and when it ends; the server does the checking."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            claims: Any = json.loads(base64.urlsafe_b64decode(text.split(".")[1] + "=="))
        except (IndexError, ValueError):
            claims = None
        self.is_jwt = isinstance(claims, dict)
        claims = claims if self.is_jwt else {}
        self.user = str(claims.get("sun") or claims.get("username") or "")
        self.expires = claims["exp"] if isinstance(claims.get("exp"), int | float) else float("inf")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Token) and other.text == self.text

    @property
    def expired(self) -> bool:
        return bool(self.expires <= time.time())


class Tokens(Credentials[Token]):
    def __init__(self, settings: SlurmSettings) -> None:
        super().__init__(self._new)
        self._settings = settings
        self._read_at = 0.0

    async def get(self, *, stale: Token | None = None) -> Token:
        token = await super().get(stale=stale)
        if token.expires - time.time() < _RENEW_AHEAD and time.monotonic() - self._read_at > RETRY_SECONDS:
            try:
                return await super().get(stale=token)
            except (AuthError, InvalidSettings):
                if token.expired:
                    raise
                self._held = token
        return token

    async def _new(self) -> Token:
        self._read_at = time.monotonic()
        return Token(_token_in(await self._read()))

    async def _read(self) -> str:
        settings = self._settings
        if settings.token_file:
            try:
                return await asyncio.to_thread(_text_of, settings.token_file)
            except (OSError, UnicodeError) as error:
                raise InvalidSettings(f"Cannot read token_file: {error}") from None
        if settings.token_command:
            done = await LocalHost().run(["/bin/sh", "-c", settings.token_command])
            if done.code:
                raise AuthError(f"token_command ended with code {done.code}: {_JWT.sub('***', done.err)[-300:]}")
            return done.out
        return settings.token.get_secret_value() if settings.token else os.environ.get("SLURM_JWT", "")


def _text_of(path: str) -> str:
    return Path(path).expanduser().read_text("utf-8-sig")


def _token_in(text: str) -> str:
    """Find the token in what `scontrol token` prints, also among a login banner."""
    if found := _JWT.findall(text):
        return str(found[-1])
    if token := text.strip().rpartition("SLURM_JWT=")[2]:
        return token
    raise AuthError(
        "slurmrestd needs a token, and there is none; get one with `scontrol token`, and give it as token, "
        "token_file, token_command or the variable SLURM_JWT"
    )
