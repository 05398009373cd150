"""For each of our backends' conformance tests: a job says whose it is."""

import pytest

from gridjobs import Unsupported
from gridjobs.client.surveys import jobs_with_origins
from gridjobs.client.targets import client_of
from gridjobs.concurrency import block_on
from gridjobs.lifecycle.record import Turn
from gridjobs.lifecycle.run import Run

ORIGIN = {"airflow": "airflow.example.org", "dag": "align", "run": "manual__2026-01-02T03:04+00:00 'é", "index": "-1"}


class SaysItsOrigin:
    def test_a_job_is_listed_with_its_origin_and_can_be_cancelled_by_that_listing(self, target, cluster):
        client = client_of(cluster)

        async def listed():
            return {job.handle.id: (job, origin) for job, origin in await jobs_with_origins(client.session)}

        if client.settings.backend_name in ("scnet", "deepsquare"):
            with pytest.raises(Unsupported, match="does not show a job's script"):
                block_on(listed())
            return
        runs = [Run(target.job("sleep 300"), {"it": client}, turn=Turn(origin=o), detach=True) for o in (ORIGIN, None)]
        ours, other = (block_on(run.advance()).outcome.handle for run in runs)
        try:
            found = block_on(listed())
            assert (found[ours.id][1], other.id in found) == (ORIGIN, False)
            cluster.cancel(found[ours.id][0].handle)
            assert cluster.wait(ours, target.timeout).state == "cancelled"
        finally:
            cluster.cancel(ours), cluster.cancel(other)
