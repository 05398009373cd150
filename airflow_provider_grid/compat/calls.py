"""Airflow's blocking calls, made from an event loop."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from asgiref.sync import sync_to_async

from airflow_provider_grid.compat.version import AIRFLOW, HAS_TASK_SDK
from gridjobs.engine.running import spawn

P = ParamSpec("P")
T = TypeVar("T")
# There, the line to the supervisor takes one call at a time, and in a triggerer only from a thread of asgiref's.
_IS_DELICATE = (3, 0) <= AIRFLOW < (3, 2)

if not HAS_TASK_SDK and not logging.getLogger("httpx").level:
    # As Airflow 3 has it. Otherwise each poll is a line in the task's log.
    logging.getLogger("httpx").setLevel(logging.WARNING)


@functools.cache
def _threads(pid: int) -> ThreadPoolExecutor:
    # Our own, so that hundreds of triggers queueing for the API server starve nobody of the loop's threads.
    return ThreadPoolExecutor(1 if _IS_DELICATE else 4, thread_name_prefix="gridjobs-airflow")


async def off_loop(call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Make one of Airflow's blocking calls. Unlike its async ones, these work in every kind of process."""
    threads = _threads(os.getpid())
    if _IS_DELICATE:
        # A call that is cancelled leaves its reply unread, and the next one would then end the triggerer.
        adapted = sync_to_async(call, thread_sensitive=False, executor=threads)
        return await asyncio.shield(spawn(adapted(*args, **kwargs)))
    work = functools.partial(contextvars.copy_context().run, call, *args, **kwargs)
    return await asyncio.get_running_loop().run_in_executor(threads, work)
