"""A task's hold on its declared files, in a work directory that others use too.

A task posts its hold and then looks at the others', so of two that race at least one sees the other. The one with
the higher id steps back until the lower has won or lost.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import posixpath
import random
import re
import secrets
import time
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from gridjobs.backend import Submission
from gridjobs.client import arrays
from gridjobs.client.session import Session
from gridjobs.client.sharing.board import Board, Clash, Holder, Name, entry_name, path_mark
from gridjobs.client.sharing.declared import (
    FILE_OR_FOLDER,
    FOLDER,
    OUTPUT,
    PATTERN,
    Declared,
    declared,
    taken_by_pattern,
)
from gridjobs.concurrency import finish, spawn
from gridjobs.model import JobHandle, JobSpec, JobState, JobStatus
from gridjobs.model.errors import GridError, Rejected, Unavailable
from gridjobs.model.patterns import is_pattern
from gridjobs.transport.hosts import Host, staging

log = logging.getLogger(__name__)
ADVICE = "Use the connection's setting `scratch` in place of a shared workdir, so that each task gets its own folder"
_DAY = 86400
_OUTPUTS = (OUTPUT, FILE_OR_FOLDER)
_SHORTEST_SILENCE = 10
_FORBIDDEN = re.compile(r"permission denied|not permitted|read-only file system", re.IGNORECASE)


@dataclass(frozen=True)
class Owner:
    """`mark` is the same for all of a task's attempts and replicas. `fetches`: somebody will copy its outputs."""

    mark: str
    label: str
    fetches: bool


@dataclass
class _Rivals:
    racing: list[str] = field(default_factory=list)
    # Live holds with an output that does no harm if it is a folder: the hold, the path, and whose it is.
    doubtful: list[tuple[str, str, str]] = field(default_factory=list)


class Hold:
    def __init__(self, session: Session, board: Board, job: Submission, owner: Owner) -> None:
        settings, moment = session.backend.settings, time.time()
        self._session = session
        self._board = board
        self._owner = owner
        self._id = _new_id(owner, job.token)
        self.handle: JobHandle | None = None
        self._entries: dict[Name, Declared] = {}
        self._posted = False
        self._writing = asyncio.Lock()
        self._holder = Holder(
            label=owner.label,
            url=settings.url,
            token=job.token,
            name=job.spec.name,
            taken_at=moment,
            seen_at=moment,
            silent_for=max(settings.lost_after, _SHORTEST_SILENCE),
            fetches_for=5 * settings.retry_for if owner.fetches and job.spec.outputs else None,
        )

    async def take(self, spec: JobSpec) -> None:
        """Raise `Rejected` if a live task has declared the same files. After an outage it can be called again."""
        board = self._board
        if not self._entries:
            self._name_entries(await declared(board.host, board.workdir, spec))
        while self._entries:
            names = await board.names()
            if self._posted and not self._stands(names):
                await self.withdraw()
                self._id = _new_id(self._owner, self._holder.token)
                self._name_entries(list(self._entries.values()))
            rivals = await self._rivals(names)
            if any(other < self._id for other in rivals.racing):
                await self.withdraw()
            elif not self._posted:
                if await self._post():
                    continue
                return
            elif not rivals.racing:
                await self._win(names, rivals)
                return
            await asyncio.sleep(random.uniform(0.05, 0.3))

    def _name_entries(self, entries: Sequence[Declared]) -> None:
        self._entries = {entry_name(self._id, e, is_output=e.files.get(e.path) in _OUTPUTS): e for e in entries}

    def _stands(self, names: Sequence[Name]) -> bool:
        """Say that no rival has taken this process for dead, as one may behind a slow line."""
        return self._entries.keys() <= set(names) and not any(n.hold == self._id and n.path == "all" for n in names)

    async def confirm(self, *_: str) -> None:
        """A rival marks a hold and then looks for life. We do the reverse, so one of us sees the other."""
        await self.show_life()
        if self._posted and not self._stands(await self._board.names()):
            raise Rejected(
                f"This task was silent for so long that another has taken over its files in {self._board.workdir}. "
                f"Nothing was submitted. {ADVICE}"
            )

    async def copy_in(self, spec: JobSpec) -> None:
        await staging.stage_in(self._board.host, spec, self._board.workdir, self.confirm)

    async def _post(self) -> bool:
        board = self._board
        try:
            self._posted = True
            await board.prepare()
            await self.show_life()
            for name, entry in self._entries.items():
                await board.write(name.text, json.dumps(entry.files))
        except Rejected as error:
            await self.withdraw()
            # A disk that is full may have room again by the time the inputs are copied, over those of a rival.
            if not _FORBIDDEN.search(str(error)):
                raise Rejected(f"{error}. Nothing was copied or submitted, as the task cannot hold its files") from None
            log.warning("Nothing keeps other tasks from this one's files in %s. %s. %s", board.workdir, error, ADVICE)
        except BaseException:
            self._posted = False
            raise
        return self._posted

    async def _win(self, names: Sequence[Name], rivals: _Rivals) -> None:
        board, mine = self._board, self._holder
        for hold, path, _ in rivals.doubtful:
            await board.add_clash(hold, Clash(label=mine.label, path=path))
        for path, label in {path: label for _, path, label in rivals.doubtful}.items():
            await board.add_clash(self._id, Clash(label=label, path=path))
        # The inputs are about to be copied anew, so what befell an earlier try at this submit no longer counts.
        earlier = f"{self._owner.mark}-{mine.token}-"
        await board.remove(n for n in names if n.hold.startswith(earlier) and n.hold != self._id and n.path == "all")
        mine.granted = True
        await self.show_life()
        old = sorted({name.hold for name in names if name.kind == "task" and _age(name) > _DAY})
        with contextlib.suppress(GridError):
            for hold in random.sample(old, min(len(old), 2)):
                await self._live_holder(hold, names, takes_over=False)
            await board.remove(name for name in names if name.kind == "clash" and _age(name) > 90 * _DAY)

    async def show_life(self) -> None:
        if self._posted:
            async with self._writing:
                self._holder.seen_at, self._holder.handle = time.time(), self.handle
                await self._board.write(f"{self._id}.task", self._holder.model_dump_json())

    async def keep_showing_life(self) -> None:
        while True:
            await asyncio.sleep(self._holder.silent_for / 4)
            with contextlib.suppress(GridError):
                await finish(self.show_life())

    async def withdraw(self) -> None:
        if self._posted:
            self._posted = False
            async with self._writing:
                await self._board.remove([*self._entries, Name(f"{self._id}.task", self._id, "", "task")])

    async def _rivals(self, names: Sequence[Name]) -> _Rivals:
        rivals = _Rivals()
        marked = {(name.hold, name.path) for name in names if name.kind == "clash"}
        others = [name for name in names if name.kind == "file" and name.owner != self._owner.mark]
        known: dict[Name, dict[str, str]] = {}
        for own, entry in self._entries.items():
            for other in filter(own.overlaps, others):
                in_doubt = any(path == entry.path for _, path, _ in rivals.doubtful)
                if in_doubt and (other.hold, other.path) in marked:
                    continue
                theirs = known[other] = known.get(other) or await self._board.files(other)
                keys = _collision(entry.files, theirs)
                if keys is None or (holder := await self._live_holder(other.hold, names)) is None:
                    continue
                path, kinds = keys[0], (entry.files[keys[0]], theirs[keys[1]])
                if kinds == (FILE_OR_FOLDER, FILE_OR_FOLDER):
                    rivals.doubtful.append((other.hold, path, holder.label))
                elif holder.granted:
                    raise self._refusal(path, keys[1], *kinds, holder)
                else:
                    rivals.racing.append(other.hold)
                    if other.hold < self._id:
                        return rivals
        return rivals

    def _refusal(self, path: str, their_path: str, mine: str, theirs: str, holder: Holder) -> Rejected:
        job = f" (job {holder.handle.id})" if holder.handle else ""
        outputs, path, their_path = (*_OUTPUTS, PATTERN, FOLDER), path.rstrip("/"), their_path.rstrip("/")
        role = "an output" if theirs in outputs else "an input" if mine in outputs else "an input with other content"
        may_be_folder = mine in _OUTPUTS and theirs in _OUTPUTS and not is_pattern(path)
        hint = ". If it is a folder, end its name with /" if may_be_folder else ""
        return Rejected(
            f"{posixpath.join(self._board.workdir, path)} is in use: {holder.label}{job} has not finished, and has "
            f"{'it' if path == their_path else their_path} as {role}. Nothing was copied or submitted. {ADVICE}{hint}"
        )

    async def _live_holder(self, hold: str, names: Sequence[Name], *, takes_over: bool = True) -> Holder | None:
        """Return whose a hold is, or clear it away if it has lapsed."""
        board, clash = self._board, Clash(label=self._holder.label if takes_over else "another task")
        # Its silence is judged by when we asked, however long the answers take.
        asked_at, holder = time.time(), await board.holder(hold)
        status = await self._status_of(holder) if holder else None
        if holder and _is_live(holder, status, self._session.backend.settings.url, asked_at):
            return holder
        if holder is None and not any(name.hold == hold and name.kind == "file" for name in await board.names()):
            return None
        # Tasks share a folder output anyway, so it is spoilt only by a pattern that takes it over.
        is_exposed = takes_over or any(n.hold == hold and n.kind == "file" and ".dir." not in n.text for n in names)
        if is_exposed and (status is None or (holder and holder.fetches_for is not None and _has_outputs(status))):
            # Its process may yet come back, and must not take what it then finds for its own.
            await board.add_clash(hold, clash)
        if (again := await board.holder(hold)) and again != holder:
            return again
        await self._board.remove(name for name in names if name.hold == hold and name.kind != "clash")
        return None

    async def _status_of(self, holder: Holder) -> JobStatus | None:
        session, handle = self._session, holder.handle
        if handle is None and holder.granted and time.time() - holder.seen_at > holder.silent_for:
            since = datetime.fromtimestamp(holder.taken_at, UTC)
            job = Submission(spec=JobSpec(name=holder.name), token=holder.token, fingerprint="", since=since)
            found = (await session.backend.find([job])).get(holder.token)
            handle = session.backend.handle(found.ref) if found else None
        if handle is None or handle.backend != session.backend.settings.backend_name:
            return None
        answers = await session.backend.status(handle.refs)
        for answer in answers.values():
            if isinstance(answer, Unavailable):
                raise answer
        parts = [part for ref in handle.refs if isinstance(part := answers.get(ref), JobStatus)]
        return arrays.combine(handle, parts) if len(parts) == len(handle.refs) else None


def _new_id(owner: Owner, token: str) -> str:
    return f"{owner.mark}-{token}-{int(time.time())}-{secrets.token_hex(4)}"


def _collision(mine: Mapping[str, str], theirs: Mapping[str, str]) -> tuple[str, str] | None:
    """Return the key in each of two entries by which they cannot both be in one folder."""
    if keys := taken_by_pattern(mine, theirs):
        return keys
    if keys := taken_by_pattern(theirs, mine):
        return keys[1], keys[0]
    same = (path for path, kind in mine.items() if path in theirs and (kind != theirs[path] or kind in _OUTPUTS))
    return next(((path, path) for path in same), None)


def _age(name: Name) -> float:
    taken_at = name.hold.split("-")[2:3]
    return time.time() - int(taken_at[0]) if taken_at and taken_at[0].isdecimal() else 0


def _has_outputs(status: JobStatus) -> bool:
    return any(item.state is JobState.SUCCEEDED for _, item in arrays.elements_of(status))


def _is_live(holder: Holder, status: JobStatus | None, url: str, asked_at: float) -> bool:
    if status is None:
        # Another cluster may share the folder, and we cannot ask it.
        elsewhere = holder.handle is not None and holder.url != url
        return asked_at - holder.seen_at < (_DAY if elsewhere else holder.silent_for)
    if not status.state.ended:
        return True
    ended_at = status.ended_at.timestamp() if status.ended_at else holder.seen_at
    return holder.fetches_for is not None and _has_outputs(status) and asked_at - ended_at < holder.fetches_for


@contextlib.asynccontextmanager
async def holding(
    session: Session, job: Submission, owner: Owner, in_flight: Collection[str], patience: float | None
) -> AsyncIterator[Hold | None]:
    """Hold a job's files, if their folder is shared, while they are copied and it is submitted. Then set `handle`."""
    place = await session.call(lambda: session.backend.shared_folder(job), patience=patience)
    if place is None:
        yield None
        return
    hold = Hold(session, Board(*place), job, owner)
    pulse = spawn(hold.keep_showing_life())
    try:
        await session.call(lambda: hold.take(job.spec), patience=patience)
        yield hold
    finally:
        pulse.cancel()
        await asyncio.wait([pulse])
        # Without its handle, a hold still finds the job by its key.
        with contextlib.suppress(GridError, TimeoutError):
            async with asyncio.timeout(15):
                await (hold.show_life() if in_flight else hold.withdraw())


async def check_unspoilt(host: Host, workdir: str, owner: str, tokens: Sequence[str]) -> None:
    """Raise `Rejected` if another task may have overwritten the files of these jobs."""
    board, prefixes = Board(host, workdir), tuple(f"{owner}-{token}-" for token in tokens)
    for name in await board.names():
        if name.kind != "clash" or not name.hold.startswith(prefixes) or not (clash := await board.clash(name)):
            continue
        if clash.path is None:
            raise Rejected(
                f"This task was away for so long that {clash.label} took over its files in {workdir}, so they cannot "
                f"be trusted. {ADVICE}"
            )
        if name.path == path_mark(clash.path) and not await host.real(path := posixpath.join(workdir, clash.path)):
            raise Rejected(f"{path} is also an output of {clash.label}, so it may be either task's. {ADVICE}")


async def release(host: Host, workdir: str, owner: str) -> None:
    board = Board(host, workdir)
    await board.remove(name for name in await board.names() if name.owner == owner and name.kind != "clash")
