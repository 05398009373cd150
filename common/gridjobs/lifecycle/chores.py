"""The jobs that get a cluster ready for a task's own: they are in its record, and waited for and cancelled alike."""

from __future__ import annotations

from gridjobs.backend import Shipment
from gridjobs.client import output, shipper
from gridjobs.client.chores import Readiness, chore_order
from gridjobs.lifecycle.ledger import Ledger
from gridjobs.lifecycle.record import JobEntry, Record, now
from gridjobs.lifecycle.report import Reporter
from gridjobs.lifecycle.task import Task
from gridjobs.lifecycle.verdict import LAST_LINES
from gridjobs.model.errors import Rejected

_DOING = {"probe": "asks a node for its Python", "build": "builds the environment"}


def busy_on(record: Record) -> set[str]:
    return {job.cluster for job in record.open if job.chore}


async def are_done(task: Task, ledger: Ledger, job: JobEntry, reporter: Reporter) -> bool:
    """Say whether a job has what it is to be sent with. If not, the record now has the chore to wait for."""
    record, name, session = ledger.record, job.cluster, task.cluster(job).session
    if job.chore or not shipper.is_needed(session, spec := task.base(name)):
        return True
    async with task.shipping:
        if name in task.shipments or name in busy_on(record):
            return name in task.shipments
        state = record.readiness.get(name) or Readiness()
        record.readiness = {**record.readiness, name: state}
        for ended in [each for each in record.jobs if each.chore and each.cluster == name and each.closed]:
            await _heed(task, record, ended, state)
        step = await shipper.Shipper(session, spec, state, reporter.info, task.code).next()
        if isinstance(step, Shipment):
            task.shipments[name], state.built = step, False
            return True
        chore, key = chore_order(session, spec, state, step)
        own = {"number": record.jobs_made, "epoch": record.epoch, "key": key, "name": chore.name}
        record.jobs.append(JobEntry.model_validate({**own, "cluster": name, "replica": -1, "chore": step}))
        record.jobs_made += 1
        reporter.info(f"First, a job on {name} {_DOING[step]}")
        return False


async def _heed(task: Task, record: Record, job: JobEntry, state: Readiness) -> None:
    assert job.chore is not None
    assert job.status is not None
    status, session = job.status, task.cluster(job).session
    if not (job.has_results or job.redo):
        status, _ = await output.read_results(session, status)
    lines = await output.last_lines(session, status.handle, None, LAST_LINES) if status.cause else []
    record.jobs = [each for each in record.jobs if each is not job]
    if job.redo or job.epoch != record.epoch or job.stop not in (None, "queue_timeout"):
        state.turn += job.stop is not None
    elif job.stop or job.handle is None:
        state.turn += job.stop is not None
        why = "was still queued at the queue_timeout" if job.stop else f"was refused: {status.reason}"
        raise Rejected(f"The job that {_DOING[job.chore]} {why}")
    else:
        state.heed(job.chore, status, job.sent_at or now(), lines)


def begin_anew(record: Record) -> None:
    """A new try takes the code as it is now, unless a job that is left still runs in it. The pins stay."""
    for name, state in record.readiness.items():
        if not any(job.cluster == name and (job.handle or job.sent_at) and not job.ended for job in record.current):
            state.code = ""
