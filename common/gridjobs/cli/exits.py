"""Exit codes, and the signals that end a command."""

from __future__ import annotations

import asyncio
import os
import signal
import threading
from collections.abc import Coroutine
from typing import Any

from gridjobs.model import JobState, Outcome

# As `timeout` and `docker run` have them, so that they are told from a job's own codes.
GAVE_UP = 124
OUR_ERROR = 125
INTERRUPTED = 128 + signal.SIGINT
received: list[int] = []
"""The signals that the running command has been sent."""


def code_of(outcome: Outcome) -> int:
    if outcome.state is JobState.SUCCEEDED:
        return 0
    return outcome.exit_code if outcome.exit_code and 0 < outcome.exit_code < 256 else 1


async def until_signalled(command: Coroutine[Any, Any, int]) -> int:
    """Cancel the command at SIGINT or SIGTERM, and let it clean up. A second Ctrl-C does not wait for that."""
    task = asyncio.create_task(command)
    received.clear()

    def on_signal(number: int) -> None:
        received.append(number)
        if len(received) == 1:
            task.cancel()
        elif number == signal.SIGINT:
            # The first part shows the cursor again, which live progress has hidden.
            os.write(2, b"\x1b[?25h" * os.isatty(2) + b"\ngridjobs: left at once; a job may still be running\n")
            os._exit(INTERRUPTED)

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) is not signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    try:
        return await task
    except asyncio.CancelledError:
        if not received:
            raise
        return 128 + received[0]
