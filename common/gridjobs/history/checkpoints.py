"""Whose a named checkpoint is, as files in the store:

    checkpoints/NAME/WORK/claim.N    the highest N counts. Each is written once, so of two that race only one wins
    checkpoints/NAME/WORK/saved-ID/  what the jobs have saved, unless the checkpoint has a `dir`

WORK is a digest of the data that is worked on. Claims outlive releases: tests/golden/checkpoint.json holds them fast.
"""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from gridjobs.model.errors import Rejected
from gridjobs.transport.hosts import Host

FOLDER = "checkpoints"
VERSION = 1
_CLAIM = re.compile(r"claim\.(\d+)", re.ASCII)
_MOST_BYTES = 2**26
_SIGNS = (".stop", ".done")
# A link appears in one step with its content, and never takes the place of another file.
_POST = """\
mkdir -p "$1" && cd "$1" || exit; draft=.draft.$$; trap 'rm -f "$draft"' EXIT
cat >"$draft" || exit
if ln "$draft" "claim.$2"; then rm -f "claim.$(($2 - 2))"; else [ -e "claim.$2" ]; fi"""


class Sent(BaseModel):
    """What a job is found by."""

    model_config = ConfigDict(defer_build=True)

    key: str
    name: str | None = None
    indices: str | None = None


class Claim(BaseModel):
    """`task` stays when a task is started over, and `owner` does not. `folder` holds what has been saved.

    `jobs`: those that may have been alive at `seen_at`, none of them older than `since`.
    `state`: `left` by a task that has failed or was cancelled, and `finished` by one that has succeeded.
    """

    model_config = ConfigDict(defer_build=True)

    version: int = VERSION
    task: str
    owner: str
    label: str
    url: str
    program: str
    folder: str
    jobs: list[Sent]
    since: datetime
    seen_at: datetime
    state: Literal["held", "left", "finished"] = "held"


@dataclass(frozen=True)
class Claims:
    host: Host
    folder: str

    async def latest(self) -> tuple[int, Claim | None]:
        number, text = -1, None
        while text is None:
            found = map(_CLAIM.fullmatch, await self.host.names(self.folder))
            gone, number = number, max((int(each[1]) for each in found if each), default=0)
            if not number:
                return 0, None
            path = posixpath.join(self.folder, f"claim.{number}")
            text = b"" if number == gone else await self.host.read(path, 0, _MOST_BYTES)
        try:
            if (claim := Claim.model_validate_json(text)).version <= VERSION:
                return number, claim
        except ValidationError:
            pass
        raise Rejected(
            f"{path} is damaged, or was written by a newer gridjobs; upgrade, or give the checkpoint another name"
        )

    async def has_saved_nothing(self, claim: Claim) -> bool:
        """Say whether that is known: a `dir` of the user's may be out of this host's sight."""
        if await self.host.real(claim.folder) is None:
            return posixpath.dirname(claim.folder) == self.folder
        entries = await self.host.walk(claim.folder)
        return all(entry.kind == "folder" or posixpath.basename(entry.path) in _SIGNS for entry in entries)

    async def replace(self, number: int, claim: Claim) -> bool:
        """Put a claim after the one with this number. Return False if somebody else was quicker."""
        argv = ["/bin/sh", "-c", _POST, "sh", self.folder, str(number + 1)]
        done = await self.host.run(argv, stdin=claim.model_dump_json().encode())
        if done.code:
            raise Rejected(f"Cannot write in {self.folder} on {self.host.name}: {done.err.strip()[-500:]}")
        return (await self.latest())[1] == claim
