"""From `--on` and its settings to clusters. No secret is taken from the argument list, which every user can read."""

from __future__ import annotations

import contextlib
import getpass
import os
import re
import sys
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from gridjobs.backend import Settings, registry
from gridjobs.cli.files import read_text
from gridjobs.cli.flags import flag
from gridjobs.cli.pairs import pairs
from gridjobs.client import targets
from gridjobs.client.cluster import Cluster
from gridjobs.client.inner import ClusterClient
from gridjobs.model.errors import InvalidSettings

URL_VARIABLE = "GRIDJOBS_ON"
_flag = partial(flag, panel="Cluster")


@dataclass(frozen=True)
class Where:
    on: Annotated[
        list[str] | None,
        _flag("--on", "[NAME=]URL", f"The cluster; by default ${URL_VARIABLE}, or else local://. Repeat to choose."),
    ] = None
    settings: Annotated[list[str] | None, _flag("--set", "SETTING=VALUE", "A setting that is no secret.")] = None
    secret_files: Annotated[
        list[str] | None,
        _flag(
            "--set-from", "SETTING=FILE", "A secret setting, from a file; - asks for it. Or set $GRIDJOBS_<SETTING>."
        ),
    ] = None

    def urls(self) -> dict[str, str]:
        """Return the URLs by name. One without a name is called by its URL, less the options."""
        words = self.on or os.environ.get(URL_VARIABLE, "").split() or [registry.DEFAULT_URL]
        matches = ((re.fullmatch(r"([\w-]+)=(.*)", word, re.DOTALL), word) for word in words)
        urls = ((named[1], named[2]) if named else (targets.url_of(word), word) for named, word in matches)
        return targets.unique(urls, "write each as --on NAME=URL")

    def _by_cluster(self, option: str, words: list[str] | None) -> dict[str, dict[str, str]]:
        names = list(self.urls())
        given: dict[str, dict[str, str]] = {name: {} for name in names}
        for target, value in pairs(option, words).items():
            name, _, setting = target.rpartition(".")
            if name not in names and (name or len(names) > 1):
                raise InvalidSettings(
                    f"{option} {target}: say which cluster, as in --on a=URL {option} a.{setting}=..."
                )
            given[name or names[0]][setting.replace("-", "_")] = value
        return given

    def all_settings(self, job_name: str | None = None) -> dict[str, Settings]:
        """`job_name` becomes a default, so that a name in the script's own header wins over it."""
        urls, found = self.urls(), {}
        open_values, files = self._by_cluster("--set", self.settings), self._by_cluster("--set-from", self.secret_files)
        for name, url in urls.items():
            values, secret_names = open_values[name], registry.model_for(url).secret_fields()
            for setting in secret_names:
                # A variable without the cluster's name could send one cluster's secret to another.
                variables = [_variable(name, setting), *([_variable(setting)] if len(urls) == 1 else [])]
                if setting in values:
                    raise InvalidSettings(
                        f"Other users can read the argument list; give {setting} as ${variables[-1]}, "
                        f"or with --set-from {setting}=FILE"
                    )
                if value := next(filter(None, map(os.environ.get, variables)), None):
                    values[setting] = value
            values |= {setting: read_secret(path, setting) for setting, path in files[name].items()}
            settings = targets.settings_for(url, **values)
            defaults = {"name": job_name, **settings.defaults}
            found[name] = settings.model_copy(update={"defaults": defaults}) if job_name else settings
        return found

    def several(self, job_name: str | None = None) -> contextlib.AbstractAsyncContextManager[dict[str, ClusterClient]]:
        return targets.opened({name: Cluster(settings) for name, settings in self.all_settings(job_name).items()})

    def one(self, job_name: str | None = None) -> Cluster:
        if len(self.urls()) > 1:
            raise InvalidSettings("This command works on one cluster; give --on once")
        return Cluster(*self.all_settings(job_name).values())


def _variable(*words: str) -> str:
    return re.sub(r"\W+", "_", "_".join(("gridjobs", *words))).upper()


def read_secret(path: str, name: str) -> str:
    if path == "-" and sys.stdin.isatty():
        return getpass.getpass(f"{name}: ")
    if path != "-" and not os.path.exists(os.path.expanduser(path)):
        # Without the path, in case it is the secret itself.
        raise InvalidSettings(f"The file given for {name} does not exist")
    return read_text(path, f"file for {name},").removesuffix("\n")
