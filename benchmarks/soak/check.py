"""The check of what became of the soak's tasks.

The truth is what the programs noted and what slurmctld logged. Of ours it takes only what it judges: the verdicts,
the fetched files, and what each task was told.
"""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.soak.site import Ending
from benchmarks.soak.tasks import CANNOT_WRITE, Task

_NAMES_THE_DISK = re.compile(r"\bdisk\b|no space|quota", re.IGNORECASE)
_STATES = {"COMPLETED": "succeeded", "FAILED": "failed"}
# Slurm's times are whole seconds.
_SLACK = 1


@dataclass
class Findings:
    """Each list has a line for each task. `told` counts, by cause, the tasks that fell short and said why."""

    double_runs: list[str] = field(default_factory=list)
    orphans: list[str] = field(default_factory=list)
    wrong_verdicts: list[str] = field(default_factory=list)
    wrong_data: list[str] = field(default_factory=list)
    told: Counter[str] = field(default_factory=Counter)
    flawless: int = 0
    tasks: int = 0
    faults: Counter[str] = field(default_factory=Counter)

    @property
    def broken(self) -> list[str]:
        return self.double_runs + self.orphans + self.wrong_verdicts + self.wrong_data

    @property
    def clean(self) -> bool:
        """To fail loudly breaks no promise, but a soak of little else has shown nothing."""
        return not self.broken and self.flawless > self.tasks / 2


@dataclass(frozen=True)
class Evidence:
    """`released` has when each task was let go, and `full_times` each start and end of a full disk."""

    folder: Path
    endings: Mapping[str, Sequence[Ending]]
    live: Sequence[tuple[str, ...]]
    released: Mapping[str, float]
    full_times: Sequence[tuple[float, float]]

    def was_full(self, start: float, end: float) -> bool:
        return any(began <= end and start <= ended for began, ended in self.full_times)


class _Note(NamedTuple):
    event: str
    job: str
    index: str
    time: str
    value: str


def _lines(path: Path) -> list[str]:
    return path.read_text().splitlines() if path.exists() else []


class _Case:
    """One task as one process saw it. Its checks yield (list of the findings, or `told`; what happened)."""

    def __init__(self, task: Task, worker: str, evidence: Evidence, uses: Mapping[str, list[float]]) -> None:
        self._task, self._evidence, self._uses = task, evidence, uses
        self._folder = evidence.folder / worker
        self._notes = [_Note(*line.split()) for line in _lines(evidence.folder / "runs" / task.name)]
        self._starts = [note for note in self._notes if note.event == "start"]
        self._ran = {note.job for note in self._starts}
        self._endings = evidence.endings.get(task.name, ())
        self._told = [json.loads(line) for line in _lines(self._folder / "told" / task.name)]
        verdicts = _lines(self._folder / "verdicts" / task.name)
        self._verdict = json.loads(verdicts[0]) if verdicts else {"state": "never given", "time": float("inf")}
        self._said = "\n".join([self._verdict.get("reason", ""), *self._texts("warning")])
        self._disk_was_full = evidence.was_full(evidence.released[task.name], self._verdict["time"])
        self._blames_disk = self._disk_was_full and bool(_NAMES_THE_DISK.search(self._said))

    def _texts(self, kind: str) -> list[str]:
        return [text for _, its_kind, text in self._told if its_kind == kind]

    def _id_came_round(self) -> bool:
        """Say whether another job got this one's id, and so its log file, before the task had ended."""
        return any(
            ending.ended < submitted <= self._verdict["time"]
            for ending in self._endings
            for submitted in self._uses[ending.own_id]
        )

    def findings(self) -> Iterator[tuple[str, str]]:
        yield from self._runs()
        if flaws := list(self._verdicts()):
            yield from flaws
        yield from self._own_data()
        if not flaws and self._task.kind != "endless":
            yield from self._whole_data()

    def _runs(self) -> Iterator[tuple[str, str]]:
        verdict, twice = self._verdict, len(self._starts) > len({note.index for note in self._starts})
        if twice or len(self._ran) > 1:
            yield "double_runs", f"it ran in jobs {sorted(note.job for note in self._starts)}"
        for name, job, state in self._evidence.live:
            if name == self._task.name:
                yield "orphans", f"job {job} is still {state}"
        # Any twin's handle stands for the key, so the verdict's id need not be the one that ran.
        unwatched = self._ran - {verdict["id"]} if verdict.get("id") in self._ran else set()
        unwatched |= {end.job for end in self._endings if end.job in self._ran and end.ended > verdict["time"] + _SLACK}
        if not verdict.get("id"):
            # One of a crowd may be refused, while another watches the job.
            others = (self._evidence.folder / worker / "verdicts" / self._task.name for worker in self._task.workers)
            is_watched = any(json.loads(line).get("id") for path in others for line in _lines(path))
            unwatched = set() if is_watched else self._ran
        if unwatched:
            yield "orphans", f"jobs {sorted(unwatched)} ran unwatched; the verdict is {verdict}"

    def _verdicts(self) -> Iterator[tuple[str, str]]:
        """Yield nothing if the task ended as it was meant to, and Slurm agrees."""
        task, verdict, state = self._task, self._verdict, self._verdict["state"]
        job = verdict.get("id") if verdict.get("id") in self._ran else min(self._ran, default=verdict.get("id"))
        ends = [ending for ending in self._endings if ending.job == job]
        slurms = {(_STATES.get(ending.state, ending.state), ending.code) for ending in ends}
        exits = {note.index: int(note.value) for note in self._notes if note.event == "exit" and note.job == job}
        meant = "failed" if task.code else "succeeded", task.code
        if task.kind == "endless":
            # It may time out before its job has been made.
            if (state, verdict.get("cause")) == ("failed", "time_limit") and all(e.state == "CANCELLED" for e in ends):
                return
        elif slurms == {meant} == {(state, verdict.get("exit_code"))} and sorted(exits) == task.indices:
            return
        # A task that is started again after a refusal finds that in its record.
        was_refused = state == "Rejected" or verdict.get("cause") == "never_started"
        if was_refused and task.kind == "same names" and "scratch" in self._said and not self._ran:
            yield "told", "refused, as another task had its file names"
        elif state == "Unavailable" and task.kind == "endless" and not self._endings:
            yield "told", "timed out in an outage, before its job was made"
        elif state == "lost" and self._id_came_round():
            yield "told", "lost, as its id had come round"
        elif state == "failed" and verdict["exit_code"] == CANNOT_WRITE in exits.values() and self._disk_was_full:
            yield "told", "its program failed on the full disk"
        elif state in ("failed", "Rejected") and self._blames_disk:
            yield "told", "failed, naming the full disk"
        else:
            jobs = [(ending.job, ending.state, ending.code) for ending in self._endings]
            yield "wrong_verdicts", f"Slurm has {jobs} and the program exited with {exits}, but we said {verdict}"

    def _data(self) -> Iterator[tuple[str, Any, Any]]:
        """Yield each thing that the task is to bring home: what it is, what came, and what is right."""
        task, result = self._task, self._verdict.get("result")
        results = result if task.kind == "array" and result else [result] * len(task.indices)
        for index, own in zip(task.indices, results, strict=True) if task.kind != "no files" else ():
            yield "result", own, {"word": task.word, "index": index}
            path = self._folder / "outputs" / f"{task.name}_{index}"
            if path.exists() or not task.code:
                yield "output", path.read_text() if path.exists() else None, f"{task.word} {index}\n"

    def _own_data(self) -> Iterator[tuple[str, str]]:
        """No fault and no warning excuses data that is not the task's own, or not all of it."""
        for note in self._notes:
            if note.event == "read" and note.value != self._task.word:
                yield "wrong_data", f"job {note.job} read the input {note.value}"
        for what, came, right in self._data():
            if came not in (None, right):
                yield "wrong_data", f"its {what} is {came!r}"

    def _whole_data(self) -> Iterator[tuple[str, str]]:
        task, log = self._task, "\n".join(self._texts("output"))
        missing = {what for what, came, _ in self._data() if came is None}
        # A log that other jobs write too holds whatever they leave of it.
        has_log = task.kind not in ("no files", "same log") and not self._id_came_round()
        if has_log and not all(f"{task.name} ends {index}" in log for index in task.indices):
            missing.add("last line")
        if missing and self._blames_disk:
            yield "told", "lacks data, and warned of the full disk"
        elif missing:
            yield "wrong_data", f"it lacks its {' and '.join(sorted(missing))}, and was told {self._said!r}"


def check(tasks: Sequence[Task], evidence: Evidence) -> Findings:
    findings, uses = Findings(tasks=len(tasks)), defaultdict(list)
    for endings in evidence.endings.values():
        for ending in endings:
            uses[ending.own_id].append(ending.submitted)
    for task in tasks:
        found: dict[str, str] = {}
        for worker in task.workers:
            for kind, text in _Case(task, worker, evidence, uses).findings():
                found.setdefault(kind, text if kind == "told" else f"{task.name} ({task.kind}, {worker}): {text}")
        findings.flawless += not found
        if "told" in found:
            findings.told[found.pop("told")] += 1
        for kind, text in found.items():
            getattr(findings, kind).append(text)
        endings = evidence.endings.get(task.name, ())
        findings.faults["id came round"] += sum(min(uses[end.own_id]) < end.submitted for end in endings)
        findings.faults["several processes on one key"] += len(task.workers) > 1
        findings.faults["second job under a key"] += len({ending.job for ending in endings}) > 1
    return findings
