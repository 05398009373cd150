"""From a URL to its backend. Backends are entry points, and none is imported before it is used."""

from __future__ import annotations

import functools
import importlib
import logging
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from gridjobs.backend import Backend
from gridjobs.backend.settings import Settings
from gridjobs.model import suggest
from gridjobs.model.errors import InvalidSettings

DEFAULT_URL = "local://"
DEFAULT_PROFILE = "default"
"""Stands for the profile that the user has made the default, or else for `DEFAULT_URL`."""
log = logging.getLogger(__name__)


@functools.cache
def _entry_points() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group="gridjobs.backends")}


@functools.cache
def installed() -> tuple[type[Settings], ...]:
    """Return the settings model of every backend. A plugin that does not load hides no other."""
    models = []
    for name, point in _entry_points().items():
        try:
            models.append(point.load())
        except Exception as error:
            log.warning("The backend %r does not load: %s", name, error)
    return tuple(models)


def option_names(model: type[Settings]) -> set[str]:
    """Return the keys of a spec's `options` that address this backend: its name and its URL scheme."""
    return {model.backend_name, *(scheme.partition("+")[0] for scheme in model.schemes)}


def model_for(url: str) -> type[Settings]:
    """Return the settings model for a URL's scheme."""
    if not isinstance(url, str) or "://" not in url:
        raise InvalidSettings(
            "A cluster is named by a URL, such as 'slurm+ssh://me@login.example.org', or by a profile"
        )
    family = url.strip().partition("://")[0].partition("+")[0].lower()
    if family not in _entry_points():
        if meant := [scheme for model in installed() for scheme in model.schemes if scheme.endswith(f"+{family}")]:
            meant.sort(key=lambda scheme: not scheme.startswith("slurm+"))
            raise InvalidSettings(
                f"{family}:// says how to get there, but not what runs the jobs; begin the URL with "
                f"{' or '.join(f'{scheme}://' for scheme in meant)}"
            )
        raise InvalidSettings(f"No backend is called {family!r}; {suggest(family, _entry_points())}")
    model: type[Settings] = _entry_points()[family].load()
    return model


def create_backend(settings: Settings) -> Backend[Any]:
    """Import and build the backend for these settings. This touches no network."""
    module, _, name = settings.implementation.partition(":")
    try:
        backend: Backend[Any] = getattr(importlib.import_module(module), name)(settings)
    except ImportError as error:
        if settings.extra is None or (error.name or "").startswith("gridjobs"):
            raise
        raise InvalidSettings(
            f"{settings.address.scheme}:// needs the {settings.extra!r} extra ({error}): "
            f"pip install 'gridjobs[{settings.extra}]'"
        ) from error
    return backend
