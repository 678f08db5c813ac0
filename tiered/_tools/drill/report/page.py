"""The report as one HTML page, with no script and nothing to fetch."""

from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files

from tiered._base.text import printable
from tiered._tools.drill.report import charts, words
from tiered._tools.drill.report.model import Drill, Report


class _Html(str):
    """Markup. Any other text is escaped on its way into a tag."""


def _tag(name: str, *children: str | Iterable[str], **attributes: str) -> _Html:
    flat = [each for child in children for each in ([child] if isinstance(child, str) else child)]
    inner = "".join(each if isinstance(each, _Html) else escape(printable(each)) for each in flat)
    named = {key.rstrip("_").replace("_", "-"): value for key, value in attributes.items()}
    listed = "".join(f' {key}="{escape(value)}"' for key, value in named.items() if value)
    return _Html(f"<{name}{listed}>{inner}</{name}>")


_TONES = {"passed": "pass", "failed": "fail", "too busy": "busy"}


def page(report: Report) -> str:
    drills = report.drills
    title = words.tally(drills) if len(drills) > 1 else f"{drills[0].scenario}: {drills[0].verdict}"
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    head = _tag(
        "head",
        _Html('<meta charset="utf-8">'),
        _Html('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        _Html('<link rel="icon" href="data:,">'),
        _tag("title", f"tiered drill: {title}"),
        _tag("style", _Html(style)),
    )
    overview = [_tag("h1", title), _overview(drills)] if len(drills) > 1 else []
    main = _tag("main", _tag("p", "tiered drill", class_="brand"), overview, map(_section, drills))
    return f"<!doctype html>\n{_tag('html', head, _tag('body', main), lang='en')}\n"


def _overview(drills: list[Drill]) -> _Html:
    def row(drill: Drill) -> _Html:
        link = _tag("a", drill.scenario, href=f"#{drill.scenario}")
        cells = (
            _tag("td", _figure(own), _tag("small", other), data_label=title)
            for title, own, other in _headlines(drill)
        )
        return _tag("tr", _tag("th", link), _tag("th", _badge(drill)), cells)

    legend = _tag("p", "Below each of tiered's figures is that of plain Redis.", class_="quiet")
    titles = ["Scenario", "Verdict", *words.headlines(drills[0].tiered, drills[0])]
    return _tag("section", _table(titles, map(row, drills)), legend)


def _section(drill: Drill) -> _Html:
    cards = (
        _tag("div", _tag("span", title), _figure(own), _tag("small", other))
        for title, own, other in _headlines(drill, "plain Redis: ")
        if own.text != words.UNKNOWN
    )
    advice = _tag("aside", _tag("h3", "What to change"), _list(drill.advice))
    checks = (
        _tag("li", _tag("b", label), check.finding, class_=_TONES[verdict])
        for check in drill.checks
        for label, verdict in [words.mark(check, drill)]
    )
    rows = (
        _tag(
            "tr",
            _tag("th", phase),
            _tag("th", name),
            (
                _tag("td", cell.text, class_="bad" if cell.alarming else "", data_label=title)
                for title, cell in zip(words.COLUMNS, cells, strict=True)
            ),
            class_="" if phase else "baseline",
        )
        for phase, name, cells in words.rows(drill)
    )
    return _tag(
        "section",
        _tag("h2", drill.scenario, _badge(drill)),
        _tag("p", drill.story, class_="story"),
        _tag("p", drill.setup, class_="quiet"),
        [advice] if drill.advice else [],
        _tag("div", cards, class_="cards"),
        _tag("p", words.STALE_AND_WRONG, class_="quiet"),
        _charts(drill, charts.WIDE, "wide"),
        _charts(drill, charts.NARROW, "narrow"),
        _tag("h3", "By phase"),
        _table(["Phase", "Cache", *words.COLUMNS], rows),
        _tag("h3", "Checks"),
        _tag("ul", checks, class_="checks"),
        _tag("h3", "Details"),
        _details(drill),
        id=drill.scenario,
    )


def _headlines(drill: Drill, label: str = "") -> Iterator[tuple[str, words.Cell, str]]:
    """Each title, with tiered's figure and that of plain Redis."""
    others = words.headlines(drill.baseline, drill) if drill.baseline else {}
    for title, own in words.headlines(drill.tiered, drill).items():
        yield title, own, label + others[title].text if others else ""


def _figure(cell: words.Cell) -> _Html:
    return _tag("strong", cell.text, class_="bad" if cell.alarming else "")


def _charts(drill: Drill, width: int, name: str) -> _Html:
    pictures = [
        charts.origin_load(drill, width),
        charts.latency(drill, width),
        *(charts.serving_tier(drill, side, width) for side in drill.sides),
    ]
    return _tag("div", (_tag("figure", _Html(each)) for each in pictures if each), class_=name)


def _details(drill: Drill) -> _Html:
    entries = [("Seen", _tag("dd", f"{words.evidence(drill)}."))]
    for name, side in drill.sides.items():
        examples = [example for broken in side.broken_promises for example in broken.examples]
        entries.append((name, _tag("dd", f"{words.aftermath(side)}.", _list(examples))))
    entries.append(("Settings", _tag("dd", _tag("code", words.settings(drill)))))
    entries += [("Note", _tag("dd", note)) for note in drill.notes]
    return _tag("dl", (part for term, text in entries for part in (_tag("dt", term), text)))


def _table(titles: list[str], rows: Iterable[_Html]) -> _Html:
    head = _tag("thead", _tag("tr", (_tag("th", title, scope="col") for title in titles)))
    return _tag("div", _tag("table", head, _tag("tbody", rows)), class_="scroll")


def _list(items: list[str]) -> _Html:
    return _tag("ul", (_tag("li", item) for item in items)) if items else _Html()


def _badge(drill: Drill) -> _Html:
    return _tag("mark", drill.verdict, class_=_TONES[drill.verdict])
