"""Asks a cluster what it has free: once for all the placements that are being made at the time."""

from __future__ import annotations

import asyncio
import logging
import time
import uuid
from dataclasses import replace
from datetime import UTC, datetime

from gridjobs.client import submitter
from gridjobs.client.session import Session
from gridjobs.concurrency import spawn
from gridjobs.model import Capacity, JobSpec, Pool, format_seconds
from gridjobs.model.errors import GridError, Unavailable, Unsupported

log = logging.getLogger(__name__)
_FRESH_SECONDS = 5
# Every placement waits this long for a cluster that is down.
_PATIENCE = 3
_probes: dict[tuple[asyncio.AbstractEventLoop, str], Probe] = {}


def _key_of(session: Session) -> tuple[asyncio.AbstractEventLoop, str]:
    return asyncio.get_running_loop(), session.backend.settings.identity()


class Probe:
    """One answer, less what the placements that share it have claimed. `capacity` is None if the cluster cannot say."""

    def __init__(self, session: Session, timeout: float) -> None:
        self.capacity: Capacity | None = None
        self._key = _key_of(session)
        self.expires = float("inf")
        self.answered = spawn(self._ask(session, timeout), shared=True)

    @staticmethod
    async def of(session: Session, timeout: float) -> Probe:
        """Return a fresh probe, or raise why the cluster does not answer."""
        for key, old in list(_probes.items()):
            if old.expires < time.monotonic():
                _probes.pop(key, None)
        key = _key_of(session)
        probe = _probes[key] = _probes.get(key) or Probe(session, timeout)
        await asyncio.shield(probe.answered)
        return probe

    def latest(self) -> Probe:
        """Return the cluster's newest answer. Placements that waited for a slow cluster must meet in the same one."""
        newest = _probes.get(self._key, self)
        return self if newest.capacity is None else newest

    async def _ask(self, session: Session, timeout: float) -> None:
        patience = min(timeout / 2, _PATIENCE, session.backend.settings.retry_for)
        try:
            async with asyncio.timeout(timeout):
                try:
                    self.capacity = await session.call(session.backend.capacity, patience=patience)
                except Unsupported:
                    # A look-up still shows that the cluster is up and knows us.
                    order = submitter.Order(spec=JobSpec(), key=uuid.uuid4().hex, since=datetime.now(UTC))
                    await submitter.find(session, order, patience)
        except TimeoutError:
            raise Unavailable(f"gave no answer within {format_seconds(timeout)}") from None
        except GridError:
            raise
        except Exception as error:
            log.debug("Unexpected error in a probe", exc_info=True)
            raise Unavailable(f"gave an answer that could not be read ({type(error).__name__})") from error
        finally:
            # A cluster that failed is asked again by the next placement.
            self.expires = 0
        self.expires = time.monotonic() + _FRESH_SECONDS

    def claim(self, spec: JobSpec) -> None:
        """Take one job's resources out of the pool with the most room."""
        if self.capacity is None or not (fitting := self.capacity.fitting(spec)):
            return
        best = max(fitting, key=lambda pool: pool.room_for(spec) or 0)
        self.capacity = Capacity(tuple(_less(pool, spec) if pool is best else pool for pool in self.capacity.pools))


def _less(pool: Pool, spec: JobSpec) -> Pool:
    def left(free: int | None, each: int | None) -> int | None:
        return None if free is None else max(free - (each or 0) * spec.ranks, 0)

    return replace(
        pool,
        free_cpus=left(pool.free_cpus, spec.cpus or 1),
        free_gpus=left(pool.free_gpus, spec.gpus),
        free_memory=left(pool.free_memory, spec.memory),
    )
