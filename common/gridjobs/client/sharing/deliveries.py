"""Who last delivered an output to each file of this machine, so that two tasks cannot both call it theirs.

The notes are in the user's state folder, one for each file. tests/golden/holds.json holds their form fast.
"""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import time
from pathlib import Path

import platformdirs
from pydantic import BaseModel, ConfigDict, ValidationError

from gridjobs.model import digest
from gridjobs.model.errors import Rejected

log = logging.getLogger(__name__)
_DAY = 86400
_KEPT_DAYS = 30


class Delivery(BaseModel):
    """`siblings` is shared by the tasks of one mapping. Without a `sha256`, the file is only spoken for."""

    model_config = ConfigDict(defer_build=True)

    version: int = 1
    owner: str
    label: str
    siblings: str = ""
    sha256: str = ""
    at: float = 0

    def is_rival_of(self, other: Delivery, since: float) -> bool:
        if self.owner == other.owner or (self.sha256 and self.sha256 == other.sha256):
            return False
        if self.siblings and self.siblings == other.siblings:
            return self.label != other.label
        return bool(self.sha256 and other.sha256) and other.at > since


def _folder() -> Path:
    return platformdirs.user_state_path("gridjobs") / "deliveries1"


def note(target: str, mine: Delivery, since: float) -> None:
    """Note a delivery, or raise `Rejected` if the file is a sibling's or has been another task's `since` then."""
    target = os.path.realpath(target)
    try:
        _folder().mkdir(0o700, parents=True, exist_ok=True)
        _prune()
        with open(_folder() / digest(ascii(target), 32), "a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            lines = []
            # The last delivery, and then whom the file is spoken for.
            for line in file.read().splitlines():
                with contextlib.suppress(ValidationError):
                    other = Delivery.model_validate_json(line)
                    if mine.is_rival_of(other, since):
                        raise Rejected(
                            f"{mine.label} and {other.label} both have {target} as an output, so one would get the "
                            "other's data; give each task a file of its own"
                        )
                    lines += [line] if bool(other.sha256) != bool(mine.sha256) else []
            file.truncate(0)
            file.write("\n".join([*lines, mine.model_copy(update={"at": time.time()}).model_dump_json()]))
    except OSError as error:
        log.warning("Cannot tell whether another task has %s as an output too: %s", target, error)


def _prune() -> None:
    stamp, now = _folder() / ".pruned", time.time()
    if not stamp.exists() or now - stamp.stat().st_mtime > _DAY:
        stamp.touch()
        for path in _folder().iterdir():
            with contextlib.suppress(FileNotFoundError):
                if now - path.stat().st_mtime > _KEPT_DAYS * _DAY:
                    path.unlink()
