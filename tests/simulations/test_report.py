"""The report, in headless Chromium. With SCREENSHOTS set to a folder, pictures of it go there."""

import base64
import html
import os
import shutil

import pytest
from matplotlib.layout_engine import ConstrainedLayoutEngine

from simulations import plots
from simulations.plots import style
from tests.simulations.folders import made_up, of_task
from thinwire.cli import main

SCRIPT = "<script>document.title='ran'</script><img src=x>"
FORMULA = r"$\frac{ & =1+1$"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def page():
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        yield browser.new_page(viewport={"width": 1300, "height": 900})


@pytest.fixture
def opened(page, tmp_path, request, monkeypatch):
    monkeypatch.setattr(style, "PRINT_DPI", 20)
    if not os.environ.get("SCREENSHOTS"):  # The layout is most of the time that a figure takes.
        monkeypatch.setattr(ConstrainedLayoutEngine, "execute", lambda *_: None)

    def report(*options):
        assert (
            main(["report", str(tmp_path), "--out", str(tmp_path / "report.html"), *options]) == 0
        )
        fetched = []
        page.on("request", lambda asked: fetched.append(asked.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert [url for url in fetched if not url.startswith("data:")] == [page.url]
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{request.node.name}.png", full_page=True)
        return page

    return report


def titles(page):
    return page.locator("figcaption").all_text_contents()


def drawn(page, title):
    source = page.get_by_alt_text(title).first.get_attribute("src")
    return html.unescape(base64.b64decode(source.partition(",")[2]).decode())


def test_one_run_shows_only_what_applies_and_names_stay_text(opened, tmp_path, monkeypatch):
    def save_if_read(figure, *paths, save=plots.save):
        read = ("accuracy-against-bytes.pdf", "1-label-counts-by-node.png")
        save(figure, *(path for path in paths if path.name in read))

    monkeypatch.setattr(plots, "save", save_if_read)
    made_up(tmp_path / "run", [0.1, 0.5, 0.7], label=SCRIPT + FORMULA, classes=("<b>", FORMULA))
    page = opened("--figures", str(tmp_path / "figures"))
    assert titles(page) == [
        *(f"Accuracy against {name}" for name in ("rounds", "bytes", "simulated time")),
        "Accuracy by class, node and round",
        "Label counts by node",
        "Participation and staleness",
    ]
    assert (page.title(), page.locator("script, b, #left-out").count()) == ("thinwire report", 0)
    assert page.locator("#comparison td.text").inner_text() == SCRIPT + FORMULA
    assert SCRIPT + FORMULA in drawn(page, "Accuracy against rounds")
    assert FORMULA in drawn(page, "Label counts by node")
    assert (tmp_path / "figures" / "accuracy-against-bytes.pdf").read_bytes().startswith(b"%PDF")
    assert (tmp_path / "figures" / "1-label-counts-by-node.png").read_bytes().startswith(b"\x89PNG")


def test_fifty_runs(opened, tmp_path):
    for number in range(50):
        variant, seed = divmod(number, 2)
        top = 0.95 - 0.1 / (1 + variant) - 0.04 * (variant % 3) + 0.01 * seed
        curve = [top * (1 - 0.9 * (0.8 - variant / 100) ** n) for n in range(0, 15, 3)]
        settings = {
            "uplink": f"topk(k={2**variant})",
            "seed": seed,
            "status": "finished" if number else "failed",
        }
        made_up(
            tmp_path / str(number), curve, sent=int(10 * 1.3**variant), by_node=False, **settings
        )
    page = opened("--target", "0.88")
    assert page.locator("#comparison tr").count() == 26
    assert "not reached" in page.locator("#target").inner_text()
    assert "<b>out of memory</b>" in page.locator("#left-out").inner_text()
    assert "15 more" in drawn(page, "Accuracy against rounds")
    assert "15 more" not in drawn(page, "Best for their bytes")
    assert page.locator("details[open]").count() == 0


def test_a_thousand_nodes_in_a_consensus_that_is_still_going(opened, tmp_path):
    settings = {"strategy": "consensus", "status": "running", "classes": list("abc")}
    made_up(tmp_path / "run", [0.1, 0.6, 0.7], nodes=1000, **settings)
    page = opened()
    assert {"Topology", "Disagreement"} <= set(titles(page))
    assert "all nodes together" in drawn(page, "Accuracy by class")
    assert (tmp_path / "report.html").stat().st_size < 1e6


def test_each_data_set_has_its_own_table_and_figures(opened, tmp_path):
    of_task(tmp_path / "a", "regression", [9, 4], dataset="weather", warnings=[SCRIPT])
    made_up(tmp_path / "b", [0.1, 0.5], sent=0, by_node=False, status="failed")
    page = opened("--target", "4.2")
    assert page.locator("h1").all_text_contents() == ["weather: 1 run", "digits: 1 run"]
    assert page.locator("#comparison-1 td").all_text_contents()[1:4] == ["fedavg", "1", "4.000"]
    assert page.locator("h2").first.inner_text() == "What a test MAE of 4.2 took"
    assert page.locator("#data1 p.warning").inner_text() == f"Warning of a: {SCRIPT}"
    assert page.locator("#left-out-1, #target-2").count() == 0
    assert titles(page) == [
        *(f"MAE against {name}" for name in ("rounds", "bytes")),
        "Predictions against the truth",
        "Error by node",
        "Training samples by node",
    ]
    assert "range of temp" in drawn(page, "Training samples by node")


def test_a_run_that_failed_before_its_first_round(opened, tmp_path):
    (tmp_path / "run.json").write_text('{"status": "failed", "error": "no data"}')
    page = opened()
    assert (titles(page), page.locator("#left-out td.text").last.inner_text()) == ([], "no data")
