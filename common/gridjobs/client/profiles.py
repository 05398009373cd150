"""Profiles: clusters by name, from the user's TOML file. tests/golden/clusters.toml holds its format fast.

A profile is checked when it is used, so that a mistake in one does not stop the work on another.
"""

from __future__ import annotations

import json
import os
import platform
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from gridjobs.backend.registry import DEFAULT_PROFILE, model_for
from gridjobs.model import Size, suggest
from gridjobs.model.errors import InvalidSettings

VERSION = 1
PATH_VARIABLE = "GRIDJOBS_CONFIG"
_NAME = re.compile(r"\w[\w-]*")
_MAX_BYTES = 2**18
_TOP_KEYS = ("version", "default", "clusters")


def is_name(text: object) -> bool:
    return isinstance(text, str) and _NAME.fullmatch(text) is not None


def location() -> Path:
    named = os.environ.get(PATH_VARIABLE)
    return Path(named).expanduser() if named else platformdirs.user_config_path("gridjobs") / "clusters.toml"


def _read(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {Size(_MAX_BYTES)}")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None


def _why(error: OSError | ValueError) -> str:
    return error.strerror or str(error) if isinstance(error, OSError) else str(error)


@dataclass(frozen=True)
class Profiles:
    """The file as it was read. One that does not exist has no profiles."""

    path: Path
    text: str
    default: str | None
    entries: Mapping[str, Mapping[str, Any]]

    @classmethod
    def load(cls) -> Profiles:
        path = location()
        try:
            return cls.parse(path, _read(path))
        except (FileNotFoundError, NotADirectoryError):
            return cls(path, "", None, {})
        except InvalidSettings:
            raise
        except (OSError, ValueError) as error:
            raise InvalidSettings(f"Cannot read the profiles in {path}: {_why(error)}") from None

    @classmethod
    def parse(cls, path: Path, text: str) -> Profiles:
        try:
            top = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            words, line = str(error).rpartition(" (at ")[0], re.search(r"\(at line (\d+)", str(error))
            raise InvalidSettings(f"{path}, line {line[1] if line else len(text.splitlines())}: {words}") from None
        found = cls(path, text, top.get("default"), top.get("clusters", {}))
        found._check_outline(top)
        return found

    def _check_outline(self, top: Mapping[str, Any]) -> None:
        if (version := top.get("version", VERSION)) != VERSION:
            newer = isinstance(version, int) and version > VERSION
            raise self._mistake(["version"], "a newer gridjobs wrote this file" if newer else f"version is {VERSION}")
        for key in top.keys() - set(_TOP_KEYS):
            raise self._mistake([key], f"unknown key {key!r}; a profile begins with [clusters.NAME]")
        if not isinstance(self.entries, dict):
            raise self._mistake(["clusters"], "a profile begins with [clusters.NAME]")
        for name, entry in self.entries.items():
            if not isinstance(entry, dict):
                raise self._mistake(["clusters", name], 'write [clusters.NAME], and url = "..." below it')
            if not is_name(name) or name == DEFAULT_PROFILE:
                raise self._mistake(["clusters", name], name_rule(name))
        if self.default is not None and not (isinstance(self.default, str) and self.default in self.entries):
            raise self._mistake(["default"], "default must be the name of a profile in this file")

    def entry(self, name: str) -> Mapping[str, Any]:
        if name not in self.entries:
            hint = suggest(name, self.entries) if self.entries else f"add it with: gridjobs cluster add {name} URL"
            raise InvalidSettings(
                f"{name!r} is neither a URL, such as 'slurm+ssh://me@login.example.org', nor a profile in "
                f"{self.path} on {platform.node()}; {hint}"
            )
        return self.entries[name]

    def url(self, name: str) -> str:
        if not isinstance(url := self.entry(name).get("url"), str):
            raise self._mistake(["clusters", name, "url"], f'{name} needs a url, such as url = "slurm://"')
        try:
            model_for(url)
        except InvalidSettings as error:
            raise self._mistake(["clusters", name, "url"], str(error)) from None
        return url

    def secret_sources(self, name: str) -> dict[str, tuple[str, str]]:
        """Return for each secret setting whether it is in a `file` or in the `env`, and where there."""
        entry, sources = self.entry(name), {}
        if _has(entry, keys := ("defaults", "secrets")):
            raise self._mistake(["clusters", name, *keys], "a profile holds no secrets; give them with each job")
        for key in entry.keys() & model_for(self.url(name)).secret_fields():
            match entry[key]:
                case {"env": str(where), **rest} | {"file": str(where), **rest} if where and not rest:
                    sources[key] = (next(iter(entry[key])), where)
                case _:
                    how = f'write {key} = {{ env = "VARIABLE" }} or {key} = {{ file = "PATH" }}'
                    raise self._mistake(
                        ["clusters", name, key], f"a profile says where a secret is, and holds none; {how}"
                    )
        return sources

    def values(self, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return a profile's settings but its URL, with its secrets read. Those that are `given` win."""
        values = {key: value for key, value in self.entry(name).items() if key != "url"}
        for key, (kind, where) in self.secret_sources(name).items():
            if key not in given:
                values[key] = self._secret(["clusters", name, key], kind, where)
        return values

    def _secret(self, keys: Sequence[str], kind: str, where: str) -> str:
        # No message shows `where`, in case it is the secret itself.
        if kind == "env":
            if not (secret := os.environ.get(where)):
                raise self._mistake(keys, f"the variable that holds the {keys[-1]} is not set on {platform.node()}")
            return secret
        try:
            return _read(self.path.parent / os.path.expanduser(where)).replace("\r\n", "\n").removesuffix("\n")
        except (OSError, ValueError) as error:
            raise self._mistake(keys, f"cannot read the file that holds the {keys[-1]}: {_why(error)}") from None

    def blame(self, name: str, error: InvalidSettings) -> InvalidSettings:
        """Return the error with the line of the first setting that it names, or else that of the URL."""
        keys, level, words = ["clusters", name], self.entry(name), re.findall(r"[\w-]+", str(error))
        while isinstance(level, dict) and (key := next((word for word in words if word in level), None)):
            keys, level = [*keys, key], level[key]
        return self._mistake(keys if keys[2:] else [*keys, "url"], str(error))

    def _mistake(self, keys: Sequence[str], what: str) -> InvalidSettings:
        return InvalidSettings(f"{self.path}, line {self._line_of(keys)}: {what}")

    def _line_of(self, keys: Sequence[str]) -> int:
        """No TOML library tells lines, so look for the shortest beginning of the file that has the key."""
        lines = self.text.splitlines(keepends=True)
        low, high = 0, len(lines)
        if not _has(_readable(lines, high), keys):
            return self._line_of(keys[:-1])
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if _has(_readable(lines, middle), keys) else (middle, high)
        return high


def _readable(lines: Sequence[str], count: int) -> dict[str, Any]:
    """Read the first `count` lines, and those after them that finish a value which they begin."""
    for end in range(count, len(lines)):
        try:
            return tomllib.loads("".join(lines[:end]))
        except tomllib.TOMLDecodeError:
            continue
    return tomllib.loads("".join(lines))


def _has(table: Any, keys: Sequence[str]) -> bool:
    return not keys or (isinstance(table, dict) and keys[0] in table and _has(table[keys[0]], keys[1:]))


def name_rule(name: str) -> str:
    return (
        f"a profile's name has letters, digits, _ and -, and is not {DEFAULT_PROFILE!r}; {json.dumps(name)} will not do"
    )
