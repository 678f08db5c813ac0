"""The report and its progress as text: in colour on a terminal with rich, and else plain."""

import importlib.util
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from tiered._base.text import printable
from tiered._tools.drill.report import words
from tiered._tools.drill.report.model import Drill, Progress, Report

Line = list[tuple[str, str]]
"""Pieces of text, each with a rich style."""

_WIDTH = 100
_NAMES = {"baseline": "plain Redis"}
_STYLES = {"passed": "bold green", "failed": "bold red", "too busy": "bold yellow"}


def show_drill(drill: Drill) -> None:
    _write(list(_drill_lines(drill)))


def show_summary(report: Report) -> None:
    rows: list[Line] = [
        [
            (title, "bold")
            for title in ("scenario", "verdict", "errors", "peak db loads/s", "wrong reads")
        ]
    ]
    for drill in report.drills:
        totals = [side.total for side in drill.sides.values()]
        figures: list[list[float | None]] = [
            [total.errors for total in totals],
            [total.peak_loads_per_second for total in totals],
            [total.wrong_reads for total in totals],
        ]
        pairs = [(" / ".join(map(words.count, pair)), "") for pair in figures]
        rows.append([(drill.scenario, ""), _verdict(drill), *pairs])
    closing = f"{words.tally(report.drills)}. Figures are tiered / plain Redis."
    _write([*_aligned(rows), [], [(closing, "bold")]])


@contextmanager
def progress() -> Iterator[Callable[[Progress], None]]:
    """Shows progress on stderr: a bar that goes away, or else a line for each phase."""
    if not _is_rich(sys.stderr):
        shown = set()

        def say(now: Progress) -> None:
            if now.phase not in shown:
                shown.add(now.phase)
                print(f"{now.scenario}: {now.elapsed:4.1f} s  {now.phase}", file=sys.stderr)

        yield say
        return

    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(20),
        bars.TextColumn("{task.fields[loads]}", markup=False),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", loads="")

        def draw(now: Progress) -> None:
            rates = now.loads_per_second.items()
            loads = ", ".join(f"{_NAMES.get(name, name)} {rate:3,.0f}" for name, rate in rates)
            bar.update(
                task,
                description=f"{now.scenario}: {now.phase:<13}",
                completed=now.elapsed,
                total=now.duration,
                loads=loads and f"db loads/s: {loads}",
            )

        yield draw


def _drill_lines(drill: Drill) -> Iterator[Line]:
    yield []
    yield [(drill.scenario, "bold cyan"), (f": {drill.story}", "bold")]
    for text in (drill.setup, f"Settings: {words.settings(drill)}."):
        yield from _wrapped("", text, "dim")
    yield []
    rows: list[Line] = [[(title, "bold") for title in ("phase", "cache", *words.COLUMNS)]]
    for phase, name, cells in words.rows(drill):
        plain = "" if phase else "dim"
        figures = [(cell.text, "bold red" if cell.alarming else plain) for cell in cells]
        rows.append([(phase, "bold"), (name, plain), *figures])
    yield from _aligned(rows)
    yield from _wrapped("", words.STALE_AND_WRONG, "dim")
    yield []
    yield from _wrapped("Seen: ", f"{words.evidence(drill)}.")
    for name, side in drill.sides.items():
        yield from _wrapped(f"{name}: ", f"{words.aftermath(side)}.")
    for note in drill.notes:
        yield from _wrapped("Note: ", note)
    yield []
    for check in drill.checks:
        label, verdict = words.mark(check, drill)
        yield from _wrapped(f"  {label:<6}", check.finding, label_style=_STYLES[verdict])
    yield []
    yield [_verdict(drill), (f"  {drill.scenario}", "bold")]
    for advice in drill.advice:
        yield from _wrapped("  - ", advice, "yellow")
    yield []


def _verdict(drill: Drill) -> tuple[str, str]:
    return drill.verdict.upper(), _STYLES[drill.verdict]


def _wrapped(label: str, text: str, style: str = "", label_style: str = "bold") -> Iterator[Line]:
    for line in textwrap.wrap(printable(text), _WIDTH - len(label), break_on_hyphens=False):
        yield [(label, label_style), (line, style)]
        label = " " * len(label)


def _aligned(rows: list[Line]) -> Iterator[Line]:
    """Two columns of names, then figures."""
    widths = [max(len(text) for text, _ in column) for column in zip(*rows, strict=True)]
    for row in rows:
        yield [
            (f"{text:<{width}}  " if index < 2 else f"{text:>{width + 2}}", style)
            for index, ((text, style), width) in enumerate(zip(row, widths, strict=True))
        ]


def _is_rich(stream: TextIO) -> bool:
    return stream.isatty() and importlib.util.find_spec("rich") is not None


def _write(lines: list[Line]) -> None:
    if not _is_rich(sys.stdout):
        print("\n".join("".join(text for text, _ in line) for line in lines), flush=True)
        return

    from rich.console import Console
    from rich.text import Text

    console = Console()
    for line in lines:
        console.print(Text.assemble(*line), soft_wrap=True)
