"""The sbatch service, which keeps a job's document for its provider to fetch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from urllib.parse import urljoin, urlsplit

import httpx

from gridjobs.model.errors import GridError, InvalidSettings, InvalidSpec, JobNotFound, Rejected, Unavailable
from gridjobs.transport.http.client import HttpClient, read_bytes, read_json

# The service forgets a document after this many seconds.
KEPT_FOR = 3600
_MUTATION = "mutation Submit($job: Job!) { submit(job: $job) }"


class Sbatch:
    def __init__(self, url: str, http: HttpClient) -> None:
        self._url = url if urlsplit(url).path.strip("/") else urljoin(url, "/graphql")
        self._http = http

    async def store(self, document: Mapping[str, Any]) -> str:
        """Return the name under which the document is kept. This costs nothing, so it may be repeated."""
        try:
            reply = await self._http.send("POST", self._url, json={"query": _MUTATION, "variables": {"job": document}})
            return _location(reply)
        except JobNotFound as error:
            raise InvalidSettings(f"sbatch_url is not the service's GraphQL endpoint: {error}") from None
        except GridError as error:
            error.maybe_done = False
            raise

    async def check(self) -> None:
        await self._http.call("GET", urljoin(self._url, "health"), read=read_bytes)


def _location(reply: httpx.Response) -> str:
    # A document that breaks the schema gets 422, and one that fails the service's own checks gets 200.
    is_graphql = reply.status_code in (400, 422) and reply.content.startswith(b'{"errors"')
    body = reply.json() if is_graphql else read_json(reply)
    match body:
        case {"errors": [_, *_] as errors}:
            words = "; ".join(map(_words, errors))[:2000]
            if any(isinstance(e, dict) and (e.get("extensions") or {}).get("type") == "internal" for e in errors):
                raise Rejected(f"The sbatch service could not take the job: {words}")
            raise InvalidSpec(f"The sbatch service refused the job: {words}")
        case {"data": {"submit": str(location)}} if location:
            return location
    raise Unavailable("The sbatch service did not say where it has stored the job")


def _words(error: Any) -> str:
    if not isinstance(error, dict):
        return str(error)
    return ": ".join(filter(None, (".".join(map(str, error.get("path") or ())), str(error.get("message")))))
