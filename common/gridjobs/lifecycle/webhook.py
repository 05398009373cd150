"""Tells a URL how each replica ended. Nothing that goes wrong here fails a job."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping

import tenacity

from gridjobs.client import output
from gridjobs.client.cluster import Cluster
from gridjobs.lifecycle.report import Reporter
from gridjobs.lifecycle.verdict import LAST_LINES, Replica
from gridjobs.lifecycle.wording import happened
from gridjobs.model.errors import Unavailable
from gridjobs.transport.http.client import error_for


async def announce(url: str, task: str, replica: Replica, clusters: Mapping[str, Cluster], reporter: Reporter) -> None:
    import httpx

    class SecretUrl(httpx.URL):
        """httpx's client logs each URL as text, and a webhook's URL is its secret. It sends from the URL's parts."""

        def __str__(self) -> str:
            return f"{self.scheme}://webhook.invalid"

        __repr__ = __str__

    status, cluster = replica.status, clusters.get(replica.job.cluster)
    element = replica.element if replica.element is not None else next(iter(replica.job.elements or ()), None)
    tail = await output.last_lines(cluster._session, status.handle, element, LAST_LINES) if cluster else []
    report = {
        "task": task or status.name,
        "replica": replica.job.replica,
        "cluster": replica.job.cluster,
        "job": status.handle.id,
        "handle": str(status.handle),
        "state": str(status.state),
        "message": reporter.masked(happened(status)),
        "output": reporter.masked("\n".join(tail)),
    }
    retries = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type((Unavailable, httpx.TransportError)),
        stop=tenacity.stop_after_attempt(4),
        wait=tenacity.wait_exponential(0.5),
        reraise=True,
    )
    try:
        async with await asyncio.to_thread(httpx.AsyncClient, timeout=10) as client:
            request = client.build_request("POST", url, json=report)
            request.url = SecretUrl(request.url)
            async for attempt in retries:
                with attempt:
                    response = await client.send(request)
                    if not response.is_success:
                        raise type(error_for(response))(f"it answered {response.status_code}")
    except Exception as error:
        reporter.warning(f"The webhook did not get replica {replica.job.replica}: {str(error) or type(error).__name__}")
