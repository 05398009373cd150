"""Reads what qstat and qacct print, and says what it means. They run with TZ=UTC, as their times have no zone."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from xml.etree import ElementTree

from gridjobs.families.batch import records
from gridjobs.model import Cause, JobState, parse_indices
from gridjobs.model.errors import Unavailable
from gridjobs.model.status import Fate, by_exit

# Exit code 99 would run the job again, 100 would park it, and SIGKILL is how qdel ends one. So where its program has
# ended in one of these ways, our script ends by a signal that stands for it. Here as (exit code, signal).
STAND_INS = {60: (137, 9), 61: (99, 0), 62: (100, 0)}
_RUNS_AGAIN = (24, 25)
_OVER_A_LIMIT = {37: None, 44: Cause.TIME_LIMIT, 45: Cause.TIME_LIMIT, 46: Cause.OUT_OF_MEMORY, 52: Cause.OUT_OF_MEMORY}
_BAD_FILES = (26, 27, 28, 31)
_BY_SIGNAL = 100
_TIMES = ("%Y-%m-%dT%H:%M:%S", "%a %b %d %H:%M:%S %Y", "%m/%d/%Y %H:%M:%S", "%Y-%m-%d %H:%M:%S")


@dataclass(frozen=True, slots=True, kw_only=True)
class Record(records.Record):
    """`failed` is the accounting's code, and None in the queue. `seconds` is the job's time limit."""

    failed: int | None = None
    seconds: int = 0

    @property
    def is_over(self) -> bool:
        return self.parked or self.failed not in (None, *_RUNS_AGAIN)


def seconds_in(text: str) -> int:
    """Read `3600` or `1:00:00`, whose parts may be empty. Anything else is 0."""
    found = re.fullmatch(r"(?:(\d{0,5}):(\d{0,5}):)?(\d{0,8})(?:\.\d*)?", text, re.ASCII)
    return sum(int(part or 0) * unit for part, unit in zip(found.groups(), (3600, 60, 1), strict=True)) if found else 0


def size_in(text: str) -> int:
    """Read `4G`, or `4g` in powers of 1000. Anything else is 0."""
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d*)?)([KMGTkmgt]?)B?", text, re.ASCII)):
        return 0
    return int(float(found[1]) * (1000 if found[2].islower() else 1024) ** " KMGT".index(found[2].upper() or " "))


def _epoch(text: str) -> int:
    for form in _TIMES:
        with contextlib.suppress(ValueError):
            return int(datetime.strptime(text.partition(".")[0], form).replace(tzinfo=UTC).timestamp())
    return 0


def document(text: str) -> ElementTree.Element:
    """A site's banner may stand round it. One that is cut short must not pass for an empty queue."""
    try:
        return ElementTree.fromstring(text[text.index("<job_info") : text.rindex("</job_info>")] + "</job_info>")
    except (ValueError, ElementTree.ParseError):
        raise Unavailable(f"qstat gave no list of jobs: {' '.join(text.split())[-300:]}") from None


def queue(text: str) -> Iterator[Record]:
    for job in document(text).iter("job_list"):
        has = {part.tag: part.text or "" for part in job}
        queue_name, _, node = has.get("queue_name", "").partition("@")
        tasks = parse_indices(has.get("tasks", ""))
        yield Record(
            id=has["JB_job_number"],
            array_id=has["JB_job_number"] if tasks else "",
            tasks=tasks,
            state=(has["state"],),
            parked="E" in has["state"] and not node,
            name=has.get("full_job_name") or has["JB_name"],
            user=has.get("JB_owner", ""),
            partition=queue_name or has.get("hard_req_queue", ""),
            nodes=node,
            submitted=_epoch(has.get("JB_submission_time", "")),
            started=_epoch(has.get("JAT_start_time", "")),
        )


def past(text: str, memory_resource: str) -> Iterator[Record]:
    for block in re.split(r"^={20,}$", text, flags=re.MULTILINE)[1:]:
        has = dict(re.findall(r"^(\w+) +(.*?) *$", block, re.MULTILINE))
        failed, code = (re.match(r"(\d+)[ :]*(.*)", has.get(name, "")) for name in ("failed", "exit_status"))
        if not (failed and code and "jobnumber" in has) or has.get("pe_taskid", "NONE") != "NONE":
            continue
        asked = dict(re.findall(r"(\w+)=([^, ]+)", has.get("category", "")))
        task, slots = has.get("taskid", ""), int(has.get("slots", 1))
        # With limits on virtual memory, that is what a job needs. Else the resident peak is, which is in kB.
        resident = size_in(has.get("ru_maxrss", "")) * 1024
        cpu = re.match(r"[\d.]+", has.get("cpu", ""))
        yield Record(
            id=has["jobnumber"],
            array_id=has["jobnumber"] if task.isdecimal() else "",
            tasks=(int(task),) if task.isdecimal() else (),
            state=("ended",),
            name=has.get("jobname", ""),
            failed=int(failed[1]),
            reason=failed[2],
            exit_code=int(code[1]),
            user=has.get("owner", ""),
            account=has.get("account", ""),
            partition=has.get("qname", ""),
            nodes=has.get("hostname", ""),
            submitted=_epoch(has.get("qsub_time", "")),
            started=_epoch(has.get("start_time", "")),
            ended=_epoch(has.get("end_time", "")),
            seconds=seconds_in(asked.get("h_rt", "")),
            cpus=slots,
            memory=size_in(asked.get(memory_resource, "")) * slots or None,
            cpu_seconds=float(cpu[0]) if cpu else None,
            peak_memory=max(size_in(has.get("maxvmem", "")), resident) or None,
            accounted=True,
        )


def _while_listed(record: Record) -> Fate:
    state = record.state[0]
    if record.parked:
        return Fate(JobState.FAILED, Cause.NEVER_STARTED, reason=record.reason or "Grid Engine has parked it (Eqw)")
    if record.nodes and "q" not in state:
        return Fate(JobState.SUSPENDED if set(state) & set("sST") else JobState.RUNNING)
    reasons = {"h": "held, or waiting for other jobs", "R": "requeued"}
    return Fate(JobState.QUEUED, reason="; ".join(words for letter, words in reasons.items() if letter in state))


def fate(record: Record) -> Fate:
    """A success needs both `failed` and the exit status to be 0."""
    failed, code = record.failed, record.exit_code or 0
    if failed is None or failed in _RUNS_AGAIN:
        return _while_listed(record) if failed is None else Fate(JobState.QUEUED, reason="requeued")
    is_late = 0 < record.seconds <= record.ended - record.started + 1
    if failed in _OVER_A_LIMIT or (failed == _BY_SIGNAL and code == 137 and is_late):
        is_large = bool(record.memory) and (record.peak_memory or 0) >= 0.9 * (record.memory or 0)
        cause = _OVER_A_LIMIT.get(failed) or (Cause.OUT_OF_MEMORY if is_large and not is_late else Cause.TIME_LIMIT)
        limit = "time limit" if cause is Cause.TIME_LIMIT else "limit on memory"
        return Fate(JobState.FAILED, cause, reason=f"Grid Engine ended the job at its {limit}")
    if failed == _BY_SIGNAL and code == 137:
        return Fate(JobState.CANCELLED, reason="it was deleted with qdel, or killed from outside")
    if failed == _BY_SIGNAL and code > 128:
        return by_exit(*STAND_INS.get(code - 128, (code, code - 128)))
    if not failed or (failed == 30 and code):
        return by_exit(code)
    cause = Cause.NEVER_STARTED if failed in _BAD_FILES else Cause.NODE_FAILURE
    return Fate(JobState.FAILED, cause, reason=f"Grid Engine failed in {record.reason or 'running it'} (code {failed})")
