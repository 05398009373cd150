"""From a spec's `requirements` to the exact packages for one platform."""

from __future__ import annotations

import asyncio
import hashlib
import json
import re
import tempfile
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from packaging.markers import Marker
from packaging.specifiers import SpecifierSet

from gridjobs.model import digest
from gridjobs.model.errors import InvalidSpec
from gridjobs.shipping import snapshot, uv

_MAX_BYTES = 64 * 2**20
_MOST_SOURCE_BUILDS = 20
_NEEDS_SOURCE = re.compile(r"Wheels are required for `([\w.-]+)`")


class Pin(NamedTuple):
    """`mark` tells apart files of one name and version. `origin` is `index`, `local` or `url`."""

    name: str
    version: str
    mark: str
    origin: str

    def __str__(self) -> str:
        return f"{self.name}=={self.version}" if self.origin == "index" else f"{self.name} ({self.origin}, {self.mark})"


@dataclass(frozen=True)
class Source:
    """The requirements as they were read. `file` is None for a list."""

    file: Path | None
    text: bytes
    folder: Path

    @classmethod
    def read(cls, requirements: str | tuple[str, ...]) -> Source:
        if not isinstance(requirements, str):
            return cls(None, "\n".join(requirements).encode(), Path.cwd())
        file = Path(requirements).expanduser().absolute()
        if not file.is_file():
            raise InvalidSpec(f"requirements: there is no file {file}; for packages, give a list such as ['numpy']")
        try:
            with file.open("rb") as opened:
                text = opened.read(_MAX_BYTES + 1)
        except OSError as error:
            raise InvalidSpec(f"requirements: cannot read {file}: {error.strerror}") from None
        if len(text) > _MAX_BYTES:
            raise InvalidSpec(f"requirements: {file} is larger than the limit of {_MAX_BYTES:,} bytes")
        if file.suffix in (".yml", ".yaml") or (file.suffix == ".lock" and file.name != "uv.lock"):
            raise InvalidSpec(f"requirements: {file.name} cannot be read; export it as a requirements.txt")
        return cls(file, text, file.parent)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text).hexdigest()

    @property
    def is_lock(self) -> bool:
        return bool(self.file and re.fullmatch(r"uv\.lock|pylock(\..+)?\.toml", self.file.name))

    async def uv(self, words: list[str], doing: str) -> str:
        names_indexes = bool(re.search(rb"--(extra-|no-)?index|tool\.uv\.index|^-i ", self.text, re.MULTILINE))
        return await uv.run(words, self.folder, doing, names_indexes=names_indexes)


@dataclass(frozen=True)
class Resolution:
    """`lock` is the text of a pylock.toml. `from_source` names the packages that have no wheel."""

    source: Source
    platform: str
    pins: tuple[Pin, ...]
    lock: str
    from_source: tuple[str, ...]

    def install_options(self, scratch: Path) -> list[str]:
        """Return what makes uv take just these packages, from where the source says."""
        if self.source.is_lock:
            (lock := scratch / "pylock.toml").write_text(self.lock)
            return ["-r", str(lock), *uv.target_options(self.platform)]
        return ["-r", *_options(self.source, self.platform, self.pins, self.from_source, scratch)]


def _options(
    source: Source, platform: str, pins: tuple[Pin, ...], from_source: tuple[str, ...], scratch: Path
) -> list[str]:
    (listed := scratch / "requirements.in").write_bytes(source.text)
    (held := scratch / "pins.txt").write_text("\n".join(str(pin) for pin in pins if pin.origin == "index"))
    # Otherwise the newest release would be taken, also where only an older one has a wheel for the nodes.
    wheels = ["--only-binary", ":all:", *(f"--no-binary={name}" for name in from_source)]
    return [str(source.file or listed), *(["-c", str(held)] if pins else []), *wheels, *uv.target_options(platform)]


async def resolve(source: Source, platform: str, earlier: tuple[Pin, ...] = ()) -> Resolution:
    """Find the packages, keeping the versions of `earlier` pins."""
    doing, from_source = f"meet them for nodes with Python {platform}", tuple[str, ...]()
    if source.file and source.file.name == "uv.lock":
        export = ["export", "--frozen", "--no-dev", "--no-emit-project", "--no-editable", "--format", "pylock.toml"]
        lock = await source.uv([*export, "--no-header"], doing)
    elif source.is_lock:
        lock = source.text.decode("utf-8-sig", "replace")
    while not source.is_lock:
        with tempfile.TemporaryDirectory() as scratch:
            options = _options(source, platform, earlier, from_source, Path(scratch))
            try:
                lock = await source.uv(["pip", "compile", "--format", "pylock.toml", "--no-header", *options], doing)
                break
            except InvalidSpec as error:
                more = set(_NEEDS_SOURCE.findall(str(error))) - set(from_source)
                if not more or len(from_source) > _MOST_SOURCE_BUILDS:
                    raise
                from_source += tuple(more)
    lock = re.sub(r'\bpath = ("(?:[^"\\]|\\.)*")', lambda m: f"path = {_absolute(source, m[1])}", lock)
    pins = await asyncio.to_thread(lambda: tuple(sorted(_pins_in(lock, platform))))
    # A folder or repository that states its needs is resolved without a build, and has no wheel all the same.
    trees = (package["name"] for package in tomllib.loads(lock).get("packages", ()) if _is_tree(package))
    return Resolution(source, platform, pins, lock, tuple(dict.fromkeys((*from_source, *trees))))


def _is_tree(package: Mapping[str, Any]) -> bool:
    archive = package.get("archive", {})
    place = archive.get("path") or urlsplit(archive.get("url", "")).path
    return "directory" in package or "vcs" in package or bool(place and not place.endswith(".whl"))


def _absolute(source: Source, quoted: str) -> str:
    return json.dumps(str(source.folder / tomllib.loads(f"path = {quoted}")["path"]), ensure_ascii=False)


def _pins_in(lock: str, platform: str) -> Iterator[Pin]:
    python, machine, system = platform.split("-")
    is_mac = system == "macos"
    # The patch release is not known, and a node's is rarely the first.
    node = {
        **dict.fromkeys(("python_full_version", "implementation_version"), f"{python}.0"),
        "python_version": python,
        "sys_platform": "darwin" if is_mac else "linux",
        "platform_system": "Darwin" if is_mac else "Linux",
        "platform_machine": machine.replace("aarch64", "arm64") if is_mac else machine,
        "implementation_name": "cpython",
        "platform_python_implementation": "CPython",
    }
    try:
        document = tomllib.loads(lock)
        needs = SpecifierSet(document.get("requires-python", ""))
        if not (needs.contains(f"{python}.0") or needs.contains(f"{python}.99")):
            raise InvalidSpec(f"requirements: the lock is for Python {needs}, and the nodes have {python}")
        for package in document.get("packages", ()):
            if "marker" not in package or Marker(package["marker"]).evaluate(node, context="lock_file"):
                yield _pin(package)
    except (ValueError, KeyError, TypeError, OSError) as error:
        raise InvalidSpec(f"requirements: the lock cannot be read: {type(error).__name__}: {error}") from None


def _pin(package: Mapping[str, Any]) -> Pin:
    name, version = package["name"], package.get("version", "")
    if "directory" in package:
        return Pin(name, version, snapshot.take([f"{package['directory']['path']}/."]).digest[:16], "local")
    if "vcs" in package:
        return Pin(name, version, package["vcs"]["commit-id"][:16], "url")
    files = [*package.get("wheels", ()), *(package[kind] for kind in ("sdist", "archive") if kind in package)]
    mark = digest(" ".join(sorted(map(_mark_of, files))), 16)
    return Pin(name, version, mark, "index" if "archive" not in package else "local" if "path" in files[0] else "url")


def _mark_of(file: Mapping[str, Any]) -> str:
    url = urlsplit(file.get("url", ""))
    if path := file.get("path") or (unquote(url.path) if url.scheme == "file" else ""):
        with open(path, "rb") as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()
    return str(file.get("hashes", {}).get("sha256") or f"{url.hostname}{url.path}")
