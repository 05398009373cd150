"""Where a task's news goes."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from gridjobs.client.masking import Mask
from gridjobs.model import ElementStatus, JobStatus
from gridjobs.shipping.values import traceback_in

E = TypeVar("E", bound=ElementStatus)


class Reporter:
    """Writes to a logger. An engine passes its task's logger, and overrides `changed` to show more."""

    def __init__(self, logger: Any = None, secrets: Iterable[str] = ()) -> None:
        self._log = logger or logging.getLogger("gridjobs")
        self._mask = Mask(secrets)

    def hide(self, secrets: Iterable[str]) -> None:
        """Mask these values from now on, also where the job itself prints them."""
        self._mask.add(secrets)

    def masked(self, text: str) -> str:
        return self._mask.over(text)

    def masked_status(self, status: JobStatus) -> JobStatus:
        """Mask a status before it is stored. A success's result is the user's data, and is never altered."""

        def mask(item: E) -> E:
            traceback = traceback_in(item.result)
            # The exception itself would show the secret too.
            is_clean = not traceback or self.masked(traceback) == traceback
            result = item.result if is_clean else {"traceback": self.masked(traceback or "")}
            return replace(item, reason=self.masked(item.reason), result=result)

        if not self._mask or not status.elements:
            return mask(status) if self._mask else status
        elements = {index: mask(item) for index, item in status.elements.items()}
        return replace(status.with_elements(elements), reason=self.masked(status.reason))

    def info(self, message: str) -> None:
        self._log.info("%s", self.masked(message))

    def warning(self, message: str) -> None:
        self._log.warning("%s", self.masked(message))

    def output(self, lines: Sequence[str]) -> None:
        for line in lines:
            self.info(line)

    async def changed(self, cluster: str, status: JobStatus) -> None:
        """Called when a job is submitted, and at each change up to its end. An error here harms nothing."""

    async def tell(self, cluster: str, status: JobStatus) -> None:
        try:
            await self.changed(cluster, status)
        except Exception as error:
            self.warning(f"Could not show the status of job {status.handle.id}: {error}")
