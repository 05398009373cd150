import csv
import io
import pickle
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

import gridjobs
from gridjobs import ElementStatus, InvalidSpec, JobHandle, JobSpec, JobState, JobStatus
from gridjobs.client.output import MAX_LINE_BYTES, split_lines
from gridjobs.model.array import Array, format_indices, parse_indices
from gridjobs.model.capacity import same_card
from gridjobs.model.handle import JobRef
from gridjobs.model.identity import fingerprint_of, job_name, slug, split_job_name, token_of
from gridjobs.model.units import Size, format_duration, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "mib"), [("8G", 8192), ("8gb", 8192), ("1.5 GiB", 1536), (" 512m ", 512), ("1T", 2**20), ("1k", 1)]
)
def test_sizes_as_people_type_them(text, mib):
    assert parse_size(text).mib == mib


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("90m", 90), ("1h30m", 90), ("01:30:00", 90), ("1-12:00:00", 2160), ("1.5 hours", 90), ("2 Days 1 min", 2881)],
)
def test_durations_as_people_type_them(text, minutes):
    assert parse_duration(text) == timedelta(minutes=minutes)


@given(st.integers(1, 2**60))
def test_sizes_round_trip(size):
    assert parse_size(str(Size(size))) == size


@given(st.timedeltas(timedelta(seconds=1), timedelta(days=3650)))
def test_durations_round_trip(duration):
    assert parse_duration(format_duration(duration)) == duration


@given(st.sets(st.integers(0, 300), max_size=60))
def test_indices_round_trip(indices):
    assert parse_indices(format_indices(indices)) == tuple(sorted(indices))
    array = Array.parse(sorted(indices))
    assert Array.parse(array.to_json()) == array


@given(st.text("0123456789:-., gmhdiB%\n", max_size=12), st.sampled_from(["memory", "time_limit", "array"]))
def test_any_text_is_read_or_refused_by_name(text, field):
    try:
        spec = JobSpec(**{field: text})
    except InvalidSpec as error:
        assert field in str(error)  # noqa: PT017
    else:
        assert JobSpec(**spec.to_dict()) == spec


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"memory": "lots"}, "memory: 'lots' is not a size; .*'8G'"),
        ({"memory": 8}, "memory: 8 is not a size"),
        ({"time_limit": "02:30"}, "not a clear duration; .*'1h30m'"),
        ({"time_limit": 90}, "not a clear duration"),
        ({"memroy": "8G"}, "unknown field 'memroy'; did you mean 'memory'"),
        ({"memroy": None}, "unknown field 'memroy'"),
        ({"cpus": 0}, "cpus: .*greater than or equal to 1"),
        ({"gpus": True}, "gpus: expected a number"),
        ({"command": "a", "script": "b"}, "only one of command and script"),
        ({"command": " "}, "command: is empty"),
        ({"command": "a\0"}, "NUL"),
        ({"command": "x" * 200_000}, "the limit is 128,000"),
        ({"args": "a b"}, "args: expected a list"),
        ({"name": "a\n#SBATCH --x"}, "line break"),
        ({"env": {"A-B": "1"}}, "'A-B' is not a variable name"),
        ({"env": {"A": None}}, "the value of A"),
        ({"array": "0-9%2"}, "max_parallel"),
        ({"array": "10"}, "ambiguous"),
        ({"array": "0-999999999999"}, "at most 100,000"),
        ({"array": range(10**12)}, "at most 100,000"),
        ({"array": [1, 1]}, "given twice"),
        ({"array": ["a.fastq"]}, "give rows"),
        ({"tasks": 1, "nodes": 2}, "cannot span"),
        ({"inputs": ["/a/x", "/b/x"]}, "no name of its own"),
        ({"options": {"slurm": {"x": object()}}}, "plain JSON"),
    ],
)
def test_a_bad_spec_names_its_cause(fields, message):
    with pytest.raises(InvalidSpec, match=message):
        JobSpec(**fields)


def test_files_as_people_save_them():
    assert JobSpec(script="\ufeff\r\n#!/bin/sh\r\necho\r\n") == JobSpec(script="#!/bin/sh\necho\n")
    rows = list(csv.DictReader(io.StringIO("\ufeffsample, lane\r\na,1\r\n")))
    assert JobSpec(array=rows).array.rows == {0: {"sample": "a", "lane": "1"}}
    assert JobSpec(command=["cp", Path("/a"), 3], cpus="4", env={"N": 1}).to_dict() == {
        "command": ["cp", "/a", "3"],
        "env": {"N": "1"},
        "cpus": 4,
    }


def test_a_secret_is_shown_nowhere_and_does_not_change_the_job():
    spec = JobSpec(command="x", secrets={"T": "hunter22"})
    assert "hunter22" not in f"{spec!r}{spec}{spec.to_dict()}"
    assert fingerprint_of(spec) == fingerprint_of(spec.replace(secrets={"T": "rotated"}))
    with pytest.raises(InvalidSpec) as error:
        JobSpec(secrets={"T": "hunter22\0"})
    assert "hunter22" not in str(error.value)


def test_defaults_lie_under_the_spec():
    site = {"memory": "1G", "env": {"A": "1", "B": "1"}, "setup": "site", "options": {"slurm": {"qos": "low"}}}
    spec = JobSpec(command="x", env={"B": "2"}, setup="own", options={"slurm": {"nice": 1}}).over(site)
    assert (str(spec.memory), spec.env, spec.setup) == ("1G", {"A": "1", "B": "2"}, ("site", "own"))
    assert spec.options == {"slurm": {"qos": "low", "nice": 1}}


@given(st.text(min_size=1), st.text(), st.sets(st.integers(0, 50)))
def test_handles_round_trip_and_are_safe_in_a_shell(native_id, value, indices):
    ref = JobRef(native_id, "g1x", tuple(sorted(indices))).having(out=value)
    handle = JobHandle("slurm", (ref, JobRef("2")))
    assert JobHandle.parse(str(handle)) == handle
    assert not set(str(handle)) & set(" ;&|$`'\"\\*?<>()#!\n")


@pytest.mark.parametrize(("text", "message"), [("41", "attach"), ("grid9:a:1", "newer"), ("grid1:a:1,x", "damaged")])
def test_a_bad_handle_is_refused(text, message):
    with pytest.raises(InvalidSpec, match=message):
        JobHandle.parse(text)


@given(st.text(min_size=1, max_size=100), st.text(min_size=1))
def test_names_are_legal_and_come_apart_again(name, key):
    token = token_of(key)
    strict = job_name(name, token, "abcdef", length=63, strict=True)
    assert len(strict) <= 63
    assert strict[0].isalpha()
    assert set(strict) <= set("abcdefghijklmnopqrstuvwxyz0123456789-")
    assert split_job_name(strict)[1:] == (token, "abcdef")
    assert split_job_name(job_name(name, token, "abcdef")) == (name, token, "abcdef")


def test_legal_labels_pass_and_others_stay_distinct():
    uuid = "123e4567-e89b-12d3-a456-426614174000"
    assert slug(uuid) == uuid
    texts = ["A.b", "a.B", "a-b", "x" * 70 + "1", "x" * 70 + "2", "雪"]
    assert len({slug(text) for text in texts}) == len(texts)
    assert all(0 < len(slug(text)) <= 63 and slug(slug(text)) == slug(text) for text in texts)


@pytest.mark.parametrize(
    ("wanted", "offered", "same"),
    [
        ("A100", "nvidia-a100", True),
        ("nvidia-tesla-a100", "A100-SXM4-80GB", True),
        ("a100_80gb", "NVIDIA A100 80GB", True),
        ("RTX4090", "GeForce RTX 4090", True),
        ("A10", "A100", False),
        ("A100", "A10", False),
        ("L4", "nvidia-l40s", False),
        ("a100-80gb", "a100", False),
    ],
)
def test_card_names(wanted, offered, same):
    assert same_card(wanted, offered) is same


@pytest.mark.parametrize(
    ("states", "overall"),
    [
        ("queued queued", "queued"),
        ("failed queued", "running"),
        ("succeeded lost", "lost"),
        ("cancelled failed succeeded", "failed"),
        ("succeeded succeeded", "succeeded"),
    ],
)
def test_an_array_ends_with_its_last_element(states, overall):
    elements = {index: ElementStatus(state=JobState(state)) for index, state in enumerate(states.split())}
    assert JobStatus.of_array(JobHandle("x"), elements).state == overall


@given(st.lists(st.sampled_from([b"a", b"\n", b"\r\n", "é".encode(), b"\xff"])), st.integers(1, 5))
def test_lines_do_not_depend_on_where_output_is_cut(pieces, step):
    data, lines, rest = b"".join(pieces), [], b""
    for start in range(0, len(data) + 1, step):
        found, rest = split_lines(rest + data[start : start + step], last=start + step > len(data))
        lines += found
    assert lines == data.decode(errors="replace").splitlines()


def test_an_endless_line_is_passed_on_in_whole_characters():
    lines, rest = split_lines("é".encode() * MAX_LINE_BYTES + b"\xc3", last=False)
    assert (lines, rest) == (["é" * MAX_LINE_BYTES], b"\xc3")


def test_the_public_names_exist_and_errors_can_be_pickled():
    assert all(getattr(gridjobs, name).__name__ == name for name in gridjobs.__all__)
    outcome = gridjobs.Outcome(state=JobState.FAILED, handle=JobHandle("x"))
    assert pickle.loads(pickle.dumps(gridjobs.JobFailed("no", outcome))).outcome == outcome
