"""Reading `#SBATCH` lines. test_sbatch_same_job.py holds the same reading against real sbatch."""

from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from gridjobs.backends.slurm.sbatch import read_header, to_arguments, to_directives, to_rest, values
from gridjobs.backends.slurm.sbatch.options import KNOWN, SHORT
from gridjobs.model.errors import InvalidSpec, Unsupported

CASES = Path(__file__).with_name("cases")


def case(name):
    return (CASES / f"{name}.sh").read_bytes().decode()


def options_of(*lines):
    (options,) = read_header("\n".join(["#!/bin/sh", *(f"#SBATCH {line}" for line in lines), "true"])).components
    return options


def test_the_cases_have_kept_their_bytes():
    assert "\r\n" in case("crlf")
    assert case("bom").startswith("\ufeff")


@pytest.mark.parametrize(("name", "job"), [("crlf", "form16"), ("bom", "form17"), ("blank-before-shebang", "form18")])
def test_what_editors_add_is_mended(name, job):
    header = read_header(case(name))
    assert (header.components, header.warnings) == (({"job-name": job, "time": "5"},), ())


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("after-first-command", "line 4 is ignored, as by sbatch: #SBATCH lines must come before the first command"),
        ("indented", "line 3 is ignored, as by sbatch: #SBATCH must start in the first column"),
        ("space-after-hash", "line 3 is ignored, as by sbatch: write #SBATCH with nothing after the #"),
    ],
)
def test_an_ignored_directive_draws_a_warning(name, warning):
    header = read_header(case(name))
    assert "cpus-per-task" not in header.components[0]
    assert header.warnings[0].startswith(warning)


def test_comments_draw_none_and_a_variable_does():
    assert read_header(case("double-hash") + "# SBATCH lines go on top\n").warnings == ()
    assert "line 1: sbatch expands no variables" in read_header("#SBATCH -o $HOME/out").warnings[0]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (case("en-dash"), "line 3 .*type -c with plain hyphens"),
        (case("unquoted-space"), 'line 2 .*--job-name="form26 second pass"'),
        (case("single-dash-long"), "line 3 .*write --mem=1G"),
        (case("old-workdir"), "line 3 .*write --chdir"),
        ("#SBATCH \u2014mem=1G", "type --mem"),
        ("#SBATCH --cpus\u2011per\u2011task=2", "type --cpus-per-task"),
        ("#SBATCH\xa0--mem=1G", "no-break space"),
        ("#SBATCH --partiton=main", "write --partition"),
        ("#SBATCH --cpus_per_task=2", "write --cpus-per-task"),
        ("#SBATCH --ntask=2", "short for several.*--ntasks,"),
        ("#SBATCH --mem = 1G", "as in --mem=1G"),
        ("#SBATCH --mem= 1G", "no space after the ="),
        ("#SBATCH mem=1G", "write --mem=1G"),
        ("#SBATCH --nice 5", "as in --nice=5"),
        ("#SBATCH --hold=yes", "takes no value"),
        ("#SBATCH -J\n#SBATCH -c 2", "line 1 .*needs a value"),
        ("#SBATCH -J 'open", "quote ' is not closed"),
        ("#SBATCH -t 1h", "--time cannot be '1h': expected minutes"),
        ("#SBATCH -c $CPUS", "expands no variables"),
        ("#SBATCH --array=9-1", "must run upwards"),
        ("#SBATCH --array=0-999999999", "at most 100,000"),
        ("#SBATCH --mem=1G\n#SBATCH --mem-per-cpu=1G", "line 2 .*exclude each other"),
        ("#SBATCH -n 1 : -n 2", "#SBATCH hetjob"),
        ("#SBATCH --test-only", "without submitting"),
        ("#SBATCH -Z", "no option -Z"),
        ("#!/bin/sh\n#PBS -l nodes=2", "line 2 .*--ignore-pbs"),
        pytest.param("#SBATCH --comment=" + "x" * 300_000, "longer than 256,000", id="huge"),
    ],
)
def test_a_refusal_names_the_line_and_the_mend(script, message):
    with pytest.raises(InvalidSpec, match=message):
        read_header(script)


def test_lines_are_counted_from_the_interpreter_line():
    with pytest.raises(InvalidSpec, match=r"line 2 \(#SBATCH -Z\)"):
        read_header("\r\n\r\n#!/bin/sh\r\n#SBATCH -Z\r\n")


@pytest.mark.parametrize(
    ("lines", "options"),
    [
        (["--mem-per-cpu=1.5G"], {"mem-per-cpu": "1536M"}),
        (["--mem=1500k", "--tmp=1TiB"], {"mem": "2M", "tmp": "1048576M"}),
        (["-t 0", "--time-min=1-2"], {"time": "UNLIMITED", "time-min": "1560"}),
        (["-HOc2", "-c 3"], {"hold": True, "overcommit": True, "cpus-per-task": "3"}),
        (["--mail-type=begin", "--mail-type=END,nonsense"], {"mail-type": "BEGIN,END"}),
        (["--requeue", "--no-requeue", "--wait", "--parsable"], {"no-requeue": True}),
        (
            ["--site-plugin=on", "--x11", "--container-image a"],
            {"site-plugin": "on", "x11": True, "container-image": "a"},
        ),
    ],
)
def test_normal_forms(lines, options):
    assert options_of(*lines) == options


def test_components():
    assert " ".join(to_arguments(read_header(case("hetjob")).components)) == (
        "--job-name=form24 --ntasks=1 --cpus-per-task=1 --mem=256M : --ntasks=1 --cpus-per-task=2 --mem=512M"
    )


TEXT = st.text(st.sampled_from(" \t\"'\\#=-:$é") | st.characters(min_codepoint=32, max_codepoint=126), min_size=1)
WORDS = st.one_of(
    st.sampled_from([f"--{name}{tail}" for name in sorted(KNOWN) for tail in (" ", "=")]),
    st.sampled_from([f" -{letter}" for letter in SHORT]),
    st.sampled_from(["\n#SBATCH ", "1 ", "0 ", "2-4 ", "1.5G ", "1:2:3 ", "gpu:2 ", "hetjob ", "yes ", "* ", "²"]),
    st.text(max_size=3),
)


@given(st.lists(st.dictionaries(st.sampled_from(["comment", "job-name", "output"]), TEXT), min_size=1, max_size=3))
def test_written_directives_read_back(components):
    assert list(read_header("\n".join(["#!/bin/sh", *to_directives(components)])).components) == components


@given(st.lists(WORDS, max_size=8).map("".join))
def test_any_header_is_refused_by_our_error_or_reads_back_the_same(text):
    try:
        components = read_header(f"#!/bin/sh\n#SBATCH {text}").components
    except InvalidSpec:
        return
    assert read_header("\n".join(["#!/bin/sh", *to_directives(components)])).components == components


@given(st.sampled_from(sorted(KNOWN)), st.sampled_from(["", "=1", "=0", "=2-4", "=1:2", "=yes", "=all", "=user", "=*"]))
def test_rest_expresses_an_option_or_names_it(name, value):
    try:
        options = options_of(f"--{name}{value}")
    except InvalidSpec:
        return
    for version in range(38, 46):
        try:
            job = to_rest(options, version)
        except Unsupported as error:
            assert f"--{name}" in str(error)  # noqa: PT017
        else:
            assert job != to_rest({}, version) or not options or name in ("ignore-pbs", "extra-node-info")


@given(st.integers(0, 99), st.integers(0, 23), st.integers(0, 59), st.integers(0, 59))
def test_times(days, hours, minutes, seconds):
    total = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    forms = [f"{days}-{hours}:{minutes:02}:{seconds:02}", f"{days * 24 + hours}:{minutes}:{seconds}", f"0:{total}"]
    assert [values.seconds(form) for form in forms] == [total] * 3
