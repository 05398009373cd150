"""What our triggers share."""

from __future__ import annotations

import asyncio
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

from airflow.sdk.configuration import conf
from airflow.triggers.base import BaseTrigger, TriggerEvent
from airflow.utils.helpers import log_filename_template_renderer

from airflow_provider_grid.runtime.task import off_loop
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
        # Not in the constructor, where an error would end the triggerer.
        check_version(self.arguments, VERSION, "trigger")
        began = time.monotonic()
        event = await self.wait()
        if self.task_instance:
            # Airflow fails a task that is queued again before its executor has reported that it deferred.
            await asyncio.sleep(began + conf.getfloat("grid", "shortest_deferral", fallback=5) - time.monotonic())
            await off_loop(self._set_log_aside)
        yield event

    def _set_log_aside(self) -> None:
        """The task's next deferral would overwrite this log. Airflow shows every file whose name starts alike."""
        if conf.getboolean("logging", "remote_logging", fallback=False):
            return  # The file is about to be uploaded under its name.
        try:
            folder = Path(conf.get_mandatory_value("logging", "base_log_folder"))
            task_log = folder / log_filename_template_renderer()(ti=self.task_instance)
            for path in list(task_log.parent.glob(f"{task_log.name}.trigger.*.log")):
                path.rename(f"{path}.{time.time_ns()}")
        except Exception as error:
            self.log.debug("This log stays where it is: %s", error)

    async def patiently(self, what: str, call: Callable[[], Awaitable[T]]) -> T:
        """Try until it works. Airflow reports an API server that is down as a connection that is not defined."""
        said = ""

        def say(error: BaseException | None, pause: float) -> None:
            nonlocal said
            if str(error) != said:
                self.log.warning("The triggerer cannot %s, and keeps trying: %s", what, said := str(error))

        return await Backoff(2, 60).retry(call, when=lambda _: True, say=say)
