import re
from datetime import UTC, datetime, timedelta

import pytest

from gridjobs import JobHandle, JobState, JobStatus, Usage
from gridjobs.cli import main
from gridjobs.lifecycle.wording import usage_summary
from tests.support.common import ROOT
from tests.support.docs import blocks, run_examples
from tests.support.tutorial import CLUSTER

PAGES = sorted((ROOT / "docs").rglob("*.md"))


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("GRIDJOBS_LOCAL_STATE", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        *(f"reference/{name}" for name in ("spec", "python")),
        *(f"guides/{name}" for name in ("functions", "arrays", "recovery", "placement", "cache", "right-size")),
    ],
)
def test_the_examples_run(page, tmp_path):
    run_examples(f"docs/{page}.md", {"/srv": str(tmp_path)} if page == "guides/placement" else None)


@pytest.mark.slow
def test_the_example_of_packs_runs():
    # The others are run by the tests that have a Prefect server.
    assert run_examples("docs/guides/packs.md", only=[0])["outcome"].result[-1] == 99**2


def test_the_example_test_passes(fake_cluster):
    # The other is run by Airflow's tests.
    run_examples("docs/guides/testing.md", only=[0])["test_alignment_gets_more_memory"](fake_cluster)


def test_the_usage_line_is_as_shown():
    start = datetime(2026, 1, 1, tzinfo=UTC)
    times = {"submitted_at": start - timedelta(minutes=3), "started_at": start, "ended_at": start + timedelta(hours=1)}
    usage = Usage(cpu_seconds=0.12 * 16 * 3600, cpus=16, peak_memory=2 * 2**30, memory=64 * 2**30)
    status = JobStatus(handle=JobHandle("x"), state=JobState.SUCCEEDED, usage=usage, **times)
    assert f"Job 41 succeeded ({usage_summary(status)})\n" in blocks("docs/guides/right-size.md", "text")
    assert usage_summary(JobStatus(handle=JobHandle("x"), state=JobState.SUCCEEDED, **times)) == "queued 3m, ran 1h"


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_every_page_is_linked_from_another():
    linked = {
        (page.parent / path).resolve()
        for page in (ROOT / "README.md", *PAGES)
        for path in re.findall(r"\]\(([^)#]+)", page.read_text())
    }
    assert set(PAGES) <= linked


@pytest.mark.slow
def test_the_readme_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GRIDJOBS_CONFIG", str(tmp_path / "clusters.toml"))
    line = blocks("README.md", "sh")[0].splitlines()[1]
    assert main(line.replace(CLUSTER, f"local:// --set scratch={tmp_path}").split()[1:]) == 0
    run_examples("README.md")
    assert capsys.readouterr().out.endswith("500.0\n")
