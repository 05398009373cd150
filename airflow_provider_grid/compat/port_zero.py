"""Makes the Test button of Airflow 3.3 work for our connections.

Its page sends port 0 for a connection without a port, and its server then refuses to test "another destination".
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Awaitable, Callable
from typing import Any

from airflow_provider_grid.compat.version import AIRFLOW
from airflow_provider_grid.connections.forms import connection_types


def _without_port_0(body: bytes) -> bytes:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        asked = json.loads(body)
        if asked["port"] == 0 and asked["conn_type"] in [form["connection-type"] for form in connection_types()]:
            return json.dumps({**asked, "port": None}).encode()
    return body


class _Middleware:
    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Callable[[], Awaitable[Any]], send: Any) -> None:
        async def mended() -> Any:
            message = await receive()
            while message.get("more_body") and (rest := await receive())["type"] == "http.request":
                message = {**rest, "body": message.get("body", b"") + rest.get("body", b"")}
            return {**message, "body": _without_port_0(message["body"])} if "body" in message else message

        is_test = scope.get("method") == "POST" and scope["path"].endswith("/api/v2/connections/test")
        await self._app(scope, mended if is_test else receive, send)


MIDDLEWARES = [{"name": "gridjobs", "middleware": _Middleware}] if AIRFLOW >= (3, 3) else []
