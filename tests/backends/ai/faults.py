"""Keyed jobs through a network that loses requests and replies, and those of an earlier release."""

import asyncio
import json
import uuid
from unittest.mock import patch

import gridjobs
from gridjobs import JobHandle, JobState
from tests.support.common import GOLDEN

UNSEALED = json.loads((GOLDEN / "ai_clusters-v2.json").read_text())["unsealed scripts"]


def started_without_seal(cluster, spec, line):
    """Send the first release's script for `line`, which is also the key, and return that release's handle."""
    with (
        patch("gridjobs.families.web.shell.job_script", return_value=UNSEALED[line]),
        patch("gridjobs.backends.ray.request.job_script", return_value=UNSEALED[line]),
    ):
        return without_seal(cluster.submit(spec, key=line))


def without_seal(handle):
    return JobHandle(handle.backend, tuple(ref.with_seal(False) for ref in handle.refs))


async def run_through(proxy, scheme, settings, job, count):
    """Run jobs of which every third fails, check each verdict, and return the name that they share."""
    name = f"f{uuid.uuid4().hex[:8]}"

    async def run(number):
        spec = job(f"exit {3 if number % 3 == 0 else 0}", name=name)
        handle = await cluster.submit(spec, key=f"{name}-{number}")
        assert (await cluster.submit(spec, key=f"{name}-{number}")).id == handle.id
        return (await cluster.wait(handle, 400)).state

    proxy.fail("drop_reply", 2, when=lambda request: name.encode() in request.body)
    async with gridjobs.connect(f"{scheme}+{proxy.url}", **settings, retry_for=400) as cluster:
        states = await asyncio.gather(*map(run, range(count)))
    assert states == [JobState.FAILED if number % 3 == 0 else JobState.SUCCEEDED for number in range(count)]
    assert len(set(proxy.made)) > 2
    return name
