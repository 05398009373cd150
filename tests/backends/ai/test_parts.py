"""The pure parts, and the cases that a one-node Ray head cannot show."""

import json
import subprocess

import pytest
from hypothesis import given, settings, strategies as st

import gridjobs
from gridjobs import InvalidSettings, InvalidSpec, JobHandle, JobSpec, JobState, JobStatus, Unavailable
from gridjobs.backend import Submission
from gridjobs.backends.octopus.request import quantity
from gridjobs.backends.ray.nodes import Node, capacity_of, fitted
from gridjobs.backends.ray.request import request_for
from gridjobs.backends.ray.status import status_of
from gridjobs.families.web import logs
from gridjobs.families.web.listed import scan
from gridjobs.families.web.many_requests import answers
from gridjobs.families.web.replies import count, moment
from gridjobs.families.web.shell import escaped, explained
from gridjobs.model.handle import JobRef
from tests.support.common import GOLDEN

NODES = [
    Node("head", {"CPU": 2, "memory": 2**33}, None),
    Node("a", {"CPU": 8, "GPU": 4, "accelerator_type:A100": 1}, "A100"),
    Node("b", {"CPU": 8, "GPU": 4, "accelerator_type:A100": 1}, "A100"),
    Node("c", {"CPU": 8, "GPU": 1}, "A10G"),
    Node("d", {"CPU": 8, "GPU": 8}, None),
]


def fit(avoid=(), **fields):
    job = Submission(spec=JobSpec(command="true", **fields), token="t", fingerprint="f", avoid_nodes=avoid)
    request = fitted(request_for(job), job, NODES, autoscaling=False)
    return request.get("entrypoint_resources"), request.get("entrypoint_label_selector")


@settings(max_examples=40)
@given(st.text(st.sampled_from("$'\"\\%`!#\n 07c{}é雪\t") | st.characters(codec="utf-8", min_codepoint=1)))
def test_any_script_survives_as_one_line(text):
    line = escaped(text)
    assert not set(line) & set("$'\"`\n")
    for shell in ("sh", "bash"):
        assert subprocess.run([shell, "-c", f"printf %b '{line}'"], capture_output=True).stdout == text.encode()


@given(st.none() | st.text() | st.integers() | st.floats() | st.lists(st.none()))
def test_odd_numbers_are_unknown_and_never_a_crash(value):
    assert count(value) is None or count(value) >= 0
    assert moment(value) is None or moment(value).year >= 1970
    assert quantity(value) is None or quantity(value) >= 0


def test_kubernetes_quantities():
    assert [quantity(text) for text in ("2", "2500m", "1.5Gi", "3k", "lots")] == [2, 2, 3 * 2**29, 3000, None]


@pytest.mark.parametrize("second", [([{"id": "d"}], 3), ([{"id": "a"}, {"id": "b"}], 4)], ids=["shrunk", "repeated"])
async def test_a_listing_that_may_have_skipped_a_job_is_an_error(second):
    async def page(number):
        return second if number else ([{"id": "a"}, {"id": "b"}], 4)

    with pytest.raises(Unavailable, match="changed"):
        _ = [rows async for rows in scan(page, lambda row: row["id"])]


async def test_a_listing_that_shrinks_is_still_read_to_its_end():
    pages = [("ab", 5), ("de", 4), ("f", 4), ("", 4)]

    async def page(number):
        return [{"id": name} for name in pages[number][0]], pages[number][1]

    listing = scan(page, lambda row: row["id"])
    assert [row["id"] for _ in pages for row in await anext(listing)] == list("abdef")
    with pytest.raises(Unavailable, match="changed"):
        await anext(listing)


async def test_an_outage_amid_many_requests_spares_the_rest():
    asked = []

    async def ask(item):
        asked.append(item)
        raise Unavailable("down")

    assert [str(error) for error in (await answers(ask, range(1000))).values()] == ["down"] * 1000
    assert len(set(asked)) < 30


async def test_a_request_is_not_repeated_sooner_than_the_platform_allows():
    asked = []

    async def ask(item):
        asked.append(item)
        raise Unavailable("slow down", retry_after=60)

    assert (await answers(ask, ["a"]))["a"].retry_after == 60
    assert asked == ["a"]


async def test_a_long_log_is_downloaded_once_and_then_checked_for_more(monkeypatch):
    monkeypatch.setattr(logs, "CHUNK_BYTES", 2)
    versions = [b"abcdefgh", b"abcdefg"]

    async def fetch(ref):
        return versions.pop(), 0

    whole = logs.WholeLogs(fetch)
    chunks = [await whole.read(JobRef("1"), None)]
    while chunks[-1].more:
        chunks.append(await whole.read(JobRef("1"), chunks[-1].cursor))
    assert [chunk.data for chunk in chunks] == [b"ab", b"cd", b"ef", b"g", b"h"]


def test_ray_gets_its_own_name_for_a_card():
    assert fit(gpus=1, gpu_type="nvidia-a100") == ({"accelerator_type:A100": 0.001}, None)
    assert fit(gpus=1, gpu_type="a10g") == (None, {"ray.io/accelerator-type": "A10G"})
    with pytest.raises(gridjobs.Rejected, match="has unnamed cards, not A10"):
        fit(gpus=1, gpu_type="A10")


def test_ray_avoids_a_bad_node_only_while_another_fits():
    assert fit(("a",), gpus=1, gpu_type="a100")[1] == {"ray.io/node-id": "!in(a)"}
    assert fit(("a", "b"), gpus=1, gpu_type="a100")[1] is None


def test_ray_capacity_is_unknown_where_usage_is_not_reported():
    usage = {"a": {"GPU": [1.5, 4]}, "b": {"GPU": [0.5, 4]}}
    pools = capacity_of(NODES, usage, autoscaling=False).pools
    assert [(pool.gpus, pool.free_gpus) for pool in pools] == [(0, None), (8, 5), (1, None), (8, None)]
    large = JobSpec(gpus=16, gpu_type="h100")
    assert capacity_of(NODES, usage, autoscaling=False).misfit(large)
    growing = capacity_of(NODES, usage, autoscaling=True)
    assert (growing.misfit(large), growing.room_for(large)) == (None, None)


@pytest.mark.parametrize(
    ("record", "state", "cause"),
    [
        ({"status": "HIBERNATING"}, "queued", None),
        ({"status": "FAILED", "error_type": "JOB_SUPERVISOR_ACTOR_START_TIMEOUT"}, "failed", "never_started"),
        ({"status": "FAILED", "message": "The actor is dead because its node has died."}, "failed", "node_failure"),
        ({"status": "FAILED", "message": "killed due to the node running low on memory"}, "failed", "out_of_memory"),
        ({"status": "FAILED", "message": "low on memory", "driver_exit_code": 1}, "failed", "exit_code"),
    ],
)
def test_rays_records_become_statuses(record, state, cause):
    status = status_of(JobHandle("ray"), record, "")
    assert (status.state, status.cause) == (state, cause)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"options": {"ray": {"runtime_env": {"working_dir": "./src"}}}}, "uploads nothing"),
        ({"options": {"ray": {"runtime_env": {"env_vars": {"A": None}}}}}, "env_vars"),
        ({"options": {"ray": {"resource": {}}}}, "did you mean 'resources'"),
        ({"labels": {"job_name": "x"}}, "sets the label"),
        ({"env": {"A": "x" * 70_000}}, "limit is 120,000"),
    ],
)
def test_ray_refuses_bad_input_before_sending(fields, words):
    with pytest.raises(InvalidSpec, match=words):
        gridjobs.connect("ray+http://127.0.0.1:1").render(JobSpec(command="true", **fields))


def test_ray_takes_one_source_of_a_token():
    with pytest.raises(InvalidSettings, match="only one"):
        gridjobs.connect("ray+http://127.0.0.1:1", token="a", token_file="b")


def test_the_marks_that_running_jobs_carry_never_change():
    golden = json.loads((GOLDEN / "ai_clusters.json").read_text())
    request = gridjobs.connect("ray+http://127.0.0.1:1").render(JobSpec(command="true", name="Train"))
    assert {name: request[name] for name in ("submission_id", "entrypoint", "metadata")} == golden["ray"]
    failure = JobStatus(handle=JobHandle("octopus"), state=JobState.FAILED)
    assert explained(failure, golden["exit line"].encode()).exit_code == 3
