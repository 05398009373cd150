"""The option `right_size`: lowers a job's request to what its name has needed, and learns from how it ends."""

from __future__ import annotations

from gridjobs.client import arrays
from gridjobs.history import needs, sizes
from gridjobs.history.needs import Need, Sample
from gridjobs.history.place import store_of
from gridjobs.lifecycle.record import JobEntry, now
from gridjobs.lifecycle.report import Reporter
from gridjobs.lifecycle.task import Task
from gridjobs.model import Cause, JobSpec, Size, format_seconds
from gridjobs.model.errors import AuthError, GridError, InvalidSpec, Rejected, Unavailable

# The job can do without, so an outage is not waited out for long.
_PATIENCE = 10


def own_amounts(spec: JobSpec) -> dict[str, int]:
    """Return the spec's memory in bytes and its time limit in seconds, where it has them."""
    amounts = {"memory": spec.memory, "time_limit": spec.time_limit and spec.time_limit.total_seconds()}
    return {name: int(amount) for name, amount in amounts.items() if amount}


def shown(name: str, amount: int) -> str:
    return Size(amount).rounded if name == "memory" else format_seconds(amount)


async def lower(task: Task, cluster: str, jobs: list[JobEntry], reporter: Reporter) -> None:
    policy, spec, session = task.options.right_size, task.base(cluster), task.clusters[cluster].session
    assert policy is not None
    if not (name := spec.name) or not (own := own_amounts(spec)):
        raise InvalidSpec("right_size needs a name to learn by, and a memory or time_limit as the most to ask for")
    inputs = await sizes.input_bytes(spec) if session.backend.capabilities.has_files else 0
    for job in jobs:
        job.lowered, job.input_bytes = {}, inputs
    try:
        store = await session.call(lambda: store_of(session, "right_size"), patience=_PATIENCE)
        samples = await session.call(lambda: sizes.stored(store, name), patience=_PATIENCE)
        if len(samples) < policy.min_runs or session.backend.usage_lags:
            samples = sizes.merged(samples, await sizes.accounted(session, name, spec.ranks))
    except (Unavailable, AuthError, Rejected) as error:
        reporter.warning(f"Asking for what the spec says, as the earlier runs cannot be read: {error}")
        return
    advice = {"memory": needs.memory_for(samples, inputs, policy.min_runs, policy.margin)}
    if not task.options.checkpoint:
        advice["time_limit"] = needs.seconds_for(samples, inputs, policy.min_runs, policy.margin)
    lowered = {field: found[0] for field, found in advice.items() if found and found[0] < own.get(field, 0)}
    for job in jobs:
        job.lowered = dict(lowered)
    for field in (field for field in advice if field in own):
        reporter.info(_why(field, own[field], advice[field], name, policy.min_runs))


def _why(field: str, own: int, advice: tuple[int, Need] | None, name: str, least: int) -> str:
    what = "memory" if field == "memory" else "time"
    if advice is None:
        return (
            f"Asking for the full {shown(field, own)} of {what}: fewer than {least} like runs of {name!r} were measured"
        )
    amount, need = advice
    grounds = f"suggest {shown(field, need.amount)} for inputs of this size" if need.by_inputs else None
    grounds = grounds or f"needed at most {shown(field, need.amount)}"
    asked = f"{shown(field, amount)} of {what} instead of {shown(field, own)}"
    asked = asked if amount < own else f"the full {shown(field, own)} of {what}"
    return f"Asking for {asked}: the last {need.runs} runs of {name!r} {grounds}"


def _sample(job: JobEntry, spec: JobSpec) -> Sample | None:
    """A shortfall teaches too, as the run that follows may be over before its memory is looked at."""
    assert job.status is not None
    causes, lowered = {item.cause for _, item in arrays.elements_of(job.status)}, job.lowered or {}
    peak = 2 * lowered.get("memory", 0) * (Cause.OUT_OF_MEMORY in causes)
    sample = sizes.sample_of(job.status, spec.ranks) or Sample(int(now().timestamp()), sizes.job_mark(job.status), 0, 0)
    own = own_amounts(spec)
    asked = {"asked_memory": own.get("memory", 0), "asked_seconds": own.get("time_limit", 0)}
    sample = sample._replace(peak=max(sample.peak, peak), inputs=job.input_bytes, **asked)  # type: ignore[arg-type]
    return sample if sample.peak or sample.seconds else None


async def learn(task: Task, job: JobEntry, reporter: Reporter) -> None:
    if job.lowered is None or job.handle is None or task.options.right_size is None or not job.name:
        return
    session, name = task.cluster(job).session, job.name
    try:
        if sample := _sample(job, task.base(job.cluster)):
            store = await session.call(lambda: store_of(session, "right_size"), patience=_PATIENCE)
            await session.call(lambda: sizes.note(store, name, sample), patience=_PATIENCE)
    except GridError as error:
        reporter.warning(f"What job {job.handle.id} needed cannot be noted: {error}")
