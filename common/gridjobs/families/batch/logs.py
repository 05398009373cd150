"""The lists of the logs that jobs have left outside a folder of their own, by which `gridjobs clean` knows them.

A job adds a line to its node's list of the month, as two nodes cannot add to one file on a shared disk.
Jobs outlive releases, so the form may not change: tests/golden/cleaning.json holds it fast.

    QUEUE.MONTH.NODE: TOKEN INODE PATH
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

from gridjobs.backend import Settings, Submission
from gridjobs.families.batch.records import Record, by_job
from gridjobs.launch.script import quote_path

FOLDER = "logs1"
LIST_NAME = re.compile(r"([a-z2-7]+)\.\d{6}\.[\w.-]+", re.ASCII)
_LINE = re.compile(r"(\w+) +(\d+) (/[^\0]+)", re.ASCII)


class Log(NamedTuple):
    token: str
    inode: int
    path: str


def parse(line: str) -> Log | None:
    return Log(found[1], int(found[2]), found[3]) if (found := _LINE.fullmatch(line)) else None


def runs_in(folder: str, records: Iterable[Record]) -> dict[str, tuple[str, int, int]]:
    """Return by id the token, start and end of the jobs that are ours, ran in this folder, and are over."""
    return {
        job_id: (parts[0].token, min(starts), max(part.ended for part in parts))
        for job_id, parts in by_job(records).items()
        if all(part.token and part.is_over and part.workdir == folder for part in parts)
        and (starts := [part.started for part in parts if part.started > 0])
    }


def script_lines(job: Submission, settings: Settings, marks_folder: str, default: str) -> list[str]:
    """`default` is a shell word for the name that we give the log. One that the user has named is not ours."""
    if job.own_folder or not default:
        return []
    folder = quote_path(posixpath.join(posixpath.dirname(marks_folder), FOLDER))
    return [
        f"(cd {quote_path(job.spec.workdir or '.')} && [ {default} -ef /dev/fd/1 ] && mkdir -p {folder} &&",
        f'  printf \'%s\\n\' "{job.token} $(ls -id "$(pwd -P)"/{default})" \\',
        f'  >>{folder}/"{settings.queue_mark()}.$(date +%Y%m).$(uname -n)") 2>/dev/null',
    ]
