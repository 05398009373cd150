"""What is sent to Grid Engine and HTCondor, and how their words are read. No server is needed."""

import json

import pytest
from hypothesis import given, strategies as st

import gridjobs
from gridjobs import GridError, InvalidSettings, InvalidSpec, JobSpec, Unavailable, Unsupported
from gridjobs.backends.grid_engine import decode as grid_engine, options
from gridjobs.backends.htcondor import decode as htcondor
from gridjobs.families.batch import notes, seals
from gridjobs.model import JobHandle
from tests.support.common import GOLDEN

BY_POSITION = {"htcondor": {"environment": "P=$(Process)"}}


def rendered(url, settings=None, **fields):
    with gridjobs.connect_blocking(url, **(settings or {})) as cluster:
        return cluster.render(JobSpec(**fields))


def qsub(settings=None, **fields):
    return " ".join(rendered("gridengine://", settings, **fields)["command"])


def test_defaults_lie_under_a_scripts_lines_and_those_under_options_and_fields():
    site = {"defaults": {"partition": "site.q", "memory": "1G", "options": {"gridengine": {"P": "site", "p": -5}}}}
    script = "\ufeff#!/bin/sh\r\n#$ -q own.q -P own\r\n#$ -l h_rt=600,h_vmem=2g -soft -l fast\r\ntrue\r\n"
    words = qsub(site, script=script, time_limit="1h", options={"gridengine": {"l": {"h_stack": "256M"}}})
    for part in ("-q own.q", "-P own", "-p -5", "-l h_rt=3600", "-l h_vmem=2g", "-l h_stack=256M", "-soft -l fast"):
        assert f" {part}" in words


def test_memory_and_cards_are_asked_for_each_slot_by_the_sites_names():
    names = {"parallel_environment": "threads", "memory_resource": "mem_free", "gpu_resource": "gpus"}
    words = qsub(names, command="true", cpus=4, memory="8G", gpus=1)
    assert all(part in words for part in ("-pe threads 4", f"-l mem_free={2**31}", "-l gpus=0.25"))
    assert "-pe mpi4 8" in qsub({"multi_node_environment": "mpi{slots}"}, command="true", nodes=2, tasks=8)


@pytest.mark.parametrize(("array", "tasks"), [("1-9:2", "1-9:2"), (3, "1-3:1"), ([2, 5, 6], "1-3:1"), ([7], "7-7:1")])
def test_any_indices_become_a_range_that_grid_engine_takes(array, tasks):
    assert f"-t {tasks}" in qsub(command="true", array=array)


@pytest.mark.parametrize(
    ("url", "fields", "error", "words"),
    [
        ("gridengine://", {"script": "#$ \u2013l h_rt=1\n"}, InvalidSpec, "line 1.*not an option"),
        ("gridengine://", {"script": "\n#$ -N 'open\n"}, InvalidSpec, "line 2"),
        ("gridengine://", {"script": "#$ -v PATH\n"}, InvalidSpec, "give PATH in env"),
        ("gridengine://", {"script": "#$ -o $HOSTNAME.log\n"}, InvalidSpec, "a log's name"),
        ("gridengine://", {"command": "true", "nodes": 2}, Unsupported, "multi_node_environment"),
        ("gridengine://", {"command": "true", "gpus": 1, "gpu_type": "a100"}, Unsupported, "gpu_type_resource"),
        ("htcondor://", {"command": "true", "workdir": "/a/$(b)"}, InvalidSpec, "macro"),
        ("htcondor://", {"command": "true", "options": {"htcondor": {"Queue": 2}}}, InvalidSpec, "see array"),
        ("htcondor://", {"command": "true", "options": {"htcondor": {"rank": "1\nqueue"}}}, InvalidSpec, "one line"),
        ("htcondor://", {"script": "#$ -t 1-2\ntrue"}, InvalidSpec, "HTCondor does not read"),
        ("gridengine://", {"script": "#SBATCH --array=1-2\ntrue"}, InvalidSpec, "Grid Engine does not read"),
        ("htcondor://", {"command": "true", "array": 2, "options": BY_POSITION}, InvalidSpec, "uses Process"),
        ("htcondor://host", {"command": "true"}, InvalidSettings, r"htcondor\+ssh://HOST"),
    ],
)
def test_bad_input_is_refused_with_its_cause(url, fields, error, words):
    with pytest.raises(error, match=words):
        rendered(url, **fields)


@given(st.lists(st.text("#$ -lqtpe=,:'\"\\\t01hG_r", max_size=30), max_size=4))
def test_any_header_is_read_or_refused(lines):
    try:
        found = options.of_script("\n".join(f"#$ -{line}" for line in lines))
    except InvalidSpec:
        return
    assert options.to_arguments(found)[0] == "-hard"


@given(st.integers(0, 999), st.integers(0, 59), st.integers(0, 59))
def test_a_time_limit_is_read_in_both_forms(hours, minutes, seconds):
    total = hours * 3600 + minutes * 60 + seconds
    assert grid_engine.seconds_in(f"{hours or ''}:{minutes}:{seconds or ''}") == total
    assert grid_engine.seconds_in(str(total)) == total


@given(st.integers(0, 150))
def test_a_list_that_is_cut_short_never_passes_for_a_shorter_one(size):
    job = "<job_list><JB_job_number>7</JB_job_number><JB_name>a</JB_name><state>qw</state></job_list>"
    text = f"Welcome\n<?xml version='1.0'?>\n<job_info><queue_info/><job_info>{job}</job_info></job_info>\n"
    with pytest.raises(Unavailable):
        list(grid_engine.queue(text[:size]))
    assert [record.id for record in grid_engine.queue(text)] == ["7"]
    with pytest.raises(GridError):
        htcondor.ads('[\n{"ClusterId": 1},\n{"ClusterId": 2}\n]'[: size % 36 + 1])


def test_what_is_stored_for_a_job_is_read_as_it_was_written():
    stored = json.loads((GOLDEN / "schedulers-v1.json").read_text())
    for name, (state, code) in stored["notes"].items():
        assert notes.parse("41", name).fate[::2] == (state, code)
    assert [seals.sent_name("abcdef"), seals.secrets_name("abcdef")] == stored["files"]
    for text in stored["handles"]:
        assert str(JobHandle.parse(text)) == text
