"""Tells a URL how each replica ended. Nothing that goes wrong here fails a job."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping

from gridjobs.client import output
from gridjobs.client.inner import ClusterClient
from gridjobs.concurrency import Backoff
from gridjobs.lifecycle.report import Reporter
from gridjobs.lifecycle.verdict import LAST_LINES, Replica, where_output_is
from gridjobs.lifecycle.wording import happened
from gridjobs.model.errors import Unavailable
from gridjobs.transport.http.client import error_for

_BACKOFF = Backoff(0.5)


async def announce(
    url: str, task: str, replica: Replica, clusters: Mapping[str, ClusterClient], reporter: Reporter
) -> None:
    import httpx

    class SecretUrl(httpx.URL):
        """httpx's client logs each URL as text, and a webhook's URL is its secret. It sends from the URL's parts."""

        def __str__(self) -> str:
            return f"{self.scheme}://webhook.invalid"

        __repr__ = __str__

    status, cluster = replica.status, clusters.get(replica.job.cluster)
    element = replica.element if replica.element is not None else next(iter(replica.job.elements or ()), None)
    tail = await output.last_lines(cluster.session, status.handle, element, LAST_LINES) if cluster else []
    report = {
        "task": task or status.name,
        "replica": replica.job.replica,
        "cluster": replica.job.cluster,
        "job": status.handle.id,
        "handle": str(status.handle),
        "state": str(status.state),
        "message": reporter.masked(happened(status)),
        "output": reporter.masked("\n".join(tail)),
        "logs": where_output_is(replica, clusters),
    }

    async def send() -> None:
        if not (response := await client.send(request)).is_success:
            raise type(error_for(response))(f"it answered {response.status_code}")

    try:
        async with await asyncio.to_thread(httpx.AsyncClient, timeout=10) as client:
            request = client.build_request("POST", url, json=report)
            request.url = SecretUrl(request.url)
            await _BACKOFF.retry(
                send,
                when=lambda error: isinstance(error, Unavailable | httpx.TransportError),
                give_up=lambda failures, _: failures == 4,
            )
    except Exception as error:
        reporter.warning(f"The webhook did not get replica {replica.job.replica}: {str(error) or type(error).__name__}")
