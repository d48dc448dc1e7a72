import csv
import os
import shutil

import numpy as np
import pytest

from tests.pipeline.factories import run_study, simulate_features, write_toml

pytestmark = [pytest.mark.slow, pytest.mark.integration]

SITES = ["<script>alert(1)</script>", "$\\frac{$", "=1+1", "plain"]
FILE_PREFIX = "<img src=x onerror=alert(2)>"
CHROMIUM_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Run and update a study whose file and site names contain markup."""
    directory = tmp_path_factory.mktemp("report")
    write_toml(directory / "study", "../*.csv", {"dt": "10 ps"}, output={"title": "</title><script>alert(3)</script>"})
    for update in range(2):
        for seed in range(3 * update, 3 * update + 3):
            rows = simulate_features(2000 + 100 * seed, seed)
            np.savetxt(directory / f"{FILE_PREFIX}{seed}.csv", rows, delimiter=",", header=",".join(SITES), comments="")
        run_study(directory / "study")
    return directory / "study"


@pytest.mark.skipif(not shutil.which("chromium") and not os.environ.get("CI"), reason="Chromium is not installed")
def test_page_opens_offline_and_escapes_names(study):
    from playwright.sync_api import sync_playwright

    events = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS.split(), chromium_sandbox=os.geteuid() != 0
        )
        page = browser.new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, events.append)
        page.on("request", lambda request: events.append(request.url))
        page.goto((study / "report.html").as_uri())
        text = page.inner_text("body")
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert page.locator("script").count() == 0
        assert page.locator("section").first.get_attribute("id") == "verdict"
        links = page.evaluate("[...document.links].map(link => link.getAttribute('href'))")
        browser.close()
    assert events == [(study / "report.html").as_uri()]
    assert len(widths) >= 18
    assert min(widths) > 0
    assert all(fragment in text for fragment in (SITES[0], "=1+1", FILE_PREFIX, "alert(3)", "As the data grew"))
    assert all((study / link).is_file() for link in links if not link.startswith("#"))


def test_no_table_cell_is_a_formula(study):
    cells = []
    for path in (study / "tables").iterdir():
        with path.open() as file:
            cells += [cell for row in csv.reader(file, quoting=csv.QUOTE_NONNUMERIC) for cell in row]
    assert "'=1+1" in cells
    assert not [cell for cell in cells if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@"))]
