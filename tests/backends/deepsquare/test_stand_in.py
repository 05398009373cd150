"""The stand-in itself, where a fault of its own would look like the backend's."""

import pytest

from tests.backends.deepsquare.helpers import job, until
from tests.support.waiting import finish

pytestmark = pytest.mark.slow


async def test_the_provider_waits_for_a_job_that_is_counted_before_it_can_be_read(network, deepsquare, monkeypatch):
    read, early = network.chain.repository.read, [1, 1]

    def ahead(name, *values):
        return read(name, *values) + early.pop() if name == "jobIdCounter" and early else read(name, *values)

    monkeypatch.setattr(network.chain.repository, "read", ahead)
    await until(lambda: not early or not network.provider._thread.is_alive())
    assert not early
    assert (await finish(deepsquare, job())).state == "succeeded"
