"""From a URL to its backend. Backends are entry points, and none is imported before it is used."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import os
from collections.abc import Iterator
from importlib.metadata import EntryPoint, entry_points
from typing import Any
from urllib.parse import unquote, urlsplit

from gridjobs.backend import Backend
from gridjobs.backend.settings import Settings
from gridjobs.model.errors import InvalidSettings
from gridjobs.model.validation import suggest

DEFAULT_URL = "local://"
ALLOW_COMMANDS = "GRIDJOBS_ALLOW_COMMANDS"
log = logging.getLogger(__name__)
_redirects: list[Settings] = []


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
        raise InvalidSettings("A cluster is named by a URL, such as 'local://' or 'slurm+ssh://me@login.example.org'")
    family = url.strip().partition("://")[0].partition("+")[0].lower()
    if family not in _entry_points():
        raise InvalidSettings(f"No backend is called {family!r}; {suggest(family, _entry_points())}")
    model: type[Settings] = _entry_points()[family].load()
    return model


def settings_for(url: str, /, **given: Any) -> Settings:
    """Read a URL with its options. Keywords win over options, and `None` counts as not given."""
    if redirect := redirected():
        return redirect
    model = model_for(url)
    base, _, query = url.strip().partition("?")
    try:
        has_password = urlsplit(base).password is not None
    except ValueError as error:
        raise InvalidSettings(f"The cluster's URL is malformed: {error}") from None
    if has_password:
        raise InvalidSettings("A password in a URL ends up in logs; pass it as a setting instead")
    options: dict[str, Any] = {}
    for name, _, value in (pair.partition("=") for pair in query.split("&") if pair):
        name = unquote(name)
        if name in (*model.secret_fields(), *model.command_fields, "url"):
            raise InvalidSettings(f"{name!r} is not allowed in a URL; pass it as a setting instead")
        if name in options:
            raise InvalidSettings(f"The URL gives {name!r} twice")
        options[name] = unquote(value)
    return model(**{**options, **{name: value for name, value in given.items() if value is not None}, "url": base})


def stored_settings(url: str, /, **given: Any) -> Settings:
    """`settings_for` a connection that an engine stores: whoever may edit one must not thereby run programs here."""
    settings = settings_for(url, **given)
    for name in settings.command_fields:
        if getattr(settings, name) and os.environ.get(ALLOW_COMMANDS) != "1":
            raise InvalidSettings(
                f"{name} runs a program on this host, so a stored connection may have it only where the "
                f"administrator has set {ALLOW_COMMANDS}=1"
            )
    return settings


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


def redirected() -> Settings | None:
    """Return the fake cluster's settings while it stands in for every connection."""
    return _redirects[-1] if _redirects else None


@contextlib.contextmanager
def redirect_to(settings: Settings) -> Iterator[None]:
    _redirects.append(settings)
    try:
        yield
    finally:
        _redirects.pop()
