"""The report as one HTML page, with no script and nothing to fetch."""

from collections.abc import Iterable, Iterator
from importlib.resources import files

from tiered._tools.drill.report import charts, words
from tiered._tools.drill.report.markup import Markup, tag
from tiered._tools.drill.report.model import Drill, Report

_HEAD = Markup(
    '<meta charset="utf-8"><link rel="icon" href="data:,">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
)


def page(report: Report) -> str:
    drills = report.drills
    title = words.tally(drills) if len(drills) > 1 else f"{drills[0].scenario}: {drills[0].verdict}"
    style = Markup(files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    head = tag("head", _HEAD, tag("title", f"tiered drill: {title}"), tag("style", style))
    overview = [tag("h1", title), _overview(drills)] if len(drills) > 1 else []
    main = tag("main", tag("p", "tiered drill", class_="brand"), overview, map(_section, drills))
    return f"<!doctype html>\n{tag('html', head, tag('body', main), lang='en')}\n"


def _overview(drills: list[Drill]) -> Markup:
    def row(drill: Drill) -> Markup:
        link = tag("a", drill.scenario, href=f"#{drill.scenario}")
        cells = (tag("td", figures, data_label=title) for title, figures in _headlines(drill))
        return tag("tr", tag("th", link), tag("th", _badge(drill)), cells)

    legend = tag("p", "Below each of tiered's figures is that of plain Redis.", class_="quiet")
    titles = ["Scenario", "Verdict", *dict(_headlines(drills[0]))]
    return tag("section", _table(titles, map(row, drills)), legend)


def _section(drill: Drill) -> Markup:
    headlines = _headlines(drill, "plain Redis: ")
    cards = (tag("div", tag("span", title), figures) for title, figures in headlines)
    advice = tag("ul", (tag("li", each) for each in drill.advice))
    checks = (
        tag("li", tag("b", label), check.finding, class_=tone)
        for check in drill.checks
        for label, tone in [words.mark(check, drill)]
    )
    details = words.details(drill, examples=True)
    return tag(
        "section",
        tag("h2", drill.scenario, _badge(drill)),
        tag("p", drill.story, class_="story"),
        tag("p", drill.setup, class_="quiet"),
        tag("aside", tag("h3", "What to change"), advice) if drill.advice else "",
        tag("div", cards, class_="cards"),
        tag("p", words.STALE_AND_WRONG, class_="quiet"),
        tag("div", (tag("figure", c) for c in charts.every(drill, charts.WIDE)), class_="wide"),
        tag("div", (tag("figure", c) for c in charts.every(drill, charts.NARROW)), class_="narrow"),
        tag("h3", "By phase"),
        _table(["Phase", "Cache", *words.COLUMNS], map(_phase_row, words.rows(drill))),
        tag("h3", "Checks"),
        tag("ul", checks, class_="checks"),
        tag("h3", "Details"),
        tag("dl", (part for term, text in details for part in (tag("dt", term), tag("dd", text)))),
        id=drill.scenario,
    )


def _headlines(drill: Drill, label: str = "") -> Iterator[tuple[str, list[Markup]]]:
    """Each title that has a figure, with tiered's and that of plain Redis."""
    others = words.headlines(drill.baseline, drill) if drill.baseline else {}
    for title, own in words.headlines(drill.tiered, drill).items():
        if others or own.text != words.UNKNOWN:
            other = tag("small", label + others[title].text if others else "")
            yield title, [tag("strong", own.text, class_=own.tone), other]


def _phase_row(row: list[words.Cell]) -> Markup:
    phase, cache, *figures = row
    titled = zip(words.COLUMNS, figures, strict=True)
    cells = (tag("td", cell.text, class_=cell.tone, data_label=title) for title, cell in titled)
    names = tag("th", phase.text), tag("th", cache.text)
    return tag("tr", names, cells, class_="" if phase.text else "baseline")


def _table(titles: list[str], rows: Iterable[Markup]) -> Markup:
    head = tag("thead", tag("tr", (tag("th", title, scope="col") for title in titles)))
    return tag("div", tag("table", head, tag("tbody", rows)), class_="scroll")


def _badge(drill: Drill) -> Markup:
    return tag("mark", drill.verdict, class_=words.TONES[drill.verdict])
