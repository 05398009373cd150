"""What a scheduler's history tells late or never, as the names of empty files in a folder for each job.

A job notes its start and its end. The submitter notes that it has cancelled the job, or removed it as parked for good.
Notes count only for a job that has left the queue. Running jobs outlive releases, so the names may not change:

    KIND,TASK,CODE,SIGNAL,STARTED,NOTED,NODE,JOB_NAME
"""

from __future__ import annotations

import contextlib
import posixpath
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from shlex import quote
from typing import Literal

from gridjobs.families.batch.records import Record, is_same_job, lookup_id
from gridjobs.families.batch.request import path_in
from gridjobs.families.batch.scheduler import AnyScheduler
from gridjobs.launch.script import quote_path
from gridjobs.launch.seal import KEPT_DAYS
from gridjobs.model import Cause, JobRef, JobState
from gridjobs.model.errors import Rejected
from gridjobs.model.status import Fate, by_exit
from gridjobs.transport.hosts import Host

Kind = Literal["start", "end", "cancel", "parked", "lost"]
FOLDER = "notes1"
_ALL_TASKS = "all"
_NAME = re.compile(r"(start|end|cancel|parked),(\d*|all),(\d*),(\d*),(\d*),(\d+),([^,]*),(.*)", re.ASCII)
_PRUNE = f"""\
(cd "${{grid_notes%/*}}" && [ -z "$(find .pruned -mmin -1440)" ] && touch .pruned &&
  find . -maxdepth 1 -name '[a-z]*.*' -type d -mtime +{KEPT_DAYS} -exec rm -rf {{}} + &) >/dev/null 2>&1 9>&-"""


@dataclass(frozen=True, slots=True, kw_only=True)
class Note(Record):
    kind: Kind

    @property
    def is_over(self) -> bool:
        return self.kind != "start"

    @property
    def fate(self) -> Fate:
        if self.kind == "end":
            return by_exit(self.exit_code or 0, self.signal)
        return {
            "start": Fate(JobState.RUNNING, reason="it has left the queue, and is not yet in the history"),
            "cancel": Fate(JobState.CANCELLED),
            "parked": Fate(JobState.FAILED, Cause.NEVER_STARTED, reason=self.reason),
            "lost": Fate(JobState.LOST, reason="it was killed, and the history does not say why"),
        }[self.kind]


def fate_of(scheduler: AnyScheduler, record: Record) -> Fate:
    return record.fate if isinstance(record, Note) else scheduler.fate(record)


def folder_name(backend_name: str, job_id: str) -> str:
    return f"{backend_name}.{job_id}"


def _prefix(marks_folder: str, backend_name: str) -> str:
    return posixpath.join(posixpath.dirname(marks_folder), FOLDER, folder_name(backend_name, ""))


def script_lines(marks_folder: str, backend_name: str, job_id: str, task: str, name: str) -> list[str]:
    """Return lines that define `grid_note KIND` and clear old notes away. `job_id` and `task` are expressions."""
    file = f'"$grid_notes/$1,{task},$grid_code,$grid_signal,$grid_began,$(date +%s),$(uname -n),"{quote(name)}'
    return [
        f'grid_notes={quote_path(_prefix(marks_folder, backend_name))}"{job_id}"; grid_began=$(date +%s)',
        f'grid_note() {{ [ -d "$grid_notes" ] || mkdir -p "$grid_notes"; true >{file}; }} 2>/dev/null',
        _PRUNE,
    ]


def parse(job_id: str, file_name: str) -> Note | None:
    if not (found := _NAME.fullmatch(file_name)):
        return None
    kind, task, code, signal, started, noted, node, name = found.groups()
    return Note(
        kind=kind,  # type: ignore[arg-type]
        id=job_id,
        state=(kind,),
        array_id=job_id if task else "",
        tasks=None if task == _ALL_TASKS else (int(task),) if task else (),
        name=name,
        exit_code=int(code) if code else None,
        signal=int(signal or 0),
        started=int(started or 0),
        ended=int(noted) * (kind != "start"),
        nodes=node,
    )


class Notes:
    """`own_marks` returns the connection's folder of marks, for a reference that names none.

    What cannot be read or written is no error: the scheduler's history may yet tell.
    """

    def __init__(self, host: Host, backend_name: str, own_marks: Callable[[], Awaitable[str]]) -> None:
        self._host = host
        self._backend_name = backend_name
        self._own_marks = own_marks

    async def _folder(self, ref: JobRef) -> str:
        marks = path_in(ref, ref.get("marks")) if ref.get("marks") else await self._own_marks()
        return _prefix(marks, self._backend_name) + lookup_id(ref)

    async def of(self, ref: JobRef) -> list[Note]:
        """Return a job's notes, without those of runs that another has followed."""
        notes = []
        with contextlib.suppress(Rejected):
            folder = await self._folder(ref)
            for name in await self._host.names(folder):
                if (note := parse(lookup_id(ref), name)) and is_same_job(ref, note):
                    reason = await self._host.read(f"{folder}/{name}", 0, 2000) if note.kind == "parked" else None
                    notes.append(replace(note, reason=reason.decode(errors="replace")) if reason else note)
        runs = sorted((note for note in notes if note.kind in ("start", "end")), key=lambda note: note.started)
        latest = {note.tasks: note.started for note in runs}
        return [note for note in notes if note.kind not in ("start", "end") or note.started == latest[note.tasks]]

    async def write(self, ref: JobRef, kind: Kind, record: Record, task: int | None) -> str:
        """Note what is about to be done to a task, or else to the whole job. Return the note's path."""
        which = "" if not record.array_id else _ALL_TASKS if task is None else task
        ran = (record.started, record.hosts[0]) if record.nodes and not record.array_id else ("", "")
        name = f"{kind},{which},,,{ran[0]},{int(time.time())},{ran[1]},{record.name.replace('/', '_')[-150:]}"
        folder = await self._folder(ref)
        with contextlib.suppress(Rejected):
            await self._host.mkdir(folder)
            await self._host.create(f"{folder}/{name}", record.reason.encode() * (kind == "parked"), 0o644)
        return f"{folder}/{name}"

    async def take_back(self, path: str) -> None:
        with contextlib.suppress(Rejected):
            await self._host.remove(path)
