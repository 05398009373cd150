"""From a handle or an id on the command line to the job and its cluster."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import AsyncIterator

from gridjobs.backend import registry
from gridjobs.cli.clusters import URL_VARIABLE, Where
from gridjobs.client import targets
from gridjobs.client.cluster import Cluster
from gridjobs.client.profiles import Profiles
from gridjobs.client.targets import client_of
from gridjobs.model import JobHandle
from gridjobs.model.errors import GridError, InvalidSettings, JobNotFound


def _backend_of(target: str) -> str:
    return registry.model_for(targets.url_behind(target)).backend_name


class Finder:
    """An id belongs to the chosen cluster. Without `--on`, a handle is looked for on the profiles of its backend."""

    def __init__(self, where: Where, stack: contextlib.AsyncExitStack) -> None:
        self._where = where
        self._stack = stack
        self._clusters: dict[str | None, Cluster] = {}
        self._candidates: dict[str, list[str]] = {}

    def _cluster(self, target: str | None = None, *, guessed: bool = False) -> Cluster:
        if target not in self._clusters:
            where = self._where if target is None else dataclasses.replace(self._where, on=[target])
            self._clusters[target] = where.one(guessed=guessed)
            self._stack.push_async_exit(self._clusters[target])
        return self._clusters[target]

    def _candidates_for(self, backend: str) -> list[str]:
        """Return where else than on the chosen cluster a handle may be, the default profile first."""
        named = self._where.chosen().values() if os.environ.get(URL_VARIABLE) else ()
        if self._where.on or any(_backend_of(target) == backend for target in named):
            return []
        known, found = Profiles.load(), []
        for target in [*sorted(known.entries, key=lambda name: name != known.default), registry.DEFAULT_URL]:
            with contextlib.suppress(InvalidSettings):
                found += [target] if _backend_of(target) == backend else []
        return found

    async def find(self, word: str) -> tuple[Cluster, JobHandle]:
        if not re.match(r"grid\d+:", word.strip()):
            return self._cluster(), await self._cluster().attach(word)
        handle = JobHandle.parse(word)
        if handle.backend not in self._candidates:
            self._candidates[handle.backend] = self._candidates_for(handle.backend)
        candidates = self._candidates[handle.backend]
        if len(candidates) > 1:
            return await self._search(handle, candidates), handle
        cluster = self._cluster(*candidates)
        try:
            return cluster, client_of(cluster).own(handle)
        except InvalidSettings as error:
            raise InvalidSettings(f"{error}; name its cluster with --on, or add a profile for it") from None

    async def _search(self, handle: JobHandle, candidates: list[str]) -> Cluster:
        # Two clusters may both have a job of this id, and only the key's mark tells them apart.
        if not all(ref.token for ref in handle.refs) or self._where.secret_files:
            raise InvalidSettings(f"Job {handle.id} may be on {' or '.join(candidates)}; say which with --on")
        troubles = []
        for target in candidates:
            try:
                await client_of(cluster := self._cluster(target, guessed=True)).status(handle, patience=0)
            except GridError as error:
                troubles += [] if isinstance(error, JobNotFound) else [f"{target} could not be asked: {error}"]
            else:
                return cluster
        raise JobNotFound("; ".join([f"Job {handle.id} was not found on {' or '.join(candidates)}", *troubles]))


@contextlib.asynccontextmanager
async def finding(where: Where) -> AsyncIterator[Finder]:
    async with contextlib.AsyncExitStack() as stack:
        yield Finder(where, stack)
