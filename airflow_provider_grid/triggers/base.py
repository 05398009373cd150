"""What our triggers share."""

from __future__ import annotations

import asyncio
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from airflow.providers.common.compat.sdk import conf
from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_provider_grid.compat.calls import off_loop
from airflow_provider_grid.compat.triggers import set_log_aside
from gridjobs.engine.running import Backoff, check_version

T = TypeVar("T")
VERSION = 1


class GridTrigger(BaseTrigger):
    """Its arguments are plain JSON, as anything else brings the whole triggerer down, and hold no secret."""

    def __init__(self, version: int = VERSION, **arguments: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.arguments = {"version": version, **arguments}

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"airflow_provider_grid.triggers.{type(self).__name__}", self.arguments

    @abstractmethod
    async def wait(self) -> TriggerEvent: ...

    async def run(self) -> AsyncIterator[TriggerEvent]:
        began = time.monotonic()
        try:
            # Not in the constructor, where an error would end the triggerer.
            check_version(self.arguments, VERSION, "trigger")
            event = await self.wait()
        except Exception:
            await self._let_the_deferral_settle(began)
            raise
        await self._let_the_deferral_settle(began)
        yield event

    async def _let_the_deferral_settle(self, began: float) -> None:
        """Airflow fails a task that is queued again before its executor has reported that it deferred.

        That alone may take a heartbeat of five seconds, and then a round of the scheduler. No worker runs for a task
        that fails so, and so nobody would cancel its jobs.
        """
        if not self.task_instance:
            return
        await asyncio.sleep(began + conf.getfloat("grid", "shortest_deferral", fallback=15) - time.monotonic())
        try:
            await off_loop(set_log_aside, self.task_instance)
        except Exception as error:
            self.log.debug("This log stays where it is: %s", error)

    async def patiently(self, what: str, call: Callable[[], Awaitable[T]]) -> T:
        return await patiently(self.log, what, call)


async def patiently(log: Any, what: str, call: Callable[[], Awaitable[T]]) -> T:
    """Try until it works. Airflow reports an API server that is down as a connection that is not defined."""
    said = ""

    def say(error: BaseException | None, pause: float) -> None:
        nonlocal said
        if str(error) != said:
            log.warning("The triggerer cannot %s, and keeps trying: %s", what, said := str(error))

    return await Backoff(2, 60).retry(call, when=lambda _: True, say=say)
