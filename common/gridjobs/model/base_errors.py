"""The errors that an outcome's own parts raise. All others import them from `errors`."""

from __future__ import annotations


class GridError(Exception):
    """The base of all our errors.

    `maybe_done` is true when the request may have taken effect although it failed, as after a lost reply.
    `retry_after` is the least number of seconds to wait before asking again, where that is known.
    """

    def __init__(self, message: str, *, maybe_done: bool = False, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.maybe_done = maybe_done
        self.retry_after = retry_after


class InvalidSpec(GridError):
    """The job as described cannot run. Nothing was submitted."""


# Tracebacks, pickles and retry policies know them by this path.
GridError.__module__ = InvalidSpec.__module__ = "gridjobs.model.errors"
