"""From a spec and a key to exactly one job."""

from __future__ import annotations

import asyncio
import contextlib
import posixpath
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import partial, reduce
from typing import Any

from gridjobs.backend import Backend, Found, Packed, Shipment, Submission, registry
from gridjobs.client import arrays, masking, shipper
from gridjobs.client.packs import layout
from gridjobs.client.session import Session
from gridjobs.client.sharing.holds import Owner, holding
from gridjobs.concurrency import each, finish
from gridjobs.model import (
    FINGERPRINT_LENGTH,
    JobHandle,
    JobRef,
    JobSpec,
    digest,
    fingerprint_of,
    merge,
    suggest,
    token_of,
)
from gridjobs.model.errors import AuthError, GridError, InvalidSpec, Rejected, Unavailable, Unsupported
from gridjobs.model.file_names import by_row, check_patterns
from gridjobs.shipping.calls import as_first_released, steady, value_files

MAX_KEY_LENGTH = 4096
_CREATES_AT_ONCE = 8


@dataclass(frozen=True, kw_only=True)
class Order:
    """A request for one handle's worth of jobs.

    `new`: the key was never sent, so no look-up is needed. `maybe_sent`: an earlier create may still be on its way.
    `any_spec`: the key is ours alone, so a job under it is adopted even if the spec has changed since.
    `sealed`: whatever exists under the key was sent with the seal. `owner`: the task, if it is more than this order.
    `in_flight`: filled, as the submit goes, with the tokens under which a job may exist; for one who cancels it.
    `found`: filled with the ids of the jobs that were there before. `longest`: the most time that a pack may ask for.
    `lowered`: fields to ask for in place of the spec's. The job is still known by the spec.
    `whole`: the indices of the user's array, if `spec` has only some.
    """

    spec: JobSpec
    key: str
    family: str | None = None
    new: bool = False
    maybe_sent: bool = False
    any_spec: bool = False
    attempt: int = 1
    since: datetime | None = None
    avoid_nodes: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    warn_after: int | None = None
    sealed: bool = False
    looked_at: datetime | None = None
    owner: Owner | None = None
    origin: str = ""
    shipment: Shipment = field(default_factory=Shipment)
    pack: layout.Layout | None = None
    whole: Sequence[int] = ()
    longest: timedelta | None = None
    lowered: Mapping[str, Any] = field(default_factory=dict)
    in_flight: set[str] = field(default_factory=set, compare=False)
    found: set[str] = field(default_factory=set, compare=False)


def check_key(key: object) -> str:
    if not isinstance(key, str) or not key.strip() or len(key) > MAX_KEY_LENGTH or not key.isprintable():
        raise InvalidSpec(f"A key is a line of text, of 1 to {MAX_KEY_LENGTH} characters")
    return key


def resolve(backend: Backend[Any], spec: JobSpec) -> JobSpec:
    """Return the spec as this cluster will run it, or refuse a field that it cannot honour."""
    if not isinstance(spec, JobSpec):
        raise InvalidSpec(f"Expected a JobSpec, such as JobSpec(command=...), not {type(spec).__name__}")
    settings, can = backend.settings, backend.capabilities
    defaults = {"workdir": settings.workdir, **settings.defaults} if settings.workdir else settings.defaults
    if settings.scratch or spec.code or defaults.get("code"):
        defaults = {name: value for name, value in defaults.items() if name != "workdir"}
    spec = backend.interpret(spec).over(defaults)
    if settings.scratch and "workdir" not in can.fields:
        raise backend.unsupported("scratch")
    if value_files(spec) and not can.has_files:
        raise Unsupported(f"The function's arguments are too large for {settings.title}, whose files cannot be reached")
    if spec.gpu_type and spec.gpus is None:
        raise InvalidSpec("Invalid job spec: gpu_type needs gpus, the number of cards for each task")
    if spec.max_parallel and spec.array is None:
        raise InvalidSpec("Invalid job spec: max_parallel needs an array")
    harmless = {"gpus": 0, "tasks": 1, "nodes": 1, "spot": False}
    for name, value in spec.given().items():
        if name not in (*can.fields, "array", "max_parallel", "options") and value != harmless.get(name):
            raise backend.unsupported(name)
    if unknown := spec.options.keys() - registry.option_names(type(settings)):
        known = {name for model in registry.installed() for name in registry.option_names(model)}
        for name in sorted(unknown - known):
            raise InvalidSpec(f"options are grouped by backend, and none is called {name!r}; {suggest(name, known)}")
    if (spec.code or spec.requirements) and not spec.has_program:
        raise InvalidSpec("code and requirements are for a command, script or script_path, and the job has none")
    by_row(spec)
    # Brackets alone are part of a name where the cluster does the copying.
    if not can.has_files and (wild := [path for path in spec.outputs if "*" in path or "?" in path]):
        raise Unsupported(
            f"{settings.title} copies outputs by their names, so it cannot take the pattern {wild[0]!r}; "
            "have the job write those files into a folder, and make that the output"
        )
    check_patterns(spec)
    if not spec.has_program and not own_options(backend, spec):
        raise InvalidSpec("The job has nothing to run; give command, script or script_path")
    return spec


def own_options(backend: Backend[Any], spec: JobSpec) -> dict[str, Any]:
    names = sorted(registry.option_names(type(backend.settings)))
    return reduce(merge, (spec.options.get(name, {}) for name in names), {})


def refuse_if_unattended(backend: Backend[Any], spec: JobSpec) -> None:
    """Refuse a job that needs looking after, when nobody is going to wait for it."""
    if spec.options or backend.settings.defaults:
        options = own_options(backend, spec.over(backend.settings.defaults))
        if backend.needs_upkeep(options):
            raise InvalidSpec("This job has to be looked after as it runs; use gridjobs.run or a task that waits")


def submissions(backend: Backend[Any], order: Order, spec: JobSpec, size: int | None) -> list[Submission]:
    """Return the native jobs that make up an order, for a resolved `spec` and arrays of at most `size`."""
    native = backend.capabilities.native_arrays
    if not native and spec.max_parallel:
        count = len(spec.array.indices) if spec.array else 0
        if spec.max_parallel < (order.pack.width(count) if order.pack else count):
            raise Unsupported(
                f"{backend.settings.title} has no arrays of its own, so max_parallel needs someone to start the "
                "elements in turn: use gridjobs.run or an engine's task"
            )
        spec = spec.replace(max_parallel=None)
    identity, options, shipment = steady(order.spec), own_options(backend, spec), order.shipment
    fingerprint = fingerprint_of(identity.model_copy(update=shipment.identity) if shipment.identity else identity)
    fingerprint = digest(f"{fingerprint} {order.pack}", FINGERPRINT_LENGTH) if order.pack else fingerprint
    family, earlier = token_of(order.family or order.key), None if order.pack else as_first_released(order.spec)
    former = fingerprint_of(earlier) if earlier else None
    scratch = (shipment.folders or backend.settings.scratch) if spec.workdir is None and spec.has_program else None
    if scratch:
        spec = spec.model_copy(update={"workdir": posixpath.join(scratch, family)})
    size = size if native else 1
    parts: Iterable[tuple[JobSpec, Mapping[str, int], Packed | None]]
    if order.pack:
        parts = layout.split(spec, order.pack, size, order.longest)
    else:
        parts = (
            (*by_row(part), None) for part in arrays.split(spec, size, *arrays.scales(spec, backend.max_script_bytes))
        )
    return [
        Submission(
            spec=part,
            token=token_of(order.key, number),
            fingerprint=fingerprint,
            options=options,
            family=family,
            own_folder=bool(scratch),
            former_fingerprint=former,
            looked_at=order.looked_at,
            attempt=order.attempt,
            since=order.since,
            avoid_nodes=order.avoid_nodes,
            variables=order.variables,
            warn_after=order.warn_after,
            shipment=shipment,
            owners=owners,
            origin=order.origin,
            pack=pack,
            whole=order.whole or (spec.array.indices if spec.array else ()),
        )
        for number, (part, owners, pack) in enumerate(parts)
    ]


async def _parts(session: Session, order: Order, spec: JobSpec, patience: float | None) -> list[Submission]:
    backend = session.backend
    asks = backend.capabilities.native_arrays and spec.array is not None and spec.array.indices
    size = await session.call(backend.max_array_size, patience=patience) if asks else None
    return submissions(backend, order, spec, size)


def _marked(backend: Backend[Any], ref: JobRef, job: Submission, sealed: bool | None) -> JobRef:
    ref = replace(ref, token=job.token, indices=job.spec.array.indices if job.spec.array else ref.indices)
    uploads = bool(job.spec.outputs) and not backend.capabilities.has_files
    return layout.marked(ref, job.pack, uploads=uploads) if job.pack else ref.with_seal(sealed)


def _seals(backend: Backend[Any], job: Submission) -> bool:
    return backend.capabilities.seals and job.spec.has_program


async def _look_up(
    session: Session, order: Order, jobs: Sequence[Submission], patience: float | None
) -> Mapping[str, Found]:
    if order.new or not jobs:
        return {}
    found = await session.retrying(lambda: session.lookups.ask(jobs), patience=patience)
    if order.maybe_sent and any(job.token not in found for job in jobs):
        await asyncio.sleep(session.backend.settle_time)
        found = await session.retrying(lambda: session.lookups.ask(jobs), patience=patience)
    return found


async def find(session: Session, order: Order, patience: float | None = None) -> JobHandle:
    """Return whatever exists under the order's key, whichever spec it has. The handle is empty if nothing does."""
    jobs = await _parts(session, order, order.spec, patience)

    def refs_of(jobs: Sequence[Submission], found: Mapping[str, Found]) -> list[JobRef]:
        return [_marked(session.backend, hit.ref, job, hit.sealed) for job in jobs if (hit := found.get(job.token))]

    refs = refs_of(jobs, await _look_up(session, order, jobs, patience))
    number, more = len(jobs), bool(jobs and order.spec.array and session.backend.max_script_bytes and not order.pack)
    while more:
        # Without its rows, we cannot tell into how many parts an array was split for its size.
        tokens = [token_of(order.key, part) for part in range(number, number + _CREATES_AT_ONCE)]
        further = [replace(jobs[0], token=token, spec=jobs[0].spec.replace(array=None)) for token in tokens]
        found = await _look_up(session, replace(order, maybe_sent=False), further, patience)
        refs += refs_of(further, found)
        number, more = number + _CREATES_AT_ONCE, any(token in found for token in tokens)
    return JobHandle(session.backend.settings.backend_name, tuple(refs))


async def submit(session: Session, order: Order, patience: float | None = None) -> JobHandle:
    """Create what does not yet exist under the order's key.

    An error is `maybe_done` if a job may be left under the key; the same order then finds it and goes on.
    """
    backend = session.backend
    spec = resolve(backend, order.spec).model_copy(update=order.lowered)
    order = order if order.new else replace(order, looked_at=datetime.now(UTC))
    jobs = submissions(backend, order, spec, None)
    for job in jobs[:1]:
        backend.render(job)
    async with _alone(session, order.key), contextlib.AsyncExitStack() as stack:
        try:
            if order.pack:
                order = replace(order, longest=await layout.longest_time(session, spec, patience))
            if spec.array is not None:
                jobs = await _parts(session, order, spec, patience)
            known = await _look_up(session, order, jobs, patience)
        except GridError as error:
            raise _own_copy(error, maybe_done=order.maybe_sent) from error.__cause__
        for job in jobs:
            masking.remember(job.token, spec)
        refs = {job.token: _adopt(backend, known[job.token], job, order) for job in jobs if job.token in known}
        order.found.update(ref.id for ref in refs.values())
        hold = None
        if jobs and (spec.inputs or spec.outputs or order.shipment.code) and not refs:
            # The parts of an array share one folder.
            whole = replace(jobs[0], spec=by_row(spec)[0].model_copy(update={"workdir": jobs[0].spec.workdir}))
            owner = order.owner or Owner(token_of(order.key), f"the job {spec.name or order.key!r}", fetches=False)
            try:
                if order.shipment.code:
                    await session.call(lambda: shipper.deliver_code(session, whole), patience=patience)
                if spec.inputs or spec.outputs:
                    hold = await stack.enter_async_context(holding(session, whole, owner, order.in_flight, patience))
                if spec.inputs:
                    copy_in = partial(hold.copy_in, whole.spec) if hold else partial(backend.stage_in, whole)
                    await session.call(copy_in, patience=patience)
            except GridError as error:
                if isinstance(error, Rejected):
                    refs = await _landed_meanwhile(session, order, jobs, patience)
                if not refs:
                    raise _own_copy(error, maybe_done=False) from error.__cause__
        await _create_all(session, order, jobs, refs, patience)
        handle = JobHandle(backend.settings.backend_name, tuple(refs[job.token] for job in jobs))
        if hold:
            hold.handle = handle
    return handle


async def _landed_meanwhile(
    session: Session, order: Order, jobs: Sequence[Submission], patience: float | None
) -> dict[str, JobRef]:
    """Before we give up on a full disk: a process that was killed may have copied the files, and sent the job."""
    with contextlib.suppress(Unavailable):
        known = await _look_up(session, replace(order, maybe_sent=True), jobs, patience)
        return {job.token: _adopt(session.backend, known[job.token], job, order) for job in jobs if job.token in known}
    return {}


@contextlib.asynccontextmanager
async def _alone(session: Session, key: str) -> AsyncIterator[None]:
    while key in session.submitting:
        await session.submitting[key].wait()
    session.submitting[key] = asyncio.Event()
    try:
        yield
    finally:
        session.submitting.pop(key).set()


def _adopt(backend: Backend[Any], found: Found, job: Submission, order: Order) -> JobRef:
    if not job.is_known_by(found.fingerprint) and not order.any_spec:
        raise Rejected(
            f"The key {order.key!r} already names job {found.ref.id}, which has another spec; "
            "give each job a key of its own"
        )
    order.in_flight.add(job.token)
    return _marked(backend, found.ref, job, _seals(backend, job) and (order.new or order.sealed or found.sealed))


async def _create_all(
    session: Session, order: Order, jobs: Sequence[Submission], refs: dict[str, JobRef], patience: float | None
) -> None:
    in_turn = bool(jobs and jobs[0].spec.max_parallel)
    at_once = 1 if in_turn else _CREATES_AT_ONCE
    unclear: list[Submission] = []

    async def create(number: int) -> None:
        job = replace(jobs[number], after=refs[jobs[number - 1].token]) if in_turn and number else jobs[number]
        try:
            refs[job.token] = await _create(session, order, job, patience)
        except GridError as error:
            if error.maybe_done:
                unclear.append(job)
            raise

    try:
        await each(create, [n for n, job in enumerate(jobs) if job.token not in refs], limit=at_once)
    except GridError as error:
        error.maybe_done = bool(refs or unclear)
        if refs and not unclear and not isinstance(error, Unavailable | AuthError):
            # The array can never be whole, and nobody will get a handle to its parts.
            with contextlib.suppress(GridError):
                await each(lambda ref: session.call(lambda: session.backend.cancel(ref)), refs.values())
                error.maybe_done = False
        raise


async def _create(session: Session, order: Order, job: Submission, patience: float | None) -> JobRef:
    # A request that got no answer can arrive after a later one was refused, so `ever_unclear` outlasts the looks.
    unclear = ever_unclear = False

    async def look() -> Found | None:
        return (await session.lookups.ask([job])).get(job.token)

    async def send() -> JobRef:
        order.in_flight.add(job.token)
        try:
            return await session.backend.submit(job)
        except GridError as error:
            if not error.maybe_done:
                order.in_flight.discard(job.token)
            raise

    async def attempt() -> JobRef:
        nonlocal unclear, ever_unclear
        if unclear:
            # The request may still be on its way, so one miss proves nothing.
            if (found := await look()) is None:
                await asyncio.sleep(session.backend.settle_time)
                found = await look()
            if found is not None:
                return _adopt(session.backend, found, job, replace(order, sealed=True))
            unclear = False
        try:
            # Abandoning a create halfway would leave a job that nobody can cancel yet.
            async with session.creating:
                ref = await session.once(lambda: finish(send()))
            return _marked(session.backend, ref, job, _seals(session.backend, job))
        except GridError as error:
            unclear, ever_unclear = error.maybe_done, ever_unclear or error.maybe_done
            raise

    try:
        return await session.retrying(attempt, patience=patience)
    except GridError as error:
        raise _own_copy(error, maybe_done=ever_unclear) from error.__cause__


def _own_copy(error: GridError, *, maybe_done: bool) -> GridError:
    # A look-up's error is shared with other callers, so it is not ours to change.
    mine = type(error).__new__(type(error), *error.args)
    mine.__dict__.update(error.__dict__, maybe_done=maybe_done)
    return mine
