"""Creates a Job with what belongs to it, so that a crash at any point leaves neither a running part nor a loose Secret.

A Secret can name its owner only once that exists. So the Job is first made unable to start, and let go at the end.
"""

from __future__ import annotations

import contextlib
import time
from typing import Any

from gridjobs.backends.kubernetes import marks
from gridjobs.backends.kubernetes.api import JOBS, JSON_PATCH, Api, Conflict
from gridjobs.backends.kubernetes.marks import Object
from gridjobs.backends.kubernetes.render import Objects
from gridjobs.concurrency import each
from gridjobs.model import merge
from gridjobs.model.errors import GridError, JobNotFound, Rejected, Unavailable

# One that nobody finishes fails after this, and is then cleaned up like any other.
_ABANDONED_SECONDS = 3600
# How long another process is given to finish its own.
_OTHERS_SECONDS = 5.0


def _pointer(*names: str) -> str:
    return "".join("/" + name.replace("/", "~1") for name in names)


def _held_back(job: Object, nonce: str) -> tuple[Object, list[Object]]:
    """Return the Job as it is created, and the patch that makes it what it should be."""
    held = merge(job, {"metadata": {"annotations": {marks.UNFINISHED: nonce}}})
    mark = _pointer("metadata", "annotations", marks.UNFINISHED)
    patch: list[Object] = [{"op": "test", "path": mark, "value": nonce}, {"op": "remove", "path": mark}]
    if queue := job["metadata"]["labels"].get(marks.QUEUE):
        # It is suspended, until Kueue hears of it.
        held["metadata"]["labels"] = {k: v for k, v in job["metadata"]["labels"].items() if k != marks.QUEUE}
        return held, [*patch, {"op": "add", "path": _pointer("metadata", "labels", marks.QUEUE), "value": queue}]
    patch.append({"op": "replace", "path": "/spec/parallelism", "value": job["spec"]["parallelism"]})
    patch.append({"op": "remove", "path": "/spec/activeDeadlineSeconds"})
    return merge(held, {"spec": {"parallelism": 0, "activeDeadlineSeconds": _ABANDONED_SECONDS}}), patch


async def delete(api: Api, job: Object, *same: str) -> None:
    """`same` names parts of its metadata that must not have changed. A plain DELETE would leave its pods running."""
    conditions = {name: job["metadata"][name] for name in ("uid", *same)}
    with contextlib.suppress(JobNotFound, Conflict):
        body = {"propagationPolicy": "Background", "preconditions": conditions}
        await api.call("DELETE", f"{JOBS}/{job['metadata']['name']}", body)


class Creator:
    def __init__(self, api: Api) -> None:
        self._api = api
        # By a Job's name: the nonce of one that is unfinished, and from when on it may be deleted.
        self._unfinished: dict[str, tuple[str, float]] = {}

    async def create(self, objects: Objects, nonce: str) -> Object:
        """Return the Job of this name: the new one, or the one that was there first."""
        name = objects.job["metadata"]["name"]
        body, patch = _held_back(objects.job, nonce) if objects.companions else (objects.job, [])
        try:
            job = await self._api.call("POST", JOBS, body, fieldValidation="Strict")
        except Conflict:
            return await self._the_first(name)
        except JobNotFound as error:
            raise Rejected(f"{error}; name another in the URL") from None
        if patch:
            self._unfinished[name] = nonce, 0
            job = await self._finish(job, objects.companions, patch)
        self._unfinished.pop(name, None)
        return job

    async def _finish(self, job: Object, companions: list[Object], patch: list[Object]) -> Object:
        name, uid = job["metadata"]["name"], job["metadata"]["uid"]
        owned: dict[str, Any] = {
            "ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}]
        }
        owned["labels"] = {marks.KEY: marks.token_of(job)}

        async def create(item: Object) -> None:
            path = f"/api/v1/namespaces/{{ns}}/{item['kind'].lower()}s"
            await self._api.call("POST", path, merge(item, {"metadata": owned}))

        try:
            await each(create, companions, 4)
        except GridError as error:
            with contextlib.suppress(GridError):
                await delete(self._api, job)
            # The Service of a deleted Job takes a moment to go.
            raise (Unavailable(str(error)) if isinstance(error, Conflict) else error) from None
        try:
            return await self._api.call("PATCH", f"{JOBS}/{name}", patch, JSON_PATCH)
        except (JobNotFound, Rejected):
            if (now := await self._api.get(f"{JOBS}/{name}")) and now["metadata"]["uid"] == uid:
                raise
            raise Unavailable(f"Another submit has taken the place of Job {name}", maybe_done=True) from None

    async def _the_first(self, name: str) -> Object:
        job = await self._api.get(f"{JOBS}/{name}")
        if job and not (nonce := marks.annotation(job, marks.UNFINISHED)):
            self._unfinished.pop(name, None)
            return job
        if job and self._unfinished.get(name, ("",))[0] != nonce:
            self._unfinished[name] = nonce, time.monotonic() + _OTHERS_SECONDS
        if job and time.monotonic() >= self._unfinished[name][1]:
            await delete(self._api, job, "resourceVersion")
        raise Unavailable(f"An earlier submit of Job {name} has not finished")
