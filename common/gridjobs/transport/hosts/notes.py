"""What has been found out about a host, kept for a while on this disk for processes that live for one submit."""

from __future__ import annotations

import contextlib
import json
import time
from pathlib import Path
from typing import Any

import platformdirs

from gridjobs.model import digest

_KEPT_SECONDS = 600
_folder: Path | None = None


def share_notes_on_hosts() -> None:
    """From now on, take and leave notes. Without this, each process finds out for itself."""
    global _folder
    _folder = platformdirs.user_cache_path("gridjobs") / "hosts1"


def is_short_lived() -> bool:
    return _folder is not None


def recall(subject: str) -> Any:
    with contextlib.suppress(OSError, ValueError):
        if _folder and 0 <= time.time() - (path := _folder / digest(subject, 24)).stat().st_mtime < _KEPT_SECONDS:
            return json.loads(path.read_bytes())
    return None


def note(subject: str, finding: Any) -> None:
    """A note that cannot be written, or is read half-written, only costs another look at the host."""
    with contextlib.suppress(OSError):
        if _folder:
            _folder.mkdir(0o700, parents=True, exist_ok=True)
            (_folder / digest(subject, 24)).write_text(json.dumps(finding))
