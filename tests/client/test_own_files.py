"""A task gets its own files or an error, with real processes on local://."""

import asyncio
import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import gridjobs
from gridjobs import InvalidSpec, JobFailed, JobSpec, Rejected
from gridjobs.client.sharing import holds
from gridjobs.client.sharing.board import FOLDER, Clash, Holder, entry_name
from gridjobs.client.sharing.declared import Declared
from gridjobs.client.sharing.deliveries import Delivery
from gridjobs.client.targets import client_of
from gridjobs.lifecycle.policy import RunOptions
from gridjobs.lifecycle.record import Turn
from gridjobs.lifecycle.run import Run
from gridjobs.lifecycle.standalone import drive
from gridjobs.lifecycle.waiting import watch
from gridjobs.transport.hosts.local import open_new
from tests.support.common import GOLDEN, eventually

pytestmark = pytest.mark.slow


class Site:
    def __init__(self, folder):
        self.folder, self.work, self.back = folder, folder / "work", folder / "back"
        self.url = f"local://{folder}/state?cpus=64"
        self.gate = f"until [ -e {folder}/open ]; do sleep 0.05; done"

    def connect(self, **settings):
        return gridjobs.connect(self.url, **{"workdir": str(self.work), **settings})

    def open(self):
        (self.folder / "open").touch()

    def file(self, name, text):
        (path := self.folder / "samples" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def calls(self, sample, output="calls.txt"):
        files = {"inputs": {"reads.txt": self.file(sample, sample)}, "outputs": {output: self.back / sample}}
        return JobSpec(name=sample, command=f"{self.gate}; cat reads.txt >{output}", **files)

    def delivered(self):
        return {str(p.relative_to(self.back)): p.read_text() for p in self.back.rglob("*") if p.is_file()}


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    site.open()


async def submitted(spec, cluster, *more):
    run = Run(spec, {"site": client_of(cluster)}, *more)
    await run.advance()
    return run


async def test_under_scratch_tasks_with_the_same_file_names_each_get_their_own(site):
    site.open()
    samples = [f"sample{number}" for number in range(8)]
    async with site.connect(scratch=str(site.folder / "scratch"), defaults={"workdir": "/nonexistent"}) as cluster:
        outcomes = await asyncio.gather(*(gridjobs.arun(site.calls(sample), on=cluster) for sample in samples))
        own = await gridjobs.arun(JobSpec(command="true", workdir=site.folder / "mine"), on=cluster)
    assert site.delivered() == {sample: sample for sample in samples}
    assert [outcome.reason for outcome in outcomes] == [""] * 8
    assert {Path(o.jobs[0].native["workdir"]) for o in outcomes} == set(site.folder.glob("scratch/[!.]*"))
    assert (own.jobs[0].native["workdir"], site.work.exists()) == (str(site.folder / "mine"), False)


RACER = """
import json, sys, gridjobs
print(flush=True), input()
try:
    gridjobs.run(gridjobs.JobSpec(**json.loads(sys.argv[1])), on=gridjobs.connect(sys.argv[2], workdir=sys.argv[3]))
except gridjobs.Rejected as error:
    sys.exit(print(error) or 9)
"""


def test_of_processes_that_race_for_one_file_one_goes_on(site):
    specs = [json.dumps(site.calls(f"sample{number}").to_dict()) for number in range(5)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    racers = [subprocess.Popen([sys.executable, "-c", RACER, spec, site.url, site.work], **pipes) for spec in specs]
    for step in (lambda racer: racer.stdout.readline(), lambda racer: racer.stdin.write("\n")):
        list(map(step, racers))
    eventually(lambda: [racer.poll() for racer in racers].count(9) == 4, 120)
    site.open()
    said = [racer.communicate(timeout=120)[0] for racer in racers]
    (winner,) = (f"sample{number}" for number, racer in enumerate(racers) if racer.returncode == 0)
    assert site.delivered() == {winner: winner}
    assert sum("`scratch`" in text and winner in text for text in said) == 4
    assert not list((site.work / FOLDER).iterdir())


async def test_what_counts_as_a_conflict_in_a_shared_folder(site):
    reference = site.file("reference/a.fa", "A").parent
    files = {"inputs": [reference, site.file("reads.txt", "one")], "outputs": {"calls.txt": "c", "plots/": "p"}}
    other = site.file("other.txt", "two")
    refused = [
        {"inputs": {"./reads.txt": other}},
        {"inputs": {"reference/a.fa": other}},
        {"inputs": {"reference": site.file("second/a.fa", "B").parent}},
        {"inputs": {"calls.txt": other}},
        {"outputs": {"calls.txt": "elsewhere"}},
        {"outputs": {"reads.txt": "elsewhere"}},
    ]
    allowed = [
        {"inputs": files["inputs"]},
        {"inputs": {"reference": site.file("third/b.fa", "B").parent}},
        {"outputs": {"plots/": "elsewhere", "plots/one.png": "one", "reference": "here"}},
        {},
    ]
    async with site.connect() as cluster:
        await cluster.submit(JobSpec(command=site.gate, **files))
        for fields in refused:
            with pytest.raises(Rejected, match="scratch"):
                await cluster.submit(JobSpec(command="true", **fields))
        assert (len(await cluster.jobs()), (site.work / "reads.txt").read_text()) == (1, "one")
        for fields in allowed:
            await cluster.submit(JobSpec(command="true", **fields))


@pytest.mark.parametrize("trouble", [errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS])
async def test_only_a_task_that_may_not_write_its_hold_goes_on_without_one(site, monkeypatch, caplog, trouble):
    def open_unless_a_hold(path, mode):
        if FOLDER in str(path):
            raise OSError(trouble, os.strerror(trouble))
        return open_new(path, mode)

    monkeypatch.setattr("gridjobs.transport.hosts.local.open_new", open_unless_a_hold)
    async with site.connect() as cluster:
        if trouble in (errno.EACCES, errno.EROFS):
            await cluster.submit(site.calls("liver"))
            assert "Nothing keeps other tasks" in caplog.text
        else:
            with pytest.raises(Rejected, match=os.strerror(trouble)):
                await cluster.submit(site.calls("liver"))
            assert (await cluster.jobs(), (site.work / "reads.txt").exists()) == ([], False)


async def test_a_hold_lasts_until_the_outputs_are_fetched_or_the_job_has_failed(site):
    async with site.connect() as cluster:
        liver = await submitted(site.calls("liver"), cluster)
        site.open()
        await cluster.wait((await cluster.jobs())[0].handle)
        with pytest.raises(Rejected, match="liver"):
            await gridjobs.arun(site.calls("lung"), on=cluster)
        await drive(liver)
        await submitted(site.calls("lung").replace(command="exit 1"), cluster)
        await cluster.wait((await cluster.jobs())[0].handle)
        await gridjobs.arun(site.calls("skin"), on=cluster)
    assert site.delivered() == {"liver": "liver", "skin": "skin"}


async def test_the_hold_of_a_process_that_is_gone_expires_and_its_task_does_not_take_the_new_files(site):
    site.open()
    async with site.connect(retry_for=0) as cluster:
        liver = await submitted(site.calls("liver"), cluster)
        await cluster.wait((await cluster.jobs())[0].handle)
        await gridjobs.arun(site.calls("colon"), on=cluster)
        done = await drive(liver)
    assert (done.outcome.cause, site.delivered()) == ("staging", {"colon": "colon"})
    assert "took over its files" in done.message


@pytest.mark.parametrize("stalls_in", ["_win", "copy_in"])
async def test_a_task_that_stalls_until_its_hold_is_taken_over_overwrites_nothing(site, monkeypatch, stalls_in):
    real, stalled, go_on = getattr(holds.Hold, stalls_in), asyncio.Event(), asyncio.Event()

    async def stall_once(self, *arguments):
        if not stalled.is_set():
            stalled.set()
            await go_on.wait()
        await real(self, *arguments)

    monkeypatch.setattr(holds.Hold, stalls_in, stall_once)
    monkeypatch.setattr(holds.Hold, "keep_showing_life", lambda self: asyncio.sleep(0))
    monkeypatch.setattr(holds, "_SHORTEST_SILENCE", 0)
    async with site.connect(lost_after=0) as quiet, site.connect() as cluster:
        liver = asyncio.ensure_future(quiet.submit(site.calls("liver")))
        await stalled.wait()
        lung = await submitted(site.calls("lung"), cluster)
        go_on.set()
        with pytest.raises(Rejected, match="another has taken over its files"):
            await liver
        site.open()
        assert ((await drive(lung)).outcome.state, site.delivered()) == ("succeeded", {"lung": "lung"})


async def test_a_key_that_comes_back_does_not_fetch_what_a_later_task_left(site):
    site.open()
    async with site.connect() as cluster:
        await gridjobs.arun(site.calls("liver"), on=cluster, key="liver")
        await gridjobs.arun(site.calls("colon"), on=cluster)
        with pytest.raises(JobFailed, match="not what the job left"):
            await gridjobs.arun(site.calls("liver"), on=cluster, key="liver")
    assert site.delivered() == {"liver": "liver", "colon": "colon"}


@pytest.mark.parametrize(("line", "state"), [("mkdir -p out; echo >out/$S", "succeeded"), ("echo $S >out", "failed")])
async def test_an_output_that_may_be_a_folder_is_judged_once_it_is_made(site, line, state):
    specs = [JobSpec(command=f"{site.gate}; {line}", env={"S": s}, outputs={"out": site.back / s}) for s in "abc"]
    async with site.connect() as cluster:
        runs = [await submitted(spec, cluster) for spec in specs]
        site.open()
        assert [done.outcome.state for done in await asyncio.gather(*map(drive, runs))] == [state] * 3
    assert {"a/a", "b/b", "c/c"} <= site.delivered().keys() if state == "succeeded" else not site.delivered()


async def test_a_tasks_own_attempts_and_replicas_never_conflict(site):
    spec = site.calls("liver").replace(command='echo "$GRID_REPLICA" >calls.txt; [ "$GRID_ATTEMPT" = 2 ]')
    async with site.connect() as cluster:
        outcome = await gridjobs.arun(spec, on=cluster, replicas=2, resubmit={"exit_codes": [1], "delay": 0})
    assert (len(outcome.jobs), list(site.delivered())) == (4, ["liver"])


@pytest.mark.parametrize(
    ("output", "file", "kept"), [("out/r", "out/r", 1), ("out", "out/r", 1), ("out", "out/$GRID_REPLICA", 2)]
)
async def test_a_replica_that_replaces_anothers_file_says_so(site, caplog, output, file, kept):
    spec = JobSpec(command=f'mkdir out; echo "$GRID_REPLICA" >{file}', outputs={output: site.back / output})
    async with site.connect(workdir=None, scratch=str(site.folder / "scratch")) as cluster:
        await gridjobs.arun(spec, on=cluster, replicas=2)
    assert (len(site.delivered()), "another replica wrote" in caplog.text) == (kept, kept == 1)


async def test_an_output_that_an_earlier_task_left_comes_with_a_warning(site, caplog):
    site.open()
    async with site.connect() as cluster:
        assert (await gridjobs.arun(site.calls("liver"), on=cluster)).reason == ""
        outcome = await gridjobs.arun(site.calls("lung").replace(command="true"), on=cluster)
    assert "warning: the output 'calls.txt' is older than the job" in outcome.reason
    assert "older than the job" in caplog.text


async def test_a_folder_that_also_holds_an_earlier_tasks_files_comes_with_a_warning(site):
    async def run(*names):
        line = "mkdir -p plots; " + "; ".join(f"echo $$ >'plots/{name}'" for name in names)
        spec = site.calls("liver").replace(command=line, outputs={"plots": site.back / "plots"})
        return (await gridjobs.arun(spec, on=cluster)).reason

    async with site.connect() as cluster:
        assert [await run("a 1", "b"), await run("a 1", "b")] == ["", ""]
        assert "'plots' also holds files that are older than the job: 1 of 3" in await run("b", "c" * 40)


async def test_two_tasks_cannot_deliver_to_one_file(site):
    def spec(sample):
        return site.calls(sample).replace(outputs={"calls.txt": site.back / "model.txt"})

    async with site.connect(scratch=str(site.work)) as cluster:
        runs = [await submitted(spec(s), cluster, None, None, Turn(label=f"fit[{s}]")) for s in ("liver", "lung")]
        site.open()
        first, second = [await drive(run) for run in runs]
        assert (first.outcome.state, site.delivered()) == ("succeeded", {"model.txt": "liver"})
        assert "fit[lung] and fit[liver] both have" in second.message
        # One after the other it is meant, unless they are of one mapping.
        await drive(await submitted(spec("skin"), cluster, None, None, Turn(label="a", siblings="fit")))
        with pytest.raises(Rejected, match="b and a both have"):
            await submitted(spec("colon"), cluster, None, None, Turn(label="b", siblings="fit"))
        assert (site.delivered(), len(await cluster.jobs())) == ({"model.txt": "skin"}, 3)


async def test_a_job_is_finished_by_the_spec_that_it_was_submitted_with(site, store, log):
    async with site.connect(scratch=str(site.work)) as cluster:
        await submitted(site.calls("liver"), cluster, None, store)
        site.open()
        done = await drive(
            Run(site.calls("lung", "renamed.txt"), {"site": client_of(cluster)}, None, store, reporter=log)
        )
    assert (done.outcome.state, site.delivered()) == ("succeeded", {"liver": "liver"})
    assert "has changed since job" in log


@pytest.mark.parametrize("landed", [True, False])
async def test_a_submit_that_never_reported_back_keeps_its_spec_only_if_it_landed(site, store, landed):
    site.open()
    store.die_at, store.die_after_saving = (2, False) if landed else (1, True)
    async with site.connect(scratch=str(site.work)) as cluster:
        with pytest.raises(ProcessLookupError):
            await submitted(site.calls("liver"), cluster, None, store)
        store.die_at = None
        await drive(Run(site.calls("lung"), {"site": client_of(cluster)}, None, store))
    assert site.delivered() == ({"liver": "liver"} if landed else {"lung": "lung"})


async def test_elements_of_an_old_sheet_are_never_mixed_with_those_of_a_new_one(site, store, log):
    def run(*samples):
        line = '[ "$S$GRID_ATTEMPT" != lung1 ] && echo "\\"$S\\"" >"$GRID_RESULT"'
        options = RunOptions(resubmit={"exit_codes": [1], "delay": 0})
        return Run(
            JobSpec(command=line, array=[{"S": s} for s in samples]),
            {"site": client_of(cluster)},
            options,
            store,
            None,
            log,
        )

    async with site.connect() as cluster:
        await run("liver", "lung").advance()
        assert (await drive(run("skin", "liver", "lung"))).outcome.result == ["skin", "liver", "lung"]
    assert "starts over" in log


async def test_data_that_changes_at_every_visit_is_an_error_and_no_endless_loop(fake, store):
    fake.play(elements={1: {"cause": "node_failure"}}, times=9)
    options = RunOptions(resubmit={"delay": 0})

    async def visits():
        news = None
        for visit in range(9):
            run = Run(
                JobSpec(command="x", array=2, env={"NOW": visit}), {"site": client_of(fake.connect())}, options, store
            )
            news = await watch(await run.advance(news), run.clusters, run.reporter)

    with pytest.raises(InvalidSpec, match="must stay the same"):
        await visits()
    assert len(fake.jobs) == 2


def test_holds_and_deliveries_of_version_1_open_whole():
    stored = json.loads((GOLDEN / "holds.json").read_text())
    for kind in (Holder, Clash, Delivery):
        assert kind.model_validate(stored[kind.__name__]).model_dump(mode="json") == stored[kind.__name__]
    entry = Declared("in/reads.txt", {"in/reads.txt": "ab12"})
    assert [entry_name("ID", entry, is_output=flag).text for flag in (False, True)] == stored["names"]
    assert os.path.basename(FOLDER) == "holds1"


async def test_a_job_that_lands_while_its_inputs_meet_a_full_disk_is_adopted(fake, monkeypatch, tmp_path):
    from gridjobs.testing.fake import FakeBackend

    async def stage_in(backend, job):
        await backend.submit(job)  # The request of a process that was killed.
        raise gridjobs.Rejected("the disk is full")

    monkeypatch.setattr(FakeBackend, "stage_in", stage_in)
    (tmp_path / "reads").touch()
    async with fake.connect() as cluster:
        handle = await cluster.submit(gridjobs.JobSpec(command="true", inputs=[str(tmp_path / "reads")]), "key")
    assert [job.id for job in fake.jobs] == [handle.id]


def test_what_only_a_failed_element_can_have_left_stays_on_the_cluster(tmp_path):
    line = """case $GRID_ARRAY_INDEX in
        0) echo whole >good; true >empty; echo half >grown ;; 1) echo half >partial; echo more >>grown; exit 1 ;;
    esac"""
    outputs = [f"{tmp_path}/home/{name}" for name in ("good", "empty", "grown", "partial")]
    with pytest.raises(gridjobs.JobFailed):
        gridjobs.run(JobSpec(command=line, array=2, max_parallel=1, outputs=outputs), on=f"local://{tmp_path}/state")
    assert {path.name: path.read_text() for path in (tmp_path / "home").iterdir()} == {"good": "whole\n"}
