"""What the commands print: plain text that is safe in a terminal, or JSON."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tiered._base.text import printable
from tiered._tools.operator.tables import Cell, Row, trimmed

REPORT_VERSION = 1


class Output:
    """Results go to stdout. Notes go to stderr, and into the next JSON document."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self._notes: list[str] = []

    def note(self, *notes: str) -> None:
        for note in notes:
            if self.as_json:
                self._notes.append(note)
            else:
                self.aside(note)

    def aside(self, text: str) -> None:
        sys.stdout.flush()
        print("tiered:", printable(text), file=sys.stderr, flush=True)

    def lines(self, lines: Iterable[str]) -> None:
        if not self.as_json:
            for line in lines:
                print(printable(line))

    def result(
        self, document: dict[str, Any], lines: Iterable[str] = (), *, streaming: bool = False
    ) -> None:
        """A stream has one document a line."""
        self.lines(lines)
        if self.as_json:
            notes, self._notes = self._notes, []
            whole = {"version": REPORT_VERSION, **document, "notes": notes}
            print(json.dumps(whole, indent=None if streaming else 2))
        sys.stdout.flush()


def table(rows: Iterable[Row], heading: str | None = None) -> list[str]:
    """Nothing if there are no rows. A heading, even an empty one, comes after a blank line."""
    if not (rows := trimmed(rows)):
        return []
    lines = [[title.upper() for title in rows[0]], *([*map(spell, row.values())] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligned = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    if heading is None or heading:
        aligned = [f"  {line}" for line in aligned]
    return aligned if heading is None else ["", *filter(None, [heading]), *aligned]


def spell(cell: Cell) -> str:
    text = ": ".join(filter(None, (cell.state, cell.text)))
    return printable(" ".join(filter(None, (text, cell.namespace, cell.key))))


def did_you_mean(keys: Sequence[str]) -> list[str]:
    return [f"did you mean {' or '.join(keys)}?"] if keys else []
