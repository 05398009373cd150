"""Airflow wants a hook class of its own for each connection type, and backends are only known at run time."""

from __future__ import annotations

from airflow_provider_grid.connections.forms import conn_type_of
from airflow_provider_grid.hooks.grid import GridHook
from gridjobs.engine import registry

for _model in registry.installed():
    _name = conn_type_of(_model)
    globals()[_name] = type(_name, (GridHook,), {"conn_type": _name, "hook_name": f"Grid: {_model.title}"})
