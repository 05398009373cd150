import pytest

from tests.support.deepsquare_standin.provider import CANCELLED, CREDIT
from tests.support.docs import run_examples


@pytest.mark.slow
def test_the_examples(network, customer, monkeypatch):
    monkeypatch.setenv("DEEPSQUARE_KEY", customer.key)
    replace = {
        "deepsquare+https://rpc.example.org/rpc": f"{customer.url}?poll_interval=0.1",
        "0x" + "0" * 40: customer.settings["contract"],
        "https://sbatch.example.org": network.sbatch.url,
        "https://logs.example.org": network.logger.url,
    }
    names = run_examples("docs/clusters/deepsquare.md", replace)
    names["cluster"].close()
    assert (names["outcome"].result, names["offer"].minutes) == (42, 18)
    assert (customer.jobs[1].status, customer.jobs[1].cost.maxCost) == (CANCELLED, 1255 * CREDIT // 10)
