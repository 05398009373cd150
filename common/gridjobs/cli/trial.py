"""`gridjobs doctor --full`: the promises, tried on the user's own cluster with a few tiny jobs."""

from __future__ import annotations

import asyncio
import contextlib
import platform
import posixpath
import tempfile
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from gridjobs.backend import Check, Settings
from gridjobs.client.cluster import Cluster
from gridjobs.client.inner import ClusterClient
from gridjobs.concurrency import each, finish
from gridjobs.lifecycle.standalone import arun
from gridjobs.model import Cause, JobHandle, JobSpec, JobStatus
from gridjobs.model.errors import GridError, Rejected

_MINUTES = 5
_QUEUE_SECONDS = 900
_TEXT = "a b; $(echo no) 'single' \"double\" \\ % * # é 雪\nsecond line"
_SAME_TEXT = f'[ "$(printf %s "$TEXT" | od -An -v -tx1 | tr -d " \\n")" = {_TEXT.encode().hex()} ]'


class _Broken(Exception):
    pass


def _expect(what: str, got: object, wanted: object) -> None:
    if got != wanted:
        raise _Broken(f"{what} should be {wanted!r}, and is {got!r}")


class Trial:
    """Its jobs run in a folder of their own where there are files, which is removed with all that they left."""

    def __init__(self, client: ClusterClient) -> None:
        self._client = client
        self._can = can = client.backend.capabilities
        self._cluster = Cluster(client.settings)
        self._handles: list[JobHandle] = []
        self._mark = uuid.uuid4().hex
        self._folder = ""
        cases = {"success": (self._success, 1), "failure": (self._failure, 1), "cancel": (self._cancel, 1)}
        cases |= {"key": (self._key, 1), "array": (self._array, 3)}
        cases |= {"secret": (self._secret, 1)} if "secrets" in can.fields else {}
        cases |= {"files": (self._files, 1)} if can.has_files else {}
        self._cases: Mapping[str, tuple[Callable[[], Awaitable[str]], int]] = cases

    @property
    def cost(self) -> str:
        jobs, settings = sum(count for _, count in self._cases.values()), self._client.settings
        limit = settings.defaults.get("time_limit") or (f"{_MINUTES}m" if "time_limit" in self._can.fields else None)
        size = "the connection's default size" if settings.defaults else "the cluster's smallest size"
        return (
            f"This starts {jobs} jobs of {size} on {settings.title}. Each should run for a few seconds"
            + (f", and at most {limit}" if limit else "")
            + ". The cluster charges for them as for any other, which on a cloud includes the start of their machines."
        )

    def _spec(self, line: str, **fields: Any) -> JobSpec:
        has_limit = "time_limit" in self._can.fields and "time_limit" not in self._client.settings.defaults
        own = {"name": "gridjobs-doctor", "time_limit": f"{_MINUTES}m" if has_limit else None}
        return JobSpec(command=line, workdir=self._folder or None, **own, **fields)

    async def _submit(self, spec: JobSpec, key: str | None = None) -> JobHandle:
        self._handles.append(handle := await self._cluster.submit(spec, key))
        return handle

    async def _ended(self, line: str, **fields: Any) -> JobStatus:
        return await self._cluster.wait(await self._submit(self._spec(line, **fields)), _QUEUE_SECONDS)

    async def _lines(self, handle: JobHandle, element: int | None = None) -> list[str]:
        return [line async for line in self._cluster.logs(handle, element=element)]

    async def _success(self) -> str:
        line = f'{_SAME_TEXT} && echo out && echo err >&2 && echo 42 >"$GRID_RESULT"'
        status = await self._ended(line, env={"TEXT": _TEXT})
        _expect("the state and reason", (status.state.value, status.warning or status.reason), ("succeeded", ""))
        if not self._can.output:
            return "a job succeeds, and a variable arrives as it was given"
        _expect("the result", status.result, 42)
        _expect("the output", {"out", "err"} & set(await self._lines(status.handle)), {"out", "err"})
        return "a job succeeds, with its variable, output and result"

    async def _failure(self) -> str:
        status = await self._ended("exit 3")
        _expect("the state", status.state.value, "failed")
        if self._can.exit_codes or self._can.output:
            _expect("the cause and exit code", (status.cause, status.exit_code), (Cause.EXIT_CODE, 3))
        return "a job that fails is seen to"

    async def _cancel(self) -> str:
        handle = await self._submit(self._spec(f"sleep {_MINUTES * 50}"))
        await self._cluster.wait(handle, _QUEUE_SECONDS, until="running")
        await self._cluster.cancel(handle)
        _expect("the state", (await self._cluster.wait(handle, _QUEUE_SECONDS)).state.value, "cancelled")
        return "a running job is cancelled"

    async def _key(self) -> str:
        spec, key = self._spec("true"), f"gridjobs-doctor/{self._mark}"
        first = await self._submit(spec, key)
        ids = [(await self._submit(spec, key)).id]
        await self._cluster.wait(first, _QUEUE_SECONDS)
        _expect("the job of a key", [*ids, (await self._submit(spec, key)).id], [first.id] * 2)
        with contextlib.suppress(Rejected):
            await self._submit(self._spec("false"), key)
            raise _Broken("another spec under the same key should be refused")
        return "one key gives one job, also after its end"

    async def _array(self) -> str:
        status = await self._ended('echo "element $GRID_ARRAY_INDEX"; [ "$GRID_ARRAY_INDEX" != 5 ]', array=[2, 5, 6])
        _expect("the elements and the failed", (list(status.elements or ()), status.failed_indices), ([2, 5, 6], [5]))
        if self._can.output:
            _expect("whether element 6 has its own output", "element 6" in await self._lines(status.handle, 6), True)
        return "elements keep their indices, output and verdicts"

    async def _secret(self) -> str:
        status = await self._ended(_SAME_TEXT, secrets={"TEXT": _TEXT})
        _expect("the state", status.state.value, "succeeded")
        return "a secret arrives as it was given"

    async def _files(self) -> str:
        with tempfile.TemporaryDirectory(prefix="gridjobs-doctor-") as folder:
            sent, back = Path(folder, "word"), Path(folder, "loud")
            await asyncio.to_thread(sent.write_text, self._mark)
            spec = self._spec("tr a-z A-Z <word >loud", inputs=[sent], outputs=[back])
            self._handles.append((await arun(spec, on=self._cluster, timeout=_QUEUE_SECONDS)).handle)
            _expect("the output file", await asyncio.to_thread(back.read_text), self._mark.upper())
        return "a file goes in, and another comes back"

    async def _try(self, name: str) -> Check:
        try:
            return Check(name, True, await self._cases[name][0]())
        except (_Broken, GridError, TimeoutError) as error:
            return Check(name, False, str(error) if isinstance(error, _Broken) else f"{type(error).__name__}: {error}")

    async def checks(self) -> AsyncIterator[Check]:
        session = self._client.session
        base = await session.call(session.backend.base_folder)
        self._folder = posixpath.join(base[1], f"gridjobs-doctor-{self._mark[:8]}") if base else ""
        async with self._cluster:
            try:
                checks = await each(self._try, self._cases)
            finally:
                tidied = await finish(self._clean_up())
        for check in (*checks, tidied):
            yield check

    async def _clean_up(self) -> Check:
        async def end(handle: JobHandle) -> None:
            if not (await self._cluster.status(handle)).state.ended:
                await self._cluster.cancel(handle)
                await self._cluster.wait(handle, 120)
            if "delete" in self._can.actions:
                await self._cluster.delete(handle)

        handles = list({handle.id: handle for handle in self._handles}.values())
        try:
            await each(end, handles)
            if self._folder and (base := await self._client.session.backend.base_folder()):
                await base[0].remove(self._folder)
        except (GridError, TimeoutError) as error:
            return Check(
                "clean-up", False, str(error), f"look for jobs named gridjobs-doctor: {len(handles)} were sent"
            )
        return Check("clean-up", True, "no job is left running" + ", and their folder is removed" * bool(self._folder))


def heading(settings: Settings) -> str:
    """Return what a bug report needs of the connection. Of its settings, that is only their names."""
    given = ", ".join(sorted(settings.model_fields_set - {"url"})) or "none"
    python = f"Python {platform.python_version()} on {platform.system()}"
    return f"gridjobs {version('gridjobs')}, {python}; {settings.address.scheme}://; settings: {given}"


def without_secrets(text: str, settings: Settings) -> str:
    for _, value in settings:
        if isinstance(value, SecretStr) and value.get_secret_value():
            text = text.replace(value.get_secret_value(), "***")
    return text
