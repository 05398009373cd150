"""Airflow's own SSH connection as a way to a batch scheduler."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gridjobs import InvalidSettings
from gridjobs.engine import registry
from gridjobs.engine.running import SshAddress

_RENAMED = {"private_key": "key", "private_key_passphrase": "passphrase"}


def settings_of(connection: Any, extras: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Extras that tune Airflow's own client are passed over, and those that are settings of ours are taken."""
    if not connection.host:
        raise InvalidSettings("It names no host")
    if "host_proxy_cmd" in extras:
        raise InvalidSettings("host_proxy_cmd is not used; give the extra 'jump', or a ProxyCommand in ~/.ssh/config")
    scheduler = extras.get("scheduler") or "slurm"
    url = f"{scheduler}+ssh://{SshAddress(connection.host, connection.login or None, connection.port or None)}"
    renamed = {_RENAMED.get(name, name): value for name, value in extras.items()}
    given = {name: value for name, value in renamed.items() if name in registry.model_for(url).model_fields}
    if given.get("host_key", "").startswith("AAAA"):
        given["host_key"] = f"ssh-rsa {given['host_key']}"  # As Airflow reads a key without its type.
    # Airflow checks no host key unless told to. We check unless told not to.
    if str(extras.get("no_host_key_check")).lower() == "true" and "host_key" not in given:
        given["verify_host_key"] = False
    if connection.password:
        given["password"] = connection.password
        if "key" in given or "key_file" in given:
            given.setdefault("passphrase", connection.password)
    return given | {"url": url}
