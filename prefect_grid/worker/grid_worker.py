"""The worker of type `grid`: each flow run becomes a job on the pool's cluster."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Coroutine
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from uuid import UUID

from prefect.client.schemas import filters
from prefect.client.schemas.objects import FlowRun, StateType, WorkerStatus
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import InfrastructureNotAvailable, InfrastructureNotFound, ObjectNotFound
from prefect.workers.base import BaseWorker, BaseWorkerResult

from gridjobs import GridError, InvalidSettings, JobHandle, JobNotFound, JobStatus
from gridjobs.engine.running import ClusterClient, Record, Run, RunOptions, Turn, now, spawn
from prefect_grid.runtime.caller import origin_of
from prefect_grid.runtime.clusters import host_of, is_in_reach
from prefect_grid.server import states
from prefect_grid.server.api import Server
from prefect_grid.server.records import TASK, WORKER, Document
from prefect_grid.worker.job_variables import GridJobConfiguration, GridVariables
from prefect_grid.worker.run_and_job import PendingReporter, RunAndJob

if TYPE_CHECKING:
    from anyio.abc import TaskStatus


def _any_of(*types: StateType) -> filters.FlowRunFilterState:
    return filters.FlowRunFilterState(type=filters.FlowRunFilterStateType(any_=list(types)))


_UNDER_WAY = _any_of(StateType.PENDING, StateType.RUNNING, StateType.PAUSED, StateType.CANCELLING)
_BROKEN_OFF = _any_of(StateType.CRASHED, StateType.FAILED)
# How far back to look for runs that broke off while no worker was watching.
_LOOK_BACK = timedelta(days=7)
_DEFERRED = filters.FlowRunFilterState(name=filters.FlowRunFilterStateName(any_=[states.DEFERRED]))


class GridWorkerResult(BaseWorkerResult):
    """`status_code` is always 0: the worker has set the run's state itself, in better words than a code."""


class _Reporter(PendingReporter):
    """Also notes the job's handle, as soon as there is one."""

    def __init__(self, paired: RunAndJob, document: Document, submitted: asyncio.Future[JobHandle]) -> None:
        super().__init__(paired, document)
        self._submitted = submitted

    async def changed(self, cluster: str, status: JobStatus) -> None:
        if status.handle.refs and not self._submitted.done():
            self._submitted.set_result(status.handle)
        await super().changed(cluster, status)


def _record(document: Document) -> Record:
    return Record.from_dict(document.contents.record or {})


class GridWorker(BaseWorker[GridJobConfiguration, GridVariables, GridWorkerResult]):
    type = "grid"
    job_configuration = GridJobConfiguration
    job_configuration_variables = GridVariables
    _display_name = "Grid"
    _description = "Run each flow run as a job on Slurm, Google Batch, TES or another cluster that gridjobs reaches."

    async def setup(self) -> None:
        self._server = await Server().__aenter__()
        self._watching: dict[asyncio.Task[Any], UUID] = {}
        self._adopting: asyncio.Task[None] | None = None
        self._just_started = True
        self._others: set[str] = set()
        await super().setup()

    async def teardown(self, *exc_info: Any) -> None:
        """Stop watching, and leave the jobs for the next worker."""
        try:
            await super().teardown(*exc_info)
        finally:
            tasks = [*self._watching, *filter(None, [self._adopting])]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._server.__aexit__()

    def _tend(self, flow_run: FlowRun, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # A task of its own, as anyio would cancel the core's clean-up again at each await.
        task = spawn(work)
        self._watching[task] = flow_run.id
        task.add_done_callback(self._watching.pop)
        return task

    def _tended(self, flow_run: FlowRun) -> RunAndJob:
        return RunAndJob(self._server, flow_run.id, self.get_flow_run_logger(flow_run))

    async def run(
        self, flow_run: FlowRun, configuration: GridJobConfiguration, task_status: TaskStatus[Any] | None = None
    ) -> GridWorkerResult:
        # A run that is resumed or rescheduled comes here again, with a new state.
        document = Document.new(self._server, flow_run.id, WORKER, str(flow_run.state_id))
        submitted: asyncio.Future[JobHandle] = asyncio.get_running_loop().create_future()
        paired = self._tended(flow_run)
        following = self._tend(flow_run, self._follow(paired, flow_run, configuration, document, submitted))
        either: list[asyncio.Future[Any]] = [following, submitted]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not submitted.done():
            if following.exception() and flow_run.run_count:
                # Prefect crashes the run, whose earlier try may have left jobs for this one.
                self._tend(flow_run, self._logging_errors(flow_run, paired.cancel_leftovers(crashed=True)))
            following.result()
        handle = str(submitted.result()) if submitted.done() else "none"
        if task_status is not None:
            task_status.started(handle)
        await asyncio.shield(following)
        # Apart from this call, so that a run without a job does not count against --limit.
        self._tend(flow_run, self._logging_errors(flow_run, paired.keep_while_deferred()))
        return GridWorkerResult(identifier=handle, status_code=0)

    async def _follow(
        self,
        paired: RunAndJob,
        flow_run: FlowRun,
        configuration: GridJobConfiguration,
        document: Document,
        submitted: asyncio.Future[JobHandle],
    ) -> None:
        async def reconnect(_: str) -> ClusterClient:
            return await (await self._configuration(flow_run)).connect(self._server)

        document.contents.worker = self.name
        async with await configuration.connect(self._server) as cluster:
            paired.home = cluster
            # The flow sends its own log, so copying the job's output would show each line twice.
            options = RunOptions(queue_timeout=configuration.queue_timeout or None, log_limit=0)
            reporter = _Reporter(paired, document, submitted)
            url = cluster.settings.url
            for other in document.contents.clusters.keys() - {url}:
                raise InvalidSettings(f"it is on {other}, but the job variable `cluster` now says {url}")
            document.contents.clusters[url] = host_of(cluster)
            turn = Turn(label=flow_run.name, origin=origin_of([flow_run]))
            run = Run(configuration.spec_for(cluster), {url: cluster}, options, document, turn, reporter)
            await paired.follow_job(run, document, reconnect, reschedules=configuration.reschedules)
            await reporter.flush()

    async def _configuration(self, flow_run: FlowRun) -> GridJobConfiguration:
        return await self._server.call(
            lambda client: GridJobConfiguration.resolve_for_flow_run(
                flow_run, client=client, work_pool=self.work_pool, worker_name=self.name, worker_id=self.backend_id
            )
        )

    async def _logging_errors(self, flow_run: FlowRun, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except Exception as error:
            self.get_flow_run_logger(flow_run).warning("Cannot look after this flow run's job just now: %s", error)

    async def sync_with_backend(self) -> None:
        """Also, at the start and with each heartbeat, pick up the jobs that no worker is watching."""
        await super().sync_with_backend()
        if self._work_pool is not None and (self._adopting is None or self._adopting.done()):
            self._adopting = spawn(self._adopt_all())

    async def _runs_in(self, state: filters.FlowRunFilterState, **more: Any) -> list[FlowRun]:
        queues = filters.WorkQueueFilter(name=filters.WorkQueueFilterName(any_=sorted(self._work_queues)))
        return await self._server.pages(
            lambda client, offset: client.read_flow_runs(
                flow_run_filter=filters.FlowRunFilter(state=state, **more),
                work_pool_filter=filters.WorkPoolFilter(id=filters.WorkPoolFilterId(any_=[self.work_pool.id])),
                work_queue_filter=queues if self._work_queues else None,
                sort=FlowRunSort.ID_DESC,
                offset=offset,
            )
        )

    async def _adopt_all(self) -> None:
        try:
            workers = await self._server.pages(
                lambda client, offset: client.read_workers_for_work_pool(self.work_pool.name, offset=offset)
            )
            others = {worker.name for worker in workers if worker.status == WorkerStatus.ONLINE} - {self.name}
            runs = [*await self._runs_in(_UNDER_WAY), *await self._runs_in(_DEFERRED)]
            if self._just_started or self._others - others:
                since: Any = now() - _LOOK_BACK
                runs += await self._runs_in(_BROKEN_OFF, end_time=filters.FlowRunFilterEndTime(after_=since))
            for flow_run in runs:
                if flow_run.id not in (*self._watching.values(), *self._submitting_flow_run_ids):
                    await self._consider(flow_run, others)
            self._just_started, self._others = False, others
        except Exception as error:
            self._logger.warning("Cannot look for jobs that no worker is watching: %s", error)

    async def _consider(self, flow_run: FlowRun, others: set[str]) -> None:
        documents = list((await Document.all_of(self._server, flow_run.id, WORKER)).values())

        def is_ours(document: Document) -> bool:
            # A worker that has just been replaced still counts as online. Two watchers do no harm; two submitters do.
            watch_only = all(job.handle for job in _record(document).open)
            unwatched = document.contents.worker not in others or (self._just_started and watch_only)
            return unwatched and all(map(is_in_reach, document.contents.clusters.values()))

        live = [document for document in documents if _record(document).open]
        if not documents or not all(map(is_ours, live or documents)) or flow_run.id in self._watching.values():
            return
        if flow_run.state is not None and flow_run.state.is_final():
            # A job that was never sent is not wanted any more.
            live = [document for document in live if all(job.handle for job in _record(document).open)]
            tasks = [] if live else (await Document.all_of(self._server, flow_run.id, TASK)).values()
            if any(task.contents.awaited and task.unstopped for task in tasks):
                self._tend(flow_run, self._logging_errors(flow_run, self._clear_up(flow_run)))
        if not live and flow_run.state_type in (StateType.PENDING, StateType.RUNNING):
            # A worker may have stopped between seeing the job end and saying so.
            live = documents
        if live or states.is_deferred(flow_run) or states.is_cancelled(flow_run):
            self._tend(flow_run, self._logging_errors(flow_run, self._adopt(flow_run, live)))

    async def _clear_up(self, flow_run: FlowRun) -> None:
        paired = self._tended(flow_run)
        with contextlib.suppress(GridError, ObjectNotFound):
            paired.home = await (await self._configuration(flow_run)).connect(self._server)
        if (latest := await paired.read()) and latest.state_id == flow_run.state_id:
            await paired.cancel_leftovers(crashed=flow_run.state_type is StateType.CRASHED)

    async def _adopt(self, flow_run: FlowRun, documents: list[Document]) -> None:
        paired = self._tended(flow_run)
        for document in documents:
            self.get_flow_run_logger(flow_run).info("Worker %r takes over this flow run's job", self.name)
            submitted: asyncio.Future[JobHandle] = asyncio.get_running_loop().create_future()
            await self._follow(paired, flow_run, await self._configuration(flow_run), document, submitted)
        await paired.keep_while_deferred()

    async def kill_infrastructure(
        self, infrastructure_pid: str, configuration: GridJobConfiguration, grace_seconds: int = 30
    ) -> None:
        """Cancel a job by its handle. The cluster decides how long it has to stop."""
        try:
            async with await configuration.connect(self._server) as cluster:
                await cluster.cancel(infrastructure_pid)
        except JobNotFound as error:
            raise InfrastructureNotFound(str(error)) from error
        except GridError as error:
            raise InfrastructureNotAvailable(str(error)) from error
