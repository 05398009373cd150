"""The calls of the TES API, and Funnel's list of nodes."""

from __future__ import annotations

import base64
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

from gridjobs.backends.tes.settings import TesSettings
from gridjobs.concurrency import Batcher
from gridjobs.model.errors import GridError, InvalidSettings, JobNotFound, Rejected, Unavailable
from gridjobs.transport.http.client import HttpClient, read_json, segment
from gridjobs.transport.http.credentials import Once

Task = dict[str, Any]
MAX_PAGE_SIZE = 2047
_PREFIXES = ("/ga4gh/tes/v1", "/v1", "")


class Api:
    def __init__(self, settings: TesSettings) -> None:
        self._settings = settings
        self._http = HttpClient(settings, sign_in=self._sign_in)
        self._prefix = Once(self._find_prefix)
        self._has_nodes = True
        self._page_size = MAX_PAGE_SIZE
        self._reach: Batcher[None, list[Task]] = Batcher(lambda _: anext(self.pages({}, 1)))

    async def _sign_in(self) -> Mapping[str, str]:
        settings = self._settings
        if settings.password:
            pair = f"{settings.login}:{settings.password.get_secret_value()}"
            return {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}
        return {"Authorization": f"Bearer {settings.token.get_secret_value().strip()}"} if settings.token else {}

    async def prefix(self) -> str:
        """Return the path under which the server speaks TES. Only GETs look for it: a POST may start a task."""
        return await self._prefix.get()

    async def _find_prefix(self) -> str:
        def is_tes(response: Any) -> bool:
            # Funnel's dashboard and other web pages answer 200 to any path.
            if response.status_code in (404, 405) or (response.is_success and response.text.lstrip()[:1] != "{"):
                return False
            reply = read_json(response)
            return not reply or "tasks" in reply

        for prefix in _PREFIXES[::-1] if self._settings.base_url.endswith("/v1") else _PREFIXES:
            if await self._http.call("GET", f"{prefix}/tasks", params={"view": "BASIC", "page_size": 1}, read=is_tes):
                return prefix
        raise InvalidSettings(f"{self._settings.base_url} has no TES API at /ga4gh/tes/v1, at /v1 or at its root")

    async def _call(self, method: str, path: str, **request: Any) -> dict[str, Any]:
        reply = await self._http.call(method, f"{await self.prefix()}{path}", **request)
        if not isinstance(reply, dict):
            raise Unavailable(f"The reply to {method} {path} is not a JSON object", maybe_done=True)
        return reply

    async def _about_task(self, method: str, path: str, **request: Any) -> dict[str, Any]:
        """A proxy without its server answers 404 too, so that counts only once the server has been reached."""
        with contextlib.suppress(JobNotFound):
            return await self._call(method, path, **request)
        await self._reach.ask([])
        return await self._call(method, path, **request)

    async def create(self, task: Task) -> str:
        try:
            reply = await self._call("POST", "/tasks", json=task)
        except JobNotFound as error:
            raise Rejected(str(error)) from None
        if not reply.get("id"):
            raise Unavailable("The server took the task and gave no id for it", maybe_done=True)
        return str(reply["id"])

    async def get(self, task_id: str, view: str) -> Task | None:
        try:
            task = await self._about_task("GET", f"/tasks/{segment(task_id)}", params={"view": view})
        except JobNotFound:
            return None
        return {"id": task_id, **task}

    async def cancel(self, task_id: str) -> None:
        await self._about_task("POST", f"/tasks/{segment(task_id)}:cancel")

    async def pages(self, tags: Mapping[str, str], size: int = 256) -> AsyncIterator[list[Task]]:
        """Yield pages of tasks in the BASIC view. A server may ignore the tags, so check them again."""
        query: dict[str, Any] = {"view": "BASIC", "page_size": min(size, self._page_size)}
        if tags:
            query |= {"tag_key": list(tags), "tag_value": list(tags.values())}
        while True:
            try:
                page = await self._call("GET", "/tasks", params=query)
            except JobNotFound as error:
                # The list was there when we looked for the prefix, so this is a proxy without its server.
                raise Unavailable(str(error)) from None
            except Unavailable as error:
                # Funnel cannot give a reply of more than 4 MiB.
                if "larger than max" not in str(error) or query["page_size"] == 1:
                    raise
                query["page_size"] = self._page_size = query["page_size"] // 2
                continue
            yield page.get("tasks") or []
            token = page.get("next_page_token")
            if not token or token == query.get("page_token"):
                return
            query["page_token"] = token

    async def nodes(self) -> list[dict[str, Any]] | None:
        """Return the nodes of Funnel's own scheduler, or None where there is no such thing."""
        root = f"{self._settings.base_url}{await self.prefix()}".removesuffix("/v1").removesuffix("/ga4gh/tes")

        def read(response: Any) -> Any:
            # Not being allowed to see nodes is no refused sign-in.
            absent = response.status_code in (401, 403, 404, 405, 501) or response.text.lstrip()[:1] == "<"
            return None if absent and response.status_code not in (502, 503, 504) else read_json(response)

        reply = await self._http.call("GET", f"{root}/v1/nodes", read=read) if self._has_nodes else None
        self._has_nodes = isinstance(reply, dict)
        return (reply.get("nodes") or []) if isinstance(reply, dict) else None

    async def nodes_if_any(self) -> list[dict[str, Any]] | None:
        """Like `nodes`, for callers who can do without."""
        try:
            return await self.nodes()
        except GridError:
            return None

    async def aclose(self) -> None:
        await self._http.aclose()
