"""Learns of Ctrl-C in threads, which Python tells nothing and Prefect only waits for.

A handler of ours will not do: only the main thread can set one, a call may be nested in the user's own mapped task,
and `asyncio.run` acts otherwise once there is one. So we look at what the main thread is doing.
"""

from __future__ import annotations

import asyncio
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from gridjobs.engine.running import spawn

_LOOK_SECONDS = 0.2


def press() -> object | None:
    """Return what stands for the Ctrl-C that the main thread is dealing with, if there is one."""
    handled: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)  # noqa: SLF001
    error = handled[1] if isinstance(handled, tuple) else handled  # A tuple before Python 3.12.
    while error is not None:
        if isinstance(error, KeyboardInterrupt):
            return error
        error = error.__context__
    # At the first press `asyncio.run` only cancels its task, which a flow that is blocked in `.result()` never sees.
    runner = getattr(getattr(signal.getsignal(signal.SIGINT), "func", None), "__self__", None)
    presses: int = getattr(runner, "_interrupt_count", 0)
    return runner if presses and isinstance(runner, asyncio.Runner) else None


def is_yet_to_be_told() -> bool:
    """Return whether the caller is an asyncio task that will be cancelled at its next await."""
    try:
        return bool(getattr(asyncio.current_task(), "_must_cancel", False))
    except RuntimeError:
        return False


def press_already_seen() -> object | None:
    """Return the Ctrl-C that the calling code has been told of. What it asks for now is its cleaning up."""
    return press() if threading.current_thread() is threading.main_thread() and not is_yet_to_be_told() else None


def is_pressed(seen: object | None) -> bool:
    return (latest := press()) is not None and latest is not seen


class Lookout:
    """One poll for all who wait. Use it on one event loop."""

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Event, object | None] = {}
        self._looking: asyncio.Task[None] | None = None

    async def until_pressed(self, seen: object | None) -> None:
        if is_pressed(seen):
            return
        pressed = asyncio.Event()
        self._waiting[pressed] = seen
        if self._looking is None or self._looking.done():
            self._looking = spawn(self._look(), shared=True)
        try:
            await pressed.wait()
        finally:
            del self._waiting[pressed]

    async def _look(self) -> None:
        while self._waiting:
            if (latest := press()) is not None:
                for pressed, seen in self._waiting.items():
                    if latest is not seen:
                        pressed.set()
            await asyncio.sleep(_LOOK_SECONDS)


def clean_up_after(task_runner: Any, clean_up: Callable[[], None]) -> None:
    """Have a flow's task runner call `clean_up` as it stops, if there has been a Ctrl-C by then.

    A runner stops by waiting for its tasks, also when the flow has failed or returned. Prefect would swallow a
    Ctrl-C during that wait, and leave the tasks running.
    """
    stop, seen = getattr(task_runner, "cancel_all", None), press_already_seen()
    if stop is None or "cancel_all" in vars(task_runner):
        return

    def cancel_all() -> None:
        vars(task_runner).pop("cancel_all", None)
        pressed_before = is_pressed(seen)
        try:
            stop()
        except KeyboardInterrupt:
            if not pressed_before:
                stop()
                clean_up()
            raise
        if is_pressed(seen):
            clean_up()

    task_runner.cancel_all = cancel_all
