"""Runs uv at home, for another machine's platform, with the indexes and credentials that are configured here."""

from __future__ import annotations

import configparser
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from uv import find_uv_bin

from gridjobs.model.errors import GridError, InvalidSpec, Unavailable, Unsupported
from gridjobs.transport.hosts import LocalHost

_SECONDS = 3600
_GLIBC_MINORS = (17, 28, *range(31, 41))
_OUTAGE = re.compile(r"error sending request|timed out|HTTP status server error|429 Too Many", re.IGNORECASE)
_UV_INDEXES = {"UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_CONFIG_FILE", "UV_NO_INDEX"}
_PIP_FILES = ("/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf")


def target_options(platform: str) -> list[str]:
    """Return uv's options for a platform such as `3.13-x86_64-glibc2.36`."""
    python, machine, system = platform.split("-")
    if system.startswith("glibc"):
        minor = max((known for known in _GLIBC_MINORS if known <= int(system.split(".")[1])), default=None)
        target = f"manylinux_2_{minor}" if minor else ""
    else:
        target = {"musl": "unknown-linux-musl", "macos": "apple-darwin"}[system]
    if not target or machine not in ("x86_64", "aarch64"):
        raise Unsupported(f"Packages cannot be resolved for nodes with {platform}; use an image, or setup")
    return ["--python", sys.executable, "--python-version", python, "--python-platform", f"{machine}-{target}"]


def _pips_indexes() -> dict[str, str]:
    """uv does not read pip's settings, and would take a private package's name to the public index."""
    files = configparser.RawConfigParser(strict=False)
    places = (*_PIP_FILES, f"{sys.prefix}/pip.conf", os.environ.get("PIP_CONFIG_FILE", ""))
    files.read(map(os.path.expanduser, places), "utf-8-sig")
    found = {}
    for name in ("index-url", "extra-index-url"):
        variable = name.upper().replace("-", "_")
        saved = files.get("install", name, fallback="") or files.get("global", name, fallback="")
        if urls := (os.environ.get(f"PIP_{variable}") or saved).split():
            found[f"UV_{variable}"] = " ".join(urls)
    # pip takes the best version of all its indexes, where uv would stop at the first that has the name.
    return found | ({"UV_INDEX_STRATEGY": "unsafe-best-match"} if "UV_EXTRA_INDEX_URL" in found else {})


async def run(words: Sequence[str], folder: Path, doing: str, *, names_indexes: bool) -> str:
    """Return what uv prints. With `names_indexes`, the requirements say themselves where to look."""
    configured = names_indexes or _UV_INDEXES & os.environ.keys() or (folder / "uv.toml").exists()
    env = {**({} if configured else _pips_indexes()), **os.environ, "UV_PYTHON_DOWNLOADS": "never", "NO_COLOR": "1"}
    command = [find_uv_bin(), "--directory", str(folder), "--quiet", "--no-progress", *words]
    done = await LocalHost(env).run(command, timeout=_SECONDS)
    if done.code:
        said = re.sub(r"(?<=://)[^/\s@]+@", "", " ".join(done.err.split())).removeprefix("error: ")
        kind: type[GridError] = Unavailable if _OUTAGE.search(said) else InvalidSpec
        raise kind(f"requirements: cannot {doing}: {said[-3000:]}")
    return done.out
