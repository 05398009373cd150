"""Tasks that really run on the stand-in, and what servers may do to them."""

import asyncio
import json
import logging
from dataclasses import replace

import pytest
import tes

import gridjobs
from gridjobs import Cause, InvalidSettings, JobFailed, JobState, Rejected, Unsupported
from gridjobs.backends.tes.backend import TesBackend
from gridjobs.backends.tes.output import GAP
from gridjobs.backends.tes.status import status_of
from tests.backends.tes.helpers import document, job
from tests.support.common import eventually
from tests.support.proxy import FaultProxy
from tests.support.tes_standin import FUNNEL, STRICT
from tests.support.waiting import TIMEOUT, finish, lines_of, until

pytestmark = pytest.mark.slow
both = pytest.mark.parametrize("quirks", [FUNNEL, STRICT], ids=["funnel", "strict"])


def is_create(request):
    return request.method == "POST" and request.path.endswith("/tasks")


@both
def test_py_tes_can_use_the_stand_in(server, quirks):
    server.quirks = quirks
    client = tes.HTTPClient(server.http_url)
    ids = [client.create_task(tes.Task(executors=[tes.Executor("i", c)])) for c in (["echo", "hi"], ["sleep", "300"])]
    assert client.wait(ids[0], TIMEOUT).state == "COMPLETE"
    assert client.get_task(ids[0], "FULL").logs[0].logs[0].stdout == "hi\n"
    assert {task.id for task in client.list_tasks().tasks} == set(ids)
    client.cancel_task(ids[1])
    eventually(lambda: client.get_task(ids[1]).state == "CANCELED")
    assert client.get_service_info().type["artifact"] == "tes"


@pytest.mark.parametrize(("prefix", "path"), [("/v1", ""), ("", ""), ("/v1", "/v1"), ("/site/ga4gh/tes/v1", "/site")])
async def test_the_prefix_is_found_without_a_post(server, connect, prefix, path):
    server.quirks = replace(FUNNEL, prefixes=(prefix,))
    async with connect(server.url + path) as cluster:
        assert (await finish(cluster, job("true"))).state is JobState.SUCCEEDED
    assert [request.path for request in server.requests if request.method == "POST"] == [f"{prefix}/tasks"]


async def test_a_server_without_tes(server, cluster):
    server.quirks = replace(FUNNEL, prefixes=())
    with pytest.raises(InvalidSettings, match="has no TES API"):
        await cluster.submit(job("true"))


async def test_inputs_and_outputs(cluster, tmp_path):
    (tmp_path / "ref").mkdir()
    (tmp_path / "ref/r").write_text("1")
    (tmp_path / "a").write_text("2")
    files = {"inputs": [f"file://{tmp_path}/ref/", f"file://{tmp_path}/a"], "outputs": [f"file://{tmp_path}/sum"]}
    good, no_output, no_input = await asyncio.gather(
        finish(cluster, job("cat ref/r a >sum", name="Sum", cpus=2, **files)),
        finish(cluster, job("true", **files)),
        finish(cluster, job("true", inputs=[f"file://{tmp_path}/absent"])),
    )
    assert ((tmp_path / "sum").read_text(), good.native["outputs"][0]["size_bytes"]) == ("12", "2")
    assert (good.name, good.nodes, good.usage.cpus) == ("Sum", ("node-1.example.org",), 2)
    assert good.submitted_at <= good.started_at <= good.ended_at
    assert [no_output.cause, no_input.cause] == [Cause.STAGING] * 2


async def test_a_failure_keeps_its_cause_although_its_outputs_are_missing(server, cluster, tmp_path):
    outputs = [f"file://{tmp_path}/sum"]
    spec = job('[ "$GRID_ATTEMPT" = 2 ] || exit 9; touch sum', outputs=outputs)
    first, _ = (await gridjobs.arun(spec, on=cluster, resubmit={"exit_codes": [9], "delay": 0})).jobs
    assert (first.native["state"], first.cause, first.exit_code) == ("SYSTEM_ERROR", Cause.EXIT_CODE, 9)
    task = document("exit 9", outputs=[{"url": outputs[0], "path": "/out/sum"}])
    task["executors"][0]["ignore_error"] = True
    assert (await finish(cluster, job(None, {"task": task}))).cause is Cause.STAGING


@both
async def test_a_document_with_several_executors(server, cluster, quirks):
    server.quirks = quirks
    task = document("echo $A $GRID_ARRAY_INDEX >/shared/x", "cat /shared/x; exit 6", "echo never", volumes=["/shared"])
    status = await finish(cluster, job(None, {"task": json.dumps(task)}, array=[{"A": "a"}, {"A": "b"}]))
    assert (status.cause, status.exit_code) == (Cause.EXIT_CODE, 6)
    assert await lines_of(cluster, status.handle) == ["[0] a 0", "[1] b 1"]


async def test_time_limits_hold_with_nobody_waiting(server, connect):
    server.quirks = replace(FUNNEL, empties_stdin=False)
    fed = {"image": "i", "command": ["cat"], "stdin": "/in/text"}
    specs = [
        job("sleep 300", time_limit="1s"),
        job(None, {"task": document("true", "sleep 300", "true")}, time_limit="1s"),
        job("exit 124", time_limit="1h"),
        job(None, {"task": {"executors": [fed], "inputs": [{"path": "/in/text", "content": "fed"}]}}, time_limit="1h"),
    ]
    async with connect() as cluster:
        handles = [await cluster.submit(spec) for spec in specs]
    await until(lambda: all(task.state in ("COMPLETE", "EXECUTOR_ERROR") for task in server.tasks.values()))
    async with connect() as cluster:
        causes = [(await cluster.status(handle)).cause for handle in handles]
        assert causes == [Cause.TIME_LIMIT, Cause.TIME_LIMIT, Cause.EXIT_CODE, None]
        assert await lines_of(cluster, handles[3]) == ["fed"]


async def test_an_array_with_a_cap_runs_only_its_failures_again(server, cluster, tmp_path):
    line = f"mkdir {tmp_path}/busy && rmdir {tmp_path}/busy && [ $GRID_ATTEMPT$GRID_ARRAY_INDEX != 11 ] || exit 9"
    spec = job(line + '; echo $GRID_ATTEMPT >"$GRID_RESULT"', array=3, max_parallel=1)
    outcome = await gridjobs.arun(spec, on=cluster, resubmit={"exit_codes": [9], "delay": 0})
    assert (outcome.result, len(server.tasks)) == ([1, 2, 1], 4)


async def test_output_is_stitched_and_a_gap_is_marked(cluster, tmp_path):
    def gate(name):
        return f"until [ -e {tmp_path}/{name} ]; do sleep 0.02; done"

    handle = await cluster.submit(job(f"seq 1500; {gate(1500)}; seq 1501 3000; {gate(3000)}; seq 3001 90000"))
    lines = []
    async for line in cluster.logs(handle, follow=True):
        lines.append(line)
        if line in ("1500", "3000"):
            (tmp_path / line).touch()
    assert lines[:3000] == [str(n) for n in range(1, 3001)]
    assert (GAP.strip() in lines[3000:], lines[-1]) == (True, "90000")


async def test_a_result_longer_than_the_server_keeps_is_no_success(cluster):
    status = await finish(cluster, job('printf \'"%020000d"\' 0 >"$GRID_RESULT"'))
    assert (status.cause, "than this cluster keeps" in status.reason) == (Cause.STAGING, True)


@both
async def test_a_reason_that_is_only_in_the_system_logs(server, cluster, quirks):
    server.quirks, server.paused = quirks, True
    run = asyncio.create_task(gridjobs.arun(job("true"), on=cluster))
    (task,) = await until(lambda: list(server.tasks.values()))
    task.end("SYSTEM_ERROR", message="the disk's full")
    with pytest.raises(JobFailed, match="never started: the disk's full"):
        await run


@pytest.mark.parametrize(
    ("state", "logs", "expected"),
    [
        ("PREEMPTED", [], ("failed", "preempted")),
        ("PAUSED", [], ("suspended", None)),
        ("CANCELING", [], ("running", None)),
        ("HIBERNATING", [], ("queued", None)),
        (None, None, ("queued", None)),
        ("SYSTEM_ERROR", [None], ("failed", "never_started")),
        ("EXECUTOR_ERROR", [{"logs": [{"exit_code": 0}]}], ("failed", "unknown")),
        ("EXECUTOR_ERROR", [{"logs": [{"exit_code": 137}], "system_logs": ["OOMKilled"]}], ("failed", "out_of_memory")),
        ("COMPLETE", [{"logs": [{"exit_code": 1}]}, {"logs": [{"exit_code": 0}]}], ("succeeded", None)),
    ],
)
def test_states(state, logs, expected):
    status = status_of({"state": state, "logs": logs}, gridjobs.JobHandle("tes"))
    assert (status.state, status.cause, status.native["state"]) == (*expected, state or "UNKNOWN")


async def test_funnels_nodes_give_capacity_and_reasons(server, cluster):
    server.nodes.clear()
    server.add_node("small", cpus=2, ram_gb=4, zone="a")
    server.add_node("big", cpus=8, ram_gb=16, zone="a")
    server.add_node("spot", cpus=32, ram_gb=64, zone="b", preemptible=True)
    server.add_node("dead", cpus=64, ram_gb=64, zone="a", state="DEAD")
    await cluster.wait(await cluster.submit(job("sleep 300", cpus=6, memory="1G")), TIMEOUT, until="running")
    pools = {pool.partition: pool for pool in (await cluster.capacity()).pools}
    a = pools["a"]
    assert (a.nodes, a.cpus, a.free_cpus, a.node_cpus, a.free_memory, len(pools)) == (2, 10, 4, 8, 19 * 2**30, 2)
    reasons = {
        "needs 16 CPUs, and the largest that suits it otherwise has 8": {"cpus": 16},
        "needs 500 GB of disk": {"disk": "500G"},
        "none is in the zone c": {"partition": "c"},
        "waiting for a node with 4 CPUs free": {"cpus": 4},
    }
    for words, fields in reasons.items():
        assert words in (await cluster.status(await cluster.submit(job("true", **fields)))).reason


async def test_a_task_that_fits_no_node_says_so_once(server, cluster, caplog):
    caplog.set_level(logging.INFO, "gridjobs")
    run = asyncio.create_task(gridjobs.arun(job("true", cpus=100), on=cluster))
    await until(lambda: sum(request.path == "/v1/nodes" for request in server.requests) > 3 and "fits" in caplog.text)
    next(iter(server.tasks.values())).end("CANCELED")
    with pytest.raises(JobFailed, match="was cancelled"):
        await run
    assert caplog.text.count("fits no node: it needs 100 CPUs") == 1
    with pytest.raises(JobFailed, match="queue"):
        await gridjobs.arun(job("true", cpus=100), on=cluster, queue_timeout=0.1)
    assert [task.state for task in server.tasks.values()] == ["CANCELED"] * 2


async def test_a_task_that_is_lost_with_its_node_names_it_and_runs_again(server, cluster):
    spec = job('[ "$GRID_ATTEMPT" = 2 ] || sleep 300')
    run = asyncio.create_task(gridjobs.arun(spec, on=cluster, resubmit={"delay": 0}))
    (task,) = await until(lambda: [task for task in list(server.tasks.values()) if task.state == "RUNNING"])
    server.add_node("node-2", cpus=1, ram_gb=1)
    server.lose_node("node-1")
    lost, again = (await run).jobs
    assert (lost.handle.id, lost.cause, lost.nodes) == (task.id, Cause.NODE_FAILURE, ("node-1.example.org",))
    assert ("node-1" in lost.reason, again.nodes) == (True, ("node-2.example.org",))


async def test_a_reason_that_comes_after_the_state_is_waited_for(server, cluster, monkeypatch):
    server.paused = True
    handle = await cluster.submit(job("true"))
    task = server.tasks[handle.id]
    task.end("SYSTEM_ERROR")
    view = task.view

    def reason_after_the_first_look(name):
        shown = view(name)
        task.log("info", "Cleaning up Task assigned to dead/gone node", nodeID="n7")
        return shown

    monkeypatch.setattr(task, "view", reason_after_the_first_look)
    assert (await cluster.status(handle)).nodes == ("n7",)


async def test_a_plain_server_is_asked_for_nodes_once(server, cluster):
    server.quirks, server.paused = STRICT, True
    handle = await cluster.submit(job("true"))
    assert [(await cluster.status(handle)).reason for _ in range(2)] == ["", ""]
    with pytest.raises(Unsupported, match="only Funnel"):
        await cluster.capacity()
    assert sum("nodes" in request.path for request in server.requests) == 1


@pytest.mark.parametrize("quirk", [{}, {"ignored_filters": ("tag_key",), "page_cap": 2}, {"bare_lists": True}])
async def test_racing_submitters_leave_one_task(server, connect, monkeypatch, quirk):
    server.quirks, server.paused = replace(FUNNEL, **quirk), True
    submit, together = TesBackend.submit, asyncio.Barrier(3)

    async def after_all_have_looked(self, job):
        await together.wait()
        return await submit(self, job)

    async def racer(number):
        async with connect(weight=number) as cluster:
            return (await cluster.submit(job("true"), "key")).id

    monkeypatch.setattr(TesBackend, "submit", after_all_have_looked)
    ids = {*await asyncio.gather(*map(racer, range(3))), await racer(3)}
    assert (ids, len(server.tasks)) == ({task.id for task in server.tasks.values() if task.state == "QUEUED"}, 3)
    assert len(ids) == 1


async def test_a_key_holds_while_listings_lag(server, cluster):
    server.quirks = replace(FUNNEL, list_delay=3600)
    handles = [await cluster.submit(job("true"), key) for key in "aab"]
    with pytest.raises(Rejected, match="another spec"):
        await cluster.submit(job("false"), "a")
    statuses = await asyncio.gather(*(cluster.wait(handle, TIMEOUT) for handle in handles))
    assert (len(server.tasks), {status.state for status in statuses}) == (2, {JobState.SUCCEEDED})


async def test_tasks_without_tags_are_not_taken_for_twins(server, cluster):
    server.quirks = replace(FUNNEL, drops_tags=True)
    assert (await finish(cluster, job("true", array=3))).state is JobState.SUCCEEDED


async def test_checkpoints_need_a_folder_that_lasts(server, cluster):
    with pytest.raises(gridjobs.InvalidSpec, match="checkpoints need"):
        await gridjobs.arun(job("true", time_limit="1h"), on=cluster, checkpoint=True)
    assert not server.tasks


async def test_a_store_whose_minimal_lists_fail(server, cluster):
    server.quirks = replace(FUNNEL, minimal_lists_fail=True)
    server.add(document("true"))
    assert (await finish(cluster, job("true", array=2), "key")).state is JobState.SUCCEEDED


async def test_many_tasks_take_one_list_call_for_each_poll(server, cluster):
    server.paused = True
    handle = await cluster.submit(job("true", array=60), "key")
    server.requests.clear()
    assert await cluster.submit(job("true", array=60), "key") == handle
    assert (await cluster.status(handle)).state is JobState.QUEUED
    asked = [(request.path.rpartition("/")[2], request.param("tag_key")) for request in server.requests]
    assert asked == [("tasks", None), ("tasks", "gridjobs_owner"), ("nodes", None)]


@both
async def test_listings_are_newest_first_and_filtered(server, cluster, quirks):
    server.quirks, server.paused = replace(quirks, page_cap=2, ignored_filters=("tag_key",)), True
    ids = [(await cluster.submit(job("true", labels={"odd": n % 2}))).id for n in range(5)]
    assert [status.handle.id for status in await cluster.jobs(labels={"odd": "0"})] == ids[::-2]


@pytest.mark.parametrize("quirk", [{"cancel_errs": True}, {"cancel_ended_errs": True}])
async def test_a_cancel_that_errs_although_the_task_has_ended(server, cluster, quirk):
    server.quirks = replace(FUNNEL, **quirk)
    handle = await cluster.submit(job("sleep 300"))
    for _ in range(2):
        await cluster.cancel(handle)
    status = await cluster.status(handle)
    assert (status.state, status.exit_code) == (JobState.CANCELLED, None)


async def test_another_users_task_does_not_hold_up_ours(server, cluster):
    server.quirks = replace(FUNNEL, own_tasks_only=True)
    theirs = asyncio.create_task(cluster.wait(f"grid1:tes:{server.add(document('true'), 'them').id}"))
    assert (await finish(cluster, job("true"))).state is JobState.SUCCEEDED
    assert not theirs.done()
    theirs.cancel()


@pytest.mark.parametrize("fault", ["drop_request", "drop_reply", "502_after"])
async def test_a_lost_create_gives_one_task(server, connect, fault):
    with FaultProxy(server.http_url) as proxy:
        proxy.fail(fault, when=is_create)
        async with connect(f"tes+{proxy.url}") as cluster:
            assert (await finish(cluster, job("true"))).state is JobState.SUCCEEDED
    assert (len(server.tasks), proxy.made) == (1, [fault])


async def test_a_proxys_404_is_an_outage_and_no_sign_that_the_task_is_gone(server, connect):
    server.paused = True
    with FaultProxy(server.http_url) as proxy:
        async with connect(f"tes+{proxy.url}", lost_after=0) as cluster:
            handle = await cluster.submit(job("true"))
            proxy.fail(404, times=2)
            assert (await cluster.wait(handle, TIMEOUT, until="queued")).state is JobState.QUEUED
            proxy.fail(404, times=2)
            await cluster.cancel(handle)
    assert server.tasks[handle.id].state == "CANCELED"


async def test_twenty_jobs_through_faults(server, connect):
    with FaultProxy(server.http_url, rate=0.1, seed=1, delay=0.05) as proxy:
        async with connect(f"tes+{proxy.url}") as cluster:
            statuses = await asyncio.gather(*(finish(cluster, job(f"exit {n % 3}"), f"key {n}") for n in range(20)))
    assert [status.exit_code for status in statuses] == [n % 3 for n in range(20)]
    assert {s.handle.id: s.native["state"] for s in statuses} == {t.id: t.state for t in server.tasks.values()}
    assert proxy.made
