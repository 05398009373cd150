"""What the HTTP backends share: TLS, sign-in, and turning failures into our errors."""

from __future__ import annotations

import functools
import json
import ssl
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from http.cookiejar import CookieJar
from typing import TYPE_CHECKING, Any, Self, TypeVar
from urllib.parse import quote, urlsplit

from pydantic import Field, model_validator

from gridjobs.backend import Settings
from gridjobs.concurrency import Backoff, each
from gridjobs.model import SecondsField
from gridjobs.model.errors import AuthError, GridError, InvalidSettings, JobNotFound, Rejected, Unavailable
from gridjobs.transport.http.connections import CONNECTIONS, ConnectionPool
from gridjobs.transport.http.credentials import Credentials

if TYPE_CHECKING:
    import httpx

_TRIES = 4
_BACKOFF = Backoff(0.2)
_PATIENCE = 10
# httpx's own message would show the header, which may be a secret.
_UNSENDABLE = "A token or user name holds characters that HTTP cannot send"
T = TypeVar("T")
R = TypeVar("R")
Read = Callable[["httpx.Response"], Any]


class TlsSettings(Settings):
    """Settings of a backend that may speak HTTP."""

    verify_tls: bool = Field(True, description="Check the server's certificate.")
    ca_file: str | None = Field(None, description="The site's own certificate authorities, as a PEM file.")
    request_timeout: SecondsField = Field(60, description="Seconds to wait for one reply.")

    @property
    def base_url(self) -> str:
        """The URL as HTTP knows it: without our scheme prefix, the user name or a final slash."""
        address = self.address
        return f"{address.scheme.rpartition('+')[2]}://{address.netloc.rpartition('@')[2]}{address.path.rstrip('/')}"


class HttpSettings(TlsSettings):
    """Settings of a backend whose URL is always `name+https://host` or its `+http` twin."""

    @model_validator(mode="after")
    def _check_host(self) -> Self:
        if not self.address.hostname:
            raise ValueError(f"the URL names no host; write it like {self.example_url}")
        return self


def segment(text: str) -> str:
    """Quote text for use as one segment of a URL's path."""
    return quote(text, safe="") if text.strip(".") else text.replace(".", "%2E")


def excerpt(response: httpx.Response) -> str:
    """Return the start of a reply on one line, for an error message."""
    return " ".join(response.text[:2000].split())[:500]


def error_for(response: httpx.Response, detail: str | None = None) -> GridError:
    """Return the error that a failed reply's HTTP status stands for."""
    code, url = response.status_code, response.request.url
    message = f"{url.host} answered {code} to {response.request.method} {url.path}: {detail or excerpt(response)}"
    if code in (401, 403, 407):
        return AuthError(message)
    if code == 404:
        return JobNotFound(message)
    if code in (408, 425, 429, 499) or code >= 500:
        wait = response.headers.get("retry-after", "")
        return Unavailable(message, maybe_done=code != 429, retry_after=min(int(wait), 600) if wait.isdigit() else None)
    if response.is_redirect:
        return InvalidSettings(f"{url.host} redirects to {response.headers.get('location')}; check the cluster's URL")
    return Rejected(message)


def read_bytes(response: httpx.Response) -> bytes:
    """Return a successful reply's body, or raise the error that the reply stands for."""
    if not response.is_success:
        raise error_for(response)
    return response.content


def read_json(response: httpx.Response) -> Any:
    """Like `read_bytes`, for a body of JSON."""
    try:
        return json.loads(read_bytes(response))
    except ValueError:
        message = f"{response.request.url.host} answered with something other than JSON: {excerpt(response)}"
        raise Unavailable(message, maybe_done=True) from None


def _failure(error: httpx.RequestError, host: str | None) -> GridError:
    import httpx

    if isinstance(error, httpx.LocalProtocolError):
        return InvalidSettings(_UNSENDABLE)
    cause = str(error) or type(error).__name__
    if not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.PoolTimeout | httpx.ProxyError):
        return Unavailable(f"No reply from {host}: {cause}", maybe_done=True)
    if "CERTIFICATE_VERIFY_FAILED" in cause:
        return InvalidSettings(f"The certificate of {host} is not trusted ({cause}); set ca_file")
    return Unavailable(f"Cannot reach {host}: {cause}")


async def insist(ask: Callable[[T], Awaitable[R]], item: T) -> R:
    """Make a request that changes nothing, and repeat it for a few seconds if it gets no answer."""
    end = time.monotonic() + _PATIENCE
    return await _BACKOFF.retry(
        lambda: ask(item),
        when=lambda error: isinstance(error, Unavailable),
        give_up=lambda failures, pause: failures == _TRIES or time.monotonic() + pause >= end,
    )


async def read_each(read: Callable[[T], Awaitable[R]], items: Collection[T], limit: int = CONNECTIONS) -> list[R]:
    """Make the many reads behind one answer. The core repeats only the whole, which on a lossy line may never pass."""
    return await each(functools.partial(insist, read) if len(items) > 1 else read, items, limit)


class HttpClient:
    """Sends each request once; the core does the retrying. `sign_in` returns the headers with the credentials."""

    def __init__(
        self,
        settings: TlsSettings,
        *,
        base_url: str | None = None,
        sign_in: Callable[[], Awaitable[Mapping[str, str]]] | None = None,
        auth: httpx.Auth | None = None,
        read: Read = read_json,
    ) -> None:
        self._settings = settings
        self._base_url = base_url or settings.base_url
        self._credentials = sign_in and Credentials(sign_in)
        self._auth = auth
        self._read = read
        self._pool = ConnectionPool(self._new_client)

    async def call(self, method: str, path: str, *, read: Read | None = None, **request: Any) -> Any:
        """Send a signed-in request and return what `read` makes of the reply. `read` raises for a refusal."""
        own = request.pop("headers", {})

        async def signed(headers: Mapping[str, str]) -> Any:
            return (read or self._read)(await self.send(method, path, headers={**headers, **own}, **request))

        return await (self._credentials.use(signed) if self._credentials else signed({}))

    async def send(self, method: str, path: str, **request: Any) -> httpx.Response:
        """Send a request as it is and return the reply, whatever its status. `path` may be a whole URL."""
        # Left to httpx, joining the two would parse the URL three times.
        url = path if urlsplit(path).scheme else f"{self._base_url.rstrip('/')}/{path.lstrip('/')}"
        async with self._pool.client() as client:
            import httpx  # Loaded by now, off the loop.

            try:
                response = await client.request(method, url, **request)
            except httpx.RequestError as error:
                raise _failure(error, urlsplit(url).hostname) from None
            except UnicodeEncodeError:
                raise InvalidSettings(_UNSENDABLE) from None
        # A reply and its stream refer to each other, so each poll's body would stay until a full collection.
        response.stream = httpx.ByteStream(b"")
        return response

    @functools.cached_property
    def _shared(self) -> dict[str, Any]:
        """What the pool's clients have in common."""
        import httpx

        settings = self._settings
        if settings.verify_tls and settings.ca_file:
            try:
                verify = ssl.create_default_context(cafile=settings.ca_file)
            except OSError as error:
                raise InvalidSettings(f"Cannot read ca_file {settings.ca_file}: {error}") from None
        else:
            verify = httpx.create_ssl_context(verify=settings.verify_tls)
        return {"verify": verify, "cookies": CookieJar()}

    def _new_client(self) -> httpx.AsyncClient:
        import httpx

        seconds = self._settings.request_timeout
        return httpx.AsyncClient(
            auth=self._auth,
            timeout=httpx.Timeout(seconds, connect=min(seconds, 15)),
            headers={"Accept": "application/json", "User-Agent": "gridjobs"},
            **self._shared,
        )

    async def aclose(self) -> None:
        await self._pool.aclose()
