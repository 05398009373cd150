"""Gets a spec's `code` and `requirements` ready on a cluster. Steps that are jobs of their own are chores."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import glob
import json
import os
import posixpath
import random
import shlex
import tempfile
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary

from pydantic import BaseModel, ConfigDict

from gridjobs.backend import Settings, Shipment, Submission
from gridjobs.backend.settings import PLATFORM
from gridjobs.client.session import Session
from gridjobs.concurrency import Batcher
from gridjobs.launch import project
from gridjobs.model import Cause, JobSpec, JobState, JobStatus, digest
from gridjobs.model.errors import Rejected, Unsupported
from gridjobs.model.file_names import as_pattern
from gridjobs.shipping import calls, imports, packages, pins, snapshot, store
from gridjobs.shipping.on_node import text_of
from gridjobs.shipping.pins import Pin
from gridjobs.shipping.snapshot import Snapshot
from gridjobs.shipping.store import Store
from gridjobs.transport.hosts import Host

Chore = Literal["probe", "build"]
CHORE_NAMES = {"probe": "gridjobs-probe", "build": "gridjobs-build"}
Say = Callable[[str], None]
_PROBE_KEPT_SECONDS = 7 * 86400
_CHORE_TIMES = (timedelta(minutes=10), timedelta(hours=1))
# By how much a cluster's clock may be behind ours.
_CLOCK_SLACK = timedelta(minutes=2)
_MOST_TURNS = 100
# What decides on which nodes, and with which Python, a job runs.
_PLACING = {"partition", "account", "image", "setup", "env", "gpu_type", "spot", "options"}
_ENTER = """\
site=$(eval "$1"' -I -c "$0" enter "$2"') || exit; shift 2
VIRTUAL_ENV=${site%/lib/*}; GRID_PYTHON=$VIRTUAL_ENV/bin/python; PATH=$VIRTUAL_ENV/bin:$PATH; unset PYTHONHOME
own=${GRID_CODE:+$GRID_CODE:}; [ ! -d "$GRID_CODE/src" ] || own=${own:+$own$GRID_CODE/src:}
case $PYTHONPATH: in "$own"?*[!:]*) PYTHONPATH=$own$site:${PYTHONPATH#"$own"} ;; esac
export VIRTUAL_ENV GRID_PYTHON PATH; exec "$@\""""


class Readiness(BaseModel):
    """How far one task has got on one cluster. It is part of the task's record.

    `source`: a digest of the requirements that `pins` were resolved from. `turn` counts the chores that were in vain.
    `probed`, `built`: a chore of this task has just succeeded, so the store need not show its work yet.
    """

    model_config = ConfigDict(defer_build=True)

    code: str = ""
    store: str = ""
    platform: str = ""
    source: str = ""
    pins: tuple[Pin, ...] = ()
    environment: str = ""
    turn: int = 0
    probed: bool = False
    built: bool = False

    def heed(self, chore: Chore, status: JobStatus, asked_at: datetime, lines: list[str]) -> None:
        """Learn from a chore's end. Tasks share chores, so it may have ended long ago, or been cancelled by another."""
        is_old = status.ended_at is not None and status.ended_at < asked_at - _CLOCK_SLACK and bool(self.store)
        has_failed = status.cause in (Cause.EXIT_CODE, Cause.TIME_LIMIT, Cause.OUT_OF_MEMORY, Cause.NEVER_STARTED)
        if status.state is JobState.SUCCEEDED and not is_old:
            if chore == "build" or PLATFORM.fullmatch(str(status.result)):
                self.platform = status.result if chore == "probe" else self.platform
                self.probed, self.built = self.probed or chore == "probe", chore == "build"
                return
            has_failed = True
        self.turn += 1
        if (has_failed and not is_old) or self.turn % _MOST_TURNS == 0:
            what = "probes a node for its Python" if chore == "probe" else "builds the environment"
            hint = "\nThe setting `platform` takes its place." if chore == "probe" else ""
            raise Rejected(
                f"Job {status.handle.id}, which {what}, {status.state}: {status.reason or status.cause or 'no result'}"
                + "".join(f"\n  {line}" for line in lines)
                + hint
            )


def take_snapshot(spec: JobSpec, *connections: Settings) -> Snapshot:
    """Our own folders, like the spec's outputs, may lie inside the project."""
    folders = [folder for settings in connections for folder in settings.own_folders()]
    paths = [path.removeprefix("file://") for path in (*spec.outputs.values(), *folders) if path]
    real = [os.path.realpath(os.path.expanduser(path)) for path in paths]
    patterns = [as_pattern(glob.escape(path)) for path in real if as_pattern(path) != path]
    return snapshot.take(spec.code, [*(path for path in real if "*" not in path), *patterns])


def _python_of(spec: JobSpec) -> str:
    return calls.interpreter_of(calls.call_in(spec))


def _place_of(session: Session, spec: JobSpec) -> str:
    placing = spec.model_dump(mode="json", include=_PLACING - {"env"}, exclude_defaults=True)
    paths = [spec.env.get("PATH"), _python_of(spec), bool(spec.gpus)]
    return digest(json.dumps([session.backend.settings.url, placing, paths], sort_keys=True), 20)


def _plan(session: Session, spec: JobSpec, state: Readiness) -> dict[str, Any]:
    """Return what the node's helper needs to know."""
    at = functools.partial(posixpath.join, state.store)
    plan: dict[str, Any] = {"name": state.environment, "platform": state.platform, "probed": ""}
    if state.store:
        plan |= {"archive": at(store.environment_name(state.environment)), "unpacked": at(store.UNPACKED)}
        plan |= {"probed": at(store.platform_name(_place_of(session, spec)))}
        # A script starts its ranks itself, and they have to find what it has.
        plan["shared"] = session.backend.capabilities.same_host or (spec.ranks > 1 and spec.command is None)
    if state.store and not session.backend.settings.install_on_nodes:
        return plan | {"packages": [at(store.package_name(packages.name_of(p, state.platform))) for p in state.pins]}
    for pin in (pin for pin in state.pins if pin.origin != "index"):
        raise Unsupported(f"The job installs its requirements itself here, and {pin.name} is not from an index")
    return plan | {"install": list(map(str, state.pins))}


def chore_order(session: Session, spec: JobSpec, state: Readiness, chore: Chore) -> tuple[JobSpec, str]:
    """Return a chore's spec, and the key that all tasks which need it today share."""
    backend, can = session.backend, session.backend.capabilities
    fields = {name: value for name, value in spec.given().items() if name in _PLACING}
    fields["options"] = {
        group: {name: value for name, value in options.items() if name.replace("_", "-") not in can.personal_options}
        for group, options in spec.options.items()
    }
    plan = _plan(session, spec, state) | {"shared": can.same_host} if chore == "build" else {}
    line = (
        f"exec {_python_of(spec)} -I -c {shlex.quote(text_of('environment'))} {chore} {shlex.quote(json.dumps(plan))}"
    )
    job = JobSpec(
        **fields,
        name=CHORE_NAMES[chore],
        script=f"#!/bin/sh\n{line}\n",
        workdir=state.store or None,
        gpus=min(spec.gpus or 0, 1) or None,
        secrets=spec.secrets if backend.settings.install_on_nodes else None,
        time_limit=spec.time_limit and max(min(spec.time_limit, _CHORE_TIMES[1]), _CHORE_TIMES[0]),
    )
    subject = state.environment if chore == "build" else _place_of(session, spec)
    return job, f"gridjobs/{chore}/{digest(state.store, 8)}/{subject}/{datetime.now(UTC):%F}/{state.turn}"


class _Shared:
    """What the tasks of one connection do together. An answer is always of a call that began after it was asked for."""

    def __init__(self) -> None:
        self.store: Store | None = None
        self.opening = asyncio.Lock()
        self.sending: dict[str, asyncio.Lock] = {}
        self.resolving: dict[object, Batcher[None, pins.Resolution]] = {}


_by_session: WeakKeyDictionary[Session, _Shared] = WeakKeyDictionary()


class Shipper:
    def __init__(
        self, session: Session, spec: JobSpec, state: Readiness, say: Say, taken: Snapshot | None = None
    ) -> None:
        """`spec` is resolved. `taken` is the code, if that was read earlier."""
        self._session = session
        self._spec = spec
        self._state = state
        self._say = say
        self._taken = taken
        self._shared = _by_session.get(session) or _by_session.setdefault(session, _Shared())

    async def next(self) -> Shipment | Chore:
        """Do all that can be done from here. Return what the job is sent with, or the chore that must come first."""
        session, spec, state = self._session, self._spec, self._state
        source = await asyncio.to_thread(pins.Source.read, spec.requirements) if spec.requirements else None
        if spec.code and not state.code:
            await self._take()
        base = await session.call(session.backend.base_folder)
        shelf = await session.call(lambda: self._open(*base)) if base else None
        state.store = shelf.folder if shelf else ""
        parts: dict[str, Any] = {}
        if spec.code and shelf and base:
            await self._keep_code(shelf)
            own = session.backend.settings.scratch
            parts["folders"] = base[1] if own else posixpath.join(base[1], ".gridjobs/work")
        elif spec.code:
            parts["archive"] = (await self._take()).archive
        if source:
            if chore := await self._environment(source, shelf):
                return chore
            words = [shlex.quote(word) for word in (_python_of(spec), json.dumps(_plan(session, spec, state)))]
            wrapper = f'/bin/sh -c {shlex.quote(_ENTER)} "$(cat "$GRID_TMP/helper")" {" ".join(words)}'
            parts |= {"wrapper": wrapper, "helper": text_of("environment")}
        identity = {"code": (state.code,) * bool(spec.code), "requirements": source.digest if source else ()}
        return Shipment(identity=identity, code=state.code * bool(spec.code), store=state.store, **parts)

    async def _take(self) -> Snapshot:
        settings = self._session.backend.settings
        if self._taken is None:
            self._taken = await asyncio.to_thread(take_snapshot, self._spec, settings)
        await asyncio.to_thread(imports.check, self._spec, self._taken, None)
        self._state.code = self._taken.digest
        return self._taken

    async def _open(self, host: Host, base: str) -> Store:
        async with self._shared.opening:
            self._shared.store = self._shared.store or await Store.open(
                host, base, self._session.backend.settings.store
            )
            return self._shared.store

    async def _has(self, shelf: Store, name: str) -> bool:
        return await self._session.call(lambda: shelf.has(name))

    async def _keep_code(self, shelf: Store) -> None:
        async with self._shared.sending.setdefault("code", asyncio.Lock()):
            if not await self._has(shelf, store.code_name(self._state.code)):
                taken = await self._take()
                await self._session.call(lambda: shelf.put(store.code_name(taken.digest), taken.archive))

    async def _platform(self, shelf: Store | None) -> str:
        state, session = self._state, self._session
        if named := session.backend.settings.platform:
            return str(named)
        if shelf is None:
            return state.platform
        name = store.platform_name(_place_of(session, self._spec))
        if state.probed:
            await session.call(lambda: shelf.put(name, f"{state.platform} {int(time.time())}\n".encode()))
            state.probed = False
            return state.platform
        text = await session.call(lambda: shelf.host.read(shelf.path(name), 0, 200))
        with contextlib.suppress(ValueError):
            platform, when = (text or b"").decode().split()
            if PLATFORM.fullmatch(platform) and time.time() - int(when) < _PROBE_KEPT_SECONDS:
                return platform
        return ""

    async def _environment(self, source: pins.Source, shelf: Store | None) -> Chore | None:
        state = self._state
        if not (platform := await self._platform(shelf)):
            return "probe"
        is_same = (state.source, state.platform) == (source.digest, platform) and bool(state.environment)
        is_fixed = is_same and (state.built or all(pin.origin != "local" for pin in state.pins))
        if is_fixed and (not shelf or state.built or await self._has(shelf, store.environment_name(state.environment))):
            return None
        resolution = await self._resolve(source, platform, state.pins if is_same else ())
        environment = packages.environment_of(resolution.pins, platform)
        if environment != state.environment:
            self._say(f"Pins for Python {platform}: {' '.join(map(str, resolution.pins)) or 'none'}")
        state.source, state.platform, state.pins, state.environment = (
            source.digest,
            platform,
            resolution.pins,
            environment,
        )
        await asyncio.to_thread(imports.check, self._spec, self._taken, state.pins)
        if not shelf or await self._has(shelf, store.environment_name(environment)):
            return None
        if not self._session.backend.settings.install_on_nodes:
            async with self._shared.sending.setdefault(environment, asyncio.Lock()):
                await self._send_packages(resolution, shelf)
        return "build"

    async def _resolve(self, source: pins.Source, platform: str, earlier: tuple[pins.Pin, ...]) -> pins.Resolution:
        def resolve(_: object) -> Any:
            return self._session.retrying(lambda: pins.resolve(source, platform, earlier))

        return await self._shared.resolving.setdefault((source, platform, earlier), Batcher(resolve)).ask([])

    async def _send_packages(self, resolution: pins.Resolution, shelf: Store) -> None:
        names = {pin: store.package_name(packages.name_of(pin, resolution.platform)) for pin in resolution.pins}
        if not (missing := [pin for pin, name in names.items() if not await self._has(shelf, name)]):
            return
        self._say(f"Sending {len(missing)} of {len(names)} packages to {shelf.host.name}")
        with tempfile.TemporaryDirectory(prefix="gridjobs-packages-") as folder:
            fetched, session = packages.Fetched(resolution, Path(folder)), self._session
            await session.retrying(lambda: fetched.install(runs_here=session.backend.capabilities.same_host))
            # In no order and with a second look, so that processes which start together share the work.
            for pin in random.sample(missing, len(missing)):
                if not await self._has(shelf, names[pin]):
                    archive = await asyncio.to_thread(fetched.archive, pin)
                    await session.call(functools.partial(shelf.put, names[pin], archive))
                    archive.unlink()


def is_needed(session: Session, spec: JobSpec) -> bool:
    return bool(spec.code or spec.requirements) and session.backend.capabilities.seals


async def deliver_code(session: Session, job: Submission) -> None:
    """Put the snapshot where the job will look for it."""
    if job.shipment.folders and (base := await session.backend.base_folder()):
        await Store(base[0], job.shipment.store).unpack(job.shipment.code, project.folder_of(job))
    else:
        await session.backend.send_code(job)
