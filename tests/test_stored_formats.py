"""What a release has stored must open in every later one. Add golden files; never change one."""

import json
import linecache
import runpy

import pytest

from gridjobs import GridError, JobHandle, JobSpec, Outcome, Rejected
from gridjobs.client.targets import client_of
from gridjobs.launch.result import read_result
from gridjobs.lifecycle.policy import RunOptions
from gridjobs.lifecycle.record import Record, Turn
from gridjobs.lifecycle.run import Run
from gridjobs.lifecycle.standalone import drive
from gridjobs.lifecycle.steps import News, Wait
from gridjobs.lifecycle.waiting import Progress
from gridjobs.model.identity import fingerprint_of, job_name, slug, token_of
from gridjobs.shipping.calls import as_first_released
from gridjobs.shipping.functions import function_spec, module_spec
from gridjobs.testing.fake import FakeBackend
from tests.support.common import GOLDEN

STORED = json.loads((GOLDEN / "core-v1.json").read_text())


@pytest.mark.parametrize("case", json.loads((GOLDEN / "identity.json").read_text()))
def test_a_key_gives_the_same_job_name_for_ever(case):
    spec = JobSpec(**case["spec"])
    marks = spec.name or "job", token_of(case["key"], case["part"]), fingerprint_of(spec)
    assert job_name(*marks) == case["name"]
    assert job_name(*marks, length=36, strict=True) == case["strict_name"]
    assert slug(case["key"]) == case["slug"]


def test_a_handle_and_a_result_of_version_1():
    text = "grid1:slurm:41,@k=g1aaaaaaaaaaaaaa,@i=1-5:2,out=/a%20b/%25j.out+42"
    handle = JobHandle.parse(text)
    assert (handle.ids, handle.refs[0].indices, handle.refs[0].get("out")) == (["41", "42"], (1, 3, 5), "/a b/%j.out")
    assert str(handle) == text
    assert read_result(b'[gridjobs result 1] {"a": 1}\n[gridjobs result 1 end] 8\n') == {"a": 1}


@pytest.mark.parametrize("kind", [Record, Wait, News, Progress, Outcome])
def test_version_1_opens_whole(kind):
    stored = STORED[kind.__name__.lower()]
    assert kind.from_dict(stored).to_dict() == stored


@pytest.mark.parametrize("kind", [Record, Wait, News])
def test_a_later_version_is_refused(kind):
    with pytest.raises(GridError, match="newer gridjobs"):
        kind.from_dict({**STORED[kind.__name__.lower()], "version": 99})


async def test_a_task_goes_on_from_a_record_of_version_1(fake, store):
    spec = JobSpec(command="align", array="1-5:2")
    fake.play(result=8, times=2)
    for array in ("1-5:2", [3]):
        await fake.connect().submit(spec.replace(array=array))
    await store.save(STORED["record"])
    done = await drive(
        Run(spec, {"site": client_of(fake.connect())}, store=store, turn=Turn(try_id="1", generation="0"))
    )
    assert (done.outcome.result, len(fake.jobs)) == ([7, 8, 7], 2)


async def test_the_keys_of_later_attempts_are_fixed(fake, store):
    fake.play(elements={1: {"cause": "out_of_memory"}})
    options = RunOptions(key="k", resubmit=True, replicas=2)
    spec, keys = JobSpec(command="x", array=2, memory="1G"), []
    for generation in "01":
        await drive(Run(spec, {"site": client_of(fake.connect())}, options, store, Turn(generation=generation)))
        keys += [job["key"] for job in (await store.load())["jobs"]]
    assert keys == ["k", "k/r1", "k/a2/e1", "k/c1", "k/c1/r1"]


async def test_a_job_under_way_in_a_record_of_version_1_gets_its_outputs_by_todays_spec(fake, store, monkeypatch):
    fetched = []

    async def stage_out(self, ref, spec):
        fetched.append(spec.outputs)

    monkeypatch.setattr(FakeBackend, "stage_out", stage_out)
    spec = JobSpec(command="align", array="1-5:2", outputs={"out": "results"})
    for array in ("1-5:2", [3]):
        await fake.connect().submit(spec.replace(array=array))
    await store.save(STORED["record"])
    await drive(Run(spec, {"site": client_of(fake.connect())}, store=store, turn=Turn(try_id="1", generation="0")))
    assert (fetched, (await store.load())["version"]) == ([{"out": "results"}], 2)


def test_a_record_of_version_2_opens_whole():
    stored = json.loads((GOLDEN / "record-v2.json").read_text())
    record = Record.from_dict(stored)
    assert record.to_dict() == stored
    assert record.ending_of(record.jobs[0]).outputs == {"calls.txt": "liver.txt"}


def _function(tmp_path, text):
    (tmp_path / "flow.py").write_text(text)
    linecache.clearcache()
    return function_spec(runpy.run_path(str(tmp_path / "flow.py"))["fit"], [1])


async def test_a_comment_does_not_make_a_function_another_job(fake, tmp_path):
    source = 'def fit(x):\n    text = """\n# kept\n\n"""\n    return x\n'
    commented = "# a comment\n\n" + source.replace("    return", "    # another\n\n    return")
    cluster = fake.connect()
    for make in (lambda text: _function(tmp_path, text), lambda text: module_spec(text, "flow.py", "fit", [1])):
        handle = await cluster.submit(make(source), key := f"key{len(fake.jobs)}")
        assert await cluster.submit(make(commented), key) == handle
        for changed in (source.replace("# kept", "# other"), source.replace("\n\n", "\n"), source + "    pass\n"):
            with pytest.raises(Rejected, match="another spec"):
                await cluster.submit(make(changed), key)


async def test_an_unchanged_function_finds_the_job_that_the_release_started(fake, tmp_path):
    spec = _function(tmp_path, "import os\n\n\ndef fit(x):\n    # twice\n    return 2 * x\n")
    released = as_first_released(spec)
    assert fingerprint_of(released) == "6r6hgx"
    handle = await fake.connect().submit(released, "key")
    assert (await fake.connect().submit(spec, "key"), len(fake.jobs)) == (handle, 1)
