import asyncio
import os
import re
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, strategies as st

import gridjobs
from gridjobs import Candidate, InvalidSpec, JobFailed, JobSpec, Pool, Rejected, Unavailable
from gridjobs.backend import Backend
from gridjobs.client.targets import client_of
from gridjobs.concurrency.backoff import Backoff
from gridjobs.lifecycle.policy import RunOptions
from gridjobs.lifecycle.record import Turn
from gridjobs.lifecycle.run import Run
from gridjobs.lifecycle.standalone import drive
from gridjobs.placement import probe, strategies
from gridjobs.placement.planner import specs_by_cluster
from gridjobs.testing import FakeCluster
from gridjobs.testing.conformance import Faults
from gridjobs.testing.fake import FakeBackend
from tests.support.standin import LoopbackServer, Reply

TRAIN = JobSpec(command="train", gpus=1, gpu_type="A100")


def site(free=4, card="nvidia-a100", **settings):
    return FakeCluster([Pool(gpu_type=card, gpus=8, node_gpus=4, free_gpus=free)], **settings)


def connect(**fakes):
    return {name: client_of(fake.connect()) for name, fake in fakes.items()}


async def test_every_rejection_has_its_reason(monkeypatch):
    down, silent, real = site(), site(), FakeBackend.capacity
    down.error = Unavailable("connection refused")

    async def capacity(self):
        await asyncio.sleep(3600 if self.settings == silent._settings else 0)
        return await real(self)

    monkeypatch.setattr(FakeBackend, "capacity", capacity)
    bad = connect(down=down, silent=silent, other_card=site(card="A10"), small=FakeCluster([Pool(node_gpus=0)]))
    plan = await gridjobs.place(TRAIN, bad | connect(good=site()), replicas=3, probe_timeout=1)
    assert plan.assignments == {"good": 3}
    assert plan.rejected == {
        "down": "connection refused",
        "silent": "gave no answer within 1s",
        "other_card": "has A10 cards, not A100",
        "small": "has 0 gpus on a node, and the job needs 1",
    }
    assert str(plan).splitlines()[1].split() == ["good", "3", "4", "?"]
    with pytest.raises(Unavailable) as error:
        await gridjobs.place(TRAIN, bad, probe_timeout=1)
    assert all(f"{name}: {reason}" in str(error.value) for name, reason in plan.rejected.items())


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("in_order", {"a": 4}),
        ("cheapest", {"c": 4}),
        ("most_free", {"b": 3, "c": 1}),
        ("weighted", {"a": 2, "b": 1, "c": 1}),
        ("replicate", {"a": 4, "b": 4, "c": 4}),
        (lambda candidates, replicas: {candidates[1].name: replicas}, {"b": 4}),
    ],
)
async def test_strategies_keep_the_replica_count_and_shun_a_dead_cluster(strategy, expected):
    dead = site(8, weight=100, price_per_gpu_hour=0)
    dead.error = Unavailable("down")
    clusters = connect(
        dead=dead,
        a=site(0, weight=5),
        b=site(4, weight=3, price_per_gpu_hour=3),
        c=site(2, weight=2, price_per_gpu_hour=2),
    )
    assert (
        await gridjobs.place(TRAIN, clusters, strategy=strategy, replicas=4, probe_timeout=1)
    ).assignments == expected


@pytest.mark.parametrize("strategy", strategies.STRATEGIES)
@pytest.mark.parametrize("lone", [True, False], ids=["listed alone", "answers alone"])
async def test_a_lone_cluster_gets_all_the_replicas(strategy, lone):
    good, dead = site(), site()
    dead.error = Unavailable("down")
    clusters = connect(good=good) if lone else connect(dead=dead, other_card=site(card="V100"), good=good)
    await gridjobs.arun(TRAIN, on=clusters, strategy=strategy, replicas=3)
    assert len({job._submission.token for job in good.jobs}) == 3


async def test_a_card_that_nobody_has_is_not_dropped_as_a_filter():
    with pytest.raises(Rejected, match="(?s)a: has A10 cards, not A100.*b: has V100 cards, not A100"):
        await gridjobs.arun(TRAIN, on=connect(a=site(card="A10"), b=site(card="V100")))


async def test_only_the_listed_clusters_count_and_in_the_listed_order(monkeypatch):
    slow, quick, unlisted, real = site(), site(), site(8), FakeBackend.capacity
    await gridjobs.place(TRAIN, connect(unlisted=unlisted))
    answered = asyncio.Event()

    async def capacity(self):
        await answered.wait() if self.settings == slow._settings else answered.set()
        return await real(self)

    monkeypatch.setattr(FakeBackend, "capacity", capacity)
    plan = await gridjobs.place(TRAIN, connect(slow=slow, quick=quick), strategy="most_free", probe_timeout="1m")
    assert (plan.assignments, [item.name for item in plan.candidates]) == ({"slow": 1}, ["slow", "quick"])


async def test_an_answer_that_cannot_be_read_drops_only_its_cluster():
    odd = site()
    odd.error = KeyError("flavor_id")
    plan = await gridjobs.place(TRAIN, connect(odd=odd, good=site()))
    assert plan.assignments == {"good": 1}
    assert plan.rejected == {"odd": "gave an answer that could not be read (KeyError)"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"per_cluster": {"lbas": {}}}, "did you mean 'labs'"),
        ({"per_cluster": {"labs": "train"}}, "not a mapping"),
        ({"per_cluster": {"labs": {"outputs": {"model": ""}}}}, "outputs"),
        ({"probe_timeout": "soon"}, "probe_timeout"),
    ],
)
async def test_a_mistake_is_named(options, words):
    with pytest.raises(InvalidSpec, match=words):
        await gridjobs.place(TRAIN, connect(labs=site()), **options)


@pytest.mark.parametrize(
    ("changes", "args"),
    [
        ({"script_path": "/b/train.py"}, ("--lr=1",)),
        ({"command": ["python3", "train.py"]}, ("--lr=1",)),
        ({"command": "train --lr=2"}, ()),
        ({"args": ["--lr=2"]}, ("--lr=2",)),
        ({"args": []}, ()),
    ],
)
def test_a_clusters_own_program_keeps_the_tasks_arguments(changes, args):
    spec = JobSpec(script_path="/a/train.py", args=["--lr=1"])
    assert specs_by_cluster(spec, ["b"], {"b": changes})["b"].args == args


async def test_cheapest_prices_the_whole_job():
    clusters = connect(a=site(price_per_gpu_hour=1, price_per_cpu_hour=0.5), b=site(price_per_gpu_hour=2))
    assert (await gridjobs.place(TRAIN, clusters, strategy="cheapest")).assignments == {"a": 1}
    assert (await gridjobs.place(TRAIN.replace(cpus=8), clusters, strategy="cheapest")).assignments == {"b": 1}


async def test_unknown_capacity_is_not_zero(monkeypatch):
    assert strategies.most_free([Candidate(name="full", room=0), Candidate(name="unknown")], 1, "")["unknown"] == 1
    monkeypatch.setattr(FakeBackend, "capacity", Backend.capacity)
    down = site()
    down.error = Unavailable("down")
    plan = await gridjobs.place(TRAIN, connect(down=down, up=site()), probe_timeout="5m")
    assert (plan.assignments, plan.candidates[0].room) == ({"up": 1}, None)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(1, 40), st.text(max_size=5))
def test_shares_are_whole_and_fair(weights, replicas, key):
    candidates = [Candidate(name=str(n), weight=weight, room=weight) for n, weight in enumerate(weights)]
    for name in strategies.STRATEGIES.keys() - {"replicate"}:
        assert sum(strategies.STRATEGIES[name](candidates, replicas, key).values()) == replicas
    shares = strategies.weighted(candidates, replicas, key)
    assert all(abs(shares[c.name] - replicas * c.weight / sum(weights)) < 1 for c in candidates)
    assert strategies.random(candidates, replicas, key) == strategies.random(candidates[::-1], replicas, key)


def test_random_is_spread_over_keys():
    candidates = [Candidate(name=name) for name in "abc"]
    picks = Counter(next(iter(strategies.random(candidates, 1, str(key)))) for key in range(300))
    assert min(picks[name] for name in "abc") > 70


async def test_a_bad_strategy_is_refused_even_with_one_cluster():
    with pytest.raises(InvalidSpec, match="did you mean 'weighted'"):
        await gridjobs.place(TRAIN, connect(a=site()), strategy="weigthed")
    with pytest.raises(InvalidSpec, match="did you mean 'weighted'"):
        await gridjobs.arun(TRAIN, on=connect(a=site()), strategy="weigthed")
    with pytest.raises(InvalidSpec, match="must share 1 replicas"):
        await gridjobs.place(TRAIN, connect(a=site()), strategy=lambda candidates, replicas: {"not allowed": 1})


async def test_placements_at_once_share_a_probe_and_not_the_same_cards(monkeypatch):
    probes, real = [], FakeBackend.capacity

    async def capacity(self):
        probes.append(self)
        return await real(self)

    monkeypatch.setattr(FakeBackend, "capacity", capacity)
    clusters = connect(a=site(6), b=site(4))
    plans = await asyncio.gather(*(gridjobs.place(TRAIN, clusters, strategy="most_free") for _ in range(10)))
    assert sum((Counter(plan.assignments) for plan in plans), Counter()) == {"a": 6, "b": 4}
    assert len(probes) == 2


async def test_placements_that_wait_for_one_slow_cluster_do_not_pick_the_same_cards(monkeypatch):
    slow, real, asked, go = site(0), FakeBackend.capacity, asyncio.Queue(), asyncio.Event()

    async def capacity(self):
        await (go.wait() if self.settings == slow._settings else asked.put(self))
        return await real(self)

    monkeypatch.setattr(FakeBackend, "capacity", capacity)
    monkeypatch.setattr(probe, "_FRESH_SECONDS", -1)
    clusters, placing = connect(a=site(1), b=site(1), slow=slow), []
    for _ in range(2):
        placing.append(asyncio.create_task(gridjobs.place(TRAIN, clusters, strategy="most_free")))
        await asked.get()
        await asked.get()
    go.set()
    assert sorted(name for plan in await asyncio.gather(*placing) for name in plan.assignments) == ["a", "b"]


async def test_replicas_have_their_own_keys_indices_and_specs(log):
    a, b = site(), site()
    a.play(result="from a")
    b.play(result="from b")
    options = RunOptions(strategy="replicate", per_cluster={"b": {"command": "train-b", "env": {"DATA": "/b"}}})
    done = await drive(Run(TRAIN.replace(env={"LR": "1"}), connect(a=a, b=b), options, reporter=log))
    assert done.outcome.result == ["from a", "from b"]
    assert (b.specs[0].command, b.specs[0].env, a.specs[0].command) == ("train-b", {"LR": "1", "DATA": "/b"}, "train")
    first, second = a.jobs[0]._submission, b.jobs[0]._submission
    assert first.token != second.token
    assert (first.variables["GRID_REPLICA"], second.variables) == ("0", {"GRID_REPLICA": "1", "GRID_REPLICAS": "2"})
    assert "cluster  replicas  room for  price/h" in log


@pytest.mark.parametrize("record_survives", [True, False])
async def test_a_retry_adopts_the_plan(store, record_survives):
    a, b = site(4), site(1)
    options = RunOptions(strategy="most_free", key=None if record_survives else "mine")
    store.die_at = 2
    with pytest.raises(ProcessLookupError):
        async with a.connect() as to_a:
            await Run(
                TRAIN, {"a": client_of(to_a), "b": client_of(b.connect())}, options, store, Turn(try_id="1")
            ).advance()
    a.pools, store.die_at = [replace(a.pools[0], free_gpus=0)], None
    await drive(Run(TRAIN, connect(a=a, b=b), options, store if record_survives else None, Turn(try_id="2")))
    assert (len(a.jobs), len(b.jobs)) == (1, 0)


async def test_a_refusal_or_a_queue_time_out_moves_on():
    a, b, c = site(), site(), site()
    a.refuse(Rejected("over quota"))
    b.play("queued")
    outcome = await gridjobs.arun(TRAIN, on=connect(a=a, b=b, c=c), queue_timeout=0.2)
    assert [status.state for status in outcome.jobs] == ["failed", "cancelled", "succeeded"]
    for fake, reason in ((a, "over quota"), (b, "no such image")):
        fake.refuse(Rejected(reason))
    with pytest.raises(Rejected, match="(?s)over quota.*no such image"):
        await gridjobs.arun(TRAIN, on=connect(a=a, b=b))


async def test_an_unclear_submit_does_not_move_on(monkeypatch):
    a, b = site(), site()
    faults = Faults(FakeBackend, monkeypatch)
    faults.lose_replies["submit"], faults.lose_requests["find"] = 1, 2
    await gridjobs.arun(TRAIN, on=connect(a=a, b=b))
    assert (len(a.jobs), len(b.jobs)) == (1, 0)


@pytest.mark.parametrize(("choice", "fate"), [("cancel", "cancelled"), ("keep", "succeeded")])
async def test_when_only_some_replicas_start_all_are_recorded(choice, fate):
    a, b = site(), site()
    a.play("running" if choice == "cancel" else "succeeded")
    b.refuse(Rejected("over quota"))
    with pytest.raises(JobFailed, match="on b never started: over quota") as error:
        await gridjobs.arun(TRAIN, on=connect(a=a, b=b), strategy="replicate", on_replica_failure=choice)
    assert [status.state for status in error.value.outcome.jobs] == [fate, "failed"]


async def test_the_first_success_cancels_the_rest():
    a, b, c = site(), site(), site()
    a.play(exit_code=1)
    b.play("running")
    c.play(result=7)
    outcome = await gridjobs.arun(TRAIN, on=connect(a=a, b=b, c=c), strategy="replicate", succeed_when="first")
    assert (outcome.result, b.jobs[0].cancelled) == (7, True)


class Hook(LoopbackServer):
    def handle(self, request):
        return Reply(status=self.answers.pop(0))


async def test_the_webhook_gets_each_replica_and_never_fails_the_job(log, caplog):
    caplog.set_level("INFO")
    a, b = site(), site()
    a.play(output="loss 0.1\n")
    with Hook() as hook:
        hook.answers = [503, 200, 200, 404]
        options = RunOptions(strategy="replicate", webhook=f"{hook.url}/hunter22".replace("//", "//me:pw@"))
        await drive(Run(TRAIN, connect(a=a, b=b), options, turn=Turn(label="nightly"), reporter=log))
        reports = {report["cluster"]: report for report in (request.json() for request in hook.requests)}
        assert (len(hook.requests), sorted(reports)) == (3, ["a", "b"])
        assert reports["a"] | {"handle": ""} == {
            "task": "nightly",
            "replica": 0,
            "cluster": "a",
            "job": "1",
            "handle": "",
            "state": "succeeded",
            "message": "succeeded",
            "output": "loss 0.1",
            "logs": f"gridjobs logs '{reports['a']['handle']}' --on '{client_of(a.connect()).settings.url}'",
        }
        assert f"Replica 0 on a succeeded. Its output: {reports['a']['logs']}" in log
        assert (await drive(Run(TRAIN, connect(a=a), options, reporter=log))).outcome.state == "succeeded"
    assert "The webhook did not get replica 0: it answered 404" in log
    assert "hunter22" not in f"{log.lines}{caplog.text}"
    assert hook.requests[0].headers["authorization"] == "Basic bWU6cHc="
    with pytest.raises(InvalidSpec, match="valid host and port"):
        RunOptions(webhook="http://127.0.0.1:99999/x")


@pytest.mark.parametrize(
    ("scheme", "variable", "exempt", "first_line"),
    [
        ("http", "HTTP_PROXY", "", "POST {url}"),
        ("http", "all_proxy", "example.invalid", "POST {url}"),
        ("https", "HTTPS_PROXY", "", "CONNECT 127.0.0.1:{port}"),
        ("http", "HTTPS_PROXY", "", None),
        ("http", "HTTP_PROXY", "example.invalid, 127.0.0.1", None),
    ],
)
async def test_the_webhook_follows_the_proxy_variables(log, caplog, monkeypatch, scheme, variable, exempt, first_line):
    caplog.set_level("DEBUG")
    monkeypatch.setattr("gridjobs.lifecycle.webhook._BACKOFF", Backoff(0))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with Hook() as hook, Hook() as proxy:
        hook.answers, proxy.answers = [200], [200] if scheme == "http" else [502] * 4
        monkeypatch.setenv(variable, proxy.url.replace("//", "//me:sesame@"))
        monkeypatch.setenv("NO_PROXY", exempt)
        url = f"{scheme}://127.0.0.1:{hook.port}/hunter22?key=hunter22"
        await drive(Run(TRAIN, connect(a=site()), RunOptions(webhook=url), reporter=log))
    passed = {f"{request.method} {request.target}" for request in proxy.requests}
    assert passed == ({first_line.format(url=url, port=hook.port)} if first_line else set())
    assert [request.target for request in hook.requests] == ([] if first_line else ["/hunter22?key=hunter22"])
    assert ("The webhook did not get" in log) == (scheme == "https")
    assert not re.search("hunter22|sesame", f"{log.lines}{caplog.text}")


async def test_a_users_key_is_not_placed_while_a_cluster_cannot_be_asked():
    a, b = site(), site()
    await gridjobs.arun(TRAIN, on=connect(a=a, b=b), key="mine")
    b.error = Unavailable("down")
    await gridjobs.arun(TRAIN, on=connect(a=a, b=b), key="mine")
    a.error, b.error = b.error, None
    with pytest.raises(Unavailable, match="Cannot tell whether a already has"):
        await gridjobs.arun(TRAIN, on=connect(a=a, b=b), key="mine")
    assert (len(a.jobs), len(b.jobs)) == (1, 0)


async def test_moving_between_two_connections_to_one_site():
    fake = site()
    fake.play("queued")
    for _ in range(2):
        outcome = await gridjobs.arun(TRAIN, on=connect(a=fake, b=fake), key="mine", queue_timeout=0.2)
        assert (outcome.handle.id, len(fake.jobs)) == ("2", 2)
