"""The values of sbatch's options. Each reader returns one spelling that every release takes, or raises ValueError."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from decimal import Decimal

from gridjobs.model import parse_indices, suggest

Reader = Callable[[str], str]
UNLIMITED = "UNLIMITED"
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{0,15})?|\.\d{1,15})(?:([kmgt])(?:i?b)?)?", re.IGNORECASE | re.ASCII)
_TIME = re.compile(r"(?:(\d{1,5})-)?(\d{1,8}(?::\d{1,8}){0,2})", re.ASCII)
SIGNAL = re.compile(r"(?:(R?B?|BR):)?(\w+)(?:@(\d{1,5}))?", re.IGNORECASE | re.ASCII)


def size(text: str) -> str:
    """Return MiB. sbatch's own releases refuse a fraction, or cut it off."""
    found = _SIZE.fullmatch(text)
    if not found or ("." in text and not found[2]):
        raise ValueError("expected a size such as 500M or 4G")
    return f"{math.ceil(Decimal(found[1]) * Decimal(1024) ** ('KMGT'.index((found[2] or 'M').upper()) - 1))}M"


def mib(normal: object) -> int:
    return int(str(normal).removesuffix("M"))


def exactly(count: object) -> int | None:
    """Return the one number that `2` or `2-2` allows, or None for anything else."""
    found = re.fullmatch(r"([0-9]+)(?:-\1)?", str(count))
    return int(found[1]) if found else None


def seconds(text: str) -> int:
    found = _TIME.fullmatch(text)
    if not found:
        raise ValueError("expected minutes, MM:SS, HH:MM:SS, D-HH, D-HH:MM or D-HH:MM:SS")
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def minutes(text: str) -> str:
    if text.upper() in ("-1", "INFINITE", UNLIMITED):
        return UNLIMITED
    return str(-(-seconds(text) // 60) or UNLIMITED)


def whole(least: int, most: int = 2**31 - 3) -> Reader:
    def read(text: str) -> str:
        if not re.fullmatch(r"[+-]?\d{1,10}", text, re.ASCII) or not least <= int(text) <= most:
            raise ValueError(f"expected a whole number from {least} to {most}")
        return str(int(text))

    return read


def one_of(*choices: str) -> Reader:
    def read(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.lower():
                return choice
        raise ValueError(suggest(text, choices))

    return read


def some_of(*choices: str) -> Reader:
    return lambda text: ",".join(dict.fromkeys(one_of(*choices)(word) for word in text.split(",") if word))


def shaped(pattern: str | re.Pattern[str], form: str) -> Reader:
    def read(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"expected {form}")
        return text

    return read


def yes_or_no(text: str) -> str:
    return "yes" if one_of("yes", "no", "y", "n")(text)[0] == "y" else "no"


def open_mode(text: str) -> str:
    return {"a": "append", "t": "truncate"}.get(text[:1].lower()) or one_of("append", "truncate")(text)


def split_array(text: str) -> tuple[tuple[int, ...], int | None]:
    """Return the indices and the cap of `1-99:2%10`."""
    indices, percent, cap = text.partition("%")
    found = tuple(sorted(set(parse_indices(indices.removeprefix("[").removesuffix("]")))))
    if not found:
        raise ValueError("expected indices such as 0-9 or 1-99:2%10")
    return found, (int(whole(0, 1_000_000)(cap)) or None) if percent else None


def array(text: str) -> str:
    split_array(text)
    return text
