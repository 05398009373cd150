"""Text files, as people's editors and spreadsheets save them."""

from __future__ import annotations

import logging
import os
import sys

from gridjobs.model import Size
from gridjobs.model.errors import InvalidSpec

MAX_FILE_BYTES = 16 * 2**20
_WINDOWS = "windows-1252"
log = logging.getLogger(__name__)
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an old .xls workbook, or has a password; save it as .xlsx or CSV, without one",
    b"\x1f\x8b": "compressed; unpack it",
    b"{\\rtf": "rich text; save it as plain text",
}


def read_text(path: str, what: str, limit: int = MAX_FILE_BYTES) -> str:
    """Return a file's text with plain line ends. The path `-` is standard input."""
    return decoded(read_bytes(path, what, limit), path, what)


def read_bytes(path: str, what: str, limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        with open(sys.stdin.fileno() if path == "-" else os.path.expanduser(path), "rb", closefd=path != "-") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InvalidSpec(f"Cannot read the {what} {path}: {error.strerror}") from None
    if len(data) > limit:
        raise InvalidSpec(f"The {what} {path} is larger than the limit of {Size(limit)}")
    return data


def decoded(data: bytes, path: str, what: str) -> str:
    from bs4 import UnicodeDammit  # Slow to load, and most commands read no file.

    for start, kind in _NOT_TEXT.items():
        if data.startswith(start):
            raise InvalidSpec(f"The {what} {path} is {kind}")
    if not data:
        return ""
    read = UnicodeDammit(data, user_encodings=["utf-8", _WINDOWS])
    text, encoding = read.unicode_markup or "", read.original_encoding or "utf-8"
    if "\0" in text or read.contains_replacement_characters or not encoding.startswith(("utf", _WINDOWS)):
        raise InvalidSpec(f"The {what} {path} is not text; save it as UTF-8")
    if encoding == _WINDOWS:
        log.warning("The %s %s is not UTF-8, so it is read as Windows-1252", what, path)
    text = text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\r\n", "\n").replace("\r\n", "\n")
    return text if "\n" in text else text.replace("\r", "\n")
