"""A connection type for each backend, with a form made from its settings model."""

from __future__ import annotations

import inspect
from typing import Any

from pydantic.fields import FieldInfo

from gridjobs.engine import Settings, registry

GENERIC_TYPE = "grid"
_HIDDEN = ["host", "schema", "login", "port"]
# Airflow hides an extra only if its name holds one of some words. These are the ones that our settings use.
_HIDDEN_BY_AIRFLOW = ("access_key", "api_key", "passphrase", "password", "private_key", "secret", "token")


def conn_type_of(model: type[Settings]) -> str:
    return f"{GENERIC_TYPE}_{model.backend_name}"


def extra_names(model: type[Settings]) -> dict[str, str]:
    """Return each setting's name among a connection's extras: its own, unless Airflow would show a secret."""
    shown = [name for name in model.secret_fields() if not any(word in name for word in _HIDDEN_BY_AIRFLOW)]
    return {name: f"{name}_secret" if name in shown else name for name in model.model_fields}


def boxed_secrets(model: type[Settings]) -> list[str]:
    """Return the settings that the password box may stand for."""
    names = (model.password_field_for(f"{scheme}://{user}host") for scheme in model.schemes for user in ("", "me@"))
    return list(dict.fromkeys(name for name in names if name))


def connection_types() -> list[dict[str, Any]]:
    url = {"label": "URL", "description": "Such as slurm+ssh://me@login.example.org.", "schema": {"type": "string"}}
    generic = {
        "connection-type": GENERIC_TYPE,
        "hook-class-name": "airflow_provider_grid.hooks.GridHook",
        "hook-name": "Grid: any cluster",
        "ui-field-behaviour": {"hidden-fields": _HIDDEN, "relabeling": {"password": "Password, token or key"}},
        "conn-fields": {"url": url},
    }
    return [generic, *map(_connection_type, registry.installed())]


def _connection_type(model: type[Settings]) -> dict[str, Any]:
    boxed, secret = boxed_secrets(model), model.secret_fields()
    # The URL, then what is the backend's own, then what it shares with others, then what all have.
    own = [name for base in model.__mro__ for name in inspect.get_annotations(base) if name in model.model_fields]
    names = list(dict.fromkeys(["url", *own, *model.model_fields]))
    extras = extra_names(model)
    fields = {extras[name]: _field(name, model.model_fields[name], name in secret) for name in names if [name] != boxed}
    fields["url"]["description"] = f"Such as {model.example_url}"
    return {
        "connection-type": conn_type_of(model),
        "hook-class-name": f"airflow_provider_grid.hooks.by_type.{conn_type_of(model)}",
        "hook-name": f"Grid: {model.title}",
        "ui-field-behaviour": {
            "hidden-fields": _HIDDEN if boxed else [*_HIDDEN, "password"],
            "relabeling": {"password": " or ".join(boxed).replace("_", " ").capitalize()} if boxed else {},
        },
        "conn-fields": fields,
    }


def _field(name: str, field: FieldInfo, secret: bool) -> dict[str, Any]:
    """All but switches are text, which the model reads as it does a URL's options, and are stored only if filled in."""
    description = field.description or ""
    schema: dict[str, Any] = {"type": "string" if field.is_required() else ["string", "null"]}
    if field.annotation is bool:
        schema = {"type": ["boolean", "null"], "default": field.default}
    elif secret:
        schema["format"] = "password"
    elif not field.is_required() and field.default not in (None, {}, ()):
        description += f" The default is {field.default}."
    return {"label": "URL" if name == "url" else name, "description": description, "schema": schema}
