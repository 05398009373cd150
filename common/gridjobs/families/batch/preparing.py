"""Makes a job's request, with what has to be asked of the cluster for that: its folders, limits and scripts."""

from __future__ import annotations

import asyncio
import getpass
import os
import posixpath
import time
from dataclasses import replace
from weakref import WeakKeyDictionary

from gridjobs.backend import Submission
from gridjobs.families.batch.request import (
    DEFAULT_MAX_ARRAY_SIZE,
    Request,
    Site,
    marks_folder,
    work_folder,
)
from gridjobs.families.batch.scheduler import AnyScheduler
from gridjobs.model import JobSpec, as_source
from gridjobs.model.errors import InvalidSpec, Unsupported
from gridjobs.transport.hosts import Host, LocalHost

_FOLDER_MEMORY = 5.0
_HEAD_BYTES = 4 * 2**20


class Preparer:
    def __init__(self, host: Host | None, scheduler: AnyScheduler) -> None:
        self._settings = scheduler.settings
        self._host = host
        self._scheduler = scheduler
        self._site: Site | None = None
        # The core renders each job to check it, shortly before it is sent.
        self._rendered: WeakKeyDictionary[Submission, tuple[Site, Request]] = WeakKeyDictionary()
        self._max_array_size = scheduler.array_limit
        self._asking = asyncio.Lock()
        self._made: dict[str, float] = {}
        self.makes_folders = host is not None
        """Whether we can write on the cluster as the jobs' user. It is known once `site` has been called."""

    def draft(self, job: Submission) -> Request:
        """Return the request as far as it can be told without asking."""
        site = self._from_here(Site(max_array_size=self._max_array_size or DEFAULT_MAX_ARRAY_SIZE))
        request: Request = self._scheduler.request(job, site)
        self._rendered[job] = site, request
        return request

    async def site(self, spec: JobSpec | None = None) -> Site:
        if self._site is None:
            async with self._asking:
                self._site = self._site or await self._find_site()
        site = self._from_here(self._site)
        if spec is None or spec.array is None:
            return site
        return replace(site, max_array_size=await self.max_array_size())

    async def _find_site(self) -> Site:
        if self._host is None:
            return Site()
        home = await self._host.home()
        may_differ = isinstance(self._host, LocalHost) and not self._scheduler.by_commands
        if may_differ and (user := await self._scheduler.user()) not in ("", getpass.getuser()):
            # What we made would not be the user's to write in.
            self.makes_folders = False
            home = await asyncio.to_thread(os.path.expanduser, f"~{user}")
            home = home if home.startswith("/") else "~"
        return Site(home=home, start=home)

    def _from_here(self, site: Site) -> Site:
        """On this host, a job starts where the scheduler's own command would start it."""
        is_here = isinstance(self._host, LocalHost) and self._scheduler.by_commands
        return replace(site, start=os.getcwd()) if is_here else site

    async def max_array_size(self) -> int:
        async with self._asking:
            self._max_array_size = self._max_array_size or await self._scheduler.max_array_size()
        if not self._max_array_size:
            raise Unsupported(f"This {self._settings.title} cluster has switched off arrays")
        return self._max_array_size

    async def marks_folder(self) -> str:
        return marks_folder(self._settings, await self.site())

    async def request(self, job: Submission) -> Request:
        script = None
        if job.spec.script_path:
            job, script = await self._with_header(job, job.spec.script_path)
        site, rendered = await self.site(job.spec), self._rendered.pop(job, None)
        return rendered[1] if rendered and rendered[0] == site else self._scheduler.request(job, site, script)

    async def work_folder(self, job: Submission) -> tuple[str, bool]:
        """Return where a job runs, and whether other tasks may run there too."""
        if (path := job.spec.script_path) and not _is_input(job.spec, path):
            job, _ = await self._with_header(job, path)
        folder = work_folder(job, self._settings, await self.site())
        return folder, job.spec.workdir is not None and not job.own_folder

    async def _with_header(self, job: Submission, path: str) -> tuple[Submission, str]:
        """Return the job with what its script on the cluster asks for, and that script."""
        spec, site = job.spec, await self.site()
        folder = work_folder(job, self._settings, site)
        if job.own_folder and not _is_input(spec, path):
            # A new folder has no script in it, and the script may name a folder of its own.
            spec, folder = spec.replace(workdir=None), site.folder(self._settings.workdir)
        script = await self._read_script(path := site.folder(folder, path))
        spec = self._scheduler.read_header(spec.replace(script_path=path), script)
        if job.own_folder and spec.workdir is None:
            spec = spec.replace(workdir=job.spec.workdir)
        return replace(job, spec=spec, own_folder=job.own_folder and spec.workdir == job.spec.workdir), script

    async def _read_script(self, path: str) -> str:
        assert self._host is not None  # Without one, script_path is refused.
        data = await self._host.read(path, 0, _HEAD_BYTES)
        if data is None:
            raise InvalidSpec(f"script_path: there is no file {path} on {self._host.name}")
        try:
            return as_source(data.decode(errors="replace").partition("\0")[0], 3 * _HEAD_BYTES)
        except ValueError as error:
            raise InvalidSpec(f"script_path: {path} {error}") from None

    async def make_folders(self, request: Request) -> Request:
        """A scheduler would run the job in /tmp, or fail it without a word. The request's files are written too."""
        if self._scheduler.makes_folders and not request.files and self._host and await self._host.saves_by_joining():
            return replace(request, unmade=request.folders)
        for folder in request.folders if self.makes_folders else ():
            if self._host and time.monotonic() - self._made.get(folder, -_FOLDER_MEMORY) >= _FOLDER_MEMORY:
                await self._host.mkdir(folder)
                now = time.monotonic()
                self._made = {path: at for path, at in self._made.items() if now - at < _FOLDER_MEMORY}
                self._made[folder] = now
        for path, text in request.files.items():
            assert self._host is not None
            await self._host.write(path, text.encode())
        return request


def _is_input(spec: JobSpec, path: str) -> bool:
    if spec.code and not path.startswith(("/", "~")):
        return True
    return any(f"{posixpath.normpath(path)}/".startswith(f"{posixpath.normpath(inside)}/") for inside in spec.inputs)
