"""The Google provider's own connection as a way to Google Batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gridjobs import InvalidSettings
from gridjobs.engine import registry

_RENAMED = {"keyfile_dict": "credentials", "key_path": "credentials_file"}
# Passing one of these over would sign in as somebody else.
_OTHER_SIGN_INS = ("key_secret_name", "credential_config_file", "idp_issuer_url", "is_anonymous")


def settings_of(connection: Any, extras: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Extras that tune Airflow's own client are passed over, and those that are settings of ours are taken."""
    extras = {name.removeprefix("extra__google_cloud_platform__"): value for name, value in extras.items()}
    for name in _OTHER_SIGN_INS:
        if str(extras.get(name, False)).lower() != "false":
            raise InvalidSettings(
                f"{name} is not supported; use keyfile_dict, key_path or Google's default credentials"
            )
    url = overrides.get("url") or extras.get("url")
    if not url and not {"project", "region"} <= extras.keys():
        raise InvalidSettings(
            "It needs the extras 'project' and 'region', unless the operator has project_id and region"
        )
    renamed = {_RENAMED.get(name, name): value for name, value in extras.items()}
    given = {name: value for name, value in renamed.items() if name in registry.model_for("gcpbatch://").model_fields}
    return given | {"url": url or f"gcpbatch://{extras['project']}/{extras['region']}"}
