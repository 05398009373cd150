"""What the same spec must do on each real system, beyond the conformance suite. `cluster` has files."""

import asyncio
import shlex
import uuid

import gridjobs
from gridjobs import Cause, JobSpec
from tests.support.projects import wheel, write


async def ended(cluster, **fields):
    return await cluster.wait(await cluster.submit(JobSpec(**fields)), 400)


async def lines_of(cluster, job, **options):
    return [line async for line in cluster.logs(getattr(job, "handle", job), **options)]


async def until(check):
    async with asyncio.timeout(400):
        while not (value := await check()):
            await asyncio.sleep(0.5)
    return value


async def with_reason(cluster, handle, words):
    async def says():
        return words in (status := await cluster.status(handle)).reason and status

    return await until(says)


class SameEverywhere:
    async def test_each_ending_has_its_true_cause(self, cluster):
        endings = {
            "exit 99": (Cause.EXIT_CODE, 99),
            "exit 100": (Cause.EXIT_CODE, 100),
            "exit 137": (Cause.EXIT_CODE, 137),
            # A shell tells a signal from `exit 137` only if it is waiting by then.
            "sleep 2; kill -9 $$": (Cause.SIGNAL, 137),
            "trap 'exit 0' TERM; echo begun; sleep 200 & wait": (Cause.TIME_LIMIT, None),
        }
        limits = {line: "4s" if "trap" in line else None for line in endings}
        jobs = await asyncio.gather(*(ended(cluster, command=line, time_limit=limits[line]) for line in endings))
        assert [(job.state, job.cause, job.exit_code) for job in jobs] == [("failed", *end) for end in endings.values()]
        assert "begun" in await lines_of(cluster, jobs[-1])

    async def test_rows_get_their_own_files_and_a_failed_one_alone_runs_again(self, cluster, tmp_path):
        write(tmp_path, {f"{name}.in": name for name in "abc"})
        spec = JobSpec(
            command="[ $S$GRID_ATTEMPT != b1 ] || exit 7; tr a-z A-Z <$S.in >$S.out; echo $GRID_ATTEMPT >$GRID_RESULT",
            array={0: {"S": "a"}, 4: {"S": "b"}, 5: {"S": "c"}},
            max_parallel=2,
            inputs=[f"{tmp_path}/{{S}}.in"],
            outputs=[f"{tmp_path}/{{S}}.o*"],
        )
        outcome = await gridjobs.arun(spec, on=cluster, resubmit={"exit_codes": [7], "delay": 0})
        assert (outcome.result, outcome.reason.count("warning")) == ([1, 2, 1], 0)
        assert [(tmp_path / f"{name}.out").read_text() for name in "abc"] == list("ABC")

    async def test_ranks_run_side_by_side_and_one_that_fails_ends_the_rest(self, cluster):
        meet = 'touch $GRID_RANK; until [ -e 0 ] && [ -e 1 ]; do sleep 0.2; done; echo "rank $GRID_RANK $TEXT"'
        met, failed = await asyncio.gather(
            ended(cluster, command=meet, tasks=2, env={"TEXT": "it's $x"}),
            ended(cluster, command="[ $GRID_RANK = 0 ] || exit 5; sleep 900", tasks=2),
        )
        assert sorted(await lines_of(cluster, met)) == ["rank 0 it's $x", "rank 1 it's $x"]
        assert (failed.cause, failed.exit_code) == (Cause.EXIT_CODE, 5)

    async def test_a_cancelled_array_is_cancelled_for_everybody_and_keeps_its_key(self, cluster, connect):
        spec = JobSpec(command="[ $GRID_ARRAY_INDEX = 0 ] || { echo begun; sleep 900; }", array=5, max_parallel=1)
        handle = await cluster.submit(spec, key := uuid.uuid4().hex)

        async def second_has_begun():
            return await lines_of(cluster, handle, element=1)

        await until(second_has_begun)
        await cluster.cancel(handle)
        async with connect(weight=2) as other:
            states = [item.state for item in (await other.wait(handle, 400)).elements.values()]
            assert states == ["succeeded", *["cancelled"] * 4]
            assert (await other.submit(spec, key)).id == handle.id

    async def test_a_project_runs_with_its_packages(self, cluster, tmp_path, monkeypatch):
        monkeypatch.setenv("UV_FIND_LINKS", str(wheel(tmp_path / "wheels", "gridleaf", "1.2").parent))
        monkeypatch.setenv("UV_NO_INDEX", "1")
        monkeypatch.setenv("UV_OFFLINE", "1")
        project = write(tmp_path / "project", {"lab/__init__.py": "WORD = 'ours'"})
        line = "import gridleaf, json, lab; print(json.dumps([lab.WORD, gridleaf.VERSION]))"
        spec = JobSpec(
            command=f'python -c {shlex.quote(line)} >"$GRID_RESULT"', code=project, requirements=["gridleaf"]
        )
        assert (await gridjobs.arun(spec, on=cluster)).result == ["ours", "1.2"]

    async def test_the_cache_and_right_sizing_remember(self, cluster):
        hold = "python3 -c 'import time; data = b\"x\" * (40 << 20); time.sleep(6)'"
        name = f"1st run {uuid.uuid4().hex}"
        spec = JobSpec(name=name, command=f'{hold}; echo $$ >"$GRID_RESULT"', memory="4G", time_limit="2h")
        options = {"cache": True, "right_size": {"min_runs": 1}}
        first, second = [await gridjobs.arun(spec, on=cluster, **options) for _ in range(2)]
        assert (first.cached, second.cached, second.result) == (False, True, first.result)

        async def is_measured():
            return (usage := (await cluster.status(first.handle)).usage) and usage.peak_memory

        # A scheduler looks at a job's memory only now and then, and on a busy machine may see just the shell.
        while await until(is_measured) < 16 << 20:
            first = await gridjobs.arun(spec.replace(env={"AGAIN": uuid.uuid4().hex}), on=cluster, **options)
        third = await gridjobs.arun(spec.replace(env={"OTHER": "1"}), on=cluster, **options)

        async def was_given():
            return (usage := (await cluster.status(third.handle)).usage) and usage.memory

        assert 2**27 <= await until(was_given) <= 2**28
