"""The API server's calls, as plain JSON and with our errors. kubernetes_asyncio signs in and carries them."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import aiohttp
from kubernetes_asyncio import client, config

from gridjobs.backends.kubernetes.marks import Object
from gridjobs.backends.kubernetes.settings import KubernetesSettings
from gridjobs.model.errors import AuthError, GridError, InvalidSettings, JobNotFound, NoRoom, Rejected, Unavailable
from gridjobs.transport.http.credentials import Credentials

JSON_PATCH = "application/json-patch+json"
MERGE_PATCH = "application/merge-patch+json"
WATCH_SECONDS = 60
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=15, sock_read=WATCH_SECONDS + 15)
_CONNECTIONS = 16
_PAGE = 500


class Conflict(Rejected):
    """The name is taken, or the object has changed meanwhile."""


class Forbidden(Rejected):
    """The account's role does not allow it."""


def _error_for(code: int, body: bytes) -> GridError:
    said = " ".join(body.decode(errors="replace").split())[:1000]
    with contextlib.suppress(ValueError, KeyError, TypeError):
        said = json.loads(body)["message"][:1000]
    message = f"Kubernetes answered {code}: {said}"
    if code == 403 and "exceeded quota" in said:
        return NoRoom(message)
    if code == 403 and " cannot " in said:
        return Forbidden(f"{message}; `gridjobs doctor` lists what the account's role lacks")
    if code in (408, 410, 429) or code >= 500:
        return Unavailable(message, maybe_done=code != 429)
    return {401: AuthError, 404: JobNotFound, 409: Conflict}.get(code, Rejected)(message)


@contextlib.contextmanager
def _as_ours() -> Iterator[None]:
    try:
        yield
    except aiohttp.ClientConnectorCertificateError as error:
        raise InvalidSettings(f"The kubeconfig does not trust the certificate of Kubernetes: {error}") from None
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        raise Unavailable(f"Cannot reach Kubernetes: {error}") from None
    except (aiohttp.ClientError, OSError, json.JSONDecodeError) as error:
        raise Unavailable(f"No reply from Kubernetes: {str(error) or type(error).__name__}", maybe_done=True) from None


class Api:
    """In a path, `{ns}` stands for the connection's namespace. Signing in again runs an exec plugin anew."""

    def __init__(self, settings: KubernetesSettings) -> None:
        self._settings = settings
        self._credentials = Credentials(self._sign_in)
        self._clients: dict[tuple[Any, ...], client.ApiClient] = {}
        self.namespace = settings.namespace

    async def _load(self, loaded: client.Configuration) -> str:
        """Return the namespace of the context or the pod."""
        settings = self._settings
        named = settings.kubeconfig or os.environ.get("KUBECONFIG")
        paths = list(map(os.path.expanduser, (named or "~/.kube/config").split(os.pathsep)))
        if any(map(os.path.isfile, paths)):
            loader = await config.load_kube_config(os.pathsep.join(paths), settings.context or None, loaded)
            return str((loader.current_context or {})["context"].get("namespace", "default"))
        if named or settings.context or "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise InvalidSettings(f"There is no kubeconfig at {', '.join(paths)}; give its path as kubeconfig")
        config.load_incluster_config(client_configuration=loaded)
        return (await asyncio.to_thread(_OWN_NAMESPACE.read_text)).strip()

    async def _sign_in(self) -> tuple[client.ApiClient, client.Configuration]:
        loaded = client.Configuration()
        loaded.connection_pool_maxsize = _CONNECTIONS
        try:
            own_namespace = await self._load(loaded)
            tls = loaded.host, loaded.cert_file, loaded.ssl_ca_cert
            self._clients[tls] = self._clients.get(tls) or client.ApiClient(loaded)
        except GridError:
            raise
        except Exception as error:  # Of the file's parser, of TLS, or of whichever plugin the file names.
            kind = AuthError if str(error).startswith("exec:") else InvalidSettings
            raise kind(
                f"Cannot sign in to Kubernetes by the kubeconfig: {str(error).splitlines()[:1] or error}"
            ) from None
        self.namespace = self.namespace or own_namespace
        self._clients[tls].configuration = loaded
        return self._clients[tls], loaded

    @contextlib.asynccontextmanager
    async def _reply(
        self, method: str, path: str, query: dict[str, Any], body: Any = None, kind: str = "application/json"
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async def send(signed_in: tuple[client.ApiClient, client.Configuration]) -> aiohttp.ClientResponse:
            call: Any = signed_in[0].call_api
            reply: aiohttp.ClientResponse = await call(
                path.replace("{ns}", self.namespace),
                method,
                query_params=[(name, value) for name, value in query.items() if value is not None],
                header_params={"Content-Type": kind, "Accept": "application/json, */*"},
                body=body,
                auth_settings=["BearerToken"],
                _preload_content=False,
                _request_timeout=_TIMEOUT,
            )
            if reply.status >= 300:
                async with reply:
                    raise _error_for(reply.status, await reply.read())
            return reply

        with _as_ours():
            async with await self._credentials.use(send) as reply:
                yield reply

    async def call(
        self, method: str, path: str, body: Any = None, kind: str = "application/json", **query: Any
    ) -> Object:
        async with self._reply(method, path, query, body, kind) as reply:
            data = await reply.read()
            return dict(await asyncio.to_thread(json.loads, data) if len(data) > 2**18 else json.loads(data))

    async def get(self, path: str) -> Object | None:
        with contextlib.suppress(JobNotFound):
            return await self.call("GET", path)
        return None

    async def pages(self, path: str, **query: Any) -> AsyncIterator[list[Object]]:
        while True:
            page = await self.call("GET", path, limit=_PAGE, **query)
            yield page["items"] or []
            if not (more := page["metadata"].get("continue")):
                return
            query["continue"] = more

    async def items(self, path: str, **query: Any) -> list[Object]:
        return [item async for page in self.pages(path, **query) for item in page]

    @contextlib.asynccontextmanager
    async def lines(self, path: str, **query: Any) -> AsyncIterator[AsyncIterator[bytes]]:
        """Give a reply's lines as they come, with their ends. They may be of any length."""

        async def split(reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
            begun: list[bytes] = []
            async for data in reply.content.iter_any():
                *whole, rest = data.split(b"\n")
                for line in whole:
                    yield b"".join([*begun, line, b"\n"])
                    begun = []
                begun.append(rest)
            if any(begun):
                yield b"".join(begun)

        async with self._reply("GET", path, query) as reply:
            yield split(reply)

    async def aclose(self) -> None:
        for opened in self._clients.values():
            await opened.close()


JOBS = "/apis/batch/v1/namespaces/{ns}/jobs"
PODS = "/api/v1/namespaces/{ns}/pods"
EVENTS = "/api/v1/namespaces/{ns}/events"
