"""The report and its progress as text: in colour on a terminal, and plain when piped."""

import importlib.util
import os
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

from tiered._base.text import printable
from tiered._tools.drill.report import words
from tiered._tools.drill.report.model import Drill, Progress, Report
from tiered._tools.drill.report.words import Cell

_WIDTH = 100
# The ANSI codes of each tone.
_TONES = {"bold": "1", "pass": "1;32", "bad": "1;31", "fail": "1;31", "busy": "1;33"}


def show_drill(drill: Drill) -> None:
    print(f"\n{_painted(f'{drill.scenario}: {drill.story}', 'bold')}")
    _say("", drill.setup)
    titles = [Cell(title.lower(), "bold") for title in ("Phase", "Cache", *words.COLUMNS)]
    _table([titles, *words.rows(drill)])
    _say("", words.STALE_AND_WRONG)
    print()
    for term, text in words.details(drill):
        _say(f"{term}: ", text)
    print()
    for check in drill.checks:
        label, tone = words.mark(check, drill)
        _say(f"  {label:<6}", check.finding, tone)
    print(f"\n{_painted(drill.verdict.upper(), words.TONES[drill.verdict])}  {drill.scenario}")
    for advice in drill.advice:
        _say("  - ", advice)
    print(flush=True)


def show_summary(report: Report) -> None:
    columns = ("errors", "peak", "wrong reads")
    rows = [[Cell(title, "bold") for title in ("scenario", "verdict", *columns)]]
    for drill in report.drills:
        rows.append([Cell(drill.scenario), Cell(drill.verdict.upper(), words.TONES[drill.verdict])])
        for column in columns:
            both = (words.COLUMNS[column](side.total, drill) for side in drill.sides.values())
            rows[-1].append(Cell(" / ".join(cell.text for cell in both)))
    _table(rows)
    print(f"\n{words.tally(report.drills)}. Figures are tiered / plain Redis.")


@contextmanager
def progress(name: str) -> Iterator[Progress]:
    """Shows progress on stderr: with rich a bar that goes away, or else a line for each phase."""
    if sys.stderr.isatty() and importlib.util.find_spec("rich"):
        from rich import console, progress

        with progress.Progress(console=console.Console(stderr=True), transient=True) as bar:
            task = bar.add_task(name)
            yield lambda phase, elapsed, duration: bar.update(
                task, description=f"{name}: {phase:<13}", completed=elapsed, total=duration
            )
        return
    shown = set()

    def say(phase: str, elapsed: float, duration: float) -> None:
        if phase not in shown:
            shown.add(phase)
            print(f"{name}: {elapsed:4.1f} s  {phase}", file=sys.stderr)

    yield say


def _say(label: str, text: str, tone: str = "bold") -> None:
    lines = textwrap.wrap(printable(text), _WIDTH - len(label), break_on_hyphens=False)
    print(_painted(label, tone) + f"\n{' ' * len(label)}".join(lines))


def _table(rows: list[list[Cell]]) -> None:
    """Two columns of names, then figures."""
    widths = [max(len(cell.text) for cell in column) + 2 for column in zip(*rows, strict=True)]
    print()
    for row in rows:
        for index, ((text, tone), width) in enumerate(zip(row, widths, strict=True)):
            print(_painted(text.ljust(width) if index < 2 else text.rjust(width), tone), end="")
        print()


def _painted(text: str, tone: str) -> str:
    in_colour = tone and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return f"\x1b[{_TONES[tone]}m{text}\x1b[0m" if in_colour else text
