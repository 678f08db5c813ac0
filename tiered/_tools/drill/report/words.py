"""Figures as people read them, the same in the terminal and on the page."""

import json
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tiered._base.text import counted
from tiered._tools.drill.report.model import Check, Drill, Phase, Side

UNKNOWN = "-"
TONES = {"passed": "pass", "failed": "fail", "too busy": "busy"}
STALE_AND_WRONG = (
    "A stale answer is an old value that the settings allow, as in an outage. "
    "A wrong read is an answer that breaks a promise."
)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds >= 0.9995:
        return f"{seconds:,.1f}".removesuffix(".0") + " s"
    return f"{seconds * 1000:.{1 if 0 < seconds < 0.00995 else 0}f} ms"


def count(number: float | None) -> str:
    return UNKNOWN if number is None else f"{number:,.0f}"


def share(part: float, whole: float = 1) -> str:
    percent = 100 * part / whole if whole else 0
    if 0 < percent < 0.1:
        return "<0.1%"
    return f"{percent:.{1 if percent < 10 else 0}f}".removesuffix(".0") + "%"


def recovery(side: Side) -> str:
    return "not yet" if side.recovery is None else duration(side.recovery)


def tally(drills: list[Drill]) -> str:
    text = f"{sum(drill.passed for drill in drills)} of {len(drills)} drills passed"
    busy = sum(drill.verdict == "too busy" for drill in drills)
    return f"{text}, and the machine was too busy to judge {busy}" if busy else text


def mark(check: Check, drill: Drill) -> tuple[str, str]:
    """The label of a check, and its tone."""
    if drill.verdict == "too busy" and not (check.passed and check.name in ("fault", "promises")):
        return "BUSY" if check.name == "machine" else "?", "busy"
    return ("ok", "pass") if check.passed else ("FAIL", "fail")


class Cell(NamedTuple):
    text: str
    tone: str = ""


def _judged(text: str, figure: float | None, limit: float | None = 0) -> Cell:
    return Cell(text, "bad" if limit is not None and (figure or 0) > limit else "")


def _loads(rate: float, drill: Drill) -> Cell:
    return _judged(count(rate), rate, drill.thresholds["max_origin_load"])


def headlines(side: Side, drill: Drill) -> dict[str, Cell]:
    """The main figures by title."""
    total, limits, p99 = side.total, drill.thresholds, side.phases[1].p99
    took = math.inf if side.recovery is None else side.recovery
    return {
        "Errors": _judged(count(total.errors), total.errors, limits["max_errors"] * total.reads),
        "Wrong reads": COLUMNS["wrong reads"](total, drill),
        "Peak database loads a second": COLUMNS["peak"](total, drill),
        "p99 during the fault": _judged(duration(p99), p99, limits["max_p99"]),
        "Time to recover": _judged(recovery(side), took, limits["max_recovery"]),
    }


COLUMNS: dict[str, Callable[[Phase, Drill], Cell]] = {
    "reads": lambda phase, _: Cell(count(phase.reads)),
    "errors": lambda phase, _: _judged(count(phase.errors), phase.errors),
    "p50": lambda phase, _: Cell(duration(phase.p50)),
    "p99": lambda phase, _: Cell(duration(phase.p99)),
    "db loads/s": lambda phase, drill: _loads(phase.loads_per_second, drill),
    "peak": lambda phase, drill: _loads(phase.peak_loads_per_second, drill),
    "stale": lambda phase, _: Cell(share(phase.stale_reads, phase.reads)),
    "wrong reads": lambda phase, _: _judged(count(phase.wrong_reads), phase.wrong_reads),
}


def rows(drill: Drill) -> Iterator[list[Cell]]:
    """The table's rows: the phase (named once), the cache, and a cell for each of COLUMNS."""
    for index, phase in enumerate(drill.tiered.phases):
        for name, side in drill.sides.items():
            names = [Cell(phase.name if name == "tiered" else "", "bold"), Cell(name)]
            yield names + [cell(side.phases[index], drill) for cell in COLUMNS.values()]


def details(drill: Drill, *, examples: bool = False) -> Iterator[tuple[str, str]]:
    """What the table leaves out, as terms and their texts."""
    given = (f"{name} = {json.dumps(value)}" for name, value in drill.settings.items())
    yield "Settings", ", ".join(given).replace("= null", '= "none"') or "the defaults"
    seen = (each.what + ("" if each.seen else " (NOT SEEN)") for each in drill.evidence)
    yield "Seen", f"{'; '.join(seen)}."
    for name, side in drill.sides.items():
        yield name, f"{_aftermath(side)}."
        for broken in side.broken_promises if examples else ():
            yield from (("Example", f"{broken.name}, {each}") for each in broken.examples)
    yield from (("Note", note) for note in drill.notes)


def _aftermath(side: Side) -> str:
    total = side.total
    took = f"recovered in {recovery(side)}" if side.recovery else "recovered at once"
    parts = ["had not recovered by the end" if side.recovery is None else took]
    if total.outdated_reads:
        parts.append(
            f"{share(total.outdated_reads, total.reads)} of answers were behind the database "
            f"within the bounds, by {duration(total.max_stale_age)} at most"
        )
    parts += [f"{count(times)} x {name}" for name, times in side.errors.items()]
    parts += [f'broke "{each.name}" {counted(each.count, "time")}' for each in side.broken_promises]
    return "; ".join(parts)
