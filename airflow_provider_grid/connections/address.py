"""From an Airflow connection, or a profile, to a cluster."""

from __future__ import annotations

import asyncio
import json
import pkgutil
import weakref
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from airflow.providers.common.compat.sdk import BaseHook, mask_secret

from airflow_provider_grid.compat.calls import off_loop
from airflow_provider_grid.connections.forms import GENERIC_TYPE, conn_type_of, conn_types_of, extra_names
from gridjobs import Cluster, InvalidSettings, InvalidSpec
from gridjobs.engine import DEFAULT_URL, Settings, registry
from gridjobs.engine.running import Batcher, replaceable, settings_for, stored_settings, url_of

# Other providers' connection types. Each function takes (connection, extras, overrides) and returns settings and url.
_ADAPTERS = {
    "ssh": "airflow_provider_grid.connections.ssh:settings_of",
    "google_cloud_platform": "airflow_provider_grid.connections.google:settings_of",
}
_lookups: weakref.WeakValueDictionary[tuple[Any, str], Batcher[None, Settings]] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class ClusterAddress:
    """Names a cluster without a secret, so that it can be stored with a trigger.

    `overrides` are settings, `url` among them, that win over the connection's. `on` is a profile or a URL, in place
    of a connection.
    """

    conn_id: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    on: str | None = None

    def __post_init__(self) -> None:
        if self.on is not None and (self.conn_id is not None or not isinstance(self.on, str) or not self.on):
            raise InvalidSpec("Give either conn_id, or on with the name of a profile or a URL")

    @property
    def name(self) -> str:
        return url_of(self.on) if self.on else str(self.overrides.get("url") or self.conn_id or DEFAULT_URL)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value}

    def cluster(self) -> Cluster:
        return Cluster(self._settings())

    async def acluster(self) -> Cluster:
        """Like `cluster`. Those who ask together share one look-up, and the SDK is imported off the loop."""
        key = asyncio.get_running_loop(), json.dumps(self.to_dict(), sort_keys=True)
        lookup = _lookups.setdefault(key, Batcher(lambda _: off_loop(self._settings), linger=0.1))
        return await off_loop(Cluster, await lookup.ask([]))

    @replaceable("settings")
    def _settings(self) -> Settings:
        overrides = {name: value for name, value in self.overrides.items() if value is not None}
        if self.on:
            settings = settings_for(self.on, **overrides)
            for secret in filter(None, (getattr(settings, name) for name in settings.secret_fields())):
                mask_secret(secret.get_secret_value())
            return settings
        connection = None if self.conn_id is None else BaseHook.get_connection(self.conn_id)
        try:
            given = (_read(connection, overrides) if connection else {}) | overrides
            return _checked(given.pop("url", DEFAULT_URL), given)
        except InvalidSettings as error:
            where = f"The connection {self.conn_id!r} cannot be used. " if connection else ""
            raise InvalidSettings(f"{where}{error}") from None


def _read(connection: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    try:
        extras = json.loads(connection.extra or "{}")
        # The form stores every box, filled in or not.
        extras = {name: value for name, value in extras.items() if value not in (None, "")}
    except (ValueError, AttributeError):
        raise InvalidSettings("Its extra is not a JSON object") from None
    # A connection that is given as a URI has its type's underscores as hyphens.
    kind = (connection.conn_type or GENERIC_TYPE).replace("-", "_")
    if kind in _ADAPTERS:
        return dict(pkgutil.resolve_name(_ADAPTERS[kind])(connection, extras, overrides))
    if not kind.startswith(GENERIC_TYPE):
        raise InvalidSettings(f"Its type is {kind!r}; make it {GENERIC_TYPE!r}, or one of the types named Grid")
    url = overrides.get("url") or extras.get("url")
    if not url:
        raise InvalidSettings('It needs the extra "url", such as {"url": "slurm+ssh://me@login.example.org"}')
    for name in ("host", "login", "port", "schema"):
        if getattr(connection, name):
            raise InvalidSettings(f"Its {name} would not be used; the extra 'url' says where the cluster is")
    model = registry.model_for(url)
    if kind not in (GENERIC_TYPE, *conn_types_of(model)):
        raise InvalidSettings(f"Its type is {kind!r}, but its URL is for {conn_type_of(model)!r}")
    settings = {extra: name for name, extra in extra_names(model).items()}
    given = {settings.get(name, name): value for name, value in extras.items()}
    if connection.password:
        # The user may be among the extras, and decide what the box stands for.
        box = model.password_field_for(f"{url}{'&' if '?' in url else '?'}user=x" if "user" in given else url)
        if box is None:
            raise InvalidSettings(f"It has a password, and {url.partition(':')[0]}:// takes none")
        if box in given:
            raise InvalidSettings(f"It gives {box} twice: as its password, and as an extra")
        given[box] = connection.password
    return given


def _checked(url: str, given: dict[str, Any]) -> Settings:
    model = registry.model_for(url)
    for name in given.keys() & model.secret_fields():
        if not isinstance(given[name], str):
            given[name] = json.dumps(given[name])
        mask_secret(given[name])
    return stored_settings(url, **given)
