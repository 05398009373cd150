"""One call of a task: it runs on the core's shared loop, and its jobs follow the fate of the flow run."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar

import httpx
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import Abort, Pause, TerminationSignal

from gridjobs import GridError, JobSpec
from gridjobs.engine.running import (
    ClusterClient,
    Reconnect,
    Run,
    RunOptions,
    Turn,
    block_on,
    finish,
    first_of,
    forever,
    on_shared_loop,
    opened,
)
from prefect_grid.runtime import interrupts
from prefect_grid.runtime.caller import Caller
from prefect_grid.runtime.cancelling import listed
from prefect_grid.runtime.clusters import ClusterOrBlock, ClustersOrBlocks, Place, by_name, place_of, reach
from prefect_grid.runtime.ctrl_c import watch_for_ctrl_c
from prefect_grid.runtime.matching import Wish, wish_for
from prefect_grid.runtime.scope import Hold, Scope
from prefect_grid.server import states
from prefect_grid.server.api import BRIEFLY
from prefect_grid.server.artifacts import ArtifactReporter
from prefect_grid.server.records import Document

T = TypeVar("T")
_SIGNAL_SECONDS = 45
# Other threads get no signal, and must be gone within the 30 seconds that the runner gives the process.
_SIGNAL_SECONDS_IN_THREAD = 15


class _Stopped(Exception):
    """Carries Prefect's signals, which are no `Exception`s, from the shared loop to the caller."""

    def __init__(self, signal: BaseException) -> None:
        self.signal = signal


def blocking(work: Callable[[Call], Awaitable[T]]) -> T:
    call = Call(Caller.current())
    with call.signalling(at_ctrl_c=KeyboardInterrupt):
        return block_on(call.make(work), interrupted=call.interrupted)


async def awaiting(work: Callable[[Call], Awaitable[T]]) -> T:
    call = Call(Caller.current())
    # In an asyncio task, KeyboardInterrupt would break off the loop while others are cleaning up.
    with call.signalling(at_ctrl_c=asyncio.CancelledError):
        return await on_shared_loop(call.make(work), interrupted=call.interrupted)


def leave(run: FlowRun | None = None) -> _Stopped:
    """Return what ends a pass through the flow without touching the run's state."""
    return _Stopped(Pause(state=run.state if run else None))


class Call:
    scope: Scope

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self._document: Document | None = None
        self._leaving = False
        self._cancelled = False
        self._runner_will_signal = False
        self._in_main_thread = threading.current_thread() is threading.main_thread()
        self._press_seen = interrupts.press_already_seen()
        self._ctrl_c = False
        watch_for_ctrl_c(caller)

    async def make(self, work: Callable[[Call], Awaitable[T]]) -> T:
        self.scope = Scope.of(self.caller)
        async with self.scope.server:
            return await work(self)

    def beside(self) -> Call:
        """Return a call of the same caller, for work that it shares with others and that may outlive it."""
        other = copy.copy(self)
        other._document = None  # noqa: SLF001
        return other

    async def decides_as(self, other: Call) -> bool:
        """`should_cancel`, for shared work that has been interrupted because `other` was."""
        self._ctrl_c, self._leaving = other._ctrl_c, other._leaving
        return await self.should_cancel()

    @contextlib.contextmanager
    def signalling(self, at_ctrl_c: type[BaseException]) -> Iterator[None]:
        """Raise in the caller's thread what has stopped the call."""
        try:
            yield
        except (_Stopped, KeyboardInterrupt, asyncio.CancelledError) as error:
            if self._ctrl_c and self.caller.pooled:
                # Prefect's process pool hangs for good on anything but an Exception.
                raise GridError("The task was stopped by Ctrl-C") from None
            if isinstance(error, _Stopped):
                raise (at_ctrl_c() if self._ctrl_c else error.signal) from None
            raise

    def interrupted(self, error: BaseException) -> None:
        self._ctrl_c |= interrupts.is_pressed(self._press_seen)
        # An awaited task is only cancelled, but that happens while the signal is being handled further up.
        cause: BaseException | None = error
        while cause is not None and not self._leaving:
            self._leaving, cause = isinstance(cause, TerminationSignal), cause.__context__

    def reporter(
        self, document: Document | None = None, kind: type[ArtifactReporter] = ArtifactReporter
    ) -> ArtifactReporter:
        caller, shown = self.caller, document.contents.shown if document else {}
        flow_run_id = caller.flow_run_ids[-1] if caller.flow_run_ids else None
        reporter = kind(caller.logger, self.scope.server, flow_run_id, caller.task_run_id, shown)
        reporter.hide(self.scope.secrets)
        return reporter

    async def cluster(self, target: ClusterOrBlock) -> ClusterClient:
        return (await place_of(target, self.scope.server)).cluster

    def reconnect(self, on: ClustersOrBlocks) -> Reconnect:
        """Return how a wait picks up credentials that have been renewed in a saved block."""

        async def reconnect(name: str) -> ClusterClient:
            place = await place_of(by_name(on)[name], self.scope.server)
            return await reach(name, place.address, self.scope.server) if "block" in place.address else place.cluster

        return reconnect

    async def _places(self, on: ClustersOrBlocks) -> dict[str, Place]:
        return {name: await place_of(target, self.scope.server) for name, target in by_name(on).items()}

    async def wish(self, spec: JobSpec, on: ClustersOrBlocks, options: RunOptions) -> Wish:
        clusters = {name: place.cluster for name, place in (await self._places(on)).items()}
        return await wish_for(self.caller, spec, clusters, options, False, await self.scope.owners.of(self.caller))

    @contextlib.asynccontextmanager
    async def run(
        self,
        spec: JobSpec,
        on: ClustersOrBlocks,
        options: RunOptions,
        *,
        detach: bool = False,
        wish: Wish | None = None,
        reporter_type: type[ArtifactReporter] = ArtifactReporter,
    ) -> AsyncIterator[tuple[Run, Hold]]:
        """Give the life cycle of this call's job, joined to the record of an earlier try if there is one."""
        places = await self._places(on)
        wanted = {name: place.cluster for name, place in places.items()}
        wish = wish or await wish_for(
            self.caller, spec, wanted, options, detach, await self.scope.owners.of(self.caller)
        )
        async with self.scope.holding(self.caller, wish) as hold:
            self.scope.secrets.update(secret.get_secret_value() for secret in spec.secrets.values())
            document = self._document = hold.document
            document.hurry.clear()
            document.contents.awaited = not detach
            document.contents.clusters |= {name: place.address for name, place in places.items()}
            try_id = self.caller.try_id((document.contents.record or {}).get("try_id"))
            turn = Turn(try_id=try_id, label=self.caller.label, siblings=self.caller.map_id, origin=self.caller.origin)
            async with opened(wanted) as clusters:
                reporter, only_finish = self.reporter(document, reporter_type), wish.slot is not None
                try:
                    yield (
                        Run(spec, clusters, options, document, turn, reporter, detach=detach, only_finish=only_finish),
                        hold,
                    )
                finally:
                    await finish(self._wind_up(document, reporter))

    async def _wind_up(self, document: Document, reporter: ArtifactReporter) -> None:
        if self._cancelled:
            await reporter.show_cancelled()
        await reporter.flush(BRIEFLY if document.hurry.is_set() else None)
        if document.is_open:
            await document.write_if_possible()

    async def guarded(self, work: Coroutine[Any, Any, T], hold: Hold | None = None) -> T:
        """Do `work`, but cancel it at Ctrl-C, or when the flow run is cancelled or moves on.

        Prefect tells a task in another thread of none of these, and waits for that thread before the process ends.
        """
        stops = self._until_ctrl_c(), self._until_run_changes(), self._until_replaced(hold)
        try:
            result: Any = await first_of(work, *stops)
        finally:
            self.scope.interrupted |= self._ctrl_c
        if isinstance(result, _Stopped):
            if isinstance(result.signal, Abort) and self._runner_will_signal:
                # Ending first would keep the runner from calling the flow's hooks and marking the run Cancelled.
                await asyncio.sleep(_SIGNAL_SECONDS if self._in_main_thread else _SIGNAL_SECONDS_IN_THREAD)
            raise result
        value: T = result
        return value

    async def _until_ctrl_c(self) -> Any:
        # A process of a pool goes on to the tasks that were already queued for it.
        if not (self.caller.pooled and self.scope.interrupted):
            await self.scope.lookout.until_pressed(self._press_seen)
        self._ctrl_c = True
        return _Stopped(KeyboardInterrupt())

    async def _until_run_changes(self) -> Any:
        async with contextlib.aclosing(self.scope.server.following(self.caller.flow_run_ids)) as news:
            async for runs in news:
                if any(map(states.wants_no_jobs, runs)):
                    root = runs[0]
                    self._runner_will_signal = bool(root and root.deployment_id and root.state_name == "Cancelling")
                    return _Stopped(Abort("the flow run has been cancelled"))
                if runs and self._moved_on(runs[0]):
                    self._leaving = True
                    return leave(runs[0])
        return None

    async def _until_replaced(self, hold: Hold | None) -> Any:
        await (hold.replaced.wait() if hold else forever())
        self._leaving = True
        return leave()

    def _moved_on(self, run: FlowRun | None) -> bool:
        return states.goes_on_elsewhere(run) or (run is not None and run.run_count > self.caller.run_count)

    async def _runs(self) -> list[FlowRun | None]:
        try:
            return await self.scope.server.runs(self.caller.flow_run_ids)
        except httpx.HTTPError:
            return []

    async def run_is_cancelled(self) -> bool:
        return any(map(states.wants_no_jobs, await self._runs()))

    async def should_cancel(self) -> bool:
        """Decide, when a call is interrupted, whether the job goes with it or only the waiter is going away."""
        if self._document is not None:
            self._document.hurry.set()
        if self._ctrl_c:
            self.scope.announce_ctrl_c(self.caller)
            self._cancelled = True
            return True
        runs = await self._runs()
        goes_on = self._leaving or bool(runs and self._moved_on(runs[0]))
        self._cancelled = any(map(states.wants_no_jobs, runs)) or not goes_on
        if not self._cancelled:
            jobs = listed(self._document.live if self._document else ()) or "none yet"
            self.caller.logger.info("Leaving the job running, for the flow run to find if it goes on: %s", jobs)
        return self._cancelled
