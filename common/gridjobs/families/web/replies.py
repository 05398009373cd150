"""Reads the loosely typed replies of web platforms."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from gridjobs.model.errors import AuthError, GridError, InvalidSettings, JobNotFound, Rejected, Unavailable
from gridjobs.transport.http.client import excerpt, read_json

if TYPE_CHECKING:
    import httpx

Row = dict[str, Any]


def envelope(response: httpx.Response, *keys: str) -> Row:
    """Return a reply's JSON object. One without these keys comes from something else, such as a gateway."""
    body = read_json(response)
    if not isinstance(body, dict) or any(key not in body for key in keys):
        raise Unavailable(f"{response.url.host} gave an unexpected answer: {excerpt(response)}", maybe_done=True)
    return body


def signed_in(response: httpx.Response, key: str, read: Callable[[httpx.Response], Any]) -> Any:
    """Read the reply to a sign-in, whose envelope has `key`. An odd one is not quoted, as it may hold a token."""
    if response.is_success:
        try:
            envelope(response, key)
        except Unavailable:
            raise Unavailable(f"{response.url.host} gave an unexpected answer to the sign-in") from None
    try:
        return read(response)
    except Rejected as error:
        raise AuthError(str(error)) from None


def refusal(kind: type[GridError], response: httpx.Response, code: object, words: object) -> GridError:
    """Return the error for a refusal that came inside a successful reply."""
    request = f"{response.request.method} {response.url.path}"
    message = f"{response.url.host} refused {request}: {str(words or 'no reason given')[:500]} (code {code})"
    return kind(message, maybe_done=kind is Unavailable)


def created_id(value: object) -> str:
    """Return the id in the answer to a create. Without one, only a look-up can tell whether there is a job."""
    if not value or isinstance(value, bool) or not isinstance(value, str | int):
        raise Unavailable("The job was accepted, but the answer holds no id", maybe_done=True)
    return str(value)


@contextlib.contextmanager
def asking(url: str) -> Iterator[None]:
    """Surround requests that change nothing and that every site answers, so that a 404 means a wrong address."""
    try:
        yield
    except JobNotFound as error:
        raise InvalidSettings(f"{error}; is {url} the right address?") from None
    except GridError as error:
        error.maybe_done = False
        raise


def dig(value: Any, *keys: str) -> Any:
    """Return the value under nested keys, or None where one is missing or null."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def number(value: object) -> float | None:
    """Read an amount that may come as text. Anything else, such as `-1` or `unlimited`, is unknown."""
    if isinstance(value, str | int | float):
        with contextlib.suppress(ValueError, OverflowError):
            if 0 <= (amount := float(value)) < math.inf:
                return amount
    return None


def count(value: object) -> int | None:
    return None if (amount := number(value)) is None else int(amount)


def moment(value: object, per_second: int = 1) -> datetime | None:
    """Read a Unix time, where zero stands for none."""
    if amount := number(value):
        with contextlib.suppress(ValueError, OverflowError, OSError):
            return datetime.fromtimestamp(amount / per_second, UTC)
    return None
