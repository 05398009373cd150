"""Takes a task one step on. Every step may be made by another process, and may be cut off anywhere."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta

from gridjobs.client import arrays, submitter
from gridjobs.client.inner import ClusterClient
from gridjobs.concurrency import each
from gridjobs.lifecycle import (
    caching,
    chores,
    delivering,
    ending,
    large_values,
    resuming,
    starting,
    stopping,
    verdict,
    webhook,
)
from gridjobs.lifecycle.ledger import Ledger
from gridjobs.lifecycle.policy import RunOptions
from gridjobs.lifecycle.record import VERSION, JobEntry, MemoryStore, Record, RecordStore, Turn, now
from gridjobs.lifecycle.report import Reporter
from gridjobs.lifecycle.steps import Done, News, Wait, Watched
from gridjobs.lifecycle.task import Task
from gridjobs.model import JobHandle, JobSpec, JobState, JobStatus, Outcome
from gridjobs.model.errors import GridError, InvalidSpec
from gridjobs.shipping.snapshot import Snapshot

_NEED_AN_OWNER = ("timeout", "queue_timeout", "resubmit", "checkpoint", "webhook", "cache", "right_size")
_PATIENCE = 10


class Run:
    """One task. With `detach` it is done, in the state `queued`, as soon as its jobs are submitted.

    With `only_finish`, the jobs in the record are seen to their end and none is added, so any spec will do.
    """

    def __init__(
        self,
        spec: JobSpec,
        clusters: Mapping[str, ClusterClient],
        options: RunOptions | None = None,
        store: RecordStore | None = None,
        turn: Turn | None = None,
        reporter: Reporter | None = None,
        *,
        detach: bool = False,
        only_finish: bool = False,
        code: Snapshot | None = None,
    ) -> None:
        self.clusters = clusters
        self.reporter = reporter or Reporter()
        self._options = options or RunOptions()
        self._turn = turn or Turn()
        self._task = Task(spec, clusters, self._options, self._turn, code)
        self._store = store or MemoryStore()
        self._detach = detach
        self._only_finish = only_finish
        self._ledger: Ledger | None = None
        self._is_new_try = False
        specs = self._task.specs.values()
        self.reporter.hide(secret.get_secret_value() for each_spec in specs for secret in each_spec.secrets.values())
        if detach:
            owned = [name for name in _NEED_AN_OWNER if getattr(self._options, name) is not None]
            if owned := owned or ["outputs" for each_spec in specs if each_spec.outputs]:
                raise InvalidSpec(f"{owned[0]} needs a task that waits for the job")
            for name, cluster in clusters.items():
                submitter.refuse_if_unattended(cluster.backend, self._task.specs[name])

    async def advance(self, news: News | None = None) -> Wait | Done:
        """Do all that can be done now. Raises the cluster's refusal if the task could start no job at all."""
        ledger = await self._open()
        record = ledger.record
        for job in record.open:
            if job.stop is None:
                self._task.cluster(job)
        await self._catch_up(record, news or News())
        if self._is_new_try:
            chores.begin_anew(record)
            self._is_new_try = False
        refusals: list[GridError | None] = []
        while True:
            self._mark_stops(record)
            await stopping.carry_out(ledger, self.clusters, self.reporter, confirm=True)
            closed = await self._close_ended(ledger)
            if record.plan is None and not record.open:
                await starting.plan(self._task, record, self.reporter)
            elif not closed and (jobs := starting.due(self._task, record)):
                if self._would_mix(record, jobs) or await starting.look_back(self._task, record, self.reporter):
                    continue
                refusals += await each(lambda job: starting.submit(self._task, ledger, job, self.reporter), jobs, 64)
            elif not closed:
                break
        await each(self._keep_up, record.open)
        await self._announce(record)
        await ledger.shelve()
        await ledger.save()
        if self._detach and record.open and all(job.handle and not (job.stop or job.chore) for job in record.open):
            return self._detached(record)
        if record.open:
            return self._wait(record)
        await delivering.let_go(self._task, record)
        if record.checkpoints:
            finished = verdict.has_succeeded(record, self._options)
            await resuming.let_go(self._task, record, self.reporter, finished=finished)
        errors = [error for error in refusals if error]
        if errors and not any(job.handle or job.cached for job in record.current):
            if len({str(error) for error in errors}) == 1:
                raise errors[0]
            raise type(errors[-1])("No cluster took the job:" + "".join(f"\n  {error}" for error in errors))
        done = await verdict.conclude(record, self._options, self.clusters, self.reporter)
        if done.is_function:
            return replace(done, whole_result=await large_values.read_in(done.outcome.result, record, self.clusters))
        return done

    async def cancel(self) -> None:
        """Cancel the task's jobs, also one whose submit was cut off. Call it only once `advance` has returned."""
        if self._ledger is None:
            await stopping.cancel_task(self._store, self.clusters, self.reporter)
        else:
            await stopping.cancel_all(self._ledger, self.clusters, self.reporter)
            await resuming.let_go(self._task, self._ledger.record, self.reporter, finished=False)

    async def _open(self) -> Ledger:
        if self._ledger is not None:
            return self._ledger
        turn, data = self._turn, await self._store.load()
        record = Record.from_dict(data) if data else Record.new(turn)
        ledger = Ledger(record, self._store)
        if record.generation == turn.generation and record.try_id != turn.try_id:
            await ledger.recall()
        if record.version < VERSION:
            self._migrate(record)
        if record.generation != turn.generation:
            self._start_over(record)
        elif self._only_finish:
            await self._give_up_the_unsent(record)
        elif record.try_id != turn.try_id and not self._same_elements(record):
            self.reporter.warning("The array has other elements than in the last try, so the task starts over")
            self._start_over(record)
        elif record.try_id != turn.try_id:
            self._inherit(record)
        if not data or (not self._only_finish and (record.try_id, record.generation) != (turn.try_id, turn.generation)):
            timeout = self._options.timeout
            record.deadline = None if timeout is None else now() + timedelta(seconds=timeout)
            record.try_id, record.generation, record.announced = turn.try_id, turn.generation, []
            self._is_new_try = True
        self._ledger = ledger
        return ledger

    async def _give_up_the_unsent(self, record: Record) -> None:
        if record.plan is None:
            raise GridError("The task has no jobs to finish")
        for job in record.open:
            if job.handle is None and job.sent_at is not None and not job.ended:
                await stopping.look_for(job, self._task.cluster(job))
        stopping.mark([job for job in record.open if job.handle is None or job.chore], "cancelled")

    def _migrate(self, record: Record) -> None:
        """Version 1 kept nothing of the spec, so today's has to do for the jobs that it sent."""
        for job in record.jobs:
            if job.cluster in self.clusters and (job.sent_at or job.handle):
                self._task.note_ending(record, job)
        record.version, record.subject = VERSION, self._task.subject

    def _would_mix(self, record: Record, due: list[JobEntry]) -> bool:
        """Plan anew, and say so, if new jobs would carry on work that was begun on other data."""
        task = self._task
        if record.subject == task.subject:
            return False
        if not (task.is_piecewise or any(job.indices is not None for job in due)):
            record.subject = task.subject
            return False
        if not any(job.handle or job.sent_at for job in record.current):
            record.jobs, record.plan = [job for job in record.jobs if job.epoch != record.epoch or job.chore], None
            return True
        what = "The task's rows, arguments, variables or inputs have changed"
        if record.changed_in == record.try_id:
            raise InvalidSpec(f"{what} again while it ran; they must stay the same from one visit to the next")
        self.reporter.warning(f"{what} since its earlier jobs, so it starts over")
        record.changed_in = record.try_id
        self._start_over(record)
        return True

    def _start_over(self, record: Record) -> None:
        record.jobs = [job for job in record.jobs if not job.ended]
        for job in record.jobs:
            job.closed, job.stop, job.not_before = False, None, None
        stopping.mark(record.jobs, "cancelled")
        record.epoch, record.plan, record.readiness, record.pages = record.epoch + 1, None, {}, {}
        self._task.shipments.clear()

    def _same_elements(self, record: Record) -> bool:
        first = [job for job in record.current if job.replica == 0 and job.cluster in self.clusters]
        if not first:
            return True
        array = self._task.base(first[-1].cluster).array
        return verdict.units(record, 0).keys() == set(array.indices if array else [None])

    def _inherit(self, record: Record) -> None:
        if verdict.has_succeeded(record, self._options):
            return
        for job in record.jobs:
            job.redo |= bool(job.chore and job.ended)
        if not any(job.handle or job.sent_at for job in record.current):
            # Nothing was ever started, so the clusters are worth asking again.
            record.jobs, record.plan = [job for job in record.jobs if job.epoch != record.epoch or job.chore], None
        won = {number for number, replica in verdict.finished(record, self._options).items() if replica.succeeded}
        for replica in {job.replica for job in record.current} - won:
            for job, item in verdict.units(record, replica).values():
                if item.state is not JobState.SUCCEEDED:
                    job.closed, job.redo, job.not_before = False, True, None
                    job.stop_by = job.stop and now() + stopping.STOP_GRACE

    async def _catch_up(self, record: Record, news: News) -> None:
        async def update(job: JobEntry) -> None:
            assert job.handle is not None
            status = news.statuses.get(job.number)
            status = status if status and arrays.is_about(status, job.handle) else None
            job.has_results = status is not None and job.number in news.with_results
            job.started |= job.number in news.started or (status is not None and status.state is not JobState.QUEUED)
            if status is not None and status.state.ended:
                job.status = status
            elif job.stop is None and (job.redo or _is_overdue(job)):
                await self._look_afresh(job, job.handle)

        await each(update, [job for job in record.open if job.handle and not job.ended], limit=1000)

    async def _look_afresh(self, job: JobEntry, handle: JobHandle) -> None:
        """Only a status of this moment is good enough to replace or cancel a job by."""
        cluster = self._task.cluster(job)
        try:
            status = await cluster.status(handle, min(_PATIENCE, cluster.settings.retry_for))
        except GridError:
            return
        job.started |= status.state is not JobState.QUEUED
        # A success is left to the wait, which shows the job's output.
        if status.state.ended and status.state is not JobState.SUCCEEDED:
            job.status = status
        elif job.redo:
            job.redo = False
            self.reporter.info(f"Found job {handle.id} of an earlier try on {job.cluster}")
        is_default = self._options.queue_timeout is None
        if _is_overdue(job) and is_default and cluster.backend.is_safely_queued(status):
            job.queue_deadline = now() + timedelta(seconds=job.queue_timeout or 0)
        elif _is_overdue(job):
            if status.reason:
                self.reporter.warning(f"Job {handle.id} is still queued at its queue_timeout: {status.reason}")
            stopping.mark([job], "queue_timeout")

    def _mark_stops(self, record: Record) -> None:
        options, moment = self._options, now()
        live = [job for job in record.open if job.epoch == record.epoch]
        if record.deadline is not None and record.deadline <= moment:
            # The waiter cancels at the deadline too, and may have been first.
            for job in live:
                cancelled = job.status is not None and job.status.state is JobState.CANCELLED
                job.stop, job.redo = job.stop or ("timeout" if cancelled else None), False
            stopping.mark(live, "timeout")
        stopping.mark([job for job in live if job.sent_at is None and _is_overdue(job)], "queue_timeout")
        ends = [replica.succeeded for replica in verdict.finished(record, options).values()]
        if any(ends) if options.succeed_when == "first" else not all(ends) and options.on_replica_failure == "cancel":
            stopping.mark(live, "decided")

    async def _close_ended(self, ledger: Ledger) -> bool:
        record = ledger.record
        ended = [job for job in record.open if job.ended and job.epoch == record.epoch and not job.chore]
        ended = [job for job in ended if job.not_before is None or job.not_before <= now()]
        fresh = [job for job in ended if not job.collected]
        await each(lambda job: ending.collect(self._task, job, self.reporter, self._only_finish), fresh, limit=256)
        before = len(record.open), record.jobs_made
        for job in record.open:
            if (job.chore or job.epoch != record.epoch) and job.ended:
                job.closed = True
            elif not job.ended and job.stop_by is not None and job.stop_by <= now():
                await ledger.recall(job.replica)
                self._abandon(job)
        latest = {replica: verdict.units(record, replica, backlog=False) for replica in {job.replica for job in ended}}
        for job in ended:
            if job.collected:
                await self._close(ledger, job, latest[job.replica])
        return before != (len(record.open), record.jobs_made)

    async def _close(self, ledger: Ledger, job: JobEntry, latest: verdict.Units) -> None:
        record = ledger.record
        if not self._only_finish:
            ending.follow_up(self._task, record, job, latest, self.reporter)
        if any(
            other.replica == job.replica and not other.closed and other is not job for other in reversed(record.jobs)
        ):
            job.redo, job.closed = False, True
            return
        await ledger.recall(job.replica)
        job.redo, job.closed = False, True
        keeper = (
            caching.Keeper(self._task, record, job, self.reporter)
            if self._options.cache and not self._only_finish
            else None
        )
        if (replica := verdict.replica_of(record, job.replica, self._options)).succeeded:
            job.closed = False
            job.closed = await delivering.fetch_outputs(self._task, record, job, self.reporter, keeper)
        if not replica.succeeded or (job.closed and replica.status.failed_indices and self._options.outputs_on_failure):
            await delivering.salvage(self._task, record, job, self.reporter, keeper)
        if keeper and job.closed:
            await keeper.keep()

    def _abandon(self, job: JobEntry) -> None:
        """Give up on a job that will not be seen to end. It gets no successor, and the next try cancels it again."""
        cluster = self.clusters.get(job.cluster)
        handle = job.handle or JobHandle(cluster.settings.backend_name if cluster else "unknown")
        job.status, job.closed = job.status or JobStatus(handle=handle, state=JobState.QUEUED), True
        self.reporter.warning(f"Job {handle.id} on {job.cluster} has not been seen to stop; check it by hand")

    async def _keep_up(self, job: JobEntry) -> None:
        if not (job.needs_upkeep and job.handle and job.started) or job.stop or job.ended:
            return
        if job.upkeep_at is not None and job.upkeep_at > now():
            return
        session, options = self._task.cluster(job).session, self._task.native_options(job)
        try:
            times = [await session.once(functools.partial(session.backend.upkeep, r, options)) for r in job.handle.refs]
            job.upkeep_at = min((moment for moment in times if moment), default=None)
            job.needs_upkeep = job.upkeep_at is not None
        except GridError as error:
            self.reporter.warning(f"Could not look after job {job.handle.id}: {error}")
            job.upkeep_at = now() + timedelta(seconds=max(30, error.retry_after or 0))

    async def _announce(self, record: Record) -> None:
        if url := self._options.webhook:
            fresh = {n: r for n, r in verdict.finished(record, self._options).items() if n not in record.announced}
            label = self._turn.label
            await each(lambda r: webhook.announce(url, label, r, self.clusters, self.reporter), fresh.values())
            record.announced = [*record.announced, *fresh]

    def _wait(self, record: Record) -> Wait:
        several = len({job.replica for job in record.current}) > 1
        watched, times = [], []
        for job in record.open:
            times += [job.not_before, job.stop_by if not job.ended else None]
            if job.handle is None:
                times.append(None if job.stop or job.sent_at else job.queue_deadline)
            elif not job.ended and job.cluster in self.clusters:
                tended = job.needs_upkeep and not job.stop
                times.append(job.upkeep_at if tended else None)
                watched.append(
                    Watched(
                        number=job.number,
                        cluster=job.cluster,
                        handle=job.handle,
                        prefix=f"[{job.chore}] " if job.chore else f"[replica {job.replica}] " if several else "",
                        follow=job.epoch == record.epoch,
                        queue_deadline=None if job.started or job.stop else job.queue_deadline,
                        wake_on=(JobState.RUNNING,) if tended and not job.started else (),
                    )
                )
        stoppable = any(not job.stop and not job.ended for job in record.open)
        soonest = min((moment for moment in times if moment), default=None)
        return Wait(
            jobs=tuple(watched),
            until=soonest and max(soonest, now() + timedelta(seconds=0.05)),
            deadline=record.deadline if stoppable else None,
            log_limit=self._options.log_limit,
        )

    def _detached(self, record: Record) -> Done:
        jobs = tuple(
            job.status or JobStatus(handle=job.handle, name=job.name or "", state=JobState.QUEUED)
            for job in record.current
            if job.handle
        )
        handle = next(job.handle for job in record.open if job.handle)
        return Done(Outcome(state=JobState.QUEUED, handle=handle, jobs=jobs), f"Job {handle.id} is submitted")


def _is_overdue(job: JobEntry) -> bool:
    return job.queue_deadline is not None and job.queue_deadline <= now() and not job.started
