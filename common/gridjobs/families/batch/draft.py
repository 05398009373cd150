"""What the requests of most schedulers have in common: the job's folder, name, secrets, ranks and container."""

from __future__ import annotations

import posixpath
import re
from dataclasses import replace
from shlex import quote
from typing import Any

from gridjobs.backend import Submission
from gridjobs.families.batch import logs, notes, seals, stage
from gridjobs.families.batch.command_settings import CommandSettings
from gridjobs.families.batch.request import Site, marks_folder, work_folder
from gridjobs.launch import ranks
from gridjobs.launch.script import Stage, job_script, quote_path
from gridjobs.model import JobRef, JobSpec, job_name
from gridjobs.model.errors import InvalidSpec

_SECRET_PREFIX = "grid_secret_"
# So that, with the marks, a note's name fits into a file's.
_NAME_LENGTH = 77


def plain_stem(name: str) -> str:
    """Return the user's name in the characters that every scheduler takes."""
    name = re.sub(r"[^\w.+=-]+", "_", name, flags=re.ASCII)
    return (name if name[:1].isalpha() else f"job_{name}")[:_NAME_LENGTH]


def plain_name(job: Submission) -> str:
    return job_name(plain_stem(job.spec.name or "job"), job.token, job.fingerprint)


class Draft:
    """`spec` is the job's, in its `workdir`. `key_folder` can hold files of the job's own."""

    def __init__(self, job: Submission, settings: CommandSettings, site: Site) -> None:
        self._job = job
        self._settings = settings
        self._marks = marks_folder(settings, site)
        self.name = plain_name(job)
        self.workdir = work_folder(job, settings, site)
        self.spec = job.spec.model_copy(update={"workdir": self.workdir})
        self.key_folder = posixpath.join(seals.ledger_beside(self._marks), job.token)
        self._secrets = posixpath.join(self.key_folder, seals.secrets_name(job.fingerprint))
        for folder in (self.workdir, self.key_folder):
            if "$" in folder or not folder.isprintable():
                raise InvalidSpec(f"{settings.title} cannot use the folder {folder!r}, as it would read it as a macro")

    def is_sites(self, field: str) -> bool:
        """Say whether a field only has the connection's default, which gives way to a native option."""
        return bool(getattr(JobSpec(**self._settings.defaults), field) == getattr(self.spec, field))

    def stage(self, ids: stage.Ids, *, by_position: bool, notes_its_end: bool) -> Stage:
        """`notes_its_end` is safe only where the scheduler ends a job by a signal that it cannot catch."""
        spec = self.spec
        base = stage.stage_for(spec, ids, self._marks, secret_prefix=_SECRET_PREFIX, by_position=by_position)
        noting = notes.script_lines(self._marks, self._settings.backend_name, ids.job_id, ids.task, self.name)
        secrets = quote_path(self._secrets)
        read = f"[ ! -r {secrets} ] || . {secrets}"
        return replace(
            base,
            on_start=[*base.on_start, *noting, *["grid_note start"] * notes_its_end],
            before=[read, *base.before] if spec.secrets else base.before,
            on_exit=[*["grid_note end"] * notes_its_end, *base.on_exit],
            # After a failure the scheduler may run it again. Whoever sees the job's end removes the file then.
            on_close=[f'[ "$grid_code" != 0 ] || rm -f {secrets}'] if spec.secrets and not spec.array else [],
            launcher=ranks.on_this_node(spec.ranks) if spec.command and spec.ranks > 1 else "",
            container=stage.apptainer(spec, self._settings.container_runtime) if spec.image else "",
        )

    def fields(self, lines: Stage, own_log: str = "", **data: str) -> dict[str, Any]:
        """Return the fields of the `Request`, with more of its `data`.

        `own_log` is a shell word for the log's name if we have chosen that, so that `gridjobs clean` may remove it.
        """
        job, spec = self._job, self.spec
        data |= {"dir": self.workdir, "marks": self._marks, "secrets": job.fingerprint if spec.secrets else ""}
        indices = spec.array.indices if spec.array else ()
        sent = JobRef("0", job.token, indices).having(**data)
        files = {posixpath.join(self.key_folder, seals.sent_name(job.fingerprint)): str(sent)}
        if spec.secrets:
            values = (f"{_SECRET_PREFIX}{name}={quote(v.get_secret_value())}\n" for name, v in spec.secrets.items())
            files[self._secrets] = "".join(values)
        job = replace(job, spec=spec)
        lines = replace(
            lines, on_claim=[*lines.on_claim, *logs.script_lines(job, self._settings, self._marks, own_log)]
        )
        return {
            "script": job_script(job, lines),
            "name": self.name,
            "workdir": self.workdir,
            "data": data,
            "folders": (self.workdir, self.key_folder),
            "files": files,
            "indices": indices,
        }
