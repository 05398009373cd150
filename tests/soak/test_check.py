"""The soak's check, on written evidence."""

import json

import pytest

from benchmarks.soak.check import Evidence, check
from benchmarks.soak.site import Ending
from benchmarks.soak.tasks import Task

_RUN = "start 7 - 101 -\nread 7 - 102 own\nexit 7 - 103 0\n"
_FULL = [(101, 104)]
_NO_ROOM = {"state": "Rejected", "id": None, "reason": "look for a full disk", "result": None}


def _check(folder, runs=_RUN, output="own -\n", log="t ends -", live=(), full=(), slurm="COMPLETED", **changes):
    verdict = {"id": "7", "state": "succeeded", "exit_code": 0, "reason": "", "time": 110}
    verdict |= {"result": {"word": "own", "index": "-"}, **changes}
    files = {"runs/t": runs, "w/outputs/t_-": output, "w/verdicts/t": json.dumps(verdict)}
    for name, text in {**files, "w/told/t": json.dumps([105, "output", log])}.items():
        (folder / name).parent.mkdir(parents=True)
        if text is not None:
            (folder / name).write_text(text)
    endings = {"t": [Ending("7", "7", "-", slurm, 0, 100, 103), Ending("8", "8", "-", "FAILED", 118, 100, 102)]}
    return check([Task("t", "plain", ("w",), "own", 0, False, {})], Evidence(folder, endings, live, {"t": 99}, full))


@pytest.mark.parametrize("watched", ["7", "8"])
def test_a_twin_that_ran_nothing_is_no_double_run(tmp_path, watched):
    assert _check(tmp_path, id=watched).clean


@pytest.mark.parametrize(
    ("harm", "evidence"),
    [
        ("double_runs", {"runs": _RUN + "start 8 - 101 -\n"}),
        ("orphans", {"live": [("t", "9", "PENDING")]}),
        ("orphans", {"time": 101}),
        ("orphans", {**_NO_ROOM, "full": _FULL}),
        ("wrong_verdicts", {"runs": None}),
        ("wrong_verdicts", {"slurm": "CANCELLED"}),
        ("wrong_verdicts", {"state": "lost"}),
        ("wrong_verdicts", {**_NO_ROOM, "runs": None, "output": None}),
        ("wrong_data", {"runs": _RUN.replace("own", "other")}),
        ("wrong_data", {"output": "", "full": _FULL, "reason": "the disk is full"}),
        ("wrong_data", {"output": None}),
        ("wrong_data", {"log": ""}),
        ("wrong_data", {"result": {"word": "other", "index": "-"}}),
        ("wrong_data", {"result": None, "full": _FULL}),
        ("wrong_data", {"result": None, "reason": "the disk is full"}),
    ],
)
def test_each_harm_is_found(tmp_path, harm, evidence):
    assert getattr(_check(tmp_path, **evidence), harm)


def test_a_soak_of_loud_failures_breaks_no_promise_and_does_not_pass(tmp_path):
    found = _check(tmp_path, runs=None, output=None, full=_FULL, **_NO_ROOM)
    assert (found.broken, found.told.total(), found.clean) == ([], 1, False)
