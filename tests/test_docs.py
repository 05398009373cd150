import re
from datetime import UTC, datetime, timedelta

import pytest

from gridjobs import JobHandle, JobState, JobStatus, Usage
from gridjobs.lifecycle.wording import usage_summary
from tests.support.common import ROOT
from tests.support.docs import blocks, run_examples


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("GRIDJOBS_LOCAL_STATE", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    ["reference/spec", "reference/python", "guides/recovery", "guides/placement", "guides/cache", "guides/right-size"],
)
def test_the_examples_run(page, tmp_path):
    run_examples(f"docs/{page}.md", {"/srv": str(tmp_path)} if page == "guides/placement" else None)


@pytest.mark.slow
def test_the_example_of_packs_runs():
    # The others are run by the tests that have a Prefect server.
    assert run_examples("docs/guides/packs.md", only=[0])["outcome"].result[-1] == 99**2


def test_the_example_test_passes(fake_cluster):
    run_examples("docs/guides/testing.md")["test_alignment_gets_more_memory"](fake_cluster)


def test_the_usage_line_is_as_shown():
    start = datetime(2026, 1, 1, tzinfo=UTC)
    times = {"submitted_at": start - timedelta(minutes=3), "started_at": start, "ended_at": start + timedelta(hours=1)}
    usage = Usage(cpu_seconds=0.12 * 16 * 3600, cpus=16, peak_memory=2 * 2**30, memory=64 * 2**30)
    status = JobStatus(handle=JobHandle("x"), state=JobState.SUCCEEDED, usage=usage, **times)
    assert blocks("docs/guides/recovery.md", "text") == [f"Job 41 succeeded ({usage_summary(status)})\n"]
    assert usage_summary(JobStatus(handle=JobHandle("x"), state=JobState.SUCCEEDED, **times)) == "queued 3m, ran 1h"


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.slow
def test_the_readme_runs(fake_cluster):
    # Its Prefect example is run by the tests that have a Prefect server.
    assert run_examples("README.md", only=[0, 1])["outcome"].state == "succeeded"
