"""Verdicts, advice and output, on a made-up drill."""

import io
import json
import re
import sys
from dataclasses import asdict
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import pytest
from msgspec.structs import replace

from tiered._tools.drill.advice import Advisor
from tiered._tools.drill.plan import Plan, Thresholds
from tiered._tools.drill.report import charts, terminal
from tiered._tools.drill.report.model import (
    Check,
    Drill,
    Evidence,
    Phase,
    Point,
    Report,
    Side,
)
from tiered._tools.drill.report.page import page
from tiered._tools.drill.scenarios import SCENARIOS
from tiered._tools.drill.tuning import Tuning
from tiered._tools.drill.verdict import against_plain, checks, machine

NASTY = '<script>alert("x")</script> & [bold] \x1b[2J'
PHASE = Phase(
    name="Redis dead",
    began=1,
    ended=4,
    reads=1000,
    errors=10,
    loads_per_second=50,
    peak_loads_per_second=80,
    stale_reads=200,
    outdated_reads=5,
    max_stale_age=3,
    wrong_reads=0,
    p99=0.02,
)
SIDE = Side(
    total=PHASE,
    phases=[PHASE] * 3,
    recovery=2,
    timeline=[Point(1, 5, 0.002, {"local": 9, "error": 1}), Point(3, 0, None, {})],
)
JUST_MET = Thresholds(
    max_errors=0.01,
    max_origin_load=80,
    max_recovery=2,
    max_p99=0.02,
    max_stale=0.2,
    max_stale_age=3,
)
DRILL = Drill(
    scenario="redis-kill",
    story="",
    passed=False,
    checks=list(checks(SIDE, [Evidence(NASTY, False)], JUST_MET)),
    advice=[NASTY],
    notes=[NASTY],
    evidence=[Evidence(NASTY, False)],
    setup=NASTY,
    plan={},
    settings={"tiers": NASTY},
    thresholds=asdict(JUST_MET),
    tiered=SIDE,
    baseline=SIDE,
)


def failures(limits=JUST_MET, side=SIDE, evidence=()):
    return [check.name for check in checks(side, evidence, limits) if not check.passed]


@pytest.mark.parametrize("name", asdict(JUST_MET))
def test_each_threshold_fails_alone_once_it_is_passed(name):
    assert failures() == []
    tighter = Thresholds(**asdict(JUST_MET) | {name: getattr(JUST_MET, name) * 0.99})
    assert failures(tighter) == [name.removeprefix("max_")]


def test_a_fault_that_did_not_happen_proves_nothing():
    assert failures(evidence=[Evidence("a kill", False)]) == ["fault"]
    assert failures(side=replace(SIDE, phases=[replace(PHASE, reads=0)] * 3)) == ["fault"]


@pytest.mark.parametrize(
    ("figure", "tolerable", "worse", "check"),
    [
        ("loads_per_second", 200 / 3, 201 / 3, "plain_loads"),
        ("errors", 13, 14, "plain_errors"),
        ("p50", 0.069, 0.071, "plain_latency"),
        ("p99", 0.539, 0.541, "plain_latency"),
    ],
)
def test_clearly_worse_than_plain_redis_fails(figure, tolerable, worse, check):
    def side(**figures):
        phase = replace(PHASE, **{"p50": 0.01} | figures)
        return replace(SIDE, total=phase, phases=[PHASE, phase, PHASE])

    for value, expected in (tolerable, []), (worse, [check]):
        found = against_plain(side(**{figure: value}), side())
        assert [each.name for each in found if not each.passed] == expected


def test_an_answer_may_be_slower_than_plain_redis_error():
    slow = replace(SIDE, phases=[replace(PHASE, errors=0, p99=5)] * 3)
    assert all(check.passed for check in against_plain(slow, SIDE))


def test_a_percentile_may_be_one_load_slower():
    slow = replace(SIDE, phases=[replace(PHASE, p99=1.01)] * 3)
    assert all(check.passed for check in against_plain(slow, SIDE, load_time=1))
    assert not all(check.passed for check in against_plain(slow, SIDE))


@pytest.mark.parametrize(("also", "verdict"), [("errors", "too busy"), ("promises", "failed")])
def test_a_busy_machine_excuses_all_but_a_broken_promise(also, verdict, capsys):
    drill = replace(DRILL, checks=[Check(also, False, "found"), machine(["it stalled"])])
    report = Report(passed=False, drills=[drill])
    terminal.show_drill(drill)
    terminal.show_summary(report)
    text = capsys.readouterr().out
    assert text.count(verdict.upper()) == 2 and "too busy: it stalled" in text
    assert ("FAIL  found" in text) == (verdict == "failed")
    assert f">{verdict}</mark>" in page(report)


def test_the_json_of_the_first_release_is_still_the_format():
    stored = Path(__file__).with_name("report-0.1.0.json").read_bytes()
    report = msgspec.json.decode(stored, type=Report)
    assert msgspec.to_builtins(report) == json.loads(stored)
    assert report.version == Report(passed=True, drills=[]).version
    assert ">passed</mark>" in page(report)


@pytest.mark.parametrize(
    ("scenario", "settings", "failed", "advice"),
    [
        ("redis-kill", {"tiers": "redis"}, "origin_load", 'Set tiers = "both"'),
        ("redis-kill", {"stale_ttl": 0}, "errors", "Raise stale_ttl"),
        ("redis-kill", {"local_size": 10}, "origin_load", "Raise local_size from 10 to 500"),
        ("redis-kill", {"local_bytes": 1000}, "origin_load", "Raise local_bytes"),
        ("redis-kill", {"outage_refresh_rate": 500}, "origin_load", "outage_refresh_rate to 40"),
        ("redis-kill", {"enabled": False}, "origin_load", "Set enabled = true"),
        ("redis-kill", {}, "stale_age", "Lower stale_ttl"),
        ("redis-freeze", {}, "p99", "Lower redis_timeout"),
        ("redis-freeze", {}, "recovery", "redis_timeout"),
        ("mass-expiry", {}, "origin_load", "Set load_rate = 40"),
        ("hot-key", {}, "p99", 'Set rebuild = "background"'),
        ("penetration", {}, "origin_load", "--set bloom=on"),
        ("origin-down", {}, "errors", "Set stale_on"),
        ("maintenance", {"local_size": 50}, "origin_load", 'outage_max_loads = 1: "auto"'),
        ("maintenance", {"outage_max_loads": 1}, "plain_latency", 'outage_max_loads = "auto"'),
        ("maintenance", {}, "plain_loads", "No setting explains"),
        ("maintenance", {}, "stored", "proved nothing"),
        ("flush", {"load_rate": 1}, "plain_errors", "Raise load_rate"),
        ("flush", {"refresh_ahead": 0.1}, "plain_loads", "Raise refresh_ahead"),
        ("flush", {}, "machine", "when it is quieter"),
    ],
)
def test_the_first_advice_names_the_setting(scenario, settings, failed, advice):
    outage = scenario.startswith(("redis", "maintenance"))
    advisor = Advisor(SCENARIOS[scenario], Plan(), Tuning(settings), Thresholds(), outage=outage)
    assert advice in advisor.advise([failed], SIDE)[0]
    assert advisor.advise([], SIDE) == []


def test_the_page_is_self_contained_and_keeps_text_as_text():
    tags, links, texts = set(), [], []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            links.extend(value for name, value in attributes if name in ("href", "src"))

        handle_data = staticmethod(texts.append)

    html = page(Report(passed=False, drills=[DRILL, DRILL]))
    Reader().feed(html)
    assert "svg" in tags and "script" not in tags and "url(" not in html
    assert set(links) == {"data:,", "#redis-kill"}
    assert NASTY.replace("\x1b", "\\x1b") in texts


def test_a_chart_is_a_whole_svg_file_with_a_line_for_each_cache():
    drill = replace(DRILL, tiered=replace(SIDE, phases=[replace(PHASE, name="<&>")] * 3))
    chart = ElementTree.fromstring(charts.origin_load(drill))
    assert len(chart.findall("{*}polyline")) == 2
    assert "<&>" in [text.text for text in chart.findall("{*}text")]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "rich"), [(Terminal, True), (Terminal, False), (io.StringIO, True)]
)
def test_colour_needs_a_terminal_and_the_bar_rich_too(stream, rich, monkeypatch):
    monkeypatch.setattr("os.environ", {"TERM": "xterm"})
    if not rich:
        monkeypatch.setitem(sys.modules, "rich", None)
    out, err = stream(), stream()
    monkeypatch.setattr(sys, "stdout", out)
    monkeypatch.setattr(sys, "stderr", err)
    with terminal.progress("redis-kill") as show:
        show("Redis dead", 4, 14)
    terminal.show_drill(DRILL)
    terminal.show_summary(Report(passed=False, drills=[DRILL]))
    text = re.sub("\x1b\\[[0-9;]*m", "", out.getvalue())
    assert (text != out.getvalue()) == (stream is Terminal)
    assert ("\x1b" in err.getvalue()) == (stream is Terminal and rich)
    assert "[bold] \\x1b[2J" in text and "\x1b" not in text
    assert re.search(
        r"Redis dead +tiered +1,000 +10 +- +20 ms +50 +80 +20% +0\n +plain Redis", text
    )
    assert "Redis dead" in err.getvalue()
