"""Workers that are forked from one preloaded process, and that die at a chosen point of a call to their backend."""

import asyncio
import logging
import multiprocessing.connection
import os
import signal
import threading
from pathlib import Path
from typing import NamedTuple

import gridjobs
import gridjobs.client.session
from gridjobs.concurrency.backoff import Backoff
from gridjobs.model.errors import GridError
from tests.soak.work import work
from tests.support.common import eventually

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.soak.preload"])
# Starting a process polls all the others, which is not safe among threads.
_polling = threading.Lock()


class Fate(NamedTuple):
    """Death as soon as a call of a backend's method has succeeded, or else `within` so many seconds of its start."""

    method: str
    within: float | None = None


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _doom(backend, fate):
    original = getattr(backend, fate.method)

    async def call(self, *args):
        if fate.within is not None:
            asyncio.get_running_loop().call_later(fate.within, _die)
        await original(self, *args)
        _die()

    setattr(backend, fate.method, call)


def _log_failures():
    """Of every call, as an outage may catch a worker in any step."""
    original = gridjobs.client.session.Session.once

    async def once(self, call):
        try:
            return await original(self, call)
        except GridError as error:
            logging.getLogger("soak").info("failed call of the cluster: %s", error)
            raise

    gridjobs.client.session.Session.once = once


def _live(order, fate, log_path):
    with open(log_path, "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(process)d %(message)s")
    logging.getLogger("httpx").setLevel(logging.WARNING)
    backend = type(gridjobs.connect(order["url"], **order["settings"])._client.backend)
    # The pauses that suit real clusters would only slow the test.
    backend.settle_time, backend.output_interval = min(backend.settle_time, 0.1), 0.3
    gridjobs.client.session._AFTER_OUTAGE = Backoff(0.05, 0.5, 1.5)
    _log_failures()
    if fate is not None:
        _doom(backend, fate)
    asyncio.run(work(order))


class Worker:
    """One share of the tasks, run by one process after another. Each meets the next of `fates`, while any are left."""

    def __init__(self, order, fates, log: Path):
        self.order, self.fates, self.log = order, list(fates), log
        self._process = self._exit_code = None
        log.touch()

    @property
    def exit_code(self):
        if self._exit_code is None and multiprocessing.connection.wait([self._process.sentinel], 0):
            with _polling:
                self._exit_code = self._process.exitcode
        return self._exit_code

    @property
    def failed_calls(self):
        return self.log.read_text().count("failed call of")

    def start(self):
        fate = self.fates[0] if self.fates else None
        self._exit_code = None
        with _polling:
            self._process = _FORKS.Process(target=_live, args=(self.order, fate, self.log), daemon=True)
            self._process.start()

    def kill(self):
        """Say whether there was a process to kill."""
        if self._process is None or self.exit_code is not None:
            return False
        self._process.kill()
        eventually(lambda: self.exit_code is not None, every=0.05)
        return self.exit_code == -signal.SIGKILL
