"""The Ray backend on a real head."""

import asyncio
import json
import os

import pytest

import gridjobs
from gridjobs import JobSpec, JobState, Rejected
from gridjobs.testing.conformance import BackendConformance, Target
from tests.backends.ai.faults import UNSEALED, run_through, started_without_seal
from tests.support.common import eventually
from tests.support.docs import run_examples
from tests.support.origins import SaysItsOrigin
from tests.support.projects import write
from tests.support.proxy import FaultProxy

pytestmark = pytest.mark.slow
WAIT = 300


@pytest.fixture
def site(ray):
    return ray


class TestConformance(SaysItsOrigin, BackendConformance):
    @pytest.fixture
    def target(self, ray):
        return Target(url=ray.url, settings=ray.settings, bad_credentials={"token": "another-token"}, timeout=WAIT)


async def test_code_travels_as_the_runtime_environment_and_each_job_has_its_own_copy(ray, tmp_path):
    project = write(tmp_path, {"lab.py": "N = 7", "noise": os.urandom(200_000).hex()})
    spec = JobSpec(command="rm noise && python -c 'import lab; print(lab.N)' >$GRID_RESULT", code=project, array=2)
    assert (await gridjobs.arun(spec, on=gridjobs.connect(ray.url, **ray.settings))).result == [7, 7]


async def test_each_kind_of_end_is_explained(ray):
    async with gridjobs.connect(ray.url, **ray.settings) as cluster:

        async def end(command, **fields):
            return await cluster.wait(await cluster.submit(JobSpec(command=command, **fields)), WAIT)

        late, killed, broken, binary = await asyncio.gather(
            end("sleep 300", time_limit="1s"),
            end("sleep 2; kill -9 $$"),
            end("true", options={"ray": {"runtime_env": {"pip": 7}}}),
            end(r"""printf 'a\377b\n'; echo 7 >"$GRID_RESULT" """, labels={"kind": "binary"}, env={"HIDE": "me"}),
        )
        assert (late.state, late.cause) == (JobState.FAILED, "time_limit")
        assert (killed.cause, killed.reason) == ("signal", "ended by SIGKILL")
        assert (broken.cause, "pip" in broken.reason, "Traceback" in broken.reason) == ("never_started", True, False)
        # Ray's own route for logs fails on such output.
        assert binary.result == 7
        assert [line async for line in cluster.logs(binary.handle)] == ["a\ufffdb"]
        assert "HIDE" not in json.dumps(binary.to_dict())
        assert [status.handle.id for status in await cluster.jobs(labels={"kind": "binary"})] == [binary.handle.id]


def test_a_job_that_is_found_by_its_key_is_known_to_have_the_seal_or_not(cluster):
    kept = [started_without_seal(cluster, JobSpec(command=line), line) for line in UNSEALED]
    assert [cluster.submit(JobSpec(command=line), key=line) for line in UNSEALED] == kept
    assert [(s.exit_code, s.reason) for s in (cluster.wait(handle, WAIT) for handle in kept)] == [(0, ""), (3, "")]
    first, second = (cluster.submit(JobSpec(command="true"), key="sealed") for _ in range(2))
    assert (second, second.refs[0].sealed) == (first, True)


def test_cards_are_counted_and_a_cancelled_waiting_job_never_runs(ray, cluster, tmp_path):
    holder = cluster.submit(JobSpec(command='echo "$CUDA_VISIBLE_DEVICES"; sleep 300', gpus=2, gpu_type="nvidia-a100"))
    try:
        assert next(iter(cluster.logs(holder, follow=True))) in ("0,1", "1,0")
        eventually(lambda: cluster.capacity().pools[0].free_gpus == 0)
        (pool,) = cluster.capacity().pools
        assert (pool.gpu_type, pool.gpus, pool.cpus, pool.price_per_gpu_hour) == ("A100", 2, 4, None)
        waiting = cluster.submit(JobSpec(command=["touch", tmp_path / "ran"], gpus=1))
        assert "waiting for resources" in cluster.status(waiting).reason
        cluster.cancel(waiting)
        cluster.cancel(waiting)
        assert cluster.wait(waiting, WAIT).state is JobState.CANCELLED
        assert not [status for status in cluster.jobs(limit=None) if "remove" in status.handle.id]
    finally:
        cluster.cancel(holder)
    assert cluster.wait(holder, WAIT).state is JobState.CANCELLED
    eventually(lambda: cluster.capacity().pools[0].free_gpus == 2)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"gpus": 3}, "has 2 gpus on a node"),
        ({"gpus": 1, "gpu_type": "A10"}, "has A100 cards, not A10"),
        ({"options": {"ray": {"label_selector": {"a b": "c"}}}}, "Invalid label key"),
    ],
)
def test_an_impossible_job_fails_at_once(ray, cluster, fields, words):
    before = len(ray.jobs())
    with pytest.raises(Rejected, match=words):
        cluster.submit(JobSpec(command="true", **fields))
    assert len(ray.jobs()) == before


def test_a_token_file_may_have_a_bom_and_crlf(ray, connect, tmp_path):
    (tmp_path / "token").write_text(f"\ufeff{ray.token}\r\n")
    with connect(token=None, token_file=str(tmp_path / "token")) as cluster:
        assert cluster.capacity().pools


async def test_diagnosis_says_that_a_token_is_needed(ray):
    async with gridjobs.connect(ray.url) as cluster:
        checks = [check async for check in cluster._client.session.backend.diagnose()]
    assert (checks[-1].ok, checks[-1].mend) == (False, "set token or token_file")


async def test_two_processes_that_race_with_a_key_get_one_job(ray, brief_pauses):
    spec = JobSpec(command="true", name="raced")
    # Settings that differ give connections that know nothing of each other.
    rivals = [gridjobs.connect(ray.url, **ray.settings, weight=weight) for weight in (1, 2, 3)]
    handles = await asyncio.gather(*(rival.submit(spec, key="raced") for rival in rivals))
    assert len(set(handles)) == 1
    assert (await rivals[0].wait(handles[0], WAIT)).state is JobState.SUCCEEDED
    await asyncio.gather(*(rival.close() for rival in rivals))


async def test_a_faulty_network_gives_no_duplicate_and_no_wrong_verdict(ray, brief_pauses, tmp_path):
    def job(line, **fields):
        return JobSpec(command=f"echo ran >>{tmp_path}/runs; {line}", **fields)

    with FaultProxy(ray.http_url, rate=0.2, seed=8, delay=0.02) as proxy:
        name = await run_through(proxy, "ray", ray.settings, job, 8)
    assert len([record for record in ray.jobs() if record["metadata"].get("job_name") == name]) == 8
    assert (tmp_path / "runs").read_text() == "ran\n" * 8


def test_the_example_in_the_manual(ray, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", ray.token)
    replace = {"ray+http://head.example.org:8265": f"{ray.url}?poll_interval=0.2", "python train.py": "true"}
    assert run_examples("docs/clusters/ray.md", replace)["outcome"].state is JobState.SUCCEEDED
