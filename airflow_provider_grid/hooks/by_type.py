"""Airflow wants a hook class of its own for each connection type, and backends are only known at run time."""

from __future__ import annotations

from airflow_provider_grid.compat.forms import form_methods
from airflow_provider_grid.connections.forms import connection_types
from airflow_provider_grid.hooks.grid import GridHook

for _form in connection_types():
    _name = _form["connection-type"]
    globals()[_name] = type(
        _name, (GridHook,), {"conn_type": _name, "hook_name": _form["hook-name"], **form_methods(_form)}
    )
