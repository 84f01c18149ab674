"""The review page and the report, in Chromium."""

import io
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from qstrong.workflows import review_page

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "</script><img src=x onerror=\"document.title='run'\">"

pytestmark = pytest.mark.skipif(not CHROMIUM_PATH and not os.environ.get("CI"), reason="needs Chromium")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM_PATH)
        yield browser
        browser.close()


@pytest.fixture
def open_page(browser):
    """Open a file offline. A script error or a blocked resource fails the test."""
    errors = []
    with browser.new_context(offline=True) as context:
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("console", lambda message: errors.append(message.text))

        def open_file(path):
            page = context.new_page()
            page.goto(Path(path).resolve().as_uri())
            return page

        yield open_file
    assert errors == []


def download_decisions(page, name):
    with page.expect_download() as download_info:
        page.get_by_role("button", name="Download decisions").click()
    download_info.value.save_as(name)
    return pd.read_csv(name)


def get_row_ids(page):
    return [int(text.removeprefix("Row ")) for text in page.locator("article h2").all_text_contents()]


def test_decisions_survive_a_reload_and_a_second_round(qstrong, table, open_page):
    frame = pd.read_csv(table).assign(comment=MARKUP)
    frame.to_csv(table, index=False)
    command = ("labels", table, "--target", "kind", "--report", "review.html")
    qstrong(*command)
    page = open_page("review.html")
    row_ids, cards = get_row_ids(page), page.locator("article")
    assert row_ids[0] == 4 and page.title() == "Label review of table.csv" and page.locator("img").count() == 0
    expect(cards.first).to_contain_text(MARKUP)
    expect(page.locator("#download")).to_be_disabled()

    # Take the suggestion, confirm, type the formula's first character, and clear a confirmation.
    for key in ("s", "c", "a", "=", "Enter", "c", "k", "x"):
        page.keyboard.press(key)
    cards.nth(4).get_by_role("button", name="Confirm").click()
    cards.nth(5).get_by_role("combobox").focus()
    cards.nth(5).get_by_role("combobox").select_option(label="plain")
    page.reload()
    expect(page.get_by_role("status")).to_contain_text("5 of 150 decided")
    formula, script = frame["kind"][:2]
    given = frame["kind"][row_ids].tolist()
    expected = {4: script, row_ids[1]: given[1], row_ids[2]: formula, row_ids[4]: given[4], row_ids[5]: "plain"}
    expected = {row: f"'{label}" if label == formula else label for row, label in expected.items()}
    decisions = download_decisions(page, "first.csv")
    assert list(decisions) == ["row", "label"] and dict(decisions.to_numpy()) == expected

    issues = pd.read_csv(io.StringIO(qstrong(*command, "--verified", "first.csv").out))
    assert dict(issues.query("is_verified")[["row", "given"]].to_numpy()) == expected
    page.reload()
    row_ids = get_row_ids(page)
    assert len(row_ids) == 145 and expected.keys().isdisjoint(row_ids)
    page.keyboard.press("c")
    assert download_decisions(page, "second.csv")["row"].tolist() == [*expected, row_ids[0]]


def test_two_tabs_share_their_decisions(qstrong, table, open_page):
    qstrong("labels", table, "--target", "kind", "--report", "review.html")
    first_page, second_page = open_page("review.html"), open_page("review.html")
    first_page.keyboard.press("c")
    expect(second_page.get_by_role("status")).to_contain_text("1 of 150 decided")


def test_images_are_shown_up_to_the_row_limit(qstrong, open_page, monkeypatch):
    monkeypatch.setattr(review_page, "MAX_REVIEW_ROW_COUNT", 5)
    for index in range(60):
        path = Path("images", "=light, é" if index % 2 or index == 6 else "dark", f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(index).integers(40, size=(8, 8)) + 200 * (index % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(path)
    qstrong("labels", "images", "--report", "review.html")
    page = open_page("review.html")
    expect(page.locator("img")).to_have_count(5)
    expect(page.locator("img").first).to_have_js_property("naturalWidth", 8)
    expect(page.locator("body")).to_contain_text("5 of 60 unverified rows")
    page.keyboard.press("s")
    assert download_decisions(page, "verified.csv").to_numpy().tolist() == [["'=light, é/6.png", "dark"]]
    assert "1 corrected" in qstrong("labels", "images", "--verified", "verified.csv").err


def test_report_opens_with_the_metrics_and_omits_what_did_not_apply(qstrong, table, open_page):
    qstrong("run", table, "--target", "kind", "--epochs", 25, "--sigma", 0.25, "--n", 50, "--out", "out")
    page = open_page("out/report.html")
    assert page.title() == "Q-STRONG on table.csv"
    headings = page.locator("h2").all_text_contents()
    assert headings[:3] == ["Predictions", "Label issues", "Certified accuracy"]
    assert "Radius against spectral gap" not in headings
    expect(page.locator(".metrics div")).to_contain_text(["accuracy", "balanced accuracy", "AUC", "majority baseline"])
    confusion_matrix = page.locator("table").first
    counts = np.array(confusion_matrix.locator("td:not(:first-child)").all_text_contents(), int).reshape(3, 3)
    assert counts.sum() == 45 and f"{counts.trace() / 45:.2%}" == page.locator(".metrics strong").first.text_content()
    expect(confusion_matrix).to_contain_text("<script>")
    settings = set(page.locator(".settings th").all_text_contents())
    assert "epochs" in settings and settings.isdisjoint({"augmentation", "gate", "steering", "label_noise"})
    assert page.locator("img").evaluate_all("images => images.every(image => image.naturalWidth > 0)")
    page.get_by_role("link", name="review.html").click()
    expect(page.locator("article")).to_have_count(150)
