"""Reading a pack's log, also one that is cut, and how elements are laid out."""

import json

import pytest
from hypothesis import given, strategies as st

import gridjobs
from gridjobs import Cause, ElementStatus, JobHandle, JobSpec, JobState
from gridjobs.client import submitter
from gridjobs.client.packs import layout, verdicts
from gridjobs.client.targets import client_of
from gridjobs.launch.pack_log import PackLog, by_element
from gridjobs.model import JobRef
from gridjobs.testing import FakeCluster
from tests.support.common import GOLDEN

STORED = json.loads((GOLDEN / "pack.json").read_text())
HANDLE = JobHandle.parse(STORED["handle"])
(PLACE,) = layout.places(HANDLE).values()
LINES = [f"{line}\n".encode() for line in STORED["log"]]
SUCCEEDED = ElementStatus(state=JobState.SUCCEEDED, exit_code=0)


def judge(lines, job=SUCCEEDED, place=PLACE):
    log = PackLog(place.ref.token)
    for line in lines:
        log.feed(line)
    ended = {index: verdicts.of_end(end, log.begun[index], job) for index, end in log.ended.items()}
    return verdicts.at_the_end(place, job, log, ended)


def gist(items):
    return {str(index): [item.state, item.cause, item.exit_code, item.result] for index, item in items.items()}


def failed(cause):
    return ElementStatus(state=JobState.FAILED, cause=cause)


def upto(text):
    return LINES[: next(place for place, line in enumerate(LINES) if text.encode() in line) + 1]


@given(st.lists(st.integers(0, len(b"".join(LINES)))))
def test_the_stored_form_reads_the_same_wherever_it_is_cut(cuts):
    data, edges = b"".join(LINES), [0, *sorted(cuts), None]
    assert gist(judge(data[start:end] for start, end in zip(edges, edges[1:], strict=False))) == STORED["elements"]  # noqa: RUF007


@given(st.sets(st.integers(0, len(LINES) - 1)), st.lists(st.binary(max_size=40), max_size=3))
def test_missing_lines_and_noise_never_give_a_wrong_success(missing, noise):
    lines = [line for place, line in enumerate(LINES) if place not in missing]
    for index, item in gist(judge([*(junk + b"\n" for junk in noise), *lines])).items():
        assert item[0] != "succeeded" or item == STORED["elements"][index]


def test_the_stored_output():
    lines = [line for line in STORED["log"] if not line.startswith("[gridjobs")]
    assert list(map(list, by_element(lines, {}, 1000))) == STORED["output"]


def test_where_only_the_last_line_is_kept_it_tells_all_but_results():
    items = judge([LINES[-1].replace(b"done 5 1", b"done 5 0")])
    assert [item.cause for item in items.values()] == [None, Cause.EXIT_CODE, None, Cause.SIGNAL, Cause.TIME_LIMIT]
    assert "use smaller packs" in judge(LINES[-1:])[2].reason


def test_another_jobs_log_tells_nothing():
    assert {item.state for item in judge(line.replace(b"g1a", b"g1b") for line in LINES).values()} == {"lost"}


def test_at_the_time_limit_only_one_that_had_the_whole_job_is_to_blame():
    first, later = (judge(upto(f"/{index}] begin"), failed(Cause.TIME_LIMIT)) for index in (2, 6))
    assert [item.reason == verdicts.OUT_OF_TIME for item in first.values()] == [False, True, True, True, True]
    assert [item.reason == verdicts.OUT_OF_TIME for item in later.values()] == [False, False, True, True, True]


def test_memory_is_blamed_on_the_element_that_was_killed():
    items = judge(LINES, failed(Cause.OUT_OF_MEMORY))
    assert [index for index, item in items.items() if item.cause is Cause.OUT_OF_MEMORY] == [8]


def test_a_memory_kill_that_no_end_explains_leaves_no_success():
    hidden = [line.replace(b"- -9", b"- 0") for line in LINES]
    second = [*LINES, b"slurmstepd-lab1: error: Detected 2 oom_kill events in StepId=41.batch.\n"]
    for lines in (hidden, second):
        assert {item.cause for item in judge(lines, failed(Cause.OUT_OF_MEMORY)).values()} == {Cause.OUT_OF_MEMORY}


def test_a_lost_job_may_yet_run_the_rest():
    items = judge(upto("/2] end 11"), ElementStatus(state=JobState.LOST))
    assert [item.state for item in items.values()] == ["succeeded", *["lost"] * 4]


def test_no_success_outlives_a_job_whose_outputs_were_never_copied():
    place = layout.Place(PLACE.ref.having(uploads="1"), 0, PLACE.elements, 1)
    assert JobState.SUCCEEDED not in {item.state for item in judge(LINES, failed(Cause.PREEMPTED), place).values()}


@given(st.sets(st.integers(0, 300), min_size=1), st.integers(1, 40), st.integers(1, 5))
def test_a_handle_knows_where_each_element_is(indices, size, most):
    backend, spec = client_of(FakeCluster().connect()).backend, JobSpec(command="x", array=list(indices))
    order = submitter.Order(spec=spec, key="k", pack=layout.Layout(size))
    jobs = submitter.submissions(backend, order, spec, most)
    refs = [layout.marked(JobRef(job.token, indices=job.spec.array.indices), job.pack, uploads=False) for job in jobs]
    handle = JobHandle.parse(str(JobHandle("fake", tuple(refs))))
    assert [layout.locate(handle, index)[1] for index in sorted(indices)] == [n // size for n in range(len(indices))]
    assert max(len(ref.indices) for ref in refs) <= most


@pytest.mark.parametrize("pack", [30, 1000])
def test_packs_of_large_rows_stay_within_the_size_of_a_script(pack):
    cluster = client_of(gridjobs.connect("slurm://"))
    spec = JobSpec(command="x", array=[{"A": "'" * 9000 + "\n" * 3000}] * 100)
    jobs = cluster.drafts(spec, layout.lay_out(cluster.backend, spec, pack, 1))
    assert [index for job in jobs for index in job.pack.elements.indices] == list(range(100))
    assert all(map(cluster.backend.render, jobs))
