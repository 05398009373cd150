"""Telling that a disk is full, and the room that is held back so that jobs can still be ended then."""

from __future__ import annotations

import contextlib
import errno
import os
import sqlite3
from pathlib import Path

from gridjobs.backends.local.store import Layout, NoDispatcher, private

_RESERVE_BYTES = 2**20
_FEW_FILES = 8


def is_full(folder: str | Path) -> bool:
    """Say whether the disk has next to no room. It still counts as full when the reserve has been given up."""
    for path in (Path(folder), *Path(folder).parents):
        with contextlib.suppress(OSError):
            disk = os.statvfs(path)
            no_bytes = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < 2 * _RESERVE_BYTES
            return no_bytes or (disk.f_files > 0 and disk.f_favail < _FEW_FILES)
    return False


def is_to_blame(error: Exception, layout: Layout) -> bool:
    """Say whether an error comes from a lack of room. SQLite mostly says no more than "disk I/O error"."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    vague = code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN) or isinstance(error, NoDispatcher)
    return code == sqlite3.SQLITE_FULL or (vague and is_full(layout.folder))


def full(folder: str | Path) -> str:
    return f"the disk of {folder} is full"


def hold_reserve(layout: Layout) -> None:
    """Raise if there is no room for it. Call this while writing to the store, so that callers take turns."""
    with contextlib.suppress(FileNotFoundError):
        if layout.reserve.stat().st_size == _RESERVE_BYTES:
            return
    try:
        with open(layout.reserve, "wb", opener=private) as file:
            file.write(os.urandom(_RESERVE_BYTES))  # Zeros would take no room on a disk that compresses.
    except OSError:
        release_reserve(layout)
        raise


def release_reserve(layout: Layout) -> None:
    with contextlib.suppress(OSError):
        layout.reserve.unlink()
