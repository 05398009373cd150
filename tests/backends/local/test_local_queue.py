"""Who starts when."""

import asyncio
import shutil
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

import gridjobs
from gridjobs import JobSpec, Rejected, Unsupported
from gridjobs.backends.local.records import Definition, Share
from gridjobs.backends.local.scheduling import decide
from tests.backends.local.helpers import background, finish, gated, lines_in, queued_for, until
from tests.support.common import eventually

LIMIT = Share(4, 8, 2)


def wanting(cpus, memory=0, gpus=0, max_parallel=None):
    return Definition(Share(cpus, memory, gpus), LIMIT, ["0", "1"], max_parallel, None, 0, "/", 0, {}, {}, False)


needs = st.builds(wanting, st.integers(1, 4), st.integers(0, 8), st.integers(0, 2), st.none() | st.integers(1, 2))


@given(st.lists(st.tuples(needs, st.integers(1, 3)), min_size=1, max_size=6), needs, st.randoms())
def test_nothing_is_overbooked_and_no_stream_of_jobs_starves_an_older_one(first, later, random):
    definitions = {job: definition for job, (definition, _) in enumerate(first, 1)}
    queued = {job: count for job, (_, count) in enumerate(first, 1)}
    running = []
    for _ in range(150):
        newcomer = len(definitions) + 1
        definitions[newcomer], queued[newcomer] = later, 1
        decision = decide(definitions, queued, running)
        for holder in decision.starts:
            queued[holder.job] -= 1
            assert len(holder.devices) == definitions[holder.job].need.gpus
        queued = {job: count for job, count in queued.items() if count}
        assert decision.reasons.keys() == queued.keys()
        running += decision.starts
        for kind, limit in enumerate(LIMIT):
            assert sum(definitions[holder.job].need[kind] for holder in running) <= limit
        cards = [card for holder in running for card in holder.devices]
        assert len(cards) == len(set(cards))
        for job in {holder.job for holder in running}:
            assert sum(holder.job == job for holder in running) <= (definitions[job].max_parallel or 4)
        if min(queued, default=newcomer + 1) > len(first):
            return
        running.pop(random.randrange(min(len(running), 2)))
    pytest.fail(f"starved: {sorted(queued)[:3]}")


def test_small_jobs_pass_a_large_one_until_only_they_are_in_its_way(local):
    old = local.submit(gated("old"))
    large = local.submit(gated("large", cpus=4))
    passer = local.submit(gated("passer"))
    local.wait(passer, 60, until="running")
    queued_for(local, large, "free CPUs")
    Path("old").touch()
    local.wait(old, 60)
    late = local.submit(JobSpec(command="true"))
    queued_for(local, late, f"room is kept for job {large.id}")
    Path("passer").touch()
    local.wait(large, 60, until="running")
    assert local.status(late).state == "queued"
    Path("large").touch()
    assert local.wait(late, 60).state == "succeeded"


def test_memory_and_cards_are_shared_out(connect):
    local = connect(memory="1G", gpus=3, gpu_type="NVIDIA A100")
    show = 'echo "$CUDA_VISIBLE_DEVICES" >>cards; '
    local.submit(JobSpec(command=show + until("go"), gpus=2, gpu_type="a100", memory="800M"))
    assert lines_in("cards") == ["0,1"]
    local.submit(JobSpec(command=show + until("go"), gpus=1))
    assert lines_in("cards", 2)[1] == "2"
    assert finish(local, '[ "${CUDA_VISIBLE_DEVICES-unset}" = "" ]').state == "succeeded"
    (pool,) = local.capacity().pools
    assert (pool.free_cpus, pool.free_memory, pool.free_gpus) == (2, 224 * 2**20, 0)
    waiting = [local.submit(JobSpec(command="true", **need)) for need in ({"gpus": 1}, {"memory": "300M"})]
    queued_for(local, waiting[0], "free GPUs")
    queued_for(local, waiting[1], "free memory")
    Path("go").touch()
    assert [local.wait(handle, 60).state for handle in waiting] == ["succeeded"] * 2


def test_cards_are_detected_and_the_submitters_own_choice_holds(connect, tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\nfor n in 0 1 2; do echo $n, NVIDIA A10; done\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    (pool,) = connect().capacity().pools
    assert (pool.gpus, pool.gpu_type) == (3, "NVIDIA A10")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    narrowed = connect(cpus=2)
    assert finish(narrowed, '[ "$CUDA_VISIBLE_DEVICES" = 2 ]', gpus=1).state == "succeeded"
    with pytest.raises(Rejected, match="A10 cards, not A100"):
        narrowed.submit(JobSpec(command="true", gpus=1, gpu_type="A100"))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"cpus": 5}, "has 4 cpus"),
        ({"tasks": 5}, "has 4 cpus"),
        ({"memory": "600M", "tasks": 2}, "has 1G memory"),
        ({"gpus": 1}, "no GPUs"),
    ],
)
def test_what_can_never_fit_is_refused(connect, fields, words):
    local = connect(memory="1G", gpus=0)
    with pytest.raises(Rejected, match=f"{words}.*lenient"):
        local.submit(JobSpec(command="true", **fields))
    assert not local.history()


def test_lenient_runs_a_clusters_spec_and_says_what_it_passes_over(connect, caplog):
    fields = {"cpus": 64, "memory": "2T", "gpus": 8, "gpu_type": "h100", "image": "x:1", "partition": "p", "nodes": 2}
    spec = JobSpec(command="echo rank $GRID_RANK", setup="module load cuda", **fields)
    with pytest.raises(Unsupported, match="lenient"):
        connect().submit(spec)
    local = connect(lenient=True, gpus=0)
    status = local.wait(local.submit(spec), 60)
    assert status.state == "succeeded"
    assert {"rank 0", "rank 1"} <= set(local.logs(status.handle))
    assert [name for name in fields if f"{name}=" not in caplog.text] == []


def test_an_array_keeps_to_max_parallel(local):
    handle = local.submit(
        JobSpec(command=f"echo $N >>seen; {until('go')}", array=[{"N": n} for n in "abcd"], max_parallel=2)
    )
    assert sorted(lines_in("seen", 2)) == ["a", "b"]
    elements = local.status(handle).elements
    assert [element.state for element in elements.values()] == ["running", "running", "queued", "queued"]
    assert "max_parallel" in elements[3].reason
    Path("go").touch()
    assert local.wait(handle, 60).state == "succeeded"
    assert sorted(lines_in("seen")) == list("abcd")


def test_a_held_job_waits_for_its_release(local):
    first = local.submit(gated("go", cpus=4))
    held = local.submit(JobSpec(command="true"))
    local.hold(held)
    local.wait(first, 60, until="running")
    with pytest.raises(Rejected, match="not queued"):
        local.hold(first)
    Path("go").touch()
    assert finish(local, "true", cpus=4).state == "succeeded"
    assert (local.status(held).state, local.status(held).reason) == ("queued", "held")
    local.release(held)
    assert local.wait(held, 60).state == "succeeded"


@pytest.mark.slow
def test_500_queued_jobs_take_two_small_processes(local):
    async def submit():
        async with gridjobs.connect("local://", cpus=4) as cluster:
            await asyncio.gather(*(cluster.submit(JobSpec(command="true")) for _ in range(500)))

    local.submit(gated("never", cpus=4))
    asyncio.run(submit())
    assert len(local.jobs(state="queued", limit=None)) == 500
    eventually(lambda: len(background()) == 2)
    assert sum(process.memory_info().rss for process in background()) < 200 * 2**20
    shutil.rmtree("state", ignore_errors=True)  # Quicker than cancelling them one by one.
