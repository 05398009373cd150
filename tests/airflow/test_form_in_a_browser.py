"""The Slurm connection's form, as a person uses it."""

import shutil

from tests.airflow.scenarios import scenario
from tests.support.airflow import PATIENCE
from tests.support.common import apt_install

_OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@scenario(turn=1)
def test_a_connection_is_made_and_tested_in_the_form(scene):
    from playwright.sync_api import sync_playwright

    apt_install("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE)
        page = browser.new_page(viewport={"width": 1400, "height": 1400})
        page.set_default_timeout(PATIENCE * 1000)
        page.goto(f"{scene.airflow.url}/connections")
        page.get_by_role("button", name="Add Connection").click()
        form = page.get_by_role("dialog")
        form.locator("input[name=connection_id]").fill("made")
        form.get_by_role("combobox").first.fill("Grid: Slurm")
        page.get_by_role("option", name="Grid: Slurm", exact=True).click()
        form.locator("input[name=password]").fill(scene.slurm.token)
        form.get_by_role("button", name="Extra Fields", exact=True).click()
        form.locator("#element_url").fill(scene.slurm.url)
        shown = {box.get_attribute("id") for box in form.locator("[id^=element_]:visible").all()}
        assert shown == {f"element_{name}" for name in ("url", "key_file", "key_secret", "scratch", "defaults")}
        form.get_by_role("button", name="Save").click()
        with page.expect_response("**/connections/test") as tested:
            page.get_by_role("row").filter(has_text="made").get_by_role("button", name="Test").click()
        assert (tested.value.status, tested.value.json().get("status")) == (200, True), tested.value.text()
