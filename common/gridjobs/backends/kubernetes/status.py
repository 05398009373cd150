"""From a Job and its pods to our status. Whether it has ended, and well, is the Job's word; the pods tell why."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from gridjobs.backends.kubernetes import marks
from gridjobs.backends.kubernetes.capacity import quantity
from gridjobs.backends.kubernetes.marks import Object, annotation, condition
from gridjobs.backends.kubernetes.views import View
from gridjobs.model import Cause, ElementStatus, JobHandle, JobState, JobStatus, Usage, parse_indices
from gridjobs.model.status import by_exit

_NODE_GONE = ("DeletionByTaintManager", "DeletionByPodGC")
NO_POD = "it has no pod yet"


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text and not text.startswith("1970") else None


def indices_of(job: Object, given: Sequence[int]) -> Sequence[int]:
    """Return the user's index for each of an array's own, or nothing if the Job is no array."""
    if job["spec"].get("completionMode") != "Indexed" or annotation(job, marks.NODES):
        return ()
    return given or parse_indices(annotation(job, marks.INDICES)) or range(job["spec"]["completions"])


def container_of(pod: Object) -> Object:
    """Return the state of the program's container: `waiting`, `running` or `terminated`, or none of them."""
    name = pod["spec"]["containers"][0]["name"]
    return next((each["state"] for each in pod["status"].get("containerStatuses", ()) if each["name"] == name), {})


def _is_deleted(pod: Object) -> bool:
    return bool(pod.get("gone") or pod["metadata"].get("deletionTimestamp"))


def _has_ended(pod: Object) -> bool:
    return _is_deleted(pod) or "terminated" in container_of(pod) or pod["status"].get("phase") == "Failed"


def _listed(job: Object, name: str) -> set[int]:
    return set(parse_indices(job.get("status", {}).get(name) or ""))


def lags(view: View) -> bool:
    """Say whether the Job's news has overtaken that of its pods."""
    if view.job is None:
        return False
    pods, done = view.by_index(), _listed(view.job, "completedIndexes") | _listed(view.job, "failedIndexes")
    if condition(view.job, "Complete", "Failed"):
        return not pods or not done <= pods.keys() or not all(map(_has_ended, pods.values()))
    return any(index in pods and not _has_ended(pods[index]) for index in done)


def _facts(pod: Object | None) -> dict[str, Any]:
    state = container_of(pod) if pod else {}
    run = state.get("running") or state.get("terminated")
    if not (pod and run):
        return {}
    asked, peak = pod["spec"]["containers"][0]["resources"].get("requests", {}), _report(run).get("peak")
    memory, cpus = (int(quantity(asked.get(name, "0"))) or None for name in ("memory", "cpu"))
    return {
        "started_at": _time(run.get("startedAt")),
        "ended_at": _time(run.get("finishedAt")),
        "nodes": (pod["spec"].get("nodeName", ""),),
        "usage": Usage(peak_memory=int(peak) if peak else None, cpus=cpus, memory=memory)
        if "exitCode" in run
        else None,
    }


def _report(end: Object) -> dict[str, str]:
    message = end.get("message", "")
    return dict(re.findall(r" ([a-z]+)=?(\d{0,18})", message)) if message.startswith(marks.REPORT) else {}


def _is_out_of_memory(end: Object) -> bool:
    return end.get("reason") == "OOMKilled" or _report(end).get("oom", "") not in ("", "0")


def _live(job: Object, pod: Object | None) -> ElementStatus:
    """Kubernetes counts a pod as active, and its Job as running, although it cannot start."""
    if facts := _facts(pod):
        return ElementStatus(state=JobState.RUNNING, started_at=facts["started_at"], nodes=facts["nodes"])
    if job["spec"].get("suspend"):
        queue = job["metadata"].get("labels", {}).get(marks.QUEUE)
        reason = f"waiting for Kueue's queue {queue}" if queue else "the Job is suspended"
    elif pod is None:
        reason = NO_POD
    else:
        status = pod["status"]
        parts = [each["state"] for kind in ("initContainer", "container") for each in status.get(f"{kind}Statuses", ())]
        unmet = [each for each in status.get("conditions", ()) if each["type"] == "PodScheduled" and "reason" in each]
        why: Object = next(iter([*unmet, *(part["waiting"] for part in parts if "waiting" in part)]), {})
        reason = ": ".join(filter(None, (why.get("reason"), why.get("message"))))
    return ElementStatus(state=JobState.QUEUED, reason=reason)


def _failure(job: Object, pod: Object | None) -> tuple[Cause | None, int | None, str]:
    end, status = (container_of(pod).get("terminated", {}), pod["status"]) if pod else ({}, {})
    failed, disruption = condition(job, "Failed", "FailureTarget") or {}, condition(pod or {}, "DisruptionTarget")
    if "ephemeral" in status.get("message", ""):
        return Cause.UNKNOWN, None, status["message"]
    if disruption:
        cause = Cause.NODE_FAILURE if disruption.get("reason") in _NODE_GONE else Cause.PREEMPTED
        return cause, None, f"{disruption.get('reason')}: {disruption.get('message', '')}"
    if pod is None or _is_deleted(pod):
        is_late = failed.get("reason") == "DeadlineExceeded"
        return (
            Cause.TIME_LIMIT if is_late else Cause.UNKNOWN,
            None,
            failed["message"] if is_late else "its pod was deleted",
        )
    if status.get("reason"):
        cause = Cause.TIME_LIMIT if status["reason"] == "DeadlineExceeded" else Cause.NODE_FAILURE
        return cause, None, f"{status['reason']}: {status.get('message', '')}"
    if not end or end.get("reason") in ("StartError", "ContainerCannotRun"):
        return Cause.NEVER_STARTED, None, end.get("message") or "a container that comes before the job's has failed"
    if _is_out_of_memory(end):
        return Cause.OUT_OF_MEMORY, None, "the job ran out of memory (OOMKilled)"
    if "late" in _report(end):
        return Cause.TIME_LIMIT, None, "the job ran past its time limit"
    if end.get("reason") == "ContainerStatusUnknown" or not end["exitCode"]:
        return Cause.NODE_FAILURE, None, end.get("message") or "Kubernetes counts its pod as failed"
    return by_exit(end["exitCode"], int(_report(end).get("signal") or 0))[1:]


def _element(job: Object, pod: Object | None, verdict: bool | None) -> ElementStatus:
    if verdict is None:
        return _live(job, pod)
    if verdict and not (pod and _is_out_of_memory(container_of(pod).get("terminated", {}))):
        return ElementStatus(state=JobState.SUCCEEDED, exit_code=0, **_facts(pod))
    if annotation(job, marks.CANCELLED) and (pod is None or _is_deleted(pod)):
        return ElementStatus(state=JobState.CANCELLED, **_facts(pod))
    cause, code, reason = _failure(job, pod)
    return ElementStatus(state=JobState.FAILED, cause=cause, exit_code=code, reason=reason, **_facts(pod))


def _of_nodes(job: Object, pods: Sequence[Object | None], verdict: bool | None) -> ElementStatus:
    """When one pod fails, Kubernetes deletes the others, which are not to blame."""
    items = [_element(job, pod, verdict) for pod in pods]
    chosen = next((item for item in items if item.state in (JobState.QUEUED, JobState.FAILED)), items[0])
    if verdict is False:
        ends = [(container_of(pod).get("terminated", {}) if pod else {}).get("exitCode") for pod in pods]
        ranked = [(pod is None or _is_deleted(pod), end == 0) for pod, end in zip(pods, ends, strict=True)]
        chosen = items[min(range(len(items)), key=lambda place: (ranked[place][1], ranked[place][0]))]
    usage = chosen.usage and replace(chosen.usage, **_summed(items))
    return replace(chosen, nodes=tuple(dict.fromkeys(node for item in items for node in item.nodes)), usage=usage)


def _summed(items: Sequence[ElementStatus]) -> dict[str, Any]:
    names, usages = ("peak_memory", "cpus", "memory"), [item.usage for item in items if item.usage]
    return {name: max(getattr(usage, name) or 0 for usage in usages) * len(items) or None for name in names}


def status_of(view: View, handle: JobHandle) -> JobStatus:
    assert view.job is not None
    job, pods = view.job, view.by_index()
    end = condition(job, "Complete", "Failed")
    verdict = end["type"] == "Complete" if end else None
    if not end and annotation(job, marks.CANCELLED) and job["spec"].get("suspend"):
        verdict = False if all(pod["gone"] for pod in pods.values()) else None
    own: dict[str, Any] = {
        "name": annotation(job, marks.NAME) or job["metadata"]["name"],
        "submitted_at": _time(job["metadata"]["creationTimestamp"]),
        "native": {"namespace": job["metadata"]["namespace"], "origin": annotation(job, marks.ORIGIN)},
    }

    def dated(item: ElementStatus) -> ElementStatus:
        """A failed Job has no time of completion."""
        return replace(item, ended_at=_time(end["lastTransitionTime"])) if end and not item.ended_at else item

    if indices := indices_of(job, handle.refs[0].indices):
        verdicts = dict.fromkeys(_listed(job, "failedIndexes"), False) | dict.fromkeys(
            _listed(job, "completedIndexes"), True
        )
        items = {user: dated(_element(job, pods.get(n), verdicts.get(n, verdict))) for n, user in enumerate(indices)}
        return JobStatus.of_array(handle, items, **own)
    item = dated(_of_nodes(job, [pods.get(n) for n in range(int(annotation(job, marks.NODES) or 1))], verdict))
    return JobStatus(handle=handle, **{name: getattr(item, name) for name in ElementStatus.__dataclass_fields__}, **own)
