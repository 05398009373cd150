import pytest

import gridjobs
from gridjobs import JobSpec
from gridjobs.model.near_misses import near_misses

ROWS = [{"Sample_ID": "a", "reads": "r", "path": "p"}]


@pytest.mark.parametrize(
    ("command", "meant"),
    [
        ("echo $sample_id", "$Sample_ID"),
        ("echo ${SampleID}.bam", "$Sample_ID"),
        ("echo $sample", "$Sample_ID"),
        ("echo $read", "$reads"),
        ("echo $raeds", "$reads"),
        ("echo $reads_1.fq", "${reads}_1"),
    ],
)
def test_a_variable_that_is_nearly_a_column_is_named(command, meant):
    (warning,) = near_misses(JobSpec(command=command, array=ROWS))
    assert warning.endswith(f"did you mean {meant}?")


@pytest.mark.parametrize(
    "fields",
    [
        {"command": "echo $Sample_ID $reads $PATH $other \\$read ${read:-none}"},
        {"command": "for read in $reads; do sample=1; echo $read $sample; done"},
        {"command": "echo $read", "env": {"read": "1"}},
        {"script": "#!/usr/bin/perl\nprint $read"},
        {"script": "# not $read\ntrue"},
    ],
)
def test_other_variables_are_left_alone(fields):
    assert near_misses(JobSpec(**fields, array=ROWS)) == []


async def test_a_task_and_a_bare_submit_each_warn_once(fake, caplog):
    spec = JobSpec(command="align $read", array=ROWS)
    await gridjobs.arun(spec, on=fake.connect())
    assert caplog.text.count("did you mean $reads?") == 1
    await fake.connect().submit(spec)
    assert caplog.text.count("did you mean $reads?") == 2
