"""The one way to wait longer after each failure."""

from __future__ import annotations

import math
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import tenacity

T = TypeVar("T")


def _error(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


@dataclass(frozen=True)
class Backoff:
    """Pauses that grow from `first` seconds to `longest`, each with up to `jitter` more."""

    first: float
    longest: float = math.inf
    factor: float = 2
    jitter: float = 0

    def pause(self, failures: int, error: BaseException | None = None) -> float:
        """Return the pause after so many failures in a row. It is never shorter than the error's `retry_after`."""
        grown = min(self.first * self.factor ** min(failures - 1, 50), self.longest)
        return max(grown + random.uniform(0, self.jitter), getattr(error, "retry_after", None) or 0)

    async def retry(
        self,
        attempt: Callable[[], Awaitable[T]],
        *,
        when: Callable[[BaseException], bool],
        give_up: Callable[[int, float], bool] = lambda failures, pause: False,
        say: Callable[[BaseException | None, float], None] = lambda error, pause: None,
    ) -> T:
        """Repeat an attempt `when` it fails in that way. `say` is told of each error that is followed by a pause."""
        try:
            # Setting tenacity up costs more than a quick call, so it only sees what has failed.
            return await attempt()
        except Exception as error:
            failed = [error]

        async def again() -> T:
            if failed:
                raise failed.pop()
            return await attempt()

        return await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, Exception) and when(error)),
            wait=lambda state: self.pause(state.attempt_number, _error(state)),
            stop=lambda state: give_up(state.attempt_number, state.upcoming_sleep),
            before_sleep=lambda state: say(_error(state), state.upcoming_sleep),
            reraise=True,
        )(again)
