"""The lists of the logs that jobs have left outside a folder of their own, by which `gridjobs clean` knows them.

A job adds a line to its node's list of the month, as two nodes cannot add to one file on a shared disk.
Jobs outlive releases, so the form may not change: tests/golden/cleaning.json holds it fast.

    QUEUE.MONTH.NODE: TOKEN INODE PATH
"""

from __future__ import annotations

import posixpath
import re
from typing import NamedTuple

from gridjobs.backend import Settings, Submission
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
