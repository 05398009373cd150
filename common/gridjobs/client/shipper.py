"""Gets a spec's `code` and `requirements` ready on a cluster, but for the `chores`."""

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
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from gridjobs.backend import Settings, Shipment, Submission
from gridjobs.backend.settings import PLATFORM
from gridjobs.client.chores import Chore, Readiness, place_of, plan_for, python_of
from gridjobs.client.session import Session
from gridjobs.concurrency import Batcher
from gridjobs.launch import project
from gridjobs.model import JobSpec
from gridjobs.model.errors import Unsupported
from gridjobs.model.file_names import as_pattern
from gridjobs.model.patterns import folder_for, is_pattern, split
from gridjobs.shipping import imports, packages, pins, snapshot, store
from gridjobs.shipping.on_node import text_of
from gridjobs.shipping.snapshot import Snapshot
from gridjobs.shipping.store import Store
from gridjobs.transport.hosts import Host

Say = Callable[[str], None]
_PROBE_KEPT_SECONDS = 7 * 86400
_ENTER = """\
site=$(eval "$1"' -I -c "$0" enter "$2"') || exit; shift 2
VIRTUAL_ENV=${site%/lib/*}; GRID_PYTHON=$VIRTUAL_ENV/bin/python; PATH=$VIRTUAL_ENV/bin:$PATH; unset PYTHONHOME
own=${GRID_CODE:+$GRID_CODE:}; [ ! -d "$GRID_CODE/src" ] || own=${own:+$own$GRID_CODE/src:}
case $PYTHONPATH: in "$own"?*[!:]*) PYTHONPATH=$own$site:${PYTHONPATH#"$own"} ;; esac
export VIRTUAL_ENV GRID_PYTHON PATH; exec "$@\""""


def take_snapshot(spec: JobSpec, *connections: Settings) -> Snapshot:
    """Our own folders, like the spec's outputs, may lie inside the project."""
    folders = [folder for settings in connections for folder in settings.own_folders()]
    # A pattern's folder may hold code too.
    outputs = spec.outputs.items()
    named = [outside for inside, outside in outputs if not (is_pattern(inside) and os.path.isdir(_real(outside)))]
    real = [_real(path) for path in (*named, *folders) if path]
    patterns = [as_pattern(glob.escape(path)) for path in real if as_pattern(path) != path]
    matched = [_as_delivered(*entry) for entry in outputs if is_pattern(entry[0])]
    return snapshot.take(spec.code, [*(path for path in real if "*" not in path), *patterns], matched)


def _real(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path.removeprefix("file://")))


def _as_delivered(pattern: str, outside: str) -> str:
    return as_pattern(os.path.join(glob.escape(_real(folder_for(pattern, outside))), split(pattern)[1]))


def project_digest(spec: JobSpec, *connections: Settings) -> list[str]:
    """Return what stands for the content of a spec's `code` and `requirements`, with a site's defaults for those."""
    specs = [spec.over(settings.defaults) for settings in connections] or [spec]
    code = {take_snapshot(each, *connections).digest for each in specs if each.code}
    return sorted(code | {pins.Source.read(each.requirements).digest for each in specs if each.requirements})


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
        elif spec.code and session.backend.capabilities.has_files:
            raise Unsupported("code needs the cluster's files as the job's own user; set files to an ssh:// URL")
        elif spec.code:
            parts |= {"archive": (await self._take()).archive, "starts_in_code": spec.workdir is None}
        if source:
            if chore := await self._environment(source, shelf):
                return chore
            words = [shlex.quote(word) for word in (python_of(spec), json.dumps(plan_for(session, spec, state)))]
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
        name = store.platform_name(place_of(session, self._spec))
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
