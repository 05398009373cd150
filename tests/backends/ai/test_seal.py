"""The seal on the hosted platforms. A wait that should not happen runs into the time-out, as `lost_after` is longer."""

import json

import pytest

from gridjobs import JobHandle, JobState, Unsupported
from tests.backends.ai.faults import UNSEALED, started_without_seal
from tests.support.ai_standins import ModelArts, Octopus, OpenI, SCNet
from tests.support.common import GOLDEN
from tests.support.standin import Reply

pytestmark = pytest.mark.timeout(120)
SEALING = pytest.mark.parametrize("site", [ModelArts, Octopus, SCNet], indirect=True)
IN_PODS = pytest.mark.parametrize("site", [ModelArts, Octopus], indirect=True)


@pytest.fixture
def cluster(connect):
    with connect(lost_after=600) as cluster:
        yield cluster


@SEALING
def test_a_log_that_lags_still_brings_the_result_and_the_output(site, cluster, job):
    site.log_lag = 1
    status = cluster.wait(cluster.submit(job('echo 42 >"$GRID_RESULT"')))
    assert (status.result, status.reason) == (42, "")
    assert list(cluster.logs(cluster.submit(job("echo last")), follow=True)) == ["last"]


@IN_PODS
def test_a_log_that_lags_still_tells_of_the_time_limit(site, cluster, job):
    site.log_lag = 1
    status = cluster.wait(cluster.submit(job("sleep 300", time_limit="1s")))
    assert (status.cause, status.exit_code) == ("time_limit", None)


@SEALING
def test_a_log_that_lags_still_tells_of_the_code(site, cluster, job):
    site.log_lag = 1
    assert cluster.wait(cluster.submit(job("exit 3"))).exit_code == 3


@SEALING
def test_a_log_that_never_comes_is_warned_of(site, connect, job):
    site.log_lag = 600
    with connect(lost_after=0.3) as cluster:
        assert "closing line did not arrive" in cluster.wait(cluster.submit(job())).warning


@IN_PODS
def test_a_failure_on_another_node_is_read_there(cluster, job):
    status = cluster.wait(cluster.submit(job('[ "$GRID_NODE_RANK" != 1 ] || exit 3', nodes=3)))
    assert (status.cause, status.exit_code) == ("exit_code", 3)


@SEALING
def test_a_cancelled_job_is_not_waited_for(cluster, job):
    handle = cluster.submit(job("sleep 300"))
    cluster.cancel(handle)
    assert (cluster.wait(handle).state, list(cluster.logs(handle))) == (JobState.CANCELLED, [])


@pytest.mark.parametrize("site", [ModelArts], indirect=True)
def test_a_killed_container_is_not_waited_for(site, cluster, job):
    handle = cluster.submit(job("sleep 300"))
    site.jobs[handle.id].processes[0].kill()
    status = cluster.wait(handle)
    assert (status.cause, status.exit_code) == ("signal", 137)


@SEALING
@pytest.mark.parametrize(("line", "code"), list(zip(UNSEALED, (0, 3), strict=True)))
def test_a_job_without_a_seal_is_followed_to_its_end(site, cluster, job, line, code):
    site.paused = True
    kept = started_without_seal(cluster, job(line), line)
    found = cluster.submit(job(line), key=line)
    site.resume()
    for handle in (kept, found):
        status = cluster.wait(handle)
        assert (status.exit_code, status.warning, next(iter(cluster.logs(handle)))) == (code, "", "old")


@SEALING
def test_a_job_that_is_found_by_its_key_is_waited_for(site, cluster, job):
    site.log_lag = 1
    spec = job('echo 42 >"$GRID_RESULT"')
    first = cluster.submit(spec, key="k")
    status = cluster.wait(cluster.submit(spec, key="k"))
    assert (status.result, status.handle) == (42, first)


def test_a_handle_of_the_first_release_opens(site, cluster, job):
    handle = json.loads((GOLDEN / "ai_clusters.json").read_text())[site.scheme]["handle"]
    cluster.submit(job("echo out"), key="golden")
    status = cluster.wait(handle)
    assert (status.state, status.reason, status.handle) == (JobState.SUCCEEDED, "", JobHandle.parse(handle))
    assert list(cluster.logs(handle)) == ["out"]


@pytest.mark.parametrize("site", [Octopus, SCNet], indirect=True)
def test_a_log_that_cannot_be_read_costs_only_the_code(site, connect, job):
    site.trouble = lambda request, route: route in ("log", "content") and Reply("busy", 503)
    with connect(retry_for=0, lost_after=0.3) as cluster:
        status = cluster.wait(cluster.submit(job("exit 3")))
    assert (status.state, status.exit_code, "could not be read" in status.reason) == (JobState.FAILED, None, True)


@pytest.mark.parametrize("site", [ModelArts], indirect=True)
def test_no_piece_of_a_closing_line_shows_where_the_preview_begins(site, cluster, job):
    handle = cluster.submit(job('echo 42 >"$GRID_RESULT"'))
    cluster.wait(handle)
    for size in range(1, len(site.log_of(site.jobs[handle.id])), 7):
        site.preview_bytes = size
        assert [line for line in cluster.logs(handle) if "no longer shows" not in line] == []


@pytest.mark.parametrize("site", [SCNet], indirect=True)
def test_no_piece_of_a_result_shows_that_was_read_while_it_was_written(cluster, job, tmp_path):
    line = f"echo one; printf '[gridjobs result 2 a..0] 12'; until [ -e {tmp_path}/go ]; do sleep 0.05; done; echo 34"
    handle = cluster.submit(job(line))
    assert [(tmp_path / "go").touch() or line for line in cluster.logs(handle, follow=True)] == ["one"]


@pytest.mark.parametrize("site", [OpenI], indirect=True)
def test_scratch_is_refused_where_no_script_runs(connect, job):
    with connect(scratch="/tmp") as cluster, pytest.raises(Unsupported, match=r"scratch: .* own container"):
        cluster.submit(job())
