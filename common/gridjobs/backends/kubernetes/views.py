"""What is known of Jobs and their pods. While somebody waits, one watch of each kind keeps that up to date for all."""

from __future__ import annotations

import asyncio
import json
import logging
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from gridjobs.backends.kubernetes import marks
from gridjobs.backends.kubernetes.api import JOBS, PODS, WATCH_SECONDS, Api
from gridjobs.backends.kubernetes.marks import Object
from gridjobs.concurrency import Backoff, Batcher, each, first_of, spawn
from gridjobs.model.errors import GridError, Unavailable

log = logging.getLogger(__name__)
_NAMES_AT_ONCE = 200
_FORGET_AFTER = 300.0
_AFTER_A_BREAK = Backoff(0.5, 10)


def _is_newer(item: Object, known: Object | None) -> bool:
    one, other = (each["metadata"]["resourceVersion"] if each else "" for each in (item, known))
    return (len(one), one) >= (len(other), other)


def _slim(item: Object) -> Object:
    """A script makes up most of a Job or a pod."""
    item["metadata"].pop("managedFields", None)
    pod = item["spec"].get("template", item)["spec"]
    pod["containers"] = [{"name": each["name"], "resources": each.get("resources", {})} for each in pod["containers"]]
    return item


def _owner_of(pod: Object) -> Object:
    return next(iter(pod["metadata"].get("ownerReferences", ())), {})


@dataclass(eq=False)
class View:
    """`pods` keeps deleted ones too, as they may tell why. `derived` holds conclusions until the next change."""

    job: Object | None = None
    pods: dict[str, Object] = field(default_factory=dict)
    derived: dict[object, object] = field(default_factory=dict)
    is_watched: bool = False
    read_at: float = 0.0
    used_at: float = 0.0

    def take_job(self, job: Object, *, is_gone: bool = False) -> None:
        if _is_newer(job, self.job):
            self.job, self.derived = None if is_gone else _slim(job), {}

    def take_pod(self, pod: Object, *, is_gone: bool = False) -> None:
        if _is_newer(pod, self.pods.get(name := pod["metadata"]["name"])):
            self.pods[name], self.derived = _slim(pod) | {"gone": is_gone}, {}

    def by_index(self) -> Mapping[int, Object]:
        """Return the latest pod for each index; a plain Job's is 0."""
        if "pods" not in self.derived:
            uid = self.job["metadata"]["uid"] if self.job else None
            own = [pod for pod in self.pods.values() if _owner_of(pod).get("uid") == uid]
            own.sort(key=lambda pod: pod["metadata"]["creationTimestamp"])
            self.derived["pods"] = {int(marks.annotation(pod, marks.INDEX) or 0): pod for pod in own}
        return self.derived["pods"]  # type: ignore[return-value]


class Views:
    """Nothing is listed for the watch: it starts from now, and a Job is read once when it is first asked for."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._views: dict[str, View] = {}
        self._reads: Batcher[str, Mapping[str, View]] = Batcher(self._read)
        self._watch: asyncio.Task[None] | None = None
        self._is_live = False
        self._period = 0
        self._changed: set[str] = set()
        self._news = asyncio.Event()
        self._wanted_at = self._pruned_at = 0.0

    async def of(self, names: Collection[str], *, not_before: float | None = None) -> Mapping[str, View]:
        """Return what is watched, or else what is read now. With `not_before`, a reading since then will do."""
        now, found = time.monotonic(), {}
        for name in names:
            view = self._views.get(name)
            if view and view.job and (view.is_watched or (not_before is not None and view.read_at >= not_before)):
                view.used_at, found[name] = now, view
        if not_before is None:
            self._changed.difference_update(names)
        if now - self._pruned_at > _FORGET_AFTER:
            self._views = {name: view for name, view in self._views.items() if now - view.used_at < _FORGET_AFTER}
            self._pruned_at = now
        return found | dict(await self.read([name for name in names if name not in found]))

    async def read(self, names: Collection[str]) -> Mapping[str, View]:
        views = await self._reads.ask(names) if names else {}
        return {name: views[name] for name in names}

    async def jobs(self, tokens: Collection[str]) -> list[Object]:
        return await self._among(JOBS, marks.KEY, list(tokens))

    async def _among(self, path: str, label: str, values: list[str]) -> list[Object]:
        parts = (",".join(values[start : start + _NAMES_AT_ONCE]) for start in range(0, len(values), _NAMES_AT_ONCE))
        pages = await each(lambda part: self._api.items(path, labelSelector=f"{label} in ({part})"), parts, 4)
        return [item for page in pages for item in page]

    async def _read(self, names: list[str]) -> Mapping[str, View]:
        """The pods are read last, so that they are never behind their Job."""
        period, began = self._period, time.monotonic()
        known = {name: view for name in names if (view := self._views.get(name)) and view.is_watched}
        views = {name: known.get(name) or View(used_at=began) for name in names}
        self._views |= views
        ours = {name: name.removeprefix(marks.PREFIX) for name in views if name.startswith(marks.PREFIX + "g1")}
        others = await each(lambda name: self._api.get(f"{JOBS}/{name}"), views.keys() - ours.keys(), 8)
        for job in filter(None, [*await self.jobs(ours.values()), *others]):
            if view := views.get(job["metadata"]["name"]):
                view.take_job(job)
        for pod in await self._among(PODS, "job-name", [name for name, view in views.items() if view.job]):
            if view := views.get(_owner_of(pod).get("name", "")):
                view.take_pod(pod)
        for name, view in views.items():
            view.read_at, view.is_watched = began, name in ours and self._is_live and period == self._period
        return views

    async def changed(self, names: Collection[str]) -> None:
        """Return when one of these Jobs has changed, or the watch has begun anew."""
        self._wanted_at = time.monotonic()
        if self._watch is None or self._watch.done():
            self._watch = spawn(self._keep_watching(), shared=True)
        while self._changed.isdisjoint(names) and "" not in self._changed:
            self._news.clear()
            await self._news.wait()
        self._changed.intersection_update(names)

    def _tell(self, name: str) -> None:
        self._changed.add(name)
        self._news.set()

    async def _keep_watching(self) -> None:
        breaks = 0
        while time.monotonic() - self._wanted_at < WATCH_SECONDS:
            began = time.monotonic()
            try:
                firsts = [await self._api.call("GET", path, labelSelector=marks.KEY, limit=1) for path in (JOBS, PODS)]
                jobs, pods = (first["metadata"]["resourceVersion"] for first in firsts)
                self._begin(is_live=True)
                await first_of(self._follow(JOBS, jobs), self._follow(PODS, pods))
            except GridError as error:
                log.debug("The watch has broken: %s", error)
            finally:
                self._begin(is_live=False)
            breaks = breaks + 1 if time.monotonic() - began < WATCH_SECONDS else 1
            await asyncio.sleep(_AFTER_A_BREAK.pause(breaks))

    def _begin(self, *, is_live: bool) -> None:
        """What happened while nobody watched is unknown, so every Job is read again."""
        self._is_live, self._period = is_live, self._period + 1
        self._views = {name: view for name, view in self._views.items() if not is_live}
        for view in self._views.values():
            view.is_watched = False
        if is_live:
            self._tell("")

    async def _follow(self, path: str, version: str) -> None:
        query = {"labelSelector": marks.KEY, "watch": "true", "allowWatchBookmarks": "true"}
        while (began := time.monotonic()) - self._wanted_at < WATCH_SECONDS:
            async with self._api.lines(path, **query, resourceVersion=version, timeoutSeconds=WATCH_SECONDS) as lines:
                async for line in lines:
                    kind, item = (event := json.loads(line))["type"], event["object"]
                    if kind == "ERROR":
                        raise Unavailable(item.get("message", "its version has expired"))
                    version = item["metadata"]["resourceVersion"]
                    name = item["metadata"].get("name", "") if path == JOBS else _owner_of(item).get("name", "")
                    if view := self._views.get(name):
                        (view.take_job if path == JOBS else view.take_pod)(item, is_gone=kind == "DELETED")
                        self._tell(name)
            if time.monotonic() - began < 1:
                raise Unavailable("it ended at once")

    async def aclose(self) -> None:
        if self._watch:
            self._watch.cancel()
            await asyncio.wait([self._watch])
