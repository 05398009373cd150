"""Waits for a task's jobs, copies their output to its log, and cancels them when a person gives the task up."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
from collections.abc import AsyncIterator, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, Self

from airflow.triggers.base import TriggerEvent

from airflow_provider_grid.compat.calls import off_loop
from airflow_provider_grid.compat.triggers import CALLS_ON_KILL, shorten_collections
from airflow_provider_grid.connections.address import ClusterAddress
from airflow_provider_grid.connections.secrets import read_secret
from airflow_provider_grid.runtime.last_lines import RememberingReporter
from airflow_provider_grid.runtime.records import forget_if_ended
from airflow_provider_grid.runtime.task import GIVEN_UP, TaskReporter, TaskView
from airflow_provider_grid.triggers.base import GridTrigger
from airflow_provider_grid.triggers.progress import Journal, lay_out
from gridjobs.engine.running import ClusterClient, News, Wait, cancel_watched, client_of, first_of, spawn, watch

_CANCEL_SECONDS = 600
_KILL_SECONDS = 3


class _NewsEvent(TriggerEvent):
    """The news travels as JSON text: a job's result in it could otherwise upset the triggerer's serialisers."""

    def __repr__(self) -> str:
        """Airflow puts this into the task's log, and a large array's statuses would bury the job's output."""
        return str(self.payload["summary"])


def news_of(event: Mapping[str, Any]) -> News:
    return News.from_dict(json.loads(event["news"]))


def extras_of(event: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `record` that the trigger was given, its `place` and the `last_lines`; none from the first release."""
    extras: dict[str, Any] = json.loads(event.get("extras", "{}"))
    return extras


class GridJobTrigger(GridTrigger):
    """Fires with the `News` that ends a `Wait`."""

    _journal: Journal | None = None

    @classmethod
    def of(cls, wait: Wait, targets: Mapping[str, ClusterAddress], *, owned: bool, secrets: Iterable[str] = ()) -> Self:
        """`secrets` are the names of those to mask in the output. Jobs that are not `owned` are never cancelled."""
        used = {job.cluster: targets[job.cluster].to_dict() for job in wait.jobs}
        return cls(wait=wait.to_dict(), targets=used, owned=owned, secrets=sorted(set(secrets)))

    def hand_over(self, task: TaskView, last_event: Mapping[str, Any] | None, record: str | None = None) -> None:
        """On the worker: give the trigger its place in the output, and a record to bring back."""
        extras = {"place": None} if last_event is None else extras_of(last_event)
        # Without it, Airflow only has more to do.
        with contextlib.suppress(Exception):
            self.arguments["start"] = json.dumps(lay_out(task, extras["place"]))
        if record is not None:
            self.arguments["record"] = record

    @property
    def _task(self) -> TaskView | None:
        return TaskView(self.task_instance) if self.task_instance else None

    async def _cluster(self, name: str) -> ClusterClient:
        return client_of(await ClusterAddress(**self.arguments["targets"][name]).acluster())

    async def _open(self, clusters: dict[str, ClusterClient]) -> None:
        for name in self.arguments["targets"].keys() - clusters.keys():
            clusters[name] = await self.patiently(f"use {name}", functools.partial(self._cluster, name))

    async def _close(self) -> None:
        for cluster in self._clusters.values():
            await cluster.close()

    async def run(self) -> AsyncIterator[TriggerEvent]:
        try:
            async for event in super().run():
                yield event
        except asyncio.CancelledError:
            if not CALLS_ON_KILL:
                # Not for long, as a triggerer that shuts down cancels its triggers in the same way.
                await first_of(self.on_kill(), timeout=_KILL_SECONDS)
            raise

    async def wait(self) -> TriggerEvent:
        self._clusters: dict[str, ClusterClient] = {}
        self._journal = journal = Journal(self._task, self.log, json.loads(self.arguments.get("start", "null")))
        extras = {"record": self.arguments.get("record")}
        pulse = spawn(journal.pulse.keep())
        try:
            news = await self._watch(Wait.from_dict(self.arguments["wait"]), journal, extras)
            await journal.close()
        finally:
            pulse.cancel()
            journal.abandon()
            await self._close()
        summary = ", ".join(status.state for status in news.statuses.values()) or "no news"
        return _NewsEvent(
            payload={"news": json.dumps(news.to_dict()), "summary": summary, "extras": json.dumps(extras)}
        )

    async def _watch(self, wait: Wait, journal: Journal, extras: dict[str, Any]) -> News:
        reporter = RememberingReporter(journal, self._task)

        async def prepare() -> bool:
            await self._open(self._clusters)
            if self._task:
                shorten_collections()
            for source in self.arguments["secrets"]:
                read = functools.partial(off_loop, read_secret, source, "One of the task's secrets")
                reporter.hide([await self.patiently("mask the job's output", read)])
            await self.patiently("read its place in the output", journal.claim)
            return True

        # A triggerer that cannot get ready still wakes the worker in time, which keeps the deadlines.
        moments = [moment for moment in (wait.until, wait.deadline, *(j.queue_deadline for j in wait.jobs)) if moment]
        patience = max((min(moments) - datetime.now(UTC)).total_seconds(), 60) if moments else None
        if not await first_of(prepare(), timeout=patience):
            return News()
        from_the_start = not (await journal.load() or {}).get("positions")
        news = await watch(wait, self._clusters, reporter, journal, self._cluster)
        extras["place"] = place = await journal.load()
        saw_all = from_the_start and not (place or {}).get("capped")
        extras["last_lines"] = await reporter.last_lines(wait, news, self._clusters, saw_all=saw_all)
        return news

    async def on_kill(self) -> None:
        if self.arguments["owned"]:
            # Airflow cancels this method after a second, so the work is a task of its own.
            await asyncio.shield(spawn(first_of(self._cancel_if_given_up(), timeout=_CANCEL_SECONDS)))

    async def _cancel_if_given_up(self) -> None:
        if not await self.patiently("read the task's state", self._given_up):
            self.log.info("The jobs are left to the triggerer or try that has taken over")
            return
        await self._open(self._clusters)
        try:
            jobs = list(Wait.from_dict(self.arguments["wait"]).jobs)
            if await cancel_watched(jobs, self._clusters, TaskReporter(self.log, None)) and self._task:
                await off_loop(forget_if_ended, self._task.key)
        finally:
            await self._close()

    async def _given_up(self) -> bool:
        """Airflow also kills a trigger that another triggerer has taken over, whose task may have moved on since."""
        if self._task is None or self._journal is None:
            return False
        state = await off_loop(self._task.state)
        if state in GIVEN_UP:
            return True
        # A cleared task is soon scheduled again. Once its new try has begun, that deals with the jobs itself.
        return state in ("scheduled", "queued") and await self._journal.is_mine()
