"""The drill's report in a real browser."""

from pathlib import Path

import msgspec

from tiered._tools.drill.report.model import Report
from tiered._tools.drill.report.page import page as report_page

STORED = Path(__file__).parents[1] / "drill" / "report-0.1.0.json"
# Of each text in a chart that is shown: its height, and how far it sticks out of the chart.
CHART_TEXTS = """() => [...document.querySelectorAll("svg text")].flatMap((text) => {
    const own = text.getBoundingClientRect(), svg = text.ownerSVGElement.getBoundingClientRect();
    const right = Math.min(svg.right, innerWidth);
    return own.width ? [[own.height, Math.max(own.right - right, svg.left - own.left)]] : [];
})"""


def test_charts_are_whole_and_cards_over_their_limits_are_red(page):
    report = msgspec.json.decode(STORED.read_bytes(), type=Report)
    [drill] = report.drills
    drill.thresholds["max_origin_load"] = drill.tiered.total.peak_loads_per_second - 1
    drill.tiered.recovery = None
    page.set_content(report_page(report))
    heights, overhangs = zip(*page.evaluate(CHART_TEXTS), strict=True)
    assert min(heights) > 11 and max(overhangs) <= 1
    assert page.locator(".cards div:has(.bad) span").all_inner_texts() == [
        "Peak database loads a second",
        "Time to recover",
    ]
    assert page.locator(".scroll").evaluate("each => each.scrollWidth <= each.clientWidth")
    assert "A wrong read is an answer that breaks a promise" in page.inner_text("main")
