"""A trigger's log and its place in it. The place is kept in an XCom, as triggers cannot reach the task state store."""

from __future__ import annotations

import asyncio
import time
import uuid
import weakref
from typing import Any

from airflow.providers.common.compat.sdk import conf

from airflow_provider_grid.compat.calls import off_loop
from airflow_provider_grid.runtime.task import TaskView
from gridjobs.engine.running import finish, spawn

KEY = "grid_progress"
# All of a triggerer's writes take turns, with this rest after each, which bounds its load on Airflow's database.
_REST_SECONDS = 0.05
_MOST_LINES_HELD = 2000
# So long after a deferral began, no trigger logs or writes anything. One that starts by then has nothing to read, and a
# short job costs Airflow no call at all.
_QUIET_SECONDS = 15
_turns: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = weakref.WeakKeyDictionary()


def _takeover_seconds() -> float:
    return float(conf.getfloat("triggerer", "triggerer_health_check_threshold", fallback=30))


def lay_out(task: TaskView, place: dict[str, Any] | None) -> dict[str, Any]:
    """On the worker: write the XCom, as Airflow logs an error for a missing one, and return a `Journal`'s start."""
    start = {"writer": uuid.uuid4().hex, "place": place}
    task.set_note(KEY, start)
    return {**start, "at": time.time()}


class Pulse:
    """Notices that this process stood still for so long that another triggerer may have taken over."""

    def __init__(self) -> None:
        self._beat = _takeover_seconds() / 6
        self._last = self._quiet_until = time.monotonic()

    def _quiet_left(self) -> float:
        now = time.monotonic()
        if now - self._last > 4 * self._beat:
            self._quiet_until = now + 4 * self._beat
        self._last = now
        return self._quiet_until - now

    async def keep(self) -> None:
        while True:
            self._quiet_left()
            await asyncio.sleep(self._beat)

    async def steady(self) -> None:
        """After a stall, leave Airflow the time to end a trigger that has been replaced."""
        while (left := self._quiet_left()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(min(left, self._beat))


class Journal:
    """Both the logger and the `Store` of a wait.

    A line is held back until the place after it is written, so that whoever takes over repeats none and misses none.
    """

    def __init__(self, task: TaskView | None, log: Any, start: dict[str, Any] | None = None) -> None:
        self.pulse = Pulse()
        self.warning = log.warning
        self._task = task
        self._log = log
        self._me = uuid.uuid4().hex
        self._place: dict[str, Any] | None = None
        self._lines: list[str] = []
        self._lines_before_place = 0
        self._unsaved = False
        self._writer: asyncio.Task[None] | None = None
        self._writing = asyncio.Lock()
        self._is_noted = True
        self._start = start or {}
        self._began = time.monotonic()
        quiet, age = min(_QUIET_SECONDS, _takeover_seconds() / 2), time.time() - self._start.get("at", 0)
        self._quiet_until = self._began + (quiet - age if age >= 0 else 0)

    @property
    def _is_quiet(self) -> bool:
        return time.monotonic() < self._quiet_until

    def info(self, template: str, *values: object) -> None:
        self._lines.append(template % values)

    async def _stored(self) -> dict[str, Any]:
        return (await off_loop(self._task.note, KEY) if self._task else None) or {}

    async def claim(self) -> None:
        """Go on from where the last trigger left off."""
        self._place = (self._start if self._is_quiet else await self._stored()).get("place")
        self._write_soon()

    async def is_mine(self) -> bool:
        """False once another triggerer has taken over, or a new try has wiped the XComs."""
        writer = (await self._stored()).get("writer")
        is_unreplaced = time.monotonic() - self._began < _takeover_seconds()
        return writer == self._me or (is_unreplaced and writer == self._start.get("writer", self._me))

    async def load(self) -> dict[str, Any] | None:
        return self._place

    async def save(self, data: dict[str, Any]) -> None:
        if data != self._place or self._lines:
            self._place, self._lines_before_place = data, len(self._lines)
            self._write_soon()
        if len(self._lines) > _MOST_LINES_HELD:
            await self._write()

    async def close(self) -> None:
        """Log the rest. The place goes on with the trigger's event."""
        self._is_noted = not self._is_quiet
        self._lines_before_place = len(self._lines)
        self._unsaved = self._unsaved or bool(self._lines)
        await self._write()

    def abandon(self) -> None:
        self._unsaved = False
        if self._writer:
            self._writer.cancel()

    def _write_soon(self) -> None:
        self._unsaved = True
        if self._writer is None or self._writer.done():
            self._writer = spawn(self._write_in_turn())

    async def _write_in_turn(self) -> None:
        await asyncio.sleep(self._quiet_until - time.monotonic())
        written = True
        while self._unsaved and written:
            async with self._writing:
                pass  # A flood of this task's lines must not hold up the others' turns.
            async with _turns.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
                written = await self._write()
                await asyncio.sleep(_REST_SECONDS)

    async def _write(self) -> bool:
        async with self._writing:
            await self.pulse.steady()
            if not self._unsaved:
                return True
            lines, self._lines = self._lines[: self._lines_before_place], self._lines[self._lines_before_place :]
            self._lines_before_place, self._unsaved = 0, False
            try:
                await finish(self._log_and_note(lines, self._place))
            except Exception as error:
                self._unsaved = True
                self.warning("Could not save the place in the output, so lines may be repeated: %s", error)
                return False
            return True

    async def _log_and_note(self, lines: list[str], place: dict[str, Any] | None) -> None:
        if lines:
            await asyncio.to_thread(lambda: [self._log.info("%s", line) for line in lines])
        if self._task and self._is_noted:
            await off_loop(self._task.set_note, KEY, {"writer": self._me, "place": place})
