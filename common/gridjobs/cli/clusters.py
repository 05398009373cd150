"""From `--on` and its settings to clusters. No secret is taken from the argument list, which every user can read."""

from __future__ import annotations

import contextlib
import getpass
import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from gridjobs.backend import Settings, registry
from gridjobs.cli.files import read_text
from gridjobs.cli.flags import flag
from gridjobs.cli.pairs import nested, pairs
from gridjobs.client import targets
from gridjobs.client.cluster import Cluster
from gridjobs.client.inner import ClusterClient
from gridjobs.client.profiles import Profiles
from gridjobs.model import merge
from gridjobs.model.errors import InvalidSettings

URL_VARIABLE = "GRIDJOBS_ON"
_flag = partial(flag, panel="Cluster")


def profile_names(incomplete: str) -> list[str]:
    """For the shell's completion, which has no place for an error."""
    try:
        return [name for name in Profiles.load().entries if name.startswith(incomplete)]
    except InvalidSettings:
        return []


@dataclass(frozen=True)
class Where:
    on: Annotated[
        list[str] | None,
        _flag(
            "--on",
            "PROFILE|[NAME=]URL",
            f"The cluster; by default ${URL_VARIABLE}, the default profile or local://. Repeat to choose.",
            complete=profile_names,
        ),
    ] = None
    settings: Annotated[
        list[str] | None, _flag("--set", "SETTING=VALUE", "A setting that is no secret: defaults.partition=short.")
    ] = None
    secret_files: Annotated[
        list[str] | None,
        _flag(
            "--set-from", "SETTING=FILE", "A secret setting, from a file; - asks for it. Or set $GRIDJOBS_<SETTING>."
        ),
    ] = None

    def chosen(self) -> dict[str, str]:
        """Return the URLs and profiles by name. A URL without a name is called by itself, less the options."""
        words = self.on or os.environ.get(URL_VARIABLE, "").split() or [registry.DEFAULT_PROFILE]
        matches = ((re.fullmatch(r"([\w-]+)=(.*)", word, re.DOTALL), word) for word in words)
        chosen = ((named[1], named[2]) if named else (targets.url_of(word), word) for named, word in matches)
        return targets.unique(chosen, "write each as --on NAME=URL")

    def _by_cluster(self, option: str, words: list[str] | None) -> dict[str, dict[str, str]]:
        names = list(self.chosen())
        given: dict[str, dict[str, str]] = {name: {} for name in names}
        for target, value in pairs(option, words).items():
            name = max((name for name in names if target.startswith(f"{name}.")), key=len, default=None)
            if name is None and len(names) > 1:
                setting = target.rpartition(".")[2]
                raise InvalidSettings(
                    f"{option} {target}: say which cluster, as in --on a=URL {option} a.{setting}=..."
                )
            given[name or names[0]][target.removeprefix(f"{name}.") if name else target] = value
        return given

    def all_settings(self, job_name: str | None = None, *, guessed: bool = False) -> dict[str, Settings]:
        """`job_name` becomes a default, so that a name in the script's own header wins over it.

        `guessed`: the cluster is one of several that the user may mean.
        """
        chosen, found = self.chosen(), {}
        open_values, files = self._by_cluster("--set", self.settings), self._by_cluster("--set-from", self.secret_files)
        for name, target in chosen.items():
            values = settings_in(open_values[name])
            for setting in registry.model_for(targets.url_behind(target)).secret_fields():
                # A variable without the cluster's name could send one cluster's secret to another.
                is_alone = len(chosen) == 1 and not guessed and setting not in targets.named_secrets(target)
                variables = [_variable(name, setting), *([_variable(setting)] if is_alone else [])]
                if setting in values:
                    raise InvalidSettings(
                        f"Other users can read the argument list; give {setting} as ${variables[-1]}, "
                        f"or with --set-from {setting}=FILE"
                    )
                if value := next(filter(None, map(os.environ.get, variables)), None):
                    values[setting] = value
            values |= {setting: read_secret(path, setting) for setting, path in settings_in(files[name]).items()}
            settings = targets.settings_for(target, **values)
            defaults = {"name": job_name, **settings.defaults}
            found[name] = settings.model_copy(update={"defaults": defaults}) if job_name else settings
        return found

    def several(self, job_name: str | None = None) -> contextlib.AbstractAsyncContextManager[dict[str, ClusterClient]]:
        return targets.opened({name: Cluster(settings) for name, settings in self.all_settings(job_name).items()})

    def one(self, job_name: str | None = None, *, guessed: bool = False) -> Cluster:
        if len(self.chosen()) > 1:
            raise InvalidSettings("This command works on one cluster; give --on once")
        return Cluster(*self.all_settings(job_name, guessed=guessed).values())


def settings_in(given: Mapping[str, str]) -> dict[str, Any]:
    """Read `defaults.partition` as one key of the setting `defaults`, and `poll-interval` as `poll_interval`."""
    values: dict[str, Any] = {}
    for target, text in given.items():
        setting, dot, inner = target.partition(".")
        setting = setting.replace("-", "_")
        if setting == "defaults" and "." not in inner:
            inner = inner.replace("-", "_")
        new = nested("--set", [f"{setting}.{inner}={text}"]) if dot else {setting: text}
        if not dot and text.startswith("{") and setting == "defaults":
            with contextlib.suppress(ValueError):
                new = {setting: json.loads(text)}
        values = merge(values, new)
    return values


def _variable(*words: str) -> str:
    return re.sub(r"\W+", "_", "_".join(("gridjobs", *words))).upper()


def read_secret(path: str, name: str) -> str:
    if path == "-" and sys.stdin.isatty():
        return getpass.getpass(f"{name}: ")
    if path != "-" and not os.path.exists(os.path.expanduser(str(path))):
        # Without the path, in case it is the secret itself.
        raise InvalidSettings(f"The file given for {name} does not exist")
    return read_text(path, f"file for {name},").removesuffix("\n")
