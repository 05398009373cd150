"""A connection type for each backend, with a form made from its settings model."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from pydantic.fields import FieldInfo

from gridjobs.engine import Settings, registry

GENERIC_TYPE = "grid"
_HIDDEN = ["host", "schema", "login", "port"]
_FIRST_BACKENDS = (
    "local",
    "slurm",
    "google_batch",
    "tes",
    "deepsquare",
    "ray",
    "modelarts",
    "octopus",
    "openi",
    "scnet",
)
_LEADING = ("url", "scratch", "key_file", "key", "defaults")
_SECTIONS = ["", "SSH", "REST", "More settings"]
# Airflow hides an extra only if its name holds one of some words. These are the ones that our settings use.
_HIDDEN_BY_AIRFLOW = ("access_key", "api_key", "passphrase", "password", "private_key", "secret", "token")


def conn_type_of(model: type[Settings]) -> str:
    """Airflow writes a type as a URI's scheme, and warns of each that has an underscore."""
    return GENERIC_TYPE + model.backend_name.replace("_", "")


def conn_types_of(model: type[Settings]) -> list[str]:
    """Return a backend's type, and the one that stored connections may have."""
    former = [f"{GENERIC_TYPE}_{model.backend_name}"] if model.backend_name in _FIRST_BACKENDS else []
    return [conn_type_of(model), *former]


def extra_names(model: type[Settings]) -> dict[str, str]:
    """Return each setting's name among a connection's extras: its own, unless Airflow would show a secret."""
    shown = [name for name in model.secret_fields() if not any(word in name for word in _HIDDEN_BY_AIRFLOW)]
    return {name: f"{name}_secret" if name in shown else name for name in model.model_fields}


def boxed_secrets(model: type[Settings]) -> list[str]:
    """Return the settings that the password box may stand for."""
    names = (model.password_field_for(f"{scheme}://{user}host") for scheme in model.schemes for user in ("", "me@"))
    return list(dict.fromkeys(name for name in names if name))


@functools.cache
def connection_types() -> list[dict[str, Any]]:
    url = {"label": "URL", "description": "Such as slurm+ssh://me@login.example.org.", "schema": {"type": "string"}}
    generic = {
        "connection-type": GENERIC_TYPE,
        "hook-class-name": f"airflow_provider_grid.hooks.by_type.{GENERIC_TYPE}",
        "hook-name": "Grid: any cluster",
        "ui-field-behaviour": {"hidden-fields": _HIDDEN, "relabeling": {"password": "Password, token or key"}},
        "conn-fields": {"url": url},
    }
    forms = [(model, _form(model)) for model in registry.installed()]
    return [generic, *(_connection_type(model, kind, form) for model, form in forms for kind in conn_types_of(model))]


def _connection_type(model: type[Settings], kind: str, form: dict[str, Any]) -> dict[str, Any]:
    return {
        "connection-type": kind,
        "hook-class-name": f"airflow_provider_grid.hooks.by_type.{kind}",
        "hook-name": f"Grid: {model.title}" if kind == conn_type_of(model) else f"Grid, former type: {model.title}",
        **form,
    }


def _section(model: type[Settings], name: str) -> str:
    """Return the heading that a setting is folded under; none for those that most people need."""
    route = (model.model_fields[name].description or "").partition(":")[0]
    if name in _LEADING or (name not in Settings.model_fields and "key_file" not in model.model_fields):
        return ""
    return route if route in _SECTIONS[1:] else _SECTIONS[-1]


def _form(model: type[Settings]) -> dict[str, Any]:
    boxed, secret = boxed_secrets(model), model.secret_fields()
    # In each section, what is the backend's own comes before what it shares with others.
    own = [name for base in model.__mro__ for name in inspect.get_annotations(base) if name in model.model_fields]
    sections = {name: _section(model, name) for name in ["url", *own, *model.model_fields] if [name] != boxed}
    extras, fields = extra_names(model), {}
    for name in sorted(sections, key=lambda name: _SECTIONS.index(sections[name])):
        fields[extras[name]] = field = _field(name, model.model_fields[name], name in secret)
        field["schema"] |= {"section": sections[name]} if sections[name] else {}
    fields["url"]["description"] = f"Such as {model.example_url}"
    return {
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
