"""What is sent to a scheduler, and where the job runs."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field

from gridjobs.backend import Settings, Submission
from gridjobs.families.batch import marks
from gridjobs.launch import project
from gridjobs.model import JobRef, JobSpec

DEFAULT_MAX_ARRAY_SIZE = 1001


@dataclass(frozen=True, kw_only=True)
class Site:
    """What has to be asked of the cluster. Until then, and over REST alone, the home folder is `~`.

    `start` is where a job runs when nobody says.
    """

    home: str = "~"
    start: str = "~"
    max_array_size: int = DEFAULT_MAX_ARRAY_SIZE

    def folder(self, *paths: str | None) -> str:
        """Return where `cd` to each path in turn leads."""
        folder = self.start
        for path in filter(None, paths):
            in_home = path == "~" or path.startswith("~/")
            folder = self.home + path[1:] if in_home else posixpath.join(folder, path)
        return folder.rstrip("/").removesuffix("/.") or "/"


@dataclass(frozen=True, kw_only=True)
class Request:
    """`name` and `workdir` are as the job's records will show them, and `folders` are made before it is sent.

    `data` goes into its reference: `dir`, `marks`, `out`, `err`, and as `index` the scheduler's `numbering`.
    """

    script: str
    name: str = ""
    workdir: str = ""
    clusters: str = ""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    data: Mapping[str, str] = field(default_factory=dict)
    folders: tuple[str, ...] = ()
    # Written before it is sent, for their owner alone: the text of each by its path.
    files: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Folders that are left for the submit's own command to make.
    unmade: tuple[str, ...] = ()
    # Of an array that the core does not know of, as it stands in the header of a script on the cluster.
    indices: tuple[int, ...] = ()

    def ref(self, job_id: str, cluster: str) -> JobRef:
        return JobRef(job_id, indices=self.indices).having(**self.data, cluster=cluster)


def needs_positions(spec: JobSpec, site: Site) -> bool:
    """Say whether the user's indices are too high for the site, so that native ones count from 0."""
    return bool(spec.array and spec.array.indices and spec.array.indices[-1] >= site.max_array_size)


def work_folder(job: Submission, settings: Settings, site: Site) -> str:
    spec = job.spec
    if spec.workdir is None and (spec.inputs or spec.outputs):
        # Jobs that stage files of the same name must not meet in the home folder.
        return site.folder(f"~/{project.FOLDERS}/{job.family or job.token}")
    is_the_connections = job.own_folder or spec.workdir == settings.workdir
    return site.folder(None if is_the_connections else settings.workdir, spec.workdir)


def marks_folder(settings: Settings, site: Site) -> str:
    return marks.folder_under(site.folder(settings.scratch or settings.workdir or "~"))


def path_in(ref: JobRef, path: str) -> str:
    return path if path.startswith("~") else posixpath.join(ref.get("dir"), path)
