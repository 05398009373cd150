"""Signing in to SCNet, and finding the region's batch-job service."""

from __future__ import annotations

import hashlib
import hmac
import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gridjobs.backends.scnet.settings import SCNetSettings
from gridjobs.families.web.replies import Row, asking, dig, envelope, refusal, signed_in
from gridjobs.model.errors import AuthError, GridError, InvalidSettings, Rejected, Unavailable
from gridjobs.transport.http.client import HttpClient
from gridjobs.transport.http.credentials import Once

if TYPE_CHECKING:
    import httpx

# The token has run out or lacks a permission; a fault of the platform's own.
_ERRORS: dict[str, type[GridError]] = {"10008": AuthError, "10001": Unavailable}
# Slurm's words for a controller that is slow or away. It may have done what it was asked.
_OUTAGE = re.compile("timed out|unable to contact", re.IGNORECASE)


@dataclass(frozen=True)
class Site:
    """A region's service. `user` is the name on the cluster, which need not be the account's."""

    url: str
    scheduler: str
    user: str
    home: str


def signature(access_key: str, secret_key: str, user: str, timestamp: str) -> str:
    fields = {"accessKey": access_key, "timestamp": timestamp, "user": user}
    text = json.dumps(fields, separators=(",", ":"), ensure_ascii=False)
    return hmac.new(secret_key.encode(), text.encode(), hashlib.sha256).hexdigest()


def _read(response: httpx.Response) -> Any:
    body = envelope(response, "code")
    if (code := str(body["code"])) != "0":
        kind = Unavailable if _OUTAGE.search(str(body.get("msg"))) else _ERRORS.get(code, Rejected)
        raise refusal(kind, response, code, body.get("msg"))
    return body.get("data")


def _pick(rows: Sequence[Row], id_key: str, name_key: str, setting: str, wanted: str | None) -> Row:
    chosen = [row for row in rows if wanted in (None, str(row.get(id_key)), row.get(name_key))]
    if len(chosen) != 1:
        known = ", ".join(f"{row.get(id_key)} ({row.get(name_key)})" for row in rows)
        raise InvalidSettings(f"Set {setting} to one of {known}" if rows else f"This account has no usable {setting}")
    return chosen[0]


class SCNetClient:
    def __init__(self, settings: SCNetSettings) -> None:
        self._settings = settings
        self._http = HttpClient(settings, sign_in=self._sign_in)
        self._site = Once(self._find_site)

    async def _sign_in(self) -> Mapping[str, str]:
        settings, now = self._settings, str(int(time.time()))
        signed = signature(settings.access_key, settings.secret_key.get_secret_value().strip(), settings.user, now)
        headers = {"user": settings.user, "accessKey": settings.access_key, "timestamp": now, "signature": signed}
        regions = signed_in(await self._http.send("POST", "/api/user/v3/tokens", headers=headers), "code", _read) or []
        # Region 0 is the platform itself, and one without a token is closed to this account.
        usable = [region for region in regions if region.get("token") and str(region.get("clusterId")) != "0"]
        return {"token": _pick(usable, "clusterId", "clusterName", "region", settings.region)["token"]}

    async def site(self) -> Site:
        with asking(self._settings.url):
            return await self._site.get()

    async def _find_site(self) -> Site:
        settings = self._settings
        portal = "https://www.scnet.cn" if settings.base_url == "https://api.scnet.cn" else settings.base_url
        center = await self._http.call("GET", f"{portal}/ac/openapi/v2/center", read=_read)
        urls = [row["url"] for row in dig(center, "hpcUrls") or [] if str(row.get("enable")).lower() == "true"]
        # The token must not travel less safely than the URL says.
        urls = [url for url in urls if url and (url.startswith("https://") or portal.startswith("http://"))]
        user, home = (dig(center, "clusterUserInfo", name) for name in ("userName", "homePath"))
        if not (urls and user and home):
            raise InvalidSettings("This SCNet region offers the account no batch jobs, or none over HTTPS")
        url = urls[0].rstrip("/").removesuffix("/hpc") + "/hpc/openapi/v2"
        schedulers = await self._http.call("GET", f"{url}/cluster", read=_read) or []
        scheduler = _pick(schedulers, "id", "text", "scheduler", settings.scheduler)
        return Site(url, str(scheduler["id"]), user, home.rstrip("/"))

    async def call(self, method: str, path: str, **request: Any) -> Any:
        return await self._http.call(method, (await self.site()).url + path, read=_read, **request)

    async def aclose(self) -> None:
        await self._http.aclose()
