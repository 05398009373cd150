"""Copies a succeeded job's outputs, and lets through only what the job itself has left."""

from __future__ import annotations

import asyncio
import contextlib
import os
import posixpath
import time
import zlib
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from gridjobs.client import arrays, closings
from gridjobs.client.packs.layout import locate
from gridjobs.client.session import Session
from gridjobs.client.sharing import deliveries, holds
from gridjobs.client.sharing.declared import is_named_like_a_file, sha256_of
from gridjobs.client.sharing.deliveries import Delivery
from gridjobs.concurrency import each
from gridjobs.launch.closing import Closing, Stamp
from gridjobs.lifecycle import matches
from gridjobs.model import ElementStatus, JobRef, JobSpec, JobState, JobStatus, patterns
from gridjobs.model.errors import Rejected
from gridjobs.transport.hosts import Host, staging

_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
# Of an array, what was left is told by those that ended last.
_LAST_ELEMENTS = 40
_APART = "; to keep them all, make a folder the output, and put $GRID_REPLICA into the names of its files"


@dataclass(frozen=True, kw_only=True)
class Errand:
    """`since`: when the task began. `alone`: it has no other replica. `first`: no earlier job has done a part.

    `makers`: the job, element and status behind each output that is one element's. `salvaging`: the task has failed.
    `as_they_are`: the user wants even what a failed job or element has left.
    `keep` is shown each output that is beyond doubt, where its copy is, and of a pattern which files there are its.
    """

    status: JobStatus
    outputs: dict[str, str]
    patterns: Collection[str] = ()
    inputs: Sequence[str]
    delivery: Delivery
    since: float
    own_folder: str
    is_retry: bool = False
    alone: bool
    first: bool
    makers: Mapping[str, tuple[JobRef, int | None, ElementStatus]]
    salvaging: bool = False
    as_they_are: bool = False
    keep: Callable[[str, str, Sequence[str] | None], Awaitable[None]] | None = None


class NotCopied(Rejected):
    """`problems` are by output. The others have been copied, and `warnings` are about those."""

    def __init__(self, problems: Mapping[str, str], warnings: Sequence[str]) -> None:
        super().__init__("\n".join(problems.values()))
        self.problems, self.warnings = problems, warnings


class _NotYet(Exception):
    pass


def cksum_of(path: str) -> int:
    """Return what POSIX `cksum` does. Its CRC is zlib's with the bits in reverse order, and covers the length."""
    crc, size = 0xFFFFFFFF, 0
    with open(path, "rb") as file:
        while piece := file.read(2**20):
            crc, size = zlib.crc32(piece.translate(_REVERSED), crc), size + len(piece)
    crc = zlib.crc32(size.to_bytes((size.bit_length() + 7) // 8, "little").translate(_REVERSED), crc)
    return int(f"{crc:032b}"[::-1], 2)


def _files_in(folder: str) -> list[str]:
    return [os.path.join(top, name) for top, _, names in os.walk(folder) for name in names]


def _fits(stamp: Stamp, copy: str, *, exactly: bool) -> bool:
    if os.path.isdir(copy) != (stamp.files is not None):
        return False
    if stamp.files is not None:
        # Links to files are copied too, and others may add to a folder.
        sizes = list(map(os.path.getsize, _files_in(copy)))
        return len(sizes) >= stamp.files and sum(sizes) >= stamp.size
    if stamp.grows or not exactly:
        return os.path.getsize(copy) >= stamp.size
    return os.path.getsize(copy) == stamp.size and (stamp.checksum is None or stamp.checksum == cksum_of(copy))


async def speak_for(outputs: dict[str, str], delivery: Delivery) -> None:
    """Refuse, before anything is submitted, a file that a sibling has as its output too."""
    for inside, outside in outputs.items() if delivery.siblings else ():
        target = await staging.target_of(outside) if "://" not in outside.removeprefix("file://") else ""
        is_file = is_named_like_a_file(inside, outside) and not patterns.is_pattern(inside)
        if target and is_file and not await asyncio.to_thread(os.path.isdir, target):
            await asyncio.to_thread(deliveries.note, target, delivery, time.time())


async def fetch(session: Session, errand: Errand) -> list[str]:
    """Return warnings. Outputs that can be copied are, before the rest are named in one `NotCopied`."""
    status, backend = errand.status, session.backend
    spec, ref = JobSpec(outputs=errand.outputs), status.handle.refs[0]
    if (place := await session.call(lambda: backend.folder_of(ref))) is None:
        if errand.outputs:
            await session.call(lambda: backend.stage_out(ref, spec))
        return []
    fetching = _Fetching(session, errand, *place)
    await session.call(fetching.check_unspoilt)
    return await fetching.run() if errand.outputs else []


@dataclass
class _Fetching:
    session: Session
    errand: Errand
    host: Host
    folder: str
    warnings: list[str] = field(default_factory=list)
    of_packs: dict[tuple[JobRef, int | None], Closing | None] = field(default_factory=dict)
    # The job's path of each file of this machine that an output has taken.
    sources: dict[str, str] = field(default_factory=dict)
    last_try: bool = False

    @property
    def is_shared(self) -> bool:
        return posixpath.basename(self.folder) != self.errand.own_folder

    async def check_unspoilt(self) -> None:
        if self.is_shared:
            tokens = [ref.token for ref in self.errand.status.handle.refs]
            await holds.check_unspoilt(self.host, self.folder, self.errand.delivery.owner, tokens)

    async def _closings(self) -> list[Closing]:
        status = self.errand.status
        done = [(index, item) for index, item in arrays.elements_of(status) if item.state is JobState.SUCCEEDED]
        done.sort(key=lambda pair: pair[1].ended_at.timestamp() if pair[1].ended_at else 0)
        last = {locate(status.handle, index): item for index, item in done[-_LAST_ELEMENTS:]}
        return [line for line in await each(lambda place: self._closing(*place, last[place]), last) if line]

    async def _closing(self, ref: JobRef, index: int | None, item: ElementStatus) -> Closing | None:
        if not ref.get("pack"):
            return (await closings.arrival_of(self.session, ref, index, item)).closing
        # A pack's line has been waited for already, and a pack that was killed has none.
        if (ref, index) not in self.of_packs:
            arrival = await closings.arrival_of(self.session, ref, index, ElementStatus(state=JobState.LOST))
            self.of_packs[ref, index] = arrival.closing
        return self.of_packs[ref, index]

    async def run(self) -> list[str]:
        status, lines = self.errand.status, await self._closings()
        deadline = closings.deadline_for(self.session, status.handle.refs[0], status)
        problems = {}
        for inside, outside in sorted(self.errand.outputs.items(), key=lambda entry: entry[0] in self.errand.patterns):
            own, doubts = lines, len(self.warnings)
            if maker := self.errand.makers.get(inside):
                own = [line] if (line := await self._closing(*maker)) else []
            stamps = [stamp for line in own if (stamp := line.stamp(inside))]
            if is_pattern := inside in self.errand.patterns and not stamps and not await self._exists(inside):
                stamps = [stamp for line in own if (stamp := line.matched(inside))]
            # Each element has seen what was there when it ended, and the fullest view is the latest.
            stamp = max(stamps, key=lambda stamp: (stamp.files or 0, stamp.size), default=None)
            if stamps and all(stamp.old for stamp in stamps):
                self._warn_of_age(inside, "is older than the job, which has not written to it")
            elif stamp and stamp.kept and (self.is_shared or self.errand.is_retry):
                self._warn_of_age(
                    inside, f"also holds files that are older than the job: {stamp.kept:,} of {stamp.files:,}"
                )
            try:
                lacks = own and own[0].lacks(inside) and not is_pattern
                if lacks and (maker or status.elements is None) and self.is_shared:
                    raise staging.missing(self.host, posixpath.join(self.folder, inside))
                if self.errand.salvaging and not maker:
                    if not (self.errand.as_they_are or await self._is_as_a_success_left_it(inside, stamp, lines)):
                        raise Rejected("No element that succeeded has left it as it is; outputs_on_failure copies it")
                    self.warnings.append(f"the output {inside!r} is copied as it was left, and may be partial or old")
                copy = self._copy_matches if is_pattern else self._copy
                await self._in_time(partial(copy, inside, outside, stamp, doubts), deadline)
            except Rejected as error:
                problems[inside] = staging.not_copied(inside, error)
        if problems:
            raise NotCopied(problems, self.warnings)
        return self.warnings

    async def _exists(self, inside: str) -> bool:
        return bool(await self.session.call(lambda: self.host.walk(posixpath.join(self.folder, inside))))

    async def _is_as_a_success_left_it(self, inside: str, stamp: Stamp | None, lines: Sequence[Closing]) -> bool:
        """Nobody knows which element has written an output of the whole array, but some are plainly not finished."""
        if stamp is None or not stamp.size or any(line.mishap for line in lines):
            return False
        return stamp.files is not None or not await self.host.read(posixpath.join(self.folder, inside), stamp.size, 1)

    def _warn_of_age(self, inside: str, problem: str) -> None:
        errand = self.errand
        if errand.first and posixpath.normpath(inside) not in errand.inputs:
            self.warnings.append(f"the output {inside!r} {problem}")

    async def _in_time(self, attempt: Callable[[], Awaitable[None]], deadline: float) -> None:
        tries = 0
        while True:
            self.last_try = time.monotonic() >= deadline
            with contextlib.suppress(_NotYet):
                return await self.session.call(attempt)
            await closings.pause_until(deadline, tries)
            tries += 1

    async def _copy(self, inside: str, outside: str, stamp: Stamp | None, doubts: int) -> None:
        async def approve(copy: str, target: str) -> None:
            if self.errand.patterns:
                files = await asyncio.to_thread(_files_in, copy)
                self._take(inside, target, [path[len(copy) + 1 :] for path in files] or [""])
            await self._approve(inside, stamp, copy, target)
            if self.errand.keep and len(self.warnings) == doubts:
                await self.errand.keep(inside, copy, None)

        if stamp and not self.last_try and not await self._seems_there(inside, stamp):
            raise _NotYet
        await staging.fetch_output(self.host, self.folder, inside, outside, approve)

    async def _copy_matches(self, inside: str, outside: str, stamp: Stamp | None, doubts: int) -> None:
        errand, top = self.errand, patterns.split(inside)[0]
        found = await matches.look(self.host, self.folder, inside, errand.own_folder)
        exactly = (errand.status.elements is None or inside in errand.makers) and (errand.alone or not self.is_shared)
        if stamp and not (found and found.fit(stamp, exactly=exactly and self.is_shared)):
            self._doubt(inside, stamp, exactly=exactly and found is not None)
        # For a job that builds on an earlier one, the inputs have been copied anew.
        inputs = set(errand.inputs)
        own = [e for e in (found.own if found else ()) if errand.first or staging.join(top, e.path) not in inputs]
        if not (found and own):
            raise matches.nothing_found(self.host, posixpath.join(self.folder, inside), found)
        old = [path for path in found.old if not matches.is_among(staging.join(top, path), inputs)]
        names = [entry.path for entry in own]

        async def approve(copy: str, target: str) -> None:
            await self.check_unspoilt()
            self._take(top, target, names)
            for name in names:
                await self._deliver(os.path.join(copy, name), os.path.join(target, name))
            if not errand.alone:
                await self._warn_of_replacing(inside, copy, target)
            if old and (self.is_shared or errand.is_retry):
                problem = f"leaves out the files that are older than the job: {len(old):,}, such as {min(old)}"
                self.warnings.append(f"the output {inside!r} {problem}")
            if errand.keep and len(self.warnings) == doubts:
                await errand.keep(inside, copy, names)

        folder = patterns.folder_for(inside, outside)
        await staging.fetch_some(self.host, staging.join(self.folder, top), own, folder, approve)

    def _take(self, inside: str, target: str, names: Sequence[str]) -> None:
        """What a pattern matches is known only now, and may land where another output does."""
        for name in names:
            source, place = posixpath.normpath(staging.join(inside, name)), staging.join(target, name)
            if self.sources.setdefault(place, source) != source:
                raise Rejected(f"{source} and {self.sources[place]} would both be copied to {place}")

    async def _seems_there(self, inside: str, stamp: Stamp) -> bool:
        """Spare a large copy that would be thrown away."""
        path = posixpath.join(self.folder, inside)
        if stamp.files is None:
            last = await self.host.read(path, max(stamp.size - 1, 0), 1)
            return bool(last) if stamp.size else last is not None
        real = await self.host.real(path)
        return real is not None and sum(entry.kind != "folder" for entry in await self.host.walk(real)) >= stamp.files

    async def _approve(self, inside: str, stamp: Stamp | None, copy: str, target: str) -> None:
        errand = self.errand
        await self.check_unspoilt()
        is_folder = await asyncio.to_thread(os.path.isdir, copy)
        # Elements, replicas and, in a folder, other tasks may all have written there since.
        exactly = (errand.status.elements is None or inside in errand.makers) and not (
            self.is_shared and (is_folder or not errand.alone)
        )
        if stamp and not await asyncio.to_thread(_fits, stamp, copy, exactly=exactly):
            self._doubt(inside, stamp, exactly=exactly)
        if not is_folder:
            await self._deliver(copy, target)
        if is_folder or not errand.alone:
            await self._warn_of_replacing(inside, copy, target)

    def _doubt(self, inside: str, stamp: Stamp, *, exactly: bool) -> None:
        if not self.last_try:
            raise _NotYet
        what = f"{stamp.size:,} bytes" + (f" in {stamp.files:,} files" if stamp.files is not None else "")
        problem = f"is not what the job left ({what}): it has been changed since, or has not all arrived"
        if exactly:
            raise Rejected(f"It {problem}" + (f". {holds.ADVICE}" if self.is_shared else ""))
        self.warnings.append(f"the output {inside!r} {problem}")

    async def _deliver(self, copy: str, target: str) -> None:
        delivery = self.errand.delivery.model_copy(update={"sha256": await asyncio.to_thread(sha256_of, copy)})
        await asyncio.to_thread(deliveries.note, target, delivery, self.errand.since)

    async def _warn_of_replacing(self, inside: str, copy: str, target: str) -> None:
        errand = self.errand
        if copy != target and (fresh := await asyncio.to_thread(_fresh_and_different, copy, target, errand.since)):
            whose, advice = ("something else", "") if errand.alone else ("another replica", _APART)
            self.warnings.append(
                f"the output {inside!r} has replaced {len(fresh)} of the files that {whose} wrote while this "
                f"task ran, such as {fresh[0]}{advice}"
            )


def _fresh_and_different(copy: str, target: str, since: float) -> list[str]:
    pairs = [(new, os.path.join(target, os.path.relpath(new, copy))) for new in _files_in(copy)] or [(copy, target)]
    fresh = ((new, old) for new, old in pairs if os.path.isfile(old) and os.path.getmtime(old) > since)
    return [old for new, old in fresh if os.path.isfile(new) and sha256_of(new) != sha256_of(old)]
