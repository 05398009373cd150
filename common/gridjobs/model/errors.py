"""Every error that gridjobs raises."""

from __future__ import annotations

from typing import Any

from gridjobs.model.base_errors import GridError as GridError, InvalidSpec as InvalidSpec
from gridjobs.model.outcome import Outcome


class InvalidSettings(GridError):
    """The cluster's URL or settings are wrong, or an extra is not installed."""


class AuthError(GridError):
    """The cluster refused the credentials."""


class UntrustedHost(AuthError):
    """The host's key is unknown or has changed, so no credentials were sent."""


class UnusableKey(AuthError):
    """The sign-in failed, and the user's key file could not be used for it."""


class Rejected(GridError):
    """The cluster understood the request and refused it. Sending it again will not help."""


class Unavailable(GridError):
    """The cluster cannot be reached, or cannot answer just now."""


class NoRoom(Unavailable):
    """The site's limit on submitted jobs is reached; the same request will pass once others end."""


class Unsupported(GridError):
    """This backend cannot do what was asked."""


class JobNotFound(GridError):
    """The cluster knows no such job."""


class JobFailed(GridError):
    """A job ended in any state but `succeeded`. `outcome` has the details."""

    def __init__(self, message: str, outcome: Outcome) -> None:
        super().__init__(message)
        self.outcome = outcome

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.outcome)
