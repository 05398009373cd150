"""Reads the JSON of condor_q, condor_history and condor_status, and says what it means."""

from __future__ import annotations

import json
import posixpath
import re
from dataclasses import dataclass
from typing import Any

from gridjobs.families.batch import records
from gridjobs.model import Capacity, Cause, JobState, Pool
from gridjobs.model.errors import Unavailable
from gridjobs.model.status import Fate, by_exit

Ad = dict[str, Any]
IDLE, RUNNING, REMOVED, COMPLETED, HELD, TRANSFERRING, SUSPENDED = range(1, 8)
# By its owner, at its submit, and while its files are sent. Any other hold lasts until somebody acts.
WANTED_HOLDS = (1, 15, 16)
JOB_ATTRIBUTES = (
    "ClusterId,ProcId,JobStatus,LastJobStatus,JobBatchName,Cmd,Owner,AcctGroup,Iwd,Out,Err,GridArray,TotalSubmitProcs,"
    "QDate,JobCurrentStartDate,EnteredCurrentStatus,NumJobStarts,RemoteHost,LastRemoteHost,ExitCode,ExitBySignal,"
    "ExitSignal,HoldReason,HoldReasonCode,LastHoldReason,LastHoldReasonCode,RemoveReason,LastRejMatchReason,"
    "RequestCpus,RequestMemory,ResidentSetSize_RAW,RemoteUserCpu,RemoteSysCpu,JobMaterializeNextProcId,"
    "JobMaterializePaused,GridTimeLimit,GridHeld"
)
SLOT_ATTRIBUTES = "Machine,SlotType,State,Cpus,Memory,GPUs,TotalSlotCpus,TotalSlotMemory,TotalSlotGPUs,GPUs_DeviceName"
_OVER_TIME = (46, 47)
_FACTORY_REMOVED = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Record(records.Record):
    """`hold` is the code of a hold that lasts, or for which the job was removed. `cause`: why it removed itself."""

    status: int
    hold: int = 0
    cause: Cause | None = None

    @property
    def is_over(self) -> bool:
        """A removed job stays in the queue until its processes are gone."""
        return self.status == COMPLETED or (self.status == REMOVED and self.accounted)


def ads(text: str) -> list[Ad]:
    """Where nothing matches, condor_q prints nothing. A site's banner may stand round the list."""
    if not (start := re.search(r"^\[\s*(\{|\]|\Z)", text, re.MULTILINE)):
        return []
    try:
        return list(json.JSONDecoder().raw_decode(text, start.start())[0])
    except ValueError:
        raise Unavailable(f"HTCondor's list was cut short: {' '.join(text.split())[-300:]}") from None


def _number(ad: Ad, name: str) -> int:
    """An attribute may also be an expression, which comes as text."""
    return int(value) if isinstance(value := ad.get(name), int | float) else 0


def _of_the_cluster(ad: Ad) -> dict[str, Any]:
    return {
        "id": str(ad["ClusterId"]),
        "array_id": str(ad["ClusterId"]) if ad.get("GridArray") or _number(ad, "TotalSubmitProcs") > 1 else "",
        "name": ad.get("JobBatchName") or posixpath.basename(ad.get("Cmd", "")),
        "user": ad.get("Owner", ""),
        "account": ad.get("AcctGroup", ""),
        "workdir": ad.get("Iwd", ""),
        "submitted": _number(ad, "QDate"),
    }


def _own_removal(ad: Ad) -> Cause | None:
    ran = _number(ad, "EnteredCurrentStatus") - _number(ad, "JobCurrentStartDate")
    if ad.get("LastJobStatus") == IDLE:
        return Cause.PREEMPTED
    return Cause.TIME_LIMIT if 0 < _number(ad, "GridTimeLimit") <= ran else None


def record(ad: Ad, *, is_past: bool) -> Record:
    common, status, before = _of_the_cluster(ad), ad["JobStatus"], ad.get("LastJobStatus")
    held = "Hold" if status == HELD else "LastHold" if (status, before) == (REMOVED, HELD) else ""
    hold = _number(ad, f"{held}ReasonCode") if held else 0
    is_removed = status == REMOVED and hold in (0, *WANTED_HOLDS)
    reason = ad.get("RemoveReason" if is_removed else f"{held}Reason" if held else "LastRejMatchReason", "")
    node = (ad.get("RemoteHost") or ad.get("LastRemoteHost") or "").rpartition("@")[2]
    return Record(
        **common,
        tasks=(ad["ProcId"],) if common["array_id"] else (),
        status=status,
        state=(str(status),),
        hold=0 if is_removed else hold,
        cause=_own_removal(ad) if status == REMOVED and node and "PeriodicRemove" in reason else None,
        reason="held" if status == IDLE and ad.get("GridHeld") else reason.strip(),
        exit_code=ad.get("ExitCode"),
        signal=_number(ad, "ExitSignal") if ad.get("ExitBySignal") else 0,
        nodes=node,
        started=_number(ad, "JobCurrentStartDate"),
        ended=_number(ad, "EnteredCurrentStatus") * (status in (REMOVED, COMPLETED)),
        restarts=max(_number(ad, "NumJobStarts") - 1, 0),
        stdout=posixpath.join(common["workdir"], ad.get("Out", "/dev/null")),
        stderr=posixpath.join(common["workdir"], ad.get("Err", "/dev/null")),
        cpus=_number(ad, "RequestCpus") or None,
        memory=_number(ad, "RequestMemory") * 2**20 or None,
        cpu_seconds=float(_number(ad, "RemoteUserCpu") + _number(ad, "RemoteSysCpu")),
        peak_memory=_number(ad, "ResidentSetSize_RAW") * 1024 or None,
        accounted=is_past or status == COMPLETED,
    )


def unmade(factory: Ad) -> list[Record]:
    """Under `max_materialize`, an array's later elements are in no list of jobs."""
    tasks = tuple(range(_number(factory, "JobMaterializeNextProcId"), _number(factory, "TotalSubmitProcs")))
    if not tasks or factory.get("JobMaterializePaused") == _FACTORY_REMOVED:
        return []
    reason = "waiting for other elements to end"
    return [Record(**_of_the_cluster(factory), tasks=tasks, status=IDLE, state=(str(IDLE),), reason=reason)]


def _parked(record: Record) -> Fate:
    if record.hold in _OVER_TIME or re.search(r"(wall|run).?time|time.?limit", record.reason, re.IGNORECASE):
        cause = Cause.TIME_LIMIT
    elif "memory" in record.reason.lower():
        cause = Cause.OUT_OF_MEMORY
    else:
        # The other codes tell of files and programs that the job could not be started with.
        cause = Cause.UNKNOWN if record.hold in (3, 26, 34) and record.nodes else Cause.NEVER_STARTED
    return Fate(JobState.FAILED, cause, reason=f"HTCondor held it (code {record.hold}): {record.reason}")


def fate(record: Record) -> Fate:
    """A removed job may show exit code 0, and a completed one may have failed."""
    if record.status == COMPLETED:
        if record.exit_code is None and not record.signal:
            return Fate(JobState.FAILED, Cause.UNKNOWN, reason="HTCondor has no exit code for it")
        return by_exit(record.exit_code or 0, record.signal)
    if record.is_over and record.hold:
        return _parked(record)
    if record.is_over and record.cause:
        what = "passed its time limit" if record.cause is Cause.TIME_LIMIT else "was evicted, and not run again"
        return Fate(JobState.FAILED, record.cause, reason=f"the job {what}")
    if record.is_over and "condor_rm" not in record.reason and record.reason:
        return Fate(JobState.FAILED, Cause.UNKNOWN if record.nodes else Cause.NEVER_STARTED, reason=record.reason)
    if record.is_over:
        return Fate(JobState.CANCELLED)
    if record.status == IDLE or (record.status == HELD and (record.hold in WANTED_HOLDS or not record.nodes)):
        return Fate(JobState.QUEUED, reason=f"held: {record.reason}" if record.status == HELD else record.reason)
    if record.status == SUSPENDED:
        return Fate(JobState.SUSPENDED)
    reason = record.reason if record.status == HELD else ""
    return Fate(JobState.RUNNING if record.nodes or record.status == RUNNING else JobState.QUEUED, reason=reason)


def capacity_of(slots: list[Ad]) -> Capacity:
    """What a partitionable slot has given away is in dynamic ones, and what it has left is free."""
    by_card: dict[str | None, list[Ad]] = {}
    for slot in slots:
        if slot.get("SlotType") != "Dynamic":
            by_card.setdefault(slot.get("GPUs_DeviceName"), []).append(slot)
    pools = []
    for card, own in by_card.items():
        amounts: dict[str, Any] = {}
        for field, name, unit in (("cpus", "Cpus", 1), ("memory", "Memory", 2**20), ("gpus", "GPUs", 1)):
            totals = [_number(slot, f"TotalSlot{name}") * unit for slot in own]
            free = sum(_number(slot, name) * unit for slot in own if slot.get("State") == "Unclaimed")
            amounts |= {field: sum(totals), f"node_{field}": max(totals), f"free_{field}": free}
        pools.append(Pool(gpu_type=card, nodes=len({slot.get("Machine") for slot in own}), **amounts))
    return Capacity(tuple(pools))
