"""A connection form for the releases before 3.2, which ask the hook for it."""

from __future__ import annotations

import importlib
from typing import Any

from airflow_provider_grid.compat.version import AIRFLOW, HAS_TASK_SDK


def form_methods(form: dict[str, Any]) -> dict[str, Any]:
    """Return the class attributes with which a hook offers a form, from its entry among `connection-types`."""
    if AIRFLOW >= (3, 2):
        return {}
    behaviour = {"placeholders": {}, **form["ui-field-behaviour"]}
    behaviour["hidden_fields"] = behaviour.pop("hidden-fields")
    return {
        "get_ui_field_behaviour": staticmethod(lambda: behaviour),
        "get_connection_form_widgets": staticmethod(
            lambda: {name: _widget(field) for name, field in form["conn-fields"].items()}
        ),
    }


def _widget(field: dict[str, Any]) -> Any:
    # Airflow 3 puts stand-ins under these names while it asks.
    wtforms, looks = importlib.import_module("wtforms"), importlib.import_module("flask_appbuilder.fieldwidgets")
    schema, words = field["schema"], {"description": field["description"]}
    optional = {"validators": [importlib.import_module("wtforms.validators").Optional()]} if HAS_TASK_SDK else {}
    if "boolean" in schema["type"] and HAS_TASK_SDK:
        return wtforms.BooleanField(field["label"], default=schema["default"], **words, **optional)
    if "boolean" in schema["type"]:
        # Airflow 2 shows a switch that a connection does not name as off, and stores it so at the next edit.
        words["description"] += f" Write true or false; the default is {str(schema['default']).lower()}."
    if schema.get("format") == "password":
        return wtforms.PasswordField(field["label"], widget=looks.BS3PasswordFieldWidget(), **words, **optional)
    return wtforms.StringField(field["label"], widget=looks.BS3TextFieldWidget(), **words, **optional)
