"""What the worker says of a job that cannot use Prefect's API."""

import pytest

from prefect_grid.worker.api_advice import advice_on, doubt_about
from tests.prefect.helpers import side_by_side, without_runner
from tests.support.common import free_port

UNREACHED = "    | httpx.ConnectError: All connection attempts failed"
ANSWERED = "httpx.HTTPStatusError: Client error '{}' for url 'http://x/api/admin/version'"


@pytest.mark.parametrize(
    ("failure", "url", "words"),
    [
        (UNREACHED, "http://me:hunter22@prefect.example.org/api", "firewall"),
        (UNREACHED, "http://127.0.0.1:4200/api", "loopback"),
        (ANSWERED.format("401 Unauthorized"), "https://prefect.example.org/api", "PREFECT_API_KEY"),
        (ANSWERED.format("404 Not Found"), "https://prefect.example.org", "ends with /api"),
        ("httpx.ConnectError: [SSL: CERTIFICATE_VERIFY_FAILED]", "https://prefect.example.org/api", "SSL_CERT_FILE"),
    ],
)
def test_the_advice_names_the_setting_and_fits_the_cause(failure, url, words):
    advice = advice_on(failure, {"PREFECT_API_URL": url}, same_host=False)
    assert f"PREFECT_API_URL={url.replace('me:hunter22@', '')}" in advice
    assert words in advice


def test_only_a_loopback_address_for_another_machine_is_doubted_and_other_failures_get_no_advice():
    hosts = ("localhost", "127.0.0.1", "[::1]", "0.0.0.0", "10.0.0.1", "prefect.example.org", "[")
    doubts = [doubt_about({"PREFECT_API_URL": f"http://{host}:4200/api"}, same_host=False) for host in hosts]
    assert list(map(bool, doubts)) == [True] * 4 + [False] * 3
    assert not doubt_about({"PREFECT_API_URL": "http://localhost:4200/api"}, same_host=True)
    assert not advice_on("prefect: not found", {"PREFECT_API_URL": "http://localhost:4200/api"}, same_host=False)


@side_by_side
def test_a_run_whose_job_cannot_reach_the_api_crashes_with_the_settings_name(site, here):
    job, url = without_runner(here), f"http://127.0.0.1:{free_port()}/api"
    job["env"] |= {"PREFECT_API_URL": url, "PREFECT_CLIENT_MAX_RETRIES": "0"}
    message = site.server.launch("deployed.py:sleeps", site.pool, **job).until("Crashed")["message"]
    assert message.startswith(f"The job cannot reach Prefect's API at PREFECT_API_URL={url}.")
