import os
import subprocess
import sys
from pathlib import Path

from tests.support.docs import blocks, run_examples

PAGE = "docs/guides/sheets.md"


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.setenv("GRIDJOBS_LOCAL_STATE", str(tmp_path / "state"))
    monkeypatch.setenv("GRIDJOBS_ON", "local://")
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    Path("samples.csv").write_text(blocks(PAGE, "csv")[0])
    assert run_examples(PAGE)["rows"] == [{"sample": "007", "reads": "1200"}, {"sample": "012", "reads": "900"}]
    assert sorted(os.listdir("results")) == ["007.bam", "007.log", "012.bam", "012.log"]
    done = subprocess.run(["sh", "-ec", blocks(PAGE, "sh")[0]], capture_output=True, text=True, check=True)
    assert (done.stdout.count("007 has 1200"), done.stdout.count("012 has 900")) == (1, 2)
