"""The Slurm connection's form, as a person uses it."""

import shutil

from tests.airflow.scenarios import scenario
from tests.support.common import apt_install

_OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@scenario(turn=1)
def test_a_connection_is_made_and_tested_in_the_form(scene):
    from playwright.sync_api import sync_playwright

    apt_install("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE)
        page = browser.new_page(viewport={"width": 1400, "height": 1400})
        page.set_default_timeout(40_000)
        page.on("request", lambda r: "connections" in r.url and r.method != "GET" and print(r.url, r.post_data))
        page.on(
            "response", lambda r: "connections" in r.url and r.request.method != "GET" and print(r.status, r.text())
        )
        try:
            page.goto(f"{scene.airflow.url}/connections")
            page.get_by_role("button", name="Add Connection").click()
            page.locator("input[name=connection_id]").fill("made")
            page.get_by_role("dialog").get_by_role("combobox").first.fill("Grid: Slurm")
            page.get_by_role("option", name="Grid: Slurm", exact=True).click()
            page.locator("input[name=password]").fill(scene.slurm.token)
            page.screenshot(path="/tmp/form0.png")
            page.get_by_role("button", name="Extra Fields", exact=True).click()
            page.locator("#element_url").fill(scene.slurm.url)
            page.screenshot(path="/tmp/form1.png")
            page.get_by_role("button", name="Save").click()
            page.wait_for_timeout(3000)
            row = page.get_by_role("row").filter(has_text="made")
            row.get_by_role("button", name="Test").click()
            page.wait_for_timeout(5000)
            page.screenshot(path="/tmp/form2.png")
            row.get_by_role("button", name="Edit").click()
            page.wait_for_timeout(3000)
            page.get_by_role("dialog").get_by_role("button", name="Test").click()
            page.wait_for_timeout(5000)
        finally:
            page.screenshot(path="/tmp/form3.png")
