"""Packs on real Slurm."""

import asyncio
import uuid
from collections import Counter

import pytest

import gridjobs
from gridjobs import InvalidSpec, JobSpec, Pack
from gridjobs.shipping.functions import function_spec
from tests.backends.slurm.routes import lines, until

pytestmark = pytest.mark.slow
SCRIPT = """#!/bin/bash
#SBATCH --array=3-2003:250 --mem=50M --time=1 --requeue
echo "task $SLURM_ARRAY_TASK_ID"
echo "[$SLURM_ARRAY_TASK_ID, $SLURM_ARRAY_TASK_COUNT, $SLURM_CPUS_PER_TASK, $SLURM_MEM_PER_NODE]" >"$GRID_RESULT"
"""


async def test_an_existing_array_script_sees_what_it_would_alone(routes):
    async def scenario(cluster, route):
        outcome = await gridjobs.arun(JobSpec(script=SCRIPT), on=cluster, pack=Pack(size=6, slots=2))
        assert outcome.result == [[index, 9, 1, 50] for index in range(3, 2004, 250)]
        assert await lines(cluster, str(outcome.handle), element=1753) == ["task 1753"]
        job = await route.show(f"{outcome.handle.id}_1")
        assert [job[name] for name in ("NumCPUs", "MinMemoryNode", "TimeLimit", "Requeue")] == [
            "2",
            "100M",
            "00:05:00",
            "0",
        ]
        assert len(list(route.workdir.glob("*.out"))) == 2

    await routes.each(scenario)


@pytest.mark.parametrize("header", ["--mem=50M", "-c 2 --mem-per-cpu=50M --gres=gpu:1"])
async def test_each_elements_srun_starts_one_task_beside_the_others(routes, header):
    meet = "echo $SLURM_ARRAY_TASK_ID $CUDA_VISIBLE_DEVICES >>ran; until [ $(wc -l <ran) -ge 2 ]; do sleep 0.2; done"
    spec = JobSpec(script=f"#!/bin/bash\n#SBATCH {header}\nsrun bash -c '{meet}'", array=2)

    async def scenario(cluster, route):
        await gridjobs.arun(spec, on=cluster, pack=Pack(size=2, slots=2))
        indices, cards = zip(
            *(line.partition(" ")[::2] for line in (route.workdir / "ran").read_text().splitlines()), strict=True
        )
        assert sorted(indices) == ["0", "1"]
        assert [len(card) for card in set(cards)] == ([1, 1] if "gpu" in header else [0])

    await routes.each(scenario, ["24-ssh-labuser", "22-commands-root"])


async def test_a_pack_hands_on_what_the_partition_has_no_time_for(routes):
    async def scenario(cluster, route):
        partition = f"p{uuid.uuid4().hex[:8]}"
        await route.run("scontrol", "create", f"PartitionName={partition}", "Nodes=ALL", "MaxTime=1")
        try:
            until_time_is_short = 'until [ -e "$GRID_TMP/../short" ]; do sleep 0.5; done; sleep 2'
            line = f'echo "$GRID_ARRAY_INDEX" >>ran; [ "$GRID_ATTEMPT" != 1 ] || {{ {until_time_is_short}; }}'
            spec = JobSpec(command=line, array=4, partition=partition, time_limit="1m", memory="50M")
            outcome = await gridjobs.arun(spec, on=cluster, pack=4)
        finally:
            await until(lambda: asyncio.to_thread(deleted, route, partition))
        assert Counter((route.workdir / "ran").read_text().split()) == dict.fromkeys("0123", 1)
        assert len(outcome.jobs) == 2

    def deleted(route, partition):
        return "in use" not in route.lab.run("sh", "-c", f"scontrol delete PartitionName={partition} 2>&1; true")

    await routes.each(scenario, ["24-ssh-labuser", "22-commands-root"])


async def test_calls_share_an_interpreter_and_a_preempted_pack_is_not_run_again_from_its_start(routes):
    def call(item):
        import os
        import time

        with open("ran", "a") as file:
            print(item, file=file)
        if item == 2 and os.environ["GRID_ATTEMPT"] == "1":
            time.sleep(600)
        return item * 2

    async def scenario(cluster, route):
        spec = function_spec(call, items=range(5), fields={"partition": "low", "memory": "100M"})
        task = asyncio.create_task(gridjobs.arun(spec, on=cluster, pack=5, resubmit={"delay": 0}))
        ran = route.workdir / "ran"
        await until(lambda: asyncio.to_thread(lambda: ran.exists() and "2" in ran.read_text()))
        await route.run("sbatch", "-p", "high", "--exclusive", "-o", "/dev/null", "--wait", "--wrap", "true")
        outcome = await task
        assert [result["value"] for result in outcome.result] == [0, 2, 4, 6, 8]
        assert Counter(ran.read_text().split()) == {"0": 1, "1": 1, "2": 2, "3": 1, "4": 1}
        assert [item.cause for item in outcome.jobs[0].elements.values()] == [
            None,
            None,
            "preempted",
            *["never_started"] * 2,
        ]

    await routes.each(scenario, ["24-rest-root"])


@pytest.mark.parametrize("output", ["all.log", "%A.log", "/dev/null"])
def test_packs_cannot_share_a_log(output):
    with pytest.raises(InvalidSpec, match="an output file for each job"):
        gridjobs.run(JobSpec(command="true", array=4, options={"slurm": {"output": output}}), on="slurm://", pack=2)
