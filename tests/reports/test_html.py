"""The HTML report in a real browser."""

from datetime import datetime, timedelta, timezone

import pytest

from railcheck.checks.model.charts import CouplingCurve, LoadPoint, Pair, PairMatrix, ProbeCharts, Trend
from railcheck.checks.model.result import Status
from railcheck.fakes.sim.cluster import Cluster
from railcheck.fakes.sim.simulator import plant
from railcheck.reports.formats import render
from tests.judging import judge_cluster
from tests.lab.browser import open_browser
from tests.reports.hostile import HOSTILE, hostile_results


@pytest.fixture(scope="module")
def browser():
    with open_browser() as launched:
        yield launched


@pytest.fixture(scope="module")
def faulty():
    cluster = Cluster(9)
    plant(cluster.by_name["gpu002"], "powersave-governor")
    plant(cluster.by_name["gpu004"], "node-down")
    planted = plant(cluster.by_name["gpu007"], "nic-pcie-x8")
    results = judge_cluster(cluster)
    pairs = [Pair("gpu001", "gpu002", 390.0, Status.PASS), Pair("gpu003", "gpu007", 195.0, Status.FAIL)]
    curve = CouplingCurve("gpu007", "rail 2", [LoadPoint(0, 100, 98, 102), LoadPoint(40, 55, 50, 60)])
    results.publish("probes", ProbeCharts([PairMatrix("probe.bandwidth", "Write", "Gb/s", pairs)], [curve]))
    start = datetime(2026, 1, 1, tzinfo=timezone.utc)
    results.publish(
        "trends", [Trend("Failures", "", [(start + timedelta(n), [1, None, 3][n]) for n in range(3)])]
    )
    return results, planted


@pytest.fixture
def show(browser, tmp_path):
    page, trouble = browser.new_page(), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on("dialog", lambda dialog: (trouble.append("a dialog opened"), dialog.dismiss()))
    page.on("request", lambda request: request.url.startswith("file:") or trouble.append(request.url))

    def opened(results):
        (tmp_path / "report.html").write_text(render(results, "html"))
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield opened
    page.close()
    assert trouble == []


def listed(page):
    return page.locator("#finding-list summary b").all_inner_texts()


def test_search_and_filters_narrow_the_findings(show, faulty):
    page = show(faulty[0])
    page.fill("#search", "GPU002 powersave")
    assert listed(page) == ["gpu002"]
    page.fill("#search", "")
    page.select_option("#status-filter", "fail")
    page.select_option("#check-filter", "host.reachable")
    assert listed(page) == ["gpu004"]


def test_the_keyboard_reaches_a_node_and_its_evidence(show, faulty):
    results, planted = faulty
    page = show(results)
    page.fill("#node-name", "gpu001")
    assert page.locator("#node-view .trees .chip.fail").count() == 0
    page.locator("#heat button", has_text="gpu007").press("Enter")
    assert (
        page.locator(f"#node-view li[title='{planted.component}'] > .chip.fail").inner_text() == "✗ pcie.link"
    )
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert "x8" in page.locator("#node-view pre").first.inner_text()


def test_the_heat_map_marks_the_rail_with_a_sign(show, faulty):
    cells = show(faulty[0]).locator("#heat tr", has_text="gpu007").locator("td.cell").all_inner_texts()
    assert sorted(cell[0] for cell in cells[1:]) == ["✓"] * 7 + ["✗"]


def test_fabric_pairs_load_and_trends_are_drawn(show, faulty):
    page = show(faulty[0])
    assert page.locator("#fabric svg .switch").count() > 1
    assert page.locator("#pairs td.fail").all_inner_texts() == ["✗195", "✗195"]
    assert "40 GB/s: 55" in page.locator("#coupling svg").get_attribute("aria-label")
    assert page.locator("#trends circle").count() == 2


def test_printing_opens_every_action(show, faulty):
    page = show(faulty[0])
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("#actions details:not([open])").count() == 0
    assert page.pdf().startswith(b"%PDF")


def test_markup_from_a_node_stays_text(show):
    page = show(hostile_results())
    assert page.locator("img, a[href^=http], iframe").count() == 0
    assert page.locator("script").count() == 2
    assert HOSTILE[:40] in page.locator("#finding-list summary").first.inner_text()
