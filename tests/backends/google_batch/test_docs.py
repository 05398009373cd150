from urllib.parse import urlencode

import pytest

from tests.support.docs import run_examples


@pytest.mark.slow
def test_the_manuals_examples(server):
    (server.bucket("my-data") / "reads.txt").write_text("b\na\n")
    url = f"{server.url}?{urlencode(server.settings)}"
    names = run_examples("docs/clusters/google-batch.md", {"gcpbatch://my-project/us-central1": url}, only=[0, 1])
    assert (names["outcome"].result, (server.bucket("my-results") / "sorted.txt").read_text()) == (2, "a\nb\n")
    assert [made.group.task_count for made in server.created] == [1, 2]
