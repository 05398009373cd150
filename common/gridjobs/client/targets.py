"""The only place where a URL, a profile, a connection or a block becomes a cluster, or a fake stands in for one."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, runtime_checkable
from urllib.parse import unquote, urlsplit

from gridjobs.backend import Settings
from gridjobs.backend.registry import DEFAULT_PROFILE, DEFAULT_URL, model_for
from gridjobs.client import profiles
from gridjobs.client.inner import ClusterClient
from gridjobs.client.profiles import Profiles
from gridjobs.model import merge
from gridjobs.model.errors import InvalidSettings

ALLOW_COMMANDS = "GRIDJOBS_ALLOW_COMMANDS"
P = ParamSpec("P")
T = TypeVar("T")
_stand_ins: list[Mapping[str, Callable[..., Any]]] = []


@runtime_checkable
class HasClient(Protocol):
    """A `Cluster`, a `BlockingCluster`, or an engine's own object that stands for a cluster."""

    def __gridjobs_client__(self) -> ClusterClient: ...


ClusterLike = str | HasClient
Clusters = ClusterLike | Sequence[ClusterLike] | Mapping[str, ClusterLike]


def replaceable(kind: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Mark a function that looks something up outside the process, so that a test can answer in its place."""

    def mark(look_up: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(look_up)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            chosen: Callable[P, T] = _stand_ins[-1][kind] if _stand_ins else look_up
            return chosen(*args, **kwargs)

        return call

    return mark


@contextlib.contextmanager
def replaced(**by_kind: Callable[..., Any]) -> Iterator[None]:
    _stand_ins.append(by_kind)
    try:
        yield
    finally:
        _stand_ins.pop()


def _meant(target: str) -> str:
    """Return a URL or the name of a profile."""
    return (Profiles.load().default or DEFAULT_URL) if target == DEFAULT_PROFILE else target


def is_profile(target: object) -> bool:
    return isinstance(target, str) and profiles.is_name(_meant(target))


def url_behind(target: str) -> str:
    """Return a URL as it is, or that of a profile."""
    return Profiles.load().url(name) if profiles.is_name(name := _meant(target)) else name


def named_secrets(target: str) -> Collection[str]:
    """Return the secret settings whose place a profile names."""
    return Profiles.load().secret_sources(name) if profiles.is_name(name := _meant(target)) else ()


@replaceable("settings")
def settings_for(target: str, /, **given: Any) -> Settings:
    """Read a URL with its options, or a profile. Keywords win over both, and `None` counts as not given."""
    given = {name: value for name, value in given.items() if value is not None}
    if not profiles.is_name(name := _meant(target)):
        return _at_url(name, given)
    known = Profiles.load()
    url, own = known.url(name), known.values(name, given)
    try:
        return _at_url(url, merge(own, given))
    except InvalidSettings as error:
        try:
            _at_url(url, own | {key: given[key] for key in given.keys() & model_for(url).secret_fields()})
        except InvalidSettings as in_the_file:
            if str(in_the_file) == str(error):
                raise known.blame(name, error) from None
        raise


def split_url(url: str) -> tuple[str, dict[str, str]]:
    """Return a URL without its options, and those."""
    model = model_for(url)
    base, _, query = url.strip().partition("?")
    try:
        has_password = urlsplit(base).password is not None
    except ValueError as error:
        raise InvalidSettings(f"The cluster's URL is malformed: {error}") from None
    if has_password:
        raise InvalidSettings("A password in a URL ends up in logs; pass it as a setting instead")
    options: dict[str, str] = {}
    for name, _, value in (pair.partition("=") for pair in query.split("&") if pair):
        name = unquote(name)
        if name in (*model.secret_fields(), *model.command_fields, "url"):
            raise InvalidSettings(f"{name!r} is not allowed in a URL; pass it as a setting instead")
        if name in options:
            raise InvalidSettings(f"The URL gives {name!r} twice")
        options[name] = unquote(value)
    return base, options


def _at_url(url: str, given: Mapping[str, Any]) -> Settings:
    base, options = split_url(url)
    values: dict[str, Any] = {**options, **given, "url": base}
    return model_for(url)(**values)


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


def client_of(target: ClusterLike) -> ClusterClient:
    if isinstance(target, str):
        return ClusterClient(settings_for(target))
    if isinstance(target, HasClient):
        return target.__gridjobs_client__()
    raise InvalidSettings(
        f"A cluster is a URL, a profile's name or what gridjobs.connect returns, not {type(target).__name__}"
    )


def url_of(target: ClusterLike) -> str:
    """Return what logs, records and `per_cluster` call a cluster that was given no name.

    That is its profile's name, or its URL less the options.
    """
    return _meant(target).strip().partition("?")[0] if isinstance(target, str) else client_of(target).settings.url


def named(on: Any, name_of: Callable[[Any], str] = url_of) -> dict[str, Any]:
    """Return one cluster, a list or a mapping of them as a mapping."""
    if isinstance(on, Mapping):
        for target in on.values():
            name_of(target)  # Refuses what is no cluster.
        return {str(name): target for name, target in on.items()}
    return unique((name_of(target), target) for target in (on if isinstance(on, list | tuple) else [on]))


def unique(pairs: Iterable[tuple[str, T]], mend: str = "give the clusters names in a dict") -> dict[str, T]:
    found: dict[str, T] = {}
    for name, target in pairs:
        if name in found:
            raise InvalidSettings(f"{name} is listed twice; {mend}")
        found[name] = target
    return found


@contextlib.asynccontextmanager
async def opened(on: Clusters) -> AsyncIterator[dict[str, ClusterClient]]:
    """Give the clusters by name, for the length of a task. The caller's own stay open."""
    if not (own := {name: ClusterClient(client_of(target).settings) for name, target in named(on).items()}):
        raise InvalidSettings("No cluster was given")
    async with contextlib.AsyncExitStack() as stack:
        yield {name: await stack.enter_async_context(cluster) for name, cluster in own.items()}
