"""Reads the secrets that a task names."""

from __future__ import annotations

import json

from airflow.providers.common.compat.sdk import AirflowNotFoundException, BaseHook, Variable, mask_secret

from gridjobs import InvalidSettings
from gridjobs.engine.running import replaceable


@replaceable("secret")
def read_secret(source: str, what: str) -> str:
    """Return the value of `NAME` or `var:NAME`, `conn:ID` (its password) or `conn:ID:FIELD`.

    Errors name `what` and never the source, in case that is the secret itself.
    """
    if source.startswith("conn:"):
        conn_id, _, part = source.removeprefix("conn:").partition(":")
        value, kind = _of_connection(conn_id, part or "password"), "a connection, or a field of one,"
    else:
        value, kind = Variable.get(source.removeprefix("var:"), None), "an Airflow Variable"
    if value is None:
        raise InvalidSettings(f"{what} names {kind} that is not defined")
    text = value if isinstance(value, str) else json.dumps(value)
    mask_secret(text)
    return text


@replaceable("webhook")
def read_webhook(source: str) -> str | None:
    return read_secret(source, "The webhook")


def _of_connection(conn_id: str, part: str) -> object:
    try:
        connection = BaseHook.get_connection(conn_id)
    except AirflowNotFoundException:
        return None
    if part == "uri":
        return connection.get_uri()
    if part in ("password", "login", "host", "port", "schema"):
        return getattr(connection, part)
    return connection.extra_dejson.get(part)
