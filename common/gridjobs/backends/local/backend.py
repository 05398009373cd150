"""The client's side of `local://`: it reads and writes the state folder, and never touches a process."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import logging
import os
import shutil
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from gridjobs.backend import SCRIPTED_FIELDS, Backend, Capabilities, Check, Chunk, Control, Found, Submission
from gridjobs.backends.local import disk, report, translate
from gridjobs.backends.local.daemon import tell, wake_dispatcher
from gridjobs.backends.local.machine import Machine, detect
from gridjobs.backends.local.records import PLAIN, QUEUED, RUNNING, SUSPENDED, Definition, Share
from gridjobs.backends.local.settings import STATE_VARIABLE, LocalSettings
from gridjobs.backends.local.store import ACTIVE, Layout, NoDispatcher, Store, UnusableState
from gridjobs.launch import seal
from gridjobs.model import Capacity, JobFilter, JobRef, JobStatus, Size
from gridjobs.model.errors import GridError, InvalidSettings, InvalidSpec, JobNotFound, Rejected, Unavailable
from gridjobs.transport.hosts import Host, LocalHost, staging

T = TypeVar("T")
log = logging.getLogger(__name__)
_FIELDS = SCRIPTED_FIELDS | {
    "labels",
    "secrets",
    "cpus",
    "memory",
    "gpus",
    "gpu_type",
    "tasks",
    "time_limit",
    "inputs",
    "outputs",
}
_ACTIONS = frozenset({"hold", "release", "suspend", "resume", "delete", "signal", "jobs", "history", "capacity"})
_LASTING = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ENOTSUP)
_CHUNK_BYTES = 2**20
_RECENT_SECONDS = 3600


class DiskFull(Unavailable):
    """The state folder's disk has no room."""


class LocalBackend(Backend[LocalSettings]):
    poll_interval = 2.0
    output_interval = 0.2
    output_while_queued = True
    output_lags = False
    settle_time = 0.0

    def __init__(self, settings: LocalSettings) -> None:
        super().__init__(settings)
        hint = "use local://?lenient=true to run a cluster's spec here all the same"
        self.capabilities = Capabilities(
            fields=_FIELDS.union(translate.CLUSTER_FIELDS if settings.lenient else ()),
            actions=_ACTIONS,
            filters=frozenset({"labels"}),
            why_not={**dict.fromkeys(translate.CLUSTER_FIELDS, hint), "requeue": "submit the job again"},
            native_arrays=True,
            same_host=True,
            has_files=True,
        )
        self._layout = Layout(settings.state_folder)
        self._revision = b""
        self._status_cost = 0.0

    @functools.cached_property
    def _machine(self) -> Machine:
        return detect(self.settings)

    @contextlib.contextmanager
    def _our_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, UnusableState) as error:
            if disk.is_to_blame(error, self._layout):
                advice = f"Make room, or choose another state folder with local:///path or {STATE_VARIABLE}"
                # A transaction that finds no room is rolled back, unless only its last flush has failed.
                unclear = getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_IOERR_FSYNC
                message = f"Nothing can be recorded, as {disk.full(self._layout.folder)} ({error}). {advice}"
                raise DiskFull(message, maybe_done=unclear) from error
            message = f"The state folder {self._layout.folder} cannot be used: {error}"
            if isinstance(error, sqlite3.OperationalError | OSError) and getattr(error, "errno", 0) not in _LASTING:
                raise Unavailable(message, maybe_done=True) from error
            raise InvalidSettings(f"{message}. Choose another with local:///path or {STATE_VARIABLE}") from error

    async def _with_store(self, work: Callable[[Store], T], *, use_reserve: bool = True) -> T:
        # A connection for each call: one that stayed open would not survive the forks that engines make.
        def call() -> T:
            with self._our_errors():
                self._layout.prepare()
                with contextlib.closing(Store(self._layout)) as store:
                    return work(store)

        try:
            return await asyncio.to_thread(call)
        except DiskFull:
            if not use_reserve:
                raise
        await asyncio.to_thread(disk.release_reserve, self._layout)
        return await asyncio.to_thread(call)

    async def _reading(self, read: Callable[[Store], T]) -> T:
        """`_with_store` for what changes nothing, and so must work on a disk that has no room at all."""

        def alone() -> T:
            with self._our_errors(), contextlib.closing(Store(self._layout, alone=True)) as store:
                return read(store)

        try:
            return await self._with_store(read)
        except DiskFull:
            if not self._layout.database.exists():
                raise
        return await asyncio.to_thread(alone)

    @staticmethod
    def _lookup(store: Store, ref: JobRef) -> sqlite3.Row | None:
        job = store.by_id(int(ref.id)) if ref.id.isascii() and ref.id.isdigit() and len(ref.id) < 18 else None
        # Ids start again in a new state folder, so an old handle must not reach the job that has its id now.
        return job if job and ref.token in ("", job["token"]) else None

    def _require(self, store: Store, ref: JobRef) -> sqlite3.Row:
        if job := self._lookup(store, ref):
            return job
        raise JobNotFound(f"{self.settings.url} knows no job {ref.id} in {self._layout.folder}")

    def render(self, job: Submission) -> Any:
        staging.check(job.spec)
        spec, need = job.spec.to_dict(), translate.need_of(job.spec)
        shown = ("name", "workdir", "time_limit", "max_parallel", "labels", "secrets", "inputs", "outputs")
        return {
            "cpus": need.cpus,
            "memory": str(Size(need.memory)) if need.memory else None,
            "gpus": need.gpus,
            **{name: spec[name] for name in shown if name in spec},
            **({"elements": len(job.spec.array.indices)} if job.spec.array else {}),
            "script": translate.script_of(job, self.settings),
        }

    async def submit(self, job: Submission) -> JobRef:
        spec, workdir = job.spec, translate.workdir_of(job, self._layout)

        def create(store: Store) -> JobRef:
            definition, passed_over = translate.define(spec, workdir, self.settings, self._machine, job.origin)
            script = translate.script_of(job, self.settings)
            try:
                workdir.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InvalidSpec(f"The work directory {workdir} cannot be made: {error.strerror}") from None
            # First, so that no job is left behind if no dispatcher can start.
            wake_dispatcher(self._layout, news=False)
            with store.writing():
                if found := store.by_token(job.token):
                    if not job.is_known_by(found["fingerprint"]):
                        raise Rejected(f"The key already names job {found['id']}, which has another spec")
                    return JobRef(str(found["id"]))
                disk.hold_reserve(self._layout)
                number = store.add(
                    token=job.token,
                    fingerprint=job.fingerprint,
                    name=spec.name or "job",
                    definition=definition,
                    keep_for=self.settings.keep_for,
                    elements=spec.array.indices if spec.array else [PLAIN],
                    script=script,
                    secrets={name: value.get_secret_value() for name, value in spec.secrets.items()},
                )
            if passed_over:
                log.warning("Job %s runs on this machine, passing over %s", number, ", ".join(passed_over))
            with contextlib.suppress(OSError, UnusableState):  # The job exists, and each status call tries again.
                wake_dispatcher(self._layout)
            return JobRef(str(number))

        return await self._with_store(create, use_reserve=False)

    async def stage_in(self, job: Submission) -> None:
        await staging.stage_in(LocalHost(), job.spec, await self._workdir_if_fit(job))

    async def base_folder(self) -> tuple[Host, str]:
        await self._with_store(lambda _: None)
        host = LocalHost()
        return host, await host.absolute(self.settings.scratch or self.settings.workdir or str(self._layout.folder))

    async def shared_folder(self, job: Submission) -> tuple[Host, str] | None:
        if job.spec.workdir is None or job.own_folder:
            return None
        return LocalHost(), await self._workdir_if_fit(job)

    async def _workdir_if_fit(self, job: Submission) -> str:
        """Nothing is written for a job that will be refused."""
        workdir = translate.workdir_of(job, self._layout)
        await self._with_store(lambda _: translate.define(job.spec, workdir, self.settings, self._machine))
        return str(workdir)

    async def folder_of(self, ref: JobRef) -> tuple[Host, str]:
        job = await self._reading(lambda store: self._require(store, ref))
        return LocalHost(), Definition.loads(job["definition"]).workdir

    def _ref_of(self, job: sqlite3.Row, elements: Sequence[sqlite3.Row]) -> JobRef:
        return report.ref_of(job, elements).with_seal(self._is_sealed(job))

    def _is_sealed(self, job: sqlite3.Row) -> bool:
        with contextlib.suppress(FileNotFoundError), self._layout.script(job["id"]).open("rb") as script:
            return seal.is_sealed(script.read(100).decode(errors="replace"))
        return False

    async def find(self, jobs: Sequence[Submission]) -> Mapping[str, Found]:
        def find(store: Store) -> dict[str, Found]:
            rows = [row for job in jobs if (row := store.by_token(job.token))]
            if any(row["ended"] is None for row in rows):
                self._revive(store)
            return {
                row["token"]: Found(JobRef(str(row["id"])), row["fingerprint"], self._is_sealed(row)) for row in rows
            }

        try:
            return await self._reading(find)
        except DiskFull:
            if self._layout.database.exists():
                raise
            return {}

    def _revive(self, store: Store) -> None:
        """After a restart of the host or a kill, only a dispatcher can say what became of the jobs."""
        if not store.alone and store.has_work():
            self._wake(news=False)

    def _wake(self, *, news: bool = True) -> None:
        """A dispatcher that finds no room is left to the next status call, which also says what the jobs wait for."""
        try:
            wake_dispatcher(self._layout, news=news)
        except NoDispatcher as error:
            if not disk.is_to_blame(error, self._layout):
                raise
            disk.release_reserve(self._layout)

    async def status(self, refs: Sequence[JobRef]) -> Mapping[JobRef, JobStatus | GridError]:
        def read(store: Store) -> dict[JobRef, JobStatus | GridError]:
            self._revive(store)
            began, full = time.thread_time(), disk.is_full(self._layout.folder)
            with store.reading():
                answers: dict[JobRef, JobStatus | GridError] = {
                    ref: report.status_of(self.handle(ref), job, store.elements(job["id"]), self._layout, full=full)
                    for ref in refs
                    if (job := self._lookup(store, ref))
                }
            self._status_cost = time.thread_time() - began
            return answers

        return await self._reading(read)

    async def nudged(self, refs: Collection[JobRef]) -> None:
        # Reporting on a large array at each change would take the CPU from its elements.
        await asyncio.sleep(self._status_cost * 20)
        pause = 0.02
        while (revision := self._layout.read_revision()) == self._revision:
            await asyncio.sleep(pause)
            pause = min(pause * 1.2, 0.1)
        self._revision = revision

    async def attach(self, native_id: str) -> JobRef:
        def attach(store: Store) -> JobRef:
            with store.reading():
                job = self._require(store, JobRef(native_id))
                return self._ref_of(job, store.elements(job["id"]))

        return await self._with_store(attach)

    async def cancel(self, ref: JobRef) -> None:
        def cancel(store: Store) -> None:
            with store.writing():
                if job := self._lookup(store, ref):
                    store.cancel(job["id"])
            if job and job["ended"] is None:
                self._wake()

        def stop_runs(store: Store) -> bool:
            """Tell the supervisors, which takes no room. Say whether that is all there is to cancel."""
            rows = store.elements(job["id"]) if (job := self._lookup(store, ref)) else []
            for row in rows:
                if row["state"] in (RUNNING, SUSPENDED):
                    tell(self._layout.orders(row["run"]), "cancel")
            return all(row["state"] != QUEUED for row in rows)

        try:
            await self._with_store(cancel)
        except DiskFull:
            if not await self._reading(stop_runs):
                raise

    def _read_output(self, ref: JobRef, element: int | None, start: int, size: int) -> bytes:
        """A negative `start` counts from the end."""
        path = self._layout.output(int(ref.id), PLAIN if element is None else element)
        with self._our_errors(), contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(start if start >= 0 else max(os.fstat(file.fileno()).st_size + start, 0))
            return file.read(size)
        return b""

    async def read(self, ref: JobRef, element: int | None, cursor: str | None, *, ended: bool) -> Chunk:
        start = int(cursor or 0)
        data = await asyncio.to_thread(self._read_output, ref, element, start, _CHUNK_BYTES)
        return Chunk(data, str(start + len(data)), more=len(data) == _CHUNK_BYTES)

    async def tail(self, ref: JobRef, element: int | None, size: int) -> bytes:
        return await asyncio.to_thread(self._read_output, ref, element, -size, size)

    def _order(self, store: Store, job: int, order: str, states: Collection[str], verb: str) -> None:
        """Give an order to the supervisors of a job's elements that are in one of these states."""
        runs = store.rows(f"SELECT run, state FROM elements WHERE {ACTIVE} AND job = ?", job)
        if not [run for run in runs if run["state"] in states and tell(self._layout.orders(run["run"]), order)]:
            raise Rejected(f"Job {job} is not running, so it cannot be {verb}")

    async def control(self, action: Control, ref: JobRef) -> None:
        def control(store: Store) -> None:
            with store.writing():
                job = self._require(store, ref)
                number = job["id"]
                if action == "delete":
                    if job["ended"] is None:
                        raise Rejected(f"Job {number} has not ended; cancel it first")
                    store.forget(number)
                elif action in ("suspend", "resume"):
                    verb, state = ("suspended", SUSPENDED) if action == "suspend" else ("resumed", RUNNING)
                    self._order(store, number, action, (RUNNING, SUSPENDED), verb)
                    store.rows(f"UPDATE elements SET state = ? WHERE {ACTIVE} AND job = ?", state, number)
                else:
                    if action == "hold" and QUEUED not in {row["state"] for row in store.elements(number)}:
                        raise Rejected(f"Job {number} is not queued, so it cannot be held")
                    store.rows("UPDATE jobs SET held = ? WHERE id = ?", action == "hold", number)
            if action == "delete":
                store.sweep()
            elif store.has_work():
                wake_dispatcher(self._layout)

        await self._with_store(control)

    async def signal(self, ref: JobRef, name: str) -> None:
        def send(store: Store) -> None:
            self._order(store, self._require(store, ref)["id"], f"SIG{name}", (RUNNING, SUSPENDED), "signalled")

        await self._with_store(send)

    async def listing(self, wanted: JobFilter, *, history: bool) -> AsyncIterator[JobStatus]:
        oldest_end = 0 if history else time.time() - _RECENT_SECONDS

        def page(before: int, store: Store) -> list[JobStatus]:
            self._revive(store)
            query = "SELECT * FROM jobs WHERE id < ? AND (ended IS NULL OR ended > ?) ORDER BY id DESC LIMIT 100"
            with store.reading():
                jobs = [(job, store.elements(job["id"])) for job in store.rows(query, before, oldest_end)]
            return [report.status_of(self.handle(self._ref_of(*job)), *job, self._layout) for job in jobs]

        before = 2**62
        while statuses := await self._with_store(functools.partial(page, before)):
            before = int(statuses[-1].handle.id)
            for status in statuses:
                if (wanted.labels or {}).items() <= status.native["labels"].items():
                    yield status

    async def capacity(self) -> Capacity:
        def measure(store: Store) -> Capacity:
            self._revive(store)
            rows = store.rows(f"SELECT definition FROM elements JOIN jobs ON id = job WHERE {ACTIVE}")
            used = functools.reduce(Share.plus, (Definition.loads(row[0]).need for row in rows), Share())
            return Capacity((self._machine.pool(used),))

        return await self._with_store(measure)

    async def diagnose(self) -> AsyncIterator[Check]:
        free = await self._with_store(lambda _: shutil.disk_usage(self._layout.root).free)
        detail = f"{self._layout.folder}, with {Size(free).rounded} free"
        if free < 2**28:
            yield Check("state folder", None, detail, f"Make room for jobs' output, or set {STATE_VARIABLE}")
        else:
            yield Check("state folder", True, detail)
        await self._with_store(lambda _: wake_dispatcher(self._layout))
        yield Check("dispatcher", True, "starts on demand, and exits when idle")
        (pool,) = (await self.capacity()).pools
        memory = f"{Size(pool.free_memory or 0).rounded} of {Size(pool.memory or 0).rounded} of memory"
        cards = f"{pool.free_gpus} of {pool.gpus} {pool.gpu_type or 'GPUs'}" if pool.gpus else "no GPUs"
        yield Check("capacity", True, f"free: {pool.free_cpus} of {pool.cpus} CPUs, {memory}, {cards}")
