"""How a header, a spec's options and fields, and the site's defaults come together."""

import pytest

from gridjobs.backends.slurm.sbatch import job_options, lift, read_header, to_arguments, to_rest
from gridjobs.model.errors import InvalidSpec, Unsupported
from gridjobs.model.spec import JobSpec


def resolved(header, defaults=None, **fields):
    spec = lift(JobSpec(script=f"#!/bin/sh\n#SBATCH {header}\ntrue", **fields), defaults)
    assert lift(spec, defaults) == spec
    return spec.over(defaults or {})


def words(spec, defaults=None):
    return set(to_arguments(job_options(spec, spec.options.get("slurm", {}), defaults)))


@pytest.mark.parametrize(
    ("header", "fields"),
    [
        ("-J a -D /w -p b", {"name": "a", "workdir": "/w", "partition": "b"}),
        ("-A c -t 90", {"account": "c", "time_limit": "1h30m"}),
        ("-c 4 --mem-per-cpu=1G --tmp=2G", {"cpus": 4, "memory": "4G", "disk": "2G"}),
        ("-N 2 --ntasks-per-node=4 --mem=8G --gres=gpu:4", {"nodes": 2, "tasks": 8, "memory": "2G", "gpus": 1}),
        ("--gres=gpu:a100:2,scratch:1 --mem-per-gpu=1G", {"gpus": 2, "gpu_type": "a100", "memory": "2G"}),
        ("--gres=gpu", {"gpus": 1}),
        ("--gres=gpu:v100", {"gpus": 1, "gpu_type": "v100"}),
        ("-n 2 --gpus=3090:4", {"tasks": 2, "gpus": 2, "gpu_type": "3090"}),
        ("--array=1-9:2%3", {"array": "1-9:2", "max_parallel": 3}),
        ("-N 2-4 --mem=0 -t UNLIMITED", {}),
    ],
)  # fmt: skip
def test_a_header_fills_fields_and_is_sent_as_it_was_written(header, fields):
    spec = resolved(header)
    assert spec.replace(script=None).to_dict() == fields
    (written,) = read_header(spec.script).components
    written.pop("array", None)
    assert job_options(spec, {}) == [written]


@pytest.mark.parametrize(
    ("header", "fields", "expected"),
    [
        ("", {}, ""),
        ("", {"cpus": 2, "memory": "1.5G", "time_limit": "61s"}, "--cpus-per-task=2 --mem=1536M --time=2"),
        ("", {"gpus": 2, "gpu_type": "a100", "nodes": 2}, "--gres=gpu:a100:2 --nodes=2"),
        ("", {"tasks": 4, "cpus": 2, "memory": "1G"}, "--ntasks=4 --cpus-per-task=2 --mem-per-cpu=512M"),
        ("", {"tasks": 4, "nodes": 1, "memory": "1G", "gpus": 1}, "--ntasks=4 --nodes=1 --mem=4096M --gpus-per-task=1"),
        ("-c 2 -p a -t 5", {"cpus": 4, "partition": "b"}, "--cpus-per-task=4 --partition=b --time=5"),
        ("-c 2 --mem-per-cpu=1G", {"cpus": 4}, "--cpus-per-task=4 --mem-per-cpu=1024M"),
        ("-c 2 --mem-per-cpu=1G", {"memory": "8G"}, "--cpus-per-task=2 --mem-per-cpu=4096M"),
        ("--gres=gpu:a100:1,scratch:1", {"gpus": 2}, "--gres=scratch:1,gpu:a100:2"),
        ("--gres=gpu:2", {"gpu_type": "v100"}, "--gres=gpu:v100:2"),
        ("--gpus=a100:2 --cpus-per-gpu=4", {"gpus": 0}, ""),
        ("-N 2 --ntasks-per-node=4", {"nodes": 3}, "--nodes=3 --ntasks-per-node=4"),
        ("-N 2 --ntasks-per-node=4", {"tasks": 10}, "--nodes=2 --ntasks=10"),
        ("-N 1 -n 1", {"nodes": 2}, "--nodes=2"),
        ("-N 4", {"tasks": 2}, "--nodes=4 --ntasks=2"),
        ("--mem=1G", {"options": {"slurm": {"mem_per_cpu": "2G"}}}, "--mem-per-cpu=2048M"),
        ("-q low -H", {"options": {"slurm": {"qos": "high", "hold": False}}}, "--qos=high"),
        ("", {"options": {"slurm": {"time": 5}}, "time_limit": "1h"}, "--time=60"),
        ("", {"options": {"slurm": {"requeue": False, "--site": "x"}}}, "--no-requeue --site=x"),
        ("", {"options": {"slurm": {"constraint": ["a", "b"]}}}, "--constraint=a&b"),
    ],
)  # fmt: skip
def test_fields_lie_over_options_and_those_over_the_header(header, fields, expected):
    assert words(resolved(header, **fields)) == set(expected.split())


def test_the_sites_defaults_lie_under_the_header():
    site = {
        "cpus": 4,
        "memory": "9G",
        "nodes": 1,
        "time_limit": "1h",
        "options": {"slurm": {"qos": "low", "hold": True}},
    }
    common = {"--cpus-per-task=4", "--qos=high", "--hold"}
    spec = resolved("--mem-per-cpu=1G -q high", site)
    assert words(spec, site) == common | {"--mem-per-cpu=1024M", "--time=60", "--nodes=1"}
    spec = resolved("--mem=0 -t 0 -N 2-4 -q high", site)
    assert words(spec, site) == common | {"--mem=0M", "--time=UNLIMITED", "--nodes=2-4"}


def test_more_memory_for_a_retry_is_asked_for_in_the_scripts_own_way():
    spec = resolved("-N 2 --ntasks-per-node=4 --mem=8G")
    assert words(spec.replace(memory="4G")) == {"--nodes=2", "--ntasks-per-node=4", "--mem=16384M"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constrant": "a"}, "did you mean 'constraint'"),
        ({"workdir": "/w"}, "did you mean 'chdir'"),
        ({"qos": "a\n#SBATCH --uid=0"}, "line break"),
        ({"qos": True}, "needs a value"),
        ({"qos": {"a": 1}}, "expected text"),
        ({"mail_user": "a", "mail-user": "b"}, "given twice"),
        ({"wrap": "id"}, "give that as command"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InvalidSpec, match=message):
        lift(JobSpec(command="true", options={"slurm": options}))


def test_rest_names_all_that_it_cannot_express():
    with pytest.raises(Unsupported, match=r"v0\.0\.42 cannot express --propagate, --x11 .*plugin.*slurm\+ssh://"):
        to_rest({"qos": "a", "propagate": True, "x11": True}, 42)


def test_the_dialect_of_slurm_23_02():
    """No lab runs this release; the spellings are those of its source."""
    options = {"gres": "gpu:2", "gres-flags": "disable-binding", "time": "7", "begin": "now+1hour"}
    job = to_rest(options, 39)
    assert (job["tres_per_node"], job["flags"]) == ("gres:gpu:2", ["GRED_BINDING_DISABLED"])
    assert job["time_limit"] == {"set": True, "number": 7}
    assert isinstance(job["begin_time"], int)
    with pytest.raises(Unsupported, match="--begin=16:00"):
        to_rest({"begin": "16:00"}, 39)
