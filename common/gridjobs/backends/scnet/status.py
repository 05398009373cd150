"""SCNet's two records of a job, live and in the history, as our status."""

from __future__ import annotations

from datetime import datetime, timedelta, timezone

from gridjobs.families.web.replies import Row, moment
from gridjobs.model import Cause, JobHandle, JobState, JobStatus, split_job_name

# Times come and go without a zone.
CHINA = timezone(timedelta(hours=8))
TIME_FORMAT = "%Y-%m-%d %H:%M:%S"
_LIVE = {
    "statQ": (JobState.QUEUED, ""),
    "statW": (JobState.QUEUED, "waiting"),
    "statH": (JobState.QUEUED, "held"),
    "statR": (JobState.RUNNING, ""),
    "statS": (JobState.SUSPENDED, ""),
}
_FAILURES = {"statD": Cause.UNKNOWN, "statT": Cause.TIME_LIMIT, "statN": Cause.NODE_FAILURE}
_ENDING = ("statC", "statE", "statX", "statDE", *_FAILURES)
_PATHS = ("workDir", "workdir", "outputPath", "stdout")
_NATIVE = ("jobName", "jobStatus", "jobState", "jobExitStatus", "exitCode", "queue", *_PATHS)


def is_live(row: Row) -> bool:
    """Say whether a row of the live list is of a job that goes on, as one in a state unknown to us may."""
    return bool(row) and row.get("jobStatus") not in _ENDING


def _time(value: object) -> datetime | None:
    try:
        return datetime.strptime(str(value), TIME_FORMAT).replace(tzinfo=CHINA)
    except ValueError:
        return moment(value, 1000)


def _verdict(past: Row) -> Row | None:
    word, code = past.get("jobState") or past.get("jobStatus"), str(past.get("jobExitStatus") or 0)
    if word == "statDE":
        return {"state": JobState.CANCELLED}
    if word == "statC" and code == "0":
        return {"state": JobState.SUCCEEDED, "exit_code": 0}
    if word in _FAILURES or (word in ("statC", "statE") and code != "0"):
        # jobExitStatus is not the plain exit code, so that is taken from the job's output.
        reason = f"SCNet reports {word}, with exit status {code}"
        return {"state": JobState.FAILED, "cause": _FAILURES.get(word or "", Cause.UNKNOWN), "reason": reason}
    return None


def status_of(handle: JobHandle, live: Row | None, past: Row | None) -> JobStatus:
    """Only the history gives a verdict: the live list may show `statC` for a job that failed."""
    live = live or {}
    fields: Row
    started, ended = _time(live.get("jobStartTime")), _time((past or {}).get("jobEndTime"))
    if started and ended and ended < started:
        # The history has only an earlier run of a job that was run again.
        past = None
    if is_live(live):
        unknown = JobState.RUNNING if started else JobState.QUEUED, f"SCNet reports {live.get('jobStatus')}"
        state, words = _LIVE.get(str(live.get("jobStatus")), unknown)
        why = live.get("reason") if live.get("jobStatus") in _LIVE and state is JobState.QUEUED else None
        row, fields = live, {"state": state, "reason": words if why == "None" else why or words}
    else:
        row = {**live, **{name: value for name, value in (past or {}).items() if value not in (None, "")}}
        word = row.get("jobState") or row.get("jobStatus")
        waiting = {"state": JobState.RUNNING, "reason": f"SCNet reports {word}; waiting for a verdict in its history"}
        fields = _verdict(past or {}) or waiting
    state = JobState(fields["state"])
    return JobStatus(
        handle=handle,
        name=split_job_name(row.get("jobName") or "")[0],
        submitted_at=_time(row.get("jobQueueTime") or row.get("jobSubmitTime")),
        started_at=None if state is JobState.QUEUED else _time(row.get("jobStartTime")),
        ended_at=_time(row.get("jobEndTime")) if state.ended else None,
        native={name: row[name] for name in _NATIVE if name in row},
        **fields,
    )
