"""Right-sizing: its arithmetic, and its jobs with real processes."""

import json
import sys

import pytest
from hypothesis import given, strategies as st

from gridjobs import Cause, InvalidSpec, JobHandle, JobSpec, JobState, JobStatus, Usage
from gridjobs.cli import main
from gridjobs.history import needs, sizes
from gridjobs.history.needs import Sample
from gridjobs.lifecycle.record import now

M = 2**20


def samples(*pairs):
    return [Sample(0, "", peak, 60, inputs) for inputs, peak in pairs]


def memory(known, inputs=0):
    advice = needs.memory_for(known, inputs, 3, 0.2)
    return advice and advice[0] // M


def test_the_request_is_the_highest_peak_with_a_margin_once_three_were_measured():
    assert memory(samples((0, 400 * M), (0, 0), (0, 800 * M))) is None
    assert memory(samples((0, 400 * M), (0, 800 * M), (0, 500 * M))) == 960
    assert memory(samples(*[(0, 20 * M)] * 3)) == 128
    assert memory(samples((0, 9000 * M), *[(0, 400 * M)] * 100)) == 480


def test_the_size_of_the_inputs_counts_only_where_it_explains_the_need():
    growing = samples(*[(n * M, (200 + 10 * n) * M) for n in (20, 60, 100)])
    assert [memory(growing, n * M) for n in (20, 380)] == [480, 4800]
    unrelated = samples((20 * M, 800 * M), (60 * M, 400 * M), (100 * M, 700 * M))
    assert [memory(unrelated, n * M) for n in (20, 380)] == [960, None]


@given(st.lists(st.tuples(st.integers(0, 2**40), st.integers(1, 2**40)), min_size=3, max_size=20))
def test_no_run_that_it_has_learnt_from_would_fall_short(pairs):
    for inputs, peak in pairs:
        assert memory(samples(*pairs), inputs) * M >= peak


@pytest.mark.parametrize(
    ("peak", "seconds", "learnt"), [(None, 500, 0), (2 * M, 5, 0), (2 * M, 500, 2 * M), (90 * M, 5, 90 * M)]
)
def test_a_peak_that_was_never_sampled_teaches_nothing(peak, seconds, learnt):
    end = now()
    times = {"started_at": end.fromtimestamp(end.timestamp() - seconds, end.tzinfo), "ended_at": end}
    status = JobStatus(handle=JobHandle("x"), state=JobState.SUCCEEDED, usage=Usage(peak_memory=peak), **times)
    assert sizes.sample_of(status).peak == learnt


@pytest.fixture
def taught(tmp_path):
    folder = tmp_path / "store/v1/sizes/job"
    folder.mkdir(parents=True)
    (tmp_path / "store").chmod(0o700)
    for name in ("damaged", *(f"{n}_job{n}_{50 * M}_10_0_{4096 * M}_3600" for n in range(3))):
        (folder / name).touch()


def job(command, **fields):
    return JobSpec(name="job", command=command, memory="4G", time_limit="1h", **fields)


def using(megabytes, seconds=2.5):
    return f"{sys.executable} -c 'import time; data = b\"x\" * {megabytes} * 2**20; time.sleep({seconds})'"


def asked(outcome):
    return [status.usage.memory // M for status in outcome.jobs]


@pytest.mark.slow
def test_a_shortfall_runs_again_with_more_at_no_cost_and_is_remembered(run, taught, log):
    outcome = run(job(using(200)), right_size=True, resubmit={"attempts": 1})
    assert (outcome.state, asked(outcome), outcome.jobs[0].cause) == ("succeeded", [128, 512], Cause.OUT_OF_MEMORY)
    assert "Asking for 128M of memory instead of 4G: the last 3 runs of 'job' needed at most 50M" in log
    assert "Asking for 5m of time instead of 1h" in log
    assert asked(run(job("true"), right_size=True)) == [320]


@pytest.mark.slow
def test_any_other_failure_runs_once_more_at_the_users_own_and_resubmit_keeps_its_attempts(run, taught):
    assert asked(run(job("exit 1"), right_size=True)) == [128, 4096]
    resubmit = {"attempts": 2, "exit_codes": [1], "delay": 0}
    assert asked(run(job("exit 1"), right_size=True, resubmit=resubmit)) == [128, 4096, 4096]


@pytest.mark.slow
@pytest.mark.parametrize("pack", [None, 3])
def test_of_an_array_only_those_that_fell_short_run_again(run, taught, tmp_path, pack):
    hog = f"if [ $GRID_ATTEMPT = 1 ]; then {using(200, 300)}; else {using(200, 0)}; fi"
    line = f'[ "$GRID_ARRAY_INDEX" != 1 ] || {hog} || exit; echo "$GRID_ARRAY_INDEX" >>{tmp_path}/ran'
    assert run(job(line, array=3), right_size=True, pack=pack).state == "succeeded"
    assert sorted((tmp_path / "ran").read_text().split()) == ["0", "1", "2"]


@pytest.mark.slow
def test_a_key_finds_its_jobs_whatever_has_been_learnt_since(run, taught, cluster):
    spec = job('[ "$GRID_ATTEMPT" = 2 ]')
    first, second = run(spec, right_size=True, key="k"), run(spec, right_size={"min_runs": 50}, key="k")
    assert (second.state, second.handle, len(cluster.history())) == ("succeeded", first.handle, 2)


@pytest.mark.slow
def test_it_never_asks_for_more_than_the_spec_and_needs_a_name_and_a_ceiling(run, taught):
    assert asked(run(job("true").replace(memory="100M"), right_size=True)) == [100]
    for spec in (job("true").replace(name=None), JobSpec(name="job", command="true")):
        with pytest.raises(InvalidSpec, match="needs a name to learn by"):
            run(spec, right_size=True)


@pytest.mark.slow
def test_the_usage_command(run, taught, tmp_path, capsys):
    def usage(*flags):
        assert main(["usage", "--on", f"local://{tmp_path}/state?store={tmp_path}/store", *flags]) == 0
        return capsys.readouterr().out

    run(JobSpec(name="plain", command=using(100), memory="2G"))
    ours, plain = json.loads(usage("--json"))
    assert (ours["runs"], ours["memory"]) == (3, {"asked": 4096 * M, "used": 50 * M, "would_do": 128 * M})
    assert (plain["name"], plain["memory"]["asked"], plain["memory"]["used"] > 100 * M) == ("plain", 2048 * M, True)
    assert usage("--name", "job").splitlines()[1].split() == ["job", "3", "4G", "50M", "128M", "1h", "10s", "5m"]
    assert usage("--name", "job", "--plot").splitlines()[0].split() == [
        "job",
        "memory",
        "█" + "·" * 39,
        "50M",
        "of",
        "4G",
    ]
