import pytest

from tests.support.docs import run_examples


@pytest.mark.slow
def test_the_manuals_examples(server, tmp_path):
    (tmp_path / "reads.txt").write_text("b\na\n")
    ours = {
        "tes+https://funnel.example.org": f"{server.url}?poll_interval=0.05",
        "s3://my-bucket": f"file://{tmp_path}",
    }
    names = run_examples("docs/clusters/tes.md", ours, only=[0, 1])
    assert (names["outcome"].result, (tmp_path / "sorted.txt").read_text()) == (2, "a\nb\n")
    assert [task.state for task in server.tasks.values()] == ["COMPLETE"] * 2
