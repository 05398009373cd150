"""Requests to slurmrestd: the version, the token, and what its replies really mean.

The HTTP status says little: a bad partition is a 500, and on old releases a refused token can be a 200.
"""

from __future__ import annotations

import asyncio
import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from gridjobs.backends.slurm.rest.tokens import RETRY_SECONDS, Token, Tokens
from gridjobs.backends.slurm.settings import API_VERSIONS, SlurmSettings
from gridjobs.backends.slurm.transport import error_from
from gridjobs.families.batch.scheduler import NoAccounting
from gridjobs.model.errors import AuthError, GridError, InvalidSettings, Rejected, Unavailable
from gridjobs.transport.http.client import HttpClient, error_for, excerpt

if TYPE_CHECKING:
    import httpx

Json = dict[str, Any]
_AUTH_ERRORS = frozenset({1007, 6000, 6001})
# Releases before 23.11 give these both for a refused token and for a controller that is down.
_VAGUE_ERRORS = frozenset({-1, 5005})
_OUTAGES = frozenset({*_VAGUE_ERRORS, 11, *range(1000, 1005), *range(1800, 1805), 5004, 7000})
_NOTHING_FOUND = 9003
_NOT_UNDERSTOOD = re.compile("unable to process|during parsing|unknown key|failure parsing", re.IGNORECASE)
# Proxies often allow 8 kB of URL, and past 64 kB slurmrestd silently drops the rest.
_QUERY_BYTES = 7000
_LARGE_REPLY = 200_000
_BULKY = ("job_resources", "statistics", "consumed", "average", "min")


class NoSuchPath(InvalidSettings):
    """This slurmrestd does not have the call."""


class Vague(Unavailable):
    """An error that names no cause. `words` are Slurm's own."""

    words = ""


@functools.lru_cache(maxsize=64)
def _shared(*words: str) -> tuple[str, ...]:
    return words


def _slimmed(item: Json) -> Json:
    if len(item) == 2 and "job_id" in item and isinstance(item.get("state"), list):
        # A row of a poll. With a list in it, thousands would set off a full garbage collection, which stops the loop.
        return {"job_id": item["job_id"], "state": _shared(*item["state"])}
    for name in _BULKY:
        item.pop(name, None)
    return item


async def _json_of(response: httpx.Response) -> Json | None:
    try:
        if len(response.content) < _LARGE_REPLY:
            body = json.loads(response.content.decode(errors="replace"))
        else:
            # The parser lets other threads run only while it is inside a hook that is written in Python.
            body = await asyncio.to_thread(
                lambda: json.loads(response.content.decode(errors="replace"), object_hook=_slimmed)
            )
    except ValueError:
        return None
    return body if isinstance(body, dict) and ("meta" in body or "errors" in body) else None


def words_of(error: Json) -> str:
    description = str(error.get("description") or "").removeprefix("Batch job submission failed")
    return ": ".join(dict.fromkeys(filter(None, (description, str(error.get("error") or "")))))


def _error_in(body: Json, doing: str) -> GridError | None:
    errors = {error.get("error_number", error.get("error_code")): error for error in body.get("errors") or ()}
    errors.pop(_NOTHING_FOUND, None)
    if not errors or body.get("job_id"):
        return None
    words = "; ".join(filter(None, (*map(words_of, errors.values()), body.get("job_submit_user_msg"))))
    if _AUTH_ERRORS & errors.keys() or "authentication error" in words.lower():
        return AuthError(words)
    if _NOT_UNDERSTOOD.search(words):
        return Rejected(f"slurmrestd did not understand the request to {doing}: {words}")
    if _VAGUE_ERRORS & errors.keys():
        vague = Vague(f"slurmrestd could not {doing}, so the controller may be down: {words}", maybe_done=True)
        vague.words = words
        return vague
    error = error_from(words, doing)
    if _OUTAGES & errors.keys() and not isinstance(error, Unavailable):
        return Unavailable(f"Slurm could not {doing}: {words}", maybe_done=True)
    return error


class Client:
    def __init__(self, settings: SlurmSettings) -> None:
        self._settings = settings
        self._http = HttpClient(settings)
        self._tokens = Tokens(settings)
        self._url_user = unquote(settings.address.username or "")
        self._dead_token = ""
        self._discovering = asyncio.Lock()
        self._version = settings.api_version

    async def user(self) -> str:
        return self._url_user or (await self._tokens.get()).user

    async def version(self) -> int:
        """Return the newest version that both sides know."""
        if self._version is None:
            async with self._discovering:
                self._version = self._version or await self._discover()
        return self._version

    async def _discover(self) -> int:
        for version in API_VERSIONS:
            try:
                await self._signed("GET", f"/slurm/v0.0.{version}/ping", "answer", {})
            except NoSuchPath:
                continue
            except Unavailable as error:
                # Whatever was to follow has not been sent.
                error.maybe_done = False
                raise
            return version
        raise InvalidSettings(
            f"{self._settings.base_url} serves none of slurmrestd's versions v0.0.{API_VERSIONS[-1]} to "
            f"v0.0.{API_VERSIONS[0]}; check the URL and its port, or use slurm+ssh://"
        )

    async def slurm(self, method: str, path: str, doing: str, **request: Any) -> Json:
        """Call the controller. `doing` completes "Slurm could not ..."."""
        return await self._signed(method, f"/slurm/v0.0.{await self.version()}{path}", doing, request)

    async def database(self, path: str) -> Json:
        try:
            return await self._signed("GET", f"/slurmdb/v0.0.{await self.version()}{path}", "read its accounting", {})
        except NoSuchPath:
            raise NoAccounting from None

    async def lists(self, name: str, values: Sequence[str]) -> list[str]:
        """Return query strings that hold all the values between them."""
        joint = f"&{name}=" if await self.version() >= 40 else "%2C"
        return [f"{name}={joint.join(batch)}" for batch in _batches(values, len(joint))]

    async def _signed(self, method: str, path: str, doing: str, request: Json) -> Json:
        return await self._tokens.use(lambda token: self._send(token, method, path, doing, request))

    async def _send(self, token: Token, method: str, path: str, doing: str, request: Json) -> Json:
        try:
            if token.text == self._dead_token:
                raise AuthError("")
            try:
                return await self._exchange(token, method, path, doing, request)
            except Vague:
                await self._check_token(token, path)
                raise
        except AuthError as error:
            advice = "get one with `scontrol token`; token_file and token_command are read again as tokens expire"
            if not token.expired:
                who = await self.user() or "its user"
                raise AuthError(f"Slurm refused the token for {who} ({error}); {advice}") from None
            # It is not sent again, so looking for a new one soon troubles nobody.
            self._dead_token = token.text
            raise AuthError(f"The Slurm token has expired; {advice}", retry_after=RETRY_SECONDS) from None

    async def _check_token(self, token: Token, path: str) -> None:
        """The database, unlike an old controller, says so when it refuses a token."""
        version = path.split("/")[2]
        if version < "v0.0.40" and (token.expired or not token.is_jwt):
            raise AuthError("it is not a JWT")
        if version < "v0.0.40":
            try:
                await self._exchange(token, "GET", f"/slurmdb/{version}/job/1", "check the token", {})
            except GridError as error:
                if isinstance(error, AuthError):
                    raise

    async def _exchange(self, token: Token, method: str, path: str, doing: str, request: Json) -> Json:
        headers = {"X-SLURM-USER-TOKEN": token.text}
        if user := self._url_user or token.user:
            headers["X-SLURM-USER-NAME"] = user
        response = await self._http.send(method, path, headers=headers, **request)
        body = await _json_of(response)
        if body is not None and (error := _error_in(body, doing)):
            raise error
        if body is not None and (response.is_success or body.get("job_id")):
            return body
        if response.status_code == 404:
            raise NoSuchPath(f"{self._settings.base_url} does not serve {path.partition('?')[0]}")
        if response.is_success:
            raise Unavailable(f"The reply is not slurmrestd's: {excerpt(response)}", maybe_done=True)
        raise AuthError(excerpt(response)) if response.status_code in (401, 511) else error_for(response)

    async def aclose(self) -> None:
        await self._http.aclose()


def _batches(values: Sequence[str], overhead: int) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for value in values:
        batch.append(quote(value, safe=""))
        size += len(batch[-1]) + overhead
        if size > _QUERY_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
