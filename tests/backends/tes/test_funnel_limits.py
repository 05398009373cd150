"""Where Funnel's source sets limits that the specification does not."""

import subprocess
from dataclasses import replace

import pytest

from gridjobs import JobSpec
from gridjobs.backend import Submission
from gridjobs.launch.script import job_script
from tests.backends.tes.helpers import job
from tests.support.common import need_root
from tests.support.tes_standin import FUNNEL


@pytest.mark.slow
async def test_a_keyed_array_is_submitted_and_awaited_where_a_full_page_is_too_large(server, cluster):
    server.quirks = replace(FUNNEL, reply_bytes=2500)
    first = await cluster.submit(job("true", array=5), "first")
    second = await cluster.submit(job("true", array=5), "second")
    assert [(await cluster.wait(handle, 120)).state for handle in (first, second)] == ["succeeded"] * 2
    assert (await cluster.submit(job("true", array=5), "first")).ids == first.ids
    assert len(server.tasks) == len(await cluster.jobs()) == 10


def test_a_job_runs_as_a_user_to_whom_its_folders_are_closed():
    need_root("running as another user")
    spec = JobSpec(command='echo 42 >"$GRID_RESULT"')
    script = job_script(Submission(spec=spec, token="g1aaaaaaaaaaaaaa", fingerprint="aaaaaa"))
    closed = {"cwd": "/usr", "env": {"PATH": "/usr/bin:/bin", "TMPDIR": "/usr"}, "user": 65534}
    done = subprocess.run(["sh", "-c", script], capture_output=True, text=True, **closed)
    assert (done.returncode, "] 42" in done.stdout) == (0, True)
