"""Separates a statement's parameters from its shape, which is all that the parser sees.

A list of parameters, or of like rows, becomes one slot for each of its columns. So an insert of a
thousand rows is parsed as fast as one of a single row, and only once for all lengths.
"""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tiered.contrib._sql.text.statement import COMPUTED, Pins, Slot, Term
from tiered.contrib._sql.text.words import QUOTED

# Stands for a parameter in SQL that is handed on. No database takes it in a statement's text.
MARK = "\0"
SLOT = re.compile(r"_tiered_(\d+)_")

_PERCENT = r"%%|(?P<slot>%(?:\((?P<name>[^)]*)\))?[sbt])"
_OTHERS = r"::|(?P<slot>\?(?!\d)|[?$:](?P<number>\d+)|:(?P<name>[^\W\d]\w*))"
_RUNS = re.compile(
    r"(?:(?<=VALUES )|(?<=IN \())(?P<item>\((?:[^()']|\([^()']*\))*\)|\0(?:::\w+)?)"
    r"(?:, (?P=item))+(?![:\w]| [-+*/|%])|\0"
)
_CLAUSES = r"[()]|\b(?:WHERE|RETURNING|ORDER\s+BY)\b"

# A parameter's position or name.
Key = int | str
# Some of a row's values, by column.
Values = Mapping[str, Any]
_MOST_PINNED = 10_000


class Marked(NamedTuple):
    """A statement with a `MARK` for each parameter."""

    text: str
    keys: list[Key]

    def shape(self) -> tuple[str, list[list[Key]]]:
        """The text with a name for each slot, and the parameters of each."""
        slots: list[list[Key]] = []
        keys = iter(self.keys)

        def collapse(run: re.Match[str]) -> str:
            item, taken = run["item"] or MARK, [*itertools.islice(keys, run[0].count(MARK))]
            first, width = len(slots), item.count(MARK)
            slots.extend(taken[at::width] for at in range(width))
            numbers = itertools.count(first)
            return re.sub(MARK, lambda _: f" _tiered_{next(numbers)}_ ", item)

        return _RUNS.sub(collapse, self.text), slots

    def condition(self, vendor: str) -> "Marked":
        """The WHERE of an update or a delete, as it was written."""
        depth, start, end = 0, 0, len(self.text)
        for found in re.finditer(f"{QUOTED[vendor]}|(?P<clause>{_CLAUSES})", self.text, re.I):
            if (word := found["clause"]) in ("(", ")"):
                depth += 1 if word == "(" else -1
            elif word and not depth and word.upper() == "WHERE":
                start = found.end()
            elif word and not depth:
                end = found.start()
                break
        keys = self.keys[self.text.count(MARK, 0, start) : self.text.count(MARK, 0, end)]
        return Marked(self.text[start:end], keys) if start else Marked("1 = 1", [])


def marked(text: str, vendor: str, style: str | None) -> Marked:
    """`style` is the driver's paramstyle, or None if it was given no parameters."""
    keys: list[Key] = []
    positions = itertools.count()

    def replace(found: re.Match[str]) -> str:
        if not found["slot"]:
            return "%" if found[0] == "%%" else found[0]
        number = found.groupdict().get("number")
        keys.append(found["name"] or (int(number) - 1 if number else next(positions)))
        return MARK

    if style is None:
        return Marked(text, keys)
    pattern = _PERCENT if style.endswith("format") else f"{QUOTED[vendor]}|{_OTHERS}"
    return Marked(re.sub(pattern, replace, text), keys)


class Arguments:
    """The values of a statement's slots. One that does not fit is `COMPUTED`."""

    __slots__ = ("_slots", "runs")

    def __init__(self, slots: Sequence[Sequence[Key]], runs: Sequence[Any] | None) -> None:
        self._slots = slots
        # The parameters of each time that it runs.
        self.runs = runs or [()]

    def pinned(self, pins: Pins, names: Sequence[str]) -> list[Values] | None:
        """The values in these columns that a row must have for the statement to touch it.

        None if one is not known, or they are many.
        """
        if not names or not all(map(pins.__contains__, names)):
            return None
        found: list[Values] = []
        for run in self.runs:
            choices = [[v for term in pins[name] for v in self._of(term, run)] for name in names]
            for row in itertools.product(*choices):
                if len(found) >= _MOST_PINNED or id(COMPUTED) in map(id, row):
                    return None
                found.append(dict(zip(names, row, strict=True)))
        return found

    def of(self, terms: Iterable[Term]) -> list[Any]:
        return [value for run in self.runs for term in terms for value in self._of(term, run)]

    def rows(self, rows: Sequence[Mapping[str, Term]]) -> list[Values]:
        found: list[Values] = []
        for run, row in itertools.product(self.runs, rows):
            columns = [self._of(term, run) for term in row.values()]
            for at in range(max(map(len, columns)) if all(columns) else 0):
                found.append({n: c[at % len(c)] for n, c in zip(row, columns, strict=True)})
        return found

    def _of(self, term: Term, run: Any) -> Sequence[Any]:
        if type(term) is not Slot:
            return (term,)
        try:
            values = [run[key] for key in self._slots[term.number]]
        except (LookupError, TypeError):  # The driver is about to say what is wrong with them.
            return (COMPUTED,)
        if term.spread:
            values = list(values[0]) if isinstance(values[0], list | tuple) else [COMPUTED]
        return [cast(each, term.casts) for each in values] if term.casts else values


def cast(value: Any, kinds: Iterable[type | None]) -> Any:
    """What SQL's casts make of a text or an integer. Other values keep their spelling in tags."""
    for kind in kinds:
        if isinstance(value, str | int) and not isinstance(value, (kind or bool, bool)):
            is_number = kind is int and re.fullmatch("[0-9]{1,18}", str(value))
            value = int(value) if is_number else COMPUTED
    return value
