"""Keeps a flow run's state and its job in step, for the worker."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any
from uuid import UUID

from prefect.client.schemas.objects import FlowRun, State
from prefect.exceptions import ObjectNotFound
from prefect.states import AwaitingRetry, Cancelled, Crashed, InfrastructurePending, Scheduled, Submitting

from gridjobs import Cause, GridError, JobState, JobStatus
from gridjobs.engine.running import (
    ClusterClient,
    Done,
    Reconnect,
    Reporter,
    Run,
    Wait,
    drive,
    finish,
    first_of,
    forever,
    happened,
    now,
    watch,
)
from prefect_grid.runtime.cancelling import cancel_documented, cancel_recorded, listed
from prefect_grid.runtime.clusters import reached
from prefect_grid.server import states
from prefect_grid.server.api import Server
from prefect_grid.server.artifacts import ArtifactReporter
from prefect_grid.server.records import TASK, Document

# A running flow hears of its cancellation itself, and needs this long to stop its tasks and run its hooks.
_CANCEL_GRACE_SECONDS = 120
# Closer to its time than this, some worker may be starting the run already.
_ABOUT_TO_WAKE = timedelta(seconds=30)


class RunAndJob:
    """One flow run, as the worker sees it."""

    def __init__(self, server: Server, flow_run_id: UUID, logger: Any) -> None:
        self.server = server
        self.id = flow_run_id
        self.logger = logger
        # The cluster that the run's own job is on, once that is known.
        self.home: ClusterClient | None = None

    async def read(self) -> FlowRun | None:
        try:
            return await self.server.call(lambda client: client.read_flow_run(self.id))
        except ObjectNotFound:
            return None

    async def set_state(self, state: State[Any], *, force: bool = False) -> None:
        with contextlib.suppress(ObjectNotFound):
            await self.server.call(lambda client: client.set_flow_run_state(self.id, state, force=force))

    async def _history(self) -> list[State[Any]]:
        history = await self.server.call(lambda client: client.read_flow_run_states(self.id))
        return sorted(history, key=lambda state: state.timestamp)

    async def _was_started_again(self, slot: str) -> bool:
        """Return whether a worker has taken the run again since it did for `slot`, the state that it then had."""
        history = await self._history()
        start = next((n for n, state in enumerate(history) if str(state.id) == slot), 0)
        return sum(state.name == "Pending" for state in history[start + 1 :]) > 1

    async def follow_job(
        self, run: Run, document: Document, reconnect: Reconnect, advice_on: Callable[[str], str], *, reschedules: bool
    ) -> None:
        """See the flow run's job to its end, and give the run the state that this calls for.

        `advice_on` returns what a failure's message says about Prefect's API.
        """

        async def never() -> bool:
            return False

        done = await first_of(drive(run, should_cancel=never, reconnect=reconnect), self._until_cancelled())
        if done is None:
            await run.cancel()
            done = await drive(run, should_cancel=never)
        await self._conclude(done, document.contents.slot, reschedules, advice_on)
        await self._see_to_tasks(document.contents.slot)

    async def _until_cancelled(self) -> Done | None:
        since = None
        async with contextlib.aclosing(self.server.following([self.id])) as news:
            async for (run,) in news:
                if not states.is_cancelled(run):
                    continue
                if run is None or run.state is None or run.state.is_cancelled():
                    break
                if since is None:
                    since = time.monotonic()
                    before = [state for state in await self._history() if not state.is_cancelling()]
                    if not before or before[-1].is_pending():
                        break
                if time.monotonic() - since > _CANCEL_GRACE_SECONDS:
                    break
        return None

    async def _conclude(self, done: Done, slot: str, reschedules: bool, advice_on: Callable[[str], str]) -> None:
        succeeded = done.outcome.state is JobState.SUCCEEDED
        run = await self.read()
        if run is None or run.state is None:
            return
        if states.is_cancelled(run):
            await self.finish_cancelling(run)
            return
        # Once the flow has begun, such an error may be of a server that its own code calls.
        if not succeeded and run.state.is_pending() and (advice := advice_on(done.message)):
            done = replace(done, message=f"{advice}\n{done.message}")
        if not succeeded:
            self.logger.warning("%s", done.message)
        retrying_in_the_job = run.state.is_scheduled() and run.empirical_policy.retry_type == "in_process"
        if run.state.is_scheduled() or run.state.is_paused():
            cut_short = not succeeded and (retrying_in_the_job or not states.goes_on_elsewhere(run))
        else:
            # The job's own process may have reported a crash first, but it cannot know the cause.
            cut_short = not run.state.is_final() or (run.state.is_crashed() and not succeeded)
        if cut_short and not await self._was_started_again(slot):
            unreported = f"{done.message}, but the flow run did not finish. Does the job reach PREFECT_API_URL?"
            message = unreported if succeeded else done.message
            await self.set_state(Crashed(message=message), force=run.state.is_crashed())
            if reschedules and done.outcome.cause is Cause.PREEMPTED:
                # Prefect's runner does this only if it is quicker than the flow's process, which Slurm signals too.
                await self.set_state(AwaitingRetry(message="The job was preempted."))

    async def _see_to_tasks(self, slot: str) -> None:
        """Deal with the jobs that the run's tasks still have, now that its process is gone."""
        run = await self.read()
        if run is None or run.state is None or states.is_cancelled(run) or states.is_deferred(run):
            return
        if run.state.is_crashed() or (run.state.is_final() and not await self._was_started_again(slot)):
            await self.cancel_leftovers(crashed=run.state.is_crashed())
        elif not run.state.is_final():
            documents = (await Document.all_of(self.server, self.id, TASK)).values()
            if kept := listed(job for document in documents for job in document.unstopped):
                self.logger.info("The flow run will be tried again, so its tasks' jobs are left for it: %s", kept)

    async def cancel_leftovers(self, *, crashed: bool) -> None:
        """A flow that got to its end may have meant to leave the jobs that no task waits for."""
        documents = (await Document.all_of(self.server, self.id, TASK)).values()
        left = [document for document in documents if document.live and (crashed or document.contents.awaited)]
        if named := listed(job for document in left for job in document.unstopped):
            self.logger.warning("The flow run will not be tried again, so its tasks' jobs are cancelled: %s", named)
        await cancel_documented(self.server, left, Reporter(self.logger), self.home)

    async def finish_cancelling(self, run: FlowRun | None) -> None:
        await cancel_recorded(self.server, self.id, Reporter(self.logger), self.home)
        if run is not None and run.state is not None and run.state.is_cancelling():
            await self.set_state(Cancelled(message="The flow run and its job were cancelled."))

    async def keep_while_deferred(self) -> None:
        """Do what a flow run with no process cannot: wake it when its job ends, and cancel its jobs with it."""
        run = await self.read()
        if run is not None and states.is_deferred(run):
            await first_of(self._wake_when_due(run), self._until_changed(run))
            run = await self.read()
        elif run is None or run.state is None or run.state.is_final():
            return
        if run is not None and states.is_cancelled(run):
            await self.finish_cancelling(run)

    async def _until_changed(self, run: FlowRun) -> None:
        async with contextlib.aclosing(self.server.following([self.id])) as news:
            async for (latest,) in news:
                if latest is None or latest.state_id != run.state_id:
                    return

    async def _wake_when_due(self, run: FlowRun) -> None:
        documents = (await Document.all_of(self.server, self.id, TASK)).values()
        await first_of(forever(), *(self._until_due(each) for each in documents if each.contents.deferred))
        latest = await self.read()
        due = run.next_scheduled_start_time
        if latest is not None and latest.state_id == run.state_id and due and due > now() + _ABOUT_TO_WAKE:
            await self.set_state(Scheduled(scheduled_time=now(), message="The job has news."))
        await forever()

    async def _until_due(self, document: Document) -> None:
        wait = replace(Wait.from_dict(document.contents.deferred or {}), log_limit=0)
        addresses = {job.cluster: document.contents.clusters[job.cluster] for job in wait.jobs}
        try:
            async with reached(addresses, self.server, self.home) as clusters:
                news = await watch(wait, clusters, Reporter(self.logger))
            # A job that is unknown here may be on a cluster that only the flow's own host reaches by that URL.
            if all(status.state is not JobState.LOST for status in news.statuses.values()):
                return
        except GridError as error:
            self.logger.info("The flow run will wake on its own schedule, as %s", error)
        await forever()


class PendingReporter(ArtifactReporter):
    """Also shows why a flow run's job is queued, as the run's state."""

    def __init__(self, paired: RunAndJob, document: Document) -> None:
        super().__init__(paired.logger, paired.server, paired.id, None, document.contents.shown)
        self._tended = paired

    async def changed(self, cluster: str, status: JobStatus) -> None:
        if status.state is JobState.QUEUED:
            await finish(self._show_pending(f"Job {status.handle.id} on {cluster} {happened(status)}"))
        await super().changed(cluster, status)

    async def _show_pending(self, message: str) -> None:
        run = await self._tended.read()
        if run is None or run.state is None or not run.state.is_pending() or run.state.message == message:
            return
        pending: State[Any] = InfrastructurePending(message=message)
        if run.state.name == pending.name:
            # The server takes a new message only with a new name, and force could overwrite Running or Cancelling.
            await self._tended.set_state(Submitting(message=message))
        await self._tended.set_state(pending)
