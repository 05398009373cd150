"""A named checkpoint on real Slurm."""

import pytest

import gridjobs
from gridjobs import JobFailed, JobSpec

pytestmark = pytest.mark.slow


async def test_a_later_run_goes_on_from_a_job_that_the_warning_has_ended(routes):
    warned = 'echo 42 >saved; : >"$GRID_STOP_FILE"; kill -s USR1 $$'
    line = f'cd "$GRID_CHECKPOINT_DIR"; [ -e saved ] || {{ {warned}; }}; cat saved >"$GRID_RESULT"'
    spec = JobSpec(command=line, time_limit="10m")

    async def scenario(cluster, route):
        with pytest.raises(JobFailed, match="(?s)Run it again.*SIGUSR1"):
            await gridjobs.arun(spec, on=cluster, checkpoint={"name": "count", "max_runs": 1})
        assert (await gridjobs.arun(spec, on=cluster, checkpoint={"name": "count"})).result == 42

    await routes.each(scenario, ["24-ssh-labuser", "24-rest-labuser"])
